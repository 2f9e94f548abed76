//! The limits of size and depth, and bodies that are no JSON at all.

use kube_vigil_proto::{BadData, EventFramer, Format, ListFramer, MAX_DEPTH, scan_object};

use super::reference::{check_events, check_list, check_object};

const MIB: usize = 1 << 20;

/// A text of exactly `size` bytes.
fn padded(start: &str, end: &str, size: usize) -> String {
    [start, &"x".repeat(size - start.len() - end.len()), end].concat()
}

fn event(object: &str) -> String {
    format!("{{\"type\":\"ADDED\",\"object\":{object}}}\n")
}

fn list(items: &str) -> String {
    format!("{{\"items\":[{items}]}}")
}

#[test]
fn an_event_may_have_64_mib_and_no_more() {
    for (excess, expected) in [(0, Ok(1)), (1, Err(BadData::TooLarge))] {
        let line = padded(r#"{"type":"ADDED","object":{"a":""#, "\"}}", 64 * MIB + excess) + "\n";
        let (mut framer, mut events) = (EventFramer::new(Format::Json), 0);
        let push = |chunk| framer.push(chunk, |_| events += 1);
        assert_eq!(line.as_bytes().chunks(MIB).try_for_each(push).map(|()| events), expected);
    }
}

#[test]
fn an_item_may_have_64_mib_and_no_more() {
    for (excess, expected) in [(0, Ok(3)), (1, Err(BadData::TooLarge))] {
        let item = padded(r#"{"a":""#, "\"}", 64 * MIB + excess);
        let body = list(&format!("{item},{{}},{{}}"));
        let (mut framer, mut items) = (ListFramer::new(Format::Json), 0);
        let outcome = framer.push(body.as_bytes(), |_| items += 1);
        let outcome = outcome.and_then(|()| framer.finish(|_| items += 1));
        assert_eq!(outcome.map(|_| items), expected);
    }
}

#[test]
fn a_line_without_end_is_refused_at_the_limit() {
    let (mut framer, chunk) = (EventFramer::new(Format::Json), vec![b'x'; MIB]);
    let refused = (0..100).find(|_| framer.push(&chunk, |_| {}) == Err(BadData::TooLarge));
    assert_eq!(refused, Some(64));
}

#[test]
fn items_come_out_while_the_list_is_still_arriving() {
    let item = padded(r#"{"a":""#, "\"},", 1000);
    let (mut framer, mut items) = (ListFramer::new(Format::Json), 0);
    framer.push(br#"{"items":["#, |_| {}).unwrap();
    for sent in 1..=1000 {
        framer.push(item.as_bytes(), |_| items += 1).unwrap();
        assert!(items + 2 >= sent, "{items} of {sent}");
    }
}

/// Arrays and objects alternate irregularly, so that a lost level shows as a wrong bracket.
fn nested(depth: usize) -> String {
    let is_array = |level: usize| (level % 7).is_multiple_of(3);
    let open = (0..depth).map(|level| if is_array(level) { "[0," } else { "{\"a\":" });
    let close = (0..depth).rev().map(|level| if is_array(level) { "]" } else { "}" });
    format!("{{\"spec\":{}1{}}}", String::from_iter(open), String::from_iter(close))
}

#[test]
fn nesting_is_followed_up_to_the_limit() {
    for depth in [63, 64, 65, 127, 128, 129, 1000, MAX_DEPTH] {
        let object = nested(depth);
        assert!(check_object(object.as_bytes()), "{depth}");
        assert_eq!(check_events(event(&object).as_bytes(), &[7]).1, Ok(()));
        assert!(check_list(list(&object).as_bytes(), &[7]).1.is_ok());
        assert!(!check_object(object.replacen("]}", "}]", 1).as_bytes()), "{depth}");
    }
    let object = nested(MAX_DEPTH + 1);
    assert_eq!(scan_object(object.as_bytes()).err(), Some(BadData::TooDeep));
    assert_eq!(check_events(event(&object).as_bytes(), &[7]).1, Err(BadData::TooDeep));
    assert_eq!(check_list(list(&object).as_bytes(), &[7]).1, Err(BadData::TooDeep));
}

#[test]
fn what_is_not_a_list_or_an_event_is_named() {
    for size in [1, 100] {
        let html = b"\n<html>\n<h1>502</h1>\n</html>\n";
        assert_eq!(check_events(html, &[size]).1, Err(BadData::Html));
        assert_eq!(check_list(html, &[size]).1, Err(BadData::Html));
        assert_eq!(check_events(b"{\"type\":\"ADDED\"}\n", &[size]).1, Err(BadData::NotAnEvent));
        assert_eq!(check_list(br#"{"kind":"Status"}"#, &[size]).1, Err(BadData::NotAList));
        assert_eq!(check_list(b"", &[size]).1, Err(BadData::CutOff));
    }
}
