//! How long to wait before the next attempt.

use std::time::Duration;

use fastrand::Rng;

use crate::{Failure, Time};

/// With half of each delay as jitter, 30 s of failures allow nine attempts at most.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LINK_CAP: Duration = Duration::from_secs(10);
const SERVER_ERROR_CAP: Duration = Duration::from_secs(30);
const PERMANENT_ERROR_CAP: Duration = Duration::from_secs(60);

/// Delays that double with each failure.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The most that the first delay can be.
    pub first: Duration,
    /// The most that any delay can be.
    pub longest: Duration,
    /// The share of each delay that is left to chance, so that those who failed together do not
    /// come back together.
    pub jitter: f64,
}

impl Backoff {
    /// The delay that follows this many earlier ones.
    pub fn delay(self, earlier: u32) -> Duration {
        self.seeded_delay(earlier, &mut Rng::new())
    }

    pub(crate) fn seeded_delay(self, earlier: u32, rng: &mut Rng) -> Duration {
        let most = self.most(earlier);
        between(most.mul_f64(1.0 - self.jitter), most, rng)
    }

    fn most(self, earlier: u32) -> Duration {
        self.first.saturating_mul(1 << earlier.min(31)).min(self.longest)
    }
}

/// Failures in a row. The two streaks grow apart: a server that is back after a long outage, and
/// refuses a request or two while it warms up, must not be left waiting for the longer cap.
#[derive(Default)]
pub(crate) struct Streaks {
    link_failures: u32,
    server_errors: u32,
}

impl Streaks {
    pub(crate) fn failures(&self) -> u32 {
        self.link_failures.saturating_add(self.server_errors)
    }

    /// Counts a failure, and gives the delay that follows it.
    pub(crate) fn fail(
        &mut self,
        failure: Failure,
        chosen: Option<Duration>,
        rng: &mut Rng,
    ) -> Duration {
        let (streak, cap) = if failure.is_link_trouble() {
            (&mut self.link_failures, LINK_CAP)
        } else if failure.is_permanent() {
            (&mut self.server_errors, PERMANENT_ERROR_CAP)
        } else {
            (&mut self.server_errors, SERVER_ERROR_CAP)
        };
        *streak = streak.saturating_add(1);
        let streak = *streak;
        let delay = match chosen {
            Some(least) => {
                let first = least * 5 / 4;
                let backoff = Backoff { first, longest: cap.max(first), jitter: 0.5 };
                let most = backoff.most(streak - 1);
                between(least.max(most / 2), most, rng)
            }
            None if self.failures() == 1 => Duration::ZERO,
            None => Backoff { first: FIRST_DELAY, longest: cap, jitter: 0.5 }
                .seeded_delay(streak.saturating_sub(2), rng),
        };
        failure.retry_after().map_or(delay, |asked| delay.max(between(asked, asked * 6 / 5, rng)))
    }
}

/// Spaces attempts out, after a burst that goes at once. The default holds none back.
#[derive(Debug, Default)]
pub struct Pace {
    gap: Duration,
    burst: u32,
    longest_wait: Duration,
    rested_at: Time,
}

impl Pace {
    /// For one who does without when there is no turn to be had. Turns that were taken beyond those
    /// are paid off first, for up to an hour.
    pub fn new(gap: Duration, burst: u32) -> Self {
        Self { gap, burst, longest_wait: Duration::from_secs(3600), rested_at: Time::ZERO }
    }

    /// For one watch's attempts after early closes, whether or not those count as failures. Each
    /// costs a check and a watch, so this allows 18 requests in 30 s.
    pub(crate) fn of_early_ends() -> Self {
        let gap = Duration::from_millis(4500);
        Self { gap, burst: 3, longest_wait: gap, rested_at: Time::ZERO }
    }

    /// For the retries of all watches of one client. A server queues a few hundred requests of one
    /// user, and refuses the rest with 429.
    pub fn of_retries() -> Self {
        let (gap, longest_wait) = (Duration::from_millis(5), Duration::from_secs(30));
        Self { gap, burst: 20, longest_wait, rested_at: Time::ZERO }
    }

    /// Whether this many turns could be taken now, with no wait.
    pub fn has_turns(&self, turns: u32, now: Time) -> bool {
        self.rested_at.max(now) + self.gap * turns <= now + self.gap * self.burst
    }

    /// Takes the next turn, which is now or later.
    pub fn next_turn(&mut self, now: Time) -> Time {
        self.take_turns(1, now)
    }

    /// Gives the time of the last.
    pub(crate) fn take_turns(&mut self, turns: u32, now: Time) -> Time {
        let credit = self.gap * self.burst;
        let latest = now + credit + self.longest_wait;
        self.rested_at = (self.rested_at.max(now) + self.gap * turns).min(latest);
        self.rested_at.saturating_sub(credit).max(now)
    }
}

pub(crate) fn between(least: Duration, most: Duration, rng: &mut Rng) -> Duration {
    least + most.saturating_sub(least).mul_f64(rng.f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_a_cap_and_vary_by_their_jitter() {
        let seconds = Duration::from_secs;
        let backoff = Backoff { first: seconds(4), longest: seconds(40), jitter: 0.25 };
        let rng = &mut Rng::with_seed(1);
        for (earlier, least, most) in [(0, 3, 4), (2, 12, 16), (4, 30, 40), (u32::MAX, 30, 40)] {
            let [one, other] = [(); 2].map(|()| backoff.seeded_delay(earlier, rng));
            assert!((seconds(least)..=seconds(most)).contains(&one), "{one:?}");
            assert_ne!(one, other);
        }
    }

    #[test]
    fn a_few_retries_go_at_once_and_a_thousand_take_five_seconds() {
        let mut pace = Pace::of_retries();
        for now in [Time::from_secs(10), Time::from_secs(20)] {
            let waits: Vec<_> =
                (0..1000).map(|_| (pace.next_turn(now) - now).as_millis()).collect();
            assert_eq!([waits[0], waits[19], waits[20], waits[999]], [0, 0, 5, 4900]);
        }
    }
}
