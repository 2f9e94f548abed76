//! Holds the changelog against the breaks that `cargo-semver-checks` finds.

use super::RELEASED;
use crate::shell::{self, executable, root};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::process::Command;
use testkit::{cache_dir, install_once};

const SEMVER_CHECKS: &str = "0.51.0";

pub fn check(changelog: &str) -> Result<()> {
    let mut check = Command::new(install()?);
    check.args(["semver-checks", "--package", "kube-vigil", "--all-features", "--color=never"]);
    check.args(["--baseline-rev", RELEASED, "--release-type", "minor"]).current_dir(root());
    let output = check.output()?;
    let report = String::from_utf8(output.stdout)?;
    let broken = broken_items(&report);
    ensure!(
        output.status.success() || !broken.is_empty(),
        "cargo-semver-checks failed:\n{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let unnamed: Vec<_> =
        broken.into_iter().filter(|item| !words(changelog).any(|word| word == *item)).collect();
    ensure!(unnamed.is_empty(), "{report}\nthe changelog does not name {unnamed:?}");
    Ok(())
}

/// The report has lines such as `Query::get, previously in file ...`, `field age of struct ...` or
/// `type Query is no longer ...`.
fn broken_items(report: &str) -> Vec<&str> {
    let lists = report.split("Failed in:\n").skip(1);
    let lines = lists.flat_map(|list| list.lines().take_while(|line| !line.is_empty()));
    let items = lines.filter_map(|line| match line.trim().split_once(' ') {
        Some(("field" | "type", rest)) => rest.split(' ').next(),
        _ => line.split(' ').find(|word| word.contains("::")).or(Some(line)),
    });
    items.filter_map(|path| words(path).last()).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

fn install() -> Result<PathBuf> {
    let tool = cache_dir()?.join(format!("cargo-semver-checks-{SEMVER_CHECKS}"));
    install_once(&tool, || {
        let mut install = shell::cargo();
        install.args(["install", "--locked", "--quiet", "cargo-semver-checks"]);
        // It runs for seconds, so a quick build matters more.
        install.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_LTO", "off");
        shell::run(install.args(["--version", SEMVER_CHECKS, "--root"]).arg(&tool))
    })?;
    Ok(tool.join("bin").join(executable("cargo-semver-checks")))
}
