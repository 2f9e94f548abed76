//! What kubectl takes, we take with the same meaning.

use std::{collections::HashMap, fs};

use fastrand::Rng;
use kube_vigil::Manifest;
use serde_json::Value;

use super::{kubectl_reads, pick, seeded};

const WORDS: [&str; 40] = [
    "a",
    "b",
    "y",
    "N",
    "on",
    "oN",
    "Off",
    "yes",
    "true",
    "tRue",
    "FALSE",
    "null",
    "nULL",
    "~",
    "=",
    "-",
    "--x",
    "-f",
    "a b",
    "a:b",
    "a:",
    "a#b",
    "a!",
    "é語",
    "<<",
    "12e4567",
    "2024-01-02",
    "2001-12-14T21:59:43Z",
    "12:30",
    "1.2.3",
    "500m",
    ".iNf",
    "+.nan",
    "+inf",
    "NaN",
    "1e21",
    "9223372036854775807",
    "9223372036854775808",
    "0xFFFFFFFFFFFFFFFF",
    "123456789012345678901",
];
const NUMBER_PARTS: [&str; 22] = [
    "0", "0", "1", "1", "7", "9", "25", "000", "_", ".", ".", "-", "+", "e", "E", "e-", "0x", "0X",
    "0b", "0o", "0B", "F",
];
const TEXT_PARTS: [&str; 24] = [
    "a", "1", " ", " ", "\t", "\n", "\n  ", "\n\n    ", "''", r"\'", r#"\""#, r"\\", r"\n",
    r"\x41", r"\u00e9", "\\\n", "#", ": ", ":,", ":]", "!", ",", "\u{a0}", "\u{2028}",
];
const SLIPS: [&str; 20] = [
    " ", "  ", "\t", "\n", "\r\n", " # c", "#", ":", ": ", ",", "-", "- ", "? ", "'", "\"", "[",
    "]", "{", "}", "\\",
];

fn text(rng: &mut Rng, parts: &[&str]) -> String {
    (0..rng.usize(1..5)).map(|_| pick(rng, parts)).collect()
}

fn scalar(rng: &mut Rng) -> String {
    match rng.u32(..12) {
        0..5 => pick(rng, &WORDS).into(),
        5..9 => text(rng, &NUMBER_PARTS),
        9 => format!("\"{}\"", text(rng, &TEXT_PARTS)),
        10 => format!("'{}'", text(rng, &TEXT_PARTS)),
        _ => {
            let tags = ["!!str", "!!int", "!!float", "!!bool", "!!null", "!!binary", "&a", "&m"];
            format!("{} {}", pick(rng, &tags), pick(rng, &["1", "'1'", "1.5", "no", "aGk=", ""]))
        }
    }
}

/// No key is null: kubectl refuses that too, unless it has dropped the whole map.
fn key(rng: &mut Rng) -> String {
    let is_null = |key: &str| ["null", "~"].contains(&key) || key.ends_with(' ');
    let unusual = rng.bool().then(|| scalar(rng)).filter(|key| !is_null(key));
    unusual.unwrap_or_else(|| pick(rng, &["k", "l", "'k'", "m", "o", "*a "]).into())
}

fn flow(rng: &mut Rng, depth: usize) -> String {
    let (count, comma) = (rng.usize(..4), pick(rng, &[", ", ", ", ",", ",\n", " ,\n      "]));
    let anchor = pick(rng, &["", "", "", "&a ", "&m "]);
    match rng.u32(..if depth == 0 { 5 } else { 9 }) {
        0..4 => scalar(rng),
        4 => pick(rng, &["*a", "*m"]).into(),
        5..7 => {
            let items = Vec::from_iter((0..count).map(|_| flow(rng, depth - 1)));
            format!("{anchor}[{}]", items.join(comma))
        }
        _ => {
            let entry = |_| format!("{}: {}", key(rng), flow(rng, depth - 1));
            format!("{anchor}{{{}}}", Vec::from_iter((0..count).map(entry)).join(comma))
        }
    }
}

/// What follows a key's colon or a dash, at this level of indentation.
fn block(rng: &mut Rng, level: usize) -> String {
    let (count, indent) = (rng.usize(1..4), format!("\n{}", "  ".repeat(level)));
    let entry = |rng: &mut Rng| match rng.u32(..6) {
        0 => format!("{indent}<<: {}", pick(rng, &["*m", "[*m, {k: 2, o: 2}]", "{l: 3}"])),
        _ => format!("{indent}{}:{}", key(rng), block(rng, level + 1)),
    };
    match rng.u32(..if level > 2 { 4 } else { 8 }) {
        0..3 => format!(" {}", flow(rng, 2)),
        3 => {
            let header = pick(rng, &["|", "|-", "|+", ">", ">-", "|1", "> # c", ""]);
            let line = |_| format!("{indent}{}", text(rng, &TEXT_PARTS).replace('\n', &indent));
            format!(" {header}{}", String::from_iter((0..count).map(line)))
        }
        4 => (0..count).map(|_| format!("{indent}-{}", block(rng, level + 1))).collect(),
        _ => (0..count).map(|_| entry(rng)).collect(),
    }
}

/// Some specs get a slip of the finger. The kind comes last, so that kubectl, which ignores what
/// follows a finished document, takes only what it has read to the end.
fn manifest(rng: &mut Rng, name: usize) -> String {
    let mut spec = match name % 3 {
        0 => format!("\n  {}: {}", pick(rng, &["k", "l"]), scalar(rng)),
        _ => block(rng, 1),
    };
    if rng.u32(..4) == 0 {
        spec.insert_str(spec.floor_char_boundary(rng.usize(1..=spec.len())), pick(rng, &SLIPS));
    }
    format!(
        "apiVersion: a/v1\nmetadata: {{name: n{name}}}\nanchors: [&a x, &m {{k: 1, l: 1}}]\nspec:{spec}\nkind: A\n"
    )
}

/// kubectl prints a float beyond the range of its integers with no point.
fn with_large_floats(value: &Value) -> Value {
    match value {
        Value::Number(number) if !number.is_i64() => number.as_f64().into(),
        Value::Array(items) => items.iter().map(with_large_floats).collect(),
        Value::Object(map) => map.iter().map(|(key, it)| (key, with_large_floats(it))).collect(),
        other => other.clone(),
    }
}

#[test]
fn generated_yaml_means_what_it_does_to_kubectl() {
    let (mut rng, dir) = (seeded(), tempfile::tempdir().unwrap());
    let texts = Vec::from_iter((0..6000).map(|name| manifest(&mut rng, name)));
    for (name, text) in texts.iter().enumerate() {
        fs::write(dir.path().join(format!("{name}.yaml")), text).unwrap();
    }
    let output = kubectl_reads(dir.path(), "json");
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let theirs: HashMap<_, _> = objects
        .map(Result::unwrap)
        .map(|object| (object["metadata"]["name"].as_str().unwrap().to_owned(), object))
        .collect();

    let (mut agreed, mut differences) = (0, Vec::new());
    for (name, text) in texts.iter().enumerate() {
        let Some(theirs) = theirs.get(&format!("n{name}")) else { continue };
        let theirs = with_large_floats(&theirs["spec"]);
        match Manifest::parse("f", text).map(|read| read[0].object()["spec"].clone()) {
            Ok(ours) if ours == theirs => agreed += 1,
            Err(error) if is_deliberate(&error.to_string()) => {}
            ours => differences.push(format!("{text}kubectl: {theirs}\nwe: {ours:?}\n")),
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(agreed > texts.len() / 2, "only {agreed} were compared");
}

/// The refusals that docs/reference/manifests.md lists, where kubectl drops a part of the file.
fn is_deliberate(error: &str) -> bool {
    ["twice with different values", "starts with \"!\" needs quotes"]
        .iter()
        .any(|words| error.contains(words))
}
