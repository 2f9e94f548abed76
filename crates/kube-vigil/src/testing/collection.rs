//! The objects of one resource, their history, and the streams that follow it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;

use crate::{
    Error, ObjectKey, Result,
    selection::{fields::FieldSelector, labels::LabelSelector},
};

/// To Kubernetes, the version 0 means "any".
const FIRST_VERSION: usize = 1;

#[derive(Default)]
pub(super) struct Collection {
    objects: BTreeMap<ObjectKey, Value>,
    /// Each change raises the version by one.
    history: Vec<Change>,
    streams: Vec<Stream>,
    /// Lists and watches fail.
    pub(super) is_cut_off: bool,
    pub(super) next_write_fails_with: Option<Error>,
}

struct Change {
    key: ObjectKey,
    before: Option<Value>,
    /// For a deletion, the last state.
    after: Value,
    is_deletion: bool,
}

/// Which objects a request is about, and how much of each.
pub(super) struct Scope {
    /// Empty for all.
    pub(super) namespace: String,
    pub(super) labels: LabelSelector,
    pub(super) fields: FieldSelector,
    pub(super) metadata_only: bool,
}

/// The server's end of a watch.
pub(super) struct Stream {
    pub(super) scope: Scope,
    pub(super) wants_bookmarks: bool,
    pub(super) events: UnboundedSender<Result<Value>>,
}

impl Collection {
    pub(super) fn version(&self) -> usize {
        FIRST_VERSION + self.history.len()
    }

    pub(super) fn get(&self, key: &ObjectKey) -> Option<&Value> {
        self.objects.get(key)
    }

    /// The objects as they were at `version`, in the order of their keys.
    pub(super) fn objects_at(&self, version: usize) -> BTreeMap<&ObjectKey, &Value> {
        let mut objects: BTreeMap<_, _> = self.objects.iter().collect();
        for (_, change) in self.changes_since(version).rev() {
            match &change.before {
                Some(before) => objects.insert(&change.key, before),
                None => objects.remove(&change.key),
            };
        }
        objects
    }

    /// Gives the object as it is stored, with its new version.
    pub(super) fn commit(&mut self, key: ObjectKey, mut after: Value, is_deletion: bool) -> Value {
        let version = self.version() + 1;
        after["metadata"]["resourceVersion"] = version.to_string().into();
        let before = self.objects.remove(&key);
        if !is_deletion {
            self.objects.insert(key.clone(), after.clone());
        }
        let change = Change { key, before, after: after.clone(), is_deletion };
        self.streams.retain(|stream| !stream.events.is_closed());
        self.streams.iter().for_each(|stream| stream.tell(&change, version));
        self.history.push(change);
        after
    }

    /// Tells the stream of all that happens after `version`.
    pub(super) fn follow(&mut self, stream: Stream, version: usize) {
        self.changes_since(version).for_each(|(version, change)| stream.tell(change, version));
        self.streams.retain(|stream| !stream.events.is_closed());
        self.streams.push(stream);
    }

    pub(super) fn break_streams(&mut self, error: &Error) {
        for stream in self.streams.drain(..) {
            let _ = stream.events.send(Err(error.clone()));
        }
    }

    /// Each with the version that it made.
    fn changes_since(&self, version: usize) -> impl DoubleEndedIterator<Item = (usize, &Change)> {
        let changes = self.history.iter().enumerate().skip(version.saturating_sub(FIRST_VERSION));
        changes.map(|(index, change)| (FIRST_VERSION + index + 1, change))
    }
}

impl Scope {
    pub(super) fn contains(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let field = |path: &str| match path.split('.').fold(object, |value, name| &value[name]) {
            Value::Null if matches!(path, "spec.unschedulable" | "spec.hostNetwork") => {
                "false".into()
            }
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        (self.namespace.is_empty() || metadata["namespace"] == self.namespace)
            && self.labels.matches(|key| metadata["labels"][key].as_str())
            && self.fields.may_match(|name| Some(field(name)))
    }

    pub(super) fn render(&self, object: &Value) -> Value {
        if !self.metadata_only {
            return object.clone();
        }
        let metadata = &object["metadata"];
        json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata})
    }
}

impl Stream {
    pub(super) fn send(&self, event_type: &str, object: Value) {
        let _ = self.events.send(Ok(json!({"type": event_type, "object": object})));
    }

    pub(super) fn send_bookmark(&self, version: usize, annotations: Value) {
        let metadata = json!({"resourceVersion": version.to_string(), "annotations": annotations});
        self.send(
            "BOOKMARK",
            json!({"apiVersion": "v1", "kind": "Bookmark", "metadata": metadata}),
        );
    }

    fn tell(&self, change: &Change, version: usize) {
        let before = change.before.as_ref().filter(|before| self.scope.contains(before));
        let is_in_scope = !change.is_deletion && self.scope.contains(&change.after);
        match (before, is_in_scope) {
            (None, true) => self.send("ADDED", self.scope.render(&change.after)),
            (Some(_), true) => self.send("MODIFIED", self.scope.render(&change.after)),
            // An object that leaves the scope is shown as it last was in it.
            (Some(before), false) => {
                let mut last = self.scope.render(before);
                last["metadata"]["resourceVersion"] = version.to_string().into();
                self.send("DELETED", last);
            }
            (None, false) if self.wants_bookmarks => self.send_bookmark(version, json!({})),
            (None, false) => {}
        }
    }
}
