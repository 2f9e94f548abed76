//! The values of `-o`.

use std::{ffi::OsStr, sync::Arc};

use clap::builder::{PossibleValue, TypedValueParser};

use super::template::{Path, Template, split_outside_quotes};

#[derive(Clone, Debug)]
pub enum Format {
    Table,
    Wide,
    Json,
    Yaml,
    Name,
    Diff,
    JsonPath(Arc<Template>),
    /// Each with its header.
    CustomColumns(Arc<[(String, Path)]>),
}

/// Parses a format, if it is one of these. Each comes with its help.
#[derive(Clone)]
pub struct FormatParser(pub &'static [(&'static str, &'static str)]);

impl Format {
    pub fn is_for_people(&self) -> bool {
        matches!(self, Self::Table | Self::Wide | Self::Diff | Self::CustomColumns(_))
    }
}

impl FormatParser {
    fn format(&self, text: &str) -> Result<Format, String> {
        let (name, argument) = text.split_at(text.find('=').map_or(text.len(), |at| at + 1));
        Ok(match self.0.iter().map(|(name, _)| *name).find(|known| *known == name) {
            Some("table") => Format::Table,
            Some("wide") => Format::Wide,
            Some("json") => Format::Json,
            Some("yaml") => Format::Yaml,
            Some("name") => Format::Name,
            Some("diff") => Format::Diff,
            Some("jsonpath=") => Format::JsonPath(Template::parse(argument)?.into()),
            Some("custom-columns=") => Format::CustomColumns(columns(argument)?.into()),
            _ => {
                let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
                return Err(format!("the possible values are {}", names.join(", ")));
            }
        })
    }
}

impl TypedValueParser for FormatParser {
    type Value = Format;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Format, clap::Error> {
        let this = self.clone();
        (move |text: &str| this.format(text)).parse_ref(command, flag, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().map(|(name, help)| PossibleValue::new(name).help(help))))
    }
}

fn columns(mut rest: &str) -> Result<Vec<(String, Path)>, String> {
    let mut columns = Vec::new();
    loop {
        let (column, more) =
            split_outside_quotes(rest, ',').map_or((rest, None), |(it, more)| (it, Some(more)));
        let parts = column.split_once(':').filter(|(_, path)| !path.trim().is_empty());
        let (header, path) =
            parts.ok_or_else(|| format!("{column:?} is not of the form HEADER:.path"))?;
        columns.push((header.to_owned(), Path::parse(path)?));
        let Some(more) = more else { return Ok(columns) };
        rest = more;
    }
}
