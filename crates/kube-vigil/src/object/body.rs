//! An object's bytes: as they arrive, and as they are kept.

use std::borrow::Cow;

use kube_vigil_proto::{Encoding, Identity, Scanned};

use super::{Object, ObjectId};

pub(super) enum Body {
    Plain(Box<[u8]>),
    #[cfg(feature = "cache")]
    Packed(super::packing::Packed),
}

impl Body {
    pub(super) fn bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Plain(bytes) => Cow::Borrowed(bytes),
            #[cfg(feature = "cache")]
            Self::Packed(packed) => packed.unpack(),
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Plain(bytes) => bytes.len(),
            #[cfg(feature = "cache")]
            Self::Packed(packed) => packed.size(),
        }
    }
}

/// The members that items of built-in lists lack, as JSON text with their commas.
#[derive(Clone, Default)]
pub(crate) struct TypeFields {
    kind: String,
    api_version: String,
}

impl TypeFields {
    pub(crate) fn new(api_version: &str, kind: &str) -> Self {
        let member = |key, value| format!("\"{key}\":{},", serde_json::Value::from(value));
        Self { kind: member("kind", kind), api_version: member("apiVersion", api_version) }
    }
}

/// An object that still lies in the buffer it arrived in.
#[derive(Clone, Copy)]
pub(crate) struct Incoming<'a> {
    pub(crate) id: &'a Identity,
    pub(crate) scanned: &'a Scanned<'a>,
    pub(crate) types: &'a TypeFields,
}

impl<'a> Incoming<'a> {
    /// Makes a copy that keeps no shared buffer alive.
    pub(crate) fn to_object<K>(self) -> Object<K> {
        let (bytes, encoding) = self.completed();
        let body = Body::Plain(bytes.into());
        Object::new(ObjectId(self.id.clone()), labels(self.scanned).into(), body, encoding, false)
    }

    /// On one line, with kind and apiVersion.
    #[cfg(feature = "cache")]
    pub(crate) fn json(self) -> Cow<'a, [u8]> {
        let (bytes, encoding) = self.completed();
        encoding.to_json(bytes)
    }

    /// The bytes to keep. JSON gets its kind and apiVersion, and goes on one line.
    pub(super) fn completed(self) -> (Cow<'a, [u8]>, Encoding) {
        let Scanned { bytes, has_kind, has_api_version, mut encoding, .. } = *self.scanned;
        if let Encoding::Protobuf(_) = encoding {
            return (bytes.into(), encoding);
        }
        let kind = if has_kind { "" } else { &self.types.kind };
        let api_version = if has_api_version { "" } else { &self.types.api_version };
        let mut json = match bytes {
            // Only an object with a name is delivered, so a member follows these.
            [b'{', members @ ..] if !kind.is_empty() || !api_version.is_empty() => {
                Cow::Owned([b"{", kind.as_bytes(), api_version.as_bytes(), members].concat())
            }
            _ => Cow::Borrowed(bytes),
        };
        if let Encoding::LooseJson = encoding {
            (json, encoding) = (encoding.to_json(json), Encoding::default());
        }
        // In valid JSON a line break is never inside a string.
        if memchr::memchr2(b'\n', b'\r', &json).is_some() {
            json.to_mut().retain(|byte| !matches!(byte, b'\n' | b'\r'));
            encoding = Encoding::default();
        }
        (json, encoding)
    }
}

pub(super) fn labels(scanned: &Scanned<'_>) -> String {
    let mut packed = String::with_capacity(256);
    scanned.for_each_label(|key, value| {
        // No API server admits a NUL in a label.
        if !key.contains('\0') && !value.contains('\0') {
            packed.extend([key, "\0", value, "\0"]);
        }
    });
    packed
}
