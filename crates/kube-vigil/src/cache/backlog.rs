//! The events that one subscriber has not taken yet.

use std::{
    collections::{HashSet, VecDeque},
    task::Waker,
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    Event, Object,
    engine::Verb,
    queue::{Merge, MergingQueue},
};

/// A subscriber that is further behind than either of these has its events merged.
const EXACT_AGE: Duration = Duration::from_secs(1);
const EXACT_BYTES: usize = 4 << 20;

/// Either `exact` or `merged` is empty.
pub(super) struct Backlog<K> {
    exact: VecDeque<Waiting<K>>,
    exact_bytes: usize,
    merged: MergingQueue<Waiting<K>>,
    /// States were skipped, by a list or a merge, since this was last reset.
    pub(super) has_gap: bool,
    pub(super) reader: Option<Waker>,
}

struct Waiting<K> {
    event: Event<K>,
    since: Instant,
}

impl<K> Merge for Waiting<K> {
    fn verb(&self) -> Option<Verb> {
        match self.event {
            Event::Added { .. } => Some(Verb::Added),
            Event::Modified { .. } => Some(Verb::Modified),
            Event::Deleted { inferred, .. } => Some(Verb::Deleted { inferred }),
            Event::Synced | Event::Resynced { .. } => None,
        }
    }

    fn followed_by(self, newer: Self, _: Verb) -> Self {
        let event = match (self.event, newer.event) {
            (Event::Added { .. }, Event::Modified { object, .. }) => Event::Added { object },
            (Event::Modified { old, .. }, Event::Modified { object, .. }) => {
                Event::Modified { object, old }
            }
            (_, deletion) => deletion,
        };
        Self { event, since: self.since }
    }
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        let (exact, merged) = Default::default();
        Self { exact, exact_bytes: 0, merged, has_gap: false, reader: None }
    }
}

fn weight<K>(event: &Event<K>) -> usize {
    256 + event.object().map_or(0, Object::size)
}

impl<K> Backlog<K> {
    pub(super) fn push(&mut self, event: Event<K>) {
        let waiting = Waiting { event, since: Instant::now() };
        if self.merged.peek().is_some() {
            return self.merge(waiting);
        }
        self.exact_bytes += weight(&waiting.event);
        self.exact.push_back(waiting);
        if self.exact_bytes > EXACT_BYTES {
            self.merge_all();
        }
    }

    pub(super) fn pop(&mut self) -> Option<Event<K>> {
        if self.exact.len() > 1 && self.lag() > EXACT_AGE {
            self.merge_all();
        }
        if let Some(Waiting { event, .. }) = self.exact.pop_front() {
            self.exact_bytes -= weight(&event);
            return Some(event);
        }
        self.merged.pop().map(|waiting| waiting.event)
    }

    /// How long the oldest event has waited.
    pub(super) fn lag(&self) -> Duration {
        self.oldest_since().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn oldest_since(&self) -> Option<Instant> {
        Some(self.exact.front().or_else(|| self.merged.peek())?.since)
    }

    /// Namespace and name of each object that has an event waiting.
    pub(super) fn waiting(&self) -> HashSet<(&str, &str)> {
        let exact = self.exact.iter().filter_map(|waiting| waiting.event.id());
        exact.map(|id| id.0.key()).chain(self.merged.names()).collect()
    }

    /// The reader decides whether there is anything for it: the end is no event.
    pub(super) fn wake(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    fn merge_all(&mut self) {
        self.exact_bytes = 0;
        for waiting in std::mem::take(&mut self.exact) {
            self.merge(waiting);
        }
    }

    fn merge(&mut self, waiting: Waiting<K>) {
        self.has_gap = true;
        if let Some(id) = waiting.event.id().cloned() {
            self.merged.push(&id.0, waiting);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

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
                assert!(backlog.merged.names().count() <= 4, "seed {seed}");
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
