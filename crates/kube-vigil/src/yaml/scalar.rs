//! The type that kubectl gives a scalar, which is neither quite YAML 1.1's nor 1.2's.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Number, Value};

use super::{Losses, fault::Problem};

pub(super) const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

#[derive(Clone)]
pub(super) enum Scalar {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
}

impl Scalar {
    /// A plain scalar is one with no quotes that is no block.
    pub(super) fn new(
        text: String,
        tag: Option<&str>,
        is_plain: bool,
        losses: Losses,
    ) -> Result<Self, Problem> {
        let Some(tag) = tag else {
            return Ok(if is_plain { Self::infer(text) } else { Self::Text(text) });
        };
        match tag.strip_prefix(STANDARD_TAGS) {
            Some("str" | "timestamp" | "merge" | "value") => Ok(Self::Text(text)),
            Some("binary") => {
                let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok();
                let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
                text.map(Self::Text).ok_or(Problem::WrongTag)
            }
            Some(name @ ("null" | "bool" | "int" | "float")) => match (name, Self::infer(text)) {
                ("float", Self::Integer(integer)) => Ok(Self::Float(integer as f64)),
                ("null", scalar @ Self::Null)
                | ("bool", scalar @ Self::Bool(_))
                | ("int", scalar @ Self::Integer(_))
                | ("float", scalar @ Self::Float(_)) => Ok(scalar),
                _ => Err(Problem::WrongTag),
            },
            // Else a password that starts with "!" would silently be a tag on an empty value.
            _ if is_plain && losses == Losses::Refuse => Err(Problem::UnknownTag),
            _ => Ok(Self::Text(text)),
        }
    }

    fn infer(text: String) -> Self {
        match text.as_str() {
            "" | "~" | "null" | "Null" | "NULL" => Self::Null,
            "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
                Self::Bool(true)
            }
            "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off"
            | "OFF" => Self::Bool(false),
            ".nan" | ".NaN" | ".NAN" => Self::Float(f64::NAN),
            ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Self::Float(f64::INFINITY),
            "-.inf" | "-.Inf" | "-.INF" => Self::Float(f64::NEG_INFINITY),
            other => number(other).unwrap_or(Self::Text(text)),
        }
    }

    pub(super) fn into_value(self) -> Result<Value, Problem> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => flag.into(),
            Self::Integer(integer) => integer.into(),
            Self::Float(float) => json_number(float).ok_or(Problem::NotFinite)?.into(),
            Self::Text(text) => text.into(),
        })
    }

    /// A key gets its type first, and is then written as text again. So `on` becomes `true`.
    pub(super) fn into_key(self) -> Result<String, Problem> {
        match self {
            Self::Null => Err(Problem::Key),
            Self::Bool(flag) => Ok(flag.to_string()),
            Self::Integer(integer) => Ok(integer.to_string()),
            Self::Float(float) => Ok(float_key(float as f32)),
            Self::Text(text) => Ok(text),
        }
    }
}

/// kubectl writes a whole float with no fraction, and so the server reads an integer.
pub(crate) fn json_number(float: f64) -> Option<Number> {
    float.to_string().parse::<i64>().ok().map(Number::from).or_else(|| Number::from_f64(float))
}

fn number(text: &str) -> Option<Scalar> {
    let is_digit = |c: char| c.is_ascii_digit();
    let is_candidate = match text.chars().next()? {
        '0'..='9' | '+' | '-' => true,
        // Only after a leading point must each underscore stand between digits.
        '.' => text
            .match_indices('_')
            .all(|(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit)),
        _ => false,
    };
    if !is_candidate {
        return None;
    }
    let bare = text.replace('_', "");
    // A float that is too large, such as the commit id 12e4567, is text.
    integer(&bare)
        .or_else(|| bare.parse().ok().filter(|it: &f64| it.is_finite()).map(Scalar::Float))
}

fn integer(text: &str) -> Option<Scalar> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let sign = &text[..text.len() - unsigned.len()];
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    // kubectl takes a sign after this one prefix.
    if digits.starts_with(['+', '-']) && !text.starts_with("0b") {
        return None;
    }
    match i64::from_str_radix(&format!("{sign}{digits}"), radix) {
        Ok(integer) => Some(Scalar::Integer(integer)),
        // The API has no unsigned integers.
        Err(_) if text.starts_with(['+', '-']) || digits.starts_with('+') => None,
        Err(_) => u64::from_str_radix(digits, radix).ok().map(|large| Scalar::Float(large as f64)),
    }
}

/// Go's shortest form of a float of single precision.
fn float_key(float: f32) -> String {
    let scientific = format!("{float:e}");
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase().replace("inf", ".inf").replace("nan", ".nan");
    };
    match exponent.parse::<i32>().unwrap_or_default() {
        -4..6 => float.to_string(),
        exponent => format!("{mantissa}e{exponent:+03}"),
    }
}
