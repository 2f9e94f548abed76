//! A cache. Its objects stay here, compressed, until the host language reads them.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::StreamExt;
use kube_vigil::{ApiKind, Cache, JsonPath, Subscription};
use serde_json::Value;

use crate::{
    Event, Feed, Object, Result, Session, error::invalid, feed::Source, json, options::Milliseconds,
};

const SYNC_TIMEOUT: Duration = Duration::from_secs(30);

/// Clones share the objects.
#[derive(Clone, Debug)]
pub struct Store {
    /// For the calls that give no objects.
    pub cache: Cache<Value>,
    kind: ApiKind,
}

/// The objects of one read.
pub struct Found {
    /// In no particular order.
    pub objects: Vec<Object>,
    lists: u64,
}

struct Changes(Subscription<Value>, ApiKind, fn(&Event, &ApiKind) -> String);

impl Session {
    /// Starts a cache, and gives it once it is complete.
    pub async fn cache(&self) -> Result<Store> {
        self.run(async {
            let patience = self.options.sync_timeout.unwrap_or(Milliseconds(SYNC_TIMEOUT)).0;
            let paths =
                self.options.indexes.iter().map(|(name, path)| match JsonPath::parse(path) {
                    Ok(path) => Ok((name, path)),
                    Err(error) => Err(invalid(format!("the index {name:?}: {error}"))),
                });
            let paths = paths.collect::<Result<Vec<_>>>()?;
            let query = self.query(Some(patience)).await?;
            let mut builder = query.cache();
            for (name, path) in paths {
                builder = builder.index(name, move |object| keys_at(&path, object));
            }
            let cache = builder.start()?;
            self.status.follow(cache.monitors()[0].clone());
            cache.synced(patience).await?;
            Ok(Store { cache, kind: query.api_kind().clone() })
        })
        .await
    }

    /// The objects of its cache as `ADDED`, then `SYNCED`, then the changes. A `MODIFIED` may have `old`.
    pub fn subscribe(&self, store: &Store, with_old: bool) -> Arc<Feed> {
        let render = if with_old { json::of_event_with_old } else { json::of_event };
        self.open_feed(Changes(store.cache.subscribe(), store.kind.clone(), render))
    }
}

/// Each text, number or boolean at the path, or in a list there.
fn keys_at(path: &JsonPath, object: &Object) -> Vec<String> {
    let tree = object.view().unwrap_or_default();
    let values = path.find(&tree).into_iter();
    let values =
        values.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let key = |value: &Value| match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    };
    values.filter_map(key).collect()
}

impl Store {
    /// The same store, whose reads give what is there, however old.
    pub fn last_known(&self) -> Self {
        Self { cache: self.cache.last_known(), kind: self.kind.clone() }
    }

    /// Makes one of the cache's reads.
    pub fn find<I: IntoIterator<Item = Object>>(
        &self,
        read: impl FnOnce(&Cache<Value>) -> kube_vigil::Result<I>,
    ) -> Result<Found> {
        let lists = self.cache.health().counters.lists;
        Ok(Found { objects: read(&self.cache)?.into_iter().collect(), lists })
    }
}

impl Found {
    /// A name for each object's state, under which the host can keep what it has parsed. It has the
    /// count of lists in it, because etcd gives versions out again after a restore.
    pub fn states(&self) -> Vec<String> {
        let state = |it: &Object| {
            format!("{} {} {} {}", self.lists, it.resource_version(), it.uid(), it.key())
        };
        self.objects.iter().map(state).collect()
    }
}

impl Source for Changes {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<String>>> {
        let polled = self.0.poll_next_unpin(cx).map_err(Into::into);
        polled.map_ok(|event| self.2(&event, &self.1))
    }

    fn lag(&self) -> Duration {
        self.0.lag()
    }
}
