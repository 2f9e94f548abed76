//! Sets a handler up.

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{
    HandlerFailure, Handling,
    dispatch::Calls,
    handling::{Controls, Tenure},
    ledger::Pacing,
    session::{CheckpointTarget, Plan},
};
#[cfg(feature = "reconcile")]
use crate::lease::LeaseSettings;
use crate::{
    Checkpoint, Event, Object, Result, engine::WatchSpec, error::invalid, queue::ChangeFilter,
};

/// A handler and its settings, from [`Query::watch_with`](crate::Query::watch_with), or for several
/// queries from [`for_each`](Self::for_each).
#[derive(derive_more::Debug)]
#[must_use = "nothing runs until `start` is awaited"]
#[debug("HandlerBuilder({:?}, ..)", plan.specs)]
pub struct HandlerBuilder<K> {
    plan: Plan<K>,
    #[cfg(feature = "reconcile")]
    lease: Option<LeaseSettings>,
}

impl<K: Send + Sync + 'static> HandlerBuilder<K> {
    /// Each event comes with the position of its watch. A call that is not batched has exactly one.
    pub(crate) fn new<F, E>(
        specs: Vec<WatchSpec>,
        is_batched: bool,
        handler: impl Fn(Vec<(usize, Event<K>)>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        let words = |outcome: Result<(), E>| outcome.map_err(|error| format!("{error:#}"));
        let calls = Calls {
            handler: Arc::new(move |events| handler(events).map(words).boxed()),
            is_batched,
            concurrency: 1,
            timeout: None,
            on_failure: Arc::new(|_| ()),
        };
        let plan = Plan {
            specs,
            calls,
            changes_only: false,
            pacing: Pacing { is_batched, ..Pacing::default() },
            filter: None,
            checkpoint: None,
        };
        Self {
            plan,
            #[cfg(feature = "reconcile")]
            lease: None,
        }
    }

    /// Handles up to this many objects at once, over all queries. The default is 1.
    pub fn concurrency(mut self, objects: usize) -> Self {
        self.plan.calls.concurrency = objects;
        self
    }

    /// Cancels a call that takes longer, which counts as a failure. By default there is no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.plan.calls.timeout = Some(limit);
        self
    }

    /// Waits until an object has gone this long without a change, and then hands over its latest
    /// state. For batches, all objects must be quiet. It waits ten times this long at most, and
    /// not for the initial state.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.plan.pacing.debounce = quiet;
        self
    }

    /// A handler that falls behind holds the watch up, and gets every event. Only the events of an
    /// object whose call has failed are still merged. Many objects that keep failing stop them all.
    pub fn without_merging(mut self) -> Self {
        self.plan.pacing.is_lossless = true;
        self
    }

    /// Skips a modification that leaves the value of `part` as it was. `part` runs on the watch's
    /// task and must not block.
    ///
    /// A checkpoint does not hold that value, so after a restart each object's first modification
    /// is handled.
    pub fn when_changed<T: Hash>(
        mut self,
        part: impl Fn(&Object<K>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.plan.filter = Some(ChangeFilter::new(part));
        self
    }

    /// Tells `listener` of each failed call. It must not block. Failures also go to `tracing`.
    pub fn on_failure(
        mut self,
        listener: impl Fn(&HandlerFailure) + Send + Sync + 'static,
    ) -> Self {
        self.plan.calls.on_failure = Arc::new(listener);
        self
    }

    /// Takes the initial state as done. With a checkpoint or a Lease, that holds for the very first start
    /// only: later ones deliver what was missed.
    pub fn changes_only(mut self) -> Self {
        self.plan.changes_only = true;
        self
    }

    /// Saves progress within a second, and carries on from what was saved before. The handler then
    /// gets just what it missed, deletions included, and again what it did since the last save.
    pub fn checkpoint(mut self, checkpoint: impl Checkpoint) -> Self {
        self.plan.checkpoint = Some(CheckpointTarget::Given(Arc::new(checkpoint)));
        self
    }

    /// Like [`checkpoint`](Self::checkpoint), in a [file](crate::FileCheckpoint) that serves all of
    /// this handler's queries. Queries may be added or left out between runs.
    ///
    /// Under a Lease the file is open only while this replica leads, so replicas can share it.
    ///
    /// What was saved for a query that is left out stays.
    #[cfg(feature = "file-checkpoint")]
    pub fn checkpoint_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
        self.plan.checkpoint = Some(CheckpointTarget::File(path.into()));
        self
    }

    /// Handles events only while this replica holds the Lease. Running calls are cancelled when its
    /// term ends, and it stands by again.
    ///
    /// The leader notes in the Lease how far it has come, so the next one gets each deletion that
    /// was left undone, with no shared checkpoint. A replica that has not led before gets every
    /// object as added too, unless it takes [changes only](Self::changes_only).
    #[cfg(feature = "reconcile")]
    pub fn leader_elect(mut self, lease: impl Into<LeaseSettings>) -> Self {
        self.lease = Some(lease.into());
        self
    }

    /// Loads the checkpoint and starts, without waiting for the server. What only the server can
    /// show, such as a checkpoint from another cluster, is reported by [`Handling::ended`].
    pub async fn start(self) -> Result<Handling> {
        let plan = self.plan;
        if plan.calls.concurrency == 0 {
            return Err(invalid("a handler's concurrency must be 1 or more"));
        }
        if plan.specs.is_empty() {
            return Err(invalid("a handler needs at least one query"));
        }
        let has_version = plan.specs.iter().any(|spec| spec.options.from_version.is_some());
        #[cfg(feature = "reconcile")]
        if let Some(lease) = self.lease {
            if has_version {
                return Err(invalid("a handler under a Lease cannot start from a version"));
            }
            return super::replica::start(plan, lease);
        }
        if has_version && plan.checkpoint.is_some() {
            return Err(invalid("a watch starts from a checkpoint or from a version, not both"));
        }
        let controls = Controls::default();
        let watches = plan.prepare(plan.open_checkpoint().await?).await?;
        let session = plan.start(watches, &controls, Tenure::default());
        Ok(Handling::spawn(controls, session.run()))
    }
}
