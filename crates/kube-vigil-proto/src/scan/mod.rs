//! One pass over an object: checks that it is JSON, and finds its metadata.

mod outline;
pub(crate) mod syntax;

use std::borrow::Cow;

pub use outline::Outline;
pub use syntax::MAX_DEPTH;
use syntax::{Step, Stop};

use crate::{BadData, Encoding, Scanned, protobuf, scanned::Metadata};

/// The limit for one event or list item.
pub const MAX_OBJECT_BYTES: usize = 64 << 20;

/// Scans a text that holds one object and nothing else.
pub fn scan_object(json: &[u8]) -> Result<Scanned<'_>, BadData> {
    let (scanned, end) = object(json, 0)?;
    nothing_after(json, end)?;
    Ok(scanned)
}

pub(crate) fn object(json: &[u8], at: usize) -> Step<(Scanned<'_>, usize)> {
    let (_, start) = syntax::token(json, at)?;
    let (mut scanned, mut outline) = (Scanned::default(), Outline::default());
    let end = syntax::members(json, start, |key, at| {
        scanned.has_kind |= key == b"kind";
        scanned.has_api_version |= key == b"apiVersion";
        let end;
        if key == b"metadata" {
            (scanned.metadata, end) = metadata(json, at)?;
        } else {
            end = syntax::value(json, at)?;
        }
        outline.note(at..end);
        Ok(end)
    })?;
    outline.finish(end);
    scanned.bytes = &json[start..end];
    let is_utf8 = simdutf8::basic::from_utf8(scanned.bytes).is_ok();
    scanned.encoding = if is_utf8 { Encoding::Json(outline) } else { Encoding::LooseJson };
    Ok((scanned, end))
}

/// The object in the first row of a Table that has been scanned.
pub(crate) fn first_row(table: &[u8]) -> Option<Scanned<'_>> {
    let rows = member(table, 0, b"rows")?;
    let (_, row) = syntax::token(table, syntax::expect(table, rows, b'[').ok()?).ok()?;
    Some(object(table, member(table, row, b"object")?).ok()?.0)
}

/// Where the value of this member begins, in the object that begins `at`.
fn member(json: &[u8], at: usize, name: &[u8]) -> Option<usize> {
    let mut found = None;
    let note = |key: &[u8], at| {
        if key == name {
            found.get_or_insert(at);
        }
        syntax::value(json, at)
    };
    syntax::members(json, at, note).ok()?;
    found
}

pub(crate) fn metadata(json: &[u8], at: usize) -> Step<(Metadata<'_>, usize)> {
    let mut found = Metadata::default();
    if json[at] != b'{' {
        return Ok((found, syntax::value(json, at)?));
    }
    let end = syntax::members(json, at, |key, at| {
        let end = syntax::value(json, at)?;
        let field = match key {
            b"namespace" => &mut found.namespace,
            b"name" => &mut found.name,
            b"generateName" => &mut found.generate_name,
            b"uid" => &mut found.uid,
            b"resourceVersion" => &mut found.version,
            b"labels" => &mut found.labels,
            b"annotations" => &mut found.annotations,
            b"continue" => &mut found.next_page,
            b"remainingItemCount" => &mut found.remaining,
            _ => return Ok(end),
        };
        *field = &json[at..end];
        Ok(end)
    })?;
    Ok((found, end))
}

pub(crate) fn nothing_after(json: &[u8], at: usize) -> Step<()> {
    syntax::token(json, at).map_or(Ok(()), |(_, at)| Err(Stop::Invalid { at }))
}

/// The contents of a JSON string.
pub(crate) fn text(value: &[u8]) -> Cow<'_, str> {
    match value {
        [b'"', inside @ .., b'"'] if !inside.contains(&b'\\') => protobuf::text(inside),
        [b'"', ..] => {
            serde_json::from_str::<String>(&protobuf::text(value)).unwrap_or_default().into()
        }
        _ => Cow::Borrowed(""),
    }
}

pub(crate) fn for_each_pair(json: &[u8], mut pair: impl FnMut(&str, &str)) {
    // The text was checked, so this fails only where it is no object, and then there are no pairs.
    let _ = syntax::members(json, 0, |key, at| {
        let end = syntax::value(json, at)?;
        pair(&protobuf::text(key), &text(&json[at..end]));
        Ok(end)
    });
}

/// The object's text less `metadata.managedFields`, if it has them.
pub(crate) fn without_managed_fields(json: &[u8]) -> Option<Vec<u8>> {
    let mut cut = None;
    syntax::members(json, 0, |key, at| {
        if key != b"metadata" || json[at] != b'{' {
            return syntax::value(json, at);
        }
        let (first_at, mut member_at) = (at + 1, at + 1);
        syntax::members(json, at, |key, at| {
            let end = syntax::value(json, at)?;
            if key == b"managedFields" {
                // A member goes with the comma before it, and the first with the one after.
                let comma =
                    if member_at == first_at { syntax::expect(json, end, b',').ok() } else { None };
                cut = Some(member_at..comma.unwrap_or(end));
            }
            member_at = end;
            Ok(end)
        })
    })
    .ok()?;
    cut.map(|cut| [&json[..cut.start], &json[cut.end..]].concat())
}

/// Whether these bytes could stand as a value inside an object. Its strings need not be UTF-8: the
/// server stores such a value as it was given.
pub(crate) fn is_one_value(json: &[u8]) -> Result<bool, BadData> {
    match syntax::value(json, 0).and_then(|end| nothing_after(json, end)) {
        Err(Stop::TooDeep) => Err(BadData::TooDeep),
        outcome => Ok(outcome.is_ok()),
    }
}
