//! Waits are as long as promised and no longer, and requests stay within their budgets.

use std::{collections::VecDeque, time::Duration};

use kube_vigil_proto::{Failure, Notice, Protocol, Settings, Time};

use super::{Flight, Purpose};
use crate::sim::{Setup, cluster::Message, secs};

/// For any mix of faults. Flapping alone has a tighter limit, which a scenario checks.
const MOST_IN_30_SECONDS: usize = 36;

#[derive(Default)]
pub(super) struct Gentle {
    setup: Setup,
    recent: VecDeque<Time>,
    last_failure: Option<Failure>,
    /// What Retry-After asks of the next attempt, and of the next audit.
    not_before: [Time; 2],
    retry_at: Option<Time>,
    /// When the present calm began, and the requests since.
    calm: Option<(Time, u64)>,
}

impl Gentle {
    pub(super) fn new(setup: &Setup) -> Self {
        Self { setup: setup.clone(), ..Self::default() }
    }

    pub(super) fn started(&mut self) {
        *self = Self::new(&self.setup);
    }

    pub(super) fn received(&mut self, flight: Flight, message: &Message, now: Time) {
        if let Message::Failed(
            Failure::Refused { retry_after: Some(wait), .. }
            | Failure::Gateway { retry_after: Some(wait) },
        ) = message
        {
            let is_audit = flight.purpose == Purpose::Audit;
            self.not_before[usize::from(is_audit)] = now + secs(600).min(*wait);
        }
    }

    pub(super) fn sent(&mut self, flight: Flight, is_calm: bool, now: Time) {
        let is_audit = flight.purpose == Purpose::Audit;
        let not_before = self.not_before[usize::from(is_audit)];
        assert!(now >= not_before, "gentle: {flight:?} ignores Retry-After {not_before:?}");
        if !is_audit && let Some(at) = self.retry_at.take() {
            assert!(now >= at, "gentle: the retry was announced for {at:?}");
        }
        if flight.is_further_page {
            return;
        }
        self.recent.retain(|at| *at + secs(30) > now);
        self.recent.push_back(now);
        assert!(self.recent.len() <= MOST_IN_30_SECONDS, "gentle: requests at {:?}", self.recent);
        if is_calm && self.is_idle_on_defaults() {
            let (since, requests) = self.calm.get_or_insert((now, 0));
            *requests += 1;
            let budget = 6 + (now - *since).as_secs() * 1500 / 86_400;
            assert!(*requests <= budget, "gentle: {requests} idle requests since {since:?}");
        }
    }

    pub(super) fn notified(&mut self, notice: &Notice, now: Time) {
        match *notice {
            Notice::Failed(_, failure) => self.last_failure = Some(failure),
            Notice::CacheMiss(_) => self.calm = None,
            Notice::RolledBack { .. } => self.last_failure = Some(Failure::TooNew),
            Notice::ReconnectPending { attempt, delay } => {
                let chosen = self.setup.settings.retry_delay.map(|it| it.min(secs(1 << 28)));
                let least = chosen.unwrap_or(Duration::from_millis(100) * attempt.min(2) / 2);
                assert!(delay >= least || attempt == 1 && chosen.is_none(), "gentle: {notice:?}");
                let most = self.cap().max(chosen.unwrap_or_default() * 2);
                assert!(delay <= most, "gentle: {notice:?} after {:?}", self.last_failure);
                self.retry_at = Some(now + delay);
            }
            _ => {}
        }
    }

    pub(super) fn check(&mut self, is_calm: bool, is_paused: bool, now: Time) {
        self.calm.take_if(|_| !is_calm);
        if let Some(at) = &mut self.retry_at {
            assert!(is_paused || now <= *at, "gentle: no retry at {at:?}");
        }
    }

    fn cap(&self) -> Duration {
        let (cap, asked) = match self.last_failure {
            Some(Failure::Network | Failure::Stalled { .. }) => (10, None),
            Some(Failure::Gateway { retry_after }) => (10, retry_after),
            Some(Failure::Refused { retry_after, .. }) => (60, retry_after),
            _ => (60, None),
        };
        secs(cap).max(asked.unwrap_or_default().min(secs(600)) * 5 / 4)
    }

    fn is_idle_on_defaults(&self) -> bool {
        let Setup { protocol, write_gap, settings, .. } = &self.setup;
        (*protocol, *write_gap, settings.max_staleness) == (Protocol::Http2, None, None)
            && settings.audit_interval == Settings::default().audit_interval
    }
}
