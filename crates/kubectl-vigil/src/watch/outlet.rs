//! Where handled events go. One is done when the program exits 0, or stdout has taken it.

use std::{sync::Arc, time::Instant};

use kube_vigil::{ApiKind, Event, Monitor};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{LAST_WRITE, batch::Part, program::Program, replica::Lead};
use crate::{
    args::Untyped,
    output::{Change, Status, stdout::Item},
};

/// The cause of a call that was not made because we are stopping. It is no failure to report.
pub const STOPPING: &str = "stopping";

/// The channels hold no more than the calls in flight.
pub struct Outlet {
    pub program: Option<Program>,
    /// `--concurrency`, over all watches.
    pub permits: Semaphore,
    pub stdout: mpsc::UnboundedSender<Item>,
    pub batches: Option<mpsc::UnboundedSender<Part>>,
    pub lead: Option<Lead>,
    pub status_events: bool,
    pub started_at: Instant,
    pub stopping: CancellationToken,
}

/// The watch that events come from.
pub struct Sender {
    pub number: usize,
    pub kind: Arc<ApiKind>,
    pub label: String,
    /// The handler is made before its watch, and may be called before that has a monitor.
    pub monitor: watch::Receiver<Option<Monitor>>,
}

impl Outlet {
    /// There is one event, unless they come in batches.
    pub async fn handle(
        self: Arc<Self>,
        from: Arc<Sender>,
        events: Vec<Event<Untyped>>,
    ) -> Result<(), String> {
        let has_synced = events.iter().any(|event| matches!(event, Event::Synced));
        let mut changes: Vec<_> =
            events.into_iter().filter_map(|it| Change::new(&from.kind, it)).collect();
        if let Some(batches) = &self.batches {
            let (outcome, finished) = oneshot::channel();
            let _ = batches.send(Part { watch: from.number, changes, outcome });
            finished.await.map_err(|_| STOPPING)??;
        } else if let Some(change) = changes.pop() {
            match self.program {
                Some(_) => self.run_program(&[change]).await?,
                None => self.print(Item::Change(change)).await?,
            }
        }
        if has_synced && self.status_events {
            let mut monitor = from.monitor.clone();
            let started = monitor.wait_for(Option::is_some).await.ok();
            let health = started.and_then(|it| it.as_ref().map(Monitor::health)).ok_or(STOPPING)?;
            self.print(Item::Status(Status::synced(from.label.clone(), &health, self.started_at)))
                .await?;
        }
        Ok(())
    }

    pub async fn run_program(&self, changes: &[Change]) -> Result<(), String> {
        let permit = self.stopping.run_until_cancelled(self.permits.acquire()).await;
        let _permit =
            permit.filter(|_| !self.stopping.is_cancelled() && self.may_act()).ok_or(STOPPING)?;
        self.program.as_ref().ok_or(STOPPING)?.run(changes).await
    }

    async fn print(&self, item: Item) -> Result<(), String> {
        if !self.may_act() {
            return Err(STOPPING.into());
        }
        let (receipt, flushed) = oneshot::channel();
        // If the printer has ended, the receipt is dropped.
        let _ = self.stdout.send(item).and_then(|()| self.stdout.send(Item::Receipt(receipt)));
        let too_late = async {
            self.stopping.cancelled().await;
            tokio::time::sleep(LAST_WRITE).await;
        };
        tokio::select! {
            flushed = flushed => flushed.map_err(|_| STOPPING.into()),
            () = too_late => Err(STOPPING.into()),
        }
    }

    /// After a pause of the process, a call can be woken before the end of its term is noticed.
    fn may_act(&self) -> bool {
        self.lead.as_ref().is_none_or(|lead| lead.term.is_held())
    }
}
