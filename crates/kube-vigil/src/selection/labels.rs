//! Label selectors: building, parsing, printing and matching.

use std::{collections::BTreeSet, fmt};

use super::path::is_dns_label;
use crate::{Result, error::invalid};

/// Valid terms, all of which must hold. Equal selectors print alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LabelSelector(BTreeSet<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Test {
    Exists,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

impl LabelSelector {
    /// Reads a selector as `kubectl -l` takes it. An empty one matches everything.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let mut selector = Self::default();
        if text.trim().is_empty() {
            return Ok(selector);
        }
        let mut in_parentheses = false;
        let terms = text.split(|c| {
            in_parentheses = c == '(' || (in_parentheses && c != ')');
            c == ',' && !in_parentheses
        });
        for term in terms {
            parse_term(term.trim())
                .and_then(|(key, test)| selector.add(key, test))
                .map_err(|error| error.context(format_args!("invalid label selector {text:?}")))?;
        }
        Ok(selector)
    }

    /// Whether an object matches, given a look-up of its labels.
    #[cfg(feature = "cache")]
    pub(crate) fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|(key, test)| test.passes(label(key)))
    }

    /// Whether it asks for a label or a value that `scope` rules out.
    #[cfg(feature = "cache")]
    pub(crate) fn reaches_outside(&self, scope: &Self) -> bool {
        let is_outside = |asked: &Test, allowed: &Test| match (asked, allowed) {
            (Test::In(values), _) => values.iter().any(|value| !allowed.passes(Some(value))),
            (Test::Absent, _) => !allowed.passes(None),
            (_, Test::Absent) => !asked.passes(None),
            (_, Test::In(values)) => !values.iter().any(|value| asked.passes(Some(value))),
            _ => false,
        };
        self.0.iter().any(|(key, asked)| {
            scope.0.iter().any(|(other, allowed)| other == key && is_outside(asked, allowed))
        })
    }

    pub(crate) fn add(&mut self, key: &str, test: Test) -> Result<()> {
        check_key(key)?;
        if let Test::In(values) | Test::NotIn(values) = &test {
            if values.is_empty() {
                return Err(invalid(format!("the set of values for label {key:?} is empty")));
            }
            if let Some(value) = values.iter().find(|value| !value.is_empty() && !is_word(value)) {
                return Err(invalid(format!("invalid value {value:?} for label {key:?}: {WORD}")));
            }
        }
        self.0.insert((key.into(), test));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

impl Test {
    #[cfg(feature = "cache")]
    fn passes(&self, value: Option<&str>) -> bool {
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |values: &BTreeSet<String>| Vec::from_iter(values.iter().cloned()).join(",");
        for (index, (key, test)) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "," })?;
            match test {
                Test::Exists => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", list(values)),
                Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", list(values)),
                Test::In(values) => write!(f, "{key} in ({})", list(values)),
                Test::NotIn(values) => write!(f, "{key} notin ({})", list(values)),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

pub(crate) fn set(values: impl IntoIterator<Item = impl AsRef<str>>) -> BTreeSet<String> {
    values.into_iter().map(|value| value.as_ref().to_owned()).collect()
}

fn parse_term(term: &str) -> Result<(&str, Test)> {
    if let Some(key) = term.strip_prefix('!') {
        return Ok((key.trim(), Test::Absent));
    }
    let key_end = term.find(|c: char| c.is_whitespace() || "=!<>(".contains(c));
    let (key, rest) = term.split_at(key_end.unwrap_or(term.len()));
    let after = |operator: &str| rest.trim().strip_prefix(operator).map(str::trim);
    let values = |list: &str| {
        let list = list.strip_prefix('(').and_then(|list| list.strip_suffix(')'));
        list.map(|list| set(list.split(',').map(str::trim)))
            .ok_or_else(|| invalid(format!("the values in {term:?} must be in parentheses")))
    };
    let number = |text: &str| {
        let number = if is_word(text) { text.parse().ok() } else { None };
        number.ok_or_else(|| invalid(format!("{term:?} must compare with a whole number")))
    };
    let test = if rest.is_empty() {
        Test::Exists
    } else if let Some(value) = after("==").or(after("=")) {
        Test::In(set([value]))
    } else if let Some(value) = after("!=") {
        Test::NotIn(set([value]))
    } else if let Some(list) = after("in") {
        Test::In(values(list)?)
    } else if let Some(list) = after("notin") {
        Test::NotIn(values(list)?)
    } else if let Some(bound) = after(">") {
        Test::Above(number(bound)?)
    } else if let Some(bound) = after("<") {
        Test::Below(number(bound)?)
    } else {
        return Err(invalid(format!("expected =, !=, in, notin, > or < after {key:?}")));
    };
    Ok((key, test))
}

const WORD: &str = "it must be at most 63 letters, digits, \"-\", \"_\" or \".\", \
                    and start and end with a letter or digit";

fn check_key(key: &str) -> Result<()> {
    let fault = match key.split_once('/') {
        _ if key.is_empty() => "it is empty",
        Some((prefix, _)) if prefix.len() > 253 || !prefix.split('.').all(is_dns_label) => {
            "the part before \"/\" must be a lower-case DNS name"
        }
        Some((_, name)) if !is_word(name) => WORD,
        None if !is_word(key) => WORD,
        _ => return Ok(()),
    };
    Err(invalid(format!("invalid label key {key:?}: {fault}")))
}

fn is_word(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_selectors_print_alike() {
        for (text, printed) in [
            (" ", ""),
            ("b == 2 , a=1,a=1", "a=1,b=2"),
            ("x.io/t in( b , a ),! gone,here", "!gone,here,x.io/t in (a,b)"),
            ("a notin (x),b!=,c in ()", "a!=x,b!=,c="),
            ("in in (in,),n>3,n<10", "in in (,in),n>3,n<10"),
        ] {
            let selector = LabelSelector::parse(text).unwrap();
            assert_eq!(selector.to_string(), printed);
            assert_eq!(LabelSelector::parse(printed).unwrap(), selector);
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in [
            "a=b,", "a=b=c", "a in b", "a in (b", "=b", "a b", "!a=b", "a>x", "A.io/b", "a=é",
            "a=(b)",
        ] {
            let error = LabelSelector::parse(text).unwrap_err();
            assert!(error.to_string().starts_with("invalid label selector"), "{text}: {error}");
        }
    }

    #[test]
    fn a_key_or_value_cannot_add_a_term() {
        let mut selector = LabelSelector::default();
        assert!(selector.add("a", Test::In(set(["b,c=d"]))).is_err());
        assert!(selector.add("a,b", Test::Exists).is_err());
        assert!(selector.add("a", Test::In(BTreeSet::new())).is_err());
    }

    #[test]
    fn a_selector_reaches_outside_a_scope_by_what_that_rules_out() {
        let scope = LabelSelector::parse("app in (web,db),!old").unwrap();
        let reaches = |text| LabelSelector::parse(text).unwrap().reaches_outside(&scope);
        for text in ["app in (web,mail)", "!app", "app notin (web,db)", "old", "old=1"] {
            assert!(reaches(text), "{text}");
        }
        for text in ["", "app", "app=db", "app!=db", "tier=a", "old!=1"] {
            assert!(!reaches(text), "{text}");
        }
    }

    #[test]
    fn matches_as_the_server_does() {
        let label =
            |key: &str| [("app", "web"), ("n", "5")].iter().find(|l| l.0 == key).map(|l| l.1);
        let matches = |text| LabelSelector::parse(text).unwrap().matches(label);
        for text in ["", "app", "!x", "x!=y", "x notin (a,b)", "app in (db,web),n>4,n<6"] {
            assert!(matches(text), "{text}");
        }
        for text in ["x", "!app", "x=", "app!=web", "app=web,n>5", "app<9"] {
            assert!(!matches(text), "{text}");
        }
    }
}
