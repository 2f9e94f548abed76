//! Writes an event as one line of JSON, as the API does.

/// Appends `{"type":TYPE,KEY:VALUE,...}` and a newline.
///
/// The type and the keys must need no escapes, and each value must be JSON on one line.
pub fn write_event(out: &mut Vec<u8>, event_type: &str, members: &[(&str, &[u8])]) {
    out.extend_from_slice(b"{\"type\":\"");
    out.extend_from_slice(event_type.as_bytes());
    out.push(b'"');
    for (key, value) in members {
        for part in [b",\"", key.as_bytes(), b"\":", value] {
            out.extend_from_slice(part);
        }
    }
    out.extend_from_slice(b"}\n");
}
