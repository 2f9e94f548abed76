//! Which cells a row has.

use std::{collections::HashMap, iter, sync::Arc};

use anstyle::AnsiColor;
use kube_vigil::{ApiKind, TABLE_MEMBER};
use serde_json::Value;

use super::{
    Change, Status, Verb,
    change::colour,
    node::Node,
    summary,
    table::Cell,
    template::{Path, joined},
};
use crate::terminal::clock;

const NONE: &str = "<none>";
/// Such as `CrashLoopBackOff` or `CreateContainerError`.
const STATUS_WIDTH: usize = 20;

/// What the flags and the targets add to a row.
#[derive(Clone, Default)]
pub struct Columns {
    pub shows_kind: bool,
    pub shows_namespace: bool,
    pub label_keys: Vec<String>,
    pub shows_labels: bool,
    /// The server's headers for each kind. An inferred deletion comes without them.
    pub wide_headers: HashMap<Arc<ApiKind>, Vec<String>>,
}

impl Columns {
    /// The time, the event, the name and a summary.
    pub fn plain(&self, change: &Change, object: Node) -> Vec<Cell> {
        let kind = &change.kind;
        let status = match change.verb {
            Verb::Deleted { inferred: true } => "(inferred)".into(),
            verb => summary::of(kind, object, matches!(verb, Verb::Deleted { .. })),
        };
        let mut cells = self.start_of(change);
        cells.push(Cell::new("STATUS", &status).at_least(2 * STATUS_WIDTH));
        cells.extend(self.labels(object));
        cells
    }

    /// The same, with the server's columns in place of the summary.
    pub fn wide(&mut self, change: &Change, object: Node) -> Vec<Cell> {
        let table = object.get(TABLE_MEMBER).fields();
        let text = |node: &Node| {
            if node.is_null() {
                String::new()
            } else {
                node.string().unwrap_or(node.0.into()).into_owned()
            }
        };
        let headers = table.get("columns").items();
        if !headers.is_empty() {
            let headers = headers.iter().map(|header| text(header).to_uppercase());
            self.wide_headers.insert(change.kind.clone(), headers.collect());
        }
        let Some(headers) = self.wide_headers.get(&change.kind) else {
            return self.plain(change, object);
        };
        let texts = match change.verb {
            Verb::Deleted { inferred: true } => vec![String::new(), "(inferred)".into()],
            _ => table.get("cells").items().iter().map(text).collect(),
        };
        let mut cells = self.start_of(change);
        let mut has_name = false;
        for (header, text) in
            headers.iter().zip(texts.into_iter().chain(iter::repeat(String::new())))
        {
            match header.as_str() {
                // A CRD may have a second column of this name.
                "NAME" if !has_name => has_name = true,
                "STATUS" => cells.push(Cell::new(header, &text).at_least(STATUS_WIDTH)),
                "RESTARTS" | "IP" => {
                    cells.push(Cell::new(header, &text).at_least("255.255.255.255".len()))
                }
                _ => cells.push(Cell::new(header, &text)),
            }
        }
        cells.extend(self.labels(object));
        cells
    }

    /// A status event, in the columns of the plain table.
    pub fn status(&self, status: &Status) -> Vec<Cell> {
        let mut cells = self.start(status.kind.word(), status.kind.colour(), "", &status.resource);
        cells.push(
            Cell::new("STATUS", status.reason.as_deref().unwrap_or_default())
                .at_least(2 * STATUS_WIDTH),
        );
        cells.extend(self.label_headers().map(|header| Cell::new(&header, "")));
        cells
    }

    fn start_of(&self, change: &Change) -> Vec<Cell> {
        let id = &change.id;
        let name = if self.shows_kind {
            format!("{}/{}", change.kind.kind().to_lowercase(), id.name())
        } else {
            id.name().to_owned()
        };
        self.start(change.verb.as_str(), colour(change.verb), id.namespace().unwrap_or("-"), &name)
    }

    fn start(&self, event: &str, colour: AnsiColor, namespace: &str, name: &str) -> Vec<Cell> {
        let mut cells =
            vec![Cell::new("TIME", &clock().to_string()).exactly(8), event_cell(event, colour)];
        if self.shows_namespace {
            cells.push(Cell::new("NAMESPACE", namespace).at_least(12));
        }
        cells.push(Cell::new("NAME", name).at_least(if self.shows_kind { 36 } else { 32 }));
        cells
    }

    /// As in kubectl, a key's prefix is left out.
    fn label_headers(&self) -> impl Iterator<Item = String> {
        let of_keys =
            self.label_keys.iter().map(|key| key.rsplit('/').next().unwrap_or(key).to_uppercase());
        of_keys.chain(self.shows_labels.then(|| "LABELS".into()))
    }

    fn labels(&self, object: Node) -> Vec<Cell> {
        if self.label_keys.is_empty() && !self.shows_labels {
            return Vec::new();
        }
        let labels = object.get("metadata").get("labels").fields();
        let text = |node: Node| node.string().unwrap_or_default().into_owned();
        let mut pairs: Vec<_> =
            labels.0.iter().map(|(key, value)| (text(*key), text(*value))).collect();
        pairs.sort();
        let all =
            Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
        let values = self.label_keys.iter().map(|key| text(labels.get(key)));
        let values = values.chain([if all.is_empty() { NONE.into() } else { all }]);
        self.label_headers().zip(values).map(|(header, value)| Cell::new(&header, &value)).collect()
    }
}

pub fn event_cell(event: &str, colour: AnsiColor) -> Cell {
    Cell::new("EVENT", event).exactly("MODIFIED".len()).coloured(colour)
}

pub fn custom(columns: &[(String, Path)], object: &Value) -> Vec<Cell> {
    let cell = |(header, path): &(String, Path)| {
        let mut values = path.find(object);
        values.retain(|value| !value.is_null());
        match &values[..] {
            [] => Cell::new(header, NONE),
            values => Cell::new(header, &joined(values, ",")),
        }
    };
    columns.iter().map(cell).collect()
}
