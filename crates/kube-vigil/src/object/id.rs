//! Names one state of one object.

use std::fmt;

use kube_vigil_proto::Identity;
use serde::{Serialize, Serializer, ser::SerializeStruct};
use serde_json::{Value, json};

use super::key::{ObjectKey, write_name};
use crate::ApiKind;

/// Namespace, name, UID and resourceVersion. It displays as `namespace/name`.
///
/// Two ids are equal only if all four parts are: key a map of objects by [`uid`](Self::uid), or by
/// [`key`](Self::key).
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("{_0:?}")]
pub struct ObjectId(pub(crate) Identity);

impl ObjectId {
    /// The object's namespace and name.
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(self.0.namespace(), self.name())
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Its namespace, unless its kind is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        Some(self.0.namespace()).filter(|namespace| !namespace.is_empty())
    }

    /// What tells it from an earlier object of the same name.
    pub fn uid(&self) -> &str {
        self.0.uid()
    }

    /// The version of this state.
    pub fn resource_version(&self) -> &str {
        self.0.version()
    }

    /// An object of this kind that has only these four parts, for a deletion with no last state.
    pub fn to_object(&self, kind: &ApiKind) -> Value {
        let mut metadata = json!(self);
        if self.namespace().is_none()
            && let Value::Object(fields) = &mut metadata
        {
            fields.remove("namespace");
        }
        json!({"apiVersion": kind.api_version(), "kind": kind.kind(), "metadata": metadata})
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(f, self.namespace(), self.name())
    }
}

impl Serialize for ObjectId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut id = serializer.serialize_struct("ObjectId", 4)?;
        id.serialize_field("namespace", &self.namespace())?;
        id.serialize_field("name", self.name())?;
        id.serialize_field("uid", self.uid())?;
        id.serialize_field("resourceVersion", self.resource_version())?;
        id.end()
    }
}
