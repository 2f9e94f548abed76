//! The cluster in memory, as a test holds it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Feed, Write, server::Server};
use crate::{ApiKind, Client, ClientBuilder, Kind, Result, error::invalid};

/// Stores objects of any kind in memory, and serves them to its [client](Self::client). Clones
/// share it.
///
/// It keeps UIDs, versions, generations and finalizers as a server does, and takes every kind to
/// have a status subresource. It knows no schema and runs no controller:
///
/// - Nothing is validated or defaulted, and a deleted owner's children stay.
/// - An apply replaces lists whole, and never conflicts with another field manager.
/// - An apply does not remove what an earlier `stringData` has set.
/// - A namespace need not exist, propagation is ignored, and a pod gets no grace period.
/// - An object that was written with no status has none. Any field can be selected by, and nothing
///   is converted between API versions.
/// - Discovery, logs, exec, and strategic patches with lists fail with an error that says so.
#[derive(Clone, derive_more::Debug)]
#[debug("Cluster {{ .. }}")]
pub struct Cluster {
    client: Client,
    pub(super) server: Arc<Mutex<Server>>,
}

impl Cluster {
    /// An empty cluster. It fails unless tokio's clock is paused, as by
    /// `#[tokio::test(start_paused = true)]`.
    pub async fn start() -> Result<Self> {
        if !is_clock_paused() {
            return Err(invalid(
                "a cluster in memory needs a paused clock: use #[tokio::test(start_paused = true)]",
            ));
        }
        let server = Arc::<Mutex<Server>>::default();
        let shared = Arc::clone(&server);
        let responder = Box::new(move |request| shared.lock().respond(request));
        Ok(Self { client: ClientBuilder::build_in_memory(responder).await?, server })
    }

    /// The client to give to the code under test. Its default namespace is `default`.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The test's own hand on the objects of the kind that `K` stands for.
    pub fn feed<K: Kind>(&self) -> Feed<K> {
        Feed::new(self.clone(), self.client.kind())
    }

    /// The same for a kind that is named at run time.
    pub fn dynamic_feed(&self, kind: ApiKind) -> Feed<serde_json::Value> {
        Feed::new(self.clone(), self.client.dynamic(kind))
    }

    /// Returns once every task has done all that it can without waiting: caches are current, and
    /// handlers and reconcilers have been called. It takes a millisecond of the paused clock.
    ///
    /// To let a retry, a debounce or a requeue come due, call `tokio::time::sleep`.
    pub async fn settle(&self) {
        // A paused clock moves only when no task can run.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    /// The client's writes since the last call, oldest first. A feed's changes are not among them.
    pub fn take_writes(&self) -> Vec<Write> {
        self.server.lock().take_writes()
    }
}

/// tokio does not tell, so this looks whether its clock follows the real one.
fn is_clock_paused() -> bool {
    let before = Instant::now();
    std::thread::sleep(Duration::from_micros(1));
    Instant::now() == before
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_cache_is_stale_after_a_suspension_and_soon_current_again() {
        let secrets = Cluster::start().await.unwrap().feed::<Secret>();
        let cache = secrets.query().cache().await.unwrap();
        crate::clock::suspend(Duration::from_secs(3600));
        assert_eq!(cache.len().unwrap_err().kind(), crate::ErrorKind::Stale);
        assert!(cache.health().age() >= Some(Duration::from_secs(3600)));
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert_eq!(cache.len().unwrap(), 0);
    }
}
