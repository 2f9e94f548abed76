//! Turns events into text, and writes it to stdout.

mod change;
mod diff;
pub mod json;
mod node;
pub mod stdout;
mod summary;
mod table;
mod yaml;

use std::{collections::HashMap, fmt::Display};

use anstyle::AnsiColor;
pub use change::{Change, Status, StatusKind, Verb, object_name, resource_name};
use node::Node;
use table::Table;

use crate::terminal::{self, escape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A row per event, for people
    Table,
    /// A line per event, as the API writes it
    Json,
    /// A document per event
    Yaml,
    /// KIND/NAME per event
    Name,
    /// The table, with the fields that changed
    Diff,
}

#[derive(Clone, Copy)]
struct Palette {
    colour: bool,
}

impl Palette {
    fn paint(self, colour: AnsiColor, text: impl Display) -> String {
        let style = if self.colour { colour.on_default() } else { anstyle::Style::new() };
        format!("{style}{text}{style:#}")
    }
}

pub struct Formatter {
    /// For events whose object does not tell its kind.
    pub names_resource: bool,
    format: Format,
    palette: Palette,
    table: Table,
    /// For `diff`: each object's latest JSON, by kind and name.
    bodies: HashMap<String, Box<str>>,
}

impl Formatter {
    pub fn new(format: Format, several_kinds: bool, several_namespaces: bool) -> Self {
        let palette = Palette { colour: terminal::wants_colour(&std::io::stdout()) };
        let table = Table::new(palette, several_kinds, several_namespaces);
        Self { names_resource: false, format, palette, table, bodies: HashMap::new() }
    }

    pub fn change(&mut self, out: &mut Vec<u8>, change: &Change) {
        let mut text = String::new();
        match self.format {
            Format::Json => return json::change(out, change, self.names_resource),
            Format::Name => text = format!("{}\n", escape(&object_name(change))),
            Format::Yaml => {
                let mut line = Vec::new();
                json::change(&mut line, change, self.names_resource);
                yaml::document(&mut text, Node(String::from_utf8_lossy(&line).trim_end()));
            }
            Format::Table | Format::Diff => {
                let json = change.json();
                let json = String::from_utf8_lossy(&json);
                self.table.change(&mut text, change, Node(&json));
                if self.format == Format::Diff {
                    self.changed_fields(&mut text, change, Node(&json));
                }
            }
        }
        out.extend_from_slice(text.as_bytes());
    }

    /// Takes note of a change that is not printed. Returns the body that it replaces.
    pub fn remember(&mut self, change: &Change) -> Option<Box<str>> {
        if self.format != Format::Diff {
            return None;
        }
        let key = format!("{}/{}/{}", change.kind.api_version(), change.kind.plural(), change.id());
        match change.verb {
            Verb::Deleted { .. } => self.bodies.remove(&key),
            _ => self.bodies.insert(key, String::from_utf8_lossy(&change.json()).into()),
        }
    }

    fn changed_fields(&mut self, text: &mut String, change: &Change, new: Node) {
        let is_secret = change.kind.group().is_empty() && change.kind.kind() == "Secret";
        match (change.verb, self.remember(change)) {
            (Verb::Modified, Some(old)) => {
                diff::write(text, self.palette, is_secret, Node(&old), new)
            }
            (Verb::Modified, None) => text.push_str("    (the version before was not seen)\n"),
            _ => {}
        }
    }

    pub fn status(&mut self, out: &mut Vec<u8>, status: &Status) {
        let mut text = String::new();
        let (word, resource) = (status.kind.word(), &status.resource);
        match self.format {
            Format::Json => {
                json::printable(&mut text, &status.json());
                text.push('\n');
            }
            Format::Yaml => yaml::document(&mut text, Node(&status.json())),
            Format::Name => text = format!("{word} {}\n", escape(resource)),
            Format::Table | Format::Diff => {
                let reason = status.reason.as_deref().unwrap_or_default();
                self.table.row(&mut text, word, status.kind.colour(), ["", resource, reason]);
            }
        }
        out.extend_from_slice(text.as_bytes());
    }
}

/// One whole object, as `wait -o` prints it.
pub fn object(json: &[u8], as_yaml: bool) -> Vec<u8> {
    if as_yaml {
        let mut text = String::new();
        yaml::document(&mut text, Node(&String::from_utf8_lossy(json)));
        return text.into();
    }
    let mut line = Vec::new();
    json::copy(&mut line, json);
    line.push(b'\n');
    line
}
