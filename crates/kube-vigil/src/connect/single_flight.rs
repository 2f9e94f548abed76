//! Work that concurrent callers share.

use futures_util::future::{BoxFuture, FutureExt, Shared, WeakShared};
use parking_lot::Mutex;

/// At most one run at a time. Any caller drives it, and it is cancelled when the last one leaves.
pub(super) struct SingleFlight<T>(Mutex<Option<WeakShared<BoxFuture<'static, T>>>>);

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// The run under way, which goes on for as long as this is held and polled.
    pub(super) fn under_way(&self) -> Option<Shared<BoxFuture<'static, T>>> {
        self.0.lock().as_ref().and_then(WeakShared::upgrade).filter(|run| run.peek().is_none())
    }

    /// The outcome of the run under way, or else of `work`.
    pub(super) async fn join(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        let run = {
            let mut slot = self.0.lock();
            let running = slot.as_ref().and_then(WeakShared::upgrade);
            running.filter(|run| run.peek().is_none()).unwrap_or_else(|| {
                let run = work.boxed().shared();
                *slot = run.downgrade();
                run
            })
        };
        run.await
    }
}
