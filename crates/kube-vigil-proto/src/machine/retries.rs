//! How long a watch waits after trouble, and when the trouble counts as over.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use crate::{
    Failure, Time,
    backoff::{Pace, Streaks},
};

/// A server that is starting forbids everything for a moment, so a 403 is final only after this long.
pub const FORBIDDEN_GRACE: Duration = Duration::from_secs(3);
/// After this many failures that one version could be to blame for, we list instead.
const STRIKES: u32 = 3;
/// A watch that has been connected this long shows that the trouble is over.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);
/// A link can take dials and still break at each request, so it cuts only this many waits short.
const MOST_LINK_WAKES: u32 = 3;
/// Between attempts in a run of early ends, however short of time the view is.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// This many requests since a failure, within this time, make a storm.
const STORM: (u64, Duration) = (24, Duration::from_secs(30));

#[derive(Default)]
pub(super) struct Retries {
    chosen_delay: Option<Duration>,
    /// No watch has been accepted since the start, or since a fault was reported.
    is_recovering: bool,
    /// The server has accepted a watch, so the kind has that verb and we had the right to it.
    has_watched: bool,
    /// Since when watches have followed each other with no failure and no early end.
    steady_since: Option<Time>,
    interrupted_at: Option<Time>,
    failures: Streaks,
    early_ends: Pace,
    /// The time of each recent failure, and how many requests had been sent by then.
    recent: VecDeque<(Time, u64)>,
    /// Deadlines in a row that passed in silence.
    stalls: u32,
    strikes: u32,
    /// One list after a healthy period is routine. Another before the next is a failure.
    has_listed_lately: bool,
    /// The code of the present run of final refusals, and when that began.
    refused_since: Option<(Option<u16>, Time)>,
    /// The pending retry waits for nothing but the link.
    awaits_link: bool,
    link_wakes: u32,
    /// The pending retry has let the client's other watches go first.
    has_turn: bool,
}

impl Retries {
    pub(super) fn new(chosen_delay: Option<Duration>) -> Self {
        let early_ends = Pace::of_early_ends();
        Self { chosen_delay, is_recovering: true, early_ends, ..Self::default() }
    }

    pub(super) fn watch_accepted(&mut self) {
        self.has_watched = true;
    }

    /// All has been well `since` then. Tells whether that ends a recovery.
    pub(super) fn connected(&mut self, since: Time) -> bool {
        self.refused_since = None;
        self.steady_since.get_or_insert(since);
        std::mem::take(&mut self.is_recovering)
    }

    pub(super) fn interrupt(&mut self, now: Time) {
        (self.steady_since, self.interrupted_at) = (None, Some(now));
    }

    pub(super) fn start_recovering(&mut self) {
        self.is_recovering = true;
    }

    /// A stream has brought something new, or has closed on time.
    pub(super) fn forget_strikes(&mut self) {
        self.strikes = 0;
    }

    /// Holds a watch's failure against the version that it asked for. Tells whether to give that up.
    pub(super) fn strike(&mut self, failure: Failure) -> bool {
        self.strikes += u32::from(failure.may_stick_to_version());
        matches!(failure, Failure::Expired | Failure::TooNew) || self.strikes >= STRIKES
    }

    pub(super) fn count_stall(&mut self, failure: Failure) {
        self.stalls = self.stalls.saturating_add(matches!(failure, Failure::Stalled { .. }).into());
    }

    pub(super) fn forget_stalls(&mut self) {
        self.stalls = 0;
    }

    pub(super) fn list_started(&mut self) {
        (self.has_listed_lately, self.strikes) = (true, 0);
    }

    pub(super) fn list_ended(&mut self) {
        (self.stalls, self.refused_since) = (0, None);
    }

    /// The last list is not to blame if another must follow.
    pub(super) fn excuse_last_list(&mut self) {
        self.has_listed_lately = false;
    }

    pub(super) fn has_listed_lately(&self) -> bool {
        self.has_listed_lately
    }

    /// From when a failure that retrying cannot mend ends the watch. `None` ends a run of those.
    pub(super) fn final_at(
        &mut self,
        failure: Option<Failure>,
        grace: Duration,
        now: Time,
    ) -> Option<Time> {
        self.refused_since.take_if(|(code, _)| Some(*code) != failure.map(Failure::code));
        let (_, since) = self.refused_since.get_or_insert((failure?.code(), now));
        Some(*since + grace)
    }

    /// Counts a failure, and gives the delay that follows it. That ends by `latest`, unless the user
    /// or the server has asked for more.
    pub(super) fn fail(
        &mut self,
        failure: Failure,
        latest: Option<Time>,
        rng: &mut Rng,
        now: Time,
    ) -> Duration {
        let mut delay = self.failures.fail(failure, self.chosen_delay, rng);
        if self.chosen_delay.is_some() || failure.retry_after().is_some() {
            return delay;
        }
        self.awaits_link =
            failure == Failure::Network && !delay.is_zero() && self.link_wakes < MOST_LINK_WAKES;
        if failure == Failure::ClosedAtOnce {
            delay = delay.max(self.early_ends.next_turn(now + delay) - now);
        }
        latest.map_or(delay, |at| delay.min((at - now).max(Duration::from_millis(100))))
    }

    /// Call it at each failure, with the number of requests so far.
    pub(super) fn is_in_storm(&mut self, requests: u64, now: Time) -> bool {
        self.recent.retain(|(at, _)| *at + STORM.1 > now);
        self.recent.push_back((now, requests));
        self.recent.len() > 3 && requests - self.recent[0].1 >= STORM.0
    }

    /// One early end is mended at once. A run of them is paced, as far as `latest` allows.
    pub(super) fn after_early_end(&mut self, latest: Time, now: Time) -> Time {
        self.early_ends.next_turn(now).min(latest.max(now + LEAST_PAUSE))
    }

    /// Tells whether the pending retry has yet to let other watches go first.
    pub(super) fn take_turn(&mut self) -> bool {
        self.awaits_link = false;
        !std::mem::replace(&mut self.has_turn, true)
    }

    pub(super) fn link_restored(&mut self) {
        (self.awaits_link, self.link_wakes) = (false, self.link_wakes + 1);
    }

    pub(super) fn attempt_started(&mut self) {
        (self.awaits_link, self.has_turn) = (false, false);
    }

    /// When there is something to forget, the time at which the watch counts as healthy.
    pub(super) fn healthy_at(&self) -> Option<Time> {
        let matters = self.failures() > 0 || self.has_listed_lately || self.strikes > 0;
        (matters && !self.is_recovering).then_some(self.steady_since? + HEALTHY_AFTER)
    }

    /// Tells whether there were failures to forget.
    pub(super) fn mark_healthy(&mut self) -> bool {
        (self.has_listed_lately, self.strikes, self.link_wakes) = (false, 0, 0);
        std::mem::take(&mut self.failures).failures() > 0
    }

    pub(super) fn awaits_link(&self) -> bool {
        self.awaits_link
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.is_recovering
    }

    pub(super) fn has_watched(&self) -> bool {
        self.has_watched
    }

    /// Whether no watch has been accepted since a failure or an early end.
    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupted_at.is_some() && self.steady_since.is_none()
    }

    pub(super) fn awaits_watch(&self) -> bool {
        self.is_recovering || self.steady_since.is_none()
    }

    pub(super) fn was_interrupted_since(&self, since: Time) -> bool {
        self.interrupted_at.is_some_and(|at| at >= since)
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures.failures()
    }

    pub(super) fn stalls(&self) -> u32 {
        self.stalls
    }
}
