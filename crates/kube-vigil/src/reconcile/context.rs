//! What a call is given beside its object.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{events::Recorder, owner::with_owner};
use crate::{
    Client, Object, OwnerReference, Result,
    amend::{Stored, amend},
    cache::Origin,
    call::{Call, unless_missing},
    error::invalid,
    lease::TermClock,
    object::{decode_json, to_json},
    selection::path,
    writes::OwnWrites,
};

/// The client, and helpers that act for the object of one call.
#[derive(Clone, derive_more::Debug)]
#[debug("Context({:?}, ..)", _0.object.id())]
pub struct Context(Arc<Shared>);

/// What all calls of one reconciler share.
pub(super) struct Surroundings {
    pub(super) origin: Arc<Origin>,
    pub(super) cache: Arc<dyn OwnWrites>,
    pub(super) recorder: Recorder,
    pub(super) stop: CancellationToken,
}

struct Shared {
    reconciler: Arc<Surroundings>,
    object: Object<()>,
    failures: u32,
    /// A context may outlive its call, so it must not keep the term itself.
    term: Option<TermClock>,
    wrote_elsewhere: AtomicBool,
}

impl Context {
    pub(super) fn new(
        reconciler: Arc<Surroundings>,
        object: Object<()>,
        failures: u32,
        term: Option<TermClock>,
    ) -> Self {
        let wrote_elsewhere = AtomicBool::new(false);
        Self(Arc::new(Shared { reconciler, object, failures, term, wrote_elsewhere }))
    }

    /// The client that the object's cache came from.
    pub fn client(&self) -> &Client {
        &self.0.reconciler.origin.client
    }

    /// How many calls for this object have just failed in a row.
    pub fn failures(&self) -> u32 {
        self.0.failures
    }

    /// Says that this call writes by other means than the caches' own client, as with another
    /// client or another program. The object's next call then waits for every cache to
    /// [catch up](crate::Cache::catch_up). Call it before the write.
    pub fn writes_elsewhere(&self) {
        self.0.wrote_elsewhere.store(true, Ordering::Relaxed);
    }

    pub(super) fn object(&self) -> &Object<()> {
        &self.0.object
    }

    pub(super) fn wrote_elsewhere(&self) -> bool {
        self.0.wrote_elsewhere.load(Ordering::Relaxed)
    }

    /// Makes the object the controlling owner of `child`, which is yet to be written. Kubernetes
    /// then deletes the child with it, and [`owns`](super::Reconciler::owns) finds it.
    ///
    /// A child with no namespace gets the owner's. It fails if the child is in another namespace,
    /// or names another controller. A cluster-scoped child cannot have an owner in a namespace: that
    /// fails here for a built-in kind, and otherwise at the write. What is stored under the child's name is not looked at.
    pub fn set_owner<T: Serialize + DeserializeOwned>(&self, child: &mut T) -> Result<()> {
        let (origin, object) = (&self.0.reconciler.origin, &self.0.object);
        let ours = OwnerReference {
            api_version: origin.kind.api_version().into(),
            kind: origin.kind.kind().into(),
            name: object.name().into(),
            uid: object.uid().into(),
            controller: true,
            block_owner_deletion: true,
        };
        let owned = with_owner(to_json(child)?, &ours, object.namespace())?;
        let typed: T = decode_json(owned.to_string().as_bytes())?;
        let owners = &to_json(&typed)?["metadata"]["ownerReferences"];
        if !owners.as_array().into_iter().flatten().any(|owner| owner["uid"] == ours.uid) {
            return Err(invalid(
                "the child's type has no metadata.ownerReferences: add that field",
            ));
        }
        *child = typed;
        Ok(())
    }

    /// Records an Event of the type `Normal` for the object, which `kubectl describe` shows. The
    /// reason is one word, such as `Published`. It needs the rights to create and patch `events`.
    ///
    /// It never waits or fails. Events are written one at a time, and a thousand can wait. One that cannot be written is dropped, which the log tells. A
    /// repeat raises the count of the first, and from the tenth message on, those of one reason are
    /// combined. An object gets 25 writes of each type at once, and then one every 5 minutes.
    pub fn normal_event(&self, reason: &str, message: &str) {
        self.0.reconciler.recorder.record(self.0.object.id(), "Normal", reason, message);
    }

    /// Like [`normal_event`](Self::normal_event), for the type `Warning`.
    pub fn warning_event(&self, reason: &str, message: &str) {
        self.0.reconciler.recorder.record(self.0.object.id(), "Warning", reason, message);
    }

    /// Completes when the call should come to an end: the reconciler is stopping, its shard is to
    /// move, or its term will end within a few seconds unless the Lease can be renewed. A term that
    /// is lost at once, as to a stale cache, cancels the call with no such notice.
    ///
    /// ```
    /// # use kube_vigil::{DurationExt, reconcile::{Context, Next}};
    /// # async fn migrate() {}
    /// # async fn example(cx: Context) -> Next {
    /// tokio::select! {
    ///     () = migrate() => Next::done(),
    ///     () = cx.ending() => Next::after(1.seconds()),
    /// }
    /// # }
    /// ```
    pub async fn ending(&self) {
        let term_ending = async {
            let Some(term) = &self.0.term else { return pending().await };
            term.ending().await;
        };
        self.0.reconciler.stop.run_until_cancelled(term_ending).await;
    }

    /// Whether [`ending`](Self::ending) would complete now.
    pub fn is_ending(&self) -> bool {
        self.0.reconciler.stop.is_cancelled()
            || self.0.term.as_ref().is_some_and(TermClock::is_ending)
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.0.reconciler.origin
    }

    /// The cache then gets an event, be it of this write or of one that made it needless.
    pub(super) async fn add_finalizer(&self, name: &str) -> Result<()> {
        let stored = self.amend("", |stored| stored.finalizer_patch(name, true)).await?;
        match stored.filter(|stored| stored.metadata.uid == self.0.object.uid()) {
            Some(stored) if stored.finalizer_patch(name, true).is_some() => {
                Err(invalid(format!("the server drops the finalizer {name}")))
            }
            Some(stored)
                if stored.metadata.resource_version == self.0.object.resource_version() =>
            {
                Err(invalid(format!("the cache's transform drops the finalizer {name}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn remove_finalizer(&self, name: &str) -> Result<()> {
        self.amend("", |stored| stored.finalizer_patch(name, false)).await.map(drop)
    }

    /// There is none if the server finds no such thing. A successor of the same name is left alone.
    pub(super) async fn amend(
        &self,
        subresource: &str,
        patch_for: impl Fn(&Stored) -> Option<Value>,
    ) -> Result<Option<Stored>> {
        let (Surroundings { origin, cache, .. }, object) = (&*self.0.reconciler, &self.0.object);
        // The call may have written to its object since it was given it.
        let is_cache_exact = origin.is_verbatim && !self.wrote_elsewhere();
        let latest = if is_cache_exact { cache.latest(object.id()) } else { None };
        let known = latest.and_then(|latest| {
            // Ours is unpacked already.
            let state = if latest.id() == object.id() { object } else { &latest };
            state.view().ok()
        });
        let write =
            self.request(Method::PATCH, subresource)?.written_by(origin.client.field_manager());
        let patch_for = |stored: &Stored| {
            if stored.metadata.uid == object.uid() { patch_for(stored) } else { None }
        };
        unless_missing(amend(self.request(Method::GET, "")?, write, known, patch_for).await)
    }

    pub(super) fn request(&self, method: Method, subresource: &str) -> Result<Call> {
        let (origin, object) = (&self.0.reconciler.origin, &self.0.object);
        let path =
            path::object(&path::collection(&origin.kind, object.namespace())?, object.name())?;
        Ok(Call::new(&origin.client, method, path + subresource))
    }
}
