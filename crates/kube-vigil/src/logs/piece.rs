//! Cuts the bytes of one answer into lines, and a long line into pieces.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use jiff::Timestamp;

use super::kubelet;
use crate::{Result, error::bad_answer};

/// So that a log without newlines cannot fill the memory.
const LINE_LIMIT: usize = 1 << 20;
/// RFC 3339 with nanoseconds and an offset, and a space.
const LONGEST_STAMP: usize = 36;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    /// As they came, with the timestamp and the newline.
    pub(super) bytes: Bytes,
    /// The time that the line starts with, and where its text starts. It may be the container's own.
    pub(super) stamp: Option<(Timestamp, usize)>,
    /// How much of its line came in earlier pieces.
    pub(super) offset: usize,
}

#[derive(Default)]
pub(super) struct Splitter {
    unread: BytesMut,
    /// So many of the unread bytes are known to hold no newline.
    searched: usize,
    offset: usize,
}

impl Piece {
    pub(super) fn text_at(&self) -> usize {
        self.stamp.map_or(0, |(_, length)| length)
    }

    pub(super) fn text(&self) -> &[u8] {
        &self.bytes[self.text_at()..]
    }

    pub(super) fn ends_its_line(&self) -> bool {
        self.bytes.ends_with(b"\n")
    }
}

impl Splitter {
    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
    }

    /// Where a long line is cut depends on its bytes alone, so a second reading gives the same pieces.
    pub(super) fn next(&mut self) -> Result<Option<Piece>> {
        let within_limit = self.unread.len().min(LINE_LIMIT + LONGEST_STAMP);
        if let Some(at) = memchr::memchr(b'\n', &self.unread[self.searched..within_limit]) {
            return self.take(self.searched + at + 1).map(Some);
        }
        self.searched = within_limit;
        if within_limit < LINE_LIMIT + LONGEST_STAMP {
            return Ok(None);
        }
        // The cut splits neither a timestamp nor a character.
        let mut near = (LINE_LIMIT + 1 - LONGEST_STAMP..=LINE_LIMIT).rev();
        let stamp = near.clone().find(|at| stamp_of(&self.unread[*at..within_limit]).is_some());
        let cut = stamp.or_else(|| near.find(|at| self.unread[*at] & 0xC0 != 0x80));
        self.take(cut.unwrap_or(LINE_LIMIT)).map(Some)
    }

    /// What follows the last newline, once the answer has ended.
    pub(super) fn rest(&mut self) -> Result<Option<Piece>> {
        (!self.unread.is_empty()).then(|| self.take(self.unread.len())).transpose()
    }

    fn take(&mut self, length: usize) -> Result<Piece> {
        let (bytes, offset) = (self.unread.split_to(length).freeze(), self.offset);
        let stamp = if offset == 0 { stamp_of(&bytes) } else { None };
        let piece = Piece { stamp, bytes, offset };
        (self.searched, self.offset) = (0, if piece.ends_its_line() { 0 } else { offset + length });
        if offset == 0 && !piece.ends_its_line() && kubelet::is_failure(&piece.bytes) {
            let words = String::from_utf8_lossy(&piece.bytes[..length.min(200)]);
            return Err(bad_answer(format!("the kubelet says {words:?}")));
        }
        Ok(piece)
    }
}

/// The time that `text` starts with, and its length with the space after it.
fn stamp_of(text: &[u8]) -> Option<(Timestamp, usize)> {
    if !text.first()?.is_ascii_digit() || text.get(10) != Some(&b'T') {
        return None;
    }
    let space = text.iter().take(LONGEST_STAMP).position(|byte| *byte == b' ')?;
    Some((str::from_utf8(&text[..space]).ok()?.parse().ok()?, space + 1))
}

/// The timestamps within `text` that are written like `model`, which is one with its space.
pub(super) fn stamps_like<'a>(
    model: &'a [u8],
    text: &'a [u8],
) -> impl Iterator<Item = (Timestamp, Range<usize>)> + 'a {
    let zone = model[model.len() - 2];
    memchr::memchr_iter(zone, text).filter_map(move |at| {
        let range = (at + 2).checked_sub(model.len())?..at + 2;
        let candidate = text.get(range.clone()).filter(|it| it.ends_with(b" "))?;
        let (time, _) = stamp_of(candidate).filter(|(_, length)| *length == model.len())?;
        Some((time, range))
    })
}
