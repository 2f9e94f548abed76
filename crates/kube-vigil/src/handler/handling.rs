//! The user's hold on a handler at work.

use std::sync::Arc;

use futures_core::Stream;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream,
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind, Monitor, Result};

/// A handler at work. Dropping it closes its watches and cancels the running calls; what was done
/// is still saved, as long as the runtime lives.
#[derive(derive_more::Debug)]
#[must_use = "dropping it stops the handler"]
#[debug("Handling({:?}, ..)", *role.borrow())]
pub struct Handling {
    signals: StopSignals,
    role: watch::Receiver<Role>,
    outcome: Shared<BoxFuture<'static, Result<()>>>,
    #[cfg(feature = "metrics")]
    pub(crate) held_leases: crate::lease::HeldLeases,
}

/// What a handler is doing at one time: leading, or standing by for a Lease.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Role(is_leader: {}, {monitors:?})", self.is_leader())]
pub struct Role {
    pub(super) monitors: Vec<Monitor>,
    /// A standby has none.
    pub(super) tenure: Option<Tenure>,
    pub(super) backlog: Option<Arc<dyn Fn() -> usize + Send + Sync>>,
}

/// The right to make calls: for good, or for a term of a Lease.
#[derive(Clone, Default)]
pub(super) struct Tenure {
    #[cfg(feature = "reconcile")]
    pub(super) term: Option<Arc<crate::lease::Term>>,
}

/// The ways to end a handling, from the mildest.
#[derive(Clone, Default)]
pub(super) struct StopSignals {
    /// Handle every change so far, and no later one.
    pub(super) drain: CancellationToken,
    /// Start no more calls.
    pub(super) finish: CancellationToken,
    /// Drop the running ones too.
    pub(super) cancel: CancellationToken,
}

/// The other end of a [`Handling`].
#[derive(Clone, Default)]
pub(super) struct Controls {
    pub(super) signals: StopSignals,
    pub(super) role: watch::Sender<Role>,
    #[cfg(feature = "metrics")]
    pub(super) held_leases: crate::lease::HeldLeases,
}

impl Handling {
    pub(super) fn spawn(
        controls: Controls,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Self {
        let lost = |_| {
            Error::new(ErrorKind::Aborted, "the handler's task panicked, or its runtime shut down")
        };
        let outcome = tokio::spawn(work).map(move |joined| joined.map_err(lost)?);
        Self {
            signals: controls.signals,
            role: controls.role.subscribe(),
            outcome: outcome.boxed().shared(),
            #[cfg(feature = "metrics")]
            held_leases: controls.held_leases,
        }
    }

    /// A handle on the first query's watch. Closing it ends the handling, and cancels the running
    /// calls. Under a Lease, each [role](Self::roles) has new watches.
    pub fn monitor(&self) -> Monitor {
        // The builder refuses a handler with no query.
        self.role.borrow().monitors[0].clone()
    }

    /// The present role, and then each new one. Without a Lease there is only one.
    pub fn roles(&self) -> impl Stream<Item = Role> + Send + Unpin + use<> {
        let mut role = self.role.clone();
        role.mark_changed();
        let next = |mut role: watch::Receiver<Role>| async move {
            role.changed().await.ok()?;
            let present = role.borrow_and_update().clone();
            Some((present, role))
        };
        stream::unfold(role, next).fuse().boxed()
    }

    /// How many events are not done yet. The age of the oldest is its watch's consumer lag.
    pub fn backlog(&self) -> usize {
        self.role.borrow().backlog.as_ref().map_or(0, |backlog| backlog())
    }

    /// Waits for the end. It is safe to cancel.
    ///
    /// It fails if a watch gave up, after each waiting event was tried once more, or if the
    /// checkpoint failed. It also fails if events are lost: with [`ErrorKind::Unfinished`] if they
    /// were still waiting and neither a checkpoint nor a Lease keeps them, and with
    /// [`ErrorKind::HistoryLost`] if a takeover could not tell what had been deleted.
    pub fn ended(&self) -> impl Future<Output = Result<()>> + use<> {
        self.outcome.clone()
    }

    /// [Catches up](Monitor::catch_up), stops watching, and [ends](Self::ended) once each waiting
    /// event has been tried once more. It ends with `Ok` only if every change made before this call
    /// has been handled. A standby waits up to 12 s for the leader to tell that.
    pub fn drain(&self) {
        self.signals.drain.cancel();
    }

    /// Starts no more calls, lets the running ones finish, saves, and [ends](Self::ended). Dropping
    /// the future cancels the calls.
    pub async fn shutdown(self) -> Result<()> {
        self.signal(&self.signals.finish);
        self.ended().await
    }

    fn signal(&self, signal: &CancellationToken) {
        signal.cancel();
        self.role.borrow().monitors.iter().for_each(Monitor::close);
    }
}

impl Role {
    /// Whether calls may be made right now. It is false once the role's term has ended.
    pub fn is_leader(&self) -> bool {
        self.tenure.as_ref().is_some_and(Tenure::is_held)
    }

    /// The watches, in the order of the queries. A standby's fetch only metadata.
    pub fn monitors(&self) -> &[Monitor] {
        &self.monitors
    }
}

impl Tenure {
    pub(super) fn is_held(&self) -> bool {
        #[cfg(feature = "reconcile")]
        if let Some(term) = &self.term {
            return term.is_held();
        }
        true
    }

    /// Drops `work` when the tenure ends.
    pub(super) async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        #[cfg(feature = "reconcile")]
        if let Some(term) = &self.term {
            return term.run(work).await;
        }
        Some(work.await)
    }
}

impl StopSignals {
    pub(super) fn is_given(&self) -> bool {
        self.drain.is_cancelled() || self.is_to_stop()
    }

    pub(super) fn is_to_stop(&self) -> bool {
        self.finish.is_cancelled() || self.cancel.is_cancelled()
    }

    pub(super) async fn to_stop(&self) {
        self.finish.run_until_cancelled(self.cancel.cancelled()).await;
    }
}

impl Drop for Handling {
    fn drop(&mut self) {
        self.signal(&self.signals.cancel);
    }
}
