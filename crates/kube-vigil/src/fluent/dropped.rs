//! Finds a field that the server knows and has still left out, as it does where a feature gate is off.
//!
//! Only a field's presence counts, because servers and webhooks may rewrite its value.

use serde_json::Value;

use super::ignored::{is_default, is_directive};
use crate::{Result, error::invalid};

/// The server rewrites the first, and never returns the second.
const NOT_KEPT: [&str; 2] = ["metadata", "stringData"];
/// There the server clears what has no meaning, such as the node ports of a Service that needs none.
const TIDIED: [(&str, &str); 2] = [("Service", "spec"), ("ServiceAccount", "secrets")];

/// What `sent` leaves as it was `before` is the server's to drop.
pub(super) fn check(sent: &Value, before: &Value, stored: &Value) -> Result<()> {
    // A review, such as a TokenReview, is answered and not stored.
    if stored["metadata"]["uid"].is_null() {
        return Ok(());
    }
    let fields = sent.as_object().into_iter().flatten();
    let is_tidied = |key: &str| {
        stored["apiVersion"] == "v1"
            && TIDIED.iter().any(|it| stored["kind"] == it.0 && key == it.1)
    };
    let mut fields = fields.filter(|(key, _)| !NOT_KEPT.contains(&key.as_str()) && !is_tidied(key));
    match fields.find_map(|(key, value)| in_field(key, value, before, stored)) {
        Some(path) => Err(invalid(format!(
            "the object was written, but the server has dropped {path:.200}: leave it out, or see \
             which feature gate or webhook removes it"
        ))),
        None => Ok(()),
    }
}

fn in_field(key: &str, sent: &Value, before: &Value, stored: &Value) -> Option<String> {
    if is_directive(key) {
        return None;
    }
    Some(format!(".{key}{}", first_missing(sent, &before[key], &stored[key])?))
}

/// The path to it, which is empty if the whole of `sent` is missing.
fn first_missing(sent: &Value, before: &Value, stored: &Value) -> Option<String> {
    match sent {
        // Built-in kinds do not store zero values.
        _ if sent == before || is_default(sent) || sent["$patch"] == "delete" => None,
        Value::Object(fields) => {
            fields.iter().find_map(|(key, value)| in_field(key, value, before, stored))
        }
        Value::Array(items) => items.iter().enumerate().find_map(|(at, item)| {
            let missing = first_missing(item, &before[at], &stored[at])?;
            // Lists are merged and added to, so the item may be anywhere.
            let is_kept = |it: &Value| first_missing(item, &before[at], it).is_none();
            let is_old = before.as_array().is_some_and(|old| old.contains(item));
            let is_elsewhere = stored.as_array().is_some_and(|all| all.iter().any(is_kept));
            (!is_old && !is_elsewhere).then(|| format!("[{at}]{missing}"))
        }),
        _ => stored.is_null().then(String::new),
    }
}
