//! Just enough protobuf to build and edit the server's answers.

pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

/// One field of a message.
pub struct Field<'a> {
    pub number: u64,
    /// With its tag.
    pub whole: &'a [u8],
    /// Empty for a number.
    pub payload: &'a [u8],
}

pub fn fields(mut message: &[u8]) -> Vec<Field<'_>> {
    let mut all = Vec::new();
    while !message.is_empty() {
        let start = message;
        let (tag, value) = (take_varint(&mut message), take_varint(&mut message));
        let payload;
        (payload, message) = message.split_at(if tag & 7 == 2 { value as usize } else { 0 });
        all.push(Field { number: tag >> 3, whole: &start[..start.len() - message.len()], payload });
    }
    all
}

/// A field that holds bytes, text or a message.
pub fn field(number: u64, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    [&varint(number << 3 | 2), &varint(payload.len() as u64), payload].concat()
}

pub fn number_field(number: u64, value: u64) -> Vec<u8> {
    [varint(number << 3), varint(value)].concat()
}

/// An object or a list in its envelope.
pub fn body(api_version: &str, kind: &str, object: &[u8]) -> Vec<u8> {
    let types = [field(1, api_version), field(2, kind)].concat();
    [MAGIC, &field(1, types), &field(2, object), &field(3, ""), &field(4, "")].concat()
}

/// One event of a watch, after its length.
pub fn event(event_type: &str, body: &[u8]) -> Vec<u8> {
    framed(&[field(1, event_type), field(2, field(1, body))].concat())
}

/// The items of a list's body.
pub fn items(body: &[u8]) -> Vec<&[u8]> {
    list_fields(body).iter().filter(|field| field.number == 2).map(|field| field.payload).collect()
}

/// The continue token of a list's body. It is empty for the last page.
pub fn next_page(body: &[u8]) -> String {
    let token = fields(list_fields(body)[0].payload).into_iter().find(|field| field.number == 3);
    String::from_utf8_lossy(token.map_or(&[], |field| field.payload)).into()
}

fn list_fields(body: &[u8]) -> Vec<Field<'_>> {
    fields(fields(&body[MAGIC.len()..])[1].payload)
}

/// Replaces each item of a list's body, or the object of an event.
pub fn map_objects(piece: &[u8], edit: &dyn Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let in_body = |body: &[u8], edit: &dyn Fn(&[u8]) -> Vec<u8>| {
        [MAGIC, &map_field(&body[MAGIC.len()..], 2, edit)].concat()
    };
    if piece.starts_with(MAGIC) {
        return in_body(piece, &|list| map_field(list, 2, edit));
    }
    framed(&map_field(&piece[4..], 2, &|wrapper| {
        map_field(wrapper, 1, &|body| in_body(body, edit))
    }))
}

/// Replaces the payload of each field with this number.
pub fn map_field(message: &[u8], number: u64, edit: &dyn Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let edited = |it: &Field<'_>| {
        if it.number == number { field(number, edit(it.payload)) } else { it.whole.to_vec() }
    };
    fields(message).iter().flat_map(edited).collect()
}

fn framed(event: &[u8]) -> Vec<u8> {
    [&(event.len() as u32).to_be_bytes(), event].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn take_varint(bytes: &mut &[u8]) -> u64 {
    let len = bytes.iter().position(|byte| *byte < 0x80).expect("a whole varint") + 1;
    let varint;
    (varint, *bytes) = bytes.split_at(len);
    varint.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}
