//! What one object's handler has yet to do, and how that is merged.

use std::{collections::VecDeque, sync::Arc};

use kube_vigil_proto::Identity;

/// One call of the handler.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Job<B> {
    pub(super) verb: Verb,
    pub(super) id: Identity,
    pub(super) body: Option<B>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Added,
    Modified,
    Deleted { inferred: bool },
    Synced,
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
        let untouchable = usize::from(self.running);
        for newer in self.jobs.split_off(untouchable) {
            let mergeable = self.jobs.len() > untouchable;
            let older = self.jobs.back_mut().filter(|older| {
                mergeable
                    && matches!(older.job.verb, Verb::Added | Verb::Modified)
                    && newer.job.verb != Verb::Added
            });
            let Some(older) = older else {
                self.jobs.push_back(newer);
                continue;
            };
            gone(newer.first);
            let Job { verb, id, body } = newer.job;
            if verb != Verb::Modified && !older.exposed {
                gone(older.first);
                self.jobs.pop_back();
                continue;
            }
            let verb = if verb == Verb::Modified { older.job.verb } else { verb };
            older.job = Job { verb, id, body: body.or(older.job.body.take()) };
            older.last = newer.last;
        }
    }
}
