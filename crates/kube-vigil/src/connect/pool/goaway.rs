//! Notices a peer that sends us away for too many PINGs.
//!
//! `h2` forgets a GOAWAY's reason once the socket has failed too, so we look at the frames as they
//! pass.

const FRAME_HEADER: usize = 9;
const GOAWAY: u8 = 7;
/// The header, the last stream's id and the error code.
const GOAWAY_PREFIX: usize = FRAME_HEADER + 8;
const ENHANCE_YOUR_CALM: [u8; 4] = [0, 0, 0, 11];

#[derive(Default)]
pub(super) struct GoAwayScanner {
    /// The start of the present frame.
    prefix: Vec<u8>,
    /// What remains of it beyond that.
    to_skip: usize,
}

impl GoAwayScanner {
    /// Takes the next bytes from the peer. Tells whether they ask us to calm down.
    pub(super) fn scan(&mut self, mut bytes: &[u8]) -> bool {
        let mut asks_for_calm = false;
        while !bytes.is_empty() {
            let skipped = self.to_skip.min(bytes.len());
            self.to_skip -= skipped;
            let Some((byte, rest)) = bytes[skipped..].split_first() else { break };
            bytes = rest;
            self.prefix.push(*byte);
            let [high, middle, low, frame_type, ..] = self.prefix[..] else { continue };
            let length = FRAME_HEADER + u32::from_be_bytes([0, high, middle, low]) as usize;
            let wanted =
                if frame_type == GOAWAY { GOAWAY_PREFIX.min(length) } else { FRAME_HEADER };
            if self.prefix.len() == wanted {
                asks_for_calm |=
                    wanted == GOAWAY_PREFIX && self.prefix.ends_with(&ENHANCE_YOUR_CALM);
                self.to_skip = length - wanted;
                self.prefix.clear();
            }
        }
        asks_for_calm
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(frame_type: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, frame_type, 0, 0, 0, 0, 0], payload].concat()
    }

    #[test]
    fn only_a_goaway_with_that_code_counts_in_any_chunks() {
        let calm = frame(GOAWAY, b"\0\0\0\x01\0\0\0\x0btoo_many_pings");
        let others =
            [frame(0, &calm), frame(4, b""), frame(GOAWAY, &[0; 8]), frame(GOAWAY, b"x")].concat();
        for size in 1..100 {
            let mut scanner = GoAwayScanner::default();
            let mut hits = |bytes: &[u8]| bytes.chunks(size).filter(|it| scanner.scan(it)).count();
            assert_eq!((hits(&others), hits(&calm), hits(&others)), (0, 1, 0));
        }
    }
}
