//! The view converges within its bound, says so when it is stale, and is never stale when healthy.

use std::time::Duration;

use kube_vigil_proto::{Event, Failure, Machine, Notice, Request, Time};

use super::{Exact, Flight, Purpose};
use crate::sim::{Setup, Streaming, cluster::Message, millis, secs};

#[derive(Default)]
pub(super) struct Timely {
    setup: Setup,
    pub(super) mend_by: Time,
    /// From here on nothing may fail.
    pub(super) calm_from: Time,
    pub(super) is_synced: bool,
    is_stale: bool,
    /// The last confirmation, plus the time since then that the consumer took.
    confirmed_at: Time,
    /// The list is of an earlier version, and so no news from the server.
    is_list_old: bool,
    /// A slow or large audit may put off the next one until then.
    audit_excused_until: Time,
    /// Comparing each wrong object with its bound at each step would be quadratic.
    next_comparison: Time,
}

impl Timely {
    pub(super) fn new(setup: &Setup) -> Self {
        Self { setup: setup.clone(), ..Self::default() }
    }

    pub(super) fn allow(&mut self, mend_by: Time, fault_ends: Time) {
        self.allow_lag(mend_by);
        let healthy_by = self.mend_by.max(fault_ends) + self.setup.silence_limit() + secs(10);
        self.calm_from = self.calm_from.max(healthy_by);
    }

    pub(super) fn allow_lag(&mut self, until: Time) {
        self.mend_by = self.mend_by.max(until + self.setup.slack());
    }

    pub(super) fn started(&mut self, now: Time) {
        (self.is_synced, self.is_stale, self.confirmed_at) = (false, false, now);
        let headers = if self.setup.late_headers { self.setup.silence_limit() } else { secs(0) };
        self.allow(now + secs(1) + headers, now);
    }

    pub(super) fn paused(&mut self, duration: Duration) {
        self.confirmed_at += duration;
    }

    pub(super) fn sent(&mut self, flight: Flight, request: &Request) {
        if matches!(flight.purpose, Purpose::List | Purpose::StreamingList)
            && !flight.is_further_page
        {
            self.is_list_old = matches!(request, Request::List { exact: Some(_), .. });
        }
    }

    pub(super) fn received(&mut self, flight: Flight, message: &Message, now: Time) {
        let confirms = match message {
            Message::Change(..) | Message::Bookmark { .. } => true,
            Message::Closed | Message::ClosedEarly => flight.is_due(now),
            _ => false,
        };
        if confirms && flight.purpose == Purpose::Watch {
            self.confirmed_at = now;
        }
    }

    pub(super) fn delivered(&mut self, event: &Event, now: Time) {
        match event {
            Event::ListEnded if !self.is_list_old => self.confirmed_at = now,
            Event::Synced => {
                assert!(!self.is_synced, "timely: synced twice");
                (self.is_synced, self.confirmed_at) = (true, now);
            }
            _ => {}
        }
    }

    pub(super) fn notified(
        &mut self,
        notice: &Notice,
        machine: &Machine,
        is_listing: bool,
        now: Time,
    ) {
        let is_trouble = match notice {
            Notice::Stale | Notice::Live => {
                let is_stale = *notice == Notice::Stale;
                assert_ne!(self.is_stale, is_stale, "timely: {notice:?} twice");
                self.is_stale = is_stale;
                // Finding out that streaming lists never end takes seconds, once.
                if is_listing && self.setup.streaming == Streaming::NoEndMarker {
                    self.allow(now, now);
                }
                is_stale
            }
            Notice::Audited { .. } | Notice::Listed { .. } => {
                if matches!(notice, Notice::Audited { .. }) {
                    self.confirmed_at = now;
                }
                let in_force = machine.snapshot().audit_interval;
                if in_force > self.setup.settings.audit_interval {
                    self.audit_excused_until = now + in_force.unwrap() / 10 * 11;
                }
                false
            }
            // A repair cuts short the healthy period that would have reset the failures.
            Notice::CacheMiss(_) if machine.snapshot().failures > 0 => {
                self.calm_from = self.calm_from.max(now + self.setup.silence_limit() + secs(10));
                false
            }
            Notice::Failed(_, failure) => *failure != Failure::Expired,
            Notice::FailureCount(count) => *count > 0,
            _ => false,
        };
        assert!(!is_trouble || now < self.calm_from, "timely: {notice:?} on a healthy watch");
    }

    pub(super) fn check(&mut self, exact: &Exact, machine: &Machine, is_paused: bool, now: Time) {
        let stale_at = self.confirmed_at + self.setup.silence_limit();
        if self.is_synced && !is_paused {
            assert!(self.is_stale || now <= stale_at, "timely: silently stale from {stale_at:?}");
        }
        assert!(self.is_synced || now <= self.mend_by, "timely: no sync by {:?}", self.mend_by);
        if now >= self.calm_from && !is_paused {
            let health = machine.snapshot();
            assert!(!self.is_stale && health.failures == 0, "timely: still unhealthy: {health:?}");
        }
        if now <= self.mend_by || now < self.next_comparison || exact.is_blind() {
            return;
        }
        self.next_comparison = now + millis(100);
        for (name, since) in &exact.wrong {
            let due = if exact.needs_audit(*name) {
                self.mend_by.max(*since).max(self.audit_excused_until) + self.audit_bound()
            } else {
                *since + self.setup.slack()
            };
            assert!(now <= due, "converges: {name} is wrong since {since:?}, and was due {due:?}");
        }
    }

    /// Where audits are off, the tests ask for one at least every nine minutes.
    fn audit_bound(&self) -> Duration {
        let interval = self.setup.settings.audit_interval.unwrap_or(secs(600)).min(secs(1 << 32));
        // After a fault an audit waits for the watch's headers, which may come only with its close.
        let headers = if self.setup.late_headers { self.setup.silence_limit() } else { secs(0) };
        if interval == secs(600) { interval } else { interval.max(headers) + secs(30) }
    }
}
