//! Refuses a write of which the server would ignore a part, and still answer with success.
//!
//! Where a kind has a `status` subresource, a write to the object ignores its status, and a write to
//! the subresource ignores the rest. Kinds differ in what exactly that covers, so a write that has
//! the other part is first sent as a dry run, whose answer shows what would be stored.

use serde_json::Value;

use super::Query;
use crate::{
    Error, Result, call::Call, error::invalid, object::decode_json, wire::media::JSON_PATCH,
};

/// What a write is sent to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Object,
    /// An object whose spec is fixed too, once it exists.
    Metadata,
    Status,
}

/// What a write asks of the part that it is not sent to.
pub(super) struct OtherPart {
    sent_to: Part,
    /// JSON pointers with their values. Null asks that there is no such field.
    wanted: Vec<(String, Value)>,
    /// Pointers to what a JSON Patch changes without saying what it is to become.
    changed: Vec<String>,
    /// Whether a list that was sent is merged into the stored one, and does not replace it.
    lists_merge: bool,
}

impl<K> Query<K> {
    /// What a write to an existing object can change.
    pub(super) fn main_part(&self) -> Part {
        match (self.api_kind().group(), self.api_kind().plural()) {
            ("", "namespaces") | ("certificates.k8s.io", "certificatesigningrequests") => {
                Part::Metadata
            }
            _ => Part::Object,
        }
    }
}

impl Part {
    pub(super) fn subresource(self) -> &'static str {
        match self {
            Self::Object | Self::Metadata => "",
            Self::Status => "/status",
        }
    }

    /// The error for a write to this part that asks for a change of the other.
    pub(super) fn refusal(self) -> Error {
        invalid(match self {
            Self::Object => {
                "nothing was written, because the server would ignore the status: leave it out, \
                 and write it with update_status, patch_status or on_status"
            }
            Self::Metadata => {
                "nothing was written, because the server would ignore the spec or the status of \
                 this kind: write them through their subresources, as with update_status or raw"
            }
            Self::Status => {
                "nothing was written, because a write of the status can change only status: \
                 call update, patch or apply for the rest"
            }
        })
    }

    /// The top-level fields that a write to the object itself may leave as they are.
    pub(super) fn fixed_fields(self) -> &'static [&'static str] {
        match self {
            Self::Object => &["status"],
            Self::Metadata => &["spec", "status"],
            Self::Status => &[],
        }
    }

    fn may_ignore(self, pointer: &str) -> bool {
        let path: Vec<_> = pointer.split('/').skip(1).collect();
        match (self, &path[..]) {
            (_, []) => false,
            (Self::Object | Self::Metadata, [field, ..]) => self.fixed_fields().contains(field),
            (Self::Status, ["metadata", field, ..]) => {
                matches!(*field, "labels" | "annotations" | "finalizers" | "ownerReferences")
            }
            (Self::Status, [field, ..]) => {
                !matches!(*field, "apiVersion" | "kind" | "metadata" | "status")
            }
        }
    }
}

impl OtherPart {
    /// For an object, or a patch in the shape of one.
    pub(super) fn of_fields(sent_to: Part, fields: &Value, lists_merge: bool) -> Self {
        let mut wanted = leaves(fields);
        wanted.retain(|(pointer, value)| sent_to.may_ignore(pointer) && !value.is_object());
        Self { sent_to, wanted, changed: Vec::new(), lists_merge }
    }

    /// For a JSON Patch.
    pub(super) fn of_operations(sent_to: Part, operations: &Value) -> Self {
        let mut part = Self { sent_to, wanted: Vec::new(), changed: Vec::new(), lists_merge: true };
        for operation in operations.as_array().into_iter().flatten() {
            let [op, path, from] = ["op", "path", "from"].map(|it| operation[it].as_str());
            let (path, from) = (path.unwrap_or_default(), from.unwrap_or_default());
            match op {
                Some("replace") => part.expect((path, Some(operation["value"].clone()))),
                Some("add") => part.expect(unless_in_list(path, Some(operation["value"].clone()))),
                Some("remove") => part.expect(unless_in_list(path, Some(Value::Null))),
                Some("copy") => part.expect(unless_in_list(path, None)),
                Some("move") => {
                    part.expect(unless_in_list(from, Some(Value::Null)));
                    part.expect(unless_in_list(path, None));
                }
                _ => {}
            }
        }
        part
    }

    fn expect(&mut self, (pointer, value): (&str, Option<Value>)) {
        if !self.sent_to.may_ignore(pointer) {
            return;
        }
        // A later operation overrides an earlier one.
        self.wanted.retain(|(it, _)| !it.starts_with(pointer) && !pointer.starts_with(it));
        match value {
            Some(value) => self.wanted.push((pointer.into(), value)),
            None => self.changed.push(pointer.into()),
        }
    }

    /// For an object, where a null or an empty text is only a field that its type has not set.
    pub(super) fn without_blanks(mut self) -> Self {
        self.wanted.retain(|(_, value)| !value.is_null() && value != "");
        self
    }

    /// For a new object, where a type's default values ask for nothing.
    pub(super) fn without_defaults(mut self) -> Self {
        self.wanted.retain(|(_, value)| !is_default(value));
        self
    }

    pub(super) async fn check(&self, write: &Call) -> Result<()> {
        if self.wanted.is_empty() && self.changed.is_empty() {
            return Ok(());
        }
        let result = rehearse(write).await?;
        let mut is_stored = self.wanted.iter().all(|(pointer, value)| {
            self.holds(result.pointer(pointer).unwrap_or(&Value::Null), value)
        });
        if is_stored && !self.changed.is_empty() {
            // An empty patch shows the stored object, and needs no right to read.
            let before = rehearse(&write.clone().body(JSON_PATCH, "[]")).await?;
            is_stored = self.changed.iter().all(|it| result.pointer(it) != before.pointer(it));
        }
        if is_stored { Ok(()) } else { Err(self.sent_to.refusal()) }
    }

    fn holds(&self, stored: &Value, wanted: &Value) -> bool {
        match (stored, wanted) {
            (_, Value::Object(fields)) => {
                fields.iter().all(|(key, it)| is_directive(key) || self.holds(&stored[key], it))
            }
            (Value::Array(stored), Value::Array(items)) if self.lists_merge => {
                items.iter().all(|item| stored.iter().any(|it| self.holds(it, item)))
            }
            (Value::Array(stored), Value::Array(items)) => {
                stored.len() == items.len()
                    && stored.iter().zip(items).all(|(it, item)| self.holds(it, item))
            }
            // Kubernetes does not tell a zero value from one that is left out.
            (Value::Null, wanted) => is_default(wanted),
            (Value::Number(stored), Value::Number(wanted)) => stored.as_f64() == wanted.as_f64(),
            _ => stored == wanted,
        }
    }
}

/// The items of a list shift when one comes or goes, so all that is sure is that the list changes.
fn unless_in_list(pointer: &str, value: Option<Value>) -> (&str, Option<Value>) {
    match pointer.rsplit_once('/') {
        Some((list, last)) if last == "-" || last.parse::<usize>().is_ok() => (list, None),
        _ => (pointer, value),
    }
}

/// The object as this write would leave it.
pub(super) async fn rehearse(write: &Call) -> Result<Value> {
    decode_json(&write.rehearsal().bytes().await?)
}

/// Each value that has no fields, with its JSON pointer.
pub(super) fn leaves(object: &Value) -> Vec<(String, Value)> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), object)]);
    while let Some((pointer, value)) = pending.pop() {
        let Some(fields) = value.as_object().filter(|fields| !fields.is_empty()) else {
            found.push((pointer, value.clone()));
            continue;
        };
        for (key, value) in fields.iter().filter(|(key, _)| !is_directive(key)) {
            let key = key.replace('~', "~0").replace('/', "~1");
            pending.push((format!("{pointer}/{key}"), value));
        }
    }
    found
}

/// Whether it has only the values that a type's `Default` gives.
pub(super) fn is_default(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_default),
    }
}

/// Such as `$patch`, in a strategic patch.
pub(super) fn is_directive(key: &str) -> bool {
    key.starts_with('$')
}
