//! Gives memory back to the system after a cache has shrunk.

use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};

const WORTH_RETURNING: usize = 2 << 20;
/// Lets a run of deletions end, and subscribers drop what they were told about.
const DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Reclaimer {
    /// The most bytes held since memory was last returned.
    peak: usize,
    /// With the bytes that were held when it was set.
    timer: Option<(Pin<Box<Sleep>>, usize)>,
}

impl Reclaimer {
    /// Call whenever `bytes` may have changed, and when woken.
    pub(super) fn poll(&mut self, bytes: usize, cx: &mut Context<'_>) {
        if self.is_due(bytes, cx) {
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            tokio::task::spawn_blocking(|| malloc_trim(0));
        }
    }

    fn is_due(&mut self, bytes: usize, cx: &mut Context<'_>) -> bool {
        self.peak = self.peak.max(bytes);
        if self.peak - bytes < WORTH_RETURNING.max(self.peak / 2) {
            self.timer = None;
            return false;
        }
        self.timer.take_if(|(_, then)| bytes < *then - *then / 8);
        let (timer, _) = self.timer.get_or_insert_with(|| (Box::pin(sleep(DELAY)), bytes));
        let is_due = timer.as_mut().poll(cx).is_ready();
        if is_due {
            *self = Self { peak: bytes, timer: None };
        }
        is_due
    }
}

// By itself glibc returns only the end of its heap, so an emptied cache would keep all of its
// memory in place of a sixth. The function takes no pointer, and any thread may call it at any time.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// The steps, a tenth of a second apart, at which memory is returned.
    async fn returns(kibibytes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let (mut reclaimer, mut steps) = (Reclaimer::default(), Vec::new());
        for (step, size) in kibibytes.into_iter().enumerate() {
            if reclaimer.is_due(size << 10, &mut Context::from_waker(Waker::noop())) {
                steps.push(step);
            }
            sleep(Duration::from_millis(100)).await;
        }
        steps
    }

    #[tokio::test(start_paused = true)]
    async fn memory_is_returned_once_after_the_deletions_end() {
        let shrinking = (0..=10).rev().map(|step| step * 1024);
        assert_eq!(returns(shrinking.chain([0; 30])).await, [15]);
    }

    #[tokio::test(start_paused = true)]
    async fn churn_and_small_caches_leave_the_allocator_alone() {
        for (most, least) in [(100_000, 60_000), (2_000, 0)] {
            let sizes = [[most; 10], [least; 10]].concat().repeat(3);
            assert_eq!(returns(sizes).await, [0; 0]);
        }
    }
}
