//! `patch`, `patch_status` and `scale`.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Query,
    ignored::{OtherPart, Part},
};
use crate::{
    Result,
    error::invalid,
    object::{Partial, strip_metadata_kind, to_json},
    wire::media::{JSON_PATCH, MERGE_PATCH, STRATEGIC_PATCH},
};

impl<K: DeserializeOwned> Query<K> {
    /// Patches the named object.
    pub fn patch(&self, patch: Patch) -> impl Future<Output = Result<K>> + use<K> {
        self.clone().send_patch("patch", self.main_part(), patch)
    }

    /// Patches the named object's `status` subresource. The patch is written against the whole
    /// object, as in `{"status": {"phase": "Done"}}`.
    pub fn patch_status(&self, patch: Patch) -> impl Future<Output = Result<K>> + use<K> {
        self.clone().send_patch("patch_status", Part::Status, patch)
    }

    async fn send_patch(self, verb: &'static str, part: Part, patch: Patch) -> Result<K> {
        let path = self.object_path(verb)? + part.subresource();
        let mut body = patch.body?;
        match Partial::of(&body) {
            // The fields that were not read would go as nulls or zeros.
            Some(Partial::MetadataOnly) if is_only_metadata(&body) => {}
            Some(partial) => return Err(partial.refusal(verb)),
            None => {}
        }
        strip_metadata_kind(&mut body);
        self.check_scope(&body["metadata"])?;
        let other_part = match patch.media_type {
            JSON_PATCH => OtherPart::of_operations(part, &body),
            media_type => OtherPart::of_fields(part, &body, media_type == STRATEGIC_PATCH),
        };
        let call = self.write_call(Method::PATCH, path).body(patch.media_type, body.to_string());
        other_part.check(&call).await?;
        self.send(&call, &body, &Value::Null).await
    }
}

fn is_only_metadata(fields: &Value) -> bool {
    let mut keys = fields.as_object().into_iter().flat_map(|fields| fields.keys());
    keys.all(|key| matches!(&**key, "apiVersion" | "kind" | "metadata"))
}

impl<K> Query<K> {
    /// Sets the replicas of the named object, of any kind that has a `scale` subresource.
    pub fn scale(&self, replicas: u32) -> impl Future<Output = Result<()>> + use<K> {
        let patch = json!({"spec": {"replicas": replicas}}).to_string();
        let call = self
            .object_path("scale")
            .map(|path| self.write_call(Method::PATCH, path + "/scale").body(MERGE_PATCH, patch));
        async move { call?.bytes().await.map(drop) }
    }
}

/// A change to part of an object.
#[derive(Clone, derive_more::Debug)]
#[debug("Patch({media_type:?}, ..)")]
pub struct Patch {
    media_type: &'static str,
    body: Result<Value>,
}

impl Patch {
    /// A JSON Patch (RFC 6902): a list of operations, applied in order, all or none.
    pub fn json(operations: impl Serialize) -> Self {
        Self::new(JSON_PATCH, operations, "a JSON patch must be a list of operations")
    }

    /// A JSON Merge Patch (RFC 7386): maps are merged, lists are replaced, and `null` removes.
    pub fn merge(fields: impl Serialize) -> Self {
        Self::new(MERGE_PATCH, fields, "a merge patch must be a JSON object")
    }

    /// Like [`merge`](Self::merge), but lists such as a pod's containers are merged by their key.
    /// Only built-in kinds take it.
    pub fn strategic(fields: impl Serialize) -> Self {
        Self::new(STRATEGIC_PATCH, fields, "a strategic patch must be a JSON object")
    }

    fn new(media_type: &'static str, body: impl Serialize, rule: &str) -> Self {
        let fits = if media_type == JSON_PATCH { Value::is_array } else { Value::is_object };
        let body =
            to_json(&body).and_then(|body| Some(body).filter(fits).ok_or_else(|| invalid(rule)));
        Self { media_type, body }
    }
}
