//! Objects, events and errors, made by hand.

use kube_vigil_proto::scan_object;
use serde::Serialize;
use serde_json::Value;

use crate::{
    Error, ErrorKind, Event, Object, ObjectId, Result, Status, error::invalid, object::to_json,
};

/// An object with these fields. `fields` is a `K`, or anything that serializes to a part of one.
///
/// It needs a `metadata.name`. A missing UID is made from the name, and a missing version is `1`.
pub fn object<K>(fields: impl Serialize) -> Result<Object<K>> {
    let mut object = to_json(&fields)?;
    let uid = format!("uid-of-{}", name_of(&object)?);
    for (field, default) in [("uid", &*uid), ("resourceVersion", "1")] {
        if object["metadata"][field].is_null() {
            object["metadata"][field] = default.into();
        }
    }
    to_object(&object)
}

/// The event of an object that is new to the view.
pub fn added<K>(object: Object<K>) -> Event<K> {
    Event::Added { object }
}

/// The event of a change. Only a cache's subscribers are given the `old` state.
pub fn modified<K>(object: Object<K>, old: Option<Object<K>>) -> Event<K> {
    Event::Modified { object, old }
}

/// The event of a deletion that the server told of.
pub fn deleted<K>(last: Object<K>) -> Event<K> {
    Event::Deleted { id: last.id().clone(), last: Some(last), inferred: false }
}

/// The event of a deletion that a list found. As from a plain watch, it has no last state.
pub fn inferred_deletion<K>(object: &Object<K>) -> Event<K> {
    Event::Deleted { id: object.id().clone(), last: None, inferred: true }
}

/// The event of an unchanged object that a subscriber sees again.
pub fn resynced<K>(object: Object<K>) -> Event<K> {
    Event::Resynced { object }
}

/// An error of this class.
pub fn error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error::new(kind, message)
}

/// An error as a server gives it, such as `api_error(409, "Conflict", "it has changed")`.
pub fn api_error(code: u16, reason: &str, message: impl Into<String>) -> Error {
    let (reason, message) = (reason.into(), message.into());
    Error::from_status(Status { code, reason, message, ..Status::default() })
}

pub(super) fn name_of(object: &Value) -> Result<&str> {
    let name = object["metadata"]["name"].as_str().filter(|name| !name.is_empty());
    name.ok_or_else(|| invalid("an object needs a metadata.name"))
}

pub(super) fn to_object<K>(object: &Value) -> Result<Object<K>> {
    let json = object.to_string().into_bytes();
    let scanned = scan_object(&json)
        .map_err(|fault| invalid(format!("the object's metadata is malformed: {fault}")))?;
    Ok(Object::from_json(ObjectId(scanned.identity()), json))
}
