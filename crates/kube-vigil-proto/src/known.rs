//! What has been delivered, and how news differs from it.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};

use crate::{Event, Identity};

/// The last delivered identity of each object. A pass over a list ticks off those that it meets.
#[derive(Default)]
pub(crate) struct Known {
    objects: HashTable<Slot>,
    hasher: DefaultHashBuilder,
    pass: u32,
}

struct Slot {
    id: Identity,
    met_in_pass: u32,
}

impl Known {
    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(crate) fn get(&self, key: (&str, &str)) -> Option<&Identity> {
        self.objects
            .find(self.hasher.hash_one(key), |slot| slot.id.key() == key)
            .map(|slot| &slot.id)
    }

    /// Records that `id` exists, and emits what the consumer must hear to know it too.
    pub(crate) fn put(&mut self, id: Identity, listed: bool, mut emit: impl FnMut(Event)) {
        let (pass, hasher) = (self.pass, &self.hasher);
        let same_key = |slot: &Slot| slot.id.key() == id.key();
        let hash = |id: &Identity| hasher.hash_one(id.key());
        match self.objects.entry(hash(&id), same_key, |slot| hash(&slot.id)) {
            Entry::Vacant(entry) => {
                let met_in_pass = if listed { pass } else { pass.wrapping_sub(1) };
                entry.insert(Slot { id: id.clone(), met_in_pass });
                emit(Event::Added(id));
            }
            Entry::Occupied(entry) => {
                let slot = entry.into_mut();
                if listed {
                    slot.met_in_pass = pass;
                }
                // Kinds that cannot be watched often have no versions, so each list is news.
                if slot.id == id && !id.version().is_empty() {
                    return;
                }
                let old = std::mem::replace(&mut slot.id, id.clone());
                if old.uid() == id.uid() {
                    emit(Event::Modified(id));
                } else {
                    emit(Event::Deleted { id: old, inferred: true });
                    emit(Event::Added(id));
                }
            }
        }
    }

    /// Records a deletion. There is nothing to emit for an object that was never delivered.
    pub(crate) fn remove(&mut self, id: Identity, emit: impl FnOnce(Event)) {
        let hash = self.hasher.hash_one(id.key());
        let Ok(entry) = self.objects.find_entry(hash, |slot| slot.id.key() == id.key()) else {
            return;
        };
        let (old, _) = entry.remove();
        self.release_excess();
        let inferred = old.id.uid() != id.uid();
        emit(Event::Deleted { id: if inferred { old.id } else { id }, inferred });
    }

    pub(crate) fn start_pass(&mut self) {
        self.pass = self.pass.wrapping_add(1);
    }

    /// Ticks off a listed object without changing it. Tells whether it is known just as listed.
    pub(crate) fn tick_off(&mut self, id: &Identity) -> bool {
        let hash = self.hasher.hash_one(id.key());
        let Some(slot) = self.objects.find_mut(hash, |slot| slot.id.key() == id.key()) else {
            return false;
        };
        slot.met_in_pass = self.pass;
        slot.id == *id
    }

    pub(crate) fn not_met(&self) -> impl Iterator<Item = &Identity> {
        self.objects.iter().filter(|slot| slot.met_in_pass != self.pass).map(|slot| &slot.id)
    }

    /// Call only after a whole list.
    pub(crate) fn remove_not_met(&mut self) -> Vec<Identity> {
        let pass = self.pass;
        let mut gone: Vec<_> =
            self.objects.extract_if(|slot| slot.met_in_pass != pass).map(|slot| slot.id).collect();
        gone.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
        self.release_excess();
        gone
    }

    fn release_excess(&mut self) {
        if self.objects.capacity() > 64.max(8 * self.objects.len()) {
            self.objects
                .shrink_to(2 * self.objects.len(), |slot| self.hasher.hash_one(slot.id.key()));
        }
    }
}
