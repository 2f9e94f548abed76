//! The watches behind a monitor of several namespaces, and their health taken together.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::Monitor;
#[cfg(feature = "cache")]
use crate::clock::Instant;
use crate::{Confirmation, Counters, Health, State};

#[derive(Default)]
pub(in crate::engine) struct Members {
    /// The watch of the Namespace objects that a selector matches. Every namespace depends on it.
    pub(in crate::engine) roster: Option<Monitor>,
    pub(super) by_namespace: BTreeMap<String, Monitor>,
    /// Until the first set of names has come, an empty set says nothing.
    pub(in crate::engine) are_known: bool,
    /// Each of the first namespaces has synced, or has shown that it cannot.
    pub(in crate::engine) is_underway: bool,
    /// Those that the notices have told of as stale. The roster has the empty name.
    pub(super) told_stale: BTreeSet<String>,
    /// Of the namespaces that have left, so that the totals never fall.
    pub(super) past_counters: Counters,
}

/// Which namespaces a monitor speaks for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Quorum {
    #[default]
    All,
    /// The one in the best state. A process can work as long as any of them can.
    #[cfg(feature = "reconcile")]
    Best,
}

impl Members {
    pub(super) fn all(&self) -> impl Iterator<Item = &Monitor> {
        self.roster.iter().chain(self.by_namespace.values())
    }

    fn deciding(&self, quorum: Quorum) -> impl Iterator<Item = &Monitor> {
        let each = || self.by_namespace.values();
        let (all, best) = match quorum {
            Quorum::All => (Some(each()), None),
            #[cfg(feature = "reconcile")]
            Quorum::Best => {
                let best = each().find(|it| it.is_current());
                (None, best.or_else(|| each().min_by_key(|it| severity(self.state_of(it)))))
            }
        };
        self.roster.iter().chain(all.into_iter().flatten()).chain::<Option<_>>(best)
    }

    /// The whole view is known to lack a namespace that cannot sync, or that the start has left
    /// behind. One that has ended is about to end the whole.
    fn state_of(&self, watch: &Monitor) -> State {
        let is_missing = |name| self.told_stale.contains(name) || watch.cannot_sync().is_some();
        match watch.state() {
            State::Syncing if watch.namespace().is_some_and(is_missing) => State::Stale,
            State::Ended => State::Stale,
            state => state,
        }
    }

    pub(super) fn state(&self, quorum: Quorum) -> State {
        let states = self.deciding(quorum).map(|it| self.state_of(it));
        let least = if self.are_known { State::Live } else { State::Syncing };
        states.chain([least]).max_by_key(|state| severity(*state)).unwrap_or(least)
    }

    #[cfg(feature = "cache")]
    pub(super) fn is_current(&self, quorum: Quorum) -> bool {
        self.are_known && self.deciding(quorum).all(Monitor::is_current)
    }

    /// With no watch at all, there is nothing to miss.
    #[cfg(feature = "cache")]
    pub(super) fn current_as_of(&self, quorum: Quorum) -> Option<Instant> {
        let each = self.by_namespace.values().map(Monitor::current_as_of);
        let namespaces = if quorum == Quorum::All { each.min() } else { each.max() };
        let roster = self.roster.as_ref().map(Monitor::current_as_of);
        namespaces.into_iter().chain(roster).fold(self.are_known.then(Instant::now), Option::min)
    }

    /// `own` is the health of the monitor itself, which has only an end and a consumer's lag.
    pub(super) fn health(&self, quorum: Quorum, own: Health) -> Health {
        let mut total = Health {
            state: self.state(quorum),
            synced: self.are_known,
            age: self.are_known.then_some(Duration::ZERO),
            confirmed_by: Some(Confirmation::List),
            counters: self.past_counters,
            ..own.clone()
        };
        let mut worst = None;
        for monitor in self.deciding(quorum) {
            let (health, state) = (monitor.health(), self.state_of(monitor));
            if health.age.is_none() || total.age.is_some() && health.age >= total.age {
                (total.age, total.confirmed_by) = (health.age, health.confirmed_by);
            }
            if health.last_error.is_some() && Some(severity(state)) > worst {
                (worst, total.last_error) = (Some(severity(state)), health.last_error);
            }
            if let Some(namespace) = monitor.namespace() {
                total.objects += health.objects;
                total.held_back.extend((state == State::Stale).then(|| namespace.to_owned()));
            }
            total.synced &= health.synced;
            total.unproven = total.unproven.or(health.unproven);
            total.max_staleness = total.max_staleness.max(health.max_staleness);
            total.failures_in_a_row = total.failures_in_a_row.max(health.failures_in_a_row);
            total.consumer_lag = total.consumer_lag.max(health.consumer_lag);
            total.audit_interval = total.audit_interval.max(health.audit_interval);
            total.counters.add(health.counters);
        }
        if own.state == State::Ended {
            (total.state, total.last_error) = (State::Ended, own.last_error);
        }
        total
    }
}

fn severity(state: State) -> u8 {
    match state {
        State::Live => 0,
        State::Reconnecting => 1,
        State::Syncing => 2,
        State::Stale => 3,
        State::Ended => 4,
    }
}
