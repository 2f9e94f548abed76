//! Settles where the log starts, when the request has a tail or a time.

use super::{Host, LogOptions, Reader, cut_short, end::End};
use crate::{
    Result,
    logs::{piece::Piece, position::Position},
};

impl<H: Host> Reader<H> {
    /// Settles where the log starts, and tells where it ended then. A tail or a time is left to the
    /// kubelet, since it counts records that we cannot see.
    pub(super) async fn start(&mut self) -> Result<End> {
        let end = self.end().await?;
        let LogOptions { follow, tail_lines, since_seconds, since_time, .. } = self.options;
        // A tail that is asked for again would leave out what has been written meanwhile.
        let first_end = self.run.owed.get_or_insert_with(|| end.position.clone());
        if follow && tail_lines.is_some() && *first_end != end.position {
            self.run.position = self.run.owed.take().unwrap_or_default();
            self.settle_start();
            if tail_lines != Some(0) {
                self.tell_of_gap("the log went on before its tail could be read").await?;
            }
            return Ok(end);
        }
        // The limit must not move on while we wait or retry.
        let since_seconds = since_seconds.map(|it| it + self.asked_at.elapsed().as_secs());
        let has_since = since_seconds.is_some() || since_time.is_some();
        if (tail_lines.is_some() || has_since) && !end.is_empty() {
            let request = LogOptions { since_seconds, since_time, ..self.request(tail_lines) };
            // An answer with no line may have been cut, so it is asked for twice.
            let mut rest = self.read_start(&request, &end).await?;
            if !self.run.is_started && rest.is_none() {
                rest = self.read_start(&request, &end).await?;
            }
            if !self.run.is_started {
                let text = rest.as_ref().map_or(&[][..], Piece::text);
                let is_after_limit =
                    |last: &Piece| since_time.is_some() && last.stamp.map(|it| it.0) >= since_time;
                let is_due = tail_lines != Some(0)
                    && (!has_since || end.last.as_ref().is_some_and(is_after_limit));
                if text.is_empty() && (is_due || rest.is_some()) {
                    return Err(cut_short());
                }
                let skipped = end.rest().strip_suffix(text).ok_or_else(cut_short)?;
                self.output.skip(skipped.len());
                (self.run.position, self.run.unfinished) =
                    (end.position.clone(), end.unfinished.clone());
            }
        }
        let is_owed = self.run.position.is_at_start();
        self.run.owed = self.run.owed.take().filter(|it| is_owed && !it.is_at_start());
        self.settle_start();
        Ok(end)
    }

    /// Delivers the lines of the first answer, and gives what follows them.
    async fn read_start(&mut self, request: &LogOptions, end: &End) -> Result<Option<Piece>> {
        let (mut lines, mut last, mut had) = (0, None, 0);
        let reading = loop {
            let mut reading = self.open(request.clone(), false).await?;
            let mut has_position = had == 0;
            while let Some(piece) = self.next_of(&mut reading).await? {
                if !has_position {
                    has_position = reading.pieces == had && reading.cursor == self.run.position;
                    continue;
                }
                self.emit(&piece).await?;
                if last.is_none() {
                    (self.run.position, self.run.owed) = (Position::anywhere(), None);
                }
                self.run.position.advance(&piece);
                self.settle_start();
                lines += u64::from(piece.ends_its_line());
                last = Some(piece);
            }
            // Lines of one timestamp do not show where a cut has left us, so a second answer must.
            let is_open = !self.run.position.is_exact() && request.tail_lines != Some(lines);
            if !is_open || !has_position || reading.pieces == had {
                break reading;
            }
            had = reading.pieces;
        };
        // Among equal lines, or after the mere end of one, only the log's end shows the place.
        let is_end = |(ours, its): (&Piece, &Piece)| {
            ours == its
                || lines == 1
                    && ours.text().len() < its.text().len()
                    && its.text().ends_with(ours.text())
        };
        self.run.unfinished = reading.unfinished.clone();
        if !self.options.follow && lines > 0 {
            let is_whole = |wanted: &u64| *wanted > lines || reading.unfinished.is_none();
            self.output.lines_left =
                request.tail_lines.filter(is_whole).and_then(|it| it.checked_sub(lines));
        }
        let is_last = |end: &End| last.as_ref().zip(end.last.as_ref()).is_some_and(is_end);
        if last.is_some() && !self.run.position.is_exact() && !self.output.is_full() {
            // Lines may have come between our look at the end and the answer.
            let later = if is_last(end) { None } else { Some(self.end().await?) };
            let end = later.as_ref().unwrap_or(end);
            if is_last(end) {
                self.run.position = end.position.clone();
            }
        }
        Ok(reading.unfinished)
    }

    pub(super) fn settle_start(&mut self) {
        self.run.is_started = true;
        (self.options.tail_lines, self.options.since_seconds) = (None, None);
    }
}
