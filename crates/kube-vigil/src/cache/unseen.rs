//! The client's own writes that a cache does not show yet.
//!
//! A write shows once its very event has come, or once the view is proven current as of a later
//! time. Versions are never compared by size, because a restore of etcd gives them out again.
//!
//! A call waits until all caches show the writes of the call before it. But one of several
//! namespaces that fails to show a write is *set aside*: only its own calls wait for it, and those
//! of the others cannot read it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use kube_vigil_proto::Identity;
use parking_lot::MutexGuard;
use tokio::time::timeout;

use super::{Store, contents::Contents, part::Part};
use crate::{
    Error, ErrorKind, Health, Monitor, Object, ObjectId, Result, State,
    clock::Instant,
    writes::{CALL, EVENT_GRACE, Effect, LATE_WRITES, Labels, OwnWrites},
};

/// Past this many, the writes are no longer told apart, and only a proof settles them.
const MOST_WRITES: usize = 256;
/// How long a write waits for a proof, which takes up to about 2 s.
const WRITES_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct UnseenWrites {
    /// Oldest first.
    writes: VecDeque<Write>,
    proof_asked_at: Option<Instant>,
    /// A call has read the cache while it lacked that call's write. Until then no write waits for a
    /// proof, since that takes seconds and most calls never read what they wrote.
    is_read_after_writes: bool,
    is_set_aside: bool,
}

struct Write {
    effect: Effect,
    /// When it was answered. For several that are not told apart, the first and the last time.
    since: Instant,
    until: Instant,
    /// When a proof of it was first asked for.
    awaited_since: Option<Instant>,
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
        let mut write = Write { effect, since: now, until: now, awaited_since: None };
        if self.writes.len() >= MOST_WRITES {
            (write.effect, write.since) = (Effect::Unknown, self.writes[0].since);
            write.awaited_since = self.writes[0].awaited_since;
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

impl Part {
    /// Inside a reconciler's call, a read must show what the call is promised to see.
    pub(super) fn check_for_this_call(&self) -> Result<()> {
        let lacks_a_write = LATE_WRITES.try_with(|late| {
            let late = late.borrow();
            late.iter().any(|(watch, effect, at)| {
                *watch == self.monitor.address() && self.lacks(effect, *at)
            })
        });
        let missing = if lacks_a_write.unwrap_or(false) {
            self.unseen.lock().is_read_after_writes = true;
            self.hasten(Instant::now());
            "this call's write"
        } else if CALL.try_with(|call| self.is_behind(call.term_began_at)).unwrap_or(false) {
            "the writes of earlier calls"
        } else {
            return Ok(());
        };
        let message =
            format!("the cache of {} does not show {missing} yet", self.monitor.describe());
        Err(Error::new(ErrorKind::Stale, message))
    }

    /// Whether it is one of several namespaces, and may lack the writes of an earlier call or
    /// leader. It then asks for the proof that will mend that.
    fn is_behind(&self, term_began_at: Option<Instant>) -> bool {
        if !self.monitor.is_member() {
            return false;
        }
        let lacks_the_term =
            term_began_at.is_some() && self.monitor.current_as_of() < term_began_at;
        if lacks_the_term {
            let asked_at = &mut self.unseen.lock().proof_asked_at;
            if *asked_at < term_began_at
                || asked_at.is_none_or(|at| at.elapsed() >= Monitor::PROOF_DEADLINE)
            {
                self.monitor.ask_for_proof(*asked_at.insert(Instant::now()));
            }
        }
        let is_set_aside = self.settled().is_set_aside;
        if is_set_aside {
            self.hasten(Instant::now());
        }
        lacks_the_term || is_set_aside
    }

    fn lacks(&self, effect: &Effect, answered_at: Instant) -> bool {
        let may_be_it = |write: &Write| {
            write.since <= answered_at && (write.effect == *effect || write.since != write.until)
        };
        self.settled().writes.iter().any(may_be_it)
    }

    /// The writes, without those that a proof has covered.
    fn settled(&self) -> MutexGuard<'_, UnseenWrites> {
        let mut unseen = self.unseen.lock();
        let as_of = unseen.writes.front().and_then(|_| self.monitor.current_as_of());
        while unseen.writes.front().is_some_and(|write| Some(write.until) < as_of) {
            unseen.writes.pop_front();
        }
        let is_failing = |oldest: &Write| {
            self.monitor.state() != State::Live
                || oldest.awaited_since.is_some_and(|at| at.elapsed() > WRITES_PATIENCE)
        };
        unseen.is_set_aside = self.monitor.is_member()
            && unseen.writes.front().is_some_and(|it| unseen.is_set_aside || is_failing(it));
        unseen
    }

    fn oldest_unseen(&self) -> Option<Instant> {
        let unseen = self.settled();
        unseen.writes.front().filter(|_| !unseen.is_set_aside).map(|write| write.since)
    }

    fn hasten(&self, up_to: Instant) {
        let unseen = &mut *self.unseen.lock();
        let asked_at = unseen.proof_asked_at.filter(|at| at.elapsed() < Monitor::PROOF_DEADLINE);
        let is_overdue = |write: &&mut Write| {
            write.since <= up_to
                && (write.effect == Effect::Unknown || write.since.elapsed() >= EVENT_GRACE)
        };
        let mut needs_proof = false;
        for write in unseen.writes.iter_mut().filter(is_overdue) {
            write.awaited_since.get_or_insert_with(Instant::now);
            needs_proof |= asked_at.is_none_or(|at| at < write.until);
        }
        if needs_proof {
            let oldest = unseen.writes.front().map(|write| write.until);
            if asked_at.is_none() && oldest < unseen.proof_asked_at {
                let (resource, health) = (self.monitor.describe(), self.monitor.health());
                tracing::warn!(
                    "calls wait for the view of {resource} to show their writes; it is {health}"
                );
            }
            let now = *unseen.proof_asked_at.insert(Instant::now());
            self.monitor.ask_for_proof(now);
        }
    }
}

impl<K> Store<K> {
    /// A call's namespace joins and leaves each cache on its own. One that lacks it would show no
    /// children where there are some.
    pub(super) fn check_namespace_of_this_call(&self, contents: &Contents<K>) -> Result<()> {
        let missing = CALL.try_with(|call| {
            let (chosen, namespace) = call.tenant.as_ref()?;
            let should_have_it = self.origin.namespaces.as_ref() == Some(chosen);
            (should_have_it && contents.part(namespace).is_none()).then(|| namespace.clone())
        });
        let Ok(Some(namespace)) = missing else { return Ok(()) };
        let resource = self.monitor.describe();
        let message = format!("the cache of {resource} lacks this call's namespace, {namespace}");
        Err(Error::new(ErrorKind::Stale, message))
    }

    fn part(&self, namespace: &str) -> Option<Arc<Part>> {
        self.contents.read().part(namespace).cloned()
    }
}

impl<K> OwnWrites for Store<K> {
    fn changes(&self) -> u64 {
        self.contents.read().changes
    }

    fn wrote(&self, namespace: &str, effect: Effect, changes: u64) {
        let Some(part) = self.part(namespace) else { return };
        if let Effect::Stored(id) | Effect::Removed(id) = &effect
            && !self.selection.admits(namespace, id.name())
        {
            return;
        }
        let is_unbroken = part.monitor.state() == State::Live;
        // The lock keeps the write's event from coming between the look and the push.
        let contents = self.contents.read();
        // A write that changes nothing has no event, and gives the version that we have.
        let is_held = |id: &Identity| contents.get(id.key()).is_some_and(|held| held.id().0 == *id);
        let changed_nothing = matches!(&effect, Effect::Stored(id) if is_unbroken && is_held(id));
        if !changed_nothing && !contents.has_event_of(&effect, changes) {
            part.unseen.lock().push(effect);
        }
    }

    fn show<'a>(
        &'a self,
        namespace: &'a str,
        effect: &'a Effect,
        labels: Option<&'a Labels>,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let (Some(part), now) = (self.part(namespace), Instant::now()) else { return };
            let shown = |limit| timeout(limit, part.monitor.until(|_| !part.lacks(effect, now)));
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
            if part.unseen.lock().is_read_after_writes {
                part.hasten(now);
                let _ = shown(WRITES_PATIENCE).await;
            }
            LATE_WRITES
                .with(|late| late.borrow_mut().push((part.monitor.address(), effect.clone(), now)));
        })
    }

    fn oldest_unseen(&self) -> Option<Instant> {
        // A cache that has ended refuses every read.
        if self.end.get().is_some() {
            return None;
        }
        self.contents.read().parts.values().filter_map(|part| part.oldest_unseen()).min()
    }

    fn hasten(&self, up_to: Instant) {
        self.contents.read().parts.values().for_each(|part| part.hasten(up_to));
    }

    fn until_past(&self, oldest: Instant, latest: Instant) -> BoxFuture<'_, ()> {
        let behind = self
            .parts()
            .into_iter()
            .filter(|part| part.oldest_unseen().is_some_and(|at| at <= oldest));
        let each = behind.map(move |part| async move {
            let is_done = |_: &Health| {
                self.hasten(latest);
                part.oldest_unseen().is_none_or(|at| at > oldest)
            };
            part.monitor.until(is_done).await
        });
        join_all(each).map(drop).boxed()
    }

    fn holds_back(
        &self,
        namespace: &str,
        term_began_at: Option<Instant>,
    ) -> Option<BoxFuture<'static, ()>> {
        let is_fit = move |part: &Part| part.monitor.is_current() && !part.is_behind(term_began_at);
        let part = self.part(namespace).filter(|part| part.monitor.is_member() && !is_fit(part))?;
        Some(async move { drop(part.monitor.until(|_| is_fit(&part)).await) }.boxed())
    }

    fn latest(&self, id: &ObjectId) -> Option<Object<()>> {
        let contents = self.contents.read();
        let is_about_another = |write: &Write| match &write.effect {
            Effect::Stored(written) | Effect::Removed(written) => written.uid() != id.uid(),
            Effect::Unknown => false,
        };
        let is_settled =
            contents.part(id.0.namespace())?.unseen.lock().writes.iter().all(is_about_another);
        let held = contents.get(id.0.key())?;
        (is_settled && held.uid() == id.uid()).then(|| held.untyped())
    }

    fn expect_anything(&self) {
        self.contents.read().parts.values().for_each(|it| it.unseen.lock().push(Effect::Unknown));
    }
}
