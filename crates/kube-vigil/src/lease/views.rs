//! The watches that a leader's work depends on.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::{select_all, try_join_all};
use tokio::time::timeout;

use crate::{Error, ErrorKind, Health, Monitor, Result, State, clock::Instant};

#[derive(Clone, Default)]
pub(crate) struct Views(pub(crate) Arc<[Monitor]>);

impl Views {
    /// A cache that several sources share counts once.
    pub(crate) fn new<'a>(monitors: impl IntoIterator<Item = &'a Monitor>) -> Self {
        let mut distinct: Vec<Monitor> = Vec::new();
        for monitor in monitors {
            if !distinct.iter().any(|known| known.is(monitor)) {
                distinct.push(monitor.clone());
            }
        }
        Self(distinct.into())
    }

    pub(crate) fn first_not_current(&self) -> Option<&Monitor> {
        self.0.iter().find(|monitor| !monitor.is_current())
    }

    /// Waits until all are current at once. It fails if one has ended.
    pub(crate) async fn current(&self) -> Result<()> {
        while let Some(monitor) = self.first_not_current() {
            monitor.until(|_| monitor.is_current()).await?;
        }
        Ok(())
    }

    /// Waits until all show every write before this call, as a new leader's must.
    /// Where an unproven age is accepted, it waits for the best evidence that there is.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let now = Instant::now();
        let each = self.0.iter().map(|monitor| async move {
            loop {
                monitor.ask_for_proof(now);
                let passed = monitor.until(|_| monitor.current_as_of() >= Some(now));
                if let Ok(outcome) = timeout(Monitor::PROOF_DEADLINE, passed).await {
                    return outcome;
                }
                let (resource, health) = (monitor.subject().0, monitor.health());
                tracing::warn!(
                    "the new leader waits for the view of {resource} to catch up; it is {health}"
                );
            }
        });
        try_join_all(each).await.map(drop)
    }

    /// Completes when one of them has been stale, or failing to sync, for this long, or has ended.
    pub(crate) async fn stay_stale(&self, patience: Duration) -> Error {
        let is_bad = |health: &Health| match health.state {
            State::Live | State::Reconnecting => false,
            State::Syncing => health.failures_in_a_row > 0,
            State::Stale | State::Ended => true,
        };
        let watch_over = async |monitor: &Monitor| {
            while monitor.until(is_bad).await.is_ok() {
                if !matches!(timeout(patience, monitor.until(|it| !is_bad(it))).await, Ok(Ok(_))) {
                    break;
                }
            }
            let cause = format!("the view of {} is {}", monitor.subject().0, monitor.health());
            Error::new(ErrorKind::Stale, cause)
        };
        if self.0.is_empty() {
            return pending().await;
        }
        select_all(self.0.iter().map(|monitor| Box::pin(watch_over(monitor)))).await.0
    }
}
