//! `--batch`: joins the batches of several watches, so that the handler runs once for all.

use std::{sync::Arc, time::Duration};

use kube_vigil::{Monitor, State};
use tokio::sync::{mpsc, oneshot};

use super::outlet::Outlet;
use crate::output::Change;

const RECHECK: Duration = Duration::from_millis(20);

/// One watch's waiting events. The watch sends no more until it has the outcome.
pub struct Part {
    pub watch: usize,
    pub changes: Vec<Change>,
    pub outcome: oneshot::Sender<Result<(), String>>,
}

/// With `must_run`, the handler runs for the initial state even if that is empty.
pub async fn gather(
    mut parts: mpsc::UnboundedReceiver<Part>,
    monitors: Vec<Monitor>,
    mut must_run: bool,
    outlet: Arc<Outlet>,
) {
    let mut has_synced = vec![false; monitors.len()];
    while let Some(first) = parts.recv().await {
        let mut batch = vec![first];
        loop {
            batch.extend(std::iter::from_fn(|| parts.try_recv().ok()));
            batch.iter().for_each(|part| has_synced[part.watch] = true);
            // Such a watch is listing, debouncing or resting, and its part will follow. One that
            // cannot list must not hold up the others.
            let is_coming = |(watch, monitor): (usize, &Monitor)| {
                let health = monitor.health();
                let is_failing =
                    health.state == State::Ended || !health.synced && health.failures_in_a_row > 0;
                let has_events = !has_synced[watch] || !health.consumer_lag.is_zero();
                has_events && !is_failing && batch.iter().all(|it| it.watch != watch)
            };
            if !monitors.iter().enumerate().any(is_coming) {
                break;
            }
            tokio::time::sleep(RECHECK).await;
        }
        batch.sort_by_key(|part| part.watch);
        let changes: Vec<_> = batch.iter_mut().flat_map(|part| part.changes.drain(..)).collect();
        let is_needed = must_run || !changes.is_empty();
        let outcome = if is_needed { outlet.run_program(&changes).await } else { Ok(()) };
        must_run &= outcome.is_err();
        for part in batch {
            let _ = part.outcome.send(outcome.clone());
        }
    }
}
