//! Objects and events as the host language gets them.

use kube_vigil::{ApiKind, ObjectId, Verb};

use crate::{Event, Object};

pub(crate) const SYNCED: &str = r#"{"type":"SYNCED"}"#;

/// The object's JSON as text.
pub fn to_json(object: &Object) -> String {
    String::from_utf8_lossy(&object.json()).into_owned()
}

/// A deletion of which no state is known gets an object with just the name, the UID and the version.
fn object_of(event: &Event, id: &ObjectId, kind: &ApiKind) -> String {
    event.object().map_or_else(|| id.to_object(kind).to_string(), to_json)
}

/// A line of a watch, or nothing for the end of the initial state.
pub(crate) fn as_the_server_sends(event: &Event, kind: &ApiKind) -> String {
    let Some((verb, id)) = event.verb().zip(event.id()) else { return String::new() };
    format!("{{\"type\":\"{}\",\"object\":{}}}\n", verb.as_str(), object_of(event, id, kind))
}

pub(crate) fn of_event(event: &Event, kind: &ApiKind) -> String {
    let Some((verb, id)) = event.verb().zip(event.id()) else { return SYNCED.into() };
    let object = object_of(event, id, kind);
    match verb {
        Verb::Deleted { inferred } => {
            format!(r#"{{"type":"DELETED","inferred":{inferred},"object":{object}}}"#)
        }
        verb => format!(r#"{{"type":"{}","object":{object}}}"#, verb.as_str()),
    }
}

pub(crate) fn of_event_with_old(event: &Event, kind: &ApiKind) -> String {
    match event {
        Event::Modified { object, old: Some(old), .. } => {
            format!(r#"{{"type":"MODIFIED","object":{},"old":{}}}"#, to_json(object), to_json(old))
        }
        event => of_event(event, kind),
    }
}

pub(crate) fn of_call(call: u64, event: &Event, kind: &ApiKind) -> String {
    format!(r#"{{"type":"CALL","call":{call},"event":{}}}"#, of_event(event, kind))
}
