//! The client's own writes that a cache does not show yet.
//!
//! A write shows once its very event has come, or once the view is proven current as of a later
//! time. Versions are never compared by size, because a restore of etcd gives them out again.

use std::{collections::VecDeque, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select_all},
};
use kube_vigil_proto::Identity;
use tokio::time::timeout;

use super::{Store, contents::Contents};
use crate::{
    Error, ErrorKind, Health, Monitor, Object, ObjectId, Result, State,
    clock::Instant,
    writes::{EVENT_GRACE, Effect, LATE_WRITES, Labels, OwnWrites},
};

/// Past this many, the writes are no longer told apart, and only a proof settles them.
const MOST_WRITES: usize = 256;
/// How long a write waits for a proof, which takes up to about 2 s.
const WRITES_PATIENCE: Duration = Duration::from_secs(5);
const PROOF_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct UnseenWrites {
    /// Oldest first.
    writes: VecDeque<Write>,
    proof_asked_at: Option<Instant>,
    /// A call has read the cache while it lacked that call's write. Until then no write waits for a
    /// proof, since that takes seconds and most calls never read what they wrote.
    is_read_after_writes: bool,
}

struct Write {
    effect: Effect,
    /// When it was answered. For several that are not told apart, the first and the last time.
    since: Instant,
    until: Instant,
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
        if self.writes.len() >= MOST_WRITES {
            write = Write { effect: Effect::Unknown, since: self.writes[0].since, until: now };
            self.writes.clear();
        }
        self.writes.push_back(write);
    }
}

impl<K> Contents<K> {
    /// An event can outrun the answer to its write. One from before the request does not count,
    /// since its version may be of a history that a restore has taken back.
    fn has_event_of(&self, effect: &Effect, changes: u64) -> bool {
        let mut events = self.changes_after(changes);
        match effect {
            Effect::Stored(id) => events.any(|seen| seen == id),
            Effect::Removed(id) => {
                self.get(id.key()).is_none_or(|current| current.uid() != id.uid())
                    && events.any(|seen| seen.uid() == id.uid())
            }
            Effect::Unknown => false,
        }
    }
}

impl<K> Store<K> {
    pub(super) fn check_writes_of_this_call(&self) -> Result<()> {
        let is_behind = LATE_WRITES.try_with(|late| {
            late.borrow()
                .iter()
                .any(|(cache, effect, at)| *cache == self.address() && self.lacks(effect, *at))
        });
        if !is_behind.unwrap_or(false) {
            return Ok(());
        }
        self.unseen.lock().is_read_after_writes = true;
        self.hasten(Instant::now());
        let resource = self.monitors[0].subject().0;
        let message = format!("the cache of {resource} does not show this call's write yet");
        Err(Error::new(ErrorKind::Stale, message))
    }

    fn lacks(&self, effect: &Effect, answered_at: Instant) -> bool {
        let may_be_it = |write: &Write| {
            write.since <= answered_at && (write.effect == *effect || write.since != write.until)
        };
        self.oldest_unseen().is_some() && self.unseen.lock().writes.iter().any(may_be_it)
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl<K> OwnWrites for Store<K> {
    fn changes(&self) -> u64 {
        self.contents.read().changes
    }

    fn wrote(&self, namespace: &str, effect: Effect, changes: u64) {
        let Some(monitor) = self.monitor_of(namespace) else { return };
        if let Effect::Stored(id) | Effect::Removed(id) = &effect
            && !self.selection.admits(namespace, id.name())
        {
            return;
        }
        let is_unbroken = monitor.state() == State::Live;
        // The lock keeps the write's event from coming between the look and the push.
        let contents = self.contents.read();
        // A write that changes nothing has no event, and gives the version that we have.
        let is_held = |id: &Identity| contents.get(id.key()).is_some_and(|held| held.id().0 == *id);
        let changed_nothing = matches!(&effect, Effect::Stored(id) if is_unbroken && is_held(id));
        if !changed_nothing && !contents.has_event_of(&effect, changes) {
            self.unseen.lock().push(effect);
        }
    }

    fn show<'a>(
        &'a self,
        namespace: &'a str,
        effect: &'a Effect,
        labels: Option<&'a Labels>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let (Some(monitor), now) = (self.monitor_of(namespace), Instant::now()) else { return };
            let shown = |limit| timeout(limit, monitor.until(move |_| !self.lacks(effect, now)));
            if let Effect::Stored(id) | Effect::Removed(id) = effect {
                let is_selected = |labels: &Labels| {
                    self.selection.labels.matches(|key| labels.get(key).map(String::as_str))
                };
                let is_held = self.contents.read().get(id.key()).is_some();
                if !is_held && !labels.is_some_and(is_selected) || shown(EVENT_GRACE).await.is_ok()
                {
                    return;
                }
            }
            if self.unseen.lock().is_read_after_writes {
                self.hasten(now);
                let _ = shown(WRITES_PATIENCE).await;
            }
            LATE_WRITES.with(|late| late.borrow_mut().push((self.address(), effect.clone(), now)));
        })
    }

    fn oldest_unseen(&self) -> Option<Instant> {
        // A cache that has ended refuses every read.
        if self.end.get().is_some() {
            return None;
        }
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
            let is_overdue =
                write.effect == Effect::Unknown || write.since.elapsed() >= EVENT_GRACE;
            write.since <= up_to && is_overdue && asked_at.is_none_or(|at| at < write.until)
        };
        if unseen.writes.iter().any(needs_proof) {
            let oldest = unseen.writes.front().map(|write| write.until);
            if asked_at.is_none() && oldest < unseen.proof_asked_at {
                let (resource, health) = (self.monitors[0].subject().0, self.monitors[0].health());
                tracing::warn!(
                    "calls wait for the view of {resource} to show their writes; it is {health}"
                );
            }
            let now = *unseen.proof_asked_at.insert(Instant::now());
            self.monitors.iter().for_each(|monitor| monitor.ask_for_proof(now, PROOF_DEADLINE));
        }
    }

    fn until_past(&self, oldest: Instant, latest: Instant) -> BoxFuture<'_, ()> {
        let is_past = move |_: &Health| {
            self.hasten(latest);
            self.oldest_unseen().is_none_or(|at| at > oldest)
        };
        let each = self.monitors.iter().map(|monitor| monitor.until(is_past).boxed());
        select_all(each).map(drop).boxed()
    }

    fn latest(&self, id: &ObjectId) -> Option<Object<()>> {
        let contents = self.contents.read();
        let is_about_another = |write: &Write| match &write.effect {
            Effect::Stored(written) | Effect::Removed(written) => written.uid() != id.uid(),
            Effect::Unknown => false,
        };
        let is_settled = self.unseen.lock().writes.iter().all(is_about_another);
        let held = contents.get(id.0.key())?;
        (is_settled && held.uid() == id.uid()).then(|| held.untyped())
    }

    fn expect_anything(&self) {
        self.unseen.lock().push(Effect::Unknown);
    }
}
