//! What one object's handler has yet to do, and how that is merged.

use std::{collections::VecDeque, sync::Arc};

use crate::{
    engine::{Change, Verb},
    queue::{Merge, merge},
};

/// One call of the handler.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Job<B> {
    Change(Change<B>),
    Synced,
}

impl<B> Job<B> {
    pub(super) fn change(&self) -> Option<&Change<B>> {
        match self {
            Self::Change(change) => Some(change),
            Self::Synced => None,
        }
    }
}

/// A version, and the number of the last event that it covers.
#[derive(Clone, Default)]
pub(super) struct Position {
    pub(super) version: Option<Arc<str>>,
    pub(super) covers: u64,
    /// When a list or an audit last agreed with the events so far, in Unix seconds.
    pub(super) verified_at: Option<u64>,
}

pub(super) struct Waiting<B> {
    pub(super) job: Job<B>,
    /// Events are numbered as they arrive. These are the first and the last that went into the job.
    pub(super) first: u64,
    pub(super) last: u64,
    /// The handler may know of this UID, so it must hear of its deletion.
    pub(super) exposed: bool,
}

pub(super) struct Backlog<B> {
    pub(super) jobs: VecDeque<Waiting<B>>,
    pub(super) running: bool,
    /// Of the first job, in a row. While it is not running, the object waits for its retry.
    pub(super) failures: u32,
    pub(super) resting: bool,
    /// The first job is an addition, and this save records it as pending.
    pub(super) needs_save: Option<u64>,
}

impl<B> Default for Backlog<B> {
    fn default() -> Self {
        Self {
            jobs: VecDeque::new(),
            running: false,
            failures: 0,
            resting: false,
            needs_save: None,
        }
    }
}

impl<B> Backlog<B> {
    /// Leaves at most a deletion and an addition, beside a running job. Reports the `first` of
    /// each job that is no more.
    pub(super) fn merge(&mut self, mut gone: impl FnMut(u64)) {
        let waiting = self.jobs.split_off(usize::from(self.running));
        let firsts: Vec<u64> = waiting.iter().map(|job| job.first).collect();
        let mut merged = Vec::new();
        for job in waiting {
            merge(&mut merged, job);
        }
        for first in firsts {
            if merged.iter().all(|job| job.first != first) {
                gone(first);
            }
        }
        self.jobs.extend(merged);
    }
}

impl<B> Merge for Waiting<B> {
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
        Self { job, last: newer.last, ..self }
    }
}
