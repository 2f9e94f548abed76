//! Holds each object's events until they are done, and puts its key on the work queue. No I/O and
//! no clock.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use kube_vigil_proto::{Backoff, Identity, Time};

use super::{
    backlog::{Backlog, Body, Job, RecordKey, Waiting, key},
    progress::ProgressTracker,
};
use crate::{
    engine::{Change, Verb},
    queue::{Policy, Priority, WorkQueue},
};

/// A handler with less than this to do, for one object and in all, sees every event.
const OBJECT_BACKLOG: usize = 8;
const TOTAL_BACKLOG: usize = 1000;
const TOTAL_BYTES: usize = 8 << 20;
/// Past this, a deletion whose object has failed loses its body. Such objects have no other bound.
const BYTES_WHILE_FAILING: usize = 2 << 20;

/// How long an object rests after its handler has failed.
const REST: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(30), jitter: 0.25 };

/// The key of [`Job::Synced`], which no object has. A batch goes under it too.
const NO_OBJECT: &str = "";

/// How events are made into calls.
#[derive(Clone, Copy, Default)]
pub(super) struct Pacing {
    /// Nothing is merged or reordered, and a long backlog makes the ledger [full](Ledger::is_full).
    pub(super) is_lossless: bool,
    /// One call takes all that waits.
    pub(super) is_batched: bool,
    pub(super) debounce: Duration,
}

pub(super) struct Ledger<B> {
    pub(super) tracker: ProgressTracker,
    pub(super) queue: WorkQueue<RecordKey>,
    pacing: Pacing,
    backlogs: HashMap<RecordKey, Backlog<B>>,
    /// Of all bodies in the backlogs.
    bytes: usize,
    is_synced: bool,
    /// While the initial state is skipped: of several namespaces, those whose part of it is over.
    listed_namespaces: HashSet<String>,
    /// The watch has ended.
    is_closed: bool,
    /// The number of `Synced`, until all that came before it is done.
    withheld: Option<u64>,
    /// The next call shows the handler a UID that only this save will make known to the checkpoint.
    awaited_save: Option<u64>,
}

impl<B: Body> Ledger<B> {
    pub(super) fn new(tracker: ProgressTracker, pacing: Pacing) -> Self {
        let policy =
            Policy { backoff: REST, rest_after_change: Duration::MAX, debounce: pacing.debounce };
        Self {
            tracker,
            queue: WorkQueue::new(policy),
            pacing,
            backlogs: HashMap::new(),
            bytes: 0,
            is_synced: false,
            listed_namespaces: HashSet::new(),
            is_closed: false,
            withheld: None,
            awaited_save: None,
        }
    }

    /// Only a modification can be unwanted.
    pub(super) fn push(&mut self, mut job: Job<B>, is_wanted: bool, now: Time) {
        let is_initial = !self.is_synced && !self.pacing.is_lossless;
        let priority = if is_initial { Priority::Routine } else { Priority::Change };
        let number = self.tracker.open(job.change().map_or("", |it| it.id.namespace()), now);
        let (key, exposed) = match &mut job {
            Job::Synced => {
                (self.is_synced, self.tracker.is_skipping) = (true, false);
                (NO_OBJECT.into(), true)
            }
            Job::Change(change) => {
                let key = key(&change.id);
                let exposed = self.tracker.resume(&key, change);
                if self.tracker.is_skipping
                    && !self.listed_namespaces.contains(change.id.namespace())
                {
                    self.tracker.record_done(&key, change, number);
                    return self.tracker.close(number);
                }
                (key, exposed)
            }
        };

        let is_wanted = is_wanted || job.change().is_none_or(|it| it.verb != Verb::Modified);
        let (first, last, turn) = (number, number, self.queue.draw_turn());
        self.enqueue(key, Waiting { job, first, last, turn, priority, exposed, is_wanted }, now);
    }

    /// What follows in this one of several namespaces is a change, though others are still listed.
    pub(super) fn note_listed(&mut self, namespace: &str) {
        if self.tracker.is_skipping {
            self.listed_namespaces.insert(namespace.into());
        }
    }

    /// The initial state lacks namespaces that cannot sync. All but `Synced` goes on without them.
    pub(super) fn get_underway(&mut self, now: Time) {
        (self.is_synced, self.tracker.is_skipping) = (true, false);
        if self.pacing.is_batched && !self.backlogs.is_empty() {
            self.queue.add(NO_OBJECT.into(), Priority::Change, now);
        }
    }

    /// A deletion that the last leader may have left undone. These come before the watch's events.
    pub(super) fn inherit_deletion(&mut self, id: Identity, now: Time) {
        let number = self.tracker.open(id.namespace(), now);
        let (key, turn) = (key(&id), self.queue.draw_turn());
        let job = Job::Change(Change { verb: Verb::Deleted { inferred: true }, id, body: None });
        let priority = if self.pacing.is_lossless { Priority::Change } else { Priority::Routine };
        let (first, last, exposed, is_wanted) = (number, number, true, true);
        self.enqueue(key, Waiting { job, first, last, turn, priority, exposed, is_wanted }, now);
    }

    fn enqueue(&mut self, key: RecordKey, job: Waiting<B>, now: Time) {
        let is_wanted = job.is_wanted;
        self.bytes += job.job.bytes();
        let backlog = self.backlogs.entry(key.clone()).or_default();
        backlog.jobs.push_back(job);
        let (waiting, has_failed) = (backlog.jobs.len(), backlog.has_failed);
        if waiting == 1 {
            return self.promote(&key, now);
        }
        let is_behind = waiting > OBJECT_BACKLOG || self.is_behind();
        if has_failed || is_behind && !self.pacing.is_lossless || !self.pacing.debounce.is_zero() {
            self.merge(&key, now);
        }
        if is_wanted {
            self.schedule(&key, now);
        }
    }

    /// The next call's key and events. Each call must be reported as [`done`](Self::done) or
    /// [`failed`](Self::failed).
    pub(super) fn start(&mut self, now: Time) -> Option<(RecordKey, Vec<Job<B>>)> {
        self.release_synced(now);
        if self.pacing.is_batched && self.backlogs.is_empty() {
            // All that a batch waited for may have come and gone.
            self.queue.remove(&NO_OBJECT.into());
        }
        let key = self.queue.peek(now)?.clone();
        if self.pacing.is_batched {
            // Later additions wait for the next batch, or a steady stream would hold this one up.
            let needed = || self.backlogs.values().filter_map(|it| it.needs_save).max();
            self.awaited_save = self.awaited_save.or_else(needed);
        } else {
            self.awaited_save = self.backlogs.get(&key)?.needs_save;
        }
        if self.is_waiting_for_save() {
            return None;
        }
        self.awaited_save = None;
        if !self.pacing.is_batched {
            self.backlogs.get_mut(&key)?.running = 1;
        } else if !self.choose_batch() {
            // What it waited for is gone, and what came since needs a save of its own.
            return self.start(now);
        }
        self.queue.start(now)?;

        let mut jobs = Vec::new();
        for member in self.members(&key) {
            let backlog = self.backlogs.get_mut(&member)?;
            for waiting in backlog.jobs.iter_mut().take(backlog.running) {
                waiting.exposed = true;
                if waiting.is_wanted {
                    jobs.push((waiting.first, waiting.job.clone()));
                }
            }
        }
        jobs.sort_by_key(|(number, _)| *number);
        Some((key, jobs.into_iter().map(|(_, job)| job).collect()))
    }

    pub(super) fn done(&mut self, key: RecordKey, now: Time) {
        let members = self.members(&key);
        self.queue.done(key.clone(), None, now);
        for member in members {
            let Some(backlog) = self.backlogs.get_mut(&member) else { continue };
            backlog.has_failed = false;
            for _ in 0..std::mem::take(&mut backlog.running) {
                self.finish_first(&member);
            }
            self.promote(&member, now);
        }
        if self.pacing.is_batched && !self.backlogs.is_empty() {
            self.queue.add(key, Priority::Change, now);
        }
    }

    /// Gives the key's failures in a row, and how long it rests.
    pub(super) fn failed(&mut self, key: RecordKey, now: Time) -> (u32, Duration) {
        for member in self.members(&key) {
            let Some(backlog) = self.backlogs.get_mut(&member) else { continue };
            (backlog.running, backlog.has_failed) = (0, true);
            self.merge(&member, now);
        }
        self.queue.failed(key, now)
    }

    /// No more events come. Each that waits gets one last call without delay.
    pub(super) fn close(&mut self, now: Time) {
        self.is_closed = true;
        // The changes in listed namespaces need a save, even one with half the initial state.
        self.tracker.is_skipping &= self.listed_namespaces.is_empty();
        self.queue.close(now);
    }

    /// Whether no further call can start.
    pub(super) fn is_drained(&self) -> bool {
        self.is_closed && self.queue.ready() == 0
    }

    pub(super) fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// How many events are not done. `Synced` is no change, so it counts only once it has failed.
    pub(super) fn undone(&self) -> usize {
        let is_untried = self.backlogs.get(NO_OBJECT).is_some_and(|synced| !synced.has_failed);
        self.tracker.outstanding() - usize::from(is_untried)
    }

    /// The changes that are not done, each with the number of its first event, in no order.
    #[cfg(feature = "reconcile")]
    pub(super) fn waiting(&self) -> impl Iterator<Item = (u64, &Change<B>)> {
        let jobs = self.backlogs.values().flat_map(|backlog| &backlog.jobs);
        jobs.filter_map(|waiting| Some((waiting.first, waiting.job.change()?)))
    }

    pub(super) fn is_full(&self) -> bool {
        self.pacing.is_lossless && self.is_behind()
    }

    pub(super) fn is_waiting_for_save(&self) -> bool {
        self.tracker.lacks(self.awaited_save)
    }

    fn is_behind(&self) -> bool {
        self.tracker.outstanding() > TOTAL_BACKLOG || self.bytes > TOTAL_BYTES
    }

    fn release_synced(&mut self, now: Time) {
        let oldest = self.tracker.oldest().map(|(number, _)| number);
        if self.withheld.take_if(|number| Some(*number) == oldest).is_some()
            && let Some(synced) = self.backlogs.get(NO_OBJECT).and_then(|it| it.jobs.front())
        {
            self.queue.add_in_turn(NO_OBJECT.into(), Priority::Change, synced.turn, now);
            self.queue.hurry(NO_OBJECT.into(), now);
        }
    }

    /// Marks as running all jobs that the checkpoint is ready for. Tells whether there are any.
    fn choose_batch(&mut self) -> bool {
        let mut first_left_out = u64::MAX;
        for backlog in self.backlogs.values_mut() {
            // A checkpoint holds one UID for each name, so a successor waits for the next batch.
            let is_covered = |job: &&Waiting<B>| job.exposed || !self.tracker.has_checkpoint();
            if !self.tracker.lacks(backlog.needs_save) {
                backlog.running = 1 + backlog.jobs.iter().skip(1).take_while(is_covered).count();
            }
            let left_out = backlog.jobs.get(backlog.running);
            first_left_out = first_left_out.min(left_out.map_or(u64::MAX, |job| job.first));
        }
        if let Some(synced) = self.backlogs.get_mut(NO_OBJECT)
            && synced.jobs.iter().any(|job| job.first > first_left_out)
        {
            synced.running = 0;
        }
        self.backlogs.values().any(|backlog| backlog.running > 0)
    }

    /// The objects that this key's running call is about.
    fn members(&self, key: &RecordKey) -> Vec<RecordKey> {
        if !self.pacing.is_batched {
            return vec![key.clone()];
        }
        let running = self.backlogs.iter().filter(|(_, backlog)| backlog.running > 0);
        running.map(|(key, _)| key.clone()).collect()
    }

    fn finish_first(&mut self, key: &RecordKey) {
        let Some(first) = self.backlogs.get_mut(key).and_then(|it| it.jobs.pop_front()) else {
            return;
        };
        self.bytes -= first.job.bytes();
        self.tracker.close(first.first);
        if let Some(change) = first.job.change() {
            self.tracker.record_done(key, change, first.last);
        }
    }

    /// The object has a new first job, or none.
    fn promote(&mut self, key: &RecordKey, now: Time) {
        while self.backlogs.get(key).and_then(|it| it.jobs.front()).is_some_and(|it| !it.is_wanted)
        {
            self.finish_first(key);
        }
        let Some(backlog) = self.backlogs.get_mut(key) else { return };
        let Some(first) = backlog.jobs.front() else {
            self.backlogs.remove(key);
            if self.backlogs.is_empty() {
                self.backlogs.shrink_to(TOTAL_BACKLOG);
            }
            return;
        };
        backlog.needs_save = match &first.job {
            Job::Change(change) if !first.exposed => self.tracker.record_pending(key, &change.id),
            _ => None,
        };
        match first.job {
            Job::Synced if !self.pacing.is_batched => self.withheld = Some(first.first),
            _ => self.schedule(key, now),
        }
    }

    /// Tells the queue that the object has work. During a call, [`done`](Self::done) does that.
    fn schedule(&mut self, key: &RecordKey, now: Time) {
        let jobs = self.backlogs.get(key).map(|backlog| &backlog.jobs);
        let Some((first, last)) = jobs.and_then(|jobs| jobs.front().zip(jobs.back())) else {
            return;
        };
        let key = if self.pacing.is_batched { NO_OBJECT.into() } else { key.clone() };
        // The first batch is the whole initial state.
        let is_early = self.pacing.is_batched && !self.is_synced;
        if !is_early && !self.queue.is_running(&key) {
            self.queue.add_in_turn(key, last.priority, first.turn, now);
        }
    }

    fn merge(&mut self, key: &RecordKey, now: Time) {
        let Some(backlog) = self.backlogs.get_mut(key) else { return };
        let first = backlog.jobs.front().map(|first| first.first);
        self.bytes -= backlog.bytes();
        let gone = backlog.merge();
        if backlog.has_failed && self.bytes + backlog.bytes() > BYTES_WHILE_FAILING {
            backlog.shed_deleted_bodies();
        }
        self.bytes += backlog.bytes();
        gone.iter().for_each(|number| self.tracker.close(*number));
        if first.is_some_and(|first| gone.contains(&first)) {
            // It came and went unseen.
            self.tracker.forget(key);
            self.queue.remove(key);
            self.promote(key, now);
        }
    }
}

#[cfg(test)]
mod tests;
