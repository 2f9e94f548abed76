//! Decides what the checkpoint must hold, as events come and are done. No I/O and no clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use kube_vigil_proto::{Identity, Time};

use super::{
    backlog::{RecordKey, key},
    frontier::{Frontier, Frontiers},
};
use crate::{
    checkpoint::{Progress, Record, Saved},
    engine::{Change, Verb},
};

#[derive(Default)]
pub(super) struct ProgressTracker {
    /// Each waiting or running job, by its first event.
    outstanding: BTreeMap<u64, Arrival>,
    /// What an earlier run left pending and the watch has not mentioned since.
    interrupted: HashMap<RecordKey, Identity>,
    /// A skipped initial state is saved whole or not at all, so that no later start skips anything.
    pub(super) is_skipping: bool,
    received: u64,
    latest_done: u64,
    position: Position,
    pub(super) frontiers: Frontiers,
    /// Under a Lease, the namespaces whose marks have yet to tell that they have left.
    pub(super) departures: Option<BTreeMap<String, Departure>>,
    /// The events up to this number are deletions that the last leader may have left undone.
    inherited: u64,
    /// What the checkpoint is to hold for a name once such a deletion is done.
    successors: HashMap<RecordKey, Record>,
    /// The term of the Lease that this run is in.
    term: Option<String>,
    /// There is none without a checkpoint.
    unsaved: Option<Unsaved>,
}

/// Whether all the deletions of a namespace's leaving have come.
#[derive(PartialEq)]
pub(super) enum Departure {
    Begun,
    Over,
}

/// How things stood just before an event.
struct Arrival {
    position: Position,
    /// What its own watch had reached in this run.
    #[cfg_attr(not(feature = "reconcile"), expect(dead_code))]
    frontier: Option<Arc<str>>,
    at: Time,
}

/// A version, and the number of the last event that it covers.
#[derive(Clone, Default)]
struct Position {
    version: Option<Arc<str>>,
    covers: u64,
    /// When a list or an audit last agreed with the events so far, in Unix seconds.
    verified_at: Option<u64>,
}

/// What the checkpoint lacks.
#[derive(Default)]
struct Unsaved {
    records: HashMap<RecordKey, Option<Record>>,
    saved_progress: Option<Progress>,
    saves_begun: u64,
    saves_done: u64,
}

/// One atomic save.
pub(super) struct Save {
    pub(super) progress: Progress,
    pub(super) records: HashMap<RecordKey, Option<Record>>,
}

impl ProgressTracker {
    /// `saved` is `None` where there is no checkpoint.
    pub(super) fn new(saved: Option<&Saved>, changes_only: bool) -> Self {
        let header = saved.and_then(|saved| saved.header.as_ref());
        let version = header.and_then(|header| header.progress.version.as_deref());
        let verified_at = header.and_then(|header| header.progress.verified_at);
        let is_exact = saved.and_then(Saved::resume_version).is_some();
        let pending = saved.iter().flat_map(|saved| &saved.records).filter(|record| record.pending);
        // An earlier run may have done work beyond the saved version. That counts as event 1, so
        // that saves go on saying so until the watch reaches a version that covers it.
        let done = u64::from(!is_exact);
        Self {
            interrupted: pending
                .map(|record| (key(&record.identity), record.identity.clone()))
                .collect(),
            is_skipping: changes_only && header.is_none(),
            received: done,
            latest_done: done,
            position: Position {
                version: version.map(Into::into),
                verified_at,
                ..Position::default()
            },
            unsaved: saved.map(|_| Unsaved::default()),
            ..Self::default()
        }
    }

    pub(super) fn has_checkpoint(&self) -> bool {
        self.unsaved.is_some()
    }

    /// Numbers an event. It is outstanding until it is [closed](Self::close).
    pub(super) fn open(&mut self, namespace: &str, now: Time) -> u64 {
        self.received += 1;
        let frontier = self.frontiers.get(namespace).and_then(Frontier::streamed);
        let arrival = Arrival { position: self.position.clone(), frontier, at: now };
        self.outstanding.insert(self.received, arrival);
        self.received
    }

    pub(super) fn note_departure(&mut self, namespace: &str, departure: Departure) {
        if let Some(departures) = &mut self.departures {
            departures.insert(namespace.into(), departure);
        }
    }

    /// The event is done, or was merged into an earlier one.
    pub(super) fn close(&mut self, number: u64) {
        self.outstanding.remove(&number);
    }

    /// Turns a change into what the handler is owed, if an earlier run was interrupted at this
    /// object. Tells whether the handler may know of its UID already.
    pub(super) fn resume<B>(&mut self, key: &RecordKey, change: &mut Change<B>) -> bool {
        let namespace = change.id.namespace();
        self.frontiers.edit(namespace, Frontier::note_change);
        // The checkpoint may have objects of a namespace that this run never gets.
        if self.frontiers.get(namespace).is_none() {
            self.note_departure(namespace, Departure::Over);
        }
        match (self.interrupted.remove(key), change.verb) {
            (None, Verb::Added) => return false,
            (Some(_), Verb::Modified) => change.verb = Verb::Added,
            (Some(interrupted), Verb::Deleted { inferred: true }) => change.id = interrupted,
            _ => {}
        }
        true
    }

    /// Every event up to this version has been opened.
    pub(super) fn reached(&mut self, version: &str) {
        (self.position.version, self.position.covers) = (Some(version.into()), self.received);
        self.frontiers.edit("", |it| it.reached(version));
    }

    /// The version that an outstanding event's watch had reached before it.
    #[cfg(feature = "reconcile")]
    pub(super) fn version_before(&self, number: u64) -> Option<&str> {
        self.outstanding.get(&number)?.frontier.as_deref()
    }

    /// The events so far are all that this term takes over from the last.
    pub(super) fn begin_term(&mut self, term: String, seeds: Vec<Record>, successors: Vec<Record>) {
        (self.term, self.inherited) = (Some(term), self.received);
        self.successors = successors.into_iter().map(|it| (key(&it.identity), it)).collect();
        for record in seeds {
            self.record(&key(&record.identity), Some(record));
        }
    }

    /// The events so far add up to the server's state. That is saved once they are done.
    pub(super) fn verified(&mut self, unix_seconds: u64) {
        self.position.verified_at = Some(unix_seconds);
    }

    /// How many jobs are waiting, running or resting.
    pub(super) fn outstanding(&self) -> usize {
        self.outstanding.len()
    }

    /// The number of the oldest of them, and when it came.
    pub(super) fn oldest(&self) -> Option<(u64, Time)> {
        self.outstanding.first_key_value().map(|(number, arrival)| (*number, arrival.at))
    }

    /// The handler is about to see this UID. Gives the save that must come first.
    pub(super) fn record_pending(&mut self, key: &RecordKey, id: &Identity) -> Option<u64> {
        self.record(key, Some(Record { identity: id.clone(), pending: true }));
        self.unsaved.as_ref().map(|unsaved| unsaved.saves_begun + 1)
    }

    /// `number` is that of the last event that went into the change.
    pub(super) fn record_done<B>(&mut self, key: &RecordKey, change: &Change<B>, number: u64) {
        let record = match change.verb {
            Verb::Deleted { .. } if number <= self.inherited => self.successors.get(key).cloned(),
            Verb::Deleted { .. } => None,
            Verb::Added | Verb::Modified => {
                Some(Record { identity: change.id.clone(), pending: false })
            }
        };
        self.latest_done = self.latest_done.max(number);
        self.record(key, record);
    }

    /// The object came and went unseen.
    pub(super) fn forget(&mut self, key: &RecordKey) {
        self.record(key, None);
    }

    /// Whether a save that [`record_pending`](Self::record_pending) gave is still to finish.
    pub(super) fn lacks(&self, save: Option<u64>) -> bool {
        save > self.unsaved.as_ref().map(|unsaved| unsaved.saves_done)
    }

    pub(super) fn has_unsaved(&self) -> bool {
        let Some(Unsaved { records, saved_progress, .. }) = &self.unsaved else { return false };
        !self.is_skipping && (!records.is_empty() || *saved_progress != Some(self.progress()))
    }

    /// One save at a time: call [`saved`](Self::saved) before the next.
    pub(super) fn begin_save(&mut self) -> Option<Save> {
        if !self.has_unsaved() {
            return None;
        }
        let progress = self.progress();
        let unsaved = self.unsaved.as_mut()?;
        unsaved.saves_begun += 1;
        unsaved.saved_progress = Some(progress.clone());
        Some(Save { progress, records: std::mem::take(&mut unsaved.records) })
    }

    pub(super) fn saved(&mut self) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.saves_done = unsaved.saves_begun;
        }
    }

    fn progress(&self) -> Progress {
        let position = self.outstanding.values().next().map_or(&self.position, |it| &it.position);
        // The records lack an inherited deletion, so they are whole only once it is done.
        let is_whole = self.oldest().is_none_or(|(number, _)| number > self.inherited);
        Progress {
            version: position.version.as_deref().map(Into::into),
            ahead: self.latest_done > position.covers,
            verified_at: position.verified_at,
            term: if is_whole { self.term.clone() } else { None },
        }
    }

    fn record(&mut self, key: &RecordKey, record: Option<Record>) {
        if let Some(unsaved) = &mut self.unsaved {
            unsaved.records.insert(key.clone(), record);
        }
    }
}

/// It differs from every state that a watch can bring.
pub(super) fn without_version(id: &Identity) -> Identity {
    Identity::new(id.namespace(), id.name(), id.uid(), "")
}

/// What the watch is told that it has delivered. No version equals that of a pending record, so
/// the watch reports such an object again, whatever became of it.
pub(super) fn known(saved: Saved) -> Vec<Identity> {
    let known = |Record { identity: id, pending }| if pending { without_version(&id) } else { id };
    saved.records.into_iter().map(known).collect()
}
