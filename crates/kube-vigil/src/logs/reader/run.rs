//! Reads one run of a container to its end, and after each broken stream finds its place again.

use std::time::Duration;

use super::{Host, Reader, cut_short, end::End, reading::Reading};
use crate::{
    Result,
    logs::{piece::Piece, pod::Status, position::Position},
};

/// A stream brings what the log has, and that of a stopped container closes, well within this time.
pub(super) const BRIEF: Duration = Duration::from_secs(3);
/// So many records may be written between two requests, or else a third asks for more.
pub(super) const SLACK: u64 = 256;

/// How a reading went on from the position.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    /// It did, but ended before the place that it was to reach.
    Part,
    All,
    /// The file no longer holds the position.
    Nothing {
        is_empty: bool,
    },
}

/// What one answer has shown.
struct Pass {
    found: Found,
    /// Where it ended.
    cursor: Position,
    /// It came by the place that it was to reach, whether or not it had the position.
    has_passed_goal: bool,
}

impl<H: Host> Reader<H> {
    pub(super) async fn read_run(&mut self, status: &Status) -> Result<()> {
        if self.run.position.is_at_start() {
            self.find_run(status).await?;
            if self.run.is_done {
                return Ok(());
            }
        }
        let goal = if self.run.is_started { None } else { Some(self.start().await?) };
        if !self.options.follow || self.run.is_previous || !status.is_running || status.is_last_turn
        {
            return self.finish(goal).await;
        }
        match self.catch_up(None).await? {
            Found::Nothing { is_empty } => self.explain_loss(is_empty).await,
            _ if self.run.owed.is_some() => self.read_what_is_owed().await,
            // A balancer can close a stream as cleanly as the kubelet. But only the stream of a
            // container that has stopped closes again at once, with nothing left to read.
            _ if !status.is_known && self.run.brief_streams >= 2 => self.finish(None).await,
            _ => self.follow().await,
        }
    }

    /// The reading has not come by the place where the log once ended: it was cut, or is of another file.
    async fn read_what_is_owed(&mut self) -> Result<()> {
        let end = self.end().await?;
        match self.catch_up(Some(&end.position)).await? {
            Found::Nothing { is_empty } => self.explain_loss(is_empty).await,
            Found::Part => Err(cut_short()),
            Found::All => self.write_off_what_is_owed().await,
        }
    }

    async fn write_off_what_is_owed(&mut self) -> Result<()> {
        if self.run.owed.take().is_some() {
            self.tell_of_gap("the log was rotated before its first lines could be read").await?;
        }
        Ok(())
    }

    /// Reads as far as the log goes now, or as far as `goal`. Its last line may lack a newline.
    pub(super) async fn finish(&mut self, goal: Option<End>) -> Result<()> {
        if self.output.is_full() {
            return Ok(());
        }
        let end = match goal {
            Some(end) => end,
            None => self.end().await?,
        };
        let mut has_same_rest = self.run.unfinished == end.unfinished;
        if !self.run.position.is_at(&end.position) || !has_same_rest {
            match self.catch_up(Some(&end.position)).await? {
                Found::Nothing { is_empty } => return self.explain_loss(is_empty).await,
                Found::Part => return Err(cut_short()),
                Found::All => has_same_rest = self.run.unfinished == end.unfinished,
            }
        }
        self.write_off_what_is_owed().await?;
        // Half a line may be the work of a cut, unless two answers have it.
        let (is_at_end, may_grow) = (self.run.position.is_at(&end.position), self.may_grow());
        match (self.run.unfinished.take(), end.unfinished) {
            (Some(rest), Some(seen))
                if is_at_end
                    && (has_same_rest || may_grow && rest.bytes.starts_with(&seen.bytes)) =>
            {
                self.emit_last(&rest).await?;
            }
            (None, None) if is_at_end => {}
            (_, seen) if may_grow && (seen.is_none() || !is_at_end) => {}
            _ => return Err(cut_short()),
        }
        self.run.is_done = true;
        Ok(())
    }

    fn may_grow(&self) -> bool {
        let status = self.status.borrow();
        !self.run.is_previous && status.is_running && (status.is_known || !self.options.follow)
    }

    /// Delivers what the log has after the position. Not following, it shows a file that lacks that.
    pub(super) async fn catch_up(&mut self, goal: Option<&Position>) -> Result<Found> {
        if let Some(records) = self.run.position.records()
            && let found @ (Found::All | Found::Part) =
                self.read_on(Some(records + SLACK), goal).await?.found
        {
            return Ok(found);
        }
        let Pass { found, cursor, .. } = self.read_on(None, goal).await?;
        if !matches!(found, Found::Nothing { .. }) {
            return Ok(found);
        }
        // Only a reading that reaches the end shows what the file lacks.
        let end = self.end().await?;
        if end.position == cursor {
            return Ok(found);
        }
        let pass = self.read_on(None, Some(&end.position)).await?;
        match pass.found {
            Found::Nothing { .. } if !pass.has_passed_goal => Err(cut_short()),
            Found::Nothing { .. } => Ok(pass.found),
            _ => Ok(if goal.is_none() { Found::All } else { Found::Part }),
        }
    }

    /// Asks for the last records, or all, and delivers those after the position.
    async fn read_on(&mut self, records: Option<u64>, goal: Option<&Position>) -> Result<Pass> {
        let (mut reading, mut next) = self.open_tail(records).await?;
        let mut has_position = self.run.position.is_at_start();
        let mut has_passed_goal = goal.is_none_or(Position::is_at_start);
        while let Some(piece) = next {
            if self.take(&piece, &reading.cursor, &mut has_position).await? {
                (self.run.has_closed, self.run.brief_streams) = (false, 0);
            }
            self.run.owed.take_if(|it| it.is_at(&reading.cursor));
            has_passed_goal |= goal.is_some_and(|it| it.is_at(&reading.cursor));
            next = self.next_of(&mut reading).await?;
        }
        let found = if has_position {
            self.run.unfinished = reading.unfinished;
            if has_passed_goal { Found::All } else { Found::Part }
        } else {
            Found::Nothing { is_empty: reading.pieces == 0 && reading.unfinished.is_none() }
        };
        Ok(Pass { found, cursor: reading.cursor, has_passed_goal })
    }

    /// Delivers the piece if the reading has passed the position, and tells whether it did.
    pub(super) async fn take(
        &mut self,
        piece: &Piece,
        cursor: &Position,
        has_position: &mut bool,
    ) -> Result<bool> {
        if *has_position {
            self.emit(piece).await?;
            self.run.position.advance(piece);
            self.run.unfinished = None;
            return Ok(true);
        }
        if self.run.position.is_at(cursor) {
            *has_position = true;
            self.run.position.clone_from(cursor);
        }
        Ok(false)
    }

    pub(super) async fn next_of(&mut self, reading: &mut Reading) -> Result<Option<Piece>> {
        if self.output.is_due() {
            self.flush().await?;
        }
        reading.next().await
    }
}
