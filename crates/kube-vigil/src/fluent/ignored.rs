//! Refuses a write of which the server would ignore a part, and still answer with success.
//!
//! Where a kind has a `status` subresource, a write to the object ignores its status, and a write to
//! the subresource ignores the rest. Kinds differ in what exactly that covers, so a write that has
//! the other part is first sent as a dry run, whose answer shows what would be stored.

use serde_json::Value;

use crate::{Error, Result, call::Call, error::invalid, object::decode_json};

/// What a write is sent to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Object,
    Status,
}

/// What a write asks of the part that it is not sent to.
pub(super) struct OtherPart {
    sent_to: Part,
    /// JSON pointers with their values. Null asks that there is no such field.
    wanted: Vec<(String, Value)>,
    /// Whether a list that was sent is merged into the stored one, and does not replace it.
    lists_merge: bool,
}

impl Part {
    pub(super) fn subresource(self) -> &'static str {
        match self {
            Self::Object => "",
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
            Self::Status => {
                "nothing was written, because a write of the status can change only status: \
                 call update, patch or apply for the rest"
            }
        })
    }

    fn may_ignore(self, pointer: &str) -> bool {
        let path: Vec<_> = pointer.split('/').skip(1).collect();
        match (self, &path[..]) {
            (Self::Object, path) => path.first() == Some(&"status"),
            (Self::Status, ["metadata", field, ..]) => {
                matches!(*field, "labels" | "annotations" | "finalizers" | "ownerReferences")
            }
            (Self::Status, [field, ..]) => {
                !matches!(*field, "apiVersion" | "kind" | "metadata" | "status")
            }
            (Self::Status, []) => false,
        }
    }
}

impl OtherPart {
    /// For an object, or a patch in the shape of one.
    pub(super) fn of_fields(sent_to: Part, fields: &Value, lists_merge: bool) -> Self {
        let mut wanted = leaves(fields);
        wanted.retain(|(pointer, _)| sent_to.may_ignore(pointer));
        Self { sent_to, wanted, lists_merge }
    }

    /// For a JSON Patch.
    pub(super) fn of_operations(sent_to: Part, operations: &Value) -> Self {
        let mut wanted: Vec<(String, Value)> = Vec::new();
        for operation in operations.as_array().into_iter().flatten() {
            let (pointer, value) = match operation["op"].as_str() {
                Some("add" | "replace") => (&operation["path"], operation["value"].clone()),
                Some("remove") => (&operation["path"], Value::Null),
                Some("move") => (&operation["from"], Value::Null),
                _ => continue,
            };
            let (pointer, value) = match pointer.as_str().unwrap_or_default() {
                end if end.ends_with("/-") => (&end[..end.len() - 2], Value::Array(vec![value])),
                pointer => (pointer, value),
            };
            if sent_to.may_ignore(pointer) {
                // A later operation overrides an earlier one.
                wanted.retain(|(it, _)| !it.starts_with(pointer) && !pointer.starts_with(it));
                wanted.push((pointer.into(), value));
            }
        }
        Self { sent_to, wanted, lists_merge: true }
    }

    /// For an object, where a null is only a field that its type has not set.
    pub(super) fn without_nulls(mut self) -> Self {
        self.wanted.retain(|(_, value)| !value.is_null());
        self
    }

    /// For a new object, where a type's default values ask for nothing.
    pub(super) fn without_defaults(mut self) -> Self {
        self.wanted.retain(|(_, value)| !is_default(value));
        self
    }

    pub(super) async fn check(&self, write: &Call) -> Result<()> {
        if self.wanted.is_empty() {
            return Ok(());
        }
        let result = rehearse(write).await?;
        let is_stored = |(pointer, value): &(String, Value)| {
            self.holds(result.pointer(pointer).unwrap_or(&Value::Null), value)
        };
        if self.wanted.iter().all(is_stored) { Ok(()) } else { Err(self.sent_to.refusal()) }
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
            (Value::Null, Value::Array(items)) => items.is_empty(),
            (Value::Number(stored), Value::Number(wanted)) => stored.as_f64() == wanted.as_f64(),
            _ => stored == wanted,
        }
    }
}

/// The object as this write would leave it.
pub(super) async fn rehearse(write: &Call) -> Result<Value> {
    decode_json(&write.rehearsal().bytes().await?)
}

/// Each value that is no map, with its JSON pointer.
pub(super) fn leaves(object: &Value) -> Vec<(String, Value)> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), object)]);
    while let Some((pointer, value)) = pending.pop() {
        let Value::Object(fields) = value else {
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
fn is_directive(key: &str) -> bool {
    key.starts_with('$')
}
