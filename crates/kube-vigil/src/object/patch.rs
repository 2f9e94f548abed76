//! Writes one object's bytes as their differences from another's of much the same shape.
//!
//! A patch is a series of steps: bytes of its own, then a stretch of the base. Any two inputs give
//! a correct patch, and it is short where they differ only in some values.

use memchr::memmem;

/// A step's three numbers take 16 bits each. Most steps are short, and then take a byte each.
pub(super) const LONGEST: usize = u16::MAX as usize;
const LONG_STEP: u8 = u8::MAX;
/// Inputs that agree on this many bytes are taken to be in step again.
const ANCHOR: usize = 12;
const SEARCHED_ANCHOR: usize = 24;
/// How far apart the tries for an anchor are, and how much longer or shorter a value may have grown.
const STRIDE: usize = 8;
const DRIFT: usize = 12;
/// Strides to take before suspecting that the shapes differ. They pass a hash of 64 digits.
const STRIDES_PER_SEARCH: usize = 10;

/// Leaves the patch in `patch`, unless it would be longer than `limit`.
pub(super) fn make(base: &[u8], target: &[u8], limit: usize, patch: &mut Vec<u8>) -> bool {
    patch.clear();
    if base.len() > LONGEST || target.len() > LONGEST {
        return false;
    }
    // Where the step's own bytes start, and where its common stretch does in each input.
    let (mut own, mut at, mut base_at) = (0, 0, 0);
    let mut base_end = 0;
    loop {
        let common = common_prefix(&base[base_at..], &target[at..]);
        // A step back in the base wraps around.
        let skipped = (base_at as u16).wrapping_sub(base_end as u16);
        write_step(patch, [(at - own) as u16, skipped, common as u16]);
        base_end = base_at + common;
        patch.extend_from_slice(&target[own..at]);
        own = at + common;
        if own == target.len() || patch.len() > limit {
            return patch.len() <= limit;
        }
        let reach = target.len().min(own + (limit - patch.len()) + SEARCHED_ANCHOR);
        (at, base_at) = rejoin(base, base_end, &target[..reach], own).unwrap_or((target.len(), 0));
    }
}

/// `patch` must have been made against `base`.
pub(super) fn apply(base: &[u8], mut patch: &[u8]) -> Vec<u8> {
    let mut target = Vec::with_capacity(base.len() + patch.len());
    let mut base_end = 0u16;
    while let Some(([own, skipped, common], rest)) = read_step(patch) {
        let (own, base_at) = (usize::from(own), base_end.wrapping_add(skipped));
        base_end = base_at + common;
        target.extend_from_slice(&rest[..own]);
        target.extend_from_slice(&base[base_at.into()..base_end.into()]);
        patch = &rest[own..];
    }
    target
}

fn write_step(patch: &mut Vec<u8>, numbers: [u16; 3]) {
    if numbers.iter().all(|number| *number < LONG_STEP.into()) {
        patch.extend(numbers.map(|number| number as u8));
    } else {
        patch.push(LONG_STEP);
        patch.extend_from_slice(numbers.map(u16::to_le_bytes).as_flattened());
    }
}

fn read_step(patch: &[u8]) -> Option<([u16; 3], &[u8])> {
    if let Some(long) = patch.strip_prefix(&[LONG_STEP]) {
        let (step, rest) = long.split_first_chunk::<6>()?;
        return Some(([0, 2, 4].map(|at| u16::from_le_bytes([step[at], step[at + 1]])), rest));
    }
    patch.split_first_chunk().map(|(step, rest)| (step.map(u16::from), rest))
}

/// The next places at which the inputs agree, after a difference at `from` and `start`.
fn rejoin(base: &[u8], from: usize, target: &[u8], start: usize) -> Option<(usize, usize)> {
    let mut at = start;
    let base_at = 'found: loop {
        for _ in 0..STRIDES_PER_SEARCH {
            at += STRIDE;
            let anchor = target.get(at..)?.first_chunk::<ANCHOR>()?;
            if let Some(base_at) = find_near(base, from + (at - start), anchor) {
                break 'found base_at;
            }
        }
        // An earlier false match may have run ahead, so the search goes round.
        let anchor = memmem::Finder::new(target.get(at..at + SEARCHED_ANCHOR)?);
        let ahead = anchor.find(&base[from..]).map(|found| from + found);
        if let Some(base_at) = ahead.or_else(|| anchor.find(&base[..from])) {
            break base_at;
        }
    };
    let before = target[start..at].iter().rev().zip(base[..base_at].iter().rev());
    let overshot = before.take_while(|(a, b)| a == b).count();
    Some((at - overshot, base_at - overshot))
}

fn find_near(base: &[u8], likely: usize, anchor: &[u8; ANCHOR]) -> Option<usize> {
    if base.get(likely..).and_then(<[u8]>::first_chunk) == Some(anchor) {
        return Some(likely);
    }
    let first = likely.saturating_sub(DRIFT);
    let near = base.get(first..base.len().min(likely + DRIFT + ANCHOR))?;
    Some(first + near.array_windows().position(|window| window == anchor)?)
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
            let mut target = base.clone();
            for _ in 0..rng.usize(0..6) {
                let (start, added) = (rng.usize(0..=target.len()), rng.usize(0..40));
                target.splice(start..target.len().min(start + rng.usize(0..60)), text(rng, added));
            }
            let limit = rng.usize(0..600);
            if make(&base, &target, limit, &mut patch) {
                assert!(patch.len() <= limit);
                assert_eq!(apply(&base, &patch), target);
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
