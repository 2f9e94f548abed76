//! Field selectors: building, parsing and printing.

use std::collections::BTreeSet;

use crate::{Result, error::invalid};

const ESCAPED: [char; 3] = ['\\', ',', '='];

/// Valid, escaped terms, all of which must hold.
#[derive(Clone, Debug, Default, derive_more::Display)]
#[display("{}", Vec::from_iter(_0.iter().map(String::as_str)).join(","))]
pub(crate) struct FieldSelector(BTreeSet<String>);

impl FieldSelector {
    pub(crate) fn add(&mut self, field: &str, equal: bool, value: &str) -> Result<()> {
        let fits = |c: char| c.is_ascii_graphic() && !"\\,=!".contains(c);
        if field.is_empty() || !field.chars().all(fits) {
            return Err(invalid(format!(
                "invalid field {field:?}: expected one like status.phase"
            )));
        }
        let mut term = format!("{field}{}", if equal { "=" } else { "!=" });
        for c in value.chars() {
            if ESCAPED.contains(&c) {
                term.push('\\');
            }
            term.push(c);
        }
        self.0.insert(term);
        Ok(())
    }

    /// Adds the terms of a selector as `kubectl --field-selector` takes it.
    pub(crate) fn add_parsed(&mut self, text: &str) -> Result<()> {
        let mut escaped = false;
        let terms = text.split(|c| {
            let ends = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            ends
        });
        terms
            .filter(|term| !term.trim().is_empty())
            .try_for_each(|term| self.add_term(term))
            .map_err(|error| error.context(format_args!("invalid field selector {text:?}")))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `value_of` gives a field's value, which is empty if it is not set. A term holds if it gives
    /// none, for a field that it knows nothing of.
    #[cfg(feature = "cache")]
    pub(crate) fn may_match<V: AsRef<str>>(&self, value_of: impl Fn(&str) -> Option<V>) -> bool {
        self.0.iter().filter_map(|term| term.split_once('=')).all(|(field, value)| {
            let (field, must_equal) =
                field.strip_suffix('!').map_or((field, true), |it| (it, false));
            value_of(field).is_none_or(|found| {
                unescape(value).is_ok_and(|value| value == found.as_ref()) == must_equal
            })
        })
    }

    fn add_term(&mut self, term: &str) -> Result<()> {
        let Some((field, value)) = term.split_once('=') else {
            return Err(invalid(format!("expected = or != in {term:?}")));
        };
        match field.strip_suffix('!') {
            Some(field) => self.add(field.trim(), false, &unescape(value)?),
            None => {
                self.add(field.trim(), true, &unescape(value.strip_prefix('=').unwrap_or(value))?)
            }
        }
    }
}

fn unescape(value: &str) -> Result<String> {
    let mut chars = value.chars();
    let plain = std::iter::from_fn(|| match chars.next()? {
        '\\' => Some(chars.next().filter(|c| ESCAPED.contains(c))),
        '=' => Some(None),
        c => Some(Some(c)),
    });
    plain.collect::<Option<_>>().ok_or_else(|| {
        invalid(format!("in the value {value:?}, each \\ , and = needs a backslash before it"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<String> {
        let mut selector = FieldSelector::default();
        selector.add_parsed(text).map(|()| selector.to_string())
    }

    #[test]
    fn a_field_or_value_cannot_add_a_term() {
        let mut selector = FieldSelector::default();
        selector.add("a", true, r"b,c=d\").unwrap();
        assert_eq!(selector.to_string(), r"a=b\,c\=d\\");
        assert!(selector.add("a=b,c", true, "d").is_err());
        assert!(selector.add("a!", true, "d").is_err());
    }

    #[test]
    fn reads_what_kubectl_takes() {
        assert_eq!(parsed(r"z==1,a!=,m=x\,y\\,").unwrap(), r"a!=,m=x\,y\\,z=1");
        for text in ["a", "=b", "a=b=c", r"a=b\n", "a in (b)"] {
            assert!(parsed(text).is_err(), "{text}");
        }
    }
}
