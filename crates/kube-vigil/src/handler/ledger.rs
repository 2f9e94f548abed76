//! Decides what the handler gets next and what the checkpoint must hold. No I/O and no clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use kube_vigil_proto::Identity;

use super::backlog::{Backlog, Job, Position, Waiting};
use crate::{
    checkpoint::{Progress, Record, Saved},
    engine::Verb,
};

/// A handler with less than this to do, for one object and in all, sees every event.
const OBJECT_BACKLOG: usize = 8;
const TOTAL_BACKLOG: usize = 1000;

/// The key of [`Job::Synced`], which no object has.
const SYNCED: &str = "";

/// Names an object's backlog and its record.
pub(super) type Key = Arc<str>;

pub(super) struct Ledger<B> {
    backlogs: HashMap<Key, Backlog<B>>,
    /// For each waiting or running job, by its first event: the position just before that event,
    /// and when it came.
    outstanding: BTreeMap<u64, (Position, Duration)>,
    /// Objects whose first job may start, oldest first.
    ready: BTreeMap<u64, Key>,
    /// `Synced`, until all that came before it is done.
    withheld: Option<(u64, Key)>,
    /// What an earlier run left pending and the watch has not mentioned since.
    interrupted: HashMap<Key, Identity>,
    skipping_initial_state: bool,
    /// Without it, a long backlog makes the ledger [full](Self::is_full) instead.
    pub(super) merges: bool,

    received: u64,
    latest_done: u64,
    position: Position,
    unsaved: Option<Unsaved>,
}

/// What the checkpoint lacks.
#[derive(Default)]
struct Unsaved {
    records: HashMap<Key, Option<Record>>,
    saved_progress: Option<Progress>,
    saves_begun: u64,
    saves_done: u64,
}

/// One atomic save.
pub(super) struct Batch {
    pub(super) progress: Progress,
    pub(super) records: HashMap<Key, Option<Record>>,
}

impl<B: Clone> Ledger<B> {
    /// `saved` is `None` where there is no checkpoint.
    pub(super) fn new(saved: Option<&Saved>, changes_only: bool) -> Self {
        let header = saved.and_then(|saved| saved.header.as_ref());
        let version = header.and_then(|header| header.progress.version.as_deref());
        let is_exact = saved.and_then(Saved::resume_version).is_some();
        let pending = saved.iter().flat_map(|saved| &saved.records).filter(|record| record.pending);
        // Work that an earlier run did beyond the version counts as event 1.
        let done = u64::from(!is_exact);
        Self {
            backlogs: HashMap::new(),
            outstanding: BTreeMap::new(),
            ready: BTreeMap::new(),
            withheld: None,
            interrupted: pending
                .map(|record| (key(&record.identity), record.identity.clone()))
                .collect(),
            skipping_initial_state: changes_only && header.is_none(),
            merges: true,
            received: done,
            latest_done: done,
            position: Position {
                version: version.map(Into::into),
                covers: 0,
                verified_at: header.and_then(|header| header.progress.verified_at),
            },
            unsaved: saved.map(|_| Unsaved::default()),
        }
    }

    pub(super) fn push(&mut self, mut job: Job<B>, now: Duration) {
        self.received += 1;
        let number = self.received;
        let key = job.change().map_or_else(|| SYNCED.into(), |change| key(&change.id));
        let mut exposed = true;
        match &mut job {
            Job::Synced => self.skipping_initial_state = false,
            Job::Change(change) => match (self.interrupted.remove(&key), change.verb) {
                (None, Verb::Added) => exposed = false,
                (Some(_), Verb::Modified) => change.verb = Verb::Added,
                (Some(interrupted), Verb::Deleted { inferred: true }) => change.id = interrupted,
                _ => {}
            },
        }
        if self.skipping_initial_state {
            return self.record_done(key, &job, number);
        }

        self.outstanding.insert(number, (self.position.clone(), now));
        let backlog = self.backlogs.entry(key.clone()).or_default();
        backlog.jobs.push_back(Waiting { job, first: number, last: number, exposed });
        let waiting = backlog.jobs.len();
        if waiting == 1 {
            self.promote(key);
        } else if backlog.failures > 0
            || self.merges && (waiting > OBJECT_BACKLOG || self.outstanding.len() > TOTAL_BACKLOG)
        {
            self.merge(key);
        }
    }

    /// Every event up to this version has been pushed.
    pub(super) fn reached(&mut self, version: &str) {
        (self.position.version, self.position.covers) = (Some(version.into()), self.received);
    }

    /// The events so far add up to the server's state. That is saved once they are done.
    pub(super) fn verified(&mut self, unix_seconds: u64) {
        self.position.verified_at = Some(unix_seconds);
    }

    /// The oldest job that may start. Each must be reported as [`done`](Self::done) or
    /// [`failed`](Self::failed).
    pub(super) fn start(&mut self) -> Option<(Key, Job<B>)> {
        let oldest = self.outstanding.first_key_value().map(|(number, _)| *number);
        self.ready.extend(self.withheld.take_if(|(number, _)| Some(*number) == oldest));
        if self.is_waiting_for_save() {
            return None;
        }
        let (_, key) = self.ready.pop_first()?;
        let backlog = self.backlogs.get_mut(&key)?;
        backlog.running = true;
        let first = backlog.jobs.front_mut()?;
        first.exposed = true;
        Some((key, first.job.clone()))
    }

    pub(super) fn done(&mut self, key: Key) {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return };
        let Some(finished) = backlog.jobs.pop_front() else { return };
        (backlog.running, backlog.failures) = (false, 0);
        self.outstanding.remove(&finished.first);
        self.record_done(key.clone(), &finished.job, finished.last);
        self.promote(key);
    }

    /// The object rests until [`retry`](Self::retry). Returns its failures in a row.
    pub(super) fn failed(&mut self, key: Key) -> u32 {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return 0 };
        (backlog.running, backlog.resting) = (false, true);
        backlog.failures = backlog.failures.saturating_add(1);
        let failures = backlog.failures;
        self.merge(key);
        failures
    }

    pub(super) fn retry(&mut self, key: Key) {
        if let Some(backlog) = self.backlogs.get_mut(&key) {
            backlog.resting = false;
            self.ready.extend(backlog.jobs.front().map(|first| (first.first, key)));
        }
    }

    /// Jobs that are waiting, running or resting.
    pub(super) fn backlog(&self) -> usize {
        self.outstanding.len()
    }

    pub(super) fn is_full(&self) -> bool {
        !self.merges && self.backlog() > TOTAL_BACKLOG
    }

    /// When the oldest of them came.
    pub(super) fn oldest(&self) -> Option<Duration> {
        self.outstanding.values().next().map(|(_, at)| *at)
    }

    /// Whether the next job shows the handler a UID that the checkpoint does not know yet.
    pub(super) fn is_waiting_for_save(&self) -> bool {
        let next = self.ready.first_key_value().and_then(|(_, key)| self.backlogs.get(key));
        let needed = next.and_then(|backlog| backlog.needs_save);
        needed > self.unsaved.as_ref().map(|unsaved| unsaved.saves_done)
    }

    /// A skipped initial state is saved whole or not at all, so that no later start skips anything.
    pub(super) fn has_unsaved(&self) -> bool {
        self.unsaved.as_ref().filter(|_| !self.skipping_initial_state).is_some_and(|unsaved| {
            !unsaved.records.is_empty() || unsaved.saved_progress != Some(self.progress())
        })
    }

    /// One save at a time: call [`saved`](Self::saved) before the next.
    pub(super) fn begin_save(&mut self) -> Option<Batch> {
        if !self.has_unsaved() {
            return None;
        }
        let progress = self.progress();
        let unsaved = self.unsaved.as_mut()?;
        unsaved.saves_begun += 1;
        unsaved.saved_progress = Some(progress.clone());
        Some(Batch { progress, records: std::mem::take(&mut unsaved.records) })
    }

    pub(super) fn saved(&mut self) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.saves_done = unsaved.saves_begun;
        }
    }

    fn progress(&self) -> Progress {
        let position =
            self.outstanding.values().next().map_or(&self.position, |(before, _)| before);
        let version = position.version.as_deref().map(Into::into);
        Progress {
            version,
            ahead: self.latest_done > position.covers,
            verified_at: position.verified_at,
        }
    }

    /// The object has a new first job, or none.
    fn promote(&mut self, key: Key) {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return };
        let Some(first) = backlog.jobs.front() else {
            self.backlogs.remove(&key);
            if self.backlogs.is_empty() {
                self.backlogs.shrink_to(TOTAL_BACKLOG);
            }
            return;
        };
        backlog.needs_save = None;
        if let Some(unsaved) = self.unsaved.as_mut().filter(|_| !first.exposed)
            && let Some(change) = first.job.change()
        {
            let record = Record { identity: change.id.clone(), pending: true };
            unsaved.records.insert(key.clone(), Some(record));
            backlog.needs_save = Some(unsaved.saves_begun + 1);
        }
        match first.job {
            Job::Synced => self.withheld = Some((first.first, key)),
            Job::Change(_) => drop(self.ready.insert(first.first, key)),
        }
    }

    fn merge(&mut self, key: Key) {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return };
        let first = backlog.jobs.front().map(|first| first.first);
        let mut first_is_gone = false;
        backlog.merge(|number| {
            self.outstanding.remove(&number);
            self.ready.remove(&number);
            first_is_gone |= Some(number) == first;
        });
        if first_is_gone {
            // It came and went unseen.
            self.record(key.clone(), None);
            self.promote(key);
        }
    }

    fn record_done(&mut self, key: Key, job: &Job<B>, number: u64) {
        let Some(change) = job.change() else { return };
        let record = match change.verb {
            Verb::Deleted { .. } => None,
            Verb::Added | Verb::Modified => {
                Some(Record { identity: change.id.clone(), pending: false })
            }
        };
        self.latest_done = self.latest_done.max(number);
        self.record(key, record);
    }

    fn record(&mut self, key: Key, record: Option<Record>) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.records.insert(key, record);
        }
    }
}

fn key(id: &Identity) -> Key {
    Record::key(id).into()
}

/// What the watch is told that it has delivered. No version equals that of a pending record, so
/// the watch reports such an object again, whatever became of it.
pub(super) fn known(saved: Saved) -> Vec<Identity> {
    let known = |Record { identity: id, pending }| match pending {
        true => Identity::new(id.namespace(), id.name(), id.uid(), ""),
        false => id,
    };
    saved.records.into_iter().map(known).collect()
}

#[cfg(test)]
mod tests;
