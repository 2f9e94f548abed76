use crate::{Admin, admin, background, configmap, eventually, pod};
use serde_json::Value;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

const NAMES: u8 = 8;

/// Creates, updates, deletes and re-creates a few objects in the background, through server outages.
pub struct Writer {
    writes: Arc<AtomicUsize>,
    task: JoinHandle<()>,
    stop: DropGuard,
}

impl Writer {
    /// Writes to the ConfigMaps of `namespace` about 40 times a second.
    pub fn configmaps(admin: &Admin, namespace: &str) -> Self {
        Self::start(
            admin,
            &crate::path("configmaps", namespace),
            Duration::from_millis(20),
            |name| configmap(name, "1"),
        )
    }

    /// Writes to the pods of `namespace` about 40 times a second.
    pub fn pods(admin: &Admin, namespace: &str) -> Self {
        Self::start(admin, &crate::path("pods", namespace), Duration::from_millis(20), pod)
    }

    /// Writes to `collection` with `pause` between writes. `build` makes an object from a name.
    pub fn start(
        admin: &Admin,
        collection: &str,
        pause: Duration,
        build: impl Fn(&str) -> Value + Send + 'static,
    ) -> Self {
        let (admin, collection) = (admin.clone(), collection.to_owned());
        let (stop, writes) = (CancellationToken::new(), Arc::new(AtomicUsize::new(0)));
        let (stopped, count) = (stop.clone(), writes.clone());
        let task = background::spawn(async move {
            let mut random = fastrand::Rng::with_seed(1);
            while !stopped.is_cancelled() {
                let name = format!("churn-{}", random.u8(..NAMES));
                let object = format!("{collection}/{name}");
                let mut answer = match random.u8(..4) {
                    0 => admin.send("DELETE", &object, None).await,
                    _ => admin.send("PATCH", &object, Some(&admin::touch())).await,
                };
                if answer.as_ref().is_ok_and(|answer| answer.code == 404) {
                    let body = build(&name);
                    answer = admin.send("POST", &collection, Some(&body)).await;
                }
                if answer.is_ok_and(|answer| answer.code < 300) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
                stopped.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
        });
        Self { writes, task, stop: stop.drop_guard() }
    }

    /// The writes that succeeded so far.
    pub fn writes(&self) -> usize {
        self.writes.load(Ordering::Relaxed)
    }

    /// Waits for `count` more writes.
    pub async fn advance(&self, count: usize) {
        let target = self.writes() + count;
        eventually("the writer to write", async || self.writes() >= target).await;
    }

    /// Waits until the last write has been answered, and returns the number of writes.
    pub async fn stop(self) -> usize {
        drop(self.stop);
        background::join(self.task).await;
        self.writes.load(Ordering::Relaxed)
    }
}
