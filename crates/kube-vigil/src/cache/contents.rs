//! The objects, their indexes, and the watches that they come from.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    sync::Arc,
};

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use kube_vigil_proto::Identity;

use super::part::Part;
use crate::{Object, ObjectId};

const RECENT_CHANGES: usize = 128;

pub(super) type NamespacedName<'a> = (&'a str, &'a str);

pub(super) struct Contents<K> {
    entries: HashTable<Entry<K>>,
    /// What the objects take up.
    pub(super) bytes: usize,
    indexes: Vec<HashMap<String, HashTable<Object<K>>>>,
    hasher: DefaultHashBuilder,
    /// By namespace, which is empty for a watch of all. A namespace leaves together with its objects.
    pub(super) parts: BTreeMap<String, Arc<Part>>,
    recent: VecDeque<ObjectId>,
    /// How many changes have gone through `recent`.
    pub(super) changes: u64,
}

pub(super) struct Entry<K> {
    pub(super) object: Object<K>,
    /// Each index's position, with a key in it. Kept so that removal runs none of the user's code.
    pub(super) filed_under: Box<[(usize, String)]>,
}

pub(super) fn key<K>(object: &Object<K>) -> NamespacedName<'_> {
    object.id().0.key()
}

impl<K> Contents<K> {
    pub(super) fn new(indexes: usize) -> Self {
        Self {
            entries: HashTable::new(),
            bytes: 0,
            indexes: (0..indexes).map(|_| HashMap::new()).collect(),
            hasher: DefaultHashBuilder::default(),
            parts: BTreeMap::new(),
            recent: VecDeque::new(),
            changes: 0,
        }
    }

    /// After a rollback, the versions that were reached will be given out again.
    pub(super) fn forget_versions(&mut self, part: &Part) {
        *part.position.lock() = Default::default();
        self.recent.clear();
    }

    /// The watch that has this namespace, which is empty for a cluster-scoped kind.
    pub(super) fn part(&self, namespace: &str) -> Option<&Arc<Part>> {
        self.parts.get("").or_else(|| self.parts.get(namespace))
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn get(&self, wanted: NamespacedName<'_>) -> Option<&Object<K>> {
        let entry =
            self.entries.find(self.hasher.hash_one(wanted), |entry| key(&entry.object) == wanted);
        entry.map(|entry| &entry.object)
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Object<K>> {
        self.entries.iter().map(|entry| &entry.object)
    }

    pub(super) fn indexed(&self, index: usize, key: &str) -> impl Iterator<Item = &Object<K>> {
        self.indexes[index].get(key).into_iter().flatten()
    }

    /// Gives the entry that it replaces.
    pub(super) fn put(&mut self, entry: Entry<K>) -> Option<Entry<K>> {
        let old = self.take(key(&entry.object));
        let hash_of = |object: &Object<K>| self.hasher.hash_one(key(object));
        let hash = hash_of(&entry.object);
        self.bytes += entry.object.size();
        for (index, index_key) in &entry.filed_under {
            let filed = self.indexes[*index].entry_ref(index_key).or_default();
            filed.insert_unique(hash, entry.object.clone(), hash_of);
        }
        self.entries.insert_unique(hash, entry, |entry| hash_of(&entry.object));
        old
    }

    pub(super) fn remove(&mut self, wanted: NamespacedName<'_>) -> Option<Entry<K>> {
        let old = self.take(wanted);
        if self.entries.capacity() > 64.max(8 * self.len()) {
            self.entries
                .shrink_to(2 * self.len(), |entry| self.hasher.hash_one(key(&entry.object)));
            self.indexes.iter_mut().for_each(HashMap::shrink_to_fit);
        }
        old
    }

    fn take(&mut self, wanted: NamespacedName<'_>) -> Option<Entry<K>> {
        let hash = self.hasher.hash_one(wanted);
        let (entry, _) =
            self.entries.find_entry(hash, |entry| key(&entry.object) == wanted).ok()?.remove();
        self.bytes -= entry.object.size();
        for (index, index_key) in &entry.filed_under {
            let index = &mut self.indexes[*index];
            let Some(filed) = index.get_mut(index_key) else { continue };
            if let Ok(found) = filed.find_entry(hash, |object| key(object) == wanted) {
                found.remove();
            }
            if filed.is_empty() {
                index.remove(index_key);
            }
        }
        Some(entry)
    }

    pub(super) fn note_change(&mut self, id: &ObjectId) {
        if self.recent.len() == RECENT_CHANGES {
            self.recent.pop_front();
        }
        self.recent.push_back(id.clone());
        self.changes += 1;
    }

    /// The changes after that many, as far as they are remembered.
    pub(super) fn changes_after(&self, earlier: u64) -> impl Iterator<Item = &Identity> {
        let count = (self.changes - earlier).try_into().unwrap_or(usize::MAX);
        self.recent.iter().rev().take(count).map(|id| &id.0)
    }

    /// Whether a change of just this version was stored lately.
    pub(super) fn has_seen(&self, version: &str) -> bool {
        self.recent.iter().any(|id| id.resource_version() == version)
    }
}
