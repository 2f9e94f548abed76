//! How the waiting events of one object are merged, for a consumer that has fallen behind.
//!
//! What is left is at most a deletion and then an addition or a modification. It takes the
//! consumer from the state that it knows to the newest one.

use std::collections::{BTreeMap, HashMap};

use kube_vigil_proto::Identity;

use crate::engine::{Change, Verb};

/// An event that waits for its consumer.
pub(crate) trait Merge {
    /// There is none for an event that is never merged.
    fn verb(&self) -> Option<Verb>;

    /// Whether the consumer may know of this object already, and so must hear of its deletion.
    fn is_exposed(&self) -> bool {
        self.verb() != Some(Verb::Added)
    }

    /// One event with this verb, in place of this one and the next.
    fn followed_by(self, newer: Self, verb: Verb) -> Self;
}

/// Adds an event to the earlier ones of its object.
pub(crate) fn merge<T: Merge>(waiting: &mut Vec<T>, newer: T) {
    let verb = match (waiting.last().and_then(T::verb), newer.verb()) {
        (Some(older @ (Verb::Added | Verb::Modified)), Some(Verb::Modified)) => older,
        (Some(Verb::Added | Verb::Modified), Some(deleted @ Verb::Deleted { .. })) => deleted,
        _ => return waiting.push(newer),
    };
    let is_deletion = matches!(verb, Verb::Deleted { .. });
    // An object that came and went unseen leaves nothing.
    if let Some(older) = waiting.pop().filter(|older| older.is_exposed() || !is_deletion) {
        waiting.push(older.followed_by(newer, verb));
    }
}

impl<B> Merge for Change<B> {
    fn verb(&self) -> Option<Verb> {
        Some(self.verb)
    }

    fn followed_by(self, newer: Self, verb: Verb) -> Self {
        Self { verb, id: newer.id, body: newer.body.or(self.body) }
    }
}

/// What is left of these changes once each object's are merged.
#[cfg(feature = "cache")]
pub(crate) fn merged<B>(changes: Vec<Change<B>>) -> Vec<Change<B>> {
    let mut queue = MergingQueue::default();
    for change in changes {
        queue.push(&change.id.clone(), change);
    }
    std::iter::from_fn(|| queue.pop()).collect()
}

/// Namespace and name.
type NamespacedName = (String, String);

/// The merged events of many objects. Each object keeps the place of its first event.
pub(crate) struct MergingQueue<T> {
    by_arrival: BTreeMap<u64, (NamespacedName, Vec<T>)>,
    places: HashMap<NamespacedName, u64>,
}

impl<T> Default for MergingQueue<T> {
    fn default() -> Self {
        Self { by_arrival: BTreeMap::new(), places: HashMap::new() }
    }
}

#[cfg_attr(not(feature = "cache"), expect(dead_code))]
impl<T: Merge> MergingQueue<T> {
    pub(crate) fn push(&mut self, id: &Identity, event: T) {
        let name = (id.namespace().to_owned(), id.name().to_owned());
        let next_place = self.by_arrival.last_key_value().map_or(0, |(place, _)| place + 1);
        let place = *self.places.entry(name.clone()).or_insert(next_place);
        let (name, waiting) =
            self.by_arrival.entry(place).or_insert_with(|| (name, Vec::with_capacity(1)));
        merge(waiting, event);
        if waiting.is_empty() {
            self.places.remove(name);
            self.by_arrival.remove(&place);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let mut first = self.by_arrival.first_entry()?;
        let event = first.get_mut().1.remove(0);
        if first.get().1.is_empty() {
            self.places.remove(&first.remove().0);
            if self.places.is_empty() {
                self.places.shrink_to_fit();
            }
        }
        Some(event)
    }

    pub(crate) fn peek(&self) -> Option<&T> {
        self.by_arrival.values().next()?.1.first()
    }

    /// Namespace and name of each object that has an event waiting.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.places.keys().map(|(namespace, name)| (&**namespace, &**name))
    }
}
