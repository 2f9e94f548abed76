//! What to do when an attempt goes wrong: resume, relist, wait or end.

use std::time::Duration;

use super::{Delivery, LAGGING, Machine, Phase, Plan, Position};
use crate::{
    BadData, Ending, Event, Failure, Notice, Start, Step, Time,
    backoff::{Pace, Streaks},
    known::Known,
    version,
};

/// A server that is starting forbids everything for a moment, so a 403 is final only after this long.
pub const FORBIDDEN_GRACE: Duration = Duration::from_secs(3);
/// After this many failures that one version could be to blame for, we list instead.
const STRIKES: u32 = 3;
/// A watch that has been connected this long shows that the trouble is over.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);
/// Between attempts in a run of early ends, however short of time the view is.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// Between attempts while the kind is not served yet. A 404 costs the server next to nothing.
const KIND_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Recovery {
    link: Link,
    /// Since when watches have followed each other with no failure and no early end.
    steady_since: Option<Time>,
    interrupted_at: Option<Time>,
    backoff: Streaks,
    early_ends: Pace,
    /// The retry that is pending has let the client's other watches go first.
    has_turn: bool,
    /// Deadlines in a row that passed in silence.
    stalls: u32,
    relists: Relists,
    /// The code of the present run of refusals, and when that began.
    refused_since: Option<(u16, Time)>,
    /// The server has accepted a watch, so the kind has that verb and we had the right to it.
    pub(super) has_watched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    /// No watch has been accepted yet.
    Starting,
    Connected,
    /// A fault was reported, and no watch has been accepted since.
    Recovering,
}

/// One relist after a healthy period is routine. Another before the next is a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Relists {
    NoneLately,
    OneLately,
}

/// Why we list again.
#[derive(Clone, Copy)]
pub(super) enum Relist {
    /// We chose to, and nothing is wrong with the link.
    Routine,
    /// An audit found a miss.
    Repair,
    /// The server will not go on from our version.
    Unexpected(Failure),
}

impl Recovery {
    pub(super) fn new() -> Self {
        Self {
            link: Link::Starting,
            steady_since: None,
            interrupted_at: None,
            backoff: Streaks::default(),
            early_ends: Pace::of_early_ends(),
            has_turn: false,
            stalls: 0,
            relists: Relists::NoneLately,
            refused_since: None,
            has_watched: false,
        }
    }

    pub(super) fn is_recovering(&self) -> bool {
        matches!(self.link, Link::Starting | Link::Recovering)
    }

    /// Whether no watch has been accepted since a failure or an early end.
    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupted_at.is_some() && self.steady_since.is_none()
    }

    pub(super) fn was_interrupted_since(&self, since: Time) -> bool {
        self.interrupted_at.is_some_and(|at| at >= since)
    }

    pub(super) fn failures(&self) -> u32 {
        self.backoff.failures()
    }

    pub(super) fn stalls(&self) -> u32 {
        self.stalls
    }

    pub(super) fn count_stall(&mut self, failure: Failure) {
        self.stalls = self.stalls.saturating_add(matches!(failure, Failure::Stalled { .. }).into());
    }

    pub(super) fn forget_stalls(&mut self) {
        self.stalls = 0;
    }

    /// If the list's version has expired by its end, a slow consumer may be to blame and not the server.
    pub(super) fn list_ended(&mut self, was_held_up: bool) {
        (self.stalls, self.refused_since) = (0, None);
        if was_held_up {
            self.relists = Relists::NoneLately;
        }
    }

    pub(super) fn list_started(&mut self) {
        self.relists = Relists::OneLately;
    }
}

impl Machine {
    /// The server accepted a watch, which has been open `since`.
    pub(super) fn on_connected(&mut self, since: Time, now: Time) {
        let recovery = &mut self.recovery;
        (recovery.has_watched, recovery.refused_since) = (true, None);
        if recovery.steady_since.is_none() {
            recovery.steady_since = Some(since);
            self.distrust_earlier_streams(now);
        }
        if self.recovery.is_recovering() {
            self.notify(Notice::Connected);
        }
        self.recovery.link = Link::Connected;
    }

    /// When there is something to forget, the time at which the watch counts as healthy.
    pub(super) fn healthy_at(&self) -> Option<Time> {
        let has_strikes = matches!(self.position, Position::At { strikes: 1.., .. });
        let recovery = &self.recovery;
        let matters =
            recovery.failures() > 0 || recovery.relists == Relists::OneLately || has_strikes;
        let is_well = recovery.link == Link::Connected && !self.freshness.is_stale();
        Some(recovery.steady_since.filter(|_| matters && is_well)? + HEALTHY_AFTER)
    }

    pub(super) fn mark_healthy(&mut self) {
        self.recovery.relists = Relists::NoneLately;
        if let Position::At { strikes, .. } = &mut self.position {
            *strikes = 0;
        }
        if std::mem::take(&mut self.recovery.backoff).failures() > 0 {
            self.notify(Notice::FailureCount(0));
        }
    }

    pub(super) fn stall(&mut self, since: Time, now: Time) {
        self.fail(Failure::Stalled { silent_for: now.saturating_sub(since) }, now);
    }

    /// Carries on from what was delivered, with no failure counted.
    pub(super) fn ask_again(&mut self, now: Time) {
        let was_watching = self.stream().is_some();
        self.cancel(false, now);
        if was_watching {
            return self.resume_after_early_end(now);
        }
        if matches!(self.position, Position::MustList(Plan::Baseline(_))) {
            self.known = Known::default();
        }
        self.attempt(now);
    }

    /// The list or the watch in flight has failed.
    pub(super) fn fail(&mut self, failure: Failure, now: Time) {
        self.recovery.count_stall(failure);
        let was_cut = matches!(
            failure,
            Failure::Network | Failure::Gateway { .. } | Failure::BadData(BadData::CutOff)
        );
        let step = match &self.phase {
            Phase::Priming(priming) => {
                let is_refusal = matches!(failure, Failure::Refused { .. });
                let is_unsupported =
                    matches!(failure, Failure::Refused { code: 400 | 422 | 500 | 501, .. });
                if is_unsupported && failure.retry_after().is_none() {
                    return self.fall_back_to_pages(now);
                }
                if is_unsupported || priming.stream.accepted.is_some() && !is_refusal {
                    self.lists.count_cut_stream(now);
                }
                Step::Watch
            }
            Phase::Watching(stream) if was_cut && self.held_up < LAGGING => {
                let quiet_for = now.saturating_sub(stream.quiet_since());
                let was_foreseen =
                    self.quirks.foresaw_cut(quiet_for) && failure.retry_after().is_none();
                if stream.accepted.is_some() || failure != Failure::Network {
                    self.learn_of_cut(quiet_for, now);
                }
                if was_foreseen {
                    self.cancel(false, now);
                    return self.resume_after_early_end(now);
                }
                Step::Watch
            }
            Phase::Listing(_) => Step::List,
            _ => Step::Watch,
        };
        self.cancel(failure.spoils_connection(), now);
        if failure.spoils_connection() {
            self.restart_audit();
        }
        self.recover(step, failure, now);
    }

    /// Carries on from a failure, with no list or watch in flight.
    pub(super) fn recover(&mut self, step: Step, failure: Failure, now: Time) {
        self.interrupt(now);
        if matches!(failure, Failure::Refused { code: 403, .. }) {
            self.probes.doubt_refusals();
            if step == Step::List {
                self.lists.retry_streaming();
            }
        }
        let final_at = self.final_at(step, failure, now);
        let is_last_try =
            self.settings.retry_limit.is_some_and(|limit| self.recovery.failures() >= limit);
        if final_at.is_some_and(|at| now >= at || is_last_try) {
            return self.end(Ending::Fatal(step, failure));
        }
        let was_cut = matches!(failure, Failure::Network | Failure::BadData(BadData::CutOff));
        let consumer_is_to_blame = self.held_up >= LAGGING;
        if was_cut && consumer_is_to_blame {
            return self.attempt(now);
        }

        self.recovery.link = Link::Recovering;
        let version_is_gone = self.strike_version(step, failure);
        self.notify(Notice::Failed(step, failure));
        if !version_is_gone {
            let look_again_at = self.is_kind_awaited(failure).then_some(now + KIND_INTERVAL);
            return self.back_off(failure, final_at.or(look_again_at), now);
        }
        let was_healthy = self.freshness.is_synced() && self.recovery.failures() == 0;
        if failure == Failure::Expired && step == Step::Watch && was_healthy {
            self.audits.expires_when_quiet = true;
        }
        if consumer_is_to_blame {
            self.recovery.relists = Relists::NoneLately;
        }
        self.relist(Plan::Current, Relist::Unexpected(failure), now);
    }

    fn is_kind_awaited(&self, failure: Failure) -> bool {
        let is_missing = matches!(failure, Failure::Refused { code: 404, .. });
        is_missing && self.settings.awaits_kind && !self.freshness.is_synced()
    }

    /// From when this failure ends the watch, if it is one that retrying cannot mend.
    fn final_at(&mut self, step: Step, failure: Failure, now: Time) -> Option<Time> {
        let code = match failure {
            Failure::Refused { code, .. } => code,
            _ => 0,
        };
        // Kinds that cannot be watched, such as those of the metrics API, list without versions.
        let is_unwatchable = step == Step::List && failure == Failure::BadData(BadData::NoVersion);
        let cannot_start = !self.freshness.is_synced()
            && (failure.is_permanent() || is_unwatchable)
            && !self.is_kind_awaited(failure);
        // A list alone gives the first sync, and does not show that we may watch.
        let may_only_list =
            step == Step::Watch && !self.recovery.has_watched && matches!(code, 403 | 405);
        // A relay's client may know what to do about a kind that is gone.
        let is_gone = self.is_relay() && self.freshness.is_synced() && code == 404;
        if !(cannot_start || may_only_list || is_gone) {
            self.recovery.refused_since = None;
            return None;
        }
        self.recovery.refused_since.take_if(|(earlier, _)| *earlier != code);
        let (_, since) = *self.recovery.refused_since.get_or_insert((code, now));
        Some(if code == 403 || is_gone { since + FORBIDDEN_GRACE } else { now })
    }

    /// Holds the failure against the version that we asked for. Tells whether to give that up.
    fn strike_version(&mut self, step: Step, failure: Failure) -> bool {
        let is_rejected = matches!(failure, Failure::Expired | Failure::TooNew);
        match &mut self.position {
            Position::MustList(Plan::Baseline(_)) => {
                self.known = Known::default();
                is_rejected
            }
            // Moving on to the current state would skip events that the server still has.
            Position::MustList(Plan::Repair { .. }) if !failure.could_be_about_version() => false,
            Position::MustList(plan) => {
                let was_repair =
                    matches!(std::mem::replace(plan, Plan::Current), Plan::Repair { .. });
                if was_repair && failure == Failure::Expired {
                    self.recovery.relists = Relists::NoneLately;
                }
                failure == Failure::Expired
            }
            Position::At { strikes, .. } if step == Step::Watch => {
                *strikes += u32::from(failure.may_stick_to_version());
                is_rejected || *strikes >= STRIKES
            }
            Position::At { .. } | Position::Unversioned => false,
        }
    }

    pub(super) fn relist(&mut self, plan: Plan, reason: Relist, now: Time) {
        // Until then we do not know what the consumer has, so no list can give the differences.
        let lacks_baseline = self.delivery == Delivery::Replayed
            || matches!(self.position, Position::MustList(Plan::Baseline(_)));
        let may_list = match self.settings.start {
            Start::At { relist_if_expired, .. } => relist_if_expired || !lacks_baseline,
            Start::Relay { .. } => self.version().is_none(),
            Start::Fresh | Start::Restored { .. } => true,
        };
        if !may_list {
            return self.end(Ending::VersionGone);
        }
        if self.delivery == Delivery::Replayed {
            (self.delivery, self.known) = (Delivery::Differences, Known::default());
        }
        self.position = Position::MustList(plan);
        self.cancel_probe();
        self.abandon_audit();
        if !matches!(reason, Relist::Routine) {
            self.recovery.link = Link::Recovering;
        }
        let Relist::Unexpected(cause) = reason else { return self.attempt(now) };
        let is_first = self.recovery.relists == Relists::NoneLately || lacks_baseline;
        if is_first && matches!(cause, Failure::Expired | Failure::TooNew) {
            return self.attempt(now);
        }
        if cause == Failure::Expired {
            self.lists.enlarge_pages();
        }
        self.recovery.steady_since = None;
        self.back_off(cause, None, now);
    }

    /// The view is known to be wrong.
    pub(super) fn disprove(&mut self, now: Time) {
        self.freshness.disprove();
        self.emit(Event::Withdrawn);
        self.review_freshness(now);
    }

    /// One early end is mended at once. A run of them is paced, unless that would make us stale.
    pub(super) fn resume_after_early_end(&mut self, now: Time) {
        self.interrupt(now);
        let latest = if now < self.due() { self.latest_round() } else { Time::MAX };
        let until = self.recovery.early_ends.next_turn(now).min(latest.max(now + LEAST_PAUSE));
        self.phase = Phase::Waiting { until };
    }

    /// A request beside the stream spoiled its connection, which is probably the stream's too.
    pub(super) fn abandon_connection(&mut self) {
        let is_shared = self.is_multiplexed();
        if let Phase::Watching(stream) = &mut self.phase {
            stream.is_abandoned |= is_shared;
        }
    }

    /// The run of healthy watches is broken, and the next server may be on another history.
    pub(super) fn interrupt(&mut self, now: Time) {
        (self.recovery.steady_since, self.recovery.interrupted_at) = (None, Some(now));
        self.cancel_probe();
        // These can be proven only over their own connection.
        self.probes.markers.retain(|marker| version::is_ordered(&marker.version));
        self.owe_check(now);
    }

    fn back_off(&mut self, failure: Failure, no_later_than: Option<Time>, now: Time) {
        let chosen = self.settings.retry_delay;
        let mut delay = self.recovery.backoff.fail(failure, chosen, &mut self.rng);
        if failure == Failure::ClosedAtOnce && chosen.is_none() {
            delay = delay.max(self.recovery.early_ends.next_turn(now + delay) - now);
        }
        if let (Some(at), None, None) = (no_later_than, chosen, failure.retry_after()) {
            delay = delay.min((at - now).max(Duration::from_millis(100)));
        }
        let failures = self.recovery.failures();
        self.notify(Notice::FailureCount(failures));
        if self.settings.retry_limit.is_some_and(|limit| failures > limit) {
            return self.end(Ending::RetryLimit { failures });
        }
        self.notify(Notice::ReconnectPending { attempt: failures, delay });
        self.phase = Phase::Waiting { until: now + delay };
    }

    /// If a retry is due, this asks `wait_for_turn` how long it must let other watches go first.
    /// A view that is still current does not wait until it is stale.
    pub fn take_turn(&mut self, now: Time, wait_for_turn: impl FnOnce() -> Duration) {
        let is_due = matches!(self.phase, Phase::Waiting { until } if until <= now);
        if is_due && !std::mem::replace(&mut self.recovery.has_turn, true) {
            let latest = if now < self.due() { self.latest_round().max(now) } else { Time::MAX };
            self.phase = Phase::Waiting { until: (now + wait_for_turn()).min(latest) };
        }
    }

    pub(super) fn retry(&mut self, now: Time) {
        self.recovery.has_turn = false;
        if self.recovery.is_recovering() {
            self.notify(Notice::Reconnecting { attempt: self.recovery.failures() });
        }
        self.attempt(now);
    }
}
