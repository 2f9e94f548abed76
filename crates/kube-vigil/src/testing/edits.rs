//! What a server does to an object as it is written: the metadata that it owns, and finalizers.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

use super::collection::Collection;
use crate::{ObjectKey, Result, error::invalid, object::SERVER_METADATA};

impl Collection {
    /// Makes `object` the state under `key`, and gives what is then stored. Of the server's
    /// metadata, what it lacks is carried over.
    pub(super) fn store(&mut self, key: &ObjectKey, object: Value, dry_run: bool) -> Result<Value> {
        let mut object = normalized(key, object)?;
        match self.get(key) {
            Some(stored) => {
                carry_metadata(stored, &mut object);
                if object["metadata"]["uid"] != stored["metadata"]["uid"] {
                    return Err(invalid(format!("{key} has another UID: delete it first")));
                }
                if object == *stored {
                    return Ok(object);
                }
            }
            None => {
                let uid = format!("uid-{:016x}", fastrand::u64(..));
                let metadata = &mut object["metadata"];
                set_if_unset(metadata, "uid", uid.into());
                set_if_unset(metadata, "generation", 1.into());
                set_if_unset(metadata, "creationTimestamp", now());
            }
        }
        // A test may put a pod that is in its grace period, and that one stays until it is deleted.
        let was_held = self.get(key).is_some_and(has_finalizers);
        let is_gone = was_held && is_being_deleted(&object) && !has_finalizers(&object);
        Ok(if dry_run { object } else { self.commit(key.clone(), object, is_gone) })
    }

    /// Removes the object, or marks it if finalizers hold it. There is none if it does not exist.
    pub(super) fn delete(&mut self, key: &ObjectKey, dry_run: bool) -> Option<Value> {
        let mut object = self.get(key)?.clone();
        let is_held = has_finalizers(&object);
        if is_held && is_being_deleted(&object) {
            return Some(object);
        }
        if is_held {
            object["metadata"]["deletionTimestamp"] = now();
            object["metadata"]["deletionGracePeriodSeconds"] = 0.into();
            raise_generation(&mut object);
        }
        Some(if dry_run { object } else { self.commit(key.clone(), object, !is_held) })
    }
}

fn normalized(key: &ObjectKey, mut object: Value) -> Result<Value> {
    drop_nulls(&mut object);
    let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) else {
        return Err(invalid("an object and its metadata must each be a JSON object"));
    };
    if metadata.get("name").is_some_and(|name| name != key.name()) {
        return Err(invalid(format!("the name of {key} cannot be changed")));
    }
    metadata.insert("name".into(), key.name().into());
    match key.namespace() {
        Some(namespace) => metadata.insert("namespace".into(), namespace.into()),
        None => metadata.remove("namespace"),
    };
    metadata.retain(|_, value| {
        *value != Value::Array(Vec::new()) && *value != Value::Object(Map::new())
    });
    // Watches could not read it, and would fail far from the cause.
    super::values::to_object::<()>(&object)?;
    if object["kind"] == "Secret" && object["apiVersion"] == "v1" {
        encode_string_data(&mut object)?;
    }
    Ok(object)
}

fn encode_string_data(secret: &mut Value) -> Result<()> {
    let Some(texts) = secret.as_object_mut().and_then(|secret| secret.remove("stringData")) else {
        return Ok(());
    };
    let texts: std::collections::BTreeMap<String, String> = serde_json::from_value(texts)
        .map_err(|_| invalid("a Secret's stringData must map names to texts"))?;
    let encoded = texts.into_iter().map(|(name, text)| (name, BASE64_STANDARD.encode(text)));
    json_patch::merge(&mut secret["data"], &Value::from_iter(encoded));
    Ok(())
}

fn carry_metadata(stored: &Value, object: &mut Value) {
    for field in SERVER_METADATA {
        set_if_unset(&mut object["metadata"], field, stored["metadata"][field].clone());
    }
    object["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
    drop_nulls(&mut object["metadata"]);
    let keeps_generation = object["metadata"]["generation"] == stored["metadata"]["generation"];
    if keeps_generation && !intent(stored).eq(intent(object)) {
        raise_generation(object);
    }
}

/// The fields that the generation counts.
fn intent(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let fields = object.as_object().into_iter().flatten();
    let fields = fields.filter(|(name, _)| !matches!(name.as_str(), "metadata" | "status"));
    std::collections::BTreeMap::from_iter(fields).into_iter()
}

fn raise_generation(object: &mut Value) {
    let generation = &mut object["metadata"]["generation"];
    *generation = generation.as_i64().unwrap_or_default().saturating_add(1).into();
}

pub(super) fn is_being_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn has_finalizers(object: &Value) -> bool {
    !object["metadata"]["finalizers"].is_null()
}

fn set_if_unset(metadata: &mut Value, field: &str, value: Value) {
    if metadata[field].is_null() {
        metadata[field] = value;
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn now() -> Value {
    format!("{:.0}", jiff::Timestamp::now()).into()
}
