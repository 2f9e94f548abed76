//! When to audit, and how, so that it costs the server little.

use std::time::Duration;

use super::{Delivery, Machine, stream::Stream};
use crate::{Backoff, Basis, Failure, Time, Unproven, backoff::between};

const OBJECTS_PER_SECOND: u32 = 20;
/// The server spends at most one part in this many of its time on our audit.
const DUTY_CYCLE: u32 = 30;
/// The server keeps at least five minutes of history.
const INTERVAL_WITHIN_HISTORY: Duration = Duration::from_secs(270);
const RETRY_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct AuditSchedule {
    due: Option<Time>,
    /// Somebody asked for one, or one was cut short.
    pub(super) demanded: bool,
    /// A restored view is overdue for an audit, and is not synced before that.
    pub(super) holds_sync: bool,
    /// A relay that began at a version does not know yet what its client has.
    pub(super) lacks_baseline: bool,
    /// What Retry-After asked for. It holds for an audit on demand too.
    not_before: Time,
    last_took: Duration,
    /// When the server has had its rest from the last one.
    rested_at: Time,
    pub(super) failures: u32,
    /// A healthy watch met a 410, so this kind gets no bookmarks and only audits advance it.
    pub(super) expires_when_quiet: bool,
    /// A clean audit's version and time. Events before it may still be on the way.
    pub(super) vouched: Option<(String, Time)>,
    /// How many objects the server scans for a query with selectors, if it has told us.
    pub(super) scanned: Option<u64>,
    /// The server refuses lists at an exact version.
    pub(super) exact_is_refused: bool,
    /// The claim that the last audit in place of a proof was to renew.
    pub(super) last_resort_for: Option<Time>,
}

impl Machine {
    /// Audits as soon as the watch is connected and no audit is under way.
    pub fn audit_now(&mut self) {
        self.audits.demanded = self.knows_objects();
    }

    pub(super) fn audit_interval(&self) -> Option<Duration> {
        Some(self.chosen_audit_interval()?.max(self.gentlest_audit_interval()))
    }

    fn chosen_audit_interval(&self) -> Option<Duration> {
        let chosen = self.settings.audit_interval?;
        Some(if self.audits.expires_when_quiet {
            chosen.min(INTERVAL_WITHIN_HISTORY)
        } else {
            chosen
        })
    }

    fn gentlest_audit_interval(&self) -> Duration {
        self.audit_cost().max(self.audits.last_took * DUTY_CYCLE)
    }

    /// The time over which one audit averages out at the gentle pace. A server that answers from
    /// its cache filters there, and any other reads every object in scope from etcd.
    fn audit_cost(&self) -> Duration {
        let from_etcd = self.audits.scanned.filter(|_| !self.quirks.has_cached_reads());
        let objects = from_etcd.unwrap_or_default().clamp(self.known.len() as u64, u32::MAX.into());
        Duration::from_secs(objects) / OBJECTS_PER_SECOND
    }

    /// Whether a list at an exact version, which may bypass the watch cache, reads little more
    /// than it returns.
    pub(super) fn is_exact_list_cheap(&self) -> bool {
        let most = 4 * self.known.len() as u64 + 500;
        let is_cheap =
            !self.settings.is_selective || self.audits.scanned.is_some_and(|it| it <= most);
        is_cheap && !self.audits.exact_is_refused
    }

    /// Whether an audit can stand in for each probe, and stay as gentle as promised.
    pub(super) fn can_audit_for_proof(&self) -> bool {
        self.chosen_audit_interval().is_some()
            && self.audit_cost() <= self.freshness.limit()
            && self.delivery == Delivery::Differences
            && self.has_ordered_versions()
            && self.probes.may_list()
    }

    /// Whether the last audit went well enough for another so soon.
    pub(super) fn is_ready_for_another_audit(&self, now: Time) -> bool {
        self.audits.failures == 0 && now >= self.audits.rested_at
    }

    /// Whether a barrier should wait for an audit to replace a claim that is only presumed.
    pub(super) fn is_proof_pending(&self) -> bool {
        let basis = self.freshness.claim().map(|claim| claim.basis);
        basis == Some(Basis::Presumed(Unproven::TimeoutIgnored))
            && self.can_audit_for_proof()
            && self.audits.failures == 0
    }

    pub(super) fn note_audit_took(&mut self, took: Duration, now: Time) {
        self.audits.last_took = took;
        self.audits.rested_at = now + (took * DUTY_CYCLE).min(self.freshness.limit() / 2);
    }

    pub(super) fn schedule_first_audit(&mut self, verified_ago: Option<Duration>, now: Time) {
        self.schedule_audit(now, now);
        let ago = verified_ago.unwrap_or(Duration::MAX);
        self.audits.due = self.audits.due.map(|due| due.saturating_sub(ago));
        self.audits.holds_sync = self.audits.due.is_some_and(|due| due <= now);
    }

    /// The jitter is downward from the chosen interval, which is a bound, and upward from the gentlest.
    /// The bound counts from the time that the last look was current `as_of`.
    pub(super) fn schedule_audit(&mut self, last_look: Time, as_of: Time) {
        let gentlest = self.gentlest_audit_interval();
        (self.audits.failures, self.audits.holds_sync) = (0, false);
        self.audits.due = self.chosen_audit_interval().map(|chosen| {
            let least = gentlest.max(chosen * 17 / 20);
            let most = if gentlest > chosen { gentlest * 21 / 20 } else { chosen * 19 / 20 };
            (last_look + between(least, most, &mut self.rng))
                .min(as_of + most)
                .max(last_look + gentlest)
        });
    }

    pub(super) fn schedule_audit_retry(&mut self, failure: Failure, now: Time) {
        self.audits.failures = self.audits.failures.saturating_add(1);
        self.audits.not_before = now + failure.retry_after().unwrap_or_default();
        let longest = (16 * RETRY_AFTER).min(self.audit_interval().unwrap_or(Duration::MAX));
        let backoff = Backoff { first: RETRY_AFTER, longest, jitter: 0.5 };
        self.audits.due = Some(now + backoff.seeded_delay(self.audits.failures - 1, &mut self.rng));
    }

    /// When the next audit of the usual sort starts.
    pub(super) fn routine_audit_at(&self) -> Option<Time> {
        let may_list = self.version().is_some() && self.probes.may_list();
        let is_ready = self.freshness.is_synced() || self.audits.holds_sync;
        let due = if self.audits.demanded { Some(Time::ZERO) } else { self.audits.due };
        Some(due.filter(|_| may_list && is_ready)?.max(self.audits.not_before))
    }

    /// When to audit because the view is about to go stale on a quiet stream. That tells whether
    /// it really is.
    pub(super) fn last_resort_audit_at(&self, stream: &Stream) -> Option<Time> {
        let is_reachable = self.probes.request().is_none() && !self.probes.is_failing();
        let is_first = self.audits.last_resort_for < self.freshness.as_of();
        let at = self.due().saturating_sub(self.margin() / 2).max(self.stops_flowing_at(stream));
        let helps = is_first && is_reachable && at < self.due() && !self.freshness.is_stale();
        (helps && self.can_audit_for_proof() && self.is_ready_for_another_audit(at)).then_some(at)
    }
}
