//! Tells the modifications that matter from those that do not, and keeps no body for it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
};

use super::backlog::{Key, key};
use crate::{Object, ObjectId, engine::Verb};

type Fingerprint<K> = Arc<dyn Fn(&Object<K>) -> u64 + Send + Sync>;

/// Remembers a hash of the part of each object that matters.
pub struct ChangeFilter<K> {
    fingerprint: Fingerprint<K>,
    known: HashMap<Key, u64>,
}

impl<K> ChangeFilter<K> {
    /// `part` gives what matters of an object.
    pub fn new<T: Hash>(part: impl Fn(&Object<K>) -> T + Send + Sync + 'static) -> Self {
        // With a random key, nobody can choose two values whose hashes are equal.
        let hasher = RandomState::new();
        let fingerprint = Arc::new(move |object: &Object<K>| hasher.hash_one(part(object)));
        Self { fingerprint, known: HashMap::new() }
    }

    /// One that looks at the same part, and has seen no object.
    pub(super) fn renewed(&self) -> Self {
        Self { fingerprint: self.fingerprint.clone(), known: HashMap::new() }
    }

    /// False only for a modification that is known to leave that part as it was. It must be shown
    /// every event.
    pub fn passes(&mut self, verb: Verb, id: &ObjectId, object: Option<&Object<K>>) -> bool {
        let Some(object) = object.filter(|_| !matches!(verb, Verb::Deleted { .. })) else {
            self.known.remove(&key(&id.0));
            return true;
        };
        let new = (self.fingerprint)(object);
        self.known.insert(key(&id.0), new) != Some(new) || verb == Verb::Added
    }
}
