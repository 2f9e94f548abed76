//! Makes sure that the table can turn all of a message into the server's JSON.

use super::{
    MALFORMED, Schema,
    schema::{Field, MessageId, Shape, Type, Zero},
    value::Value,
    wire::{Payload, fields},
};
use crate::{BadData, scan};

/// The readers recurse. Few messages can contain themselves, and JSON takes over for a deeper one.
const MOST_LEVELS: usize = 48;

pub(crate) fn check(schema: &Schema, object: &[u8]) -> Result<(), BadData> {
    message(schema.message, object, 0)
}

/// The server writes fields in the order of their numbers. Insisting on that rules out a field
/// that is given twice, and lets the readers take a list as one stretch of bytes.
fn message(id: MessageId, bytes: &[u8], depth: usize) -> Result<(), BadData> {
    if depth > MOST_LEVELS {
        return Err(BadData::UnusualProtobuf("is nested very deep"));
    }
    let (message, mut fields, mut last) = (id.get(), fields(bytes), 0);
    for (number, payload) in &mut fields {
        let Some(field) = message.field(number) else {
            return Err(BadData::UnknownField { message: message.name, number });
        };
        if number < last || number == last && field.shape == Shape::One {
            return Err(BadData::UnusualProtobuf("has fields out of order"));
        }
        last = number;
        if field.shape == Shape::Map {
            entry(field, payload, depth)?;
        } else {
            value(field.values, payload, depth)?;
        }
        if field.zero == Zero::Unsure && Value::of(field.values, payload).is_zero() {
            return Err(BadData::UnusualProtobuf("has an empty value that releases differ on"));
        }
    }
    if fields.rest.is_empty() { Ok(()) } else { Err(MALFORMED) }
}

fn entry(field: &Field, payload: Payload<'_>, depth: usize) -> Result<(), BadData> {
    let Payload::Bytes(bytes) = payload else { return Err(MALFORMED) };
    match pair(bytes)? {
        [Some(Payload::Bytes(_)), Some(payload)] => value(field.values, payload, depth),
        [Some(Payload::Bytes(_)), None] if field.values == Type::Bytes => Ok(()),
        _ => Err(MALFORMED),
    }
}

#[inline(always)]
fn value(values: Type, payload: Payload<'_>, depth: usize) -> Result<(), BadData> {
    match (values, payload) {
        (Type::String | Type::Bytes, Payload::Bytes(_))
        | (Type::Bool | Type::Int32 | Type::Int64, Payload::Number(_)) => Ok(()),
        (Type::Message(id) | Type::Kind(id), Payload::Bytes(bytes)) => {
            message(id, bytes, depth + 1)
        }
        (_, Payload::Bytes(bytes)) => special(values, bytes),
        (_, Payload::Number(_)) => Err(MALFORMED),
    }
}

/// The messages that are no objects in JSON.
fn special(values: Type, bytes: &[u8]) -> Result<(), BadData> {
    use Payload::{Bytes, Number};
    /// The first second of the year 0, and the last of 9999.
    const YEARS: std::ops::RangeInclusive<i64> = -62_167_219_200..=253_402_300_799;

    let mut all = fields(bytes);
    let is_usual = match values {
        Type::Time | Type::MicroTime => match pair(bytes)? {
            [None, None] => true,
            [Some(Number(seconds)), Some(Number(nanos))] => {
                YEARS.contains(&(seconds as i64)) && nanos < 1_000_000_000
            }
            _ => false,
        },
        Type::Quantity => matches!(pair(bytes)?, [Some(Bytes(_)), None]),
        Type::Json => match pair(bytes)? {
            [None, None] => true,
            [Some(Bytes(json)), None] => scan::is_one_value(json)?,
            _ => false,
        },
        Type::IntOrString => {
            let three = [all.next(), all.next(), all.next()];
            matches!(three, [Some((1, Number(0 | 1))), Some((2, Number(_))), Some((3, Bytes(_)))])
                && all.rest.is_empty()
        }
        Type::Strings => all.all(|field| matches!(field, (1, Bytes(_)))) && all.rest.is_empty(),
        _ => return Err(MALFORMED),
    };
    if is_usual { Ok(()) } else { Err(BadData::UnusualProtobuf("has a value of an unusual form")) }
}

/// The fields 1 and 2 of a message that has no others.
#[inline(always)]
fn pair(bytes: &[u8]) -> Result<[Option<Payload<'_>>; 2], BadData> {
    let mut all = fields(bytes);
    match (all.next(), all.next(), all.rest) {
        (None, _, []) => Ok([None, None]),
        (Some((1, first)), None, []) => Ok([Some(first), None]),
        (Some((1, first)), Some((2, second)), []) => Ok([Some(first), Some(second)]),
        _ => Err(MALFORMED),
    }
}
