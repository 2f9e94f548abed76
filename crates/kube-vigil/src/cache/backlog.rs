//! The events that one subscriber has not taken yet.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    task::Waker,
    time::Duration,
};

use tokio::time::Instant;

use crate::{Event, Object};

/// A subscriber that is further behind than either of these has its events merged.
const EXACT_AGE: Duration = Duration::from_secs(1);
const EXACT_BYTES: usize = 4 << 20;

type Key = (String, String);

/// Either `exact` or `merged` is empty.
pub(super) struct Backlog<K> {
    exact: VecDeque<(Event<K>, Instant)>,
    exact_bytes: usize,
    /// By order of arrival.
    merged: BTreeMap<u64, Pending<K>>,
    places: HashMap<Key, u64>,
    pub(super) reader: Option<Waker>,
}

/// What one object's events add up to.
struct Pending<K> {
    /// Of the object that the subscriber knows.
    deletion: Option<Event<K>>,
    change: Option<Event<K>>,
    since: Instant,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self {
            exact: VecDeque::new(),
            exact_bytes: 0,
            merged: BTreeMap::new(),
            places: HashMap::new(),
            reader: None,
        }
    }
}

fn key<K>(event: &Event<K>) -> Key {
    event.id().map(|id| (id.0.namespace().to_owned(), id.name().to_owned())).unwrap_or_default()
}

fn weight<K>(event: &Event<K>) -> usize {
    256 + event.object().map_or(0, Object::size)
}

impl<K> Backlog<K> {
    pub(super) fn push(&mut self, event: Event<K>) {
        if !self.merged.is_empty() {
            return self.merge(event, Instant::now());
        }
        self.exact_bytes += weight(&event);
        self.exact.push_back((event, Instant::now()));
        if self.exact_bytes > EXACT_BYTES {
            self.merge_all();
        }
    }

    pub(super) fn pop(&mut self) -> Option<Event<K>> {
        if self.exact.len() > 1 && self.lag() > EXACT_AGE {
            self.merge_all();
        }
        if let Some((event, _)) = self.exact.pop_front() {
            self.exact_bytes -= weight(&event);
            return Some(event);
        }
        let mut first = self.merged.first_entry()?;
        let pending = first.get_mut();
        let event = pending.deletion.take().or_else(|| pending.change.take())?;
        if pending.change.is_none() {
            first.remove();
            self.places.remove(&key(&event));
            if self.places.is_empty() {
                self.places.shrink_to_fit();
            }
        }
        Some(event)
    }

    /// How long the oldest event has waited.
    pub(super) fn lag(&self) -> Duration {
        let exact = self.exact.front().map(|(_, since)| *since);
        let since =
            exact.or_else(|| self.merged.first_key_value().map(|(_, pending)| pending.since));
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Namespace and name of each object that has an event waiting.
    pub(super) fn waiting(&self) -> HashSet<(&str, &str)> {
        let exact = self.exact.iter().filter_map(|(event, _)| event.id()).map(|id| id.0.key());
        exact.chain(self.places.keys().map(|(namespace, name)| (&**namespace, &**name))).collect()
    }

    /// The reader decides whether there is anything for it: the end is no event.
    pub(super) fn wake(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    fn merge_all(&mut self) {
        self.exact_bytes = 0;
        std::mem::take(&mut self.exact)
            .into_iter()
            .for_each(|(event, since)| self.merge(event, since));
    }

    fn merge(&mut self, event: Event<K>, since: Instant) {
        let key = key(&event);
        let next_place = self.merged.last_key_value().map_or(0, |(place, _)| place + 1);
        let place = *self.places.entry(key.clone()).or_insert(next_place);
        let pending =
            self.merged.entry(place).or_insert(Pending { deletion: None, change: None, since });
        pending.change = match (pending.change.take(), event) {
            // The subscriber never saw this one.
            (Some(Event::Added { .. }), Event::Deleted { .. }) => None,
            (_, deletion @ Event::Deleted { .. }) => {
                pending.deletion = Some(deletion);
                None
            }
            (Some(Event::Added { .. }), Event::Modified { object, .. }) => {
                Some(Event::Added { object })
            }
            (Some(Event::Modified { old, .. }), Event::Modified { object, .. }) => {
                Some(Event::Modified { object, old })
            }
            (_, event) => Some(event),
        };
        if pending.deletion.is_none() && pending.change.is_none() {
            self.merged.remove(&place);
            self.places.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use kube_vigil_proto::Identity;

    use super::*;
    use crate::ObjectId;

    /// Random histories of a few names, read at random moments.
    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_sees_a_valid_history_that_ends_in_the_true_state() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut backlog = Backlog::<()>::default();
            let (mut truth, mut seen) = (BTreeMap::<String, Object<()>>::new(), BTreeMap::new());
            let mut take = |event: Event<()>| {
                let id = event.id().unwrap().clone();
                let known: Option<ObjectId> = seen.remove(id.name());
                match &event {
                    Event::Added { .. } => assert_eq!(known, None, "seed {seed}"),
                    Event::Modified { old, .. } => {
                        assert_eq!(known.as_ref(), Some(old.as_ref().unwrap().id()), "seed {seed}");
                        assert_eq!(known.unwrap().uid(), id.uid(), "seed {seed}");
                    }
                    _ => return assert_eq!(known.unwrap().uid(), id.uid(), "seed {seed}"),
                }
                seen.insert(id.name().to_owned(), id);
            };
            for version in 1..300 {
                let (name, version) = (rng.u8(0..4).to_string(), version.to_string());
                let old = truth.remove(&name);
                let uid = old.as_ref().map_or(&*version, Object::uid);
                let id = ObjectId(Identity::new("", &name, uid, &version));
                let object = Object::from_json(id.clone(), b"{}".to_vec());
                backlog.push(match old {
                    Some(_) if rng.u8(0..3) == 0 => {
                        Event::Deleted { id, last: None, inferred: false }
                    }
                    old => {
                        truth.insert(name, object.clone());
                        if old.is_some() {
                            Event::Modified { object, old }
                        } else {
                            Event::Added { object }
                        }
                    }
                });
                tokio::time::advance(Duration::from_millis(rng.u64(0..300))).await;
                if rng.u8(0..3) == 0 {
                    backlog.pop().into_iter().for_each(&mut take);
                }
                assert!(backlog.merged.len() <= 4, "seed {seed}");
            }
            tokio::time::advance(2 * EXACT_AGE).await;
            assert!(
                std::iter::from_fn(|| backlog.pop()).map(&mut take).count() <= 8,
                "seed {seed}"
            );
            assert!(seen.values().eq(truth.values().map(Object::id)), "seed {seed}");
        }
    }
}
