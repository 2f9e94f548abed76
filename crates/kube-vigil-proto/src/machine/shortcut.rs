//! When an audit is the quicker way through a barrier, and the server can afford one.
//!
//! A quiet stream reaches a probe only with a bookmark, which takes a second or two. A list of
//! metadata that agrees with the view proves the same state, often in milliseconds.

use std::time::Duration;

use super::audit_schedule::{DUTY_CYCLE, Size};
use crate::{Pace, Time};

/// A list of this many objects costs little more than the request itself.
pub(super) const SMALL_VIEW: u32 = 500;
/// A bookmark takes longer than this. It is also how long such lists may take in one burst.
pub(super) const LONGEST_SHORTCUT: Duration = Duration::from_secs(1);
/// A stream that has just brought an event may well bring another, which makes the list needless.
pub(super) const LULL: Duration = Duration::from_millis(30);

pub(super) struct Shortcut {
    /// A turn is a millisecond of listing.
    pace: Pace,
    per_object: Duration,
    taken_at: Option<Time>,
}

impl Default for Shortcut {
    fn default() -> Self {
        let pace = Pace::new(Duration::from_millis(1) * DUTY_CYCLE, turns(LONGEST_SHORTCUT));
        Self { pace, per_object: Duration::ZERO, taken_at: None }
    }
}

impl Shortcut {
    /// Each barrier gets one try. Without cached reads, etcd would scan all that a selector leaves out.
    pub(super) fn is_open(&self, size: Size, is_selective: bool, asked_at: Time) -> bool {
        let is_small = size.objects <= SMALL_VIEW as usize;
        let is_cheap = size.has_cached_reads || is_small && !is_selective;
        let expected =
            if is_small { Duration::ZERO } else { self.per_object.saturating_mul(count(size)) };
        is_cheap && self.taken_at < Some(asked_at) && self.pace.has_turns(turns(expected), asked_at)
    }

    pub(super) fn take(&mut self, now: Time) {
        self.taken_at = Some(now);
    }

    /// Its list has ended.
    pub(super) fn listed(&mut self, size: Size, took: Duration, now: Time) {
        self.pace.take_turns(turns(took), now);
        self.note_speed(size, took);
    }

    /// A list of the view's metadata takes about this long.
    pub(super) fn note_speed(&mut self, size: Size, took: Duration) {
        self.per_object = took / count(size).max(SMALL_VIEW);
    }
}

/// One page, with room for objects that are new.
pub(super) fn page_size(size: Size) -> u32 {
    count(size).saturating_add(SMALL_VIEW)
}

fn count(size: Size) -> u32 {
    size.objects.try_into().unwrap_or(u32::MAX)
}

fn turns(time: Duration) -> u32 {
    time.as_millis().try_into().unwrap_or(u32::MAX).max(1)
}
