//! What one object's handler has yet to do, and how that is merged.

use std::{collections::VecDeque, sync::Arc};

use kube_vigil_proto::Identity;

use crate::{
    Object,
    checkpoint::Record,
    engine::{Change, Verb},
    queue::{Merge, Priority, Turn, merge},
};

/// Names an object's backlog and its record.
pub(super) type RecordKey = Arc<str>;

pub(super) fn key(id: &Identity) -> RecordKey {
    Record::key(id).into()
}

/// An event's object, as far as waiting goes.
pub(super) trait Body: Clone {
    fn bytes(&self) -> usize;
}

impl<K> Body for Object<K> {
    fn bytes(&self) -> usize {
        self.size()
    }
}

/// One event for the handler.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Job<B> {
    Change(Change<B>),
    Synced,
}

impl<B: Body> Job<B> {
    pub(super) fn change(&self) -> Option<&Change<B>> {
        match self {
            Self::Change(change) => Some(change),
            Self::Synced => None,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.change().and_then(|change| change.body.as_ref()).map_or(0, B::bytes)
    }
}

pub(super) struct Waiting<B> {
    pub(super) job: Job<B>,
    /// Events are numbered as they arrive. These are the first and the last that went into the job.
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) turn: Turn,
    pub(super) priority: Priority,
    /// The handler may know of this UID, so it must hear of its deletion.
    pub(super) exposed: bool,
    /// A job that is not wanted is done without a call. The checkpoint still needs its version.
    pub(super) is_wanted: bool,
}

pub(super) struct Backlog<B> {
    pub(super) jobs: VecDeque<Waiting<B>>,
    /// How many jobs, from the first, the handler has now. Only a batch takes several.
    pub(super) running: usize,
    /// The first job has failed, and is not done yet.
    pub(super) has_failed: bool,
    /// The first job is an addition, and this save records it as pending.
    pub(super) needs_save: Option<u64>,
}

impl<B> Default for Backlog<B> {
    fn default() -> Self {
        Self { jobs: VecDeque::new(), running: 0, has_failed: false, needs_save: None }
    }
}

impl<B: Body> Backlog<B> {
    pub(super) fn bytes(&self) -> usize {
        self.jobs.iter().map(|waiting| waiting.job.bytes()).sum()
    }

    /// Leaves at most a deletion and an addition, beside the running jobs. Gives the `first` of
    /// each job that is no more.
    pub(super) fn merge(&mut self) -> Vec<u64> {
        let waiting = self.jobs.split_off(self.running);
        let mut firsts: Vec<u64> = waiting.iter().map(|job| job.first).collect();
        let mut merged = Vec::new();
        for job in waiting {
            merge(&mut merged, job);
        }
        firsts.retain(|first| merged.iter().all(|job| job.first != *first));
        self.jobs.extend(merged);
        firsts
    }

    /// Drops the bodies of the deletions that wait. They then look as those that a list has found.
    pub(super) fn shed_deleted_bodies(&mut self) {
        for waiting in self.jobs.iter_mut().skip(self.running) {
            if let Job::Change(change @ Change { verb: Verb::Deleted { .. }, .. }) =
                &mut waiting.job
            {
                (change.verb, change.body) = (Verb::Deleted { inferred: true }, None);
            }
        }
    }
}

impl<B: Body> Merge for Waiting<B> {
    fn verb(&self) -> Option<Verb> {
        self.job.change().map(|change| change.verb)
    }

    fn is_exposed(&self) -> bool {
        self.exposed
    }

    fn followed_by(self, newer: Self, verb: Verb) -> Self {
        let job = match (self.job, newer.job) {
            (Job::Change(older), Job::Change(newer)) => Job::Change(older.followed_by(newer, verb)),
            (_, newer) => newer,
        };
        let (priority, is_wanted) = (newer.priority, self.is_wanted || newer.is_wanted);
        Self { job, last: newer.last, priority, is_wanted, ..self }
    }
}
