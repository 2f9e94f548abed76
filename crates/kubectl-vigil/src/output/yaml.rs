//! YAML in kubectl's layout, straight from the JSON text.

use super::{
    json,
    node::{Node, UNFOLD_DEPTH},
};

/// YAML parsers look at most 1,024 characters ahead for the colon after a key.
const LONGEST_SIMPLE_KEY: usize = 1000;

pub fn document(out: &mut String, root: Node) {
    out.push_str("---\n");
    value(out, root, 0, Place::LineStart);
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// At the indentation, or after a dash.
    LineStart,
    AfterKey,
}

fn value(out: &mut String, node: Node, depth: usize, place: Place) {
    let unfold = depth < UNFOLD_DEPTH;
    let fields = if unfold { node.fields().0 } else { Vec::new() };
    let items = if unfold { node.items() } else { Vec::new() };
    if fields.is_empty() && items.is_empty() {
        if place == Place::AfterKey {
            out.push(' ');
        }
        match node.string().filter(|text| depth > 0 && suits_a_block(text)) {
            Some(text) => block(out, &text, depth),
            None => {
                scalar(out, node);
                out.push('\n');
            }
        }
        return;
    }

    if place == Place::AfterKey {
        out.push('\n');
    }
    let start_entry = |out: &mut String, index: usize, depth: usize| {
        if index > 0 || place == Place::AfterKey {
            indent(out, depth);
        }
    };
    for (index, (key, field)) in fields.into_iter().enumerate() {
        start_entry(out, index, depth);
        let start = out.len();
        scalar(out, key);
        if out.len() - start > LONGEST_SIMPLE_KEY {
            out.insert_str(start, "? ");
            out.push('\n');
            indent(out, depth);
        }
        out.push(':');
        value(out, field, depth + 1, Place::AfterKey);
    }
    // Dashes line up with their key.
    let depth = depth - usize::from(place == Place::AfterKey);
    for (index, item) in items.into_iter().enumerate() {
        start_entry(out, index, depth);
        out.push_str("- ");
        value(out, item, depth + 1, Place::LineStart);
    }
}

fn indent(out: &mut String, depth: usize) {
    out.extend(std::iter::repeat_n("  ", depth));
}

fn scalar(out: &mut String, node: Node) {
    match node.string() {
        Some(text) if needs_no_quotes(&text) => out.push_str(&text),
        _ => json::printable(out, node.0),
    }
}

/// Cautious: whatever YAML 1.1 or 1.2 might read as anything but this string gets quotes.
fn needs_no_quotes(text: &str) -> bool {
    const KEYWORDS: [&str; 12] =
        ["y", "n", "yes", "no", "on", "off", "true", "false", "null", "nan", "inf", "infinity"];
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " -_./:@=+,".contains(c))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text))
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text.split('\n').all(|line| !line.ends_with(' ') && !line.contains(json::is_unprintable))
}

fn block(out: &mut String, text: &str, depth: usize) {
    out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
    for line in text.lines() {
        if !line.is_empty() {
            indent(out, depth);
        }
        out.push_str(line);
        out.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn yaml(json: &str) -> String {
        let mut out = String::new();
        document(&mut out, Node(json));
        out
    }

    #[test]
    fn looks_like_kubectl() {
        let json = r#"{"b":{"list":[{"x":1,"z":[]},["p","q"]],"on":"1"},"a":"one\ntwo\n"}"#;
        let expected = "---\nb:\n  list:\n  - x: 1\n    z: []\n  - - p\n    - q\n  \"on\": \"1\"\n\
                        a: |\n  one\n  two\n";
        assert_eq!(yaml(json), expected);
    }

    fn random(rng: &mut fastrand::Rng, depth: u32) -> Value {
        const PIECES: [&str; 24] = [
            "a", "no", "null", "~", "1", "0x1f", "1e3", " ", "\n", "\n", "\t", ":", "#", "-",
            "---", "\"", "'", "\\", "\x1b", "\u{85}", "\u{2028}", "\u{feff}", "語😀", "<<",
        ];
        let text = |rng: &mut fastrand::Rng| -> String {
            (0..rng.usize(..5)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect()
        };
        match rng.u32(..if depth == 0 { 4 } else { 7 }) {
            0 => [json!(null), json!(true), json!(-3), json!(1.5)][rng.usize(..4)].clone(),
            1..4 => text(rng).into(),
            4 => (0..rng.usize(..4)).map(|_| random(rng, depth - 1)).collect(),
            _ => (0..rng.usize(..4)).map(|_| (text(rng), random(rng, depth - 1))).collect(),
        }
    }

    #[test]
    fn a_yaml_parser_reads_back_the_same_value() {
        for seed in 0..2000 {
            let mut value = json!({ "v": random(&mut fastrand::Rng::with_seed(seed), 4) });
            if seed == 0 {
                value["k".repeat(2000)] = json!([{ "a": 1 }]);
            }
            let text = yaml(&value.to_string());
            assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "seed {seed}");
            let read = serde_saphyr::from_str::<Value>(&text);
            assert_eq!(read.as_ref().ok(), Some(&value), "seed {seed}: {read:?}\n{text}");
        }
    }

    #[test]
    fn deep_values_stay_json() {
        let json = format!("{}1{}", "{\"a\":[".repeat(10_000), "]}".repeat(10_000));
        let text = yaml(&json);
        assert_eq!(text.matches('a').count(), 10_000);
        assert!(text.len() < 2 * json.len());
    }
}
