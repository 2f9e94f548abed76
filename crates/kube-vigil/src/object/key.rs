//! Names an object, whatever its state.

use std::{fmt, sync::Arc};

/// The namespace and name of an object. It displays as `namespace/name`, and clones are cheap.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("ObjectKey({self})")]
pub struct ObjectKey {
    /// The namespace, a slash and the name.
    text: Arc<str>,
    slash_at: usize,
}

impl ObjectKey {
    /// The key of an object in a namespace.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { text: [namespace, name].join("/").into(), slash_at: namespace.len() }
    }

    /// The key of an object of a cluster-scoped kind.
    pub fn cluster_scoped(name: &str) -> Self {
        Self::new("", name)
    }

    /// The object's namespace, unless its kind is cluster-scoped.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.text[..self.slash_at]).filter(|namespace| !namespace.is_empty())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.text[self.slash_at + 1..]
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_name(f, self.namespace(), self.name())
    }
}

/// Some kinds allow control characters in names, and this text ends up in terminals.
pub(super) fn write_name(
    f: &mut fmt::Formatter<'_>,
    namespace: Option<&str>,
    name: &str,
) -> fmt::Result {
    if let Some(namespace) = namespace {
        write!(f, "{}/", namespace.escape_debug())?;
    }
    write!(f, "{}", name.escape_debug())
}
