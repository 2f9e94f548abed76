//! Sets a cache up and waits for its first sync.

use std::{collections::BTreeSet, pin::Pin, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::{
    Cache, Origin, Running, Store,
    ingest::{Ingest, Pipeline},
};
use crate::{
    Error, ErrorKind, Health, Monitor, Object, Result, State,
    engine::{Sink, WatchSpec},
    error::invalid,
    object::{Partial, decode_json, note_partial_reads, to_json},
    selection::namespaces::Namespaces,
    writes,
};

const SYNC_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PROOF: Duration = Duration::from_secs(5);

/// A [`Cache`] being set up. Await it to start the watch and get the cache once it has synced.
///
/// All options of the query apply but `from_version`. An index or a transform that panics ends the
/// cache with [`Aborted`](crate::ErrorKind::Aborted).
#[derive(derive_more::Debug)]
#[must_use = "a cache starts when this is awaited"]
#[debug("CacheBuilder({spec:?}, ..)")]
pub struct CacheBuilder<K> {
    spec: WatchSpec,
    index_names: Vec<String>,
    pipeline: Pipeline<K>,
    sync_timeout: Duration,
}

impl<K> CacheBuilder<K> {
    pub(crate) fn new(mut spec: WatchSpec) -> Self {
        spec.options.settings.may_skip_backlog = true;
        // Only a group with a dot can have CRDs.
        spec.options.settings.awaits_kind = spec.selection.kind.group().contains('.');
        Self {
            spec,
            index_names: Vec::new(),
            pipeline: Pipeline::default(),
            sync_timeout: SYNC_TIMEOUT,
        }
    }
}

impl<K: 'static> CacheBuilder<K> {
    /// See [`Query::across_namespaces`](crate::Query::across_namespaces).
    pub fn across_namespaces(
        mut self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.spec
            .selection
            .narrow(|selection| selection.set_namespaces(Namespaces::fixed(namespaces)?));
        self
    }

    /// Files each object under the keys that `keys_of` gives, for [`Cache::by_index`]. It runs on
    /// the watch's task, after any transform, and must not block.
    pub fn index<I>(
        mut self,
        name: impl Into<String>,
        keys_of: impl Fn(&Object<K>) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        self.index_names.push(name.into());
        let keys_of = move |object: &_| keys_of(object).into_iter().map(Into::into).collect();
        self.pipeline.indexers.push(Box::new(keys_of));
        self
    }

    /// Leaves out `metadata.managedFields`, without decoding anything.
    pub fn drop_managed_fields(mut self) -> Self {
        self.pipeline.drop_managed_fields = true;
        self
    }

    /// Edits each object before it is stored. It runs on the watch's task and must not block.
    ///
    /// An object that does not fit `K` is stored as it came. The name, namespace, UID and version
    /// that the cache goes by are always the server's. An edited object is marked in its
    /// `metadata.selfLink`, so that writing it back is refused.
    pub fn transform(mut self, edit: impl Fn(&mut K) + Send + Sync + 'static) -> Self
    where
        K: Serialize + DeserializeOwned,
    {
        note_partial_reads::<K>();
        self.pipeline.transforms.push(Box::new(move |json| {
            let mut object = decode_json(json)?;
            edit(&mut object);
            let mut edited = to_json(&object)?;
            Partial::Transformed.mark(&mut edited);
            Ok(edited.to_string().into())
        }));
        self
    }

    /// Keeps what [`Object::decode_shared`] decodes, so that each state is decoded once. This
    /// trades memory for the speed of repeated reads.
    pub fn keep_decoded(mut self) -> Self {
        self.pipeline.keep_decoded = true;
        self
    }

    /// How long the first sync may fail without progress before awaiting it fails with the cause.
    /// The default is 30 s. An error that retrying cannot mend fails it at once, but a kind whose
    /// CRD is not installed yet is waited for. Of several namespaces, those that fail are left behind.
    pub fn sync_timeout(mut self, patience: Duration) -> Self {
        self.sync_timeout = patience;
        self
    }

    /// Starts the watch without waiting, so that its notices can be heard while it syncs. Until
    /// [`Cache::synced`] has returned, reads fail and `last_known` may lack objects.
    pub fn start(self) -> Result<Cache<K>> {
        if self.index_names.iter().collect::<BTreeSet<_>>().len() < self.index_names.len() {
            return Err(invalid(format!("two indexes have the same name: {:?}", self.index_names)));
        }
        if self.spec.options.from_version.is_some() {
            return Err(invalid(
                "a cache needs the whole state, so it cannot start from a version",
            ));
        }
        let engine = self.spec.engine()?;
        let monitor = engine.monitor().clone();
        let WatchSpec { client, selection, options } = self.spec;
        let is_verbatim = !options.metadata_only && self.pipeline.transforms.is_empty();
        let (kind, namespaces) = (selection.kind.clone(), selection.namespaces.clone());
        let origin = Origin { client: client.clone(), kind, namespaces, is_verbatim };
        let store = Arc::new(Store::new(origin, selection, monitor.clone(), self.index_names));
        writes::listen(&client, store.origin.kind.clone(), Arc::<Store<K>>::downgrade(&store));
        let cache = Cache { running: Arc::new(Running(store.clone())), is_checked: true };
        let mut ingest = Ingest::new(store, self.pipeline);
        if !monitor.has_members() {
            ingest.join(monitor.namespace().unwrap_or_default(), &monitor);
        }
        engine.start(ingest);
        Ok(cache)
    }
}

impl<K> Cache<K> {
    /// Waits for the first sync of a cache that was [started](CacheBuilder::start), with this
    /// [`sync_timeout`](CacheBuilder::sync_timeout).
    pub async fn synced(&self, patience: Duration) -> Result<()> {
        first_sync(self.monitor(), patience).await
    }
}

async fn first_sync(monitor: &Monitor, patience: Duration) -> Result<()> {
    // Many namespaces can be slow to list though they are empty.
    let (size, mut so_far) = (|health: &Health| health.objects as u64 + health.counters.lists, 0);
    loop {
        let progress =
            monitor.until(|health| monitor.is_underway() || size(health) > so_far + so_far / 8);
        let health = match timeout(patience, progress).await {
            Ok(health) => health?,
            Err(_) => monitor.health(),
        };
        if monitor.is_underway() {
            // A list that took longer than the limit is stale at once, and a probe soon mends that.
            // An event may also have come before the answer to the list's check against etcd.
            let is_settled = |watch: &Monitor, health: &Health| {
                !matches!(watch.state(), State::Stale | State::Syncing)
                    || health.held_back.iter().any(|it| watch.namespace() == Some(it))
            };
            let current = monitor.until(|health| {
                health.state != State::Ended
                    && monitor.watches().iter().all(|it| is_settled(it, health))
            });
            let outcome = timeout(FIRST_PROOF.min(patience), current).await;
            return outcome.unwrap_or(Ok(health)).map(drop);
        }
        if size(&health) <= so_far {
            let what = format!("the cache of {} did not sync in {patience:?}", monitor.subject().0);
            return Err(match health.last_error {
                Some(cause) => cause.context(what),
                None => {
                    Error::new(ErrorKind::Timeout, format!("{what}: the server does not answer"))
                }
            });
        }
        so_far = size(&health);
    }
}

impl<K: 'static> IntoFuture for CacheBuilder<K> {
    type Output = Result<Cache<K>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let patience = self.sync_timeout;
            let cache = self.start()?;
            cache.synced(patience).await?;
            Ok(cache)
        })
    }
}
