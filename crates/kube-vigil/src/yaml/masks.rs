//! Hides from libyaml the few spellings on which it differs from kubectl's fork of it.
//!
//! Only the parser knows whether a spelling is inside a scalar. So a mask goes in everywhere, and
//! comes out of each scalar again. The masks are noncharacters, which Unicode keeps for such use.

use libyaml_safer::ScalarStyle;

/// Keeps two characters apart.
const GAP: char = '\u{fde3}';
/// Stands for the backslash of `\'`, which to kubectl is an escape in double quotes.
const BACKSLASH: char = '\u{fde4}';

pub(super) fn is_mask(c: char) -> bool {
    c == GAP || c == BACKSLASH
}

pub(super) fn put_on(text: &str) -> String {
    let mut masked = String::with_capacity(text.len() + 1);
    for line in text.split_inclusive('\n') {
        // To kubectl, a comment may touch the separator.
        let line = if line.starts_with("---#") { "---\n" } else { line };
        line.split_inclusive([' ', '\t']).for_each(|word| mask_word(word, &mut masked));
    }
    // kubectl ends the last line too, and the parser panics in a scalar that the text's end cuts off.
    if !masked.ends_with('\n') {
        masked.push('\n');
    }
    masked
}

fn mask_word(word: &str, masked: &mut String) {
    let (last_comma, last_closed_tag) = (word.rfind(','), word.rfind(">,"));
    let mut is_escape = false;
    for (at, c) in word.char_indices() {
        let rest = &word[at + c.len_utf8()..];
        is_escape = c == '\\' && !is_escape;
        masked.push(if is_escape && rest.starts_with('\'') { BACKSLASH } else { c });
        let needs_gap = match c {
            // To kubectl, the colon in `[a:, b]` is part of the text.
            ':' => rest.starts_with([',', ']', '}']),
            // The parser panics at a tag that a comma ends. With the gap, it gives an error.
            '!' if rest.starts_with('<') => last_closed_tag > Some(at),
            '!' => last_comma > Some(at),
            _ => false,
        };
        if needs_gap {
            masked.push(GAP);
        }
    }
}

pub(super) fn take_off(scalar: String, style: ScalarStyle) -> String {
    if !scalar.contains(is_mask) {
        return scalar;
    }
    let backslash = if style == ScalarStyle::DoubleQuoted { "" } else { "\\" };
    scalar.replace(GAP, "").replace(BACKSLASH, backslash)
}
