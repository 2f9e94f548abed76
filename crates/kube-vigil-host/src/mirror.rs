//! The objects as the program has taken them, for the stand-ins of other libraries' watchers.

use std::sync::Arc;

use kube_vigil::{ObjectKey, Query, Watch};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{Event, Feed, Result, Session, callbacks::Callbacks, to_json};

/// It outlives sessions, so that a restart goes on where the program has stopped. Clones share it.
#[derive(Clone, Default)]
pub struct Mirror(Arc<Mutex<kube_vigil::Mirror<Value>>>);

impl Mirror {
    /// One object's JSON.
    pub fn get(&self, namespace: &str, name: &str) -> Option<String> {
        self.0.lock().find(&ObjectKey::new(namespace, name)).map(to_json)
    }

    /// The JSON of each object, by namespace and name.
    pub fn list(&self) -> Vec<String> {
        self.0.lock().objects().map(to_json).collect()
    }

    /// The resourceVersion up to which it has every change.
    pub fn version(&self) -> Option<String> {
        self.0.lock().version()
    }

    pub(crate) fn apply(&self, event: Event) -> Event {
        self.0.lock().apply(event)
    }
}

impl Session {
    /// Gives a `CALL` for every event, in order for each name and concurrently across names. A call
    /// that has failed comes again, unless the object changes first.
    ///
    /// `LISTED` says that `mirror` holds a whole list, whose calls follow. `SYNCED` says that each
    /// call of the first list has been tried.
    pub async fn call_back(&self, mirror: &Mirror) -> Result<Arc<Feed>> {
        self.run(async {
            let query = self.query(None).await?.retry_refusals().relist_if_expired();
            let (watch, delay) = (self.watch_for(&query, mirror)?, self.options.retry_delay);
            self.status.follow(watch.monitor());
            let kind = query.api_kind().clone();
            Ok(self.open_feed(Callbacks::new(watch, mirror.clone(), kind, delay.map(|it| it.0))))
        })
        .await
    }

    pub(crate) fn watch_for(&self, query: &Query<Value>, mirror: &Mirror) -> Result<Watch<Value>> {
        let mut mirror = mirror.0.lock();
        // A later session may have the mirror by now.
        self.check_open()?;
        Ok(query.watch_for(&mut mirror))
    }
}
