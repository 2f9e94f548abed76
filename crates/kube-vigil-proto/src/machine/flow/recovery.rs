//! What to do when an attempt goes wrong: resume, relist, poll, wait or end.

use std::time::Duration;

use super::LAGGING;
use crate::{
    BadData, Ending, Failure, Notice, Polling, Start, Step, Time, Via,
    machine::{
        Machine, Phase, Plan,
        audit::Audit,
        retries::FORBIDDEN_GRACE,
        strategy::{PollingCause, Strategy},
        view::View,
    },
};

/// The most between attempts that cost the server next to nothing: a 404 for a kind that is not
/// served yet, or a probe that has had its wait by hanging.
const BRIEF_PAUSE: Duration = Duration::from_secs(2);
/// The least between attempts while faults keep undoing recoveries, which the backoff forgets.
const STORM_PAUSE: Duration = Duration::from_secs(4);
const TIGHT_LIMIT: Duration = Duration::from_secs(10);

/// Why we list again.
#[derive(Clone, Copy)]
pub(in crate::machine) enum Relist {
    /// We chose to, and nothing is wrong with the link.
    Routine,
    /// An audit found a difference.
    Repair,
    /// The server will not go on from our version.
    Unexpected(Failure),
}

impl Machine {
    pub(in crate::machine) fn stall(&mut self, since: Time, now: Time) {
        self.fail(Failure::stalled(since, now), now);
    }

    /// Carries on from what was delivered, with no failure counted.
    pub(in crate::machine) fn ask_again(&mut self, now: Time) {
        if self.stream().is_some() {
            return self.resume_after_early_end(now);
        }
        self.cancel(false, now);
        self.attempt(now);
    }

    pub(super) fn resume_after_early_end(&mut self, now: Time) {
        self.cancel(false, now);
        self.interrupt(now);
        let until = self.retries.after_early_end(self.latest_retry(now), now);
        self.phase = Phase::Waiting { until };
    }

    /// A wait of our own choosing ends by this time, so that a current view stays so.
    pub(in crate::machine) fn latest_retry(&self, now: Time) -> Time {
        match self.freshness.stale_at() {
            Some(at) if now < at => at.saturating_sub(self.schedule().round_lead()).max(now),
            _ => Time::MAX,
        }
    }

    /// The list or the watch in flight has failed.
    pub(in crate::machine) fn fail(&mut self, failure: Failure, now: Time) {
        let was_cut = failure.is_cut() || failure == Failure::Gateway { retry_after: None };
        match &self.phase {
            Phase::Priming { priming, .. } => {
                let was_accepted = priming.stream.route().is_some();
                if self.lists.streaming_failed(failure, was_accepted, now) {
                    return self.fall_back_to_pages(now);
                }
            }
            Phase::Listing { pages, .. } if was_cut && pages.is_page_long() => {
                self.lists.shrink_pages()
            }
            Phase::Listing { .. } if self.lists.pages_failed(failure) => {
                return self.ask_again(now);
            }
            // A request that was never answered says nothing of an idle timeout.
            Phase::Watching(stream) if was_cut && self.held_up < LAGGING => {
                let quiet_for = now.saturating_sub(stream.quiet_since());
                let was_open = stream.route().is_some() || failure != Failure::Network;
                if was_open
                    && !stream.is_via(Via::WebSocket)
                    && self.quirks.note_cut(quiet_for, &mut self.out, now)
                {
                    return self.resume_after_early_end(now);
                }
            }
            _ => {}
        }
        let step = match self.phase {
            Phase::LookingUp(_) | Phase::Listing { .. } => Step::List,
            _ => Step::Watch,
        };
        // A heartbeat that has stopped says more than that one connection is gone.
        let lost_heartbeat = self.stream().is_some_and(|stream| stream.is_via(Via::WebSocket));
        self.cancel(failure.spoils_connection(), now);
        if failure.spoils_connection() || lost_heartbeat {
            self.leave_connection(now);
        }
        self.recover(step, failure, now);
    }

    /// A request has spoiled its connection. Our others probably share it, and would report the
    /// same fault again. A probe takes another, and a stream then follows it there.
    pub(super) fn leave_connection(&mut self, now: Time) {
        if self.audit.as_ref().and_then(Audit::request).is_some() {
            self.restart_audit(now);
        }
        self.etcd.cancel(false, &mut self.out);
        if let Phase::Watching(stream) = &mut self.phase {
            stream.abandon();
            self.probes.cancel(false, &mut self.out);
            self.probes.owe(now);
        }
    }

    /// The run of healthy watches is broken, and the next server may be on another history.
    fn interrupt(&mut self, now: Time) {
        self.stop_awaiting_check(now);
        self.retries.interrupt(now);
        self.backlog.reset();
        self.probes.cancel(false, &mut self.out);
        self.etcd.cancel(false, &mut self.out);
        self.probes.owe(now);
    }

    /// Carries on from a failure, with no list or watch in flight.
    pub(super) fn recover(&mut self, step: Step, failure: Failure, now: Time) {
        self.retries.count_stall(failure);
        self.interrupt(now);
        if failure.code() == Some(403) {
            self.probes.doubt_refusals();
            self.strategy.set_probes_refused(self.probes.is_refused());
        }
        if step == Step::List && (failure.code() == Some(403) || !self.probes.may_list()) {
            // A role that may only watch has no other way to the state.
            self.lists.retry_streaming();
        }
        let final_at = self.final_at(step, failure, now);
        let is_last_try =
            self.settings.retry_limit.is_some_and(|limit| self.retries.failures() >= limit);
        if final_at.is_some_and(|at| now >= at || is_last_try) {
            return self.poll_or_end(step, failure, now);
        }
        let consumer_is_to_blame = self.held_up >= LAGGING;
        if failure.is_cut() && consumer_is_to_blame {
            return self.attempt(now);
        }

        if self.is_lookup() {
            self.sync_progress.lookup_failed(self.is_kind_awaited(failure), now);
        }
        self.retries.start_recovering();
        let version_is_gone = self.is_version_gone(step, failure);
        self.out.notify(Notice::Failed(step, failure));
        if !version_is_gone {
            let has_probe_hung = step == Step::Probe && matches!(failure, Failure::Stalled { .. });
            let soon =
                (has_probe_hung || self.is_kind_awaited(failure)).then_some(now + BRIEF_PAUSE);
            return self.back_off(failure, final_at.or(soon), now);
        }
        if consumer_is_to_blame {
            self.retries.excuse_last_list();
        }
        if step == Step::Watch && failure == Failure::Expired {
            // The cache that had our version is gone, and with it any history that etcd abandoned.
            self.etcd.clear_doubt();
        }
        self.relist(Plan::Current, Relist::Unexpected(failure), now);
    }

    fn is_kind_awaited(&self, failure: Failure) -> bool {
        failure.code() == Some(404) && self.settings.awaits_kind && !self.freshness.is_synced()
    }

    /// From when this failure ends the watch, if it is one that retrying cannot mend.
    fn final_at(&mut self, step: Step, failure: Failure, now: Time) -> Option<Time> {
        let code = failure.code();
        // Kinds that cannot be watched, such as those of the metrics API, list without versions.
        let is_unwatchable = step == Step::List && failure == Failure::BadData(BadData::NoVersion);
        let cannot_start = !self.freshness.is_synced()
            && (failure.is_permanent() || is_unwatchable)
            && !self.is_kind_awaited(failure);
        // A list alone gives the first sync, and does not show that we may watch.
        let may_only_list =
            step == Step::Watch && !self.retries.has_watched() && matches!(code, Some(403 | 405));
        // A relay's client may know what to do about a kind that is gone.
        let is_gone = self.is_relay() && self.freshness.is_synced() && code == Some(404);
        let is_final =
            !self.settings.retries_refusals && (cannot_start || may_only_list || is_gone);
        let grace = if code == Some(403) || is_gone { FORBIDDEN_GRACE } else { Duration::ZERO };
        self.retries.final_at(is_final.then_some(failure), grace, now)
    }

    fn poll_or_end(&mut self, step: Step, failure: Failure, now: Time) {
        let is_refusal = matches!(failure.code(), Some(403 | 405))
            || failure == Failure::BadData(BadData::NoVersion);
        let cause = match (self.settings.polling, self.strategy) {
            (Polling::ListsOrGets, Strategy::Polling(PollingCause::WatchesRefused))
                if is_refusal =>
            {
                PollingCause::ListsRefused
            }
            (Polling::Lists | Polling::ListsOrGets, strategy)
                if is_refusal && !strategy.is_polling() =>
            {
                self.out.notify(Notice::Polling(step, failure));
                PollingCause::WatchesRefused
            }
            _ => return self.end(Ending::Fatal(step, failure)),
        };
        self.strategy = Strategy::Polling(cause);
        self.attempt(now);
    }

    /// Holds the failure against the version that we asked for. Tells whether to give that up.
    fn is_version_gone(&mut self, step: Step, failure: Failure) -> bool {
        if self.view.position().is_some() {
            return step == Step::Watch && self.retries.strike(failure);
        }
        match self.plan {
            Plan::Baseline(_) => matches!(failure, Failure::Expired | Failure::TooNew),
            // Moving on to the current state would skip events that the server still has.
            Plan::Repair { .. } if !failure.could_be_about_version() => false,
            Plan::Repair { .. } => {
                self.plan = Plan::Current;
                self.retries.excuse_last_list();
                failure == Failure::Expired
            }
            Plan::Current | Plan::Paged => failure == Failure::Expired,
        }
    }

    pub(in crate::machine) fn relist(&mut self, plan: Plan, reason: Relist, now: Time) {
        // Until then we do not know what the consumer has, so no list can give the differences.
        let lacks_baseline = !self.view.has_baseline() || self.is_taking_baseline();
        match self.settings.start {
            Start::At { relist_if_expired: false, .. } if lacks_baseline => {
                return self.end(Ending::VersionGone);
            }
            Start::At { .. } if lacks_baseline => {
                self.view = View::default();
                if self.freshness.is_synced() {
                    self.disprove(now);
                }
            }
            // The client would resume from the version of a listed object, and miss the rest.
            Start::Relay { .. } if self.view.position().is_some() && self.strategy.resumes() => {
                return self.end(Ending::VersionGone);
            }
            _ => {}
        }
        self.plan = plan;
        self.cancel_reads();
        self.view.start_list();
        if matches!(reason, Relist::Routine) {
            return self.attempt(now);
        }
        self.retries.start_recovering();
        let is_first = !self.retries.has_listed_lately() || lacks_baseline;
        match reason {
            Relist::Routine | Relist::Repair => self.attempt(now),
            Relist::Unexpected(Failure::Expired | Failure::TooNew) if is_first => self.attempt(now),
            Relist::Unexpected(cause) => {
                if cause == Failure::Expired {
                    self.lists.enlarge_pages();
                }
                self.retries.interrupt(now);
                self.back_off(cause, None, now);
            }
        }
    }

    fn back_off(&mut self, failure: Failure, latest: Option<Time>, now: Time) {
        let mut delay = self.retries.fail(failure, latest, &mut self.rng, now);
        // A watch with a tight limit sends that many requests when all is well, so it is not slowed.
        let is_in_storm = self.retries.is_in_storm(self.out.requests(), now);
        if is_in_storm
            && self.freshness.limit() > TIGHT_LIMIT
            && self.settings.retry_delay.is_none()
        {
            delay = delay.max(STORM_PAUSE);
        }
        let failures = self.retries.failures();
        self.out.notify(Notice::FailureCount(failures));
        if self.settings.retry_limit.is_some_and(|limit| failures > limit) {
            return self.end(Ending::RetryLimit { failures });
        }
        self.out.notify(Notice::ReconnectPending { attempt: failures, delay });
        self.phase = Phase::Waiting { until: now + delay };
    }

    pub(in crate::machine) fn retry(&mut self, now: Time) {
        if self.retries.is_recovering() {
            self.out.notify(Notice::Reconnecting { attempt: self.retries.failures() });
        }
        self.attempt(now);
    }
}
