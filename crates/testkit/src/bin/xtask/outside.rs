//! Crates of a user's, outside the checkout.

use crate::shell::{self, root};
use anyhow::{Result, bail, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use testkit::{ControlPlane, PATIENCE, Process, Scratch, path, pod};
use tokio::time::{Instant, sleep};

pub const K8S_OPENAPI: &str = r#"k8s-openapi = { version = "0.29", features = ["latest"] }"#;

/// What docs/reference/features.md tells a user to write, to leave out all that can be.
pub const SMALLEST: &str = r#"default-features = false, features = ["ring"]"#;

/// Cargo where the checkout's configuration does not apply. All builds share one target directory.
pub fn cargo_in(dir: &Path) -> Command {
    let mut cargo = shell::cargo();
    cargo
        .current_dir(dir)
        .env("CARGO_TARGET_DIR", target_dir())
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo
}

pub fn target_dir() -> PathBuf {
    root().join("target/install-check")
}

/// A repository whose one commit holds the files of the checkout that git does not ignore.
pub fn snapshot(scratch: &Scratch) -> Result<PathBuf> {
    let repository = scratch.fresh("repository");
    let mut list = Command::new("git");
    let files = shell::read(
        list.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
            .current_dir(root()),
    )?;
    for file in files.split('\0').filter(|file| root().join(file).is_file()) {
        let copy = repository.join(file);
        fs::create_dir_all(copy.parent().unwrap_or(&repository))?;
        fs::copy(root().join(file), copy)?;
    }
    for args in [
        &["init", "--quiet"][..],
        &["add", "--all"],
        &["commit", "--quiet", "--no-verify", "--message=Snapshot"],
    ] {
        let mut git = Command::new("git");
        git.args([
            "-c",
            "user.name=xtask",
            "-c",
            "user.email=xtask@localhost",
            "-c",
            "commit.gpgsign=false",
        ]);
        // A git hook that runs this check would otherwise have us commit to its repository.
        git.env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE").env_remove("GIT_WORK_TREE");
        shell::run(git.args(args).current_dir(&repository))?;
    }
    Ok(repository)
}

/// Writes a crate that has tokio and these lines as dependencies, and returns its directory.
pub fn new_crate(
    scratch: &Scratch,
    name: &str,
    dependencies: &[&str],
    program: &str,
) -> Result<PathBuf> {
    let dependencies = dependencies.join("\n");
    let manifest = format!(
        r#"[package]
name = "{name}"
edition = "2024"

[dependencies]
tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}
{dependencies}
"#
    );
    let dir = scratch.fresh(name);
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    fs::write(dir.join("src/main.rs"), program)?;
    Ok(dir)
}

/// The name and version of each crate that this cargo would build, the program's own included.
pub fn crates_of(cargo: &mut Command) -> Result<BTreeSet<(String, String)>> {
    let tree = shell::read(cargo.args(["tree", "--quiet", "--prefix=none"]))?;
    let words = tree.lines().map(|line| line.split(' ').map(str::to_owned));
    let crates: BTreeSet<_> =
        words.filter_map(|mut words| words.next().zip(words.next())).collect();
    ensure!(
        crates.iter().any(|(name, _)| name == "tokio"),
        "cannot make sense of `cargo tree`:\n{tree}"
    );
    Ok(crates)
}

/// The program must print a pod that was there before it started, and then a new one.
pub async fn sees_pods(plane: &ControlPlane, command: &mut Command) -> Result<()> {
    let create = async || {
        let name = format!("pod-{:08x}", fastrand::u32(..));
        plane.admin().create(&path("pods", "default"), &pod(&name)).await;
        name
    };
    let (log, listed) = (plane.scratch().fresh("output"), create().await);
    let mut process = Process::logged(command, &log)?;
    prints(&mut process, &log, &listed).await?;
    prints(&mut process, &log, &create().await).await
}

async fn prints(process: &mut Process, log: &Path, name: &str) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let output = fs::read_to_string(log)?;
        if output.contains(name) {
            return Ok(());
        }
        if process.exited().is_some() || Instant::now() > deadline {
            bail!("the program did not print the pod {name}, but:\n{output}");
        }
        sleep(Duration::from_millis(50)).await;
    }
}

pub fn first_rust_program(markdown: &str) -> Option<&str> {
    let blocks = markdown.split("```rust").skip(1);
    let mut blocks = blocks.filter_map(|rest| Some(rest.split_once('\n')?.1.split_once("```")?.0));
    blocks.find(|block| block.contains("fn main"))
}
