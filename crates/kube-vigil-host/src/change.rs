//! Events as the host language gets them.

use kube_vigil::{ApiKind, Event, ObjectId, Verb};
use serde_json::Value;

use crate::Object;

/// The library's `Event` can be neither made nor edited from here, and a restart or a retry does both.
pub(crate) enum Item {
    Change(Change),
    Synced,
}

pub(crate) struct Change {
    pub(crate) verb: Verb,
    pub(crate) id: ObjectId,
    /// A plain watch keeps no bodies, so it has none for an object that a list lacks.
    pub(crate) object: Option<Object>,
}

impl From<Event<Value>> for Item {
    fn from(event: Event<Value>) -> Self {
        match event.verb().zip(event.id().cloned()) {
            Some((verb, id)) => Self::Change(Change { verb, id, object: event.object().cloned() }),
            None => Self::Synced,
        }
    }
}

impl Item {
    pub(crate) fn to_json(&self, kind: &ApiKind) -> String {
        match self {
            Self::Change(change) => change.to_json(kind),
            Self::Synced => r#"{"type":"SYNCED"}"#.into(),
        }
    }
}

impl Change {
    pub(crate) fn to_json(&self, kind: &ApiKind) -> String {
        let object =
            self.object.as_ref().map_or_else(|| self.id.to_object(kind).to_string(), to_json);
        match self.verb {
            Verb::Deleted { inferred } => {
                format!(r#"{{"type":"DELETED","inferred":{inferred},"object":{object}}}"#)
            }
            verb => format!(r#"{{"type":"{}","object":{object}}}"#, verb.as_str()),
        }
    }
}

/// The object's JSON as text.
pub fn to_json(object: &Object) -> String {
    String::from_utf8_lossy(&object.json()).into_owned()
}
