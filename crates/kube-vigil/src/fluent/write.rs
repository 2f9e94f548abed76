//! Writes that take one request: `create`, `replace`, `apply`, `patch` and `scale`.

use std::{fmt, marker::PhantomData};

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{BoxFuture, Query};
use crate::{
    Error, Result,
    call::Call,
    error::invalid,
    object::{decode_json, strip_metadata_kind, to_json},
    wire::media::{APPLY_PATCH, JSON, JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH},
};

/// Each returns the object as the server stored it. Its name and namespace come from the query
/// or from the object; `kind` and `apiVersion` are filled in.
impl<K: DeserializeOwned> Query<K> {
    /// Creates the object. `metadata.generateName` may stand in for a name.
    pub fn create(&self, object: &K) -> impl Future<Output = Result<K>> + use<K>
    where
        K: Serialize,
    {
        written(to_json(object).and_then(|mut object| {
            let path = self.target_of("create", &mut object)?.collection;
            Ok(self.write_call(Method::POST, path).body(JSON, object.to_string()))
        }))
    }

    /// Replaces the whole object. If it has a resourceVersion that is no longer the server's,
    /// the write fails with a conflict.
    pub fn replace(&self, object: &K) -> impl Future<Output = Result<K>> + use<K>
    where
        K: Serialize,
    {
        written(to_json(object).and_then(|mut object| {
            if self.settings.hides_fields {
                return Err(would_erase("replace"));
            }
            let path = self.target_of("replace", &mut object)?.object_path("replace")?;
            Ok(self.write_call(Method::PUT, path).body(JSON, object.to_string()))
        }))
    }

    /// Server-side apply: creates the object, or sets the fields given and removes those that
    /// this [field manager](Self::field_manager) gave before and no longer does.
    ///
    /// `fields` is a `K`, or anything that serializes to a part of one.
    pub fn apply(&self, fields: &impl Serialize) -> Apply<K> {
        let prepared = to_json(fields).and_then(|mut object| {
            // Only an object that was read from the server has a UID.
            if self.settings.hides_fields && object["metadata"]["uid"].is_string() {
                return Err(would_erase("apply"));
            }
            if self.watch_options.metadata_only {
                strip_metadata_kind(&mut object);
            }
            let path = self.target_of("apply", &mut object)?.object_path("apply")?;
            // The server refuses them, and an object that was read from it has them.
            if let Value::Object(metadata) = &mut object["metadata"] {
                metadata.remove("managedFields");
            }
            Ok((path, to_yaml(&object)))
        });
        Apply {
            query: self.clone().cast(),
            prepared,
            force: false,
            status: false,
            kind: PhantomData,
        }
    }

    /// Patches the named object.
    pub fn patch(&self, patch: Patch) -> impl Future<Output = Result<K>> + use<K> {
        written(self.patch_call("patch", "", patch))
    }

    /// Patches the named object's `status` subresource. The patch is written against the whole
    /// object, as in `{"status": {"phase": "Done"}}`.
    pub fn patch_status(&self, patch: Patch) -> impl Future<Output = Result<K>> + use<K> {
        written(self.patch_call("patch_status", "/status", patch))
    }
}

impl<K> Query<K> {
    /// Sets the replicas of the named object, of any kind that has a `scale` subresource.
    pub fn scale(&self, replicas: u32) -> impl Future<Output = Result<()>> + use<K> {
        let patch = Patch::merge(json!({"spec": {"replicas": replicas}}));
        let call = self.patch_call("scale", "/scale", patch);
        async move { call?.bytes().await.map(drop) }
    }

    fn patch_call(&self, verb: &str, subresource: &str, patch: Patch) -> Result<Call> {
        let path = self.object_path(verb)? + subresource;
        Ok(self.write_call(Method::PATCH, path).body(patch.media_type, patch.body?.to_string()))
    }
}

/// A change to part of an object.
#[derive(Clone)]
pub struct Patch {
    media_type: &'static str,
    body: Result<Value>,
}

impl Patch {
    /// A JSON Patch (RFC 6902): a list of operations, applied in order, all or none.
    pub fn json(operations: impl Serialize) -> Self {
        let shape =
            (Value::is_array as fn(&Value) -> bool, "a JSON patch must be a list of operations");
        Self::new(JSON_PATCH, operations, shape)
    }

    /// A JSON Merge Patch (RFC 7386): maps are merged, lists are replaced, and `null` removes.
    pub fn merge(fields: impl Serialize) -> Self {
        Self::new(MERGE_PATCH, fields, (Value::is_object, "a merge patch must be a JSON object"))
    }

    /// Like [`merge`](Self::merge), but lists such as a pod's containers are merged by their key.
    /// Only built-in kinds take it.
    pub fn strategic(fields: impl Serialize) -> Self {
        Self::new(
            STRATEGIC_PATCH,
            fields,
            (Value::is_object, "a strategic patch must be a JSON object"),
        )
    }

    fn new(
        media_type: &'static str,
        body: impl Serialize,
        (fits, rule): (fn(&Value) -> bool, &str),
    ) -> Self {
        let body =
            to_json(&body).and_then(|body| Some(body).filter(fits).ok_or_else(|| invalid(rule)));
        Self { media_type, body }
    }
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Patch").field(&self.media_type).finish_non_exhaustive()
    }
}

/// A server-side apply, made by [`Query::apply`]. Await it to send it.
#[must_use = "nothing is sent until this is awaited"]
pub struct Apply<K> {
    query: Query<()>,
    /// The path and the body.
    prepared: Result<(String, String)>,
    force: bool,
    status: bool,
    kind: PhantomData<fn() -> K>,
}

impl<K> Apply<K> {
    /// Takes over fields that another manager owns, where the apply would fail with a conflict.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Applies to the `status` subresource.
    pub fn on_status(mut self) -> Self {
        self.status = true;
        self
    }
}

impl<K: DeserializeOwned + 'static> IntoFuture for Apply<K> {
    type Output = Result<K>;
    type IntoFuture = BoxFuture<K>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (path, body) = self.prepared?;
            let path = if self.status { path + "/status" } else { path };
            let call = self.query.write_call(Method::PATCH, path);
            let call = call.param("force", if self.force { "true" } else { "" });
            written(Ok(call.body(APPLY_PATCH, body))).await
        })
    }
}

impl<K> fmt::Debug for Apply<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Apply").field(&self.query).finish_non_exhaustive()
    }
}

/// A mistake in making the call comes out only when this is awaited, like any other error.
async fn written<K: DeserializeOwned>(call: Result<Call>) -> Result<K> {
    let call = call?;
    decode_written(&call, &call.bytes().await?)
}

pub(super) fn decode_written<K: DeserializeOwned>(call: &Call, answer: &[u8]) -> Result<K> {
    decode_json(answer).map_err(|error| {
        call.blame(error.context("the write succeeded, but its answer is unreadable"))
    })
}

fn would_erase(verb: &str) -> Error {
    invalid(format!(
        "{verb} would erase the fields that metadata_only leaves out: call update or patch"
    ))
}

/// JSON is YAML, once the characters that YAML forbids or reads as line breaks are escaped.
fn to_yaml(object: &Value) -> String {
    let mut yaml = String::new();
    for c in object.to_string().chars() {
        if c.is_control()
            || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
        {
            yaml.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            yaml.push(c);
        }
    }
    yaml
}
