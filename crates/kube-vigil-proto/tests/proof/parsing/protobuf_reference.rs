//! What must hold for any bytes that are read as protobuf. The fuzzer checks this too.

use kube_vigil_proto::{
    BadData, Encoding, EventFramer, Format, ListFrame, ListFramer, Page, Scanned, WatchFrame,
    scan_object, scan_protobuf,
};
use serde_json::Value;

/// Gives the object's JSON, if it is accepted.
pub fn check_object(body: &[u8]) -> Result<String, BadData> {
    scan_protobuf(body).map(|object| agree(&object))
}

pub fn check_events(body: &[u8], sizes: &[usize]) -> (Vec<String>, Result<(), BadData>) {
    let read = |sizes| {
        let (mut framer, mut events) = (EventFramer::new(Format::Protobuf), Vec::new());
        let mut emit = |frame: WatchFrame<'_>| {
            events.push(match frame {
                WatchFrame::Change(_, object) | WatchFrame::Bookmark(object) => agree(&object),
                WatchFrame::Error(json) => {
                    serde_json::from_slice::<Value>(json).unwrap().to_string()
                }
            })
        };
        let outcome = chunks(body, sizes).try_for_each(|chunk| framer.push(chunk, &mut emit));
        let outcome = outcome.and_then(|()| framer.finish(emit));
        (events, outcome)
    };
    let whole = read(&[usize::MAX]);
    assert_eq!(read(sizes), whole);
    whole
}

pub fn check_list(body: &[u8], sizes: &[usize]) -> (Vec<String>, Result<Page, BadData>) {
    let read = |sizes| {
        let (mut framer, mut items) = (ListFramer::new(Format::Protobuf), Vec::new());
        let mut emit = |frame: ListFrame<'_>| {
            if let ListFrame::Item(item) = frame {
                items.push(agree(&item));
            }
        };
        let outcome = chunks(body, sizes).try_for_each(|chunk| framer.push(chunk, &mut emit));
        let outcome = outcome.and_then(|()| framer.finish(emit));
        (items, outcome)
    };
    let whole = read(&[usize::MAX]);
    assert_eq!(read(sizes), whole);
    whole
}

fn chunks<'a>(mut body: &'a [u8], sizes: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    sizes.iter().cycle().map_while(move |size| {
        let chunk;
        (chunk, body) = body.split_at(body.len().min(*size.max(&1)));
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// The object transcodes to JSON on one line, and each way of reading it agrees with that.
fn agree(object: &Scanned<'_>) -> String {
    let Encoding::Protobuf(schema) = object.encoding else { panic!("not protobuf") };
    let json = String::from_utf8(schema.to_json(object.bytes)).unwrap();
    assert!(!json.contains(['\n', '\r']), "{json}");
    let twin = match scan_object(json.as_bytes()) {
        // JSON inside a field may be at the limit by itself.
        Err(BadData::TooDeep) => return json,
        twin => twin.unwrap(),
    };
    let facts = |object: &Scanned<'_>| {
        let mut labels = Vec::new();
        object.for_each_label(|key, value| labels.push((key.to_owned(), value.to_owned())));
        (
            object.identity(),
            object.generate_name().into_owned(),
            labels,
            object.ends_initial_events(),
        )
    };
    // A Status has a list's metadata.
    if schema.kind() != "Status" {
        assert_eq!(facts(object), facts(&twin), "{json}");
        let lean = object.without_managed_fields();
        let lean = lean.map(|bytes| schema.to_json(object.encoding.scan(&bytes).unwrap().bytes));
        assert_eq!(lean, twin.without_managed_fields(), "{json}");
    }
    // serde_json refuses what is deep, or has a number out of range.
    if let Ok(value) = serde_json::from_str::<Value>(&json) {
        // Embedded JSON that is not UTF-8 is left to the transcoder, which replaces those bytes.
        let direct = schema.decode::<Value>(object.bytes);
        assert!(direct == Some(value) || direct.is_none() && json.contains('\u{fffd}'), "{json}");
    }
    json
}
