//! Where handled events go. One is done when the program exits 0, or stdout has taken it.

use std::{sync::Arc, time::Instant};

use kube_vigil::{ApiKind, Event, Role};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{LAST_WRITE, program::Program};
use crate::{
    args::Untyped,
    output::{Change, Status, stdout::Item},
};

/// The cause of a call that was not made because we are stopping. It is no failure to report.
pub const STOPPING: &str = "stopping";

pub struct Outlet {
    pub program: Option<Program>,
    /// The kind and the label of each watch.
    pub sources: Vec<(Arc<ApiKind>, String)>,
    /// The program runs for the initial state even if that is empty.
    pub runs_for_nothing: bool,
    pub running: TaskTracker,
    /// It holds no more than the calls in flight.
    pub stdout: mpsc::UnboundedSender<Item>,
    pub role: watch::Receiver<Role>,
    pub status_events: bool,
    pub started_at: Instant,
    pub stopping: CancellationToken,
}

impl Outlet {
    /// There is one event, unless they come in batches. Each has the number of its watch.
    pub async fn handle(
        self: Arc<Self>,
        events: Vec<(usize, Event<Untyped>)>,
    ) -> Result<(), String> {
        let synced = events.iter().filter(|(_, event)| matches!(event, Event::Synced));
        let synced: Vec<usize> = synced.map(|(from, _)| *from).collect();
        let changes = events.into_iter();
        let mut changes: Vec<_> =
            changes.filter_map(|(from, event)| Change::new(&self.sources[from].0, event)).collect();
        match &self.program {
            Some(program) if !changes.is_empty() || self.runs_for_nothing => {
                self.running.track_future(program.run(&changes)).await?;
            }
            Some(_) => {}
            None => {
                if let Some(change) = changes.pop() {
                    self.print(Item::Change(change)).await?;
                }
            }
        }
        for from in synced.into_iter().filter(|_| self.status_events) {
            let health = self.leader().await?.monitors()[from].health();
            let label = self.sources[from].1.clone();
            self.print(Item::Status(Status::synced(label, &health, self.started_at))).await?;
        }
        Ok(())
    }

    pub fn running_programs(&self) -> usize {
        self.running.len()
    }

    /// The handler may be called a moment before the command has heard of its role.
    async fn leader(&self) -> Result<Role, String> {
        let mut roles = self.role.clone();
        let role = roles.wait_for(Role::is_leader).await.map_err(|_| STOPPING)?;
        Ok(role.clone())
    }

    async fn print(&self, item: Item) -> Result<(), String> {
        self.leader().await?;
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
}
