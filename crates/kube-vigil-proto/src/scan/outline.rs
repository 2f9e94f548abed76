//! Remembers where an object's long values lie, so that a later reader need not step through them.

use std::ops::Range;

use super::syntax;

/// Stepping over less than this costs next to nothing.
const LONG: usize = 128;

/// The first three long top-level values: as a rule `metadata`, `spec` and `status`.
///
/// Each is counted back from the object's end, so members may be added at its start.
#[derive(Clone, Copy, Default)]
pub struct Outline([(u32, u32); 3]);

impl Outline {
    /// Positions count forwards until [`Self::finish`].
    pub(super) fn note(&mut self, value: Range<usize>) {
        if value.len() >= LONG
            && let Some(free) = self.0.iter_mut().find(|(_, len)| *len == 0)
        {
            *free = (value.start as u32, value.len() as u32);
        }
    }

    pub(super) fn finish(&mut self, end: usize) {
        match u32::try_from(end) {
            Ok(end) => self.0.iter_mut().for_each(|(start, _)| *start = end - *start),
            Err(_) => *self = Self::default(),
        }
    }

    /// Each top-level key and the text of its value. `json` must be the object that was scanned,
    /// unless the outline is empty. There are none if a key needs unescaping.
    pub fn members(self, json: &str) -> Option<Vec<(&str, &str)>> {
        let (bytes, mut members) = (json.as_bytes(), Vec::with_capacity(8));
        let mut at = syntax::expect(bytes, 0, b'{').ok()?;
        loop {
            let (_, key_at) = syntax::token(bytes, at).ok()?;
            let (quoted, start) = syntax::key(bytes, key_at).ok()?;
            let key = json.get(key_at + 1..key_at + quoted.len() - 1)?;
            let is_here =
                |(back, len): &&(u32, u32)| *len > 0 && *back as usize == json.len() - start;
            let end = match self.0.iter().find(is_here) {
                Some((_, len)) => start + *len as usize,
                None => syntax::value(bytes, start).ok()?,
            };
            members.push(((!key.contains('\\')).then_some(key)?, json.get(start..end)?));
            match syntax::token(bytes, end).ok()? {
                (b',', comma) => at = comma + 1,
                _ => return Some(members),
            }
        }
    }
}
