//! Builds values straight from the parser's events, so that no second tree is held beside them.

use std::{
    collections::HashSet,
    io::{BufReader, Cursor},
};

use libyaml_safer::{Encoding, Event, EventData, Parser, ScalarStyle};
use serde_json::{Map, Value};

use super::{
    Losses,
    anchors::Anchors,
    fault::{Fault, Problem},
    masks,
    scalar::{STANDARD_TAGS, Scalar},
};

/// The same as serde_json's.
pub(super) const DEPTH_LIMIT: usize = 128;

pub(crate) struct Documents {
    /// The parser widens all that it is given at once to four bytes a character.
    parser: Parser<BufReader<Cursor<String>>>,
    anchors: Anchors,
    losses: Losses,
}

enum MapKey {
    Name(String),
    Merge,
}

impl Documents {
    pub(crate) fn new(text: &str, losses: Losses) -> Result<Self, Fault> {
        // The parser would not say on which line it found one.
        if let Some(at) = text.find(is_forbidden) {
            return Err(Problem::Character.after(&text[..at]));
        }
        let mut parser = Parser::new();
        parser.set_encoding(Encoding::Utf8);
        parser.set_input(BufReader::new(Cursor::new(masks::put_on(text))));
        Ok(Self { parser, anchors: Anchors::for_text(text), losses })
    }

    /// The next document, and the line on which its content starts.
    pub(crate) fn read(&mut self) -> Result<Option<(u64, Value)>, Fault> {
        self.anchors.forget_all();
        let mut document = None;
        loop {
            let event = self.parser.parse()?;
            match event.data {
                EventData::StreamStart { .. } | EventData::DocumentStart { .. } => {}
                EventData::DocumentEnd { .. } | EventData::StreamEnd => return Ok(document),
                _ => document = Some((event.start_mark.line + 1, self.value(event, DEPTH_LIMIT)?)),
            }
        }
    }

    fn value(&mut self, mut event: Event, levels_left: usize) -> Result<Value, Fault> {
        let mark = event.start_mark;
        let here = |cause: Problem| cause.at(mark);
        let anchor = take_anchor(&mut event);
        if let Some(name) = &anchor {
            self.anchors.begin(name);
        }
        let value = match event.data {
            EventData::Alias { anchor } => self.anchors.copy(&anchor, levels_left).map_err(here)?,
            EventData::Scalar { value, tag, style, .. } => {
                self.scalar(value, tag, style).and_then(Scalar::into_value).map_err(here)?
            }
            _ if levels_left == 0 => return Err(here(Problem::TooDeep)),
            EventData::SequenceStart { .. } => self.list(levels_left - 1)?,
            EventData::MappingStart { .. } => self.map(levels_left - 1)?,
            _ => return Err(here(Problem::Syntax("a value is missing"))),
        };
        if let Some(name) = anchor {
            self.anchors.end(name, &value).map_err(here)?;
        }
        Ok(value)
    }

    fn scalar(
        &self,
        text: String,
        tag: Option<String>,
        style: ScalarStyle,
    ) -> Result<Scalar, Problem> {
        let is_plain = style == ScalarStyle::Plain;
        Scalar::new(masks::take_off(text, style), tag.as_deref(), is_plain, self.losses)
    }

    fn list(&mut self, levels_left: usize) -> Result<Value, Fault> {
        let mut items = Vec::new();
        loop {
            let event = self.parser.parse()?;
            if event.data == EventData::SequenceEnd {
                items.shrink_to_fit();
                return Ok(items.into());
            }
            items.push(self.value(event, levels_left)?);
        }
    }

    /// As in kubectl, `<<` replaces the keys before it, and the keys after it replace its own.
    fn map(&mut self, levels_left: usize) -> Result<Value, Fault> {
        let (mut map, mut merged_keys) = (Map::new(), HashSet::new());
        loop {
            let event = self.parser.parse()?;
            if event.data == EventData::MappingEnd {
                return Ok(map.into());
            }
            let mark = event.start_mark;
            let key = self.key(event).map_err(|cause| cause.at(mark))?;
            let event = self.parser.parse()?;
            let value = self.value(event, levels_left)?;
            match key {
                MapKey::Merge => {
                    let entries = entries_to_merge(value).map_err(|cause| cause.at(mark))?;
                    merged_keys.extend(entries.keys().cloned());
                    map.extend(entries);
                }
                MapKey::Name(key) => {
                    let may_replace = merged_keys.remove(&key) || self.losses == Losses::Allow;
                    if !may_replace && map.get(&key).is_some_and(|earlier| *earlier != value) {
                        return Err(Problem::TwoValues { key }.at(mark));
                    }
                    map.insert(key, value);
                }
            }
        }
    }

    fn key(&mut self, event: Event) -> Result<MapKey, Problem> {
        match event.data {
            EventData::Scalar { value, tag, plain_implicit, .. }
                if value == "<<"
                    && (plain_implicit || tag == Some(format!("{STANDARD_TAGS}merge"))) =>
            {
                Ok(MapKey::Merge)
            }
            EventData::Scalar { value, tag, style, anchor, .. } => {
                let scalar = self.scalar(value, tag, style)?;
                if let Some(name) = anchor {
                    self.anchors.begin(&name);
                    self.anchors.end(name, &scalar.clone().into_value()?)?;
                }
                scalar.into_key().map(MapKey::Name)
            }
            EventData::Alias { anchor } => match self.anchors.copy(&anchor, DEPTH_LIMIT)? {
                Value::String(text) => Ok(MapKey::Name(text)),
                other @ (Value::Bool(_) | Value::Number(_)) => Ok(MapKey::Name(other.to_string())),
                _ => Err(Problem::Key),
            },
            _ => Err(Problem::Key),
        }
    }
}

fn is_forbidden(c: char) -> bool {
    let is_layout = matches!(c, '\t' | '\n' | '\r' | '\u{85}');
    c.is_control() && !is_layout || matches!(c, '\u{fffe}' | '\u{ffff}') || masks::is_mask(c)
}

fn take_anchor(event: &mut Event) -> Option<String> {
    match &mut event.data {
        EventData::Scalar { anchor, .. }
        | EventData::SequenceStart { anchor, .. }
        | EventData::MappingStart { anchor, .. } => anchor.take(),
        _ => None,
    }
}

/// Of several maps, the first that has a key gives its value.
fn entries_to_merge(value: Value) -> Result<Map<String, Value>, Problem> {
    let maps = match value {
        Value::Array(maps) => maps,
        one => vec![one],
    };
    let mut entries = Map::new();
    for map in maps.into_iter().rev() {
        let Value::Object(map) = map else { return Err(Problem::Merge) };
        entries.extend(map);
    }
    Ok(entries)
}
