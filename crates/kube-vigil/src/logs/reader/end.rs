//! Finds where a log ends at present, and delivers nothing.

use super::{Host, Reader, cut_short, is_refusal, restarts::Slot};
use crate::{
    Result,
    logs::{piece::Piece, position::Position},
};

/// Mostly the last two records do, since each has a timestamp of its own.
const TAILS: [Option<u64>; 3] = [Some(2), Some(256), None];

#[derive(Default)]
pub(super) struct End {
    pub(super) position: Position,
    /// The piece before the position.
    pub(super) last: Option<Piece>,
    /// What follows it, with no newline.
    pub(super) unfinished: Option<Piece>,
}

impl End {
    pub(super) fn rest(&self) -> &[u8] {
        self.unfinished.as_ref().map_or(&[], |it| &it.bytes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.last.is_none() && self.unfinished.is_none()
    }
}

impl<H: Host> Reader<H> {
    /// An answer may have been cut. So it counts only if it has all the lines that were asked for,
    /// or bears out the one before it.
    pub(super) async fn end(&mut self) -> Result<End> {
        let (mut earlier, mut landmark, mut tier) = (None::<(End, u64)>, None, 0);
        loop {
            let (mut reading, mut next) = self.open_tail(TAILS[tier]).await?;
            let known = earlier.as_ref().map(|(end, _)| &end.position).filter(|it| it.is_exact());
            let mut has_passed_known = known.is_some_and(|it| !it.is_at_start()).then_some(false);
            let (mut last, mut has_passed_landmark) = (None, landmark.is_none());
            while let Some(piece) = next {
                has_passed_landmark |= landmark.as_ref() == Some(&piece);
                if known.is_some_and(|it| it.is_at(&reading.cursor)) {
                    has_passed_known = Some(true);
                }
                (last, next) = (Some(piece), reading.next().await?);
            }
            // A node that ignores timestamps may ignore the tail too, and the count then shows nothing.
            let has_all =
                Some(reading.pieces) == TAILS[tier] && self.output.has_stamps != Some(false);
            if !has_all && (!has_passed_landmark || has_passed_known == Some(false)) {
                // A busy log may have pushed those lines out of a tail.
                TAILS[tier].ok_or_else(cut_short)?;
                tier += 1;
                continue;
            }
            // The first line of a tail may lack its start, and then comes with another timestamp.
            if reading.pieces > 1 && last.as_ref().is_some_and(|it| it.offset == 0) {
                landmark = last.clone();
            }
            let end = End { position: reading.cursor, last, unfinished: reading.unfinished };
            if earlier.as_ref().is_some_and(|(it, _)| {
                it.position == end.position && !end.rest().starts_with(it.rest())
            }) {
                return Err(cut_short());
            }
            let is_same = earlier.is_some_and(|(it, pieces)| {
                (pieces, &it.last, &it.unfinished) == (reading.pieces, &end.last, &end.unfinished)
            });
            let is_whole = is_same || has_passed_known.is_some() || has_all;
            if is_whole && end.is_empty() {
                return Ok(End::default());
            }
            if is_whole && end.position.is_exact() {
                return Ok(end);
            }
            tier += usize::from(!end.position.is_exact() && !end.is_empty());
            earlier = Some((end, reading.pieces));
        }
    }

    /// Where that run ends, if the kubelet has it.
    pub(super) async fn end_of(&mut self, slot: Slot) -> Result<Option<Position>> {
        let (was_previous, readable) = (self.run.is_previous, self.run.readable);
        self.run.is_previous = slot == Slot::Previous;
        let end = self.end().await;
        (self.run.is_previous, self.run.readable) = (was_previous, readable);
        match end {
            Err(error) if is_refusal(&error) => Ok(None),
            end => Ok(Some(end?.position)),
        }
    }

    /// Whether a silent stream may have stalled, by the last two records. It is safe to cancel.
    pub(super) async fn may_have_more(&mut self, is_long_silent: bool) -> Result<bool> {
        // Without the pod, nothing else shows that the container of a stalled stream has stopped.
        if is_long_silent && self.closes_at_once().await? {
            return Ok(true);
        }
        let (mut reading, mut next) = self.open_tail(TAILS[0]).await?;
        let mut last = None;
        while let Some(piece) = next {
            (last, next) = (Some(piece), reading.next().await?);
        }
        Ok(last.map_or(reading.unfinished.is_some(), |last| !self.run.position.ends_with(&last)))
    }
}
