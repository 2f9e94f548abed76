//! Decodes a struct without looking at the top-level members that it ignores.

use kube_vigil_proto::Outline;
use serde::de::{
    DeserializeOwned, Deserializer, IntoDeserializer, Visitor, value::MapDeserializer,
};
use serde_json::Error;

use super::decode_json;
use crate::Result;

/// Gives what [`decode_json`] gives. `json` must be valid, and `outline` its own or empty.
pub(super) fn decode_outlined<T: DeserializeOwned>(json: &[u8], outline: Outline) -> Result<T> {
    let quick = simdutf8::basic::from_utf8(json)
        .ok()
        .and_then(|text| T::deserialize(Checked { text, outline: Some(outline) }).ok());
    quick.map_or_else(|| decode_json(json), Ok)
}

/// One JSON value that is known to be valid, so ignoring it takes no work.
struct Checked<'de> {
    text: &'de str,
    /// Only the whole object has one.
    outline: Option<Outline>,
}

macro_rules! leave_to_serde_json {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, Error> {
            serde_json::Deserializer::from_str(self.text).$method($($name,)* visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Checked<'de> {
    type Error = Error;

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Some(members) = self.outline.and_then(|outline| outline.members(self.text)) else {
            let mut parser = serde_json::Deserializer::from_str(self.text);
            return parser.deserialize_struct(name, fields, visitor);
        };
        let members = members.into_iter().map(|(key, text)| (key, Self { text, outline: None }));
        MapDeserializer::new(members).deserialize_any(visitor)
    }

    leave_to_serde_json! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_identifier()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_str() deserialize_string()
        deserialize_bytes() deserialize_byte_buf() deserialize_option() deserialize_unit()
        deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

impl<'de> IntoDeserializer<'de, Error> for Checked<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fmt::Debug};

    use kube_vigil_proto::{Identity, scan_object};
    use serde::Deserialize;
    use serde_json::Value;

    use super::*;
    use crate::object::{Incoming, TypeFields};

    #[derive(Debug, PartialEq, Deserialize)]
    struct Few {
        kind: String,
        status: Option<BTreeMap<String, Value>>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Strict {
        kind: String,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Rest {
        #[serde(flatten)]
        rest: Value,
    }

    fn agrees<T: DeserializeOwned + Debug + PartialEq>(json: &str) {
        let (id, types) = (Identity::new("", "a", "", "1"), TypeFields::new("v1", "Pod"));
        let scanned = scan_object(json.as_bytes()).unwrap();
        let object = Incoming { id: &id, scanned: &scanned, types: &types }.to_object::<()>();
        assert_eq!(object.view::<T>().ok(), serde_json::from_slice(&object.json()).ok(), "{json}");
    }

    #[test]
    fn a_view_is_what_serde_json_reads() {
        let keys = ["metadata", "spec", "status", r"st\u0061tus", "data", "kind", "é"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let space = rng.choice(["", "", " ", "\r\n"]).unwrap();
            let members = (0..rng.usize(1..7)).map(|_| {
                let text = "é}".repeat(rng.usize(0..120));
                let value = match rng.u8(0..5) {
                    0 => format!("\"{text}\""),
                    1 => "12".into(),
                    _ => format!("{{{space}\"phase\":[\"{text}\"]}}"),
                };
                format!("{space}\"{}\":{space}{value}{space}", rng.choice(keys).unwrap())
            });
            let json = format!("{space}{{{}}}{space}", members.collect::<Vec<_>>().join(","));
            agrees::<Few>(&json);
            agrees::<Option<Few>>(&json);
            agrees::<Strict>(&json);
            agrees::<Rest>(&json);
        }
    }
}
