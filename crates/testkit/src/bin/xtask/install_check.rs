//! `cargo xtask install-check`: what a new user does, outside the checkout.

use crate::shell::{self, executable, root};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use testkit::{Assets, ControlPlane, PATIENCE, Process, Scratch, path, pod};
use tokio::time::{Instant, sleep};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Dependencies of the command or the tests that a user of the library must not have to build.
const NOT_IN_LIBRARY: [&str; 7] = [
    "clap",
    "clap_complete",
    "indicatif",
    "rcgen",
    "tracing-subscriber",
    "kube-runtime",
    "testkit",
];

/// A program on `kube` with its default features. It never calls the library that it has added.
const KUBE_PROGRAM: &str = r#"
use k8s_openapi::api::core::v1::Pod;

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    let pods = kube::Api::<Pod>::namespaced(kube::Client::try_default().await?, "default");
    loop {
        for pod in pods.list(&Default::default()).await? {
            println!("{:?}", pod.metadata.name);
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}
"#;

#[derive(Args)]
pub struct Options {
    /// Also install from the crates that `cargo package --workspace` builds
    #[arg(long)]
    packaged: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    Assets::locate()?;
    let scratch = Scratch::new()?;
    let repository = snapshot(&scratch)?;
    let url = format!("file://{}", repository.display());

    let mut commands = vec![("git", install(&scratch, &["--git", &url, "kubectl-vigil"])?)];
    let mut library = format!("{{ git = {} }}", json!(url));
    let mut patches = Vec::new();
    if options.packaged {
        let crates = package(&scratch, &repository)?;
        let unpacked = |name: &str| crates.join(format!("{name}-{VERSION}"));
        // The crates are not published, so each must be told where the others are.
        for name in ["kube-vigil", "kube-vigil-proto"] {
            patches.push(format!("--config=patch.crates-io.{name}.path={}", json!(unpacked(name))));
        }
        let source = format!("--path={}", unpacked("kubectl-vigil").display());
        commands.push((
            "the packaged crates",
            install(&scratch, &[&source, &patches[0], &patches[1]])?,
        ));
        library = json!(VERSION).to_string();
    }
    let example = build_readme_example(&scratch, &repository, &library, &patches)?;
    let beside_kube = new_crate(&scratch, "beside-kube", &library, "kube = \"5\"", KUBE_PROGRAM)?;
    let beside_kube = build(&beside_kube, "beside-kube", &patches)?;

    let plane = ControlPlane::private(&[]).await;
    for (source, program) in commands {
        let mut watch = plane.command(program, &plane.kubeconfig());
        sees_pods(&plane, watch.args(["watch", "pods", "-n", "default", "-o", "json"])).await?;
        println!("ok: the command installed from {source} watches a real server");
    }
    sees_pods(&plane, &mut plane.command(example, &plane.kubeconfig())).await?;
    println!("ok: the README's example watches a real server from a new crate");
    sees_pods(&plane, &mut plane.command(beside_kube, &plane.kubeconfig())).await?;
    println!("ok: a program on kube's default features still works with the library added");
    Ok(())
}

/// A repository whose one commit holds the files of the checkout that git does not ignore.
fn snapshot(scratch: &Scratch) -> Result<PathBuf> {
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

/// Cargo where the checkout's configuration does not apply. All builds share one target directory.
fn cargo_in(dir: &Path) -> Command {
    let mut cargo = shell::cargo();
    cargo
        .current_dir(dir)
        .env("CARGO_TARGET_DIR", target_dir())
        .env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo
}

fn target_dir() -> PathBuf {
    root().join("target/install-check")
}

fn install(scratch: &Scratch, source: &[&str]) -> Result<PathBuf> {
    let prefix = scratch.fresh("installed");
    shell::run(
        cargo_in(scratch.path())
            .args(["install", "--quiet", "--debug", "--root"])
            .arg(&prefix)
            .args(source),
    )?;
    Ok(prefix.join("bin").join(executable("kubectl-vigil")))
}

/// Packages the published crates, and returns the directory that they are unpacked in.
fn package(scratch: &Scratch, repository: &Path) -> Result<PathBuf> {
    // Installing them verifies them.
    shell::run(cargo_in(repository).args(["package", "--workspace", "--no-verify", "--quiet"]))?;
    let crates = scratch.fresh("crates");
    fs::create_dir(&crates)?;
    for name in ["kube-vigil-proto", "kube-vigil", "kubectl-vigil"] {
        let archive = target_dir().join(format!("package/{name}-{VERSION}.crate"));
        shell::run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&crates))?;
    }
    Ok(crates)
}

fn build_readme_example(
    scratch: &Scratch,
    repository: &Path,
    library: &str,
    patches: &[String],
) -> Result<PathBuf> {
    let readme =
        fs::read_to_string(repository.join("README.md")).context("cannot read README.md")?;
    let program = first_rust_block(&readme).context("README.md has no Rust example")?;
    let dir = new_crate(scratch, "readme-example", library, "", program)?;

    let tree =
        shell::read(cargo_in(&dir).args(["tree", "--quiet", "--prefix=none"]).args(patches))?;
    let uses = |name: &&str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    ensure!(uses(&"kube-vigil"), "cannot make sense of `cargo tree`:\n{tree}");
    let unwanted: Vec<_> = NOT_IN_LIBRARY.into_iter().filter(uses).collect();
    ensure!(unwanted.is_empty(), "the library depends on {}", unwanted.join(", "));
    println!("ok: the library has none of the command's dependencies");

    build(&dir, "readme-example", patches)
}

/// Writes a crate that has the README's dependencies and `more`, and returns its directory.
fn new_crate(
    scratch: &Scratch,
    name: &str,
    library: &str,
    more: &str,
    program: &str,
) -> Result<PathBuf> {
    let manifest = format!(
        r#"[package]
name = "{name}"
edition = "2024"

[dependencies]
kube-vigil = {library}
k8s-openapi = {{ version = "0.29", features = ["latest"] }}
tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}
{more}
"#
    );
    let dir = scratch.fresh(name);
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    fs::write(dir.join("src/main.rs"), program)?;
    Ok(dir)
}

fn build(dir: &Path, name: &str, patches: &[String]) -> Result<PathBuf> {
    shell::run(cargo_in(dir).args(["build", "--quiet"]).args(patches))?;
    Ok(target_dir().join("debug").join(executable(name)))
}

fn first_rust_block(markdown: &str) -> Option<&str> {
    let (_, rest) = markdown.split_once("```rust")?;
    let (_, rest) = rest.split_once('\n')?;
    Some(rest.split_once("```")?.0)
}

/// The program must print a pod that was there before it started, and then a new one.
async fn sees_pods(plane: &ControlPlane, command: &mut Command) -> Result<()> {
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
