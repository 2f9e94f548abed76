//! A JSONPath finds what it does in kubectl.

use std::{collections::HashSet, fs};

use fastrand::Rng;
use kube_vigil::JsonPath;
use serde_json::{Value, json};

use super::{kubectl_reads, pick, seeded};

/// Each list has three nodes, and each node a text of its own under `id`.
fn node(id: &str, index: usize) -> Value {
    let mut node = json!({
        "id": id,
        "n": index,
        "f": index as f64 + 0.5,
        "on": index == 1,
        "k": (["p", "q=)] é", "r\t\""][index]),
        "map": {"id": format!("{id}m"), "x.io/y": {"id": format!("{id}x")}},
    });
    if index > 0 {
        node["m"] = 1.into();
    }
    if id.len() < 4 {
        node["list"] = (0..3).map(|index| self::node(&format!("{id}{index}"), index)).collect();
    }
    node
}

fn filter(rng: &mut Rng) -> String {
    let (field, others) = match rng.u32(..5) {
        0 => return format!("[?({})]", pick(rng, &["@.m", " @.m ", ".m", "@['m']", "@.none"])),
        1 => (".n", &["1", "+1", "01", "-1", "@.m", ".m", "$.m"][..]),
        2 => (".f", &["1.5", "1.", "+0.75", "-.5"][..]),
        3 => (".on", &["true", "false"][..]),
        _ => (
            ".k",
            &["'p'", "\"p\"", "\"q=)] é\"", r"'q=)] \u00e9'", r#""r\t\"""#, r#"'\x72\011"'"#, "''"]
                [..],
        ),
    };
    let operators = ["==", "!=", "<", "<=", ">", ">="];
    let operator = pick(rng, &operators[..if field == ".on" { 2 } else { 6 }]);
    let (item, space) = (pick(rng, &["@", "@", "$", ""]), pick(rng, &["", " "]));
    let (field, other) = (format!("{item}{field}"), pick(rng, others));
    // kubectl would take the `=` inside a text on the left for the operator.
    match rng.u32(..4) == 0 && !other.contains('=') {
        true => format!("[?({other}{space}{operator}{space}{field})]"),
        false => format!("[?({field}{space}{operator}{space}{other})]"),
    }
}

/// kubectl fails on an index that is out of range, so none is.
fn path(rng: &mut Rng) -> String {
    const INDEXES: [&str; 18] = [
        "", "0", "2", "-1", "-3", "*", ":", "::", "1:", ":2", "-2:", ":-1", "::2", "0:3:2", "2,0",
        "0, 1:", ",2", "01",
    ];
    const ENDS: [&str; 16] = [
        ".id",
        "['id']",
        " .id",
        ".map.id",
        "['map.id']",
        "['map']['id']",
        "['id','map.id']",
        "['map.id', 'id']",
        r".map.x\.io/y.id",
        r".map['x\.io/y'].id",
        r"['map.x\.io/y.id']",
        ".none.id",
        ".map.*.id",
        ".map['*'].id",
        "..id",
        "...id",
    ];
    let mut path =
        format!("{}{}", pick(rng, &["", "$", "@", " "]), pick(rng, &[".spec", "['spec']"]));
    for _ in 0..rng.usize(..4) {
        path += pick(rng, &[".list", ".list", "['list']"]);
        path += &if rng.bool() { filter(rng) } else { format!("[{}]", pick(rng, &INDEXES)) };
    }
    format!("{{{path}{}}}", pick(rng, &ENDS))
}

#[test]
fn generated_paths_find_what_they_do_in_kubectl() {
    let (mut rng, dir) = (seeded(), tempfile::tempdir().unwrap());
    let object =
        json!({"apiVersion": "a/v1", "kind": "A", "metadata": {"name": "a"}, "spec": node("r", 0)});
    let paths = Vec::from_iter((0..3000).map(|_| path(&mut rng)));
    let (file, template) = (dir.path().join("object.json"), dir.path().join("template"));
    fs::write(&file, object.to_string()).unwrap();
    fs::write(&template, paths.join("\n") + "\n").unwrap();
    let output = kubectl_reads(&file, &format!("jsonpath-file={}", template.display()));
    assert!(output.status.success(), "{:.300}", String::from_utf8_lossy(&output.stderr));
    let lines = String::from_utf8(output.stdout).unwrap();
    assert_eq!(lines.lines().count(), paths.len());
    assert!(lines.lines().filter(|line| !line.is_empty()).count() > paths.len() / 2);

    for (path, line) in paths.iter().zip(lines.lines()) {
        // We give a value once, however often the path comes by it.
        let mut seen = HashSet::new();
        let mut theirs = Vec::from_iter(line.split_whitespace().filter(|id| seen.insert(*id)));
        let found = JsonPath::parse(path).unwrap().find(&object);
        let mut ours = Vec::from_iter(found.iter().map(|id| id.as_str().unwrap()));
        // kubectl walks a map in a random order.
        if path.contains("..") {
            theirs.sort();
            ours.sort();
        }
        assert_eq!(ours, theirs, "{path}");
    }
}
