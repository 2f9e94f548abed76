//! The calls that wait for their own namespace, while those of the other namespaces go on.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use kube_vigil_proto::Time;

use crate::{ObjectKey, clock::Instant, queue::Started, writes::OwnWrites};

/// A key whose turn has come, with the time since which it waits. It takes up no worker.
pub(super) type Waiting = (Time, Started<ObjectKey>);

pub(super) struct HeldCalls {
    /// Those that the reconciler was given.
    caches: Vec<Arc<dyn OwnWrites>>,
    by_namespace: HashMap<String, Vec<Waiting>>,
    releases: FuturesUnordered<BoxFuture<'static, String>>,
}

impl HeldCalls {
    pub(super) fn new(caches: Vec<Arc<dyn OwnWrites>>) -> Self {
        Self { caches, by_namespace: HashMap::new(), releases: FuturesUnordered::new() }
    }

    /// Gives the call back if it may start, and keeps it otherwise.
    pub(super) fn pass(
        &mut self,
        call: Started<ObjectKey>,
        term_began_at: Option<Instant>,
        now: Time,
    ) -> Option<Started<ObjectKey>> {
        let Some(namespace) = call.key.namespace() else { return Some(call) };
        let mut holds = self.caches.iter().filter_map(|it| it.holds_back(namespace, term_began_at));
        let (Some(end_of_hold), namespace) = (holds.next(), namespace.to_owned()) else {
            return Some(call);
        };
        let held = self.by_namespace.entry(namespace.clone()).or_default();
        if held.is_empty() {
            self.releases.push(end_of_hold.map(|()| namespace).boxed());
        }
        held.push((now, call));
        None
    }

    /// The calls of a namespace that may be fit now. Each must [pass](Self::pass) again. There are
    /// none if no call is held. It is safe to cancel.
    pub(super) async fn released(&mut self) -> Option<Vec<Waiting>> {
        let namespace = self.releases.next().await?;
        self.by_namespace.remove(&namespace)
    }

    pub(super) fn len(&self) -> usize {
        self.by_namespace.values().map(Vec::len).sum()
    }
}
