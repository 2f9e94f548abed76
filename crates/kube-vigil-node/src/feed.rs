//! Events, which JavaScript pulls in batches. Nothing is pushed, so a blocked event loop is backpressure.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream::BoxStream};
use kube_vigil::{ApiKind, Event};
use napi_derive::napi;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Object, monitor::Monitor, text};

/// Parsing this many pods holds the event loop for a few milliseconds.
const BATCH: usize = 32;

type Item = kube_vigil::Result<Event<Value>>;

/// How long events have waited for a cache's subscriber. The watch's health does not know that.
type Lag = Box<dyn Fn() -> Duration + Send + Sync>;

#[napi]
pub struct Feed {
    kind: ApiKind,
    monitor: kube_vigil::Monitor,
    batches: Mutex<BoxStream<'static, Vec<Item>>>,
    lag: Lag,
    finishing: CancellationToken,
}

#[napi]
impl Feed {
    pub(crate) fn new(
        kind: ApiKind,
        monitor: kube_vigil::Monitor,
        events: impl Stream<Item = Item> + Send + 'static,
        lag: Lag,
    ) -> Self {
        Self {
            kind,
            monitor,
            batches: Mutex::new(events.ready_chunks(BATCH).boxed()),
            lag,
            finishing: CancellationToken::new(),
        }
    }

    /// The JSON of each event that waits, at least one. None after the end.
    #[napi]
    pub async fn next(&self) -> Option<Vec<String>> {
        let mut batches = self.batches.lock().await;
        let batch = tokio::select! {
            biased;
            batch = batches.next() => batch?,
            () = self.finishing.cancelled() => return None,
        };
        Some(batch.into_iter().filter_map(|item| self.render(item)).collect())
    }

    /// Has it end as soon as no event waits.
    #[napi(catch_unwind)]
    pub fn finish(&self) {
        self.finishing.cancel();
    }

    #[napi(catch_unwind)]
    pub fn lag_seconds(&self) -> f64 {
        (self.lag)().as_secs_f64()
    }

    #[napi(catch_unwind)]
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.monitor.clone())
    }

    fn render(&self, item: Item) -> Option<String> {
        let change = |word: &str, object: &Object| {
            format!(r#"{{"type":"{word}","object":{}}}"#, text(object))
        };
        Some(match item {
            Ok(Event::Added { object, .. }) => change("ADDED", &object),
            Ok(Event::Modified { object, .. }) => change("MODIFIED", &object),
            Ok(Event::Deleted { id, last, inferred, .. }) => {
                let object = last.as_ref().map_or_else(|| self.outline(&id).to_string(), text);
                format!(r#"{{"type":"DELETED","inferred":{inferred},"object":{object}}}"#)
            }
            Ok(Event::Synced) => json!({"type": "SYNCED"}).to_string(),
            // Only a subscriber that asks for resyncs has other events.
            Ok(_) => return None,
            Err(error) => json!({"type": "ERROR", "error": error}).to_string(),
        })
    }

    /// A plain watch keeps no bodies, so this is all that it knows of an object that a list lacks.
    fn outline(&self, id: &kube_vigil::ObjectId) -> Value {
        let mut metadata =
            json!({"name": id.name(), "uid": id.uid(), "resourceVersion": id.resource_version()});
        if let Some(namespace) = id.namespace() {
            metadata["namespace"] = namespace.into();
        }
        json!({"apiVersion": self.kind.api_version(), "kind": self.kind.kind(), "metadata": metadata})
    }
}
