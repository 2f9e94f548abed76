//! The changes whose calls are running or have failed.
//!
//! The library's handler does not serve here. It has no cache, and so no last state for an object
//! that a list lacks. It also paces its own retries, and holds `Synced` back while a call fails.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use kube_vigil::{ObjectKey, Verb};

use crate::change::Change;

#[derive(Default)]
pub(crate) struct Retries {
    /// Each change with the time of its arrival. By name, so that no successor overtakes a deletion.
    backlogs: HashMap<ObjectKey, VecDeque<(Change, Instant)>>,
    /// The backlogs to work on now. The last has the running call.
    due: Vec<ObjectKey>,
    resting_since: Option<Instant>,
}

impl Retries {
    pub(crate) fn push(&mut self, mut change: Change) {
        self.due.push(change.id.key());
        let backlog = self.backlogs.entry(change.id.key()).or_default();
        match backlog.back_mut() {
            Some((last, _)) if !matches!(last.verb, Verb::Deleted { .. }) => {
                // An object that the program has not taken in is still new to it.
                if change.verb == Verb::Modified {
                    change.verb = last.verb;
                }
                *last = change;
            }
            _ => backlog.push_back((change, Instant::now())),
        }
    }

    /// The change to call for now, or else how long it is until the next. All that failed rest
    /// together, and only from when nothing is due, so that they cannot crowd out new events.
    pub(crate) fn next(&mut self, delay: Duration) -> Result<&Change, Duration> {
        if self.backlogs.is_empty() {
            self.resting_since = None;
            return Err(Duration::MAX);
        }
        if self.due.is_empty() {
            let rested = self.resting_since.get_or_insert_with(Instant::now).elapsed();
            if rested < delay {
                return Err(delay - rested);
            }
            self.resting_since = None;
            self.due = self.backlogs.keys().cloned().collect();
            self.due.sort_by_key(|key| Reverse(self.backlogs[key][0].1));
        }
        Ok(&self.backlogs[&self.due[self.due.len() - 1]][0].0)
    }

    pub(crate) fn done(&mut self) {
        let Some(key) = self.due.pop() else { return };
        let mut backlog = self.backlogs.remove(&key).unwrap_or_default();
        backlog.pop_front();
        if !backlog.is_empty() {
            self.backlogs.insert(key.clone(), backlog);
            self.due.push(key);
        }
    }

    pub(crate) fn failed(&mut self) {
        self.due.pop();
    }

    pub(crate) fn oldest_arrival(&self) -> Option<Instant> {
        self.backlogs.values().flatten().map(|(_, arrival)| *arrival).min()
    }
}
