//! The fields of a protobuf message, with no regard to what they mean.

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The start of a field that holds bytes.
pub(crate) struct Header {
    pub(crate) number: u32,
    pub(crate) len: usize,
    pub(crate) payload_len: u64,
}

/// Gives each number with its payload. It stops early at a field that is malformed, or of a
/// fixed width, which Kubernetes does not use.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    pub(crate) rest: &'a [u8],
}

const NUMBER: u64 = 0;
const BYTES: u64 = 2;
/// Two varints.
pub(crate) const LONGEST_HEADER: usize = 20;

pub(crate) fn fields(message: &[u8]) -> Fields<'_> {
    Fields { rest: message }
}

/// The bytes of the first field with this number.
pub(crate) fn bytes_of(message: &[u8], wanted: u32) -> Option<&[u8]> {
    fields(message).find_map(|field| match field {
        (number, Payload::Bytes(bytes)) if number == wanted => Some(bytes),
        _ => None,
    })
}

pub(crate) fn number_of(message: &[u8], wanted: u32) -> Option<u64> {
    fields(message).find_map(|field| match field {
        (number, Payload::Number(value)) if number == wanted => Some(value),
        _ => None,
    })
}

impl<'a> Iterator for Fields<'a> {
    type Item = (u32, Payload<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (tag, rest) = varint(self.rest)?;
        let (value, rest) = varint(rest)?;
        let (payload, rest) = match tag & 7 {
            NUMBER => (Payload::Number(value), rest),
            BYTES => {
                let (bytes, rest) = rest.split_at_checked(value.try_into().ok()?)?;
                (Payload::Bytes(bytes), rest)
            }
            _ => return None,
        };
        let number = (tag >> 3).try_into().ok()?;
        self.rest = rest;
        Some((number, payload))
    }
}

/// There is none if the bytes end too soon, or start anything else.
pub(crate) fn header(bytes: &[u8]) -> Option<Header> {
    let (tag, rest) = varint(bytes).filter(|(tag, _)| tag & 7 == BYTES)?;
    let (payload_len, rest) = varint(rest)?;
    Some(Header { number: (tag >> 3).try_into().ok()?, len: bytes.len() - rest.len(), payload_len })
}

pub(crate) fn write_header(out: &mut Vec<u8>, number: u32, payload_len: usize) {
    for mut value in [u64::from(number) << 3 | BYTES, payload_len as u64] {
        while value >= 0x80 {
            out.push(value as u8 | 0x80);
            value >>= 7;
        }
        out.push(value as u8);
    }
}

#[inline(always)]
fn varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    match *bytes {
        [low @ ..0x80, ref rest @ ..] => Some((low.into(), rest)),
        [low, high @ ..0x80, ref rest @ ..] => {
            Some((u64::from(low & 0x7f) | u64::from(high) << 7, rest))
        }
        _ => long_varint(bytes),
    }
}

fn long_varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for (at, byte) in bytes.iter().take(10).enumerate() {
        value |= u64::from(byte & 0x7f) << (7 * at);
        if *byte < 0x80 {
            return Some((value, &bytes[at + 1..]));
        }
    }
    None
}
