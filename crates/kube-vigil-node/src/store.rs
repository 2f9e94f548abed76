//! A cache. Its objects stay here, compressed, until JavaScript reads them.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use kube_vigil::{ApiKind, Cache};
use napi_derive::napi;
use parking_lot::Mutex;
use serde_json::Value;

use crate::{duration, feed::Feed, monitor::Monitor, text, thrown};

#[napi]
pub struct Store {
    kind: ApiKind,
    cache: Cache<Value>,
    /// A cache has several only across chosen namespaces, which JavaScript cannot ask for.
    watch: kube_vigil::Monitor,
}

#[napi]
impl Store {
    pub(crate) fn new(kind: ApiKind, cache: Cache<Value>) -> Self {
        Self { kind, watch: cache.monitors()[0].clone(), cache }
    }

    /// Without a timeout, only an error that retrying cannot mend ends the wait.
    #[napi]
    pub async fn synced(&self, timeout: Option<f64>) -> napi::Result<()> {
        let patience = timeout.map_or(Ok(Duration::MAX), |it| duration("syncTimeout", it))?;
        self.cache.synced(patience).await.map_err(thrown)
    }

    /// The same objects, to be read however old they are.
    #[napi(catch_unwind)]
    pub fn last_known(&self) -> Self {
        Self::new(self.kind.clone(), self.cache.last_known())
    }

    #[napi(catch_unwind)]
    pub fn get(&self, namespace: String, name: String) -> napi::Result<Option<String>> {
        Ok(self.cache.get(&namespace, &name).map_err(thrown)?.as_ref().map(text))
    }

    #[napi(catch_unwind)]
    pub fn list(
        &self,
        namespace: Option<String>,
        label_selector: Option<String>,
    ) -> napi::Result<Vec<String>> {
        let selector = label_selector.unwrap_or_default();
        let objects = match namespace {
            Some(namespace) => self.cache.select_in(&namespace, &selector),
            None => self.cache.select(&selector),
        };
        let objects = objects.map_err(thrown)?;
        Ok(objects.iter().map(text).collect())
    }

    #[napi(catch_unwind)]
    pub fn size(&self) -> napi::Result<f64> {
        Ok(self.cache.len().map_err(thrown)? as f64)
    }

    #[napi(catch_unwind)]
    pub fn ensure_fresh(&self, limit: Option<f64>) -> napi::Result<()> {
        let fresh = match limit {
            Some(limit) => self.cache.fresh_within(duration("the limit", limit)?),
            None => self.cache.fresh(),
        };
        fresh.map(drop).map_err(thrown)
    }

    #[napi]
    pub async fn catch_up(&self, timeout: f64) -> napi::Result<()> {
        self.cache.catch_up(duration("the timeout", timeout)?).await.map_err(thrown)
    }

    #[napi(catch_unwind)]
    pub fn subscribe(&self) -> Feed {
        let reader = Arc::new(Mutex::new(self.cache.subscribe()));
        let observer = Arc::clone(&reader);
        let events = stream::poll_fn(move |cx| reader.lock().poll_next_unpin(cx));
        Feed::new(
            self.kind.clone(),
            self.watch.clone(),
            events,
            Box::new(move || observer.lock().lag()),
        )
    }

    #[napi(catch_unwind)]
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.watch.clone())
    }
}
