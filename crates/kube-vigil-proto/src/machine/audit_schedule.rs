//! When to audit, and how, so that it costs the server little.

use std::time::Duration;

use fastrand::Rng;

use super::schedule::MOST_PATIENCE;
use crate::{Backoff, Failure, Time, backoff::between};

const OBJECTS_PER_SECOND: u32 = 20;
/// The server spends at most one part in this many of its time on our audit.
pub(super) const DUTY_CYCLE: u32 = 30;
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// For a silent list. The limit on the view's age may be less than a list needs.
const PATIENCE: Duration = Duration::from_secs(25);
/// A probe's version that is older than this may have been compacted.
const RECENT: Duration = Duration::from_secs(90);

#[derive(Default)]
pub(super) struct AuditSchedule {
    /// Without one, there are only audits on demand.
    chosen_interval: Option<Duration>,
    is_selective: bool,
    due: Option<Time>,
    /// One is wanted at once, and its list must be current as of this time.
    demanded: Option<Time>,
    /// What Retry-After asked for. It holds for an audit on demand too.
    not_before: Time,
    last_took: Duration,
    last_ended_at: Time,
    failures: u32,
    /// How many objects the server scans for a query with selectors, if it has told us.
    scanned: Option<u64>,
    refuses_exact: bool,
}

/// What a list of the query costs the server.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) objects: usize,
    /// Such a server filters in its cache. Any other reads every object in scope from etcd.
    pub(super) has_cached_reads: bool,
}

impl AuditSchedule {
    pub(super) fn new(chosen_interval: Option<Duration>, is_selective: bool) -> Self {
        Self { chosen_interval, is_selective, ..Self::default() }
    }

    pub(super) fn next_at(&self) -> Option<Time> {
        Some(self.demanded.map(|_| Time::ZERO).or(self.due)?.max(self.not_before))
    }

    pub(super) fn demand(&mut self, as_of: Time) {
        self.demanded = self.demanded.max(Some(as_of));
    }

    /// Gives the time since which a probe's version will do for this audit's list.
    pub(super) fn start(&mut self, now: Time) -> Time {
        let age = RECENT.min(self.chosen_interval.unwrap_or_default() / 3);
        let demanded = self.demanded.take();
        // With selectors only a count tells whether an exact list is dear.
        if self.is_selective || self.failures > 0 {
            return Time::MAX;
        }
        demanded.unwrap_or(now.saturating_sub(age))
    }

    pub(super) fn counted(&mut self, objects: Option<u64>) {
        if self.is_selective {
            self.scanned = objects;
        }
    }

    pub(super) fn listed(&mut self, took: Duration, now: Time) {
        (self.last_took, self.last_ended_at) = (took, now);
    }

    /// A list or an audit that began at `looked_at` has shown the view right `as_of` then or earlier.
    /// The jitter is downward from the chosen interval, which is a bound, and upward from the gentlest.
    pub(super) fn verified(&mut self, looked_at: Time, as_of: Time, size: Size, rng: &mut Rng) {
        let gentlest = self.gentlest_interval(size);
        self.failures = 0;
        self.due = self.chosen_interval.map(|chosen| {
            let least = gentlest.max(chosen * 17 / 20);
            let most = if gentlest > chosen { gentlest * 21 / 20 } else { chosen * 19 / 20 };
            (looked_at + between(least, most, rng)).min(as_of + most).max(looked_at + gentlest)
        });
    }

    /// The last look was that much earlier. Tells whether the next is due by now.
    pub(super) fn backdate(&mut self, by: Duration, now: Time) -> bool {
        self.due = self.due.map(|due| due.saturating_sub(by));
        self.due.is_some_and(|due| due <= now)
    }

    pub(super) fn failed(&mut self, failure: Failure, size: Size, rng: &mut Rng, now: Time) {
        let longest = (16 * RETRY_AFTER).min(self.interval(size).unwrap_or(Duration::MAX));
        let backoff = Backoff { first: RETRY_AFTER, longest, jitter: 0.5 };
        self.due = Some(now + backoff.seeded_delay(self.failures, rng));
        self.not_before = now + failure.retry_after().unwrap_or_default();
        self.failures = self.failures.saturating_add(1);
    }

    /// Whether one may start ahead of its time.
    pub(super) fn may_start(&self, now: Time) -> bool {
        self.failures == 0 && now >= self.not_before
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub(super) fn patience(&self) -> Duration {
        (PATIENCE * (1 << self.failures.min(2))).min(MOST_PATIENCE)
    }

    pub(super) fn refuses_exact(&self) -> bool {
        self.refuses_exact
    }

    pub(super) fn exact_was_refused(&mut self) {
        self.refuses_exact = true;
    }

    /// The watch cache may be wrong, so a list at an exact version is worth its scan.
    pub(super) fn avoid_cache(&mut self) {
        self.is_selective = false;
    }

    /// Whether a list at an exact version, which may bypass the watch cache, reads little more
    /// than it returns.
    pub(super) fn is_exact_list_cheap(&self, size: Size) -> bool {
        let most = 4 * size.objects as u64 + 500;
        !self.refuses_exact && (!self.is_selective || self.scanned.is_some_and(|it| it <= most))
    }

    pub(super) fn is_on(&self) -> bool {
        self.chosen_interval.is_some()
    }

    /// Whether an audit can stand in for each probe, and stay as gentle as promised.
    pub(super) fn can_stand_in(&self, size: Size, limit: Duration) -> bool {
        self.is_on() && self.cost(size) <= limit
    }

    /// Whether the server has had its rest from the last one, as far as the limit allows.
    pub(super) fn is_rested(&self, limit: Duration, is_awaited: bool, now: Time) -> bool {
        let least = if is_awaited { Duration::ZERO } else { limit / 6 };
        let rest = (self.last_took * DUTY_CYCLE).clamp(least, limit / 3);
        self.may_start(now) && now >= self.last_ended_at + rest
    }

    pub(super) fn interval(&self, size: Size) -> Option<Duration> {
        Some(self.chosen_interval?.max(self.gentlest_interval(size)))
    }

    fn gentlest_interval(&self, size: Size) -> Duration {
        self.cost(size).max(self.last_took * DUTY_CYCLE)
    }

    /// The time over which one audit averages out at the gentle pace.
    fn cost(&self, size: Size) -> Duration {
        let from_etcd = if size.has_cached_reads { 0 } else { self.scanned.unwrap_or_default() };
        let objects = from_etcd.max(size.objects as u64).min(u32::MAX.into());
        Duration::from_secs(objects) / OBJECTS_PER_SECOND
    }
}
