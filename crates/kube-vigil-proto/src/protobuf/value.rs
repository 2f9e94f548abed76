//! The JSON value that a field stands for. The transcoder and the deserializer both walk this, so
//! they cannot disagree. Nothing here panics on a message that was not checked.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, civil::DateTime, fmt::temporal::DateTimePrinter};
use smallvec::SmallVec;

use super::{
    Schema,
    schema::{MessageId, Shape, Type, Zero},
    wire::{Payload, bytes_of, fields, number_of},
};

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Text(Text<'a>),
    /// From a field that holds JSON as it is. It is valid, but for its strings' UTF-8.
    Json(&'a [u8]),
    Object(Object<'a>),
    /// These two have the stretch of the parent that holds their fields.
    List(Type, &'a [u8]),
    Map(Type, &'a [u8]),
}

/// What JSON has as a string.
#[derive(Clone, Copy)]
pub(super) enum Text<'a> {
    Name(&'static str),
    Plain(&'a [u8]),
    Base64(&'a [u8]),
    Time { seconds: i64, nanos: i32, decimals: u8 },
}

#[derive(Clone, Copy)]
pub(super) enum Object<'a> {
    /// It also has the kind and the apiVersion, which travel in the envelope.
    Whole(&'static Schema, &'a [u8]),
    Nested(MessageId, &'a [u8]),
}

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    rank: u8,
    pub(super) name: &'static str,
    pub(super) value: Value<'a>,
}

pub(super) type Members<'a> = SmallVec<[Member<'a>; 20]>;

impl<'a> Value<'a> {
    #[inline(always)]
    pub(super) fn of(values: Type, payload: Payload<'a>) -> Self {
        let bytes = match (values, payload) {
            (Type::Bool, Payload::Number(number)) => return Self::Bool(number != 0),
            (Type::Int32, Payload::Number(number)) => return Self::Integer((number as i32).into()),
            (_, Payload::Number(number)) => return Self::Integer(number as i64),
            (_, Payload::Bytes(bytes)) => bytes,
        };
        match values {
            Type::String => Self::Text(Text::Plain(bytes)),
            Type::Message(id) => Self::Object(Object::Nested(id, bytes)),
            _ => Self::special(values, bytes),
        }
    }

    fn special(values: Type, bytes: &'a [u8]) -> Self {
        let text = |number| Self::Text(Text::Plain(bytes_of(bytes, number).unwrap_or_default()));
        let number = |number| number_of(bytes, number).unwrap_or_default();
        match values {
            Type::Bytes => Self::Text(Text::Base64(bytes)),
            Type::Time | Type::MicroTime if !bytes.is_empty() => Self::Text(Text::Time {
                seconds: number(1) as i64,
                nanos: number(2) as i32,
                decimals: if values == Type::Time { 0 } else { 6 },
            }),
            Type::Quantity => text(1),
            Type::IntOrString if number(1) == 0 => Self::Integer((number(2) as i32).into()),
            Type::IntOrString => text(3),
            Type::Json => bytes_of(bytes, 1).map_or(Self::Null, Self::Json),
            Type::Kind(id) => match Schema::all().iter().find(|schema| schema.message == id) {
                Some(schema) => Self::Object(Object::Whole(schema, bytes)),
                None => Self::Object(Object::Nested(id, bytes)),
            },
            Type::Strings => Self::List(Type::String, bytes),
            _ => Self::Null,
        }
    }

    #[inline(always)]
    pub(super) fn is_zero(&self) -> bool {
        matches!(
            self,
            Self::Null
                | Self::Bool(false)
                | Self::Integer(0)
                | Self::Text(Text::Plain([]) | Text::Base64([]))
        )
    }
}

impl<'a> Text<'a> {
    #[inline]
    pub(super) fn get(self) -> Cow<'a, str> {
        match self {
            Self::Name(name) => name.into(),
            Self::Plain(bytes) => text(bytes),
            Self::Base64(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Time { seconds, nanos, decimals } => time(seconds, nanos, decimals).into(),
        }
    }
}

/// Go gives one replacement for each invalid byte, where `from_utf8_lossy` gives one for several.
#[inline]
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    let replaced = || {
        let chunks = bytes.utf8_chunks();
        chunks.map(|it| it.valid().to_owned() + &"\u{fffd}".repeat(it.invalid().len())).collect()
    };
    str::from_utf8(bytes).map_or_else(|_| replaced(), Cow::Borrowed)
}

/// A civil time, because `jiff::Timestamp` ends before the last day of 9999, which people use.
fn time(seconds: i64, nanos: i32, decimals: u8) -> String {
    const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
    let since =
        SignedDuration::from_secs(seconds).saturating_add(SignedDuration::from_nanos(nanos.into()));
    let mut text = String::with_capacity("2000-01-01T00:00:00.000000Z".len());
    // Writing to a string cannot fail.
    let _ = DateTimePrinter::new()
        .precision(Some(decimals))
        .print_datetime(&EPOCH.saturating_add(since), &mut text);
    text + "Z"
}

impl<'a> Object<'a> {
    /// Adds its members, in JSON's order. An unknown field is passed over.
    pub(super) fn collect(self, members: &mut Members<'a>) {
        let (id, bytes) = match self {
            Self::Nested(id, bytes) => (id, bytes),
            Self::Whole(schema, bytes) => {
                for (name, value) in [("kind", schema.kind), ("apiVersion", schema.api_version)] {
                    members.push(Member { rank: 0, name, value: Value::Text(Text::Name(value)) });
                }
                (schema.message, bytes)
            }
        };
        let (message, first, mut all) = (id.get(), members.len(), fields(bytes));
        loop {
            let start = all.rest;
            let Some((number, payload)) = all.next() else { break };
            let Some(field) = message.field(number) else { continue };
            let value = if field.shape == Shape::One {
                Value::of(field.values, payload)
            } else {
                let mut ahead = all;
                while ahead.next().is_some_and(|(next, _)| next == number) {
                    all = ahead;
                }
                let stretch = &start[..start.len() - all.rest.len()];
                match field.shape {
                    Shape::Map => Value::Map(field.values, stretch),
                    _ => Value::List(field.values, stretch),
                }
            };
            match value {
                _ if field.zero == Zero::Omitted && value.is_zero() => {}
                Value::Object(embedded) if field.name.is_empty() => {
                    let lifted = members.len();
                    embedded.collect(members);
                    members[lifted..].iter_mut().for_each(|member| member.rank = field.rank);
                }
                value => members.push(Member { rank: field.rank, name: field.name, value }),
            }
        }
        for field in message.nullable.iter().filter_map(|number| message.field(*number)) {
            if members[first..].iter().all(|member| member.rank != field.rank) {
                members.push(Member { rank: field.rank, name: field.name, value: Value::Null });
            }
        }
        if !members[first..].is_sorted_by_key(|member| member.rank) {
            members[first..].sort_by_key(|member| member.rank);
        }
    }
}

pub(super) fn items(values: Type, stretch: &[u8]) -> impl Iterator<Item = Value<'_>> {
    fields(stretch).map(move |(_, payload)| Value::of(values, payload))
}

pub(super) fn entries(values: Type, stretch: &[u8]) -> impl Iterator<Item = (Text<'_>, Value<'_>)> {
    fields(stretch).filter_map(move |(_, entry)| {
        let Payload::Bytes(entry) = entry else { return None };
        let mut both = fields(entry);
        let (_, Payload::Bytes(key)) = both.next()? else { return None };
        let value = both.next().map_or(Value::Null, |(_, payload)| Value::of(values, payload));
        Some((Text::Plain(key), value))
    })
}
