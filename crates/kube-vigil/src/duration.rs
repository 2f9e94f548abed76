//! Durations that read well in a chain.

use std::time::Duration;

use serde::{Serialize, Serializer};

/// As good as for ever, yet safe to add to any instant.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Lets you write `30.seconds()`.
pub trait DurationExt: sealed::Sealed {
    /// This many milliseconds.
    fn milliseconds(self) -> Duration;
    /// This many seconds.
    fn seconds(self) -> Duration;
    /// This many minutes.
    fn minutes(self) -> Duration;
    /// This many hours.
    fn hours(self) -> Duration;
}

impl DurationExt for u64 {
    fn milliseconds(self) -> Duration {
        Duration::from_millis(self)
    }

    fn seconds(self) -> Duration {
        Duration::from_secs(self)
    }

    fn minutes(self) -> Duration {
        self.saturating_mul(60).seconds()
    }

    fn hours(self) -> Duration {
        self.saturating_mul(60).minutes()
    }
}

/// Writes a duration as a number of seconds.
pub(crate) fn as_seconds<S: Serializer>(
    duration: &(impl Copy + Into<Option<Duration>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    (*duration).into().map(|duration| duration.as_secs_f64()).serialize(serializer)
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u64 {}
}
