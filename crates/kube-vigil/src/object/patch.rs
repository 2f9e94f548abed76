//! Writes one JSON text as its differences from another of much the same shape.
//!
//! A patch is a series of steps: bytes of its own, then a stretch of the base. Any two texts give
//! a correct patch. That they are JSON only tells where to look for the next common stretch.

use memchr::{memchr, memmem};

/// A step's three numbers take 16 bits each.
pub(super) const LONGEST: usize = u16::MAX as usize;
/// Texts that agree on this many bytes are taken to be in step again.
const ANCHOR: usize = 12;
const SEARCHED_ANCHOR: usize = 24;
/// Quotes to pass in both texts before suspecting that their shapes differ.
const QUOTES_PER_SEARCH: usize = 6;

/// Leaves the patch in `patch`, unless it would be longer than `limit`.
pub(super) fn make(base: &[u8], json: &[u8], limit: usize, patch: &mut Vec<u8>) -> bool {
    patch.clear();
    if base.len() > LONGEST || json.len() > LONGEST {
        return false;
    }
    // Where the step's own bytes start, and where its common stretch does in each text.
    let (mut own, mut at, mut base_at) = (0, 0, 0);
    loop {
        let common = common_prefix(&base[base_at..], &json[at..]);
        for number in [at - own, base_at, common] {
            patch.extend_from_slice(&(number as u16).to_le_bytes());
        }
        patch.extend_from_slice(&json[own..at]);
        own = at + common;
        if own == json.len() || patch.len() > limit {
            return patch.len() <= limit;
        }
        let reach = json.len().min(own + (limit - patch.len()) + SEARCHED_ANCHOR);
        (at, base_at) =
            rejoin(base, base_at + common, &json[..reach], own).unwrap_or((json.len(), 0));
    }
}

/// `patch` must have been made against `base`.
pub(super) fn apply(base: &[u8], mut patch: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(base.len() + patch.len());
    while let Some((step, rest)) = patch.split_first_chunk::<6>() {
        let [own, base_at, common] =
            [0, 2, 4].map(|at| usize::from(u16::from_le_bytes([step[at], step[at + 1]])));
        json.extend_from_slice(&rest[..own]);
        json.extend_from_slice(&base[base_at..base_at + common]);
        patch = &rest[own..];
    }
    json
}

/// The next places at which the texts agree. Mostly one string differed, and the next quote will do.
fn rejoin(base: &[u8], from: usize, json: &[u8], mut at: usize) -> Option<(usize, usize)> {
    let next_quote = |text: &[u8], at: usize| Some(at + memchr(b'"', text.get(at..)?)?);
    let mut base_at = from;
    loop {
        for _ in 0..QUOTES_PER_SEARCH {
            at = next_quote(json, at)?;
            base_at = next_quote(base, base_at).unwrap_or(base.len());
            if base.get(base_at..base_at + ANCHOR) == Some(json.get(at..at + ANCHOR)?) {
                return Some((at, base_at));
            }
            (at, base_at) = (at + 1, base_at + 1);
        }
        // An earlier false match may have run ahead, so the search goes round.
        let anchor = memmem::Finder::new(json.get(at..at + SEARCHED_ANCHOR)?);
        let ahead = anchor.find(&base[from..]).map(|found| from + found);
        if let Some(base_at) = ahead.or_else(|| anchor.find(&base[..from])) {
            return Some((at, base_at));
        }
    }
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let mut common = 0;
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        match u128::from_le_bytes(*a) ^ u128::from_le_bytes(*b) {
            0 => common += 16,
            difference => return common + difference.trailing_zeros() as usize / 8,
        }
    }
    common + a[common..].iter().zip(&b[common..]).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
        (0..len).map(|_| rng.choice(*b"\"\"abcdefgh:,").unwrap()).collect()
    }

    #[test]
    fn any_edit_comes_back_exactly_and_within_the_limit() {
        let (rng, mut patch, mut made) = (&mut fastrand::Rng::with_seed(1), Vec::new(), 0);
        for _ in 0..2000 {
            let len = rng.usize(0..800);
            let base = text(rng, len);
            let mut json = base.clone();
            for _ in 0..rng.usize(0..6) {
                let (start, added) = (rng.usize(0..=json.len()), rng.usize(0..40));
                json.splice(start..json.len().min(start + rng.usize(0..60)), text(rng, added));
            }
            let limit = rng.usize(0..600);
            if make(&base, &json, limit, &mut patch) {
                assert!(patch.len() <= limit);
                assert_eq!(apply(&base, &patch), json);
                made += 1;
            }
        }
        assert!((1000..2000).contains(&made), "{made}");
    }

    #[test]
    fn texts_too_long_for_the_format_get_no_patch() {
        let (long, mut patch) = (vec![b'a'; LONGEST + 1], Vec::new());
        assert!(!make(&long, &long, 100, &mut patch));
        assert!(make(&long[1..], &long[1..], 100, &mut patch));
        assert_eq!(apply(&long[1..], &patch), long[1..]);
    }
}
