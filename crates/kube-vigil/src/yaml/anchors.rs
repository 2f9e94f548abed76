//! The values that aliases stand for, and the limit on the memory that their copies take.

use std::collections::HashMap;

use serde_json::Value;

use super::fault::Problem;

/// A map that is not empty takes a whole node of its B-tree.
const MAP_BYTES: usize = 640;

pub(super) struct Anchors {
    values: HashMap<String, Value>,
    copied_bytes: usize,
    limit: usize,
}

impl Anchors {
    /// The limit grows with the text, so nothing is gained by spreading aliases over small files.
    pub(super) fn for_text(text: &str) -> Self {
        let times = |factor| text.len().saturating_mul(factor);
        let limit = times(1000).min(times(10).saturating_add(32 << 20));
        Self { values: HashMap::new(), copied_bytes: 0, limit }
    }

    /// Names end with their document, but the limit goes on.
    pub(super) fn forget_all(&mut self) {
        self.values = HashMap::new();
    }

    /// A name loses its old meaning where its new value starts.
    pub(super) fn begin(&mut self, name: &str) {
        self.values.remove(name);
    }

    /// If the name was given again inside the value, that later one holds.
    pub(super) fn end(&mut self, name: String, value: &Value) -> Result<(), Problem> {
        self.charge(bytes(value))?;
        self.values.entry(name).or_insert_with(|| value.clone());
        Ok(())
    }

    pub(super) fn copy(&mut self, name: &str, levels_left: usize) -> Result<Value, Problem> {
        let value = self.values.get(name).ok_or(Problem::UnknownAnchor)?;
        if levels(value) > levels_left {
            return Err(Problem::TooDeep);
        }
        self.charge(bytes(value))?;
        Ok(self.values[name].clone())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Problem> {
        self.copied_bytes = self.copied_bytes.saturating_add(bytes);
        if self.copied_bytes > self.limit {
            return Err(Problem::TooManyCopies { limit: self.limit });
        }
        Ok(())
    }
}

/// About how much memory a copy takes.
fn bytes(value: &Value) -> usize {
    let held = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(bytes).sum(),
        Value::Object(map) => {
            let entry = |(key, value): (&String, _)| size_of::<String>() + key.len() + bytes(value);
            MAP_BYTES + map.iter().map(entry).sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Value>() + held
}

fn levels(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(levels).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(levels).max().unwrap_or(0),
        _ => 0,
    }
}
