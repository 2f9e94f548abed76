//! How long a wait bears with objects that are not ready.

use std::time::Duration;

use super::verdict::Finding;

const STUCK_AFTER: Duration = Duration::from_secs(60);
/// By default that gives ten minutes, as a Deployment's progress deadline does.
const STANDSTILL_FACTOR: u32 = 10;
/// How long a controller gets to take back a failure that may be of an earlier spec.
const FAILURE_GRACE: Duration = Duration::from_secs(3);

/// Each limit is `None` for never.
#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    /// For one object with something wrong.
    pub(super) trouble: Option<Duration>,
    /// For a wait in which all that is left needs someone to act.
    pub(crate) neglect: Option<Duration>,
    /// For a wait in which nothing changes, and nothing says that it is busy.
    standstill: Option<Duration>,
}

impl Limits {
    /// A wait in which nothing happens need not be in trouble: a file may yet be applied, and an
    /// operator may be slow. So if the user has given a timeout, that says how long to wait for them.
    pub(crate) fn new(stuck_after: Option<Duration>, timeout: Option<Duration>) -> Self {
        let limit = stuck_after.unwrap_or(STUCK_AFTER);
        if limit.is_zero() {
            return Self::default();
        }
        Self {
            trouble: Some(limit),
            neglect: (timeout.is_none() || stuck_after.is_some()).then_some(limit),
            standstill: timeout.is_none().then(|| limit * STANDSTILL_FACTOR),
        }
    }

    /// How long one object may stay like this, whatever the others do.
    pub(super) fn with_object(&self, finding: &Finding) -> Option<Duration> {
        match finding {
            Finding::Failing(_) => Some(FAILURE_GRACE),
            Finding::Troubled(_) | Finding::UnknownStatus(_) => self.trouble,
            _ => None,
        }
    }

    /// How long the whole wait may stand still with an object like this. The most patient counts,
    /// since the operator that one object waits for may be another.
    pub(super) fn with_standstill(&self, finding: &Finding) -> Option<Duration> {
        match finding {
            Finding::Unattended(_) | Finding::OtherRevision(_) => self.neglect,
            Finding::Lacking(_) | Finding::OldStatus(_) | Finding::Open(_) => self.standstill,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_busy_is_waited_for_without_end_and_a_timeout_outranks_the_defaults() {
        let findings = [Finding::Unmet, Finding::Lacking, Finding::Unattended, Finding::Troubled];
        for (stuck_after, timeout, expected) in [
            (None, None, [None, Some(600), Some(60), Some(60)]),
            (None, Some(9000), [None, None, None, Some(60)]),
            (Some(5), Some(9000), [None, None, Some(5), Some(5)]),
            (Some(0), None, [None; 4]),
        ] {
            let limits =
                Limits::new(stuck_after.map(Duration::from_secs), timeout.map(Duration::from_secs));
            let limit = |it: Finding| limits.with_object(&it).or(limits.with_standstill(&it));
            assert_eq!(
                findings.map(|it| limit(it(String::new())).map(|it| it.as_secs())),
                expected
            );
        }
    }
}
