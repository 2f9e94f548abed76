//! The runtime of relays, proxies and admin connections. Each test's own runtime ends with that
//! test, and may be blocked by it.

use std::sync::LazyLock;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("testkit")
        .enable_all()
        .build()
        .expect("start a runtime")
});

pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    RUNTIME.spawn(task)
}

/// Runs a future that need not be `Send` to its end, even if the caller stops waiting.
pub(crate) async fn run<F: Future<Output: Send + 'static>>(
    make: impl FnOnce() -> F + Send + 'static,
) -> F::Output {
    join(RUNTIME.spawn_blocking(|| RUNTIME.handle().block_on(make()))).await
}

/// Waits for a task, and passes its panic on.
pub(crate) async fn join<T>(task: JoinHandle<T>) -> T {
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
