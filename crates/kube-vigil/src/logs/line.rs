//! A log's lines, and how its bytes are cut into them.

use std::{sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use tokio::time::timeout;

use crate::{Result, call::Reply};

/// A longer line arrives in pieces, so that a log without newlines cannot fill the memory.
const LINE_LIMIT: usize = 1 << 20;

/// One line of a container's log.
#[derive(Clone, Debug)]
pub struct LogLine {
    origin: Arc<Origin>,
    text: String,
    is_cut: bool,
}

impl LogLine {
    pub(crate) fn new(origin: &Arc<Origin>, bytes: &[u8], end: End) -> Self {
        let bytes = bytes.strip_suffix(b"\r").filter(|_| end == End::Newline).unwrap_or(bytes);
        let text = String::from_utf8_lossy(bytes).into_owned();
        Self { origin: origin.clone(), text, is_cut: end == End::Limit }
    }

    /// The pod's namespace.
    pub fn namespace(&self) -> &str {
        &self.origin.namespace
    }

    /// The pod's name.
    pub fn pod(&self) -> &str {
        &self.origin.pod
    }

    /// The container's name.
    pub fn container(&self) -> &str {
        &self.origin.container
    }

    /// The line without its ending, and with any control characters that the container wrote.
    /// What is not UTF-8 becomes U+FFFD. A line of more than 1 MiB arrives in pieces.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether this is such a piece, and the container's next one goes on with the same line.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}

#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) namespace: String,
    pub(crate) pod: String,
    pub(crate) container: String,
}

/// What ends a piece of a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Newline,
    Limit,
    /// The body ended in the middle of a line.
    Body,
}

pub(crate) enum Read {
    Piece(Bytes, End),
    Ended,
    /// No byte came in the time given.
    Silent,
}

pub(crate) struct LineReader {
    reply: Reply,
    unread: BytesMut,
    /// So many of the unread bytes are known to hold no newline.
    searched: usize,
}

impl LineReader {
    pub(crate) fn new(reply: Reply) -> Self {
        Self { reply, unread: BytesMut::new(), searched: 0 }
    }

    /// Where a long line is cut depends on its bytes alone, so a second reading gives the same pieces.
    pub(crate) async fn next(&mut self, patience: Duration) -> Result<Read> {
        loop {
            let within_limit = self.unread.len().min(LINE_LIMIT + 1);
            if let Some(at) = memchr::memchr(b'\n', &self.unread[self.searched..within_limit]) {
                let mut line = self.take(self.searched + at + 1);
                line.truncate(line.len() - 1);
                return Ok(Read::Piece(line, End::Newline));
            }
            if within_limit > LINE_LIMIT {
                let starts_a_character = |at: &usize| self.unread[*at] & 0xC0 != 0x80;
                let cut = (LINE_LIMIT - 3..=LINE_LIMIT).rfind(starts_a_character);
                return Ok(Read::Piece(self.take(cut.unwrap_or(LINE_LIMIT)), End::Limit));
            }
            self.searched = within_limit;
            let Ok(chunk) = timeout(patience, self.reply.chunk()).await else {
                return Ok(Read::Silent);
            };
            match chunk? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.is_empty() => return Ok(Read::Ended),
                None => return Ok(Read::Piece(self.take(within_limit), End::Body)),
            }
        }
    }

    fn take(&mut self, length: usize) -> Bytes {
        self.searched = 0;
        self.unread.split_to(length).freeze()
    }
}
