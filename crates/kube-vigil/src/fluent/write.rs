//! `create`, and what all writes share on their way out and back.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Query, dropped,
    ignored::{OtherPart, Part},
};
use crate::{
    Error, Result,
    call::Call,
    error::invalid,
    object::{Partial, decode_json, to_json},
    wire::media::JSON,
};

/// Each write returns the object as the server stored it. Its name and namespace come from the
/// query or from the object; `kind` and `apiVersion` are filled in.
///
/// A write of which the server would drop a part fails, and stores nothing. Such parts are a field
/// that the kind's schema lacks, and a `status` that belongs to the subresource. A field that a
/// feature gate or a webhook removes shows only in the answer, so that error comes after the write.
impl<K: DeserializeOwned> Query<K> {
    /// Creates the object. `metadata.generateName` may stand in for a name.
    pub fn create(&self, object: &K) -> impl Future<Output = Result<K>> + use<K>
    where
        K: Serialize,
    {
        let (query, object) = (self.clone(), to_json(object));
        async move {
            let mut object = object?;
            if Partial::of(&object) == Some(Partial::MetadataOnly)
                && !query.settings.type_holds_only_metadata
            {
                return Err(invalid(
                    "create would store an empty copy, because only the metadata was read: get \
                     the whole object first",
                ));
            }
            let path = query.target_of("create", &mut object)?.collection;
            let call = query.write_call(Method::POST, path).body(JSON, object.to_string());
            OtherPart::of_fields(Part::Object, &object, true)
                .without_defaults()
                .check(&call)
                .await?;
            query.send(&call, &object, &Value::Null).await
        }
    }

    /// `sent` is the call's body, and `before` is the object that it replaces, if that is known.
    pub(super) async fn send(&self, call: &Call, sent: &Value, before: &Value) -> Result<K> {
        let answer = call.bytes().await?;
        let unreadable = |error: Error| {
            call.blame(error.context("the write succeeded, but its answer is unreadable"))
        };
        let stored = decode_json(&answer).map_err(unreadable)?;
        dropped::check(sent, before, &stored).map_err(|error| call.blame(error))?;
        self.decode_whole(&answer).map_err(unreadable)
    }

    pub(super) fn decode_whole(&self, json: &[u8]) -> Result<K> {
        if !self.settings.type_holds_only_metadata {
            return decode_json(json);
        }
        let mut object: Value = decode_json(json)?;
        Partial::MetadataOnly.mark(&mut object);
        decode_json(object.to_string().as_bytes())
    }
}
