//! The fields that differ between two versions of an object.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use anstyle::AnsiColor;
use similar::{Algorithm, ChangeTag, capture_diff_slices_deadline, group_diff_ops};

use serde_json::Value;

use super::{
    Palette, json,
    node::{Node, UNFOLD_DEPTH},
};
use crate::terminal::escape;

/// These change with every write, or only repeat the rest.
const BOOKKEEPING: [&str; 3] = [
    "metadata.resourceVersion",
    "metadata.managedFields",
    r#"metadata.annotations["kubectl.kubernetes.io/last-applied-configuration"]"#,
];
const CONTEXT_LINES: usize = 2;
/// Of a long line, this much is shown before and after the part that differs.
const CONTEXT_CHARS: usize = 30;
/// After this long, the rest of two texts counts as one hunk.
const DIFF_PATIENCE: Duration = Duration::from_millis(200);
/// Where a Secret keeps its values. `kubectl apply` copies them to an annotation.
const SECRET_PLACES: [&str; 2] = ["data", "metadata.annotations"];

pub fn write(out: &mut String, palette: Palette, is_secret: bool, old: Node, new: Node) {
    Diff { out, palette, is_secret, path: String::new() }.compare(Some(old), Some(new), 0);
}

struct Diff<'a> {
    out: &'a mut String,
    palette: Palette,
    is_secret: bool,
    path: String,
}

/// The parts of an object or array, each with its step in a path.
type Parts<'a> = Vec<(String, Node<'a>)>;

impl Diff<'_> {
    fn compare(&mut self, old: Option<Node>, new: Option<Node>, depth: usize) {
        if old == new || BOOKKEEPING.contains(&self.path.as_str()) {
            return;
        }
        if depth < UNFOLD_DEPTH
            && let Some((old, new)) = unfold(old, new)
        {
            return self.compare_parts(&old, &new, depth);
        }
        match (old, new) {
            (Some(old), Some(new)) => self.changed(old, new),
            (Some(old), None) => self.line('-', &self.shown(old)),
            (None, Some(new)) => self.line('+', &self.shown(new)),
            (None, None) => {}
        }
    }

    fn compare_parts(&mut self, old: &Parts, new: &Parts, depth: usize) {
        let mut unmatched: HashMap<&str, Node> = old.iter().map(|(k, v)| (&**k, *v)).collect();
        let written = self.out.len();
        for (step, value) in new {
            self.descend(step, unmatched.remove(&**step), Some(*value), depth);
        }
        for (step, value) in old.iter().filter(|(step, _)| unmatched.contains_key(&**step)) {
            self.descend(step, Some(*value), None, depth);
        }
        let is_list = new.first().is_some_and(|(step, _)| is_item_step(step));
        let moved = old.iter().map(|part| &part.0).ne(new.iter().map(|part| &part.0));
        if is_list && moved && self.out.len() == written {
            self.line('~', "(reordered)");
        }
    }

    fn descend(&mut self, step: &str, old: Option<Node>, new: Option<Node>, depth: usize) {
        let length = self.path.len();
        self.path.push_str(if depth == 0 { step.trim_start_matches('.') } else { step });
        self.compare(old, new, depth + 1);
        self.path.truncate(length);
    }

    fn changed(&mut self, old: Node, new: Node) {
        if let (Some(old), Some(new)) = (old.string(), new.string()) {
            if old == new {
                return;
            }
            if old.contains('\n') && new.contains('\n') && !self.is_hidden() {
                return self.changed_lines(&old, &new);
            }
            if old.len().min(new.len()) > 4 * CONTEXT_CHARS && !self.is_hidden() {
                let [old, new] =
                    around_the_difference(&old, &new).map(|it| Value::from(it).to_string());
                return self.replaced(Node(&old), Node(&new));
            }
        }
        self.replaced(old, new);
    }

    fn replaced(&mut self, old: Node, new: Node) {
        self.line('~', &format!("{} -> {}", self.shown(old), self.shown(new)));
    }

    fn changed_lines(&mut self, old: &str, new: &str) {
        let (old, new): (Vec<_>, Vec<_>) = (old.split('\n').collect(), new.split('\n').collect());
        let deadline = Some(Instant::now() + DIFF_PATIENCE);
        let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        for hunk in group_diff_ops(edits, CONTEXT_LINES) {
            let first = hunk.first().map_or(0, |edit| edit.new_range().start);
            self.line('~', &format!("from line {}", first + 1));
            for change in hunk.iter().flat_map(|edit| edit.iter_changes(&old, &new)) {
                let signed = |sign| {
                    self.palette
                        .paint(colour(sign), format_args!("{sign} {}", escape(change.value())))
                };
                let line = match change.tag() {
                    ChangeTag::Equal => format!("  {}", escape(change.value())),
                    ChangeTag::Delete => signed('-'),
                    ChangeTag::Insert => signed('+'),
                };
                self.out.push_str(&format!("        {line}\n"));
            }
        }
    }

    fn is_hidden(&self) -> bool {
        self.is_secret && SECRET_PLACES.iter().any(|place| self.path.starts_with(place))
    }

    fn shown(&self, value: Node) -> String {
        let mut text = String::new();
        json::printable(&mut text, if self.is_hidden() { "***" } else { value.0 });
        text
    }

    fn line(&mut self, sign: char, text: &str) {
        let path = self.palette.paint(colour(sign), format_args!("{sign} {}", escape(&self.path)));
        self.out.push_str(&format!("    {path}: {text}\n"));
    }
}

/// Both texts without the start and the end that they share, but for some context.
fn around_the_difference(old: &str, new: &str) -> [String; 2] {
    let [old, new]: [Vec<char>; 2] = [old, new].map(|text| text.chars().collect());
    let head = old.iter().zip(&new).take_while(|(a, b)| a == b).count();
    let tail =
        old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(a, b)| a == b).count();
    let [head, tail] = [head, tail].map(|shared| shared.saturating_sub(CONTEXT_CHARS));
    let dots = |left_out| if left_out > 0 { "…" } else { "" };
    [old, new].map(|text| {
        format!("{}{}{}", dots(head), String::from_iter(&text[head..text.len() - tail]), dots(tail))
    })
}

fn colour(sign: char) -> AnsiColor {
    match sign {
        '+' => AnsiColor::Green,
        '-' => AnsiColor::Red,
        _ => AnsiColor::Yellow,
    }
}

fn unfold<'a>(old: Option<Node<'a>>, new: Option<Node<'a>>) -> Option<(Parts<'a>, Parts<'a>)> {
    match (old, new) {
        (Some(old), Some(new)) if old.is_object() && new.is_object() => {
            Some((by_key(old), by_key(new)))
        }
        (Some(old), Some(new)) if old.is_array() && new.is_array() => {
            let (old, new) = (old.items(), new.items());
            let named = |key| Some((by_name(&old, key)?, by_name(&new, key)?));
            named("name")
                .or_else(|| named("type"))
                .or_else(|| Some((by_index(&old), by_index(&new))))
        }
        (Some(old), None) => Some((by_key(old), Vec::new())).filter(|parts| !parts.0.is_empty()),
        (None, Some(new)) => Some((Vec::new(), by_key(new))).filter(|parts| !parts.1.is_empty()),
        _ => None,
    }
}

fn by_key(object: Node) -> Parts {
    let is_word = |key: &str| {
        !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '-' || c == '_')
    };
    let step = |key: Node| match key.string() {
        Some(word) if is_word(&word) => format!(".{word}"),
        _ => format!("[{}]", key.0),
    };
    object.fields().0.into_iter().map(|(key, value)| (step(key), value)).collect()
}

/// Containers, conditions and the like are known by a field, wherever they stand in the list.
fn by_name<'a>(items: &[Node<'a>], key: &str) -> Option<Parts<'a>> {
    let mut seen = HashSet::new();
    let part = |item: &Node<'a>| {
        let name = item.get(key).string()?;
        seen.insert(name.clone()).then(|| (format!("[{key}={name}]"), *item))
    };
    items.iter().map(part).collect()
}

fn by_index<'a>(items: &[Node<'a>]) -> Parts<'a> {
    items.iter().enumerate().map(|(index, item)| (format!("[{index}]"), *item)).collect()
}

fn is_item_step(step: &str) -> bool {
    step.starts_with('[') && !step.starts_with("[\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diff(is_secret: bool, old: &str, new: &str) -> Vec<String> {
        let mut out = String::new();
        write(&mut out, Palette { colour: false }, is_secret, Node(old), Node(new));
        out.lines().map(|line| line.trim().to_owned()).collect()
    }

    #[test]
    fn names_each_changed_field() {
        let old = r#"{"metadata":{"resourceVersion":"1","labels":{"a.b/c":"x"}},"n":[1,2],
            "c":[{"type":"Ready","status":"False"}],"f":"a\nb\nc"}"#;
        let new = r#"{"metadata":{"resourceVersion":"2"},"n":[1,2,3],
            "c":[{"type":"New"},{"type":"Ready","status":"True"}],"f":"a\nB\nc"}"#;
        let expected = [
            r#"- metadata.labels["a.b/c"]: "x""#,
            "+ n[2]: 3",
            r#"+ c[type=New].type: "New""#,
            r#"~ c[type=Ready].status: "False" -> "True""#,
            "~ f: from line 1",
            "a",
            "- b",
            "+ B",
            "c",
        ];
        assert_eq!(diff(false, old, new), expected);
    }

    #[test]
    fn a_long_text_shows_its_hunks_and_a_long_line_its_difference() {
        let object = |edits: [&str; 3]| {
            let mut lines: Vec<_> = (1..=100).map(|number| number.to_string()).collect();
            (lines[9], lines[89]) = (edits[0].into(), edits[1].into());
            let line = format!("{}{}{}", "a".repeat(200), edits[2], "é".repeat(200));
            let annotations =
                serde_json::json!({"kubectl.kubernetes.io/last-applied-configuration": edits[0]});
            serde_json::json!({"file": lines.join("\n"), "line": line, "metadata": {"annotations": annotations}}).to_string()
        };
        let lines = diff(false, &object(["10", "90", "x"]), &object(["ten", "ninety", "y"]));
        let (before, after) = ("a".repeat(30), "é".repeat(30));
        let expected = format!(
            "~ file: from line 8|8|9|- 10|+ ten|11|12|~ file: from line 88|88|89|- 90|+ ninety|91|92|\
             ~ line: \"…{before}x{after}…\" -> \"…{before}y{after}…\""
        );
        assert_eq!(lines.join("|"), expected);
    }

    #[test]
    fn order_counts_in_lists_only() {
        let old = r#"{"a":1,"l":[{"name":"x"},{"name":"y"}]}"#;
        let new = r#"{"l":[{"name":"y"},{"name":"x"}],"a":1}"#;
        assert_eq!(diff(false, old, new), ["~ l: (reordered)"]);
    }

    #[test]
    fn secret_values_are_masked() {
        let lines = diff(true, r#"{"data":{"a":"b2xk"}}"#, r#"{"data":{"a":"bmV3","b":"eA=="}}"#);
        assert_eq!(lines, ["~ data.a: *** -> ***", "+ data.b: ***"]);
    }
}
