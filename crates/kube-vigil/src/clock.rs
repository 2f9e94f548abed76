//! A clock that counts the time that the machine is suspended, for ages and the terms of Leases.
//!
//! tokio's clock stops then, so a laptop would wake with a day-old view that looks fresh. This one is
//! tokio's plus the time that was slept, so a test can still pause it.

use std::{
    ops::{Add, Sub},
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

/// Suspensions are counted in such steps, so that the noise between two clocks counts for nothing.
const STEP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(tokio::time::Instant);

impl Instant {
    pub(crate) fn now() -> Self {
        Self(tokio::time::Instant::now() + suspended())
    }

    pub(crate) fn elapsed(self) -> Duration {
        Self::now() - self
    }

    /// The deadline for a timer. It comes late if the machine is suspended meanwhile.
    pub(crate) fn for_timer(self) -> tokio::time::Instant {
        self.0.checked_sub(suspended()).unwrap_or_else(tokio::time::Instant::now)
    }
}

impl Default for Instant {
    fn default() -> Self {
        Self::now()
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

/// Zero if the other is later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_duration_since(earlier.0)
    }
}

#[cfg(feature = "reconcile")]
pub(crate) fn sleep_until(deadline: Instant) -> tokio::time::Sleep {
    tokio::time::sleep_until(deadline.for_timer())
}

/// Since this was first called.
fn suspended() -> Duration {
    // The clocks are read in the order in which a delay between them makes the result too low.
    static START: LazyLock<(std::time::Instant, boot_time::Instant)> =
        LazyLock::new(|| (std::time::Instant::now(), boot_time::Instant::now()));
    static STEPS: AtomicU64 = AtomicU64::new(0);
    let (awake, all) = &*START;
    let slept = all.elapsed().saturating_sub(awake.elapsed());
    let steps = slept.as_millis() as u64 / STEP.as_millis() as u64;
    let known = STEPS.load(Ordering::Relaxed);
    if steps > known {
        STEPS.fetch_max(steps, Ordering::Relaxed);
    }
    let total = Duration::from_millis(steps.max(known) * STEP.as_millis() as u64);
    #[cfg(test)]
    let total = total + PRETENDED.get();
    total
}

#[cfg(test)]
thread_local! {
    static PRETENDED: std::cell::Cell<Duration> = const { std::cell::Cell::new(Duration::ZERO) };
}

/// This thread then sees what it would after a suspension: tokio's clock has not moved.
#[cfg(test)]
pub(crate) fn suspend(time: Duration) {
    PRETENDED.set(PRETENDED.get() + time);
}
