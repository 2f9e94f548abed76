//! Reads a followed stream, and notices when it has stalled or has started too late.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{
    Host, LogOptions, Reader,
    reading::Reading,
    run::{BRIEF, SLACK},
    status_changed,
};
use crate::{Result, logs::kubelet};

/// A quiet log cannot be told from a stalled one, so the server is asked after this long. The time
/// doubles while that shows nothing new.
const SILENCE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));

impl<H: Host> Reader<H> {
    /// Reads one followed stream, for as long as that is sound.
    pub(super) async fn follow(&mut self) -> Result<()> {
        let (opened_at, sent_before) = (Instant::now(), self.output.bytes());
        let brief_before = std::mem::take(&mut self.run.brief_streams);
        if self.host.may_follow(self.output.has_lines()) {
            // A stream that starts after the position has overshot it, so each next one asks for more.
            let records = match self.run.overshoots {
                overshoots @ 0..3 => {
                    self.run.position.records().map(|it| it + (SLACK << (4 * overshoots)))
                }
                _ => None,
            };
            let is_whole =
                records.is_none() || self.run.readable.is_some_and(|it| Some(it) <= records);
            let records = if is_whole { self.run.readable } else { records };
            let mut reading =
                self.open(LogOptions { follow: true, ..self.request(records) }, is_whole).await?;
            self.host.started();
            let has_closed = match self.read_stream(&mut reading).await {
                Err(error) if kubelet::is_container_removed(&error) => true,
                has_closed => has_closed?,
            };
            let is_brief = self.output.bytes() == sent_before && opened_at.elapsed() < BRIEF;
            self.run.brief_streams =
                if has_closed { u32::from(is_brief) * brief_before + 1 } else { 0 };
            self.run.has_closed = has_closed && reading.unfinished.is_none();
            if has_closed {
                self.run.unfinished = reading.unfinished;
            }
        }
        self.flush().await?;
        // If the container has stopped, the pod will soon say so.
        let is_quiet = self.output.bytes() == sent_before
            && (self.status.borrow().is_known || self.run.brief_streams == 0);
        let least = Duration::from_millis(if is_quiet { 1000 } else { 100 });
        if self.is_running() {
            self.pause(least.saturating_sub(opened_at.elapsed())).await;
        }
        Ok(())
    }

    /// Tells whether the server closed it after the position.
    async fn read_stream(&mut self, reading: &mut Reading) -> Result<bool> {
        let mut has_position = self.run.position.is_at_start();
        let (opened_at, mut silence, mut is_suspect) = (Instant::now(), SILENCE.0, false);
        loop {
            while let Some(piece) = reading.at_hand()? {
                if has_position && !self.host.may_follow(true) {
                    return Ok(false);
                }
                if self.take(&piece, &reading.cursor, &mut has_position).await? {
                    (silence, is_suspect) = (SILENCE.0, false);
                }
                if self.output.is_due() {
                    self.flush().await?;
                }
            }
            if has_position {
                (self.run.overshoots, self.run.has_closed) = (0, false);
            }
            if reading.has_ended() && has_position || !self.host.may_follow(self.output.has_lines())
            {
                return Ok(reading.has_ended() && has_position);
            }
            self.flush().await?;
            if !has_position && (reading.has_ended() || opened_at.elapsed() > SILENCE.0) {
                self.run.overshoots += 1;
                return Ok(false);
            }
            let status = self.status.borrow_and_update().clone();
            if status.is_last_turn && self.is_running() {
                return Ok(false);
            }
            let is_overdue = !has_position || is_suspect || !self.is_running();
            tokio::select! {
                biased;
                arrived = timeout(if is_overdue { BRIEF } else { silence }, reading.arrival()) => match arrived {
                    Ok(outcome) => { outcome?; continue }
                    Err(_) if is_overdue => {
                        self.run.overshoots += u32::from(!has_position);
                        return Ok(false);
                    }
                    Err(_) => {}
                },
                () = status_changed(&mut self.status) => continue,
            }
            // The check may have to wait for its turn, and the stream must be read meanwhile.
            let probe = tokio::select! {
                biased;
                arrived = reading.arrival() => { arrived?; continue }
                probe = self.may_have_more(silence > SILENCE.0) => probe,
            };
            // A check that fails is no reason to give up a stream that may be sound.
            is_suspect = probe.unwrap_or(false);
            silence = (silence * 2).min(SILENCE.1);
        }
    }
}
