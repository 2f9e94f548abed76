//! Orders resource versions, where that is possible.

use std::cmp::Ordering;

/// Kubernetes' own versions are decimals of any length. Those of an aggregated API may be
/// anything, and then they have no order.
pub fn compare(a: &str, b: &str) -> Option<Ordering> {
    (is_ordered(a) && is_ordered(b)).then(|| a.len().cmp(&b.len()).then_with(|| a.cmp(b)))
}

/// Whether `a` is known to come before `b`.
pub fn precedes(a: &str, b: &str) -> bool {
    compare(a, b) == Some(Ordering::Less)
}

/// Whether `a` is known to be `b` or later.
pub fn has_reached(a: &str, b: &str) -> bool {
    a == b || precedes(b, a)
}

/// `a`, unless `b` is known to come after it.
pub fn later<'a>(a: &'a str, b: &'a str) -> &'a str {
    if precedes(a, b) { b } else { a }
}

/// The version just before this one, if that can be told.
pub(crate) fn before(version: &str) -> Option<String> {
    let number: u128 = version.parse().ok()?;
    (is_ordered(version) && number > 1).then(|| (number - 1).to_string())
}

pub fn is_ordered(version: &str) -> bool {
    !version.is_empty() && !version.starts_with('0') && version.bytes().all(|b| b.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_compare_by_value_and_nothing_else_compares() {
        assert!(precedes("9", "10"));
        assert!(precedes("99999999999999999999999", "100000000000000000000000"));
        assert!(has_reached("10", "10") && has_reached("abc", "abc"));
        for odd in ["", "0", "007", "abc", "-1", "1.5"] {
            assert_eq!(compare(odd, "5"), None, "{odd:?}");
        }
    }
}
