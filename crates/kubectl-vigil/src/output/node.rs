//! Reads JSON one level at a time, keeping key order and the digits of numbers.
//!
//! What lies below the level is skipped without recursion, so depth is no limit.

use std::{borrow::Cow, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// Deeper values are handled whole, as JSON. That bounds recursion, indentation and rescanning.
pub const UNFOLD_DEPTH: usize = 40;

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node<'a>(pub &'a str);

impl<'a> Node<'a> {
    pub const NULL: Self = Self("null");

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    /// The keys and values of an object. Anything else has none.
    pub fn fields(self) -> Fields<'a> {
        struct Pairs;
        impl<'de> Visitor<'de> for Pairs {
            type Value = Vec<(Node<'de>, Node<'de>)>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                let mut pairs = Vec::new();
                while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
                    pairs.push((Node(key.get()), Node(value.get())));
                }
                Ok(pairs)
            }
        }
        let parse = || serde_json::Deserializer::from_str(self.0).deserialize_map(Pairs).ok();
        Fields(self.is_object().then(parse).flatten().unwrap_or_default())
    }

    /// The items of an array. Anything else has none.
    pub fn items(self) -> Vec<Node<'a>> {
        let parse = || serde_json::from_str::<Vec<&RawValue>>(self.0).ok();
        let items = self.is_array().then(parse).flatten().unwrap_or_default();
        items.into_iter().map(|item| Node(item.get())).collect()
    }

    pub fn get(self, key: &str) -> Node<'a> {
        self.fields().get(key)
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if inner.contains('\\') {
            serde_json::from_str(self.0).ok().map(Cow::Owned)
        } else {
            Some(inner.into())
        }
    }

    /// Whether this is the given string.
    pub fn is(self, text: &str) -> bool {
        self.string().is_some_and(|string| string == text)
    }

    /// The API leaves zeros out.
    pub fn count(self) -> u64 {
        self.0.parse().unwrap_or(0)
    }
}

pub struct Fields<'a>(pub Vec<(Node<'a>, Node<'a>)>);

impl<'a> Fields<'a> {
    /// Null if absent.
    pub fn get(&self, key: &str) -> Node<'a> {
        self.0.iter().find(|(name, _)| name.is(key)).map_or(Node::NULL, |(_, value)| *value)
    }
}
