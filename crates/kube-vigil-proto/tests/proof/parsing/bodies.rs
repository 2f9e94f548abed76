//! Generates JSON as text, because a serializer would never write the awkward forms.

use fastrand::Rng;
use proptest::prelude::*;

#[derive(Clone, Debug)]
pub struct Body {
    pub text: String,
    pub objects: usize,
}

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "a", "web-0", "0123456789abcdef", " ", "}", "]", "{", ",", ":", "é", "漢字", "🦀", "\u{7f}",
    r#"\""#, r"\\", r"\/", r"\n", r"\b", r"\u0000", r"\u00e9", r"\ud83e\udd80", r"\ud83e",
];
const SCALARS: &[&str] = &["null", "true", "false", "0", "-0", "17", "-1.5", "1.0E-9", "1e999"];
const DAMAGE: &[u8] = b"\"\\{}[],:\n\r\t\x0c <0-.eEu\0\x1f\x80\xc3\xff";

struct Writer {
    rng: Rng,
    is_pretty: bool,
}

impl Writer {
    fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), is_pretty: seed.is_multiple_of(4) }
    }

    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.rng.usize(..choices.len())]
    }

    fn string(&mut self) -> String {
        let inside: String = (0..self.rng.u8(..6)).map(|_| self.pick(PIECES)).collect();
        format!("\"{inside}\"")
    }

    fn enclose(&mut self, open: char, parts: &[String], close: char) -> String {
        if self.is_pretty && !parts.is_empty() {
            return format!("{open}\n  {}\n{close}", parts.join(",\n").replace('\n', "\n  "));
        }
        let space = self.pick(&["", "", "", " ", "\t\r"]);
        format!("{open}{space}{}{space}{close}", parts.join(&format!("{space},{space}")))
    }

    /// The members come in any order, and some keys are spelled with an escape.
    fn members(&mut self, members: Vec<(&str, String)>) -> String {
        let mut parts = Vec::new();
        for (key, value) in members {
            let key = if self.rng.u8(..8) == 0 { key.replace('m', r"\u006d") } else { key.into() };
            parts.push(format!("\"{key}\"{}{value}", self.pick(&[":", ":", ": ", " :"])));
        }
        self.rng.shuffle(&mut parts);
        self.enclose('{', &parts, '}')
    }

    fn value(&mut self, depth: u8) -> String {
        let count = self.rng.u8(..4);
        match self.rng.u8(..if depth == 0 { 2 } else { 4 }) {
            0 => self.pick(SCALARS).into(),
            1 => self.string(),
            2 => {
                let parts: Vec<_> = (0..count).map(|_| self.value(depth - 1)).collect();
                self.enclose('[', &parts, ']')
            }
            // Nested members with these keys must not be taken for the object's own.
            _ => {
                let keys = ["metadata", "name", "items", "uid", r#"\""#, "é", ""];
                let inner = (0..count).map(|_| (self.pick(&keys), self.value(depth - 1))).collect();
                self.members(inner)
            }
        }
    }

    /// Now and then a member is missing, or of another type.
    fn sloppy(&mut self, members: Vec<(&str, String)>) -> String {
        let spoil = |(key, value)| match self.rng.u8(..10) {
            0 => None,
            1 => Some((key, self.value(1))),
            _ => Some((key, value)),
        };
        let members = members.into_iter().filter_map(spoil).collect();
        self.members(members)
    }

    fn strings<'a>(&mut self, keys: &[&'a str]) -> Vec<(&'a str, String)> {
        keys.iter().map(|key| (*key, self.string())).collect()
    }

    fn object(&mut self) -> String {
        let labels = self.strings(&["app", "example.com/team"]);
        let marker = vec![("k8s.io/initial-events-end", self.pick(&[r#""true""#, "true"]).into())];
        let mut metadata = self.strings(&["namespace", "name", "uid", "resourceVersion"]);
        metadata.push(("labels", self.sloppy(labels)));
        metadata.push(("annotations", self.sloppy(marker)));
        metadata.push(("managedFields", self.value(2)));
        let mut members = self.strings(&["kind", "apiVersion"]);
        members.extend([("metadata", self.sloppy(metadata)), ("spec", self.value(3))]);
        self.sloppy(members)
    }

    fn watch(&mut self) -> Body {
        let objects = self.rng.usize(..4);
        let mut text = String::new();
        for left in (0..objects).rev() {
            let kind = self.pick(&["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR", "Status"]);
            let key = if kind == "Status" { "kind" } else { "type" };
            let members = vec![(key, format!("\"{kind}\"")), ("object", self.object())];
            text += &self.members(members);
            text += self.pick(&["\n", "\n", "\r\n", "\n\n", if left == 0 { "" } else { "\n" }]);
        }
        Body { text, objects }
    }

    fn list(&mut self) -> Body {
        let items: Vec<_> = (0..self.rng.u8(..4)).map(|_| self.object()).collect();
        let is_null = items.is_empty() && self.rng.bool();
        let array = if is_null { "null".into() } else { self.enclose('[', &items, ']') };
        let mut metadata = self.strings(&["resourceVersion", "continue"]);
        metadata.push(("remainingItemCount", self.pick(SCALARS).into()));
        let mut members = self.strings(&["kind", "apiVersion"]);
        members.extend([("metadata", self.sloppy(metadata)), ("items", array)]);
        Body { text: self.members(members) + self.pick(&["", "\n"]), objects: items.len() }
    }
}

pub fn object() -> impl Strategy<Value = String> {
    any::<u64>().no_shrink().prop_map(|seed| Writer::new(seed).object())
}

pub fn watch() -> impl Strategy<Value = Body> {
    any::<u64>().no_shrink().prop_map(|seed| Writer::new(seed).watch())
}

pub fn list() -> impl Strategy<Value = Body> {
    any::<u64>().no_shrink().prop_map(|seed| Writer::new(seed).list())
}

/// Several copies of a text, each with a byte or two replaced, added or removed.
pub fn damaged(text: impl Strategy<Value = String>) -> impl Strategy<Value = Vec<Vec<u8>>> {
    (text, any::<u64>().no_shrink()).prop_map(|(text, seed)| {
        let mut rng = Rng::with_seed(seed);
        let damage = |_| {
            let mut bytes = text.clone().into_bytes();
            for _ in 0..rng.u8(1..3) {
                let at = rng.usize(..=bytes.len());
                let removed = at..bytes.len().min(at + rng.usize(..2));
                bytes.splice(removed, (rng.u8(..4) > 0).then(|| DAMAGE[rng.usize(..DAMAGE.len())]));
            }
            bytes
        };
        (0..4).map(damage).collect()
    })
}
