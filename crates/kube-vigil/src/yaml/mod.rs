//! Reads YAML into the JSON that kubectl makes of it. A fault never quotes a value.

mod anchors;
#[cfg(feature = "manifests")]
pub(crate) mod documents;
mod fault;
#[cfg(feature = "manifests")]
pub(crate) mod files;
mod masks;
mod scalar;
mod tree;

use serde_json::Value;

pub(crate) use self::{fault::Fault, tree::Documents};
#[cfg(feature = "manifests")]
pub(crate) use self::{fault::Problem, scalar::json_number};

/// What to do where kubectl silently drops a part of the text.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Losses {
    Allow,
    #[cfg_attr(not(feature = "manifests"), allow(dead_code))]
    Refuse,
}

/// Reads a file of settings, of which only the first document counts. An empty one is null.
pub(crate) fn parse(text: &str) -> Result<Value, Fault> {
    let document = Documents::new(text, Losses::Allow)?.read()?;
    Ok(document.map_or(Value::Null, |(_, value)| value))
}

#[cfg(test)]
mod tests;
