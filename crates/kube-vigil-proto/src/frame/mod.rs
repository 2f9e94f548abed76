//! Cuts response bodies into objects as their bytes arrive.

mod json_events;
mod json_list;
mod protobuf;

pub use self::protobuf::{scan_protobuf, status_to_json};
use crate::{MAX_DEPTH, Scanned, scan::syntax::Stop};

/// What a response's Content-Type names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Protobuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    Added,
    Modified,
    Deleted,
}

pub enum WatchFrame<'a> {
    Change(EventType, Scanned<'a>),
    Bookmark(Scanned<'a>),
    /// The JSON of a Status.
    Error(&'a [u8]),
}

/// The `metadata` of one page of a list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    pub version: String,
    /// The token for the next page, if there is one.
    pub next: Option<String>,
    pub remaining: Option<u64>,
    /// The list's own kind and apiVersion, as far as they have been read.
    pub kind: String,
    pub api_version: String,
}

pub enum ListFrame<'a> {
    /// Built-in kinds send this before their items, custom kinds after.
    Page(&'a Page),
    Item(Scanned<'a>),
}

/// Reads the body of a watch. After an error, drop it.
pub struct EventFramer(ByFormat<json_events::Events, protobuf::Events>);

/// Reads one page of a list. After an error, drop it.
pub struct ListFramer(ByFormat<json_list::List, protobuf::List>);

enum ByFormat<J, P> {
    Json(J),
    Protobuf(P),
}

impl<J: Default, P: Default> ByFormat<J, P> {
    fn new(format: Format) -> Self {
        match format {
            Format::Json => Self::Json(J::default()),
            Format::Protobuf => Self::Protobuf(P::default()),
        }
    }
}

impl EventFramer {
    pub fn new(format: Format) -> Self {
        Self(ByFormat::new(format))
    }

    pub fn push(&mut self, chunk: &[u8], emit: impl FnMut(WatchFrame<'_>)) -> Result<(), BadData> {
        match &mut self.0 {
            ByFormat::Json(events) => events.push(chunk, emit),
            ByFormat::Protobuf(events) => events.push(chunk, emit),
        }
    }

    /// Whether the bytes so far end in the middle of an event.
    pub fn is_mid_event(&self) -> bool {
        match &self.0 {
            ByFormat::Json(events) => events.is_mid_event(),
            ByFormat::Protobuf(events) => events.is_mid_event(),
        }
    }

    /// Call at a clean end of the body, whose last line may lack its newline.
    pub fn finish(&mut self, emit: impl FnMut(WatchFrame<'_>)) -> Result<(), BadData> {
        match &mut self.0 {
            ByFormat::Json(events) => events.finish(emit),
            ByFormat::Protobuf(events) => events.finish(),
        }
    }
}

impl ListFramer {
    pub fn new(format: Format) -> Self {
        Self(ByFormat::new(format))
    }

    pub fn push(&mut self, chunk: &[u8], emit: impl FnMut(ListFrame<'_>)) -> Result<(), BadData> {
        match &mut self.0 {
            ByFormat::Json(list) => list.push(chunk, emit),
            ByFormat::Protobuf(list) => list.push(chunk, emit),
        }
    }

    /// Call at a clean end of the body. Only its success says that the page was whole.
    pub fn finish(&mut self, emit: impl FnMut(ListFrame<'_>)) -> Result<Page, BadData> {
        match &mut self.0 {
            ByFormat::Json(list) => list.finish(emit),
            ByFormat::Protobuf(list) => list.finish(),
        }
    }
}

/// Why a body cannot be read. It never quotes the body, which could hold a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display, derive_more::Error)]
pub enum BadData {
    #[display("malformed JSON at byte {at} of an object")]
    Malformed { at: usize },
    #[display("HTML in place of JSON: something other than the API server answered")]
    Html,
    #[display("the response was cut off in the middle of an object")]
    CutOff,
    #[display("an object is larger than the limit of 64 MiB")]
    TooLarge,
    #[display("an object is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[display("an event has no known type, or no object")]
    NotAnEvent,
    #[display("the response is not a list: it has no items")]
    NotAList,
    #[display("an object has no name")]
    NoName,
    #[display("a list or an object has no resourceVersion, which a watch needs")]
    NoVersion,
    #[display("a page of the list names itself as the next one")]
    PageRepeats,
    #[display(
        "the server's {message} has a field that this release does not know (number {number})"
    )]
    UnknownField { message: &'static str, number: u32 },
    #[display("the server's protobuf {_0}")]
    UnusualProtobuf(#[error(not(source))] &'static str),
}

impl BadData {
    /// Whether the same answer may well be readable as JSON.
    pub fn calls_for_json(self) -> bool {
        matches!(self, Self::UnknownField { .. } | Self::UnusualProtobuf(_))
    }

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
