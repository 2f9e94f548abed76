//! The task that calls the handler, times its retries and saves the checkpoint.

use std::{any::Any, collections::BTreeSet, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use kube_vigil_proto::Backoff;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Calls, HandlerFailure,
    intake::{Intake, to_event},
    ledger::Key,
};
use crate::{Event, ObjectId, Result, checkpoint::Journal};

/// Finished work waits this long for company. That leaves most of a second for the disk.
const SAVE_DELAY: Duration = Duration::from_millis(200);
/// How long an object rests after its handler has failed.
const REST: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(30), jitter: 0.25 };

pub(super) struct Dispatcher<K> {
    intake: Arc<Intake<K>>,
    calls: Calls<K>,
    /// Start no more calls.
    finish: CancellationToken,
    /// Drop the running ones too.
    cancel: CancellationToken,
    /// The user closes the watch. One that gave up no longer tells of that.
    closed: Fuse<BoxFuture<'static, ()>>,
    running: JoinSet<Finished>,
    resting: BTreeSet<(Instant, Key)>,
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
        finish: CancellationToken,
        cancel: CancellationToken,
        closed: BoxFuture<'static, ()>,
    ) -> Self {
        let (closed, running, resting) = (closed.fuse(), JoinSet::new(), BTreeSet::new());
        Self { intake, calls, finish, cancel, closed, running, resting }
    }

    pub(super) async fn run(mut self, mut journal: Option<Journal>) -> Result<()> {
        if let Some(journal) = &mut journal
            && !Self::check_cluster(&self.intake, journal).await?
        {
            return self.ending();
        }
        self.work(journal.as_ref()).await?;
        let last = self.intake.ledger().begin_save();
        if let Some((journal, batch)) = journal.zip(last) {
            journal.save(batch.progress, batch.records).await?;
        }
        self.ending()
    }

    /// False if the watch ends first. Until the server answers the watch, it alone retries.
    async fn check_cluster(intake: &Intake<K>, journal: &mut Journal) -> Result<bool> {
        intake.news.notified().await;
        let ended = async {
            while intake.end.get().is_none() {
                intake.monitor.set_backlog_since(intake.ledger().oldest());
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
        loop {
            let end = self.intake.end.get();
            let was_closed = (matches!(end, Some(None)) || self.closed.is_terminated())
                && !self.finish.is_cancelled();
            if !is_cancelled && (was_closed || self.cancel.is_cancelled()) {
                is_cancelled = true;
                self.running.abort_all();
            }
            let is_ending =
                is_cancelled || end.is_some() || self.finish.is_cancelled() || outcome.is_err();
            if is_ending && self.running.is_empty() && saving.is_terminated() {
                return outcome;
            }
            if !is_ending {
                self.start_calls();
            }

            let now = Instant::now();
            if let Some(journal) = journal.filter(|_| saving.is_terminated() && outcome.is_ok()) {
                let mut ledger = self.intake.ledger();
                if save_at.is_none() && ledger.has_unsaved() {
                    save_at = Some(now + SAVE_DELAY);
                }
                if ledger.is_waiting_for_save() || save_at.is_some_and(|at| at <= now) {
                    save_at = None;
                    if let Some(batch) = ledger.begin_save() {
                        saving = journal.save(batch.progress, batch.records).boxed().fuse();
                    }
                }
            }
            self.intake.monitor.set_backlog_since(self.intake.ledger().oldest());

            let retry_at = self.resting.first().map(|(at, _)| *at).filter(|_| !is_ending);
            let wake_at = retry_at.into_iter().chain(save_at).min();
            tokio::select! {
                () = self.intake.news.notified() => {}
                () = &mut self.closed => {}
                () = self.cancel.cancelled(), if !is_cancelled => {}
                () = sleep_until(wake_at.unwrap_or(now)), if wake_at.is_some() => {}
                saved = &mut saving => match saved {
                    Ok(()) => self.intake.ledger().saved(),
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
        let now = Instant::now();
        let mut ledger = self.intake.ledger();
        while self.resting.first().is_some_and(|(at, _)| *at <= now) {
            if let Some((_, key)) = self.resting.pop_first() {
                ledger.retry(key);
            }
        }
        while self.running.len() < self.calls.concurrency
            && let Some((key, job)) = ledger.start()
        {
            let event = to_event(job);
            let id = event.id().cloned();
            self.running.spawn(self.call(event).map(|outcome| Finished { key, id, outcome }));
        }
    }

    fn call(&self, event: Event<K>) -> impl Future<Output = Result<(), String>> + use<K> {
        let (handler, limit) = (self.calls.handler.clone(), self.calls.timeout);
        let call = async move {
            let Some(limit) = limit else { return handler(event).await };
            let outcome = timeout(limit, handler(event)).await;
            outcome.unwrap_or_else(|_| Err(format!("timed out after {limit:?}")))
        };
        let call = AssertUnwindSafe(call).catch_unwind();
        call.map(|outcome| outcome.unwrap_or_else(|panic| Err(describe(&*panic))))
    }

    fn settle(&mut self, Finished { key, id, outcome }: Finished) {
        let Err(cause) = outcome else { return self.intake.ledger().done(key) };
        let attempt = self.intake.ledger().failed(key.clone());
        let retry_in = REST.delay(attempt.saturating_sub(1));
        self.resting.insert((Instant::now() + retry_in, key));
        let failure = HandlerFailure { id, cause, attempt, retry_in };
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

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    text.map_or_else(|| "panicked".into(), |text| format!("panicked: {text}"))
}
