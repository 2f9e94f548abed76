//! Reads a log in which each line starts with its time.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

use super::{End, LineReader, Read, position::Mark};
use crate::{Result, call::Call, error::bad_answer};

/// RFC 3339 with nanoseconds and an offset.
const LONGEST_TIMESTAMP: usize = 35;

/// One line or piece, as the kubelet gave it.
#[derive(PartialEq)]
pub(super) struct Entry {
    pub(super) mark: Mark,
    /// With the timestamp, if it has one.
    pub(super) bytes: Bytes,
    pub(super) text_at: usize,
    pub(super) end: End,
}

pub(super) struct Entries {
    reader: LineReader,
    pub(super) patience: Duration,
    /// A line without a time has that of the one before it.
    time: Timestamp,
    is_mid_line: bool,
    pub(super) fell_silent: bool,
}

impl Entries {
    /// With a `patience`, that much silence ends the reading. Else the call's deadline applies.
    pub(super) async fn open(call: Call, patience: Option<Duration>) -> Result<Self> {
        let mut reply = call.open().await?;
        if patience.is_some() {
            reply.lift_deadline();
        }
        let (reader, patience) = (LineReader::new(reply), patience.unwrap_or(Duration::MAX));
        Ok(Self {
            reader,
            patience,
            time: Timestamp::UNIX_EPOCH,
            is_mid_line: false,
            fell_silent: false,
        })
    }

    pub(super) async fn next(&mut self) -> Result<Option<Entry>> {
        let read = self.reader.next(self.patience).await?;
        self.fell_silent = matches!(read, Read::Silent);
        let Read::Piece(bytes, end) = read else { return Ok(None) };
        let was_mid_line = std::mem::replace(&mut self.is_mid_line, end == End::Limit);
        let stamp = timestamp_of(&bytes).filter(|_| !was_mid_line);
        // The kubelet tells of a log that it cannot read in this way, in the body of a 200.
        if stamp.is_none() && !was_mid_line && end == End::Body {
            return Err(bad_answer(format!(
                "the log ends with {:.200?}",
                String::from_utf8_lossy(&bytes)
            )));
        }
        let (time, text_at) = stamp.unwrap_or((self.time, 0));
        self.time = time;
        Ok(Some(Entry { mark: Mark::new(time, &bytes[text_at..]), bytes, text_at, end }))
    }
}

/// The time, and where the text starts.
fn timestamp_of(line: &[u8]) -> Option<(Timestamp, usize)> {
    let space = line.iter().take(LONGEST_TIMESTAMP + 1).position(|byte| *byte == b' ')?;
    Some((str::from_utf8(&line[..space]).ok()?.parse().ok()?, space + 1))
}
