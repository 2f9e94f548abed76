//! Which object, in which state.

use std::{fmt, sync::Arc};

/// Namespace, name, UID and version in one shared allocation: there is one of these per object.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    text: Arc<str>,
    name_at: u32,
    uid_at: u32,
    version_at: u32,
}

impl Identity {
    /// An absent part is empty.
    pub fn new(namespace: &str, name: &str, uid: &str, version: &str) -> Self {
        // The parts come from one object, and objects are limited to 64 MiB.
        let name_at = namespace.len() as u32;
        let uid_at = name_at + name.len() as u32;
        let version_at = uid_at + uid.len() as u32;
        Self { text: [namespace, name, uid, version].concat().into(), name_at, uid_at, version_at }
    }

    pub fn namespace(&self) -> &str {
        &self.text[..self.name_at as usize]
    }

    pub fn name(&self) -> &str {
        &self.text[self.name_at as usize..self.uid_at as usize]
    }

    pub fn uid(&self) -> &str {
        &self.text[self.uid_at as usize..self.version_at as usize]
    }

    pub fn version(&self) -> &str {
        &self.text[self.version_at as usize..]
    }

    /// Namespace and name: what is unique at any one time.
    pub fn key(&self) -> (&str, &str) {
        (self.namespace(), self.name())
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (namespace, name) = self.key();
        write!(f, "{namespace:?}/{name:?} uid={:?} version={:?}", self.uid(), self.version())
    }
}
