//! A `jsonpath=` condition: a path, and what its value is compared with.

use std::fmt;

use serde_json::Value;

use super::{
    jsonpath::JsonPath,
    status::{self, scalar},
    verdict::Finding,
};
use crate::{Result, error::invalid};

#[derive(Clone)]
pub(super) struct Comparison {
    left: Path,
    /// With none, the path only has to find something.
    right: Option<Operand>,
    must_differ: bool,
}

#[derive(Clone)]
struct Path {
    text: String,
    path: JsonPath,
}

#[derive(Clone)]
enum Operand {
    Value(String),
    Path(Path),
}

impl Comparison {
    pub(super) fn finds(path: &str) -> Result<Self> {
        Ok(Self { left: Path::parse(path)?, right: None, must_differ: false })
    }

    pub(super) fn equals(path: &str, value: String) -> Result<Self> {
        Ok(Self { right: Some(Operand::Value(value)), ..Self::finds(path)? })
    }

    /// Takes `PATH`, `PATH=VALUE`, `PATH!=VALUE`, and `{.OTHER}` in place of a value.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let Some((path, value)) = split_at_value(text) else { return Self::finds(unquoted(text)) };
        if value.is_empty() {
            return Err(invalid(format!("jsonpath {text:?} lacks a value after \"=\"")));
        }
        if value.starts_with('=') {
            return Err(invalid(format!("jsonpath {text:?} must have one \"=\" before the value")));
        }
        let right = match unquoted(value) {
            other if other.starts_with("{.") => Operand::Path(Path::parse(other)?),
            value => Operand::Value(value.into()),
        };
        let left = Path::parse(unquoted(path.strip_suffix('!').unwrap_or(path)))?;
        Ok(Self { left, right: Some(right), must_differ: path.ends_with('!') })
    }

    pub(super) fn has_path(&self, test: fn(&JsonPath) -> bool) -> bool {
        test(&self.left.path)
            || matches!(&self.right, Some(Operand::Path(right)) if test(&right.path))
    }

    /// The entry of `status.conditions` that the path leads into.
    pub(super) fn entry<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        let mut found = self.left.path.find(object);
        if let Some(Operand::Value(expected)) = &self.right
            && found.len() > 1
        {
            found.retain(|value| scalar(value).is_some_and(|it| self.matches(&it, expected)));
        }
        status::conditions(object).find(|entry| {
            let mut parts =
                entry.as_object().into_iter().flat_map(|it| it.values()).chain([*entry]);
            parts.any(|part| found.iter().any(|value| std::ptr::eq(*value, part)))
        })
    }

    /// An `Err` is a mistake in the condition.
    pub(super) fn judge(&self, object: &Value, may_find_several: bool) -> Result<Finding> {
        let left = &self.left;
        let nothing = |path: &Path| Finding::Unmet(format!("{} finds nothing", path.text));
        let Some(right) = &self.right else {
            let is_found = !left.path.find(object).is_empty();
            return Ok(if is_found { Finding::Holds } else { nothing(left) });
        };
        let found = left.values(object, may_find_several)?;
        let Some(first) = found.first() else { return Ok(nothing(left)) };
        let expected = match right {
            Operand::Value(value) => value.clone(),
            Operand::Path(right) => match right.values(object, false)?.pop() {
                Some(value) => value,
                None => return Ok(nothing(right)),
            },
        };
        if found.iter().any(|found| self.matches(found, &expected)) {
            return Ok(Finding::Holds);
        }
        // Outside the status, a text could be a Secret's data.
        let mut reason = if left.path.is_in_status() {
            format!("{} is {first:.100}", left.text)
        } else {
            format!("{} has {} value", left.text, if self.must_differ { "that" } else { "another" })
        };
        if let Operand::Path(right) = right
            && (right.path.is_in_status()
                || right.text.starts_with("{.spec.") && expected.parse::<f64>().is_ok())
        {
            reason += &format!(", and {} is {expected:.100}", right.text);
        }
        Ok(Finding::Unmet(reason))
    }

    fn matches(&self, found: &str, expected: &str) -> bool {
        (found.trim() == expected.trim()) != self.must_differ
    }
}

impl Path {
    fn parse(text: &str) -> Result<Self> {
        Ok(Self { text: text.into(), path: JsonPath::parse(text)? })
    }

    fn values(&self, object: &Value, may_find_several: bool) -> Result<Vec<String>> {
        let (text, found) = (&self.text, self.path.find(object));
        if found.len() > 1 && !may_find_several {
            let count = found.len();
            return Err(invalid(format!(
                "{text} finds {count} values, but must find one to compare"
            )));
        }
        let values = found.into_iter().map(scalar).collect::<Option<_>>();
        values.ok_or_else(|| {
            invalid(format!("{text} finds a list or a map, which cannot equal a value"))
        })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (left, operator) = (&self.left.text, if self.must_differ { "!=" } else { "=" });
        match &self.right {
            None => write!(f, "{left}"),
            Some(Operand::Value(right) | Operand::Path(Path { text: right, .. })) => {
                write!(f, "{left}{operator}{right}")
            }
        }
    }
}

/// At the first `=` that is not part of the path.
fn split_at_value(text: &str) -> Option<(&str, &str)> {
    let (mut depth, mut quote, mut escaped) = (0usize, None, false);
    text.split_once(|c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            _ if quote.is_some() => quote = quote.filter(|quote| *quote != c),
            '"' | '\'' if depth > 0 => quote = Some(c),
            '[' | '{' => depth += 1,
            ']' | '}' => depth = depth.saturating_sub(1),
            '=' => return depth == 0,
            _ => {}
        }
        false
    })
}

/// Quotes meant for a shell reach us where there is none, as in a pod's `args`.
fn unquoted(text: &str) -> &str {
    text.trim_matches(['\'', '"'])
}
