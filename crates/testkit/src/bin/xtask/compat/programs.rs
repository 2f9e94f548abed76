//! Upgrades the programs in the released docs as a user would, by the changelog alone.

use super::RELEASED;
use crate::outside::{K8S_OPENAPI, cargo_in, first_rust_program, new_crate};
use crate::shell::{self, root};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::fs;
use std::process::Command;
use testkit::Scratch;

/// What the docs' snippets use, beside us and tokio.
const DEPENDENCIES: &str = r#"
anyhow = "1"
futures-util = "0.3"
kube = { version = "5", default-features = false, features = ["derive", "runtime"] }
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tracing-subscriber = "0.3"
"#;

/// One `diff` block of the changelog.
struct Step {
    before: String,
    after: String,
}

pub fn check(changelog: &str) -> Result<()> {
    let steps = steps(changelog);
    ensure!(!steps.is_empty(), "the changelog has no `diff` block");
    let upgraded = |program: &str| {
        let unindented = program.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        steps.iter().fold(unindented, |text, step| text.replace(&step.before, &step.after))
    };
    let page = released("docs/operators.md")?;
    let operator = first_rust_program(&page).context("the page on operators has no program")?;
    // That file holds every other snippet of the docs, as its own first test checks.
    let snippets = released("crates/kube-vigil/tests/manual.rs")?;

    let scratch = Scratch::new()?;
    let library = format!(
        r#"kube-vigil = {{ path = {}, features = ["admin", "kube-runtime-5", "testing"] }}"#,
        json!(root().join("crates/kube-vigil"))
    );
    let dependencies = [&library, K8S_OPENAPI, DEPENDENCIES];
    let dir = new_crate(&scratch, "released-docs", &dependencies, &upgraded(operator))?;
    fs::create_dir(dir.join("tests"))?;
    fs::write(dir.join("tests/manual.rs"), upgraded(&snippets))?;
    let mut test = cargo_in(&dir);
    test.args(["test", "--quiet", "--", "--skip", "every_snippet", "--skip", "every_link"]);
    shell::run(&mut test).context("a program of the released docs needs a step that is missing")
}

fn steps(changelog: &str) -> Vec<Step> {
    let blocks = changelog.split("```diff\n").skip(1).filter_map(|rest| rest.split("```").next());
    let side = |block: &str, sign: char| {
        let lines = block.lines().filter_map(|line| line.strip_prefix([sign, ' ']));
        lines.map(str::trim).collect::<Vec<_>>().join("\n")
    };
    blocks.map(|block| Step { before: side(block, '-'), after: side(block, '+') }).collect()
}

fn released(file: &str) -> Result<String> {
    shell::read(
        Command::new("git").args(["show", &format!("{RELEASED}:{file}")]).current_dir(root()),
    )
}
