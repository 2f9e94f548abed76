//! The task that calls the handler, times its retries and saves the checkpoint.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Calls, HandlerFailure,
    backlog::Key,
    intake::{Intake, to_event},
};
use crate::{Event, ObjectId, Result, checkpoint::Journal, engine::HandlerCounts, queue::attempt};

/// Finished work waits this long for company. That leaves most of a second for the disk.
const SAVE_DELAY: Duration = Duration::from_millis(200);

/// The ways to end a handling, from the mildest.
#[derive(Clone, Default)]
pub(super) struct Orders {
    /// Once the watch has ended, handle what waits.
    pub(super) drain: CancellationToken,
    /// Start no more calls.
    pub(super) finish: CancellationToken,
    /// Drop the running ones too.
    pub(super) cancel: CancellationToken,
}

pub(super) struct Dispatcher<K> {
    intake: Arc<Intake<K>>,
    calls: Calls<K>,
    orders: Orders,
    /// The user closes the watch. One that gave up no longer tells of that.
    closed: Fuse<BoxFuture<'static, ()>>,
    running: JoinSet<Finished>,
    counts: HandlerCounts,
}

struct Finished {
    key: Key,
    id: Option<ObjectId>,
    outcome: Result<(), String>,
}

impl<K: Send + Sync + 'static> Dispatcher<K> {
    pub(super) fn new(
        intake: Arc<Intake<K>>,
        calls: Calls<K>,
        orders: Orders,
        closed: BoxFuture<'static, ()>,
    ) -> Self {
        let (closed, running, counts) = (closed.fuse(), JoinSet::new(), HandlerCounts::default());
        Self { intake, calls, orders, closed, running, counts }
    }

    pub(super) async fn run(mut self, mut journal: Option<Journal>) -> Result<()> {
        if let Some(journal) = &mut journal
            && !Self::check_cluster(&self.intake, journal).await?
        {
            return self.ending();
        }
        self.work(journal.as_ref()).await?;
        let last = self.intake.ledger().books.begin_save();
        if let Some((journal, save)) = journal.zip(last) {
            journal.save(save.progress, save.records).await?;
        }
        self.ending()
    }

    /// False if the watch ends first. Until the server answers the watch, it alone retries.
    async fn check_cluster(intake: &Intake<K>, journal: &mut Journal) -> Result<bool> {
        intake.news.notified().await;
        let ended = async {
            while intake.end.get().is_none() {
                intake.report(HandlerCounts::default());
                intake.news.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = ended => Ok(false),
            checked = journal.check_cluster() => checked.map(|()| true),
        }
    }

    async fn work(&mut self, journal: Option<&Journal>) -> Result<()> {
        let mut saving: Fuse<BoxFuture<Result<()>>> = Fuse::terminated();
        let mut save_at = None;
        let mut outcome = Ok(());
        let mut is_cancelled = false;
        let Orders { drain, finish, cancel } = self.orders.clone();
        loop {
            let end = self.intake.end.get();
            let has_ended = end.is_some();
            let was_closed = (matches!(end, Some(None)) || self.closed.is_terminated())
                && !finish.is_cancelled()
                && !drain.is_cancelled();
            if !is_cancelled && (was_closed || cancel.is_cancelled()) {
                is_cancelled = true;
                self.running.abort_all();
            }
            let is_stopping = is_cancelled || finish.is_cancelled() || outcome.is_err();
            let now = self.intake.monitor.now();
            if has_ended {
                self.intake.ledger().queue.close(now);
            }
            if !is_stopping {
                self.start_calls();
            }
            let is_drained = has_ended && self.intake.ledger().queue.ready() == 0;
            if (is_stopping || is_drained) && self.running.is_empty() && saving.is_terminated() {
                return outcome;
            }

            if let Some(journal) = journal.filter(|_| saving.is_terminated() && outcome.is_ok()) {
                let mut ledger = self.intake.ledger();
                if save_at.is_none() && ledger.books.has_unsaved() {
                    save_at = Some(now + SAVE_DELAY);
                }
                if ledger.is_waiting_for_save() || save_at.is_some_and(|at| at <= now) {
                    save_at = None;
                    if let Some(save) = ledger.books.begin_save() {
                        saving = journal.save(save.progress, save.records).boxed().fuse();
                    }
                }
            }
            self.intake.report(self.counts);

            let due_at = self.intake.ledger().queue.deadline().filter(|_| !is_stopping);
            let wake_at = due_at.into_iter().chain(save_at.filter(|_| outcome.is_ok())).min();
            tokio::select! {
                () = self.intake.news.notified() => {}
                () = &mut self.closed => {}
                () = finish.cancelled(), if !is_stopping => {}
                () = cancel.cancelled(), if !is_cancelled => {}
                () = sleep(wake_at.unwrap_or(now).saturating_sub(now)), if wake_at.is_some() => {}
                saved = &mut saving => match saved {
                    Ok(()) => self.intake.ledger().books.saved(),
                    Err(error) => outcome = Err(error),
                },
                Some(joined) = self.running.join_next() => {
                    let mut next = Some(joined);
                    while let Some(joined) = next {
                        // A call that was cancelled is neither done nor tried again.
                        if let Ok(finished) = joined {
                            self.settle(finished);
                        }
                        next = self.running.try_join_next();
                    }
                    self.intake.held_up.wake();
                }
            }
        }
    }

    fn start_calls(&mut self) {
        let now = self.intake.monitor.now();
        let mut ledger = self.intake.ledger();
        ledger.queue.advance(now);
        while self.running.len() < self.calls.concurrency
            && let Some((key, jobs)) = ledger.start(now)
        {
            let events: Vec<Event<K>> = jobs.into_iter().map(to_event).collect();
            let id = events.first().and_then(Event::id).filter(|_| !self.calls.is_batched).cloned();
            let (handler, limit) = (self.calls.handler.clone(), self.calls.timeout);
            self.running.spawn(async move {
                let outcome = attempt(limit, || handler(events)).await;
                let outcome = outcome.unwrap_or_else(|mishap| Err(mishap.to_string()));
                Finished { key, id, outcome }
            });
        }
    }

    fn settle(&mut self, Finished { key, id, outcome }: Finished) {
        let now = self.intake.monitor.now();
        self.counts.calls += 1;
        let Err(cause) = outcome else { return self.intake.ledger().done(key, now) };
        self.counts.failures += 1;
        let (attempt, retry_in) = self.intake.ledger().failed(key, now);
        let failure =
            HandlerFailure { id, cause, attempt, retry_in, is_batch: self.calls.is_batched };
        tracing::warn!(watch = self.intake.monitor.id(), "{failure}");
        (self.calls.on_failure)(&failure);
    }

    fn ending(&self) -> Result<()> {
        self.intake.end.get().cloned().flatten().map_or(Ok(()), Err)
    }
}

/// However the task ends, the watch does not go on filling a ledger that nobody reads.
impl<K> Drop for Dispatcher<K> {
    fn drop(&mut self) {
        if self.intake.end.get().is_none() {
            self.intake.monitor.close();
        }
    }
}
