//! One line per event, as the API writes it.

use std::{borrow::Cow, io::Write};

use kube_vigil::internal::write_event;

use super::{Change, Verb, resource_name};

pub fn change(out: &mut Vec<u8>, change: &Change, names_resource: bool) {
    let object = escape_controls(change.json());
    let resource = names_resource.then(|| {
        let name = serde_json::Value::from(resource_name(&change.kind));
        escape_controls(name.to_string().into_bytes().into())
    });
    let mut members = vec![("object", &*object)];
    members.extend(resource.as_deref().map(|resource| ("resource", resource)));
    if change.verb == (Verb::Deleted { inferred: true }) {
        members.push(("inferred", b"true"));
    }
    write_event(out, change.verb.word(), &members);
}

fn escape_controls(json: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    if memchr::memchr3(0x7f, 0xc2, b'\r', &json).is_none() {
        return json;
    }
    let mut escaped = Vec::with_capacity(json.len());
    copy(&mut escaped, &json);
    escaped.into()
}

/// JSON allows DEL and the C1 controls in strings, and CR between values. Terminals obey them.
pub fn copy(out: &mut Vec<u8>, mut json: &[u8]) {
    while let Some(at) = memchr::memchr3(0x7f, 0xc2, b'\r', json) {
        out.extend_from_slice(&json[..at]);
        json = match &json[at..] {
            [control @ 0x7f, rest @ ..] | [0xc2, control @ 0x80..=0x9f, rest @ ..] => {
                let _ = write!(out, "\\u{control:04x}");
                rest
            }
            [b'\r', rest @ ..] => rest,
            _ => {
                out.push(json[at]);
                &json[at + 1..]
            }
        };
    }
    out.extend_from_slice(json);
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
    crate::terminal::is_unsafe(c) || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}')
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
}
