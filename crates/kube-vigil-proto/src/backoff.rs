//! How long to wait before the next attempt.

use std::time::Duration;

use fastrand::Rng;

use crate::{Failure, Time};

/// With half of each delay as jitter, 30 s of failures allow nine attempts at most.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LINK_CAP: Duration = Duration::from_secs(10);
const SERVER_ERROR_CAP: Duration = Duration::from_secs(30);
const PERMANENT_ERROR_CAP: Duration = Duration::from_secs(60);

/// The two streaks grow apart: a server that is back after a long outage, and refuses a request
/// or two while it warms up, must not be left waiting for the longer cap.
#[derive(Default)]
pub(crate) struct Backoff {
    link_failures: u32,
    server_errors: u32,
}

impl Backoff {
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
        let doubled = |base: Duration, times: u32| base * (1 << times.min(16));
        let delay = match chosen {
            Some(least) => {
                let longest = doubled(least * 5 / 4, streak - 1).min(cap.max(least * 5 / 4));
                between(least.max(longest / 2), longest, rng)
            }
            None if self.failures() == 1 => Duration::ZERO,
            None => {
                let longest = doubled(FIRST_DELAY, streak.saturating_sub(2)).min(cap);
                between(longest / 2, longest, rng)
            }
        };
        failure.retry_after().map_or(delay, |asked| delay.max(between(asked, asked * 6 / 5, rng)))
    }
}

/// Spaces the attempts that follow early closes, whether or not those count as failures.
#[derive(Default)]
pub(crate) struct Pace {
    rested_at: Time,
}

impl Pace {
    /// Each attempt costs a check and a watch, so these allow 18 requests in 30 s.
    const GAP: Duration = Duration::from_millis(4500);
    const BURST: u32 = 3;

    pub(crate) fn next_turn(&mut self, now: Time) -> Time {
        let credit = Self::GAP * Self::BURST;
        self.rested_at = self.rested_at.clamp(now, now + credit) + Self::GAP;
        self.rested_at.saturating_sub(credit).max(now)
    }
}

pub(crate) fn between(least: Duration, most: Duration, rng: &mut Rng) -> Duration {
    least + most.saturating_sub(least).mul_f64(rng.f64())
}
