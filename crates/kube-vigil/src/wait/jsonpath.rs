//! kubectl's dialect of JSONPath, which is not RFC 9535: `\.` escapes a dot, and `$` is optional.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use crate::{Result, error::invalid};

const MAX_FILTER_DEPTH: usize = 8;
const LITERAL: &str = "a number, true, false or quoted text (did the shell take the quotes?)";

/// A path in kubectl's dialect of JSONPath, as conditions and `-o jsonpath` take it.
///
/// ```
/// let pod = serde_json::json!({"spec": {"containers": [{"name": "web", "image": "web:2"}]}});
/// let images = kube_vigil::JsonPath::parse("{.spec.containers[?(@.name=='web')].image}")?;
/// assert_eq!(images.find(&pod), ["web:2"]);
/// # Ok::<(), kube_vigil::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct JsonPath(Vec<Step>);

#[derive(Clone, Debug)]
enum Step {
    /// Everything that any of these picks.
    Pick(Vec<Pick>),
    /// The value and all that it holds, at any depth.
    Descend,
    Filter(Operand, Option<(Comparison, Operand)>),
}

#[derive(Clone, Debug)]
enum Pick {
    Field(String),
    /// To kubectl, `['a.b']` is the path `.a.b`. Where that finds nothing, it is the field's name.
    Quoted(JsonPath, String),
    All,
    Index(i64),
    Slice {
        start: Option<i64>,
        end: Option<i64>,
        stride: usize,
    },
}

type Comparison = fn(Option<Ordering>) -> bool;

#[derive(Clone, Debug)]
enum Operand {
    Literal(Value),
    Path(JsonPath),
}

impl JsonPath {
    /// Takes `{.a.b}`, `{a.b}`, `.a.b` and `a.b`.
    pub fn parse(text: &str) -> Result<Self> {
        let bare = text.trim();
        let bare =
            bare.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(bare).trim();
        let bare = bare.strip_prefix(['$', '@']).unwrap_or(bare);
        let dotted = if bare.starts_with(['.', '[']) { bare.into() } else { format!(".{bare}") };
        let mut parser = Parser { rest: &dotted, depth: 0 };
        let path = parser.path().and_then(|path| match parser.rest {
            "" => Ok(path),
            _ => Err("\".\" or \"[\""),
        });
        path.map_err(|expected| {
            let place = match parser.rest {
                "" => "the end".into(),
                rest => format!("{rest:?}"),
            };
            invalid(format!("invalid jsonpath {text:?}: expected {expected} at {place}"))
        })
    }

    /// The value of a text in single or double quotes, if its escapes are Go's.
    pub fn unquote(text: &str) -> Option<String> {
        let between = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        unescape(between('"').or_else(|| between('\''))?)
    }

    /// Whether all that it can find lies in `status`.
    pub(super) fn is_in_status(&self) -> bool {
        self.is_in("status")
    }

    /// Whether it can find anything outside `metadata`.
    pub(super) fn leaves_metadata(&self) -> bool {
        !self.is_in("metadata")
    }

    fn is_in(&self, member: &str) -> bool {
        matches!(self.0.first(), Some(Step::Pick(picks))
            if matches!(&picks[..], [pick] if pick.is_in(member)))
    }

    /// What is missing, null or out of range is not found, and is no error: it may yet appear.
    pub fn find<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        let mut found = self.find_with_nulls(root);
        found.retain(|value| !value.is_null());
        found
    }

    /// Like [`find`](Self::find), but with the nulls, which kubectl prints.
    pub fn find_with_nulls<'a>(&self, root: &'a Value) -> Vec<&'a Value> {
        let mut found = vec![root];
        for step in &self.0 {
            found = step.apply(&found);
            // Overlapping picks and descents would otherwise multiply at every step.
            let mut seen = std::collections::HashSet::new();
            found.retain(|value| seen.insert(std::ptr::from_ref(*value)));
        }
        found
    }
}

impl Step {
    /// The order is kubectl's: pick by pick, and each value before what it holds.
    fn apply<'a>(&self, values: &[&'a Value]) -> Vec<&'a Value> {
        match self {
            Self::Pick(picks) => picks
                .iter()
                .flat_map(|pick| values.iter().flat_map(|value| pick.apply(value)))
                .collect(),
            Self::Descend => {
                let (mut all, mut waiting) =
                    (Vec::new(), Vec::from_iter(values.iter().rev().copied()));
                while let Some(value) = waiting.pop() {
                    all.push(value);
                    waiting.extend(Pick::All.apply(value).into_iter().rev());
                }
                all
            }
            Self::Filter(left, test) => {
                let passes = |item: &&Value| {
                    let Some(left) = left.of(item) else { return false };
                    let Some((holds, right)) = test else { return true };
                    right.of(item).is_some_and(|right| holds(compare(left, right)))
                };
                values
                    .iter()
                    .filter_map(|value| value.as_array())
                    .flatten()
                    .filter(passes)
                    .collect()
            }
        }
    }
}

impl Operand {
    fn of<'a>(&'a self, item: &'a Value) -> Option<&'a Value> {
        match self {
            Self::Literal(literal) => Some(literal),
            Self::Path(path) => path.find(item).first().copied(),
        }
    }
}

impl Pick {
    fn is_in(&self, member: &str) -> bool {
        match self {
            Self::Field(name) => name == member,
            Self::Quoted(path, _) => path.is_in(member),
            _ => false,
        }
    }

    fn apply<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        match (self, value) {
            (Self::Field(name), Value::Object(map)) => Vec::from_iter(map.get(name)),
            (Self::Quoted(path, name), _) => match path.find_with_nulls(value) {
                found if found.is_empty() => Vec::from_iter(value.get(name)),
                found => found,
            },
            (Self::All, Value::Object(map)) => map.values().collect(),
            (Self::All, Value::Array(items)) => items.iter().collect(),
            (Self::Index(index), Value::Array(items)) => {
                Vec::from_iter(position(*index, items).and_then(|at| items.get(at)))
            }
            (Self::Slice { start, end, stride }, Value::Array(items)) => {
                let bound = |index| position(index, items).unwrap_or(0);
                let items = items.iter().take(end.map_or(items.len(), bound));
                items.skip(start.map_or(0, bound)).step_by(*stride).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// A negative index counts from the end.
fn position(index: i64, items: &[Value]) -> Option<usize> {
    let distance = usize::try_from(index.unsigned_abs()).ok()?;
    if index < 0 { items.len().checked_sub(distance) } else { Some(distance) }
}

fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Number(a), Value::Number(b)) => match (a.as_i64(), b.as_i64()) {
            (Some(a), Some(b)) => Some(a.cmp(&b)),
            _ => a.as_f64().partial_cmp(&b.as_f64()),
        },
        (Value::String(a), Value::String(b)) => Some(a.cmp(b)),
        _ => (left == right).then_some(Ordering::Equal),
    }
}

/// An error says what was expected.
type Parsed<T> = Result<T, &'static str>;

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn path(&mut self) -> Parsed<JsonPath> {
        let mut steps = Vec::new();
        loop {
            if self.eat("..") {
                steps.push(Step::Descend);
                if !self.rest.starts_with(['[', '.']) {
                    steps.push(self.field()?);
                }
            } else if self.eat("[?(") || self.eat(".[?(") {
                steps.push(self.filter()?);
            } else if self.eat("[") || self.eat(".[") {
                steps.push(self.picks()?);
            } else if self.eat(".") {
                steps.push(self.field()?);
            } else {
                return Ok(JsonPath(steps));
            }
        }
    }

    fn field(&mut self) -> Parsed<Step> {
        let ends = if self.depth == 0 { ".,[]{}" } else { ".,[]{})=!<>" };
        match without_backslashes(self.until(|c| c.is_whitespace() || ends.contains(c))) {
            name if name.is_empty() => Err("the name of a field"),
            name if name == "*" => Ok(Step::Pick(vec![Pick::All])),
            name => Ok(Step::Pick(vec![Pick::Field(name)])),
        }
    }

    fn picks(&mut self) -> Parsed<Step> {
        let mut picks = vec![self.pick()?];
        while self.eat(",") {
            picks.push(self.pick()?);
        }
        self.eat("]").then_some(Step::Pick(picks)).ok_or("\"]\"")
    }

    fn pick(&mut self) -> Parsed<Pick> {
        if let Some(text) = self.quoted()? {
            return Ok(quoted_pick(text));
        }
        if self.eat("*") {
            return Ok(Pick::All);
        }
        // To kubectl, empty brackets mean the first item.
        let start = self.integer()?.or(self.rest.starts_with([']', ',']).then_some(0));
        if !self.eat(":") {
            return start.map(Pick::Index).ok_or("an index, a quoted name, \"*\" or \"?(\"");
        }
        let end = self.integer()?;
        let stride = if self.eat(":") { self.integer()? } else { None };
        let stride = usize::try_from(stride.unwrap_or(1)).ok().filter(|stride| *stride > 0);
        Ok(Pick::Slice { start, end, stride: stride.ok_or("a step above zero")? })
    }

    fn filter(&mut self) -> Parsed<Step> {
        const OPERATORS: [(&str, Comparison); 6] = [
            ("==", |order| order == Some(Ordering::Equal)),
            ("!=", |order| order != Some(Ordering::Equal)),
            ("<=", |order| order.is_some_and(Ordering::is_le)),
            (">=", |order| order.is_some_and(Ordering::is_ge)),
            ("<", |order| order == Some(Ordering::Less)),
            (">", |order| order == Some(Ordering::Greater)),
        ];
        self.depth += 1;
        if self.depth > MAX_FILTER_DEPTH {
            return Err("fewer filters within filters");
        }
        let left = self
            .operand()
            .map_err(|expected| if expected == LITERAL { "\"@\"" } else { expected })?;
        let test = match OPERATORS.into_iter().find(|(symbol, _)| self.eat(symbol)) {
            Some((_, comparison)) => Some((comparison, self.operand()?)),
            None => None,
        };
        self.depth -= 1;
        let expected = if test.is_some() { "\")]\"" } else { "==, !=, <, <=, >, >= or \")]\"" };
        self.eat(")]").then_some(Step::Filter(left, test)).ok_or(expected)
    }

    fn operand(&mut self) -> Parsed<Operand> {
        if let Some(text) = self.quoted()? {
            let text = unescape(text).unwrap_or_else(|| without_backslashes(text));
            return Ok(Operand::Literal(text.into()));
        }
        // In kubectl, `$` is the current item too.
        if self.eat("@") || self.eat("$") || self.rest.starts_with(['.', '[']) {
            return self.path().map(Operand::Path);
        }
        let end = self.rest.find([')', '=', '!', '<', '>']).unwrap_or(self.rest.len());
        let literal = literal(self.rest[..end].trim_end()).ok_or(LITERAL)?;
        self.rest = &self.rest[end..];
        Ok(Operand::Literal(literal))
    }

    fn quoted(&mut self) -> Parsed<Option<&'a str>> {
        let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.eat(quote)) else {
            return Ok(None);
        };
        let text = self.until(|c| quote.starts_with(c));
        self.eat(quote).then_some(Some(text)).ok_or("a closing quote")
    }

    fn integer(&mut self) -> Parsed<Option<i64>> {
        self.rest = self.rest.trim_start();
        let digits = self.until(|c| !c.is_ascii_digit() && c != '-');
        (!digits.is_empty()).then(|| digits.parse().map_err(|_| "a whole number")).transpose()
    }

    /// The text up to an unescaped end.
    fn until(&mut self, ends: impl Fn(char) -> bool) -> &'a str {
        let mut is_escaped = false;
        let end = self.rest.find(|c| {
            let is_end = !is_escaped && ends(c);
            is_escaped = !is_escaped && c == '\\';
            is_end
        });
        let text;
        (text, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        text
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}

fn quoted_pick(text: &str) -> Pick {
    let (name, dotted) = (without_backslashes(text), format!(".{text}"));
    let mut parser = Parser { rest: &dotted, depth: 0 };
    // In kubectl a bracket would end the quotes. Here it would let paths nest without a limit.
    match (!text.contains('[')).then(|| parser.path()) {
        Some(Ok(path)) if parser.rest.is_empty() => Pick::Quoted(path, name),
        _ => Pick::Field(name),
    }
}

fn literal(word: &str) -> Option<Value> {
    let integer = word.parse::<i64>().ok().map(Number::from);
    let number = integer.or_else(|| Number::from_f64(word.parse().ok()?));
    number.map(Value::from).or_else(|| serde_json::from_str(word).ok())
}

/// What stands between quotes, if its escapes are Go's.
fn unescape(mut text: &str) -> Option<String> {
    let mut bytes = Vec::new();
    while let Some((before, escape)) = text.split_once('\\') {
        bytes.extend(before.bytes());
        let (letter, rest) = escape.split_at_checked(1)?;
        let ((digits, after), radix) = match letter {
            "x" => (rest.split_at_checked(2)?, 16),
            "u" => (rest.split_at_checked(4)?, 16),
            "U" => (rest.split_at_checked(8)?, 16),
            "0" | "1" | "2" | "3" => (escape.split_at_checked(3)?, 8),
            _ => {
                bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\'\""[r#"abfnrtv\'""#.find(letter)?]);
                text = rest;
                continue;
            }
        };
        let code = u32::from_str_radix(digits, radix).ok()?;
        match letter {
            "u" | "U" => bytes.extend(char::from_u32(code)?.to_string().bytes()),
            _ => bytes.push(u8::try_from(code).ok()?),
        }
        text = after;
    }
    bytes.extend(text.bytes());
    String::from_utf8(bytes).ok()
}

fn without_backslashes(text: &str) -> String {
    let (mut plain, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        plain.extend(if c == '\\' { chars.next() } else { Some(c) });
    }
    plain
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn object() -> Value {
        json!({"a": {"x.io/y": 1, "nil": null}, "list": [
            {"k": "p", "n": 1, "on": true}, {"k": "q=)]", "n": 2, "m": 2}, {"k": "r", "n": 3.5}]})
    }

    #[test]
    fn finds_what_kubectl_finds() {
        for (path, expected) in [
            (r"{.a.x\.io/y}", json!([1])),
            (r"a['x\.io/y']", json!([1])),
            (r#"{ $.a["x.io/y"] }"#, json!([1])),
            ("{a.*}", json!([1])),
            (".list[-1].k", json!(["r"])),
            (".list[].k", json!(["p"])),
            (".list[0,2].k", json!(["p", "r"])),
            (".list[:2].n", json!([1, 2])),
            (".list[-9::2].k", json!(["p", "r"])),
            (".list[*].m", json!([2])),
            ("{..m}", json!([2])),
            (r#"{.list[?(@.k=="q=)]")].n}"#, json!([2])),
            (".list[?( @.k != 'p' )].n", json!([2, 3.5])),
            (".list[?(@.n>=2)].n", json!([2, 3.5])),
            (".list[?(@.n<1.5)].k", json!(["p"])),
            (".list[?(@.on==true)].k", json!(["p"])),
            (".list[?(@.m)].n", json!([2])),
            (".list[?(@.m==@.n)].n", json!([2])),
            (".list[?(2 <= $.n)].k", json!(["q=)]", "r"])),
            (".list[?(@.n==+01)].k", json!(["p"])),
            (r#".list[?(@.k=="\u0070")].n"#, json!([1])),
            (".list[:2]['k', 'n']", json!(["p", "q=)]", 1, 2])),
            (r"['a.x\.io/y']", json!([1])),
            ("a['x.io/y']", json!([1])),
            (".list[3]", json!([])),
            (".a.nil", json!([])),
            (".a.b.c[0]", json!([])),
        ] {
            assert_eq!(json!(JsonPath::parse(path).unwrap().find(&object())), expected, "{path}");
        }
    }

    #[test]
    fn a_descent_finishes_one_item_before_the_next() {
        let object = json!([{"in": {"k": 1}}, {"k": 2}]);
        assert_eq!(json!(JsonPath::parse("..k").unwrap().find(&object)), json!([1, 2]));
    }

    #[test]
    fn malformed_paths_are_refused() {
        let nested = ".a[?(@".repeat(100_000);
        for path in [
            "",
            "{}",
            "{.a",
            ".a.",
            ".a[",
            ".a[x]",
            ".a[::0]",
            "{.a}{.b}",
            ".a[?(@.k=1)]",
            ".a[?(@.k==p)]",
            &nested,
        ] {
            assert!(JsonPath::parse(path).is_err(), "{path:.20}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_path_panics(path in r#"(\.list|\.\.|\[\?\(@|\)\]|==|-9223372036854775808|[.\[\]{}*:,'"\\é k1-]){0,10}"#) {
            match JsonPath::parse(&path) {
                Ok(path) => prop_assert!(path.find(&object()).len() < 20),
                Err(error) => prop_assert!(error.to_string().contains("expected")),
            }
        }
    }
}
