//! Writes a message as JSON, with Go's order and escapes.

use std::io::Write;

use super::{
    Schema,
    value::{Members, Object, Text, Value, entries, items, text},
};

impl Schema {
    /// An object of this kind as valid JSON on one line, if it passed the check.
    pub fn to_json(&'static self, object: &[u8]) -> Vec<u8> {
        let mut json = Vec::with_capacity(object.len() * 3 / 2 + 64);
        write_value(&mut json, Value::Object(Object::Whole(self, object)));
        json
    }
}

fn write_value(out: &mut Vec<u8>, value: Value<'_>) {
    match value {
        Value::Null => out.extend_from_slice(b"null"),
        Value::Bool(true) => out.extend_from_slice(b"true"),
        Value::Bool(false) => out.extend_from_slice(b"false"),
        Value::Integer(number) => drop(write!(out, "{number}")),
        Value::Text(text) => write_text(out, text),
        // In valid JSON a line break is never inside a string.
        Value::Json(json) => {
            let json = text(json);
            let (json, mut start) = (json.as_bytes(), 0);
            for at in memchr::memchr2_iter(b'\n', b'\r', json).chain([json.len()]) {
                out.extend_from_slice(&json[start..at]);
                start = at + 1;
            }
        }
        Value::Object(object) => {
            let mut members = Members::new();
            object.collect(&mut members);
            write_object(out, members.iter().map(|it| (Text::Name(it.name), it.value)));
        }
        Value::Map(values, stretch) => write_object(out, entries(values, stretch)),
        Value::List(values, stretch) => {
            out.push(b'[');
            for (index, item) in items(values, stretch).enumerate() {
                if index > 0 {
                    out.push(b',');
                }
                write_value(out, item);
            }
            out.push(b']');
        }
    }
}

fn write_object<'a>(out: &mut Vec<u8>, members: impl Iterator<Item = (Text<'a>, Value<'a>)>) {
    out.push(b'{');
    for (index, (key, value)) in members.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_text(out, key);
        out.push(b':');
        write_value(out, value);
    }
    out.push(b'}');
}

fn write_text(out: &mut Vec<u8>, text: Text<'_>) {
    let is_plain = |byte: &u8| (b' '..0x80).contains(byte) && !b"\"\\<>&".contains(byte);
    out.push(b'"');
    match text {
        Text::Plain(bytes) if bytes.iter().all(is_plain) => out.extend_from_slice(bytes),
        Text::Plain(_) => text.get().chars().for_each(|c| write_char(out, c)),
        _ => out.extend_from_slice(text.get().as_bytes()),
    }
    out.push(b'"');
}

fn write_char(out: &mut Vec<u8>, c: char) {
    match c {
        '"' | '\\' => out.extend([b'\\', c as u8]),
        '\u{8}' => out.extend_from_slice(b"\\b"),
        '\u{c}' => out.extend_from_slice(b"\\f"),
        '\n' => out.extend_from_slice(b"\\n"),
        '\r' => out.extend_from_slice(b"\\r"),
        '\t' => out.extend_from_slice(b"\\t"),
        '\0'..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
            drop(write!(out, "\\u{:04x}", u32::from(c)));
        }
        _ if c.is_ascii() => out.push(c as u8),
        _ => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
    }
}
