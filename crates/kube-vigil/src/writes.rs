//! Tells caches of the writes that their client makes, so that they can say when they show them.

use std::sync::{Arc, Weak};

use http::Method;
use kube_vigil_proto::Identity;
use parking_lot::RwLock;
use serde::{Deserialize, de::IgnoredAny};

use crate::{ApiKind, Client, selection::path::Address};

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

pub(crate) trait WriteListener: Send + Sync {
    /// How many changes it has seen so far.
    fn changes(&self) -> u64;

    /// The namespace is empty for a cluster-scoped kind. `changes` is from before the request.
    fn wrote(&self, namespace: &str, effect: Effect, changes: u64);
}

/// A client's listeners, each with its kind.
#[derive(Default)]
struct Listeners(RwLock<Vec<(ApiKind, Weak<dyn WriteListener>)>>);

pub(crate) fn listen(client: &Client, kind: ApiKind, listener: Weak<dyn WriteListener>) {
    let listeners = client.extension::<Listeners>();
    let mut listeners = listeners.0.write();
    listeners.retain(|(_, listener)| listener.strong_count() > 0);
    listeners.push((kind, listener));
}

/// A write on its way. If it is dropped with no verdict, its effect is unknown.
pub(crate) struct PendingWrite {
    listeners: Vec<(u64, Arc<dyn WriteListener>)>,
    namespace: String,
    is_deletion: bool,
    effect: Effect,
}

impl PendingWrite {
    /// There is none for a read or a dry run, or if nobody listens for this resource.
    pub(crate) fn begin(client: &Client, method: &Method, target: &str) -> Option<Self> {
        if method.is_safe() || target.split(['?', '&']).any(|part| part == "dryRun=All") {
            return None;
        }
        let Address { group, namespace, plural, .. } = Address::parse(target)?;
        let all = client.extension::<Listeners>();
        let all = all.0.read();
        let ours = all.iter().filter(|(kind, _)| (kind.group(), kind.plural()) == (group, plural));
        let ours = ours.filter_map(|(_, listener)| listener.upgrade());
        let listeners: Vec<_> = ours.map(|listener| (listener.changes(), listener)).collect();
        (!listeners.is_empty()).then(|| Self {
            listeners,
            namespace: namespace.into(),
            is_deletion: method == Method::DELETE,
            effect: Effect::Unknown,
        })
    }

    /// After a 4xx nothing was written. After a 5xx something may have been.
    pub(crate) fn failed(mut self, status: http::StatusCode) {
        if status.is_client_error() {
            self.listeners.clear();
        }
    }

    pub(crate) fn answered(mut self, body: &[u8]) {
        self.effect = effect_of(body, &self.namespace, self.is_deletion);
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        for (changes, listener) in &self.listeners {
            listener.wrote(&self.namespace, self.effect.clone(), *changes);
        }
    }
}

/// The answer is the object, or for most deletions a Status whose details name it.
fn effect_of(answer: &[u8], namespace: &str, is_deletion: bool) -> Effect {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Answer {
        metadata: Metadata,
        details: Metadata,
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
    }

    let Answer { metadata, details } = serde_json::from_slice(answer).unwrap_or_default();
    let object = if metadata.uid.is_empty() && is_deletion { details } else { metadata };
    // The write that takes the last finalizer off removes the object too.
    let is_gone = match object.deletion_timestamp {
        Some(_) => object.finalizers.is_empty() && object.deletion_grace_period_seconds == 0,
        None => is_deletion,
    };
    let id = Identity::new(namespace, &object.name, &object.uid, &object.resource_version);
    match (object.uid.is_empty(), is_gone) {
        (true, _) => Effect::Unknown,
        (false, true) => Effect::Removed(id),
        (false, false) => Effect::Stored(id),
    }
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
        for (answer, is_deletion, expected) in [
            (object(json!({})), false, Effect::Stored(id("7"))),
            (object(json!({})), true, Effect::Removed(id("7"))),
            (marked("finalizers", json!(["f"])), true, Effect::Stored(id("7"))),
            (marked("deletionGracePeriodSeconds", json!(30)), true, Effect::Stored(id("7"))),
            (marked("finalizers", json!([])), false, Effect::Removed(id("7"))),
            (json!({"details": {"name": "a", "uid": "u"}}), true, Effect::Removed(id(""))),
            (json!({"metadata": {"resourceVersion": "7"}, "items": []}), true, Effect::Unknown),
            (json!("text"), false, Effect::Unknown),
        ] {
            assert_eq!(
                effect_of(answer.to_string().as_bytes(), "ci", is_deletion),
                expected,
                "{answer}"
            );
        }
    }
}
