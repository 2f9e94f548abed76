//! Each module imports only from those before it, so there is no cycle. docs/contributing/architecture.md
//! says what the layers are for.

use std::{fs, path::Path};

const LIBRARY: &str = "clock duration error yaml kind failure selection connect wire object writes call listing amend discovery \
    engine queue watch tracker cache checkpoint lease handler wait logs relay reconcile metrics admin fluent manifest interop testing";
const CONNECT: &str = "io tally single_flight batching basic_auth body endpoint tls config tunnel dial pool \
    gzip credentials client websocket builder transport";
const PROXY: &str = "files identity state kubeconfig account child descriptors counters answer status \
    status_page parking upstream forward logs watch server";

#[test]
fn the_library_has_no_cycle() {
    check(Path::new("src"), "lib.rs", LIBRARY);
}

#[test]
fn the_connection_has_no_cycle() {
    check(Path::new("src/connect"), "mod.rs", CONNECT);
}

#[test]
fn the_proxy_has_no_cycle() {
    check(Path::new("../kubectl-vigil/src/proxy"), "mod.rs", PROXY);
}

fn check(dir: &Path, root: &str, layers: &str) {
    let layers: Vec<_> = layers.split(' ').collect();
    let root = fs::read_to_string(dir.join(root)).unwrap();
    for line in root.lines().filter(|line| line.contains("mod ") && line.ends_with(';')) {
        let name = words(line).last().unwrap();
        assert!(layers.contains(&name), "{name} has no place among the layers");
    }
    // A module's own name, and the names that the root takes from it.
    let names_of = |layer: &str| {
        let statements = statements(&root).filter(|it| words(it).any(|word| word == layer));
        let mut names = vec![layer.to_owned()];
        for (_, rest) in statements.filter_map(|it| it.split_once(&format!("{layer}::"))) {
            let end = if rest.starts_with('{') { rest.find('}') } else { rest.find([',', '}']) };
            names.extend(words(&rest[..end.unwrap_or(rest.len())]).map(str::to_owned));
        }
        names
    };
    for (level, layer) in layers.iter().enumerate() {
        let above: Vec<_> = layers[level + 1..].iter().flat_map(|it| names_of(it)).collect();
        let (is_root, code) = (dir.ends_with("src"), code_of(&dir.join(layer)));
        assert!(!code.is_empty(), "{layer} has no code");
        for statement in statements(&code) {
            let is_ours =
                statement.starts_with("crate::") || !is_root && statement.starts_with("super::");
            for name in top_names(
                statement,
                if is_root { "crate" } else { dir.file_name().unwrap().to_str().unwrap() },
            ) {
                assert!(!is_ours || !above.iter().any(|it| it == name), "{layer} imports {name}");
            }
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// What follows `use` in each import outside a test module.
fn statements(code: &str) -> impl Iterator<Item = &str> {
    let starts = code.match_indices("use ").filter(|(at, _)| {
        let before = code[..*at].rsplit('\n').next().unwrap();
        before.is_empty() || before.starts_with("pub")
    });
    starts.map(|(at, _)| code[at + 4..].split(';').next().unwrap())
}

/// The names that an import takes straight from `parent` or from `super`.
fn top_names<'a>(statement: &'a str, parent: &str) -> Vec<&'a str> {
    let (mut names, mut parents, mut last) = (Vec::new(), Vec::new(), "");
    let mut owner = "";
    for token in statement.split_inclusive([':', '{', '}', ',']) {
        if let Some(word) = words(token).next() {
            names.extend([parent, "super"].contains(&owner).then_some(word));
            last = word;
        }
        match token.chars().last() {
            Some(':') => owner = last,
            Some('{') => parents.push(owner),
            Some('}') => drop(parents.pop()),
            _ => owner = parents.last().copied().unwrap_or_default(),
        }
    }
    names
}

/// The text of a module, be it a file or a folder.
fn code_of(module: &Path) -> String {
    match fs::read_dir(module) {
        Ok(entries) => entries.map(|entry| code_of(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(module.with_extension("rs")).unwrap_or_default(),
    }
}
