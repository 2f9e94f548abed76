//! Turns pieces back into the bytes that the log has without timestamps, and sends them.
//!
//! A node may ignore `timestamps`, and a line then starts with whatever the container wrote. Up to
//! Kubernetes 1.25, each record has one, so a long line has them within. Whether a timestamp is the
//! node's shows in the log without them.

use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use memchr::memmem;

use super::{Host, Line, LogOptions, Reader, is_refusal};
use crate::{
    Error, ErrorKind, Result,
    logs::piece::{Piece, stamps_like},
};

/// Lines that are at hand go out together, up to this size.
const BATCH: usize = 16 << 10;
/// containerd and Docker start a new record after so many bytes of a line.
const RECORD: usize = 16 << 10;
/// So many sorts of the container's own timestamps are remembered, and any further one is taken for such.
const MOST_LEADS: usize = 64;
/// How much text on each side of a timestamp is looked for.
const CONTEXT: usize = 64;
/// The search starts within a second of the line, which has no more lines than this.
const SEARCHED_ON: u32 = 100_000;

#[derive(Default)]
pub(super) struct Output {
    batch: Vec<Line>,
    batch_bytes: usize,
    bytes: u64,
    limit: Option<u64>,
    /// How many more lines a tail that is not followed may have.
    pub(super) lines_left: Option<u64>,
    /// So much of the next piece lies before the start.
    skipped: usize,
    /// Whether the node starts lines with timestamps, once we know.
    pub(super) has_stamps: Option<bool>,
    /// The present line's timestamp, as a time and as it was written.
    stamp: Option<(Timestamp, Bytes)>,
    /// How much of the present line was timestamps.
    stripped: usize,
    /// The node has put a timestamp within a line.
    stamps_records: bool,
    /// What comes before the container's own timestamps, such as `time=`.
    leads: Vec<Vec<u8>>,
}

impl Output {
    pub(super) fn new(options: &LogOptions) -> Self {
        Self { limit: options.limit_bytes, ..Self::default() }
    }

    /// How many have been emitted.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.bytes >= limit) || self.lines_left == Some(0)
    }

    pub(super) fn has_lines(&self) -> bool {
        !self.batch.is_empty()
    }

    pub(super) fn is_due(&self) -> bool {
        self.batch_bytes >= BATCH
    }

    pub(super) fn skip(&mut self, bytes: usize) {
        self.skipped = bytes;
    }

    fn push(&mut self, mut bytes: Bytes, is_cut: bool) {
        let room = self.limit.map_or(u64::MAX, |limit| limit - self.bytes);
        bytes.truncate(room.try_into().unwrap_or(usize::MAX));
        (self.bytes, self.batch_bytes) =
            (self.bytes + bytes.len() as u64, self.batch_bytes + bytes.len() + size_of::<Line>());
        self.lines_left = self.lines_left.map(|it| it - u64::from(!is_cut));
        let is_cut = is_cut && !self.is_full();
        if !bytes.is_empty() {
            self.batch.push((bytes, is_cut));
        }
    }
}

impl<H: Host> Reader<H> {
    pub(super) async fn flush(&mut self) -> Result<()> {
        self.output.batch_bytes = 0;
        match std::mem::take(&mut self.output.batch) {
            batch if batch.is_empty() => Ok(()),
            batch => self.host.send(batch).await,
        }
    }

    pub(super) async fn emit(&mut self, piece: &Piece) -> Result<()> {
        self.emit_as(piece, !piece.ends_its_line()).await
    }

    /// For what follows a run's last newline.
    pub(super) async fn emit_last(&mut self, piece: &Piece) -> Result<()> {
        self.emit_as(piece, false).await
    }

    /// If it fails, nothing of the piece has been emitted.
    async fn emit_as(&mut self, piece: &Piece, is_cut: bool) -> Result<()> {
        if self.output.is_full() {
            return Err(Error::new(ErrorKind::Closed, "all that was asked for has come"));
        }
        if piece.offset == 0 {
            self.output.stamp =
                piece.stamp.map(|(time, length)| (time, piece.bytes.slice(..length)));
            self.output.stripped = 0;
        }
        // A time to start at may lie in the future.
        let time = self.output.stamp.as_ref().map(|(time, _)| *time);
        if self.run.is_started
            && self.output.bytes == 0
            && time.is_some()
            && time < self.options.since_time
        {
            return Ok(());
        }
        let skipped = self.output.skipped.min(piece.bytes.len());
        let mut cuts =
            if self.options.timestamps { Vec::new() } else { self.stamps_in(piece).await? };
        self.output.stripped += cuts.iter().map(Range::len).sum::<usize>();
        if skipped > 0 {
            let has_more = self.options.timestamps && skipped < piece.bytes.len();
            cuts.insert(0, if has_more { piece.text_at()..skipped } else { 0..skipped });
        }
        self.output.push(without(&piece.bytes, &cuts), is_cut);
        self.output.skipped = 0;
        Ok(())
    }

    /// The places of those that the node has put there.
    async fn stamps_in(&mut self, piece: &Piece) -> Result<Vec<Range<usize>>> {
        let Some((line_time, model)) = self.output.stamp.clone() else {
            self.output.has_stamps.get_or_insert(false);
            return Ok(Vec::new());
        };
        if self.output.has_stamps.is_none() && piece.offset == 0 {
            let verdict = self.is_the_nodes(piece, 0..piece.text_at(), line_time).await?;
            // A kubelet writes nine digits of a second.
            self.output.has_stamps = Some(verdict.unwrap_or(matches!(model.len(), 31 | 36)));
        }
        if self.output.has_stamps != Some(true) {
            return Ok(Vec::new());
        }
        let mut stamps = Vec::from_iter(piece.stamp.map(|(_, length)| 0..length));
        for (time, range) in
            stamps_like(&model, &piece.bytes).filter(|(_, range)| range.start >= piece.text_at())
        {
            let stripped = self.output.stripped + stamps.iter().map(Range::len).sum::<usize>();
            let starts_a_record =
                (piece.offset + range.start).saturating_sub(stripped).is_multiple_of(RECORD)
                    && range.start > piece.text_at();
            let lead =
                &piece.bytes[range.start.saturating_sub(8).max(piece.text_at())..range.start];
            let lead =
                Vec::from_iter(lead.iter().map(|it| if it.is_ascii_digit() { b'0' } else { *it }));
            let Output { stamps_records, ref leads, .. } = self.output;
            let is_the_nodes = if starts_a_record && stamps_records {
                true
            } else if !starts_a_record
                && (leads.contains(&lead) || leads.len() == MOST_LEADS && !stamps_records)
            {
                false
            } else {
                let verdict = self.is_the_nodes(piece, range.clone(), time.min(line_time)).await?;
                self.output.stamps_records |= verdict == Some(true);
                if verdict == Some(false) && self.output.leads.len() < MOST_LEADS {
                    self.output.leads.push(lead);
                }
                verdict.unwrap_or(stamps_records || starts_a_record)
            };
            if is_the_nodes {
                stamps.push(range);
            }
        }
        Ok(stamps)
    }

    /// There is no answer if the log no longer has that line.
    async fn is_the_nodes(
        &self,
        piece: &Piece,
        stamp: Range<usize>,
        since: Timestamp,
    ) -> Result<Option<bool>> {
        let model = &piece.bytes[stamp.clone()];
        // The text around it, as far as the next timestamp.
        let others = || stamps_like(model, &piece.bytes).map(|(_, range)| range);
        let from = others().map(|it| it.end).filter(|end| *end <= stamp.start).last().unwrap_or(0);
        let to = others()
            .map(|it| it.start)
            .find(|start| *start >= stamp.end)
            .unwrap_or(piece.bytes.len());
        let before = &piece.bytes[from.max(stamp.start.saturating_sub(CONTEXT))..stamp.start];
        let joined = [before, &piece.bytes[stamp.end..to.min(stamp.end + CONTEXT)]].concat();
        let starts_line = stamp.start + piece.offset == 0;
        let verdict = |plain: &Piece| {
            if memmem::find(&plain.bytes, model).is_some() {
                Some(false)
            } else if starts_line {
                plain.bytes.starts_with(&joined).then_some(true)
            } else {
                memmem::find(&plain.bytes, &joined).map(|_| true)
            }
        };
        let since_time = Timestamp::from_second(since.as_second()).ok();
        let by_tail = self.request(self.options.tail_lines.or(self.run.readable));
        let since = LogOptions { since_time, ..self.request(None) };
        // The container may have been restarted since the line came.
        let previous = LogOptions { previous: true, ..since.clone() };
        let mut refusal = None;
        for (attempt, request) in [since, by_tail, previous].into_iter().enumerate() {
            let search = async {
                let mut reading =
                    self.open(LogOptions { timestamps: false, ..request }, false).await?;
                // Another line may have the same text, so only the timestamp's absence settles it.
                let (mut found, mut lines_since) = (None, 0);
                while let Some(plain) = reading.next().await? {
                    found = verdict(&plain).or(found);
                    lines_since += u32::from(found.is_some());
                    if found == Some(false)
                        || found.is_some() && starts_line
                        || lines_since > SEARCHED_ON
                    {
                        return Ok(found);
                    }
                }
                Ok(reading.unfinished.as_ref().and_then(verdict).or(found))
            };
            match search.await {
                Err(error) if is_refusal(&error) && attempt == 0 => refusal = Some(error),
                Err(error) if is_refusal(&error) => {}
                Ok(None) => {}
                outcome => return outcome,
            }
        }
        // A log that is only lost for a while can be asked again, unless it has yet to give a line.
        match refusal {
            Some(error) if error.code() == Some(400) && self.output.bytes > 0 => Err(error),
            _ => Ok(None),
        }
    }
}

/// `cuts` are in the order of their starts, and may overlap.
fn without(bytes: &Bytes, cuts: &[Range<usize>]) -> Bytes {
    match cuts {
        [] => bytes.clone(),
        [only] if only.start == 0 => bytes.slice(only.end..),
        _ => {
            let (mut kept, mut at) = (Vec::with_capacity(bytes.len()), 0);
            for cut in cuts {
                kept.extend_from_slice(&bytes[at..cut.start.max(at)]);
                at = at.max(cut.end);
            }
            kept.extend_from_slice(&bytes[at..]);
            kept.into()
        }
    }
}
