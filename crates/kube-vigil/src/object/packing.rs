//! Makes the compact objects that a cache keeps.
//!
//! The replicas of a workload, and the states of one object, differ in a few strings. So one of
//! such a family is compressed, as its base, and the others are patches to that. A patch is smaller
//! than a compressed object, and takes a tenth of the time to make and to read.

use std::{
    borrow::Cow,
    hash::BuildHasher,
    sync::{Arc, Weak},
};

use hashbrown::{DefaultHashBuilder, HashMap};
use parking_lot::RwLock;

use super::{
    Body, Incoming, Object, ObjectId, TypeFields,
    body::labels,
    compression::{Compressed, Compressor, Dictionary},
    patch,
};

/// A base with this many users is also kept expanded, which costs each of them little.
const LARGE_FAMILY: usize = 12;
const LEAST_SWEEP_INTERVAL: usize = 256;

pub(super) struct Packed {
    base: Arc<Base>,
    /// Empty for the base itself.
    patch: Box<[u8]>,
}

struct Base {
    family: u64,
    compressed: Compressed,
    expanded: RwLock<Option<Box<[u8]>>>,
}

impl Packed {
    /// It counts a base only for the object that it was made from.
    pub(super) fn size(&self) -> usize {
        if self.patch.is_empty() { self.base.compressed.size() } else { self.patch.len() }
    }

    pub(super) fn unpack(&self) -> Cow<'_, [u8]> {
        if self.patch.is_empty() {
            return self.base.compressed.expand();
        }
        Cow::Owned(self.base.read(|base| patch::apply(base, &self.patch)))
    }
}

impl Base {
    fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        match &*self.expanded.read() {
            Some(bytes) => read(bytes),
            None => read(&self.compressed.expand()),
        }
    }

    fn keep_expanded(&self) {
        if !self.compressed.is_plain() && self.expanded.read().is_none() {
            *self.expanded.write() = Some(self.compressed.expand().into());
        }
    }
}

/// Turns incoming objects into those that a cache keeps.
#[derive(Default)]
pub(crate) struct Packer {
    keep_decoded: bool,
    compressor: Compressor,
    hasher: DefaultHashBuilder,
    families: HashMap<u64, Family>,
    until_sweep: usize,
    /// The newest base and its bytes: a list brings a family's members in a row.
    newest: (Weak<Base>, Vec<u8>),
    patch: Vec<u8>,
}

#[derive(Default)]
struct Family {
    base: Weak<Base>,
    /// Objects in a row that became a base. Where none is like another, trying grows rare.
    misfits: u8,
    /// Those of the last object, which the next most likely has too.
    labels: Arc<str>,
}

impl Packer {
    pub(crate) fn new(keep_decoded: bool) -> Self {
        Self { keep_decoded, ..Self::default() }
    }

    pub(crate) fn pack<K>(&mut self, incoming: Incoming<'_>) -> Object<K> {
        let labels = labels(incoming.scanned);
        // This is a guess at who is alike, and a wrong one costs only a try.
        let prefix = incoming.scanned.generate_name();
        let kin = if prefix.is_empty() { &*labels } else { &*prefix };
        let family = self.hasher.hash_one((incoming.id.namespace(), kin));
        let (bytes, encoding) = incoming.completed();
        let body = Body::Packed(self.packed(family, &bytes));
        let shared = &mut self.families.entry(family).or_default().labels;
        if **shared != labels {
            *shared = labels.into();
        }
        Object::new(
            ObjectId(incoming.id.clone()),
            shared.clone(),
            body,
            encoding,
            self.keep_decoded,
        )
    }

    /// The same state of an object that came from a plain watch.
    pub(crate) fn pack_object<K>(&mut self, object: &Object<K>) -> Object<K> {
        let (bytes, types) = (object.stored.body.bytes(), TypeFields::default());
        match object.stored.encoding.scan(&bytes) {
            Ok(scanned) => {
                self.pack(Incoming { id: &object.id().0, scanned: &scanned, types: &types })
            }
            Err(_) => object.clone(),
        }
    }

    /// A dictionary that too few objects keep alive: [`Self::repack`] them.
    pub(crate) fn retire_dictionary(&mut self, objects: usize) -> Option<Dictionary> {
        let retired = self.compressor.retire_dictionary(objects)?;
        self.families.retain(|_, family| {
            family.base.upgrade().is_some_and(|base| !base.compressed.uses(&retired))
        });
        Some(retired)
    }

    /// The same object under the current dictionary, if it uses `retired`.
    pub(crate) fn repack<K>(
        &mut self,
        object: &Object<K>,
        retired: &Dictionary,
    ) -> Option<Object<K>> {
        let stored = &object.stored;
        let Body::Packed(packed) = &stored.body else { return None };
        packed.base.compressed.uses(retired).then(|| {
            let body = Body::Packed(self.packed(packed.base.family, &packed.unpack()));
            let (id, labels) = (stored.id.clone(), stored.labels.clone());
            Object::new(id, labels, body, stored.encoding, self.keep_decoded)
        })
    }

    fn packed(&mut self, key: u64, bytes: &[u8]) -> Packed {
        self.sweep_if_due();
        let family = self.families.entry(key).or_default();
        let is_worth_trying = family.misfits < 4 || family.misfits.is_multiple_of(16);
        if is_worth_trying && let Some(base) = family.base.upgrade() {
            // A patch and a base that only it uses then take at most twice what they must.
            let limit = base.compressed.size().min(bytes.len() / 4);
            let mut make = |base: &[u8]| patch::make(base, bytes, limit, &mut self.patch);
            let is_newest = family.base.ptr_eq(&self.newest.0);
            let is_short_enough = if is_newest { make(&self.newest.1) } else { base.read(make) };
            if is_short_enough {
                family.misfits = 0;
                if Arc::strong_count(&base) >= LARGE_FAMILY {
                    base.keep_expanded();
                }
                return Packed { base, patch: self.patch[..].into() };
            }
        }
        let compressed = self.compressor.compress(bytes);
        let base = Arc::new(Base { family: key, compressed, expanded: RwLock::default() });
        family.misfits = family.misfits.wrapping_add(1);
        // Nothing would sweep the old base again. Its readers can expand it for themselves.
        let old = std::mem::replace(&mut family.base, Arc::downgrade(&base));
        old.upgrade().inspect(|old| *old.expanded.write() = None);
        if bytes.len() <= patch::LONGEST {
            self.newest.0 = Arc::downgrade(&base);
            bytes.clone_into(&mut self.newest.1);
        }
        Packed { base, patch: Box::default() }
    }

    /// Forgets the families that have died out, and the expanded bases of those that have shrunk.
    fn sweep_if_due(&mut self) {
        if self.until_sweep == 0 {
            self.families.retain(|_, family| {
                let Some(base) = family.base.upgrade() else { return false };
                if Arc::strong_count(&base) < LARGE_FAMILY / 2 {
                    *base.expanded.write() = None;
                }
                true
            });
            self.families.shrink_to(2 * self.families.len());
            self.until_sweep = LEAST_SWEEP_INTERVAL.max(2 * self.families.len());
        }
        self.until_sweep -= 1;
    }
}

#[cfg(test)]
mod tests;
