//! Answers creates, replaces, patches, applies and deletes, and keeps a log of them.

use std::collections::HashMap;

use http::{Method, Response, StatusCode, header::CONTENT_TYPE};
use kube_vigil_proto::Schema;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::{
    api_error,
    collection::Collection,
    edits::is_being_deleted,
    server::{Request, json_response, unsupported},
    values::name_of,
};
use crate::{
    Error, ObjectKey, Result, call::Rehearsal, connect::ResponseBody, error::invalid,
    object::strip_server_metadata, wire::media,
};

/// More writes than this to one object, with no time between them, are taken for an endless loop.
const WRITES_PER_INSTANT: usize = 1000;

/// A write that the code under test asked for, whether or not it succeeded.
///
/// It displays as `patch deployments.apps/status default/web`.
#[derive(Clone, Debug, derive_more::Display)]
#[non_exhaustive]
#[display("{verb} {resource} {key}")]
pub struct Write {
    /// `create`, `replace`, `patch`, `apply` or `delete`.
    pub verb: &'static str,
    /// The plural, the group and any subresource, such as `deployments.apps/status`.
    pub resource: String,
    /// The object. The name is empty for a whole collection, and for one that is to be generated.
    pub key: ObjectKey,
    /// What was sent: an object, a patch, or the options of a deletion.
    pub body: Value,
}

#[derive(Default)]
pub(super) struct Writer {
    pub(super) log: Vec<Write>,
    /// What was last applied, by the object's UID, the subresource and the field manager.
    applied: HashMap<(String, String, String), Value>,
    /// By resource and object: the time of the last write, and how many came at that time.
    bursts: HashMap<(String, ObjectKey), (Instant, usize)>,
    /// A paused clock stands still during such a loop, so no timeout would end the test.
    pub(super) endless_loop: Option<Error>,
}

impl Writer {
    pub(super) fn answer(
        &mut self,
        collection: &mut Collection,
        request: &Request<'_>,
        body: &[u8],
    ) -> Result<Response<ResponseBody>> {
        let write = Write::of(request, body)?;
        if request.head.extensions.get::<Rehearsal>().is_none() {
            self.log.push(write.clone());
            self.check_for_a_loop(&write)?;
            if let Some(error) = collection.next_write_fails_with.take() {
                return Err(error);
            }
        }
        let Write { verb, key, body, .. } = write;
        let (code, answer) = match (verb, request.address.subresource) {
            ("create", "") => (StatusCode::CREATED, create(collection, request, body)?),
            ("create", "eviction") => {
                delete(collection, request, &body["deleteOptions"])?;
                (StatusCode::CREATED, success())
            }
            ("delete", "") if key.name().is_empty() => {
                (StatusCode::OK, delete_collection(collection, request, &body)?)
            }
            ("delete", "") => (StatusCode::OK, delete(collection, request, &body)?),
            ("apply", "" | "status") => (StatusCode::OK, self.apply(collection, request, body)?),
            ("replace", "" | "status") => (StatusCode::OK, update(collection, request, body)?),
            ("patch", "" | "status") => (StatusCode::OK, patch(collection, request, &body)?),
            ("patch", "scale") => (StatusCode::OK, scale(collection, request, &body)?),
            (_, other) => return Err(unsupported(&format!("{verb} on the subresource {other}"))),
        };
        Ok(json_response(code, &answer))
    }

    fn check_for_a_loop(&mut self, write: &Write) -> Result<()> {
        let now = Instant::now();
        let burst =
            self.bursts.entry((write.resource.clone(), write.key.clone())).or_insert((now, 0));
        *burst = (now, if burst.0 == now { burst.1 + 1 } else { 1 });
        if burst.1 <= WRITES_PER_INSTANT {
            return Ok(());
        }
        let message = format!(
            "the code under test is in a loop: it sent `{write}` {WRITES_PER_INSTANT} times at once"
        );
        Err(self.endless_loop.insert(invalid(message)).clone())
    }

    /// Merges the fields in, and removes those that this manager gave before and no longer does.
    fn apply(
        &mut self,
        collection: &mut Collection,
        request: &Request<'_>,
        fields: Value,
    ) -> Result<Value> {
        let entry = |object: &Value| {
            let uid = object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
            (uid, request.address.subresource.to_owned(), request.parameter("fieldManager"))
        };
        let written = match collection.get(&request.key()).cloned() {
            None if fields["metadata"]["uid"].is_string() => {
                return Err(api_error(409, "Conflict", "no object has the UID that was given"));
            }
            None if request.address.subresource.is_empty() => {
                insert(collection, request, &request.key(), fields.clone())?
            }
            None => return Err(request.not_found()),
            Some(mut object) => {
                if let Some(earlier) = self.applied.get(&entry(&object)) {
                    // A field stays as long as any manager asks for it.
                    let (ours, mut wanted) = (entry(&object), fields.clone());
                    let others =
                        self.applied.iter().filter(|(it, _)| it.0 == ours.0 && **it != ours);
                    others.for_each(|(_, theirs)| json_patch::merge(&mut wanted, theirs));
                    remove_given_up(&mut object, earlier, &wanted);
                }
                json_patch::merge(&mut object, &fields);
                update(collection, request, object)?
            }
        };
        if !is_dry_run(request, &Value::Null) {
            self.applied.insert(entry(&written), fields);
        }
        Ok(written)
    }
}

impl Write {
    fn of(request: &Request<'_>, body: &[u8]) -> Result<Self> {
        let verb = match request.head.method {
            Method::POST => "create",
            Method::PUT => "replace",
            Method::PATCH if request.header(CONTENT_TYPE) == media::APPLY_PATCH => "apply",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            ref other => return Err(unsupported(&format!("the method {other}"))),
        };
        let body = match body {
            [] => Value::Null,
            json => serde_json::from_slice(json).map_err(|_| unsupported("a body but JSON"))?,
        };
        let key = match name_of(&body) {
            Ok(name) if verb == "create" && request.address.name.is_empty() => {
                ObjectKey::new(request.address.namespace, name)
            }
            _ => request.key(),
        };
        let resource = match request.address.subresource {
            "" => request.resource.clone(),
            subresource => format!("{}/{subresource}", request.resource),
        };
        Ok(Self { verb, resource, key, body })
    }
}

fn create(collection: &mut Collection, request: &Request<'_>, object: Value) -> Result<Value> {
    let name = match (name_of(&object), object["metadata"]["generateName"].as_str()) {
        (Err(_), Some(prefix)) => format!("{prefix}{:05}", collection.version()),
        (name, _) => name?.to_owned(),
    };
    if object["metadata"]["resourceVersion"].as_str().is_some_and(|it| !it.is_empty()) {
        return Err(api_error(
            500,
            "",
            "resourceVersion should not be set on objects to be created",
        ));
    }
    let key = ObjectKey::new(request.address.namespace, &name);
    if collection.get(&key).is_some() {
        let message = format!("{} {name:?} already exists", request.resource);
        return Err(api_error(409, "AlreadyExists", message));
    }
    insert(collection, request, &key, object)
}

fn insert(
    collection: &mut Collection,
    request: &Request<'_>,
    key: &ObjectKey,
    mut object: Value,
) -> Result<Value> {
    strip_server_metadata(&mut object);
    fields_of(&mut object)?.remove("status");
    collection.store(key, object, is_dry_run(request, &Value::Null))
}

/// Every kind is taken to have a status subresource: one write sets the status or the rest.
fn update(collection: &mut Collection, request: &Request<'_>, object: Value) -> Result<Value> {
    let stored = stored(collection, request)?;
    check_preconditions(request, &stored, &object["metadata"])?;
    if is_custom(&stored) && object["metadata"]["resourceVersion"].is_null() {
        return Err(api_error(
            422,
            "Invalid",
            "metadata.resourceVersion must be specified for an update",
        ));
    }
    let finalizers =
        |object: &Value| object["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
    if is_being_deleted(&stored)
        && finalizers(&object).iter().any(|it| !finalizers(&stored).contains(it))
    {
        return Err(api_error(
            422,
            "Invalid",
            "no new finalizers can be added if the object is being deleted",
        ));
    }
    let (mut object, status) = match request.address.subresource {
        "status" => (stored, object["status"].clone()),
        _ => (object, stored["status"].clone()),
    };
    fields_of(&mut object)?.insert("status".into(), status);
    strip_server_metadata(&mut object);
    collection.store(&request.key(), object, is_dry_run(request, &Value::Null))
}

fn patch(collection: &mut Collection, request: &Request<'_>, patch: &Value) -> Result<Value> {
    let mut object = stored(collection, request)?;
    match request.header(CONTENT_TYPE) {
        media::JSON_PATCH => {
            let operations: json_patch::Patch = serde_json::from_value(patch.clone())
                .map_err(|error| invalid(format!("invalid JSON patch: {error}")))?;
            json_patch::patch(&mut object, &operations)
                .map_err(|error| api_error(422, "Invalid", error.to_string()))?;
        }
        media::STRATEGIC_PATCH if is_custom(&object) => {
            return Err(api_error(
                415,
                "UnsupportedMediaType",
                "a custom resource takes no strategic patch",
            ));
        }
        media::STRATEGIC_PATCH if needs_a_schema(patch) => {
            return Err(unsupported("a strategic patch with a list or a directive"));
        }
        media::STRATEGIC_PATCH | media::MERGE_PATCH => json_patch::merge(&mut object, patch),
        other => return Err(unsupported(&format!("a patch of the type {other:?}"))),
    }
    update(collection, request, object)
}

fn scale(collection: &mut Collection, request: &Request<'_>, body: &Value) -> Result<Value> {
    let object = patch(collection, request, body)?;
    Ok(json!({
        "apiVersion": "autoscaling/v1",
        "kind": "Scale",
        "metadata": object["metadata"],
        "spec": {"replicas": object["spec"]["replicas"]},
    }))
}

fn delete(collection: &mut Collection, request: &Request<'_>, options: &Value) -> Result<Value> {
    check_preconditions(request, &stored(collection, request)?, &options["preconditions"])?;
    let deleted = collection.delete(&request.key(), is_dry_run(request, options));
    deleted.ok_or_else(|| request.not_found())
}

fn delete_collection(
    collection: &mut Collection,
    request: &Request<'_>,
    options: &Value,
) -> Result<Value> {
    let scope = request.scope()?;
    let mut objects = collection.objects_at(collection.version());
    objects.retain(|_, object| scope.contains(object));
    for key in objects.into_keys().cloned().collect::<Vec<_>>() {
        collection.delete(&key, is_dry_run(request, options));
    }
    Ok(success())
}

fn stored(collection: &Collection, request: &Request<'_>) -> Result<Value> {
    collection.get(&request.key()).cloned().ok_or_else(|| request.not_found())
}

fn check_preconditions(request: &Request<'_>, stored: &Value, expected: &Value) -> Result<()> {
    for field in ["uid", "resourceVersion"] {
        let expected = expected[field].as_str().filter(|text| !text.is_empty());
        if expected.is_some_and(|expected| stored["metadata"][field] != expected) {
            let message = format!("{} {} has another {field} now", request.resource, request.key());
            return Err(api_error(409, "Conflict", message));
        }
    }
    Ok(())
}

fn remove_given_up(object: &mut Value, earlier: &Value, now: &Value) {
    let (Some(fields), Some(earlier)) = (object.as_object_mut(), earlier.as_object()) else {
        return;
    };
    for (name, earlier) in earlier {
        let Some(value) = fields.get_mut(name) else { continue };
        // In a map, such as the labels, others may have entries of their own.
        remove_given_up(value, earlier, &now[name]);
        // Whoever has changed a value since owns it now.
        if now[name].is_null() && value.as_object().map_or(value == earlier, Map::is_empty) {
            fields.remove(name);
        }
    }
}

/// Without lists and directives, a strategic patch is a merge patch.
fn needs_a_schema(patch: &Value) -> bool {
    match patch {
        Value::Array(_) => true,
        Value::Object(fields) => {
            fields.iter().any(|(name, value)| name.starts_with('$') || needs_a_schema(value))
        }
        _ => false,
    }
}

fn is_custom(object: &Value) -> bool {
    let text = |field: &str| object[field].as_str().unwrap_or_default();
    Schema::of(text("apiVersion"), text("kind")).is_none()
}

fn is_dry_run(request: &Request<'_>, options: &Value) -> bool {
    request.parameter("dryRun") == "All" || options["dryRun"][0] == "All"
}

fn fields_of(object: &mut Value) -> Result<&mut Map<String, Value>> {
    object.as_object_mut().ok_or_else(|| invalid("an object must be a JSON object"))
}

fn success() -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success"})
}
