//! Tells the modifications that matter from those that do not, and keeps no body for it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
};

use crate::{Object, ObjectId, engine::Verb};

type Fingerprint<K> = Arc<dyn Fn(&Object<K>) -> u64 + Send + Sync>;

/// Remembers a hash of the part of each object that matters.
pub(crate) struct ChangeFilter<K> {
    fingerprint: Fingerprint<K>,
    known: HashMap<Box<str>, u64>,
}

impl<K> ChangeFilter<K> {
    /// `part` gives what matters of an object.
    pub(crate) fn new<T: Hash>(part: impl Fn(&Object<K>) -> T + Send + Sync + 'static) -> Self {
        // With a random key, nobody can choose two values whose hashes are equal.
        let hasher = RandomState::new();
        let fingerprint = Arc::new(move |object: &Object<K>| hasher.hash_one(part(object)));
        Self { fingerprint, known: HashMap::new() }
    }

    /// One that looks at the same part, and has seen no object.
    pub(crate) fn renewed(&self) -> Self {
        Self { fingerprint: self.fingerprint.clone(), known: HashMap::new() }
    }

    /// False only for a modification that is known to leave that part as it was. It must be shown
    /// every event.
    pub(crate) fn passes(&mut self, verb: Verb, id: &ObjectId, object: Option<&Object<K>>) -> bool {
        let key = id.to_string().into_boxed_str();
        let (Verb::Added | Verb::Modified, Some(object)) = (verb, object) else {
            self.known.remove(&key);
            return true;
        };
        let new = (self.fingerprint)(object);
        self.known.insert(key, new) != Some(new) || verb == Verb::Added
    }
}
