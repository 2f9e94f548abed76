//! Whether a list comes so slowly that it is worth compressing.
//!
//! Before Kubernetes 1.37 only pages are compressed, to about a tenth. A slow link and a slow server
//! look alike from here, but at such a pace gzip adds little to the server's work.

use std::time::Duration;

/// The verdict waits for both. A smaller list is soon over anyway.
const SAMPLE_BYTES: usize = 1 << 20;
const SAMPLE_TIME: Duration = Duration::from_millis(200);
/// A server compresses over five times as fast.
const SLOW_BYTES_PER_SECOND: f64 = 20e6;
/// Small objects come little faster than this over any link, since the server must encode each.
const SLOW_OBJECTS_PER_SECOND: f64 = 4000.0;

/// The start of one list. Time that we spent on it ourselves does not count.
#[derive(Default)]
pub(super) struct Download {
    bytes: usize,
    objects: u32,
    waited: Duration,
}

impl Download {
    pub(super) fn count_item(&mut self) {
        self.objects = self.objects.saturating_add(1);
    }

    /// Tells whether it has just proven slow. That is judged once, because starting over costs more
    /// the further the list has come.
    pub(super) fn proves_slow(&mut self, bytes: usize, waited: Duration) -> bool {
        if self.is_sampled() {
            return false;
        }
        (self.bytes, self.waited) = (self.bytes + bytes, self.waited + waited);
        let seconds = self.waited.as_secs_f64();
        self.is_sampled()
            && (self.bytes as f64) < SLOW_BYTES_PER_SECOND * seconds
            && f64::from(self.objects) < SLOW_OBJECTS_PER_SECOND * seconds
    }

    fn is_sampled(&self) -> bool {
        self.bytes >= SAMPLE_BYTES && self.waited >= SAMPLE_TIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many objects a list proves slow.
    fn verdicts(size: usize, gap_in_micros: impl Fn(u32) -> u64) -> Vec<u32> {
        let mut download = Download::default();
        let mut is_slow = |number: &u32| {
            download.count_item();
            download.proves_slow(size, Duration::from_micros(gap_in_micros(*number)))
        };
        (1..=20_000).filter(|number| is_slow(number)).collect()
    }

    #[test]
    fn large_objects_on_a_slow_link_prove_it_once_and_early() {
        assert_eq!(verdicts(7000, |_| 560), [358]);
        assert_eq!(verdicts(7000, |_| 56_000), [150]);
    }

    #[test]
    fn a_fast_link_small_objects_and_a_late_slowdown_prove_nothing() {
        assert_eq!(verdicts(7000, |_| 300), [0; 0]);
        assert_eq!(verdicts(1000, |_| 150), [0; 0]);
        assert_eq!(verdicts(7000, |number| if number < 5000 { 100 } else { 5000 }), [0; 0]);
    }
}
