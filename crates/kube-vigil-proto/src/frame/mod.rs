//! Cuts response bodies into objects as their bytes arrive.

mod events;
mod list;

pub use events::{EventFramer, EventType, WatchFrame};
pub use list::{ListFrame, ListFramer, Page};

use crate::{MAX_DEPTH, scan::syntax::Stop};

/// Why a body cannot be read. It never quotes the body, which could hold a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadData {
    #[error("malformed JSON at byte {at} of an object")]
    Malformed { at: usize },
    #[error("HTML in place of JSON: something other than the API server answered")]
    Html,
    #[error("the response was cut off in the middle of an object")]
    CutOff,
    #[error("an object is larger than the limit of 64 MiB")]
    TooLarge,
    #[error("an object is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("an event has no known type, or no object")]
    NotAnEvent,
    #[error("the response is not a list: it has no items")]
    NotAList,
    #[error("an object has no name")]
    NoName,
    #[error("a list or an object has no resourceVersion, which a watch needs")]
    NoVersion,
    #[error("a page of the list names itself as the next one")]
    PageRepeats,
}

impl BadData {
    /// Whether asking again is sure to give the same.
    pub fn is_past_a_limit(self) -> bool {
        matches!(self, Self::TooLarge | Self::TooDeep)
    }
}

impl From<Stop> for BadData {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Incomplete => Self::CutOff,
            Stop::Invalid { at } => Self::Malformed { at },
            Stop::TooDeep => Self::TooDeep,
        }
    }
}

fn reject_html(start: &[u8]) -> Result<(), BadData> {
    if start.trim_ascii_start().starts_with(b"<") { Err(BadData::Html) } else { Ok(()) }
}

/// One huge object must not leave its buffer behind for the life of the stream.
fn release_excess(buffer: &mut Vec<u8>) {
    const KEPT: usize = 256 * 1024;
    if buffer.capacity() > KEPT.max(4 * buffer.len()) {
        buffer.shrink_to(KEPT);
    }
}
