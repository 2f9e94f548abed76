//! What to do when an attempt goes wrong: resume, relist, wait or end.

use super::{LAGGING, Machine, Phase, Plan, Position};
use crate::{
    BadData, Ending, Failure, Notice, Start, Step, Time, backoff::Backoff, known::Known, version,
};

/// After this many failures that one version could be to blame for, we list instead.
const STRIKES: u32 = 3;

impl Machine {
    pub(super) fn stall(&mut self, since: Time, now: Time) {
        self.liveness.stalls += 1;
        self.fail(Failure::Stalled { silent_for: now.saturating_sub(since) }, now);
    }

    pub(super) fn fail(&mut self, failure: Failure, now: Time) {
        let step = match (&self.phase, failure) {
            (Phase::Priming(_), Failure::Refused { code: 400 | 422 | 500 | 501, .. }) => {
                if failure.retry_after().is_none() {
                    return self.fall_back_to_pages(now);
                }
                self.lists.count_cut_stream();
                Step::Watch
            }
            // One may have the right to watch and not to list. But a server that has just started
            // forbids everything for a moment, and may be a restored one.
            (Phase::Checking { .. }, Failure::Refused { code: 403, .. }) => {
                self.forbidden_checks = self.forbidden_checks.saturating_add(1);
                if self.is_relay() || self.forbidden_checks >= STRIKES {
                    self.cancel(false, now);
                    return self.start_watch(now);
                }
                Step::Check
            }
            (Phase::Priming(priming), _) => {
                if priming.stream.is_accepted() && !matches!(failure, Failure::Refused { .. }) {
                    self.lists.count_cut_stream();
                }
                Step::Watch
            }
            (Phase::Listing(_), _) => Step::List,
            (Phase::Checking { .. }, _) => Step::Check,
            _ => Step::Watch,
        };
        self.cancel(failure.spoils_connection(), now);
        if failure.spoils_connection() {
            self.restart_audit();
        }
        self.fail_in(step, failure, now);
    }

    /// Carries on from a failure, with nothing in flight.
    pub(super) fn fail_in(&mut self, step: Step, failure: Failure, now: Time) {
        self.require_check();
        // Kinds that cannot be watched, such as those of the metrics API, list without a version.
        let is_unwatchable = step == Step::List && failure == Failure::BadData(BadData::NoVersion);
        // A list alone gives the first sync, and does not show that we may watch.
        let may_only_list = (step, self.watches_sent) == (Step::Watch, 1)
            && matches!(failure, Failure::Refused { code: 403 | 405, .. });
        if may_only_list || !self.synced && (failure.is_permanent() || is_unwatchable) {
            return self.end(Ending::Fatal(step, failure));
        }
        let was_cut = matches!(failure, Failure::Network | Failure::BadData(BadData::CutOff));
        let consumer_is_to_blame = self.held_up >= LAGGING;
        if was_cut && consumer_is_to_blame {
            return self.attempt(now);
        }

        self.troubled = true;
        let version_is_gone = match &mut self.position {
            Position::MustList(Plan::Baseline(_)) => {
                self.known = Known::default();
                matches!(failure, Failure::Expired | Failure::TooNew)
            }
            // Moving on to the current state would skip events that the server still has.
            Position::MustList(Plan::Repair { .. }) if !failure.could_be_about_version() => false,
            Position::MustList(plan) => {
                let was_repair =
                    matches!(std::mem::replace(plan, Plan::Current), Plan::Repair { .. });
                self.on_probation &= !(was_repair && failure == Failure::Expired);
                failure == Failure::Expired
            }
            Position::At { strikes, .. } if step == Step::Watch => {
                *strikes += u32::from(failure.may_stick_to_version());
                matches!(failure, Failure::Expired | Failure::TooNew) || *strikes >= STRIKES
            }
            Position::At { .. } => false,
        };
        self.notify(Notice::Failed(step, failure));
        if !version_is_gone {
            return self.back_off(failure, now);
        }
        let was_healthy = self.synced && self.backoff.failures() == 0;
        if failure == Failure::Expired && step == Step::Watch && was_healthy {
            self.audit.expect_expiry_when_quiet();
        }
        self.on_probation &= !consumer_is_to_blame;
        self.relist(Plan::Current, failure, now);
    }

    /// One relist after a healthy period is routine. Another before the next is a failure.
    pub(super) fn relist(&mut self, plan: Plan, cause: Failure, now: Time) {
        let at_baseline = matches!(self.position, Position::MustList(Plan::Baseline(_)));
        let may_list = match self.settings.start {
            Start::At { relist_if_expired, .. } => relist_if_expired || !at_baseline,
            Start::Relay { .. } => self.version().is_none(),
            Start::Fresh | Start::Restored { .. } => true,
        };
        if !may_list {
            return self.end(Ending::VersionGone);
        }
        self.troubled = true;
        self.position = Position::MustList(plan);
        self.abandon_audit();
        let is_routine = !self.on_probation && matches!(cause, Failure::Expired | Failure::TooNew);
        if is_routine || at_baseline {
            return self.attempt(now);
        }
        if cause == Failure::Expired {
            self.lists.enlarge_pages();
        }
        self.back_off(cause, now);
    }

    fn back_off(&mut self, failure: Failure, now: Time) {
        let mut delay = self.backoff.fail(failure, self.settings.retry_delay, &mut self.rng);
        if failure == Failure::ClosedAtOnce && self.settings.retry_delay.is_none() {
            delay = delay.max(self.early_closes.next_turn(now + delay) - now);
        }
        let failures = self.backoff.failures();
        self.notify(Notice::FailureCount(failures));
        if self.settings.retry_limit.is_some_and(|limit| failures > limit) {
            return self.end(Ending::RetryLimit { failures });
        }
        self.notify(Notice::ReconnectPending { attempt: failures, delay });
        self.phase = Phase::Waiting { until: now + delay };
        if delay.is_zero() {
            self.retry(now);
        }
    }

    pub(super) fn retry(&mut self, now: Time) {
        if self.troubled {
            self.notify(Notice::Reconnecting { attempt: self.backoff.failures() });
        }
        self.attempt(now);
    }

    pub(super) fn mark_healthy(&mut self) {
        self.on_probation = false;
        if let Position::At { strikes, .. } = &mut self.position {
            *strikes = 0;
        }
        if self.backoff.failures() > 0 {
            self.backoff = Backoff::default();
            self.notify(Notice::FailureCount(0));
        }
    }

    /// A server that was restored from a backup accepts a watch from its future, and stays silent.
    pub(super) fn require_check(&mut self) {
        self.was_interrupted = true;
        self.long_watches.with_bookmarks = 0;
        if let Position::At { version, needs_check, .. } = &mut self.position {
            *needs_check = version::is_ordered(version);
        }
    }

    pub(super) fn on_checked(&mut self, server: &str, now: Time) {
        let Some(ours) = self.version().map(str::to_owned) else { return };
        self.phase = Phase::Waiting { until: now };
        self.forbidden_checks = 0;
        if version::precedes(server, &ours) {
            self.roll_back(ours, server, now)
        } else {
            self.start_watch(now)
        }
    }

    pub(super) fn roll_back(&mut self, ours: String, server: &str, now: Time) {
        self.cancel(false, now);
        self.is_disproved = true;
        self.notify(Notice::RolledBack { ours, server: server.to_owned() });
        self.relist(Plan::Current, Failure::TooNew, now);
    }
}
