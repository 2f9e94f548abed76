//! Tells caches of the writes that their client makes, so that they can say when they show them.
#![cfg_attr(not(feature = "reconcile"), expect(dead_code, reason = "only reconcilers ask"))]

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::{BoxFuture, join_all};
use http::Method;
use kube_vigil_proto::Identity;
use parking_lot::RwLock;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    ApiKind, Client, Object, ObjectId,
    clock::Instant,
    selection::{namespaces::Namespaces, path::Address},
};

/// How long a write's own event gets before we spend a probe. None comes for a write outside the
/// cache's filter.
pub(crate) const EVENT_GRACE: Duration = Duration::from_millis(250);

/// What a write did.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Effect {
    /// The object has this state now.
    Stored(Identity),
    /// The object with this UID is gone.
    Removed(Identity),
    /// The answer was lost, or does not tell.
    Unknown,
}

pub(crate) type Labels = HashMap<String, String>;

tokio::task_local! {
    /// Set during a reconciler's call: its writes that do not show yet, each with the address of the
    /// watch that lacks it and the time of its answer.
    pub(crate) static LATE_WRITES: RefCell<Vec<(usize, Effect, Instant)>>;
    /// Set during such a call too.
    pub(crate) static CALL: CallScope;
}

/// What a cache of several namespaces must have before a reconciler's call may read it.
pub(crate) struct CallScope {
    /// There is none without an election.
    pub(crate) term_began_at: Option<Instant>,
    /// Where the objects are in several namespaces: how those are chosen, and this object's.
    pub(crate) tenant: Option<(Namespaces, String)>,
}

/// A cache of any kind, as far as its client's writes go.
pub(crate) trait OwnWrites: Send + Sync {
    /// How many changes it has seen so far.
    fn changes(&self) -> u64;

    /// The namespace is empty for a cluster-scoped kind. `changes` is from before the request.
    fn wrote(&self, namespace: &str, effect: Effect, changes: u64);

    /// Waits for a write that [`wrote`](Self::wrote) was told of to show. If it gives up, this
    /// call's reads fail until the write shows. There are no labels if the answer was not the object.
    fn show<'a>(
        &'a self,
        namespace: &'a str,
        effect: &'a Effect,
        labels: Option<&'a Labels>,
    ) -> BoxFuture<'a, ()>;

    /// When the oldest write that the cache does not show was answered.
    fn oldest_unseen(&self) -> Option<Instant>;

    /// Asks for a proof, if the writes up to this time will not show without one.
    fn hasten(&self, up_to: Instant);

    /// Waits until the cache shows its writes up to `oldest`, and hastens those up to `latest`.
    fn until_past(&self, oldest: Instant, latest: Instant) -> BoxFuture<'_, ()>;

    /// If this is one of the cache's several namespaces, and its calls must wait: the end of that.
    fn holds_back(
        &self,
        namespace: &str,
        term_began_at: Option<Instant>,
    ) -> Option<BoxFuture<'static, ()>>;

    /// The latest state of this very object, unless one of our writes may have changed it since.
    fn latest(&self, id: &ObjectId) -> Option<Object<()>>;

    /// Anything may have been written, by any client.
    fn expect_anything(&self);
}

/// All caches of one client, each with its kind.
#[derive(Default)]
pub(crate) struct Caches {
    all: RwLock<Vec<(ApiKind, Weak<dyn OwnWrites>)>>,
    /// Only reconcilers ask for it, so other programs' writes cost nothing.
    is_tracking: AtomicBool,
}

impl Caches {
    /// From now on, each cache of this client knows which of its writes it does not show yet.
    pub(crate) fn tracking(client: &Client) -> Arc<Self> {
        let caches = client.extension::<Self>();
        caches.is_tracking.store(true, Ordering::Relaxed);
        caches
    }

    pub(crate) fn live(&self) -> Vec<Arc<dyn OwnWrites>> {
        self.all.read().iter().filter_map(|(_, cache)| cache.upgrade()).collect()
    }

    fn of(&self, Address { group, plural, .. }: &Address<'_>) -> Vec<Arc<dyn OwnWrites>> {
        let all = self.all.read();
        let ours = all.iter().filter(|(kind, _)| (kind.group(), kind.plural()) == (group, plural));
        ours.filter_map(|(_, cache)| cache.upgrade()).collect()
    }
}

pub(crate) fn listen(client: &Client, kind: ApiKind, cache: Weak<dyn OwnWrites>) {
    let caches = client.extension::<Caches>();
    let mut all = caches.all.write();
    all.retain(|(_, cache)| cache.strong_count() > 0);
    all.push((kind, cache));
}

/// A write on its way. If it is dropped with no verdict, its effect is unknown.
pub(crate) struct PendingWrite {
    caches: Arc<Caches>,
    target: String,
    /// The caches of its kind before the request, with the changes that each had seen.
    earlier: Vec<(u64, Arc<dyn OwnWrites>)>,
    is_deletion: bool,
    /// There is none if nothing was written.
    effect: Option<Effect>,
}

impl PendingWrite {
    /// There is none for a read or a dry run, or if no reconciler has run on this client.
    pub(crate) fn begin(client: &Client, method: &Method, target: &str) -> Option<Self> {
        if method.is_safe() || target.split(['?', '&']).any(|part| part == "dryRun=All") {
            return None;
        }
        let caches = client.extension::<Caches>();
        if !caches.is_tracking.load(Ordering::Relaxed) {
            return None;
        }
        let earlier = caches.of(&Address::parse(target)?);
        Some(Self {
            caches,
            target: target.into(),
            earlier: earlier.into_iter().map(|cache| (cache.changes(), cache)).collect(),
            is_deletion: method == Method::DELETE,
            effect: Some(Effect::Unknown),
        })
    }

    /// Whether a cache wants to hear what the answer says.
    pub(crate) fn is_awaited(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// After a 4xx nothing was written. After a 5xx something may have been.
    pub(crate) fn failed(mut self, status: http::StatusCode) {
        if status.is_client_error() {
            self.effect = None;
        }
    }

    /// In a reconciler's call, it returns once the caches show the write.
    pub(crate) async fn answered(mut self, body: &[u8]) {
        if !self.is_awaited() {
            return;
        }
        let Some(address) = Address::parse(&self.target) else { return };
        let (effect, labels) = effect_of(body, address.namespace, self.is_deletion);
        let (caches, namespace) = (self.caches.of(&address), address.namespace.to_owned());
        self.effect = Some(effect.clone());
        drop(self);
        if LATE_WRITES.try_with(|_| ()).is_ok() {
            join_all(caches.iter().map(|cache| cache.show(&namespace, &effect, labels.as_ref())))
                .await;
        }
    }
}

/// A cache that was started while the write was on its way may have listed without it.
impl Drop for PendingWrite {
    fn drop(&mut self) {
        let (Some(effect), Some(address)) = (&self.effect, Address::parse(&self.target)) else {
            return;
        };
        for cache in self.caches.of(&address) {
            let earlier = self.earlier.iter().find(|(_, known)| Arc::ptr_eq(known, &cache));
            cache.wrote(
                address.namespace,
                effect.clone(),
                earlier.map_or(0, |(changes, _)| *changes),
            );
        }
    }
}

/// The answer is the object, or for most deletions a Status whose details name it.
fn effect_of(answer: &[u8], namespace: &str, is_deletion: bool) -> (Effect, Option<Labels>) {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Answer {
        kind: String,
        metadata: Metadata,
        details: Metadata,
        spec: Spec,
    }
    /// A Namespace has finalizers here too.
    #[derive(Default, Deserialize)]
    struct Spec {
        finalizers: Option<IgnoredAny>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Metadata {
        name: String,
        uid: String,
        resource_version: String,
        deletion_timestamp: Option<IgnoredAny>,
        deletion_grace_period_seconds: i64,
        finalizers: Vec<IgnoredAny>,
        labels: Labels,
    }

    let Answer { kind, metadata, details, spec } =
        serde_json::from_slice(answer).unwrap_or_default();
    let object = if metadata.uid.is_empty() && is_deletion { details } else { metadata };
    // The write that takes the last finalizer off removes the object too.
    let is_gone = match object.deletion_timestamp {
        Some(_) => {
            object.finalizers.is_empty()
                && spec.finalizers.is_none()
                && object.deletion_grace_period_seconds == 0
        }
        None => is_deletion,
    };
    let id = Identity::new(namespace, &object.name, &object.uid, &object.resource_version);
    let effect = match (object.uid.is_empty(), is_gone) {
        (true, _) => Effect::Unknown,
        (false, true) => Effect::Removed(id),
        (false, false) => Effect::Stored(id),
    };
    (effect, if kind == "Scale" || kind == "Status" { None } else { Some(object.labels) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_answer_tells_whether_the_object_is_still_there() {
        let id = |version| Identity::new("ci", "a", "u", version);
        let object = |mut metadata: serde_json::Value| {
            (metadata["name"], metadata["uid"]) = ("a".into(), "u".into());
            metadata["resourceVersion"] = "7".into();
            json!({"metadata": metadata})
        };
        let marked = |key: &str, value| object(json!({"deletionTimestamp": "now", key: value}));
        let mut held_namespace = marked("finalizers", json!([]));
        held_namespace["spec"]["finalizers"] = json!(["kubernetes"]);
        for (answer, is_deletion, expected) in [
            (object(json!({})), false, Effect::Stored(id("7"))),
            (object(json!({})), true, Effect::Removed(id("7"))),
            (marked("finalizers", json!(["f"])), true, Effect::Stored(id("7"))),
            (marked("deletionGracePeriodSeconds", json!(30)), true, Effect::Stored(id("7"))),
            (marked("finalizers", json!([])), false, Effect::Removed(id("7"))),
            (json!({"details": {"name": "a", "uid": "u"}}), true, Effect::Removed(id(""))),
            (json!({"metadata": {"resourceVersion": "7"}, "items": []}), true, Effect::Unknown),
            (held_namespace, true, Effect::Stored(id("7"))),
            (json!("text"), false, Effect::Unknown),
        ] {
            assert_eq!(
                effect_of(answer.to_string().as_bytes(), "ci", is_deletion).0,
                expected,
                "{answer}"
            );
        }
    }
}
