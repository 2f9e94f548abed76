//! Lists and watches in protobuf.
//!
//! A body is `k8s\0` and an envelope, which names the kind and holds the object. A list is one
//! body, with its metadata ahead of its items. A watch is a series of events, each after its length
//! in four bytes, and each with a body inside.

use super::{BadData, EventType, ListFrame, Page, WatchFrame, release_excess};
use crate::{
    MAX_OBJECT_BYTES, Scanned,
    protobuf::{
        MALFORMED, Schema, text,
        wire::{self, LONGEST_HEADER, Payload, bytes_of, number_of},
    },
};

const MAGIC: &[u8] = b"k8s\0";
const UNKNOWN_KIND: BadData = BadData::UnusualProtobuf("is of an unknown kind");

/// The JSON of a body that holds a Status. Its unknown fields are passed over, since an error must
/// be understood whatever the server's version.
pub fn status_to_json(body: &[u8]) -> Option<Vec<u8>> {
    let (schema, status) = open(body, None).ok()?;
    (schema.kind == "Status").then(|| schema.to_json(status))
}

/// Reads a body that holds one object and nothing else.
pub fn scan_protobuf(body: &[u8]) -> Result<Scanned<'_>, BadData> {
    let (schema, object) = open(body, None)?;
    Scanned::protobuf(schema, object)
}

/// Gives the kind and the object of a whole body. The `likely` kind saves a search.
fn open<'a>(
    body: &'a [u8],
    likely: Option<&'static Schema>,
) -> Result<(&'static Schema, &'a [u8]), BadData> {
    let mut all = wire::fields(body.strip_prefix(MAGIC).ok_or(MALFORMED)?);
    let (Some((1, Payload::Bytes(types))), Some((2, Payload::Bytes(object)))) =
        (all.next(), all.next())
    else {
        return Err(MALFORMED);
    };
    // What follows would say that the object is in some other encoding.
    if !all.all(|field| matches!(field, (3 | 4, Payload::Bytes([])))) || !all.rest.is_empty() {
        return Err(MALFORMED);
    }
    let [api_version, kind] = [1, 2].map(|number| bytes_of(types, number).unwrap_or_default());
    let schema = likely.filter(|schema| schema.is(api_version, kind));
    let schema = schema.or_else(|| Schema::of(&text(api_version), &text(kind)));
    Ok((schema.ok_or(UNKNOWN_KIND)?, object))
}

/// What a reader made of the bytes that it was shown.
enum Step {
    Used(usize),
    /// It needs this many in all.
    Needs(usize),
}

/// Holds the start of a piece until the rest has come. Other pieces are read where they lie.
#[derive(Default)]
struct Partial(Vec<u8>);

impl Partial {
    /// `read` must use all that it last said it needs, or ask for more.
    fn feed(
        &mut self,
        mut chunk: &[u8],
        mut read: impl FnMut(&[u8]) -> Result<Step, BadData>,
    ) -> Result<(), BadData> {
        while !self.0.is_empty() {
            match read(&self.0)? {
                Step::Used(_) => {
                    self.0.clear();
                    release_excess(&mut self.0);
                }
                Step::Needs(_) if chunk.is_empty() => return Ok(()),
                Step::Needs(all) => {
                    let more;
                    (more, chunk) = chunk.split_at(chunk.len().min(all - self.0.len()));
                    self.0.extend_from_slice(more);
                }
            }
        }
        while !chunk.is_empty() {
            match read(chunk)? {
                Step::Used(used) => chunk = &chunk[used..],
                Step::Needs(_) => self.0.extend_from_slice(std::mem::take(&mut chunk)),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Events {
    partial: Partial,
    schema: Option<&'static Schema>,
}

impl Events {
    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        mut emit: impl FnMut(WatchFrame<'_>),
    ) -> Result<(), BadData> {
        self.partial.feed(chunk, |bytes| {
            let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(Step::Needs(4)) };
            let len = within_limit(u32::from_be_bytes(*len).into())?;
            let Some(event) = rest.get(..len) else { return Ok(Step::Needs(4 + len)) };
            read_event(event, &mut self.schema, &mut emit)?;
            Ok(Step::Used(4 + len))
        })
    }

    pub(super) fn is_mid_event(&self) -> bool {
        !self.partial.0.is_empty()
    }

    pub(super) fn finish(&self) -> Result<(), BadData> {
        if self.is_mid_event() { Err(BadData::CutOff) } else { Ok(()) }
    }
}

fn within_limit(len: u64) -> Result<usize, BadData> {
    usize::try_from(len).ok().filter(|len| *len <= MAX_OBJECT_BYTES).ok_or(BadData::TooLarge)
}

fn read_event(
    event: &[u8],
    last_schema: &mut Option<&'static Schema>,
    emit: &mut impl FnMut(WatchFrame<'_>),
) -> Result<(), BadData> {
    let body = bytes_of(event, 2).and_then(|wrapper| bytes_of(wrapper, 1)).ok_or(MALFORMED)?;
    let event_type = match bytes_of(event, 1).unwrap_or_default() {
        b"ADDED" => Some(EventType::Added),
        b"MODIFIED" => Some(EventType::Modified),
        b"DELETED" => Some(EventType::Deleted),
        b"BOOKMARK" => None,
        b"ERROR" => {
            emit(WatchFrame::Error(&status_to_json(body).ok_or(MALFORMED)?));
            return Ok(());
        }
        _ => return Err(BadData::NotAnEvent),
    };
    let (schema, object) = open(body, *last_schema)?;
    *last_schema = Some(schema);
    let object = Scanned::protobuf(schema, object)?;
    emit(match event_type {
        Some(event_type) => WatchFrame::Change(event_type, object),
        None => WatchFrame::Bookmark(object),
    });
    Ok(())
}

#[derive(Default)]
pub(super) struct List {
    partial: Partial,
    reader: ListReader,
}

#[derive(Default)]
struct ListReader {
    place: Place,
    page: Page,
    /// That of the items. A probe needs none, because it has no items.
    schema: Option<&'static Schema>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Start,
    BeforeKind,
    BeforeList,
    /// With the bytes of the list that are still to come.
    InList(u64),
}

impl List {
    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        mut emit: impl FnMut(ListFrame<'_>),
    ) -> Result<(), BadData> {
        self.partial.feed(chunk, |bytes| self.reader.step(bytes, &mut emit))
    }

    pub(super) fn finish(&mut self) -> Result<Page, BadData> {
        if self.reader.place != Place::InList(0) || !self.partial.0.is_empty() {
            return Err(BadData::CutOff);
        }
        Ok(std::mem::take(&mut self.reader.page))
    }
}

impl ListReader {
    fn step(
        &mut self,
        bytes: &[u8],
        emit: &mut impl FnMut(ListFrame<'_>),
    ) -> Result<Step, BadData> {
        if self.place == Place::Start {
            let Some(start) = bytes.get(..MAGIC.len()) else { return Ok(Step::Needs(MAGIC.len())) };
            self.place = Place::BeforeKind;
            return if start == MAGIC { Ok(Step::Used(MAGIC.len())) } else { Err(MALFORMED) };
        }
        let Some(header) = wire::header(bytes) else {
            let may_be_cut = bytes.len() < LONGEST_HEADER;
            return if may_be_cut { Ok(Step::Needs(bytes.len() + 1)) } else { Err(MALFORMED) };
        };
        if (self.place, header.number) == (Place::BeforeList, 2) {
            self.place = Place::InList(header.payload_len);
            return Ok(Step::Used(header.len));
        }
        let len = header.len + within_limit(header.payload_len)?;
        let Some(payload) = bytes.get(header.len..len) else { return Ok(Step::Needs(len)) };
        match (self.place, header.number) {
            (Place::BeforeKind, 1) => self.read_kind(payload)?,
            (Place::InList(0), 3 | 4) if payload.is_empty() => {}
            (Place::InList(left), number @ (1 | 2)) => {
                self.place = Place::InList(left.checked_sub(len as u64).ok_or(MALFORMED)?);
                if number == 1 {
                    self.read_metadata(payload)?;
                    emit(ListFrame::Page(&self.page));
                } else {
                    let schema = self.schema.ok_or(UNKNOWN_KIND)?;
                    emit(ListFrame::Item(Scanned::protobuf(schema, payload)?));
                }
            }
            _ => return Err(MALFORMED),
        }
        Ok(Step::Used(len))
    }

    fn read_kind(&mut self, types: &[u8]) -> Result<(), BadData> {
        let [api_version, kind] =
            [1, 2].map(|number| text(bytes_of(types, number).unwrap_or_default()));
        self.schema = Schema::of(&api_version, kind.strip_suffix("List").ok_or(BadData::NotAList)?);
        (self.page.api_version, self.page.kind) = (api_version.into(), kind.into());
        self.place = Place::BeforeList;
        Ok(())
    }

    fn read_metadata(&mut self, metadata: &[u8]) -> Result<(), BadData> {
        // A token that went unread would end the list early.
        let mut all = wire::fields(metadata);
        all.by_ref().for_each(drop);
        if !all.rest.is_empty() {
            return Err(MALFORMED);
        }
        let [version, next] =
            [2, 3].map(|number| text(bytes_of(metadata, number).unwrap_or_default()));
        self.page.version = version.into();
        self.page.next = (!next.is_empty()).then(|| next.into());
        self.page.remaining = number_of(metadata, 4);
        Ok(())
    }
}
