//! Feeds serde straight from a message. What a type ignores is never looked at.
//!
//! It makes the calls that serde_json would make. Where a type asks for anything but what the
//! value is, it gives up, and serde_json decides on the transcoded object.

use std::{borrow::Cow, cell::Cell};

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error as _, MapAccess, SeqAccess, Visitor,
    value::StrDeserializer,
};
use serde_json::{Error, de::StrRead};

use super::{
    Schema,
    value::{Members, Object, Text, Value, entries, items},
};

impl Schema {
    /// What serde_json would read from [`Self::to_json`]. On `None`, ask serde_json: the object
    /// does not fit `T`, or `T` is unusual.
    pub fn decode<T: DeserializeOwned>(&'static self, object: &[u8]) -> Option<T> {
        let gave_up = &Cell::new(false);
        let decoded =
            T::deserialize(Decoder { value: Value::Object(Object::Whole(self, object)), gave_up });
        if gave_up.get() { None } else { decoded.ok() }
    }
}

#[derive(Clone, Copy)]
struct Decoder<'de> {
    value: Value<'de>,
    /// An error alone would not do, because a type may catch it and carry on.
    gave_up: &'de Cell<bool>,
}

impl<'de> Decoder<'de> {
    #[cold]
    fn give_up(self) -> Error {
        self.gave_up.set(true);
        Error::custom("left to serde_json")
    }

    fn visit_scalar<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Integer(number @ ..0) => visitor.visit_i64(number),
            Value::Integer(number) => visitor.visit_u64(number as u64),
            _ => visitor.visit_unit(),
        }
    }

    #[inline]
    fn visit_text<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Value::Text(text) = self.value else { return Err(self.give_up()) };
        match text.get() {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_str(&text),
        }
    }

    #[inline]
    fn visit_list<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Value::List(values, stretch) = self.value else { return Err(self.give_up()) };
        visitor.visit_seq(&mut Access::new(items(values, stretch), self.gave_up))
    }

    #[inline]
    fn visit_object<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut members = Members::new();
        let (mut of_message, mut of_map);
        // One type for both keeps each visitor from being compiled twice.
        let rest: &mut dyn Iterator<Item = (Text<'de>, Value<'de>)> = match self.value {
            Value::Object(object) => {
                object.collect(&mut members);
                of_message = members.iter().map(|member| (Text::Name(member.name), member.value));
                &mut of_message
            }
            Value::Map(values, stretch) => {
                of_map = entries(values, stretch);
                &mut of_map
            }
            _ => return Err(self.give_up()),
        };
        visitor.visit_map(&mut Access::new(rest, self.gave_up))
    }

    fn visit_json<T>(
        self,
        json: &'de [u8],
        visit: impl FnOnce(&mut serde_json::Deserializer<StrRead<'de>>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let text = simdutf8::basic::from_utf8(json).map_err(|_| self.give_up())?;
        visit(&mut serde_json::Deserializer::from_str(text)).map_err(|_| self.give_up())
    }
}

/// For each method: the values that it takes, and how it hands them over.
macro_rules! methods {
    ($($($method:ident($($name:ident: $type:ty),*))+ => $takes:pat => $visit:ident;)+) => {$($(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, Error> {
            match self.value {
                Value::Json(json) => self.visit_json(json, |json| json.$method($($name,)* visitor)),
                $takes => self.$visit(visitor),
                _ => Err(self.give_up()),
            }
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Decoder<'de> {
    type Error = Error;

    methods! {
        deserialize_bool() => Value::Bool(_) => visit_scalar;
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_f32()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_f64()
            => Value::Integer(_) => visit_scalar;
        deserialize_unit() deserialize_unit_struct(name: &'static str) => Value::Null => visit_scalar;
        deserialize_char() deserialize_str() deserialize_string() deserialize_identifier()
            => Value::Text(_) => visit_text;
        deserialize_seq() deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize) => Value::List(..) => visit_list;
        deserialize_map() deserialize_struct(name: &'static str, fields: &'static [&'static str])
            => Value::Object(_) | Value::Map(..) => visit_object;
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Null | Value::Bool(_) | Value::Integer(_) => self.visit_scalar(visitor),
            Value::Text(_) => self.visit_text(visitor),
            Value::Json(json) => self.visit_json(json, |json| json.deserialize_any(visitor)),
            Value::List(..) => self.visit_list(visitor),
            Value::Object(_) | Value::Map(..) => self.visit_object(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Null => visitor.visit_none(),
            Value::Json(json) if json.trim_ascii() == b"null" => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // `RawValue` asks for the text under such a name.
        if name.starts_with("$serde_json") {
            return Err(self.give_up());
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Value::Text(text) = self.value else { return Err(self.give_up()) };
        visitor.visit_enum(StrDeserializer::new(&text.get()))
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(self.give_up())
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(self.give_up())
    }

    fn deserialize_i128<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(self.give_up())
    }

    fn deserialize_u128<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(self.give_up())
    }
}

/// The items of a list, or the members of an object.
struct Access<'de, I: Iterator> {
    rest: I,
    /// Its key has been read.
    pending: Option<Value<'de>>,
    gave_up: &'de Cell<bool>,
}

impl<'de, I: Iterator> Access<'de, I> {
    fn new(rest: I, gave_up: &'de Cell<bool>) -> Self {
        Self { rest, pending: None, gave_up }
    }
}

/// serde_json fails if a visitor stops early, even where the visitor's own error is caught. Looking
/// here, and not at the visitor's result, spares a copy of each struct.
impl<I: Iterator> Drop for Access<'_, I> {
    fn drop(&mut self) {
        if self.pending.is_some() || self.rest.next().is_some() {
            self.gave_up.set(true);
        }
    }
}

impl<'de, I: Iterator<Item = Value<'de>>> SeqAccess<'de> for Access<'de, I> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(value) = self.rest.next() else { return Ok(None) };
        seed.deserialize(Decoder { value, gave_up: self.gave_up }).map(Some)
    }
}

impl<'de, I: Iterator<Item = (Text<'de>, Value<'de>)>> MapAccess<'de> for Access<'de, I> {
    type Error = Error;

    #[inline]
    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.pending = Some(value);
        seed.deserialize(Decoder { value: Value::Text(key), gave_up: self.gave_up }).map(Some)
    }

    #[inline]
    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let value = self.pending.take().unwrap_or(Value::Null);
        seed.deserialize(Decoder { value, gave_up: self.gave_up })
    }
}
