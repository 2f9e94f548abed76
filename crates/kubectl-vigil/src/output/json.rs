//! One line per event, as the API writes it.

use std::{borrow::Cow, io::Write};

use super::{Change, Verb, write_event};
use crate::terminal::is_unsafe;

pub fn change(out: &mut Vec<u8>, change: &Change, names_resource: bool) {
    let object = escape_controls(change.json());
    let resource = names_resource.then(|| {
        let name = serde_json::Value::from(change.kind.resource());
        escape_controls(name.to_string().into_bytes().into())
    });
    let mut members = vec![("object", &*object)];
    members.extend(resource.as_deref().map(|resource| ("resource", resource)));
    if change.verb == (Verb::Deleted { inferred: true }) {
        members.push(("inferred", b"true"));
    }
    write_event(out, change.verb.as_str(), &members);
}

fn escape_controls(json: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    if is_plainly_safe(&json) {
        return json;
    }
    let mut escaped = Vec::with_capacity(json.len());
    copy(&mut escaped, &json);
    escaped.into()
}

/// Whether it has no byte that starts a character which [`copy`] changes.
fn is_plainly_safe(json: &[u8]) -> bool {
    memchr::memchr3(0x7f, 0xc2, b'\r', json).or_else(|| memchr::memchr2(0xd8, 0xe2, json)).is_none()
}

/// JSON allows DEL, the C1 controls and those of direction in strings, and CR between values.
/// Terminals obey them.
pub fn copy(out: &mut Vec<u8>, json: &[u8]) {
    let must_change = |c| !matches!(c, '\t' | '\n') && is_unsafe(c);
    for chunk in json.utf8_chunks() {
        let mut rest = chunk.valid();
        while let Some((at, c)) = rest.char_indices().find(|(_, c)| must_change(*c)) {
            out.extend_from_slice(&rest.as_bytes()[..at]);
            if c != '\r' {
                let _ = write!(out, "\\u{:04x}", u32::from(c));
            }
            rest = &rest[at + c.len_utf8()..];
        }
        out.extend_from_slice(rest.as_bytes());
        out.extend_from_slice(chunk.invalid());
    }
}

/// The same JSON value with nothing in it that a terminal or a YAML parser would act on.
pub fn printable(out: &mut String, json: &str) {
    for c in json.chars() {
        match c {
            '\t' | '\n' | '\r' => {}
            c if is_unprintable(c) => out.push_str(&format!("\\u{:04x}", u32::from(c))),
            c => out.push(c),
        }
    }
}

pub fn is_unprintable(c: char) -> bool {
    is_unsafe(c) || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_become_escapes_of_the_same_value() {
        let mut out = Vec::new();
        copy(&mut out, "[\r\"a\x7f\u{80}\u{9f}\u{a0}£語\"]".as_bytes());
        assert_eq!(String::from_utf8(out).unwrap(), "[\"a\\u007f\\u0080\\u009f\u{a0}£語\"]");
    }

    #[test]
    fn no_unsafe_character_gets_through() {
        for c in ('\0'..=char::MAX).filter(|c| is_unsafe(*c)) {
            let text = format!("—{c}—");
            for text in [&text, &c.to_string()] {
                let escaped = escape_controls(serde_json::to_vec(text).unwrap().into());
                let escaped = str::from_utf8(&escaped).unwrap();
                assert!(!escaped.contains(is_unsafe), "{c:?}");
                assert_eq!(&serde_json::from_str::<String>(escaped).unwrap(), text);
            }
        }
    }
}
