use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How long tests wait for an outcome. It is generous, because a passing test never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `holds` is true: `eventually("a second watch", async || proxy.watches().len() > 1)`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !holds().await {
            sleep(Duration::from_millis(25)).await;
        }
    })
    .await
}

/// Awaits `outcome` for at most [`PATIENCE`].
pub async fn soon<T>(what: &str, outcome: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, outcome)
        .await
        .unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for: {what}"))
}
