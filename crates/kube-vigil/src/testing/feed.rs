//! A test's hand on the objects of one kind.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use super::{
    Cluster,
    collection::Collection,
    reads::cut_off,
    values::{name_of, to_object},
};
use crate::{
    Error, ErrorKind, Health, Monitor, Object, ObjectKey, Query, Result, State, engine::Started,
    error::invalid, object::to_json,
};

/// How long a watch may take to change its state, beyond its own limit.
const PATIENCE: Duration = Duration::from_secs(3600);

/// Changes the objects of one kind in a [`Cluster`], as another client or a controller would.
///
/// Each change [settles](Cluster::settle) before it returns, so an assertion can follow at once.
///
/// It fails if the code under test writes one object 1,000 times with no time between, as a
/// reconciler that triggers itself does.
#[derive(derive_more::Debug)]
#[debug("Feed({:?})", query.api_kind())]
pub struct Feed<K> {
    cluster: Cluster,
    query: Query<K>,
}

impl<K> Feed<K> {
    pub(super) fn new(cluster: Cluster, query: Query<K>) -> Self {
        Self { cluster, query }
    }

    /// A query on this kind, for a [`cache`](Query::cache), a [`watch`](Query::watch) or a
    /// [handler](Query::watch_with).
    pub fn query(&self) -> Query<K> {
        self.query.clone()
    }

    /// Creates the object or replaces all of it, the status included, and gives what is stored.
    ///
    /// `fields` is a `K`, or anything that serializes to a part of one. It needs a
    /// `metadata.name`. Where the kind needs a namespace, the default is `default`. A `generation`
    /// or a `deletionTimestamp` is taken as given, and otherwise kept as a server would.
    pub async fn put(&self, fields: impl Serialize) -> Result<Object<K>> {
        let (mut object, kind) = (to_json(&fields)?, self.query.api_kind());
        let namespace = object["metadata"]["namespace"].as_str().filter(|it| !it.is_empty());
        let namespace = if kind.is_namespaced() { namespace.unwrap_or("default") } else { "" };
        let key = ObjectKey::new(namespace, name_of(&object)?);
        if object["kind"].as_str().is_some_and(|theirs| theirs != kind.kind()) {
            return Err(invalid(format!("{key} is a {}, not a {}", object["kind"], kind.kind())));
        }
        (object["apiVersion"], object["kind"]) = (kind.api_version().into(), kind.kind().into());
        self.store(&key, object).await
    }

    /// Changes a part of the object with a JSON Merge Patch, and gives what is stored.
    pub async fn patch(&self, key: &ObjectKey, fields: impl Serialize) -> Result<Object<K>> {
        let mut object = self.stored(key).ok_or_else(|| self.missing(key))?;
        json_patch::merge(&mut object, &to_json(&fields)?);
        self.store(key, object).await
    }

    /// Deletes the object. While it has finalizers, it is only marked as being deleted.
    pub async fn delete(&self, key: &ObjectKey) -> Result<()> {
        self.with_collection(|it| it.delete(key, false)).ok_or_else(|| self.missing(key))?;
        self.settle().await
    }

    /// The object as it is stored now, whatever the caches show.
    pub fn get(&self, key: &ObjectKey) -> Option<Object<K>> {
        to_object(&self.stored(key)?).ok()
    }

    /// Makes lists and watches of this kind fail, and lets the clock run until every watch of it
    /// that had synced is stale. Gets, writes and other kinds work as before.
    pub async fn go_stale(&self) -> Result<()> {
        let error = cut_off(&self.query.api_kind().resource());
        self.with_collection(|collection| {
            collection.is_cut_off = true;
            collection.break_streams(&error);
        });
        self.until_all(State::Stale, |health| !health.synced).await
    }

    /// Ends [`go_stale`](Self::go_stale), and lets the clock run until every watch of this kind is
    /// live. The watches have then delivered what changed in between, and reconcilers have gone on.
    pub async fn go_live(&self) -> Result<()> {
        self.with_collection(|collection| collection.is_cut_off = false);
        self.until_all(State::Live, |_| false).await?;
        self.settle().await
    }

    /// The client's next write to this kind fails with `error`, and changes nothing. After a 429
    /// the client sends it again by itself.
    pub fn fail_next_write(&self, error: Error) {
        self.with_collection(|collection| collection.next_write_fails_with = Some(error));
    }

    async fn store(&self, key: &ObjectKey, object: Value) -> Result<Object<K>> {
        let stored = self.with_collection(|collection| collection.store(key, object, false))?;
        self.settle().await?;
        to_object(&stored)
    }

    async fn until_all(&self, state: State, is_excused: fn(&Health) -> bool) -> Result<()> {
        // A task that was just spawned gets to start its watches.
        self.cluster.settle().await;
        for monitor in self.monitors() {
            let limit = monitor.health().max_staleness.saturating_add(PATIENCE);
            let reached = monitor.until(|health| health.state == state || is_excused(health));
            // The inner error says that the watch has ended, which its own consumer hears of.
            if timeout(limit, reached).await.is_err() {
                let (resource, health) = (monitor.subject().0, monitor.health());
                let message =
                    format!("a watch of {resource} does not turn {state}: it is {health}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
        self.cluster.settle().await;
        Ok(())
    }

    async fn settle(&self) -> Result<()> {
        self.cluster.settle().await;
        self.cluster.server.lock().writer.endless_loop.take().map_or(Ok(()), Err)
    }

    fn monitors(&self) -> Vec<Monitor> {
        let resource = self.query.api_kind().resource();
        let mut monitors = self.cluster.client().extension::<Started>().0.lock().clone();
        monitors.retain(|monitor| monitor.subject().0 == resource);
        monitors
    }

    fn stored(&self, key: &ObjectKey) -> Option<Value> {
        self.with_collection(|collection| collection.get(key).cloned())
    }

    fn with_collection<T>(&self, action: impl FnOnce(&mut Collection) -> T) -> T {
        action(self.cluster.server.lock().collection(&self.query.api_kind().resource()))
    }

    fn missing(&self, key: &ObjectKey) -> Error {
        invalid(format!("the cluster in memory has no {} {key}", self.query.api_kind().kind()))
    }
}

impl<K> Clone for Feed<K> {
    fn clone(&self) -> Self {
        Self::new(self.cluster.clone(), self.query())
    }
}
