//! Marks objects that are not as the server has them, so that a write can refuse them.
//!
//! A Secret without data looks the same whether a cache left the data out or the user removed it.
//! So the mark has to travel inside the user's own value. It stands in `metadata.selfLink`, which
//! the usual types keep, which no server has set since 1.24, and which none stores.

use std::{any::type_name, collections::BTreeSet};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{decode_json, to_json};
use crate::{Error, Result, error::invalid};

/// The kind that the server gives to an object of which it sends only the metadata.
pub(super) const METADATA_KIND: &str = "PartialObjectMetadata";

/// The types that this program has asked for partial objects of.
static PARTLY_READ: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

/// How an object came to differ from the server's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Partial {
    MetadataOnly,
    Transformed,
}

impl Partial {
    pub(crate) fn of(object: &Value) -> Option<Self> {
        let is_marked = |how: &Self| object["metadata"]["selfLink"] == how.text();
        let mark = [Self::MetadataOnly, Self::Transformed].into_iter().find(is_marked);
        mark.or((object["kind"] == METADATA_KIND).then_some(Self::MetadataOnly))
    }

    pub(crate) fn mark(self, object: &mut Value) {
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.insert("selfLink".into(), self.text().into());
        }
    }

    pub(crate) fn refusal(self, verb: &str) -> Error {
        let loss = match self {
            Self::MetadataOnly => "all but the metadata, which is all that was read",
            Self::Transformed => "what the cache's transform has removed or changed",
        };
        invalid(format!(
            "{verb} would erase {loss}: call update or update_status, which read the whole object, \
             or patch only the fields to change"
        ))
    }

    fn text(self) -> &'static str {
        match self {
            Self::MetadataOnly => "kube-vigil: only metadata was read",
            Self::Transformed => "kube-vigil: transformed by a cache",
        }
    }
}

/// Decodes an object for the user, with the mark if the server sent only its metadata.
pub(crate) fn decode_marked<K: DeserializeOwned>(json: &[u8]) -> Result<K> {
    if may_be_metadata(json) {
        let mut object: Value = decode_json(json)?;
        if Partial::of(&object) == Some(Partial::MetadataOnly) {
            Partial::MetadataOnly.mark(&mut object);
            return decode_json(object.to_string().as_bytes());
        }
    }
    decode_json(json)
}

pub(super) fn may_be_metadata(json: &[u8]) -> bool {
    memchr::memmem::find(json, METADATA_KIND.as_bytes()).is_some()
}

pub(super) fn may_be_transformed(bytes: &[u8]) -> bool {
    memchr::memmem::find(bytes, Partial::Transformed.text().as_bytes()).is_some()
}

pub(crate) fn note_partial_reads<K>() {
    PARTLY_READ.lock().insert(type_name::<K>());
}

/// Whether a `K` may be partial and not show it, because the type has no room for the mark.
pub(crate) fn may_hide_mark<K: Serialize + DeserializeOwned>(object: &Value) -> bool {
    if !PARTLY_READ.lock().contains(type_name::<K>()) {
        return false;
    }
    let mut marked = object.clone();
    Partial::Transformed.mark(&mut marked);
    let kept = decode_json::<K>(marked.to_string().as_bytes()).and_then(|it| to_json(&it));
    !kept.is_ok_and(|kept| Partial::of(&kept).is_some())
}
