//! Where handled events go. One is done when the program exits 0, or stdout has taken it.

use std::{sync::Arc, time::Instant};

use kube_vigil::{ApiKind, Event, Role, State};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{LAST_WRITE, program::Program};
use crate::{
    args::Untyped,
    output::{Change, Status, StatusKind, stdout::Item},
};

pub struct Handler {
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
    pub term: Mutex<TermStart>,
    pub stopping: CancellationToken,
    /// Calls now fail because nothing more can be printed, which is no failure to report.
    pub output_ended: CancellationToken,
}

#[derive(Clone, Copy)]
pub struct TermStart {
    pub started_at: Instant,
    /// An earlier one has ended, which was told as STALE.
    pub follows_a_break: bool,
}

impl Handler {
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
        if !self.status_events {
            return Ok(());
        }
        for from in synced {
            let health = self.leader().await?.monitors()[from].health();
            let label = self.sources[from].1.clone();
            let term = *self.term.lock();
            let synced = Status::synced(label, &health, term.started_at);
            if term.follows_a_break && health.state != State::Stale {
                let mut live = synced.clone();
                live.kind = StatusKind::Live;
                self.print(Item::Status(live)).await?;
            }
            self.print(Item::Status(synced)).await?;
        }
        Ok(())
    }

    pub fn running_programs(&self) -> usize {
        self.running.len()
    }

    /// The handler may be called a moment before the command has heard of its role.
    async fn leader(&self) -> Result<Role, String> {
        let mut roles = self.role.clone();
        let role = roles.wait_for(Role::is_leader).await.map_err(|_| self.end_output())?;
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
            flushed = flushed => flushed.map_err(|_| self.end_output()),
            () = too_late => Err(self.end_output()),
        }
    }

    fn end_output(&self) -> String {
        self.output_ended.cancel();
        "stopping".into()
    }
}
