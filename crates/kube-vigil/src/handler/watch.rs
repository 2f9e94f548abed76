//! One watch as the dispatcher sees it: its ledger, its checkpoint, and how it ended.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use kube_vigil_proto::Time;

use super::{
    backlog::{Job, RecordKey},
    intake::Intake,
};
use crate::{Error, Health, Object, Result, checkpoint::Journal, engine::HandlerCounts};

/// A save waits this long, so that it covers more work. We promise a save within a second, and this
/// leaves most of that for the disk.
const SAVE_DELAY: Duration = Duration::from_millis(200);

pub(super) struct HandledWatch<K> {
    pub(super) intake: Arc<Intake<K>>,
    pub(super) journal: Option<Journal>,
    pub(super) counts: HandlerCounts,
    /// The events for the next call, under their key.
    pub(super) part: Option<(RecordKey, Vec<Job<Object<K>>>)>,
    closing: Closing,
    /// Completes when the first list has worked or failed. A batch waits for no more than that.
    first_list: Option<BoxFuture<'static, ()>>,
    save_at: Option<Time>,
    saving: Option<BoxFuture<'static, Result<()>>>,
}

enum Closing {
    /// Completes when the user closes the watch. One that gave up no longer tells of that.
    Awaited(BoxFuture<'static, ()>),
    ByTheUser,
    ByUs,
}

impl<K> HandledWatch<K> {
    pub(super) fn new(
        intake: Arc<Intake<K>>,
        journal: Option<Journal>,
        closed: BoxFuture<'static, ()>,
    ) -> Self {
        let monitor = intake.monitor.clone();
        let is_decided = |health: &Health| health.synced || health.failures_in_a_row > 0;
        let first_list = async move { drop(monitor.until(is_decided).await) };
        Self {
            intake,
            journal,
            counts: HandlerCounts::default(),
            part: None,
            closing: Closing::Awaited(closed),
            first_list: Some(first_list.boxed()),
            save_at: None,
            saving: None,
        }
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.intake.end.get().cloned().flatten()
    }

    pub(super) fn was_closed(&self) -> bool {
        match self.closing {
            Closing::Awaited(_) => matches!(self.intake.end.get(), Some(None)),
            Closing::ByTheUser => true,
            Closing::ByUs => false,
        }
    }

    /// Brings the queue up to the present. Once the watch has ended, each event gets one last call.
    pub(super) fn advance(&mut self, stops_watching: bool) {
        let (monitor, has_ended) = (&self.intake.monitor, self.has_ended());
        if stops_watching && !has_ended && matches!(self.closing, Closing::Awaited(_)) {
            self.closing = Closing::ByUs;
            monitor.close();
        }
        let mut ledger = self.intake.ledger();
        if has_ended {
            ledger.close(monitor.now());
        }
        ledger.queue.advance(monitor.now());
    }

    /// Tells whether there are events for the next call.
    pub(super) fn take_part(&mut self) -> bool {
        if self.part.is_none() {
            self.part = self.intake.ledger().start(self.intake.monitor.now());
        }
        self.part.is_some()
    }

    /// Whether it is listing, debouncing or resting. One that cannot list holds up no other.
    pub(super) fn has_part_coming(&self) -> bool {
        let ledger = self.intake.ledger();
        if self.part.is_some() {
            false
        } else if self.has_ended() {
            !ledger.is_drained()
        } else if ledger.is_synced() {
            ledger.tracker.outstanding() > 0
        } else {
            !self.intake.monitor.has_failed_to_sync()
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.part.is_none() && self.intake.ledger().is_drained()
    }

    pub(super) fn next_call_in(&self) -> Option<Duration> {
        let due_at = self.intake.ledger().queue.deadline()?;
        Some(due_at.saturating_sub(self.intake.monitor.now()))
    }

    /// After a failure, it gives the key's failures in a row, and how long it rests.
    pub(super) fn settle(&mut self, key: RecordKey, is_done: bool) -> Option<(u32, Duration)> {
        let (now, mut ledger) = (self.intake.monitor.now(), self.intake.ledger());
        self.counts.calls += 1;
        self.counts.failures += u64::from(!is_done);
        let retry = if is_done {
            ledger.done(key, now);
            None
        } else {
            Some(ledger.failed(key, now))
        };
        drop(ledger);
        self.intake.held_up.wake();
        retry
    }

    pub(super) fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    /// Begins a save, or tells how long it is until the next.
    pub(super) fn save_if_due(&mut self) -> Option<Duration> {
        let (Some(journal), None) = (&self.journal, &self.saving) else { return None };
        let (now, mut ledger) = (self.intake.monitor.now(), self.intake.ledger());
        if self.save_at.is_none() && ledger.tracker.has_unsaved() {
            self.save_at = Some(now + SAVE_DELAY);
        }
        if ledger.is_waiting_for_save() || self.save_at.is_some_and(|at| at <= now) {
            self.save_at = None;
            self.saving =
                ledger.tracker.begin_save().map(|it| journal.save(it.progress, it.records));
        }
        self.save_at.map(|at| at - now)
    }

    pub(super) async fn save_at_the_end(&mut self) -> Result<()> {
        let last = self.intake.ledger().tracker.begin_save();
        let Some((journal, save)) = self.journal.as_ref().zip(last) else { return Ok(()) };
        journal.save(save.progress, save.records).await
    }

    /// Ready when a save has ended, or when there is news that does not come through the ledger.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Closing::Awaited(closed) = &mut self.closing
            && closed.poll_unpin(cx).is_ready()
        {
            self.closing = Closing::ByTheUser;
            return Poll::Ready(Ok(()));
        }
        if self.first_list.take_if(|list| list.poll_unpin(cx).is_ready()).is_some() {
            return Poll::Ready(Ok(()));
        }
        let Some(saving) = &mut self.saving else { return Poll::Pending };
        let saved = ready!(saving.poll_unpin(cx));
        self.saving = None;
        Poll::Ready(saved.map(|()| self.intake.ledger().tracker.saved()))
    }

    fn has_ended(&self) -> bool {
        self.intake.end.get().is_some()
    }
}

/// However the task ends, the watch does not go on filling a ledger that nobody reads.
impl<K> Drop for HandledWatch<K> {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.intake.monitor.close();
        }
    }
}
