//! The client's own writes that a cache does not show yet.
//!
//! A write shows once its very event has come, or once the view is proven current as of a later
//! time. Versions are never compared by size, because a restore of etcd gives them out again.

use std::{collections::VecDeque, time::Duration};

use kube_vigil_proto::Identity;
use tokio::time::Instant;

use super::{Store, contents::Contents};
use crate::{
    Monitor,
    writes::{Effect, WriteListener},
};

/// Past this many, the writes are no longer told apart, and only a proof settles them.
const MOST_WRITES: usize = 256;
/// How long a write's own event gets before we spend a probe. None comes for a write outside the
/// cache's filter.
const EVENT_GRACE: Duration = Duration::from_millis(250);
const PROOF_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct UnseenWrites {
    /// Oldest first.
    writes: VecDeque<Write>,
    proof_asked_at: Option<Instant>,
}

struct Write {
    effect: Effect,
    /// When it was answered. For several that are not told apart, the first and the last time.
    since: Instant,
    until: Instant,
}

/// A cache of any kind, as far as its client's writes go.
pub(crate) trait OwnWrites: Send + Sync {
    /// When the oldest write that the cache does not show was answered.
    fn oldest_unseen(&self) -> Option<Instant>;

    /// Asks for a proof, if the writes up to this time will not show without one.
    fn hasten(&self, up_to: Instant);

    /// Anything may have been written, by any client.
    fn expect_anything(&self);
}

impl UnseenWrites {
    pub(super) fn saw(&mut self, id: &Identity, is_deletion: bool) {
        self.writes.retain(|write| match &write.effect {
            Effect::Stored(ours) | Effect::Removed(ours) if ours.uid() != id.uid() => true,
            Effect::Stored(ours) => ours.version() != id.version(),
            Effect::Removed(_) => !is_deletion,
            Effect::Unknown => true,
        });
    }

    fn push(&mut self, effect: Effect) {
        let now = Instant::now();
        let mut write = Write { effect, since: now, until: now };
        if let Some(first) = self.writes.front().filter(|_| self.writes.len() >= MOST_WRITES) {
            write = Write { effect: Effect::Unknown, since: first.since, until: now };
            self.writes.clear();
        }
        self.writes.push_back(write);
    }
}

impl<K> Contents<K> {
    /// An event can outrun the answer to its write, and a write that changes nothing has none.
    fn shows(&self, effect: &Effect) -> bool {
        let current = |id: &Identity| self.get(id.key()).map(|object| &object.id().0);
        match effect {
            Effect::Stored(id) => current(id) == Some(id) || self.recent().any(|seen| seen == id),
            Effect::Removed(id) => {
                current(id).is_none_or(|current| current.uid() != id.uid())
                    && self.recent().any(|seen| seen.uid() == id.uid())
            }
            Effect::Unknown => false,
        }
    }
}

impl<K> WriteListener for Store<K> {
    fn wrote(&self, namespace: &str, effect: Effect) {
        let covers = |monitor: &Monitor| monitor.subject().1.is_none_or(|ours| ours == namespace);
        // The lock keeps the write's event from coming between the look and the push.
        let contents = self.contents.read();
        if self.monitors.iter().any(covers) && !contents.shows(&effect) {
            self.unseen.lock().push(effect);
        }
    }
}

impl<K> OwnWrites for Store<K> {
    fn oldest_unseen(&self) -> Option<Instant> {
        let writes = &mut self.unseen.lock().writes;
        writes.front()?;
        let as_of = self.monitors.iter().map(Monitor::current_as_of).min().flatten();
        while writes.front().is_some_and(|write| Some(write.until) < as_of) {
            writes.pop_front();
        }
        writes.front().map(|write| write.since)
    }

    fn hasten(&self, up_to: Instant) {
        let mut unseen = self.unseen.lock();
        let asked_at = unseen.proof_asked_at.filter(|at| at.elapsed() < PROOF_DEADLINE);
        let needs_proof = |write: &Write| {
            let is_overdue = write.effect == Effect::Unknown || write.since.elapsed() > EVENT_GRACE;
            write.since <= up_to && is_overdue && asked_at.is_none_or(|at| at < write.until)
        };
        if unseen.writes.iter().any(needs_proof) {
            let now = *unseen.proof_asked_at.insert(Instant::now());
            self.monitors.iter().for_each(|monitor| monitor.ask_for_proof(now, PROOF_DEADLINE));
        }
    }

    fn expect_anything(&self) {
        self.unseen.lock().push(Effect::Unknown);
    }
}
