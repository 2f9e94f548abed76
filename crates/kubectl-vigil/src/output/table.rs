//! Rows for people. Later rows are unknown, so a column widens when a cell needs it.

use std::fmt::Write;

use anstyle::AnsiColor;

use super::{Change, Palette, Verb, node::Node, summary};
use crate::terminal::{clock, escape};

const EVENT_WIDTH: usize = "MODIFIED".len();

pub struct Table {
    palette: Palette,
    shows_kind: bool,
    namespace_width: Option<usize>,
    name_width: usize,
    has_header: bool,
}

impl Table {
    pub fn new(palette: Palette, shows_kind: bool, shows_namespace: bool) -> Self {
        Self {
            palette,
            shows_kind,
            namespace_width: shows_namespace.then_some(12),
            name_width: if shows_kind { 36 } else { 32 },
            has_header: false,
        }
    }

    pub fn change(&mut self, out: &mut String, change: &Change, object: Node) {
        let (kind, id) = (&change.kind, change.id());
        let status = match change.verb {
            Verb::Deleted { inferred: true } => "(inferred)".into(),
            verb => {
                summary::of(kind.group(), kind.kind(), object, matches!(verb, Verb::Deleted { .. }))
            }
        };
        let name = match self.shows_kind {
            true => format!("{}/{}", kind.kind().to_lowercase(), id.name()),
            false => id.name().to_owned(),
        };
        let cells = [id.namespace().unwrap_or("-"), &name, &status];
        self.row(out, change.verb.word(), super::change::colour(change.verb), cells);
    }

    pub fn row(&mut self, out: &mut String, event: &str, colour: AnsiColor, cells: [&str; 3]) {
        let [namespace, name, status] = cells.map(escape);
        self.name_width = self.name_width.max(name.chars().count());
        self.namespace_width = self.namespace_width.map(|width| width.max(namespace.len()));
        if !std::mem::replace(&mut self.has_header, true) {
            self.line(out, "TIME    ", "EVENT   ", ["NAMESPACE", "NAME", "STATUS"]);
        }
        let event = self.palette.paint(colour, format_args!("{event:EVENT_WIDTH$}"));
        self.line(out, &clock().to_string(), &event, [&namespace, &name, &status]);
    }

    fn line(
        &self,
        out: &mut String,
        time: &str,
        event: &str,
        [namespace, name, status]: [&str; 3],
    ) {
        let _ = write!(out, "{time}  {event}  ");
        if let Some(width) = self.namespace_width {
            pad(out, namespace, width);
        }
        pad(out, name, self.name_width);
        out.push_str(status);
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
}

fn pad(out: &mut String, cell: &str, width: usize) {
    out.push_str(cell);
    out.extend(std::iter::repeat_n(' ', width.saturating_sub(cell.chars().count()) + 2));
}
