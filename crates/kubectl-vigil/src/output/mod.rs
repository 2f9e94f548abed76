//! Turns events into text, and writes it to stdout.

mod author;
mod change;
mod columns;
mod diff;
mod format;
pub mod json;
mod line;
mod node;
pub mod stdout;
mod summary;
mod table;
mod template;
mod yaml;

use std::{collections::HashMap, fmt::Display, io::IsTerminal};

use anstyle::AnsiColor;
pub use change::{Change, Status, StatusKind, object_name};
pub use columns::Columns;
pub use format::{Format, FormatParser};
use kube_vigil::Verb;
pub use line::write_event;
use node::Node;
use serde_json::{Value, json};
use table::Table;
use template::Template;

use crate::terminal::{self, escape};

/// Rows that may wait for their widths to be known.
const MOST_WAITING_ROWS: usize = 1000;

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
    /// For `jsonpath` and `custom-columns`, which otherwise show only the object.
    pub shows_events: bool,
    format: Format,
    palette: Palette,
    columns: Columns,
    table: Table,
    /// For `diff`: each object's latest JSON, by kind and name.
    bodies: HashMap<String, Box<str>>,
}

impl Formatter {
    pub fn new(format: Format, columns: Columns, shows_headers: bool) -> Self {
        let palette = Palette { colour: terminal::wants_colour(&std::io::stdout()) };
        let table = Table::new(palette, shows_headers);
        Self {
            names_resource: false,
            shows_events: false,
            format,
            palette,
            columns,
            table,
            bodies: HashMap::new(),
        }
    }

    /// A table's rows come out only with [`flush`](Self::flush).
    pub fn change(&mut self, out: &mut Vec<u8>, change: &Change) {
        let (mut text, event) = (String::new(), change.verb.as_str());
        match &self.format {
            Format::Json => return json::change(out, change, self.names_resource),
            Format::Name => text = format!("{}\n", escape(&object_name(change))),
            Format::Yaml => {
                let mut line = Vec::new();
                json::change(&mut line, change, self.names_resource);
                yaml::document(&mut text, String::from_utf8_lossy(&line).trim_end());
            }
            Format::JsonPath(template) => {
                let mut root = change.value();
                if self.shows_events {
                    root = json!({"type": event, "object": root});
                }
                text = render(template, &root);
                // Events that ran together could not be told apart.
                if !text.is_empty() && !text.ends_with('\n') {
                    text.push('\n');
                }
            }
            Format::CustomColumns(columns) => {
                let event = self
                    .shows_events
                    .then(|| columns::event_cell(event, change::colour(change.verb)));
                self.table.add(
                    event.into_iter().chain(columns::custom(columns, &change.value())).collect(),
                    String::new(),
                );
            }
            Format::Table | Format::Wide | Format::Diff => {
                let json = change.json();
                let json = String::from_utf8_lossy(&json);
                let cells = match self.format {
                    Format::Wide => self.columns.wide(change, Node(&json)),
                    _ => self.columns.plain(change, Node(&json)),
                };
                let changed_fields = self.changed_fields(change, Node(&json));
                self.table.add(cells, changed_fields);
            }
        }
        out.extend_from_slice(text.as_bytes());
    }

    pub fn flush(&mut self, out: &mut Vec<u8>) {
        let mut text = String::new();
        self.table.write(&mut text);
        out.extend_from_slice(text.as_bytes());
    }

    /// Whether a few more events would help to choose the columns' widths.
    pub fn wants_more_rows(&self) -> bool {
        self.table.is_before_first_rows()
    }

    pub fn is_full(&self) -> bool {
        self.table.waiting() >= MOST_WAITING_ROWS
    }

    /// Takes note of a change that is not printed. Returns the body that it replaces.
    pub fn remember(&mut self, change: &Change) -> Option<Box<str>> {
        if !matches!(self.format, Format::Diff) {
            return None;
        }
        let key = format!("{}/{}/{}", change.kind.api_version(), change.kind.plural(), change.id);
        match change.verb {
            Verb::Deleted { .. } => self.bodies.remove(&key),
            _ => self.bodies.insert(key, String::from_utf8_lossy(&change.json()).into()),
        }
    }

    fn changed_fields(&mut self, change: &Change, new: Node) -> String {
        let is_secret = change.kind.group().is_empty() && change.kind.kind() == "Secret";
        let mut text = String::new();
        match (change.verb, self.remember(change)) {
            (Verb::Modified, Some(old)) => {
                if let Some(author) = author::of(Node(&old), new) {
                    text = format!("    by {}\n", escape(&author));
                }
                diff::write(&mut text, self.palette, is_secret, Node(&old), new);
            }
            (Verb::Modified, None) if matches!(self.format, Format::Diff) => {
                text.push_str("    (the version before was not seen)\n");
            }
            _ => {}
        }
        text
    }

    pub fn status(&mut self, out: &mut Vec<u8>, status: &Status) {
        let mut text = String::new();
        let line = || format!("{} {}\n", status.kind.word(), escape(&status.resource));
        match self.format {
            Format::Json => {
                json::printable(&mut text, &status.json());
                text.push('\n');
            }
            Format::Yaml => yaml::document(&mut text, &status.json()),
            Format::Name | Format::JsonPath(_) => text = line(),
            Format::Wide | Format::CustomColumns(_) => self.table.add(Vec::new(), line()),
            Format::Table | Format::Diff => {
                self.table.add(self.columns.status(status), String::new())
            }
        }
        out.extend_from_slice(text.as_bytes());
    }
}

/// A program gets the values as they are, and a terminal nothing that it would obey.
pub fn render(template: &Template, root: &Value) -> String {
    let text = template.render(root);
    if std::io::stdout().is_terminal() { terminal::escape_but_layout(&text) } else { text }
}

/// One whole object, as `wait -o` prints it.
pub fn object(json: &[u8], as_yaml: bool) -> Vec<u8> {
    if as_yaml {
        let mut text = String::new();
        yaml::document(&mut text, &String::from_utf8_lossy(json));
        return text.into();
    }
    let mut line = Vec::new();
    json::copy(&mut line, json);
    line.push(b'\n');
    line
}
