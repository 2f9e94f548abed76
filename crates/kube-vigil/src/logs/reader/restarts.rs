//! Goes from one run of a container to the next, and tells of what was lost between them.
//!
//! The kubelet has the logs of its latest run and of the one before. The pod's status says which
//! runs those are, but may lag behind the kubelet. So where the lines disagree with it, they count.

use std::time::Duration;

use tokio::time::timeout;

use super::{
    Host, Reader, RunState, is_refusal,
    run::{BRIEF, Found},
};
use crate::{
    Result,
    logs::{
        pod::{Run, Status},
        position::Position,
    },
};

const ROTATED: &str = "the log was rotated or replaced while it was not being read";
const RESTARTED: &str = "the container restarted before they could be read";

/// Which of its two logs the kubelet is asked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Latest,
    Previous,
}

impl<H: Host> Reader<H> {
    pub(super) fn is_new_run(&self, status: &Status) -> bool {
        status.latest.as_ref().is_some_and(|latest| {
            self.run.identity.as_ref().is_none_or(|ours| ours.id != latest.id)
        })
    }

    /// Whether the pod says that our run goes on.
    pub(super) fn is_running(&self) -> bool {
        let status = self.status.borrow();
        status.is_running && !status.is_gone && !self.is_new_run(&status)
    }

    /// With no line to go by, it is by the run before that we know whether ours is still the latest.
    pub(super) async fn find_run(&mut self, status: &Status) -> Result<()> {
        if self.run.is_previous || !self.options.follow {
            return Ok(());
        }
        if self.run.precursor.is_none() && status.is_known && status.is_first {
            self.run.precursor = Some(None);
            return Ok(());
        }
        if self.run.is_started && self.host.is_replaced().await? {
            return self.await_deletion().await;
        }
        let found = self.end_of(Slot::Previous).await?;
        // The pod says that there is one, so the kubelet may only have lost it for a moment.
        if found.is_none() && status.is_known {
            return Ok(());
        }
        let expected = self.run.precursor.get_or_insert_with(|| found.clone());
        let is_as_expected = |end: &Position| expected.as_ref().is_some_and(|it| it.is_at(end));
        self.run.is_previous = found.as_ref().is_some_and(|end| !is_as_expected(end));
        // Without the pod, nothing says that it has restarted only once.
        let has_lines = found.is_some_and(|end| !end.is_at_start());
        if self.run.is_previous && has_lines && !status.is_known && !self.run.has_closed {
            return self.tell_of_gap(RESTARTED).await;
        }
        Ok(())
    }

    /// The file no longer holds the last line that we had.
    pub(super) async fn explain_loss(&mut self, is_empty: bool) -> Result<()> {
        if !self.run.is_previous {
            if self.host.is_replaced().await? {
                return self.await_deletion().await;
            }
            if self.switch_to(Slot::Previous).await? {
                return Ok(());
            }
            // The stream has closed because the run has ended, if the pod soon says so.
            if self.run.has_closed && self.status.borrow().is_known {
                let ours = self.run.identity.clone().map(|it| it.id);
                let has_ended = |it: &Status| {
                    !it.is_running || it.latest.as_ref().map(|it| &it.id) != ours.as_ref()
                };
                let _ = timeout(BRIEF, self.status.wait_for(has_ended)).await;
            }
            if self.is_new_run(&self.status.borrow()) {
                return Ok(());
            }
        }
        let has_ended = self.run.is_previous
            || !self.is_running()
            || self.run.has_closed && self.closes_at_once().await?;
        if !(self.run.has_closed && is_empty && has_ended) {
            self.tell_of_gap(ROTATED).await?;
        }
        self.run.position = Position::default();
        (self.run.unfinished, self.run.owed) = (None, None);
        self.output.skip(0);
        if !self.run.is_previous {
            self.run.precursor = Some(self.end_of(Slot::Previous).await?);
        }
        Ok(())
    }

    /// For a reader without the pod: whether the container has stopped.
    pub(super) async fn closes_at_once(&self) -> Result<bool> {
        if self.status.borrow().is_known {
            return Ok(false);
        }
        let request = super::LogOptions { follow: true, ..self.request(Some(0)) };
        let mut reading = self.open(request, false).await?;
        // A node that ignores the tail sends its lines first.
        let end = async {
            while reading.next().await?.is_some() {}
            Result::<()>::Ok(())
        };
        Ok(matches!(timeout(BRIEF, end).await, Ok(Ok(()))))
    }

    /// Goes on in that run if it holds the position, and tells whether it does.
    async fn switch_to(&mut self, slot: Slot) -> Result<bool> {
        let was_previous = std::mem::replace(&mut self.run.is_previous, slot == Slot::Previous);
        let found = self.catch_up(None).await;
        if matches!(found, Ok(Found::All | Found::Part)) {
            return Ok(true);
        }
        self.run.is_previous = was_previous;
        match found {
            Err(error) if !is_refusal(&error) => Err(error),
            _ => Ok(false),
        }
    }

    async fn ends_at(&mut self, slot: Slot, position: &Position) -> Result<bool> {
        Ok(self.end_of(slot).await?.is_some_and(|end| position.is_at(&end)))
    }

    async fn await_deletion(&mut self) -> Result<()> {
        self.flush().await?;
        while self.status.borrow().is_known && !self.status.borrow_and_update().is_gone {
            self.pause(Duration::MAX).await;
        }
        self.leave().await
    }

    /// The pod names a later run than ours.
    pub(super) async fn move_on(&mut self, status: &Status) -> Result<()> {
        let Some(latest) = status.latest.clone() else { return Ok(()) };
        let ours = self.run.identity.clone();
        let is_next = ours.as_ref().is_some_and(|ours| Some(&ours.id) == status.previous.as_ref());
        let mut is_previous_read = is_next;
        let position = self.run.position.clone();
        let is_placed = position.is_at_start()
            || self.run.is_done && is_next && self.ends_at(Slot::Previous, &position).await?;
        if !is_placed {
            if self.switch_to(Slot::Previous).await? {
                is_previous_read = true;
            } else if self.switch_to(Slot::Latest).await? {
                // The kubelet was at this run already when we took its lines for those of an earlier one.
                (self.run.identity, self.run.is_done) = (Some(latest), false);
                return self.tell_of_gap(RESTARTED).await;
            }
        }
        if !self.run.is_done {
            if !is_previous_read {
                return self.give_run_up(RESTARTED).await;
            }
            // The kubelet was a run ahead of the pod when we read the previous one, and that was this.
            if let Some(Some(had)) = self.run.precursor.clone()
                && had.has_time()
                && self.run.position.is_at_start()
                && self.ends_at(Slot::Previous, &had).await?
            {
                (self.run.position, self.run.is_done) = (had, true);
                return self.tell_of_gap(RESTARTED).await;
            }
            self.run.is_previous = true;
            return self.read_run(status).await;
        }
        let position = self.run.position.clone();
        // While a container waits for its restart, its latest run is the previous one too.
        if position.has_time() && self.ends_at(Slot::Latest, &position).await? {
            self.run.identity = Some(latest);
            return self.tell_of_gap(RESTARTED).await;
        }
        let number = ours.map_or(0, |it| it.number);
        let (next, is_previous) = match status.previous.clone() {
            Some(id) if !is_previous_read => (Run { id, number: latest.number - 1 }, true),
            _ => (latest, false),
        };
        if next.number > number + 1 {
            self.tell_of_gap(RESTARTED).await?;
        }
        let precursor = self.run.identity.is_some().then(|| std::mem::take(&mut self.run.position));
        self.settle_start();
        self.output.skip(0);
        self.run = RunState {
            identity: Some(next),
            is_previous,
            is_started: true,
            precursor: Some(precursor),
            ..RunState::default()
        };
        Ok(())
    }

    /// The rest of the run cannot be had. There is none if its stream has closed by itself.
    pub(super) async fn give_run_up(&mut self, why: &str) -> Result<()> {
        if !self.run.has_closed {
            if let Some(rest) = self.run.unfinished.take() {
                self.emit_last(&rest).await?;
            }
            self.tell_of_gap(why).await?;
        }
        self.run.is_done = true;
        Ok(())
    }

    /// The pod was deleted.
    pub(super) async fn leave(&mut self) -> Result<()> {
        if self.run.is_done {
            return Ok(());
        }
        self.give_run_up("the pod was deleted before they could be read").await
    }
}
