//! Decides which key is worked on next. It has no I/O and no clock, and holds keys alone.
//!
//! A key is in one place at a time, so it never runs twice at once. The owner calls
//! [`start`](WorkQueue::start) while it has a free worker, reports the end of each call, and comes
//! back at the [`deadline`](WorkQueue::deadline).

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    time::Duration,
};

use kube_vigil_proto::{Backoff, Time};

/// Routine work gets one start in this many, so that a flood of changes cannot starve it.
const ROUTINE_SHARE: u32 = 10;
/// All keys together are retried ten times a second, after a burst of a hundred.
const RETRY_GAP: Duration = Duration::from_millis(100);
const RETRY_BURST: u32 = 100;
/// A key that never stops changing is started after this many periods of the debounce.
const DEBOUNCE_PERIODS: u32 = 10;
/// An empty queue keeps room for this many keys.
const SPARE_ROOM: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// How long a key rests after a failure.
    pub(crate) backoff: Backoff,
    /// A change cuts a rest down to this. It is not zero, since a failing call may make the change.
    pub(crate) rest_after_change: Duration,
    /// How long a key must go without a change before it starts.
    pub(crate) debounce: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// The initial list, resyncs, requeues and retries.
    Routine,
    Change,
}

/// A place in line. Within one priority, the earliest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(u64);

#[cfg_attr(not(feature = "reconcile"), expect(dead_code))]
pub(crate) struct Started<K> {
    pub(crate) key: K,
    /// For how long only a free worker was missing.
    pub(crate) waited: Duration,
    /// Of this key, in a row.
    pub(crate) failures: u32,
}

pub(crate) struct WorkQueue<K> {
    policy: Policy,
    entries: HashMap<K, Entry>,
    changes: BTreeMap<Turn, K>,
    routine: BTreeMap<Turn, K>,
    timers: BTreeMap<(Time, Turn), K>,
    /// Timers that are subject to the rate limit.
    retries: BTreeMap<(Time, Turn), K>,
    turns_drawn: u64,
    changes_in_a_row: u32,
    /// When the rate limit will allow a whole burst again.
    rested_at: Time,
    failing: usize,
    is_closing: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    place: Place,
    priority: Priority,
    turn: Turn,
    failures: u32,
}

#[derive(Clone, Copy)]
enum Place {
    Ready {
        since: Time,
    },
    Running {
        again: Option<Priority>,
    },
    /// The last call asked for another.
    Requeued {
        until: Time,
    },
    Debouncing {
        until: Time,
        latest: Time,
    },
    /// `soonest` is the end of the rest if a change comes.
    Resting {
        until: Time,
        soonest: Time,
    },
    /// A change has cut a rest short. It is no retry now, so the rate limit does not hold it up.
    Roused {
        until: Time,
    },
}

impl<K: Clone + Eq + Hash> WorkQueue<K> {
    pub(crate) fn new(policy: Policy) -> Self {
        Self {
            policy,
            entries: HashMap::new(),
            changes: BTreeMap::new(),
            routine: BTreeMap::new(),
            timers: BTreeMap::new(),
            retries: BTreeMap::new(),
            turns_drawn: 0,
            changes_in_a_row: 0,
            rested_at: Time::ZERO,
            failing: 0,
            is_closing: false,
        }
    }

    /// Asks for a call. If one is running, another follows it.
    pub(crate) fn add(&mut self, key: K, priority: Priority, now: Time) {
        let turn = self.draw_turn();
        self.add_in_turn(key, priority, turn, now);
    }

    /// The place at the end of the line, for work that will be added later.
    pub(crate) fn draw_turn(&mut self) -> Turn {
        self.turns_drawn += 1;
        Turn(self.turns_drawn)
    }

    pub(crate) fn add_in_turn(&mut self, key: K, priority: Priority, turn: Turn, now: Time) {
        let debounce = self.policy.debounce;
        let quiet_at = now.saturating_add(debounce);
        let first_place = if priority == Priority::Change && !debounce.is_zero() {
            let latest = now.saturating_add(debounce.saturating_mul(DEBOUNCE_PERIODS));
            Place::Debouncing { until: quiet_at, latest }
        } else {
            Place::Ready { since: now }
        };
        let Some(&old) = self.entries.get(&key) else {
            return self.put(key, Entry { place: first_place, priority, turn, failures: 0 });
        };
        let place = match (old.place, priority) {
            (Place::Running { again }, _) => Place::Running { again: again.max(Some(priority)) },
            (Place::Requeued { .. }, _) => first_place,
            (_, Priority::Routine) => return,
            (Place::Debouncing { latest, .. }, _) => {
                Place::Debouncing { until: quiet_at.min(latest), latest }
            }
            (Place::Resting { until, soonest }, _) if soonest < until => {
                Place::Roused { until: soonest }
            }
            (place, _) => place,
        };
        // A key that gains priority joins the end of that line, and a retry never gets ahead.
        let turn = if old.priority == Priority::Change { old.turn } else { old.turn.max(turn) };
        self.put(key, Entry { place, priority, turn, ..old });
    }

    /// The key that [`start`](Self::start) would give.
    pub(crate) fn peek(&mut self, now: Time) -> Option<&K> {
        self.advance(now);
        let (change, routine) = (self.changes.values().next(), self.routine.values().next());
        if self.changes_in_a_row + 1 < ROUTINE_SHARE {
            change.or(routine)
        } else {
            routine.or(change)
        }
    }

    /// Each key that this gives must be reported as [`done`](Self::done) or
    /// [`failed`](Self::failed), or be [removed](Self::remove).
    pub(crate) fn start(&mut self, now: Time) -> Option<Started<K>> {
        let key = self.peek(now)?.clone();
        let entry = *self.entries.get(&key)?;
        let Place::Ready { since } = entry.place else { return None };
        let overtakes = entry.priority == Priority::Change && !self.routine.is_empty();
        self.changes_in_a_row = if overtakes { self.changes_in_a_row + 1 } else { 0 };
        self.put(key.clone(), Entry { place: Place::Running { again: None }, ..entry });
        Some(Started { key, waited: now.saturating_sub(since), failures: entry.failures })
    }

    /// The key was started a while ago, and its call begins only now. So that call covers all
    /// that was asked for meanwhile.
    #[cfg(feature = "reconcile")]
    pub(crate) fn begin_late(&mut self, key: &K) {
        if let Some(Entry { place: Place::Running { again }, .. }) = self.entries.get_mut(key) {
            *again = None;
        }
    }

    /// The call succeeded, and may ask for another after a delay.
    pub(crate) fn done(&mut self, key: K, requeue: Option<Duration>, now: Time) {
        let again = self.take(&key).and_then(Entry::again);
        if let Some(delay) = requeue {
            let (place, turn) =
                (Place::Requeued { until: now.saturating_add(delay) }, self.draw_turn());
            self.put(key.clone(), Entry { place, priority: Priority::Routine, turn, failures: 0 });
        }
        if let Some(priority) = again {
            self.add(key, priority, now);
        }
        self.shrink();
    }

    /// The key rests, and then goes to the end of the line. Gives its failures in a row, and the rest.
    pub(crate) fn failed(&mut self, key: K, now: Time) -> (u32, Duration) {
        let old = self.take(&key);
        let earlier = old.map_or(0, |old| old.failures);
        let (failures, rest) = (earlier.saturating_add(1), self.policy.backoff.delay(earlier));
        let soonest = now + rest.min(self.policy.rest_after_change);
        let (place, turn) = (Place::Resting { until: now + rest, soonest }, self.draw_turn());
        self.put(key.clone(), Entry { place, priority: Priority::Routine, turn, failures });
        if let Some(priority) = old.and_then(Entry::again) {
            self.add(key, priority, now);
        }
        (failures, rest)
    }

    /// Forgets all about a key. No call may be running for it.
    pub(crate) fn remove(&mut self, key: &K) {
        self.take(key);
        self.shrink();
    }

    /// Ends the key's debounce, delay or rest.
    pub(crate) fn hurry(&mut self, key: K, now: Time) {
        let Some(&entry) = self.entries.get(&key) else { return };
        if !matches!(entry.place, Place::Ready { .. } | Place::Running { .. }) {
            self.put(key, Entry { place: Place::Ready { since: now }, ..entry });
        }
    }

    /// Gives every key one last call without delay. What fails from now on is not tried again.
    pub(crate) fn close(&mut self, now: Time) {
        if std::mem::replace(&mut self.is_closing, true) {
            return;
        }
        self.policy.debounce = Duration::ZERO;
        let waiting: Vec<K> = self.timers.values().chain(self.retries.values()).cloned().collect();
        for key in waiting {
            self.hurry(key, now);
        }
    }

    /// When a key next becomes ready by itself.
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.next_due().map(|(at, _)| at)
    }

    /// How many keys wait only for a free worker.
    pub(crate) fn ready(&self) -> usize {
        self.changes.len() + self.routine.len()
    }

    /// How many keys' last call failed.
    pub(crate) fn failing(&self) -> usize {
        self.failing
    }

    pub(crate) fn is_running(&self, key: &K) -> bool {
        self.entries.get(key).is_some_and(|entry| matches!(entry.place, Place::Running { .. }))
    }

    /// Moves the keys whose time has come to the end of their line.
    pub(crate) fn advance(&mut self, now: Time) {
        while let Some((at, key)) = self.next_due().filter(|(at, _)| *at <= now) {
            let key = key.clone();
            let entry = self.entries[&key];
            if let Place::Resting { .. } = entry.place {
                self.rested_at = self.rested_at.max(now) + RETRY_GAP;
            }
            let turn = self.draw_turn();
            self.put(key, Entry { place: Place::Ready { since: at }, turn, ..entry });
        }
    }

    fn next_due(&self) -> Option<(Time, &K)> {
        if self.is_closing {
            return None;
        }
        let allowed_at = self.rested_at.saturating_sub(RETRY_GAP * (RETRY_BURST - 1));
        let timer = self.timers.iter().next().map(|((at, _), key)| (*at, key));
        let retry = self.retries.iter().next().map(|((at, _), key)| (allowed_at.max(*at), key));
        timer.into_iter().chain(retry).min_by_key(|(at, _)| *at)
    }

    /// Files the key under this entry, in place of any other.
    fn put(&mut self, key: K, entry: Entry) {
        self.take(&key);
        let Entry { place, priority, turn, failures } = entry;
        self.failing += usize::from(failures > 0);
        self.entries.insert(key.clone(), entry);
        match place {
            Place::Running { .. } => None,
            Place::Ready { .. } => self.line(priority).insert(turn, key),
            Place::Resting { until, .. } => self.retries.insert((until, turn), key),
            Place::Requeued { until }
            | Place::Debouncing { until, .. }
            | Place::Roused { until } => self.timers.insert((until, turn), key),
        };
    }

    fn take(&mut self, key: &K) -> Option<Entry> {
        let entry @ Entry { place, priority, turn, failures } = self.entries.remove(key)?;
        self.failing -= usize::from(failures > 0);
        match place {
            Place::Running { .. } => None,
            Place::Ready { .. } => self.line(priority).remove(&turn),
            Place::Resting { until, .. } => self.retries.remove(&(until, turn)),
            Place::Requeued { until }
            | Place::Debouncing { until, .. }
            | Place::Roused { until } => self.timers.remove(&(until, turn)),
        };
        Some(entry)
    }

    fn line(&mut self, priority: Priority) -> &mut BTreeMap<Turn, K> {
        match priority {
            Priority::Routine => &mut self.routine,
            Priority::Change => &mut self.changes,
        }
    }

    fn shrink(&mut self) {
        if self.entries.is_empty() {
            self.entries.shrink_to(SPARE_ROOM);
        }
    }
}

impl Entry {
    /// What was asked for while the call ran.
    fn again(self) -> Option<Priority> {
        match self.place {
            Place::Running { again } => again,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
