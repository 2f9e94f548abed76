//! The few parts of an `ObjectMeta` that the engine reads without the table.

use super::wire::{Payload, bytes_of, fields, write_header};
use crate::scanned::Metadata;

/// Its number in every kind.
const METADATA: u32 = 1;
const MANAGED_FIELDS: u32 = 17;

pub(crate) fn find(object: &[u8]) -> Metadata<'_> {
    let mut found = Metadata::default();
    let mut all = fields(bytes_of(object, METADATA).unwrap_or_default());
    loop {
        let start = all.rest;
        match all.next() {
            Some((1, Payload::Bytes(text))) => found.name = text,
            Some((2, Payload::Bytes(text))) => found.generate_name = text,
            Some((3, Payload::Bytes(text))) => found.namespace = text,
            Some((5, Payload::Bytes(text))) => found.uid = text,
            Some((6, Payload::Bytes(text))) => found.version = text,
            Some((11, _)) if found.labels.is_empty() => found.labels = start,
            Some((12, _)) if found.annotations.is_empty() => found.annotations = start,
            Some((..=12, _)) => {}
            _ => return found,
        }
    }
}

/// Gives the keys and values of the map that these bytes start with.
pub(crate) fn for_each_entry(bytes: &[u8], mut entry: impl FnMut(&[u8], &[u8])) {
    let first = fields(bytes).next().map(|(number, _)| number);
    for (_, payload) in fields(bytes).take_while(|(number, _)| Some(*number) == first) {
        if let Payload::Bytes(both) = payload {
            entry(bytes_of(both, 1).unwrap_or_default(), bytes_of(both, 2).unwrap_or_default());
        }
    }
}

/// The object less its managedFields, if it has them.
pub(crate) fn without_managed_fields(object: &[u8]) -> Option<Vec<u8>> {
    let mut top = fields(object);
    let (METADATA, Payload::Bytes(metadata)) = top.next()? else { return None };
    let (mut all, mut kept) = (fields(metadata), Vec::new());
    loop {
        let start = all.rest;
        let Some((number, _)) = all.next() else { break };
        if number != MANAGED_FIELDS {
            kept.extend_from_slice(&start[..start.len() - all.rest.len()]);
        }
    }
    (kept.len() < metadata.len()).then(|| {
        let mut rest = Vec::new();
        write_header(&mut rest, METADATA, kept.len());
        [&rest, &kept, top.rest].concat()
    })
}
