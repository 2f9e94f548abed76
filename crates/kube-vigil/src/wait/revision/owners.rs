//! Who has written each field of an object, by its `managedFields`.
//!
//! The server notes that before admission runs. So what admission adds has no owner, and what it
//! changes stays with the writer.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::wait::status::{items, text};

pub(super) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// What a manager's fields say about the file that was applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// A client-side apply, which has left a record of its file.
    Recorded,
    /// A server-side apply, which owns exactly what its file has.
    Applied,
    /// Helm 3, `kubectl create` or a rollback, which own what their file has and its defaults.
    Patched,
    /// A person, or a program that made the object from who knows what.
    Author,
    Controller,
}

/// The managers that own one field, or something within it.
#[derive(Clone)]
pub(super) struct Owners<'a> {
    shares: Vec<Share<'a>>,
    /// A controller has updated the object, and so may have written all of it back.
    pub(super) may_be_rewritten: bool,
}

#[derive(Clone, Copy)]
struct Share<'a> {
    role: Role,
    fields: &'a Map<String, Value>,
    /// It owns a list or a map that has no owners for its parts, and this is such a part.
    is_by_whole: bool,
}

impl<'a> Owners<'a> {
    pub(super) fn of(live: &'a Value, wanted: &Value) -> Self {
        let writes: Vec<_> = writes(live).filter(|it| it["subresource"] != "status").collect();
        if writes.is_empty() {
            static ALL: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);
            return Self::new(vec![Share { role: Role::Author, fields: &ALL, is_by_whole: true }]);
        }
        let time = |write: &&'a Value| text(&write["time"]);
        let share = |write: &'a Value, role| {
            Some(Share { role, fields: write["fieldsV1"].as_object()?, is_by_whole: false })
        };
        let overlap = |write| Self::new(Vec::from_iter(share(write, Role::Author))).overlap(wanted);
        let main = writes.iter().copied().max_by_key(|write| (overlap(write), time(write)));
        // A client-side apply to an object that exists owns only what it has changed.
        let is_as_late = |write: &&'a Value| Some(time(write)) >= main.as_ref().map(time);
        let main = writes.iter().copied().filter(has_record).find(is_as_late).or(main);
        let role = |write: &&'a Value| {
            let (manager, is_main) = (text(&write["manager"]), Some(*write) == main);
            let is_rollback = manager == "kubectl" && write["operation"] == "Update";
            let takes_files = manager.starts_with("helm") || manager.starts_with("kubectl");
            if is_main && write["operation"] == "Apply" {
                Role::Applied
            } else if is_main && has_record(write) {
                Role::Recorded
            } else if is_main && takes_files
                || is_rollback && Some(time(write)) >= main.as_ref().map(time)
            {
                Role::Patched
            } else if is_main || takes_files {
                Role::Author
            } else {
                Role::Controller
            }
        };
        let shares = writes.iter().filter_map(|write| share(write, role(write))).collect();
        let may_be_rewritten =
            writes.iter().any(|it| role(it) == Role::Controller && it["operation"] == "Update");
        Self { shares, may_be_rewritten }
    }

    fn new(shares: Vec<Share<'a>>) -> Self {
        Self { shares, may_be_rewritten: false }
    }

    pub(super) fn member(&self, name: &str) -> Self {
        let key = format!("f:{name}");
        // A Secret's `stringData` is stored as its `data`.
        let alias = (name == "data").then_some("f:stringData");
        self.narrow(|fields| {
            [Some(&*key), alias].into_iter().filter_map(|key| fields.get(key?)).collect()
        })
    }

    pub(super) fn item(&self, item: &Value) -> Self {
        // A file may leave out part of a key, as it does a port's protocol.
        let is_its_key = |key: &str| {
            let key = key.strip_prefix("k:").and_then(|it| serde_json::from_str(it).ok());
            key.is_some_and(|key: Map<String, Value>| {
                key.iter().any(|(name, _)| item.get(name).is_some())
                    && key.iter().all(|(name, value)| item.get(name).is_none_or(|it| it == value))
            })
        };
        let by_name = format!("k:{}", serde_json::json!({"name": item["name"]}));
        self.narrow(|fields| {
            let by_key = || Some(fields.iter().find(|(key, _)| is_its_key(key))?.1);
            Vec::from_iter(fields.get(&by_name).or_else(by_key))
        })
    }

    fn narrow(&self, parts: impl Fn(&'a Map<String, Value>) -> Vec<&'a Value>) -> Self {
        let narrowed = |share: &Share<'a>| -> Vec<Share<'a>> {
            if share.fields.is_empty() {
                return vec![Share { is_by_whole: true, ..*share }];
            }
            let parts = parts(share.fields).into_iter().filter_map(Value::as_object);
            parts.map(|fields| Share { fields, ..*share }).collect()
        };
        Self { shares: self.shares.iter().flat_map(narrowed).collect(), ..*self }
    }

    /// How many of the file's values these own.
    fn overlap(&self, wanted: &Value) -> usize {
        match wanted {
            _ if self.shares.is_empty() => 0,
            Value::Object(fields) => {
                fields.iter().map(|(name, value)| self.member(name).overlap(value)).sum()
            }
            Value::Array(list) => list.iter().map(|item| self.item(item).overlap(item)).sum(),
            value => usize::from(!value.is_null() && value != ""),
        }
    }

    pub(super) fn has(&self, role: Role) -> bool {
        self.shares.iter().any(|share| share.role == role)
    }

    pub(super) fn has_by_name(&self, role: Role) -> bool {
        self.shares.iter().any(|share| share.role == role && !share.is_by_whole)
    }

    pub(super) fn has_an_author(&self) -> bool {
        self.shares.iter().any(|share| share.role != Role::Controller)
    }

    pub(super) fn has_an_author_by_name(&self) -> bool {
        self.shares.iter().any(|share| share.role != Role::Controller && !share.is_by_whole)
    }

    /// Whether this is a list whose items have owners of their own.
    pub(super) fn is_keyed(&self) -> bool {
        self.shares.iter().any(|share| share.fields.keys().any(|key| key.starts_with("k:")))
    }
}

pub(super) fn is_autoscaled(live: &Value) -> bool {
    writes(live).any(|write| {
        let manager = text(&write["manager"]);
        let scales = write["subresource"] == "scale" || manager == "kube-controller-manager";
        scales
            && !manager.starts_with("kubectl")
            && write["fieldsV1"]["f:spec"]["f:replicas"].is_object()
    })
}

fn writes(live: &Value) -> impl Iterator<Item = &Value> {
    items(&live["metadata"]["managedFields"])
}

fn has_record(write: &&Value) -> bool {
    write["fieldsV1"]["f:metadata"]["f:annotations"][format!("f:{LAST_APPLIED}")].is_object()
}
