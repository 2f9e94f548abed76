//! Runs reconcilers together, under one leadership, and stops them in order.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use super::stats::{Report, Stats};
use crate::{
    Client, Error, ErrorKind, Monitor, Result,
    error::invalid,
    lease::{Leadership, LeaseSettings, Terms, Views},
};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);
/// How long the Leases get after that. One that is not released expires.
const LAST_RELEASE: Duration = Duration::from_secs(3);

/// A reconciler of any kind.
pub(super) trait AnyReconciler: Send {
    fn name(&self) -> &str;

    fn monitors(&self) -> Vec<Monitor>;

    /// The future ends after `stop`, once the running calls have.
    fn start(self: Box<Self>, handles: Handles) -> Result<BoxFuture<'static, Result<()>>>;
}

/// What a reconciler is given at its start.
pub(super) struct Handles {
    /// There are none without an election.
    pub(super) terms: Option<watch::Receiver<Terms>>,
    pub(super) stats: Arc<Mutex<Stats>>,
    pub(super) stop: CancellationToken,
}

type Observer = Box<dyn FnOnce(Report) + Send>;

/// The settings that reconcilers share when they run together.
#[derive(Default)]
pub(crate) struct Group {
    others: Vec<Box<dyn AnyReconciler>>,
    /// With the number of shards.
    lease: Option<(LeaseSettings, Option<usize>)>,
    pub(super) shutdown_timeout: Option<Duration>,
    pub(crate) observers: Vec<Observer>,
    /// The first mistake in the chain of calls.
    misuse: Option<Error>,
}

impl Group {
    pub(super) fn refuse(&mut self, why: &str) {
        self.misuse.get_or_insert(invalid(why));
    }

    pub(super) fn compete_for(&mut self, lease: LeaseSettings, shards: Option<usize>) {
        if self.lease.replace((lease, shards)).is_some() {
            self.refuse("reconcilers that run together take one leader_elect or sharded");
        }
    }

    pub(super) fn absorb(&mut self, member: Box<dyn AnyReconciler>, theirs: Self) {
        self.others.push(member);
        self.others.extend(theirs.others);
        self.observers.extend(theirs.observers);
        self.shutdown_timeout = self.shutdown_timeout.max(theirs.shutdown_timeout);
        self.misuse = self.misuse.take().or(theirs.misuse);
        if let Some((lease, shards)) = theirs.lease {
            self.compete_for(lease, shards);
        }
    }

    pub(super) async fn run(
        self,
        client: &Client,
        first: Box<dyn AnyReconciler>,
        until: impl Future,
    ) -> Result<()> {
        let Self { others: mut members, lease, shutdown_timeout, observers, misuse } = self;
        misuse.map_or(Ok(()), Err)?;
        members.insert(0, first);
        let views =
            Views::new(&Vec::from_iter(members.iter().flat_map(|member| member.monitors())));
        let names = members.iter().map(|member| member.name()).collect::<Vec<_>>().join(" and ");
        let leadership = lease
            .map(|(lease, shards)| Leadership::new(client, &lease, shards, views.clone(), &names));
        let leadership = leadership.transpose()?;

        let stop = CancellationToken::new();
        let (mut drivers, mut reconcilers) = (Vec::new(), Vec::new());
        for member in members {
            let (terms, stats) = (leadership.as_ref().map(Leadership::terms), Arc::default());
            reconcilers.push(Arc::clone(&stats));
            drivers.push(member.start(Handles { terms, stats, stop: stop.clone() })?);
        }
        let held_leases = leadership.as_ref().map(Leadership::held_leases).unwrap_or_default();
        let report = Report { reconcilers, views, held_leases };
        observers.into_iter().for_each(|observe| observe(report.clone()));

        let mut drivers = JoinSet::from_iter(drivers);
        let competing = async {
            let Some(leadership) = &leadership else { return pending().await };
            leadership.compete().await
        };
        // A driver that fails cancels `stop` itself.
        let mut outcome = tokio::select! {
            _ = until => Ok(()),
            () = stop.cancelled() => Ok(()),
            Err(error) = competing => Err(error),
        };
        stop.cancel();
        let leave = async || {
            if let Some(leadership) = &leadership {
                leadership.leave().await;
            }
        };
        let finish = async {
            while let Some(joined) = drivers.join_next().await {
                let lost =
                    |_| Err(Error::new(ErrorKind::Aborted, "the reconciler's task panicked"));
                outcome = outcome.clone().and(joined.unwrap_or_else(lost));
            }
        };
        let limit = shutdown_timeout.unwrap_or(SHUTDOWN_TIMEOUT);
        if timeout(limit, join(leave(), finish)).await.is_ok() {
            return outcome;
        }
        let running =
            report.reconcilers.iter().map(|it| it.lock().running_since.len()).sum::<usize>();
        drivers.abort_all();
        let _ = timeout(LAST_RELEASE, leave()).await;
        if running == 0 {
            return outcome;
        }
        let message =
            format!("{running} call(s) had not ended {limit:?} after the stop, and were cancelled");
        outcome.and(Err(Error::new(ErrorKind::Timeout, message)))
    }
}

/// Completes at SIGINT, or on Unix at SIGTERM, which is how Kubernetes stops a pod. Once it has
/// been polled, these signals no longer end the process by themselves.
pub async fn stop_signal() {
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = pending::<Option<()>>();
    tokio::select! {
        Some(()) = terminate => {}
        Ok(()) = tokio::signal::ctrl_c() => {}
        // Signals that cannot be caught still end the process.
        else => pending().await,
    }
}
