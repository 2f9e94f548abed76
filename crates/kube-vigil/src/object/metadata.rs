//! The parts of an object's metadata that reconcilers ask for, and those that the server owns.
//! Each accessor decodes one field alone.

use std::collections::BTreeMap;

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::Object;

/// The server sets these, and a client cannot change them.
pub(crate) const SERVER_METADATA: [&str; 6] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

#[cfg(feature = "manifests")]
pub(crate) fn strip_server_metadata(object: &mut serde_json::Value) {
    if let Some(metadata) = object.get_mut("metadata").and_then(serde_json::Value::as_object_mut) {
        metadata.retain(|field, _| !SERVER_METADATA.contains(&field.as_str()));
    }
}

/// Names an object that another belongs to. It is in the same namespace, or is cluster-scoped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct OwnerReference {
    /// The owner's group and version.
    pub api_version: String,
    /// Its kind.
    pub kind: String,
    /// Its name.
    pub name: String,
    /// What tells it from a later object of the same name.
    pub uid: String,
    /// Whether it manages the object. At most one owner does.
    pub controller: bool,
    /// Whether a foreground deletion of the owner waits for the object.
    pub block_owner_deletion: bool,
}

/// The value of one field of `metadata`, or its default if the field is absent or null.
macro_rules! field {
    ($object:expr, $name:literal, $type:ty) => {{
        #[derive(Deserialize)]
        struct Field {
            #[serde(rename = $name)]
            value: Option<$type>,
        }
        $object.metadata::<Field>().and_then(|field| field.value)
    }};
}

impl<K> Object<K> {
    /// The number that the server raises with each change of the spec. Some kinds have none.
    pub fn generation(&self) -> Option<i64> {
        field!(self, "generation", i64).filter(|generation| *generation != 0)
    }

    /// Its annotations.
    pub fn annotations(&self) -> BTreeMap<String, String> {
        field!(self, "annotations", BTreeMap<String, String>).unwrap_or_default()
    }

    /// The objects that it belongs to.
    pub fn owners(&self) -> Vec<OwnerReference> {
        field!(self, "ownerReferences", Vec<OwnerReference>).unwrap_or_default()
    }

    /// Whether it belongs to this very object, and not to an earlier one of the same name.
    pub fn is_owned_by<O>(&self, owner: &Object<O>) -> bool {
        self.owners().iter().any(|reference| reference.uid == owner.uid())
    }

    /// Its finalizers.
    pub fn finalizers(&self) -> Vec<String> {
        field!(self, "finalizers", Vec<String>).unwrap_or_default()
    }

    /// Whether its deletion has begun, and waits for finalizers or a grace period.
    pub fn is_being_deleted(&self) -> bool {
        field!(self, "deletionTimestamp", IgnoredAny).is_some()
    }

    /// The server checks the types in metadata, so a field fails to decode only after a transform.
    fn metadata<T: DeserializeOwned>(&self) -> Option<T> {
        #[derive(Deserialize)]
        struct Head<T> {
            metadata: T,
        }
        self.decode_bytes::<Head<T>>(&self.stored.body.bytes()).ok().map(|head| head.metadata)
    }
}
