//! The task that calls the handler, times its retries and saves the checkpoint.

use std::{
    fmt,
    future::{pending, poll_fn},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use tokio::{sync::Notify, task::JoinSet, time::sleep};

use super::{
    backlog::RecordKey,
    handling::{StopSignals, Tenure},
    intake::{Intake, to_event},
    watch::HandledWatch,
};
use crate::{Error, ErrorKind, Event, ObjectId, Result, error::unfinished, queue::attempt};

/// How long a drain gives the watches to prove that they have missed nothing, and a checkpoint to
/// learn which cluster this is.
const LAST_PROOF: Duration = Duration::from_secs(5);

/// Each event comes with the position of its watch. There is one, unless calls are batched.
pub(super) type Handler<K> =
    dyn Fn(Vec<(usize, Event<K>)>) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// How the handler is called.
pub(super) struct Calls<K> {
    pub(super) handler: Arc<Handler<K>>,
    pub(super) is_batched: bool,
    pub(super) concurrency: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) on_failure: Arc<dyn Fn(&HandlerFailure) + Send + Sync>,
}

/// A call of a handler that returned an error, panicked or timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HandlerFailure {
    /// The position of the event's query. For a batch, that of the first that has events in it.
    pub query: usize,
    /// The event's object. `None` for [`Event::Synced`], and for a batch.
    pub id: Option<ObjectId>,
    /// The text of the error or the panic.
    pub cause: String,
    /// Failures in a row for this object.
    pub attempt: u32,
    /// How long the object now rests.
    pub retry_in: Duration,
    is_batch: bool,
}

pub(super) struct Dispatcher<K> {
    watches: Vec<HandledWatch<K>>,
    wakeup: Arc<Notify>,
    calls: Calls<K>,
    signals: StopSignals,
    tenure: Tenure,
    running: JoinSet<Finished>,
    /// The watch that was last given a call, so that a busy one starves no other.
    turn: usize,
}

struct Finished {
    /// The watches that the call had events of, each with its key there.
    parts: Vec<(usize, RecordKey)>,
    id: Option<ObjectId>,
    /// There is none if the term ended first.
    outcome: Option<Result<(), String>>,
}

impl<K: Send + Sync + 'static> Dispatcher<K> {
    pub(super) fn new(
        watches: Vec<HandledWatch<K>>,
        wakeup: Arc<Notify>,
        calls: Calls<K>,
        signals: StopSignals,
        tenure: Tenure,
    ) -> Self {
        Self { watches, wakeup, calls, signals, tenure, running: JoinSet::new(), turn: 0 }
    }

    pub(super) fn intakes(&self) -> Vec<Arc<Intake<K>>> {
        self.watches.iter().map(|watch| watch.intake.clone()).collect()
    }

    pub(super) async fn run(mut self) -> Result<()> {
        // A drain must cover every change before it, so the rest of the dispatcher gets a token of
        // its own, which is cancelled only once the watches have caught up.
        let asked = std::mem::take(&mut self.signals.drain);
        let (drain, intakes, mut gap) = (self.signals.drain.clone(), self.intakes(), None);
        let catching_up = async {
            asked.cancelled().await;
            let proofs = intakes.iter().map(|intake| intake.monitor.catch_up(LAST_PROOF));
            gap = try_join_all(proofs).await.err().filter(|it| it.kind() != ErrorKind::Closed);
            drain.cancel();
            pending().await
        };
        tokio::select! {
            outcome = self.handle_all() => outcome?,
            never = catching_up => return never,
        }
        if let Some(error) = self.watches.iter().find_map(HandledWatch::error) {
            return Err(error);
        }
        if let Some(gap) = gap {
            return Err(unfinished(format!("changes may be missing: {gap}")));
        }
        let undone: usize = self.watches.iter().map(|it| it.intake.ledger().undone()).sum();
        let is_kept = self.watches.iter().all(|watch| watch.journal.is_some());
        let fate = match (undone, is_kept) {
            (0, _) => return Ok(()),
            (_, true) if !asked.is_cancelled() => return Ok(()),
            (_, true) => "the next start gets them",
            (_, false) => "no checkpoint keeps them",
        };
        Err(unfinished(format!("{undone} event(s) were not handled; {fate}")))
    }

    async fn handle_all(&mut self) -> Result<()> {
        if self.check_cluster().await? {
            self.work().await?;
            for watch in &mut self.watches {
                watch.save_at_the_end().await?;
            }
        }
        Ok(())
    }

    /// Makes sure that the checkpoint is of this cluster. False if the session ends first. It asks
    /// only once the server has answered a watch, so that in an outage only the watches retry.
    async fn check_cluster(&mut self) -> Result<bool> {
        let (intakes, wakeup) = (self.intakes(), &self.wakeup);
        let journals = self.watches.iter_mut().filter_map(|watch| watch.journal.as_mut());
        let checks: Vec<_> = journals.map(|journal| journal.check_cluster()).collect();
        if checks.is_empty() {
            return Ok(true);
        }
        let has_ended = || intakes.iter().any(|intake| intake.end.get().is_some());
        let check = async {
            wakeup.notified().await;
            let ended = async {
                while !has_ended() {
                    intakes.iter().for_each(|intake| intake.report(Default::default()));
                    wakeup.notified().await;
                }
            };
            tokio::select! {
                biased;
                () = ended => Ok(false),
                checked = try_join_all(checks) => checked.map(|_| true),
            }
        };
        tokio::select! {
            biased;
            () = self.signals.to_stop() => Ok(false),
            checked = self.tenure.run(check) => checked.unwrap_or(Ok(false)),
            () = self.signals.drain.cancelled().then(|()| sleep(LAST_PROOF)) => Ok(false),
        }
    }

    async fn work(&mut self) -> Result<()> {
        let (signals, tenure) = (self.signals.clone(), self.tenure.clone());
        let (mut outcome, mut is_cancelled) = (Ok(()), false);
        loop {
            let was_closed =
                self.watches.iter().any(HandledWatch::was_closed) && !signals.is_given();
            if !is_cancelled && (was_closed || signals.cancel.is_cancelled() || !tenure.is_held()) {
                is_cancelled = true;
                self.running.abort_all();
            }
            let errors: Vec<_> = self.watches.iter().filter_map(HandledWatch::error).collect();
            // A watch that gives up has the others' events handled. One that cannot start does not.
            let cannot_start =
                self.watches.len() > 1 && errors.iter().any(|it| it.kind() != ErrorKind::GaveUp);
            let is_stopping =
                is_cancelled || signals.finish.is_cancelled() || outcome.is_err() || cannot_start;
            let is_ending = is_stopping || signals.is_given() || !errors.is_empty();
            for watch in &mut self.watches {
                watch.advance(is_ending);
            }
            if !is_stopping {
                self.start_calls();
            }
            let is_over = is_stopping || self.watches.iter().all(HandledWatch::is_drained);
            if is_over
                && self.running.is_empty()
                && !self.watches.iter().any(HandledWatch::is_saving)
            {
                return outcome;
            }

            let mut pause = None;
            for watch in &mut self.watches {
                let next_save = if outcome.is_ok() { watch.save_if_due() } else { None };
                let next_call = if is_stopping { None } else { watch.next_call_in() };
                pause = [pause, next_save, next_call].into_iter().flatten().min();
                watch.intake.report(watch.counts);
            }
            tokio::select! {
                () = self.wakeup.notified() => {}
                () = signals.drain.cancelled(), if !is_ending => {}
                () = signals.finish.cancelled(), if !is_stopping => {}
                () = signals.cancel.cancelled(), if !is_cancelled => {}
                _ = tenure.run(pending::<()>()), if !is_cancelled => {}
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
                polled = poll_fn(|cx| poll_watches(&mut self.watches, cx)) => outcome = outcome.and(polled),
                Some(joined) = self.running.join_next() => {
                    let mut next = Some(joined);
                    while let Some(joined) = next {
                        // A call that was cancelled is neither done nor tried again.
                        if let Ok(finished) = joined {
                            self.settle(finished);
                        }
                        next = self.running.try_join_next();
                    }
                }
            }
        }
    }

    fn start_calls(&mut self) {
        if self.calls.is_batched {
            return self.start_batch();
        }
        let mut without_work = 0;
        while self.running.len() < self.calls.concurrency && without_work < self.watches.len() {
            self.turn = (self.turn + 1) % self.watches.len();
            if self.watches[self.turn].take_part() {
                without_work = 0;
                self.call();
            } else {
                without_work += 1;
            }
        }
    }

    /// Each watch collects its own part, and the batch starts once no other part is on its way.
    fn start_batch(&mut self) {
        if !self.running.is_empty() {
            return;
        }
        let mut has_parts = false;
        for watch in &mut self.watches {
            has_parts |= watch.take_part();
        }
        if has_parts && !self.watches.iter().any(HandledWatch::has_part_coming) {
            self.call();
        }
    }

    /// Calls the handler with the parts that the watches have taken.
    fn call(&mut self) {
        let (mut parts, mut events) = (Vec::new(), Vec::new());
        for (position, watch) in self.watches.iter_mut().enumerate() {
            let Some((key, jobs)) = watch.part.take() else { continue };
            parts.push((position, key));
            events.extend(jobs.into_iter().map(|job| (position, to_event(job))));
        }
        let first = if self.calls.is_batched { None } else { events.first() };
        let id = first.and_then(|(_, event)| event.id()).cloned();
        let (handler, limit) = (self.calls.handler.clone(), self.calls.timeout);
        let tenure = self.tenure.clone();
        self.running.spawn(async move {
            let outcome = tenure.run(attempt(limit, || handler(events))).await;
            let outcome = outcome.map(|it| it.unwrap_or_else(|aborted| Err(aborted.to_string())));
            Finished { parts, id, outcome }
        });
    }

    fn settle(&mut self, Finished { parts, id, outcome }: Finished) {
        let Some(outcome) = outcome else { return };
        let mut first_retry = None;
        for (query, key) in parts {
            let retry = self.watches[query].settle(key, outcome.is_ok());
            first_retry = first_retry.or(retry.map(|retry| (query, retry)));
        }
        let (Err(cause), Some((query, (attempt, retry_in)))) = (outcome, first_retry) else {
            return;
        };
        let is_batch = self.calls.is_batched;
        let failure = HandlerFailure { query, id, cause, attempt, retry_in, is_batch };
        tracing::warn!(watch = self.watches[query].intake.monitor.id(), "{failure}");
        (self.calls.on_failure)(&failure);
    }
}

fn poll_watches<K>(watches: &mut [HandledWatch<K>], cx: &mut Context<'_>) -> Poll<Result<()>> {
    let ready = watches.iter_mut().map(|watch| watch.poll(cx)).find(Poll::is_ready);
    ready.unwrap_or(Poll::Pending)
}

impl<K> Clone for Calls<K> {
    fn clone(&self) -> Self {
        Self { handler: self.handler.clone(), on_failure: self.on_failure.clone(), ..*self }
    }
}

impl fmt::Display for HandlerFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, cause, attempt, retry_in, is_batch, .. } = self;
        let no_object = if *is_batch { "a batch" } else { "Synced" };
        let subject = id.as_ref().map_or_else(|| no_object.into(), ObjectId::to_string);
        let seconds = retry_in.as_secs_f64();
        let text =
            format!("the handler failed for {subject}: {cause}; retry {attempt} in {seconds:.1} s");
        // An error's text escapes control characters.
        Error::new(ErrorKind::Closed, text).fmt(f)
    }
}
