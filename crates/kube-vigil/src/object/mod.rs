//! Objects that stay bytes until someone asks for more than their metadata.

mod body;
#[cfg(feature = "cache")]
mod compression;
mod decode;
mod id;
mod key;
mod metadata;
#[cfg(feature = "cache")]
mod packing;
mod partial;
#[cfg(feature = "cache")]
mod patch;
mod view;

use std::{
    any::{Any, type_name},
    borrow::Cow,
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use kube_vigil_proto::Encoding;
use serde::de::DeserializeOwned;

use self::body::Body;
#[cfg(feature = "manifests")]
pub(crate) use self::metadata::strip_server_metadata;
#[cfg(feature = "cache")]
pub(crate) use self::packing::Packer;
pub(crate) use self::{
    body::{Incoming, TypeFields},
    decode::{decode_json, strip_metadata_kind, to_json},
    metadata::SERVER_METADATA,
    partial::{Partial, decode_marked, may_hide_mark, note_partial_reads},
};
pub use self::{id::ObjectId, key::ObjectKey, metadata::OwnerReference};
use crate::Result;

/// One state of one object. Clones are cheap, and reading its name, version or labels decodes nothing.
#[derive(derive_more::Debug)]
// The body is left out, as it could hold a secret.
#[debug("Object({:?})", self.id())]
pub struct Object<K> {
    stored: Arc<Stored>,
    kind: PhantomData<fn() -> K>,
}

struct Stored {
    id: ObjectId,
    /// Keys and values in turn, each ended by a NUL. In a cache, replicas share them.
    labels: Arc<str>,
    body: Body,
    encoding: Encoding,
    /// Present in a cache that keeps objects decoded.
    decoded: Option<Box<OnceLock<Arc<dyn Any + Send + Sync>>>>,
}

impl<K> Object<K> {
    /// Which object this is, and which state of it.
    pub fn id(&self) -> &ObjectId {
        &self.stored.id
    }

    /// Its namespace and name.
    pub fn key(&self) -> ObjectKey {
        self.id().key()
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.id().name()
    }

    /// Its namespace, unless its kind is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        self.id().namespace()
    }

    /// What tells it from an earlier object of the same name.
    pub fn uid(&self) -> &str {
        self.id().uid()
    }

    /// The version of this state.
    pub fn resource_version(&self) -> &str {
        self.id().resource_version()
    }

    /// Its labels, as keys and values.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut parts = self.stored.labels.split_terminator('\0');
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    /// The value of one label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// Decodes the whole object. If it does not fit `K`, the error names the object and the field.
    ///
    /// An object of which only the metadata was read, or that a cache has transformed, says so in
    /// `metadata.selfLink`. [`replace`](crate::Query::replace) and `apply` refuse it by that.
    pub fn decode(&self) -> Result<K>
    where
        K: DeserializeOwned,
    {
        let bytes = self.stored.body.bytes();
        if self.may_be_metadata(&bytes) {
            return self.decode_with_mark(bytes);
        }
        self.decode_bytes(&bytes)
    }

    /// Like [`decode`](Self::decode), but a cache that [keeps objects
    /// decoded](crate::CacheBuilder::keep_decoded) does the work once for each state.
    pub fn decode_shared(&self) -> Result<Arc<K>>
    where
        K: DeserializeOwned + Send + Sync + 'static,
    {
        let memo = self.stored.decoded.as_deref();
        if let Some(Ok(decoded)) = memo.and_then(OnceLock::get).map(|any| any.clone().downcast()) {
            return Ok(decoded);
        }
        let decoded = Arc::new(self.decode()?);
        if let Some(memo) = memo {
            memo.get_or_init(|| decoded.clone());
        }
        Ok(decoded)
    }

    /// Decodes only the fields that `T` has, which is far cheaper than decoding them all.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::Pod;
    /// #[derive(serde::Deserialize)]
    /// struct Placement { spec: Spec }
    /// #[derive(serde::Deserialize)]
    /// #[serde(rename_all = "camelCase")]
    /// struct Spec { node_name: Option<String> }
    ///
    /// fn node(pod: &kube_vigil::Object<Pod>) -> kube_vigil::Result<Option<String>> {
    ///     Ok(pod.view::<Placement>()?.spec.node_name)
    /// }
    /// ```
    pub fn view<T: DeserializeOwned>(&self) -> Result<T> {
        let bytes = self.stored.body.bytes();
        // A `Value` keeps the kind that the server gives to bare metadata, which is mark enough.
        if type_name::<T>() == type_name::<serde_json::Value>() {
            return self.decode_bytes(&bytes);
        }
        if self.may_be_metadata(&bytes) {
            note_partial_reads::<T>();
            return self.decode_with_mark(bytes);
        }
        if partial::may_be_transformed(&bytes) {
            note_partial_reads::<T>();
        }
        self.decode_bytes(&bytes)
    }

    fn decode_with_mark<T: DeserializeOwned>(&self, bytes: Cow<'_, [u8]>) -> Result<T> {
        self.blame(decode_marked(&self.stored.encoding.to_json(bytes)))
    }

    fn may_be_metadata(&self, bytes: &[u8]) -> bool {
        match self.stored.encoding {
            Encoding::Json(_) | Encoding::LooseJson => partial::may_be_metadata(bytes),
            Encoding::Protobuf(schema) => schema.kind() == partial::METADATA_KIND,
        }
    }

    fn decode_bytes<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        self.blame(match self.stored.encoding {
            Encoding::Json(outline) => view::decode_outlined(bytes, outline),
            loose @ Encoding::LooseJson => decode_json(&loose.to_json(bytes.into())),
            Encoding::Protobuf(schema) => match schema.decode(bytes) {
                Some(decoded) => Ok(decoded),
                None => decode_json(&schema.to_json(bytes)),
            },
        })
    }

    fn blame<T>(&self, decoded: Result<T>) -> Result<T> {
        decoded.map_err(|error| error.context(format_args!("cannot decode {}", self.id())))
    }

    /// The same state, for a reader who looks at it many times.
    #[cfg(feature = "reconcile")]
    pub(crate) fn unpacked(self) -> Self {
        let Stored { id, labels, body: body @ Body::Packed(_), encoding, decoded: None } =
            &*self.stored
        else {
            return self;
        };
        Self::new(id.clone(), labels.clone(), Body::Plain(body.bytes().into()), *encoding, false)
    }

    /// The same state, with its type forgotten.
    #[cfg(feature = "cache")]
    pub(crate) fn untyped(&self) -> Object<()> {
        Object { stored: self.stored.clone(), kind: PhantomData }
    }

    /// The object as JSON on one line, with any fields that `K` does not know.
    pub fn json(&self) -> Cow<'_, [u8]> {
        self.stored.encoding.to_json(self.stored.body.bytes())
    }

    /// The bytes that the body takes up.
    pub(crate) fn size(&self) -> usize {
        self.stored.body.size()
    }

    /// `json` must be a valid object on one line.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn from_json(id: ObjectId, json: Vec<u8>) -> Self {
        let labels = kube_vigil_proto::scan_object(&json).map(|scanned| body::labels(&scanned));
        Self::new(
            id,
            labels.unwrap_or_default().into(),
            Body::Plain(json.into()),
            Encoding::default(),
            false,
        )
    }

    fn new(
        id: ObjectId,
        labels: Arc<str>,
        body: Body,
        encoding: Encoding,
        keep_decoded: bool,
    ) -> Self {
        let stored =
            Stored { id, labels, body, encoding, decoded: keep_decoded.then(Box::default) };
        Self { stored: Arc::new(stored), kind: PhantomData }
    }
}

impl<K> Clone for Object<K> {
    fn clone(&self) -> Self {
        Self { stored: self.stored.clone(), kind: PhantomData }
    }
}
