//! `create`, and what all writes share on their way out and back.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Query,
    ignored::{OtherPart, Part},
};
use crate::{
    Result,
    call::Call,
    object::{Partial, decode_json, to_json},
    wire::media::JSON,
};

/// Each write returns the object as the server stored it. Its name and namespace come from the
/// query or from the object; `kind` and `apiVersion` are filled in.
///
/// A write of which the server would drop a part fails, and stores nothing. Such parts are a field
/// that the kind's schema lacks, and a `status` that belongs to the subresource.
impl<K: DeserializeOwned> Query<K> {
    /// Creates the object. `metadata.generateName` may stand in for a name.
    pub fn create(&self, object: &K) -> impl Future<Output = Result<K>> + use<K>
    where
        K: Serialize,
    {
        let (query, object) = (self.clone(), to_json(object));
        async move {
            let mut object = object?;
            let path = query.target_of("create", &mut object)?.collection;
            let call = query.write_call(Method::POST, path).body(JSON, object.to_string());
            OtherPart::of_fields(Part::Object, &object, true)
                .without_defaults()
                .check(&call)
                .await?;
            query.send(&call).await
        }
    }

    pub(super) async fn send(&self, call: &Call) -> Result<K> {
        self.decode_whole(&call.bytes().await?).map_err(|error| {
            call.blame(error.context("the write succeeded, but its answer is unreadable"))
        })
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
