//! Builds the programs under `peers/` into the user's cache. `peers/README.md` says how to call them.

use crate::shell::{self, executable};
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::{ControlPlane, Node, Python, cache_dir, install_once};

/// client-go 0.38 needs this Go, which an older `go` fetches as it does a module.
const GO_TOOLCHAIN: &str = "go1.27.3";

/// Another client library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Peer {
    ClientGo,
    KubeRs,
    ClientNode,
    FluentClient,
    Python,
    Kopf,
}

/// A built peer.
#[derive(Clone, Debug)]
pub struct Driver {
    pub program: PathBuf,
    /// The first argument, if `program` is an interpreter.
    pub script: Option<PathBuf>,
    /// For a script in Python that has several modes: that mode, and where our package is installed.
    pub python: Option<(&'static str, PathBuf)>,
}

impl Driver {
    pub fn of(program: PathBuf) -> Self {
        Self { program, script: None, python: None }
    }

    pub fn of_script(interpreter: PathBuf, script: PathBuf) -> Self {
        Self { script: Some(script), ..Self::of(interpreter) }
    }

    /// Watches `configmaps`, `pods` or `secrets`.
    pub fn command(
        &self,
        plane: &ControlPlane,
        kubeconfig: &Path,
        resource: &str,
        namespace: &str,
    ) -> Command {
        let mut command = plane.command(&self.program, kubeconfig);
        command.args(&self.script);
        if let Some((mode, installed)) = &self.python {
            command.arg(mode).env("PYTHONPATH", installed);
        }
        command.args([resource, namespace]);
        command
    }
}

impl Peer {
    pub const ALL: [Self; 6] = [
        Self::ClientGo,
        Self::KubeRs,
        Self::ClientNode,
        Self::FluentClient,
        Self::Python,
        Self::Kopf,
    ];

    /// The library and its version, for tables.
    pub fn title(self) -> &'static str {
        match self {
            Self::ClientGo => "client-go 0.38",
            Self::KubeRs => "kube-rs 5.3",
            Self::ClientNode => "client-node 2.0",
            Self::FluentClient => "fluent-client 3.11",
            Self::Python => "Python 37.0",
            Self::Kopf => "kopf 1.45",
        }
    }

    /// Builds the peer, unless the cache holds a build of the same sources.
    pub fn build(self) -> Result<Driver> {
        match self {
            Self::ClientGo => build_go("client-go", ".").map(Driver::of),
            Self::KubeRs => build_rust("kube-rs").map(Driver::of),
            Self::ClientNode => build_node("client-node.ts"),
            Self::FluentClient => build_node("fluent-client.ts"),
            Self::Python => build_python("driver.py"),
            Self::Kopf => build_python("kopf_driver.py"),
        }
        .with_context(|| format!("cannot build {}", self.title()))
    }
}

pub fn build_and_list(peers: &[Peer]) -> Result<()> {
    for peer in if peers.is_empty() { &Peer::ALL } else { peers } {
        let Driver { program, script, .. } = peer.build()?;
        println!(
            "{}: {} {}",
            peer.title(),
            program.display(),
            script.unwrap_or_default().display()
        );
    }
    Ok(())
}

pub fn build_go_candidate() -> Result<PathBuf> {
    build_go("client-go", "./candidate")
}

pub fn build_controller_runtime() -> Result<PathBuf> {
    build_go("controller-runtime", ".")
}

pub fn build_kube_rs_operator() -> Result<PathBuf> {
    build_rust("kube-rs-operator")
}

fn build_go(peer: &str, package: &str) -> Result<PathBuf> {
    let dir = cached_build(&format!("peers/{peer}"), |_| Ok(()))?;
    let (output, name) = (dir.join(package).join("built"), executable("driver"));
    install_once(&output, || {
        let mut go = testkit::go()?;
        go.env("GOTOOLCHAIN", GO_TOOLCHAIN);
        go.args(["build", "-buildvcs=false", "-o"]).arg(output.join(&name)).arg(package);
        shell::run(go.current_dir(&dir))
    })?;
    Ok(output.join(name))
}

fn build_rust(peer: &str) -> Result<PathBuf> {
    let name = executable(&format!("peer-{peer}"));
    let dir = cached_build(&format!("peers/{peer}"), |dir| {
        shell::run(
            shell::cargo()
                .args(["build", "--release", "--locked", "--target-dir", "target"])
                .current_dir(dir),
        )?;
        fs::rename(dir.join("target/release").join(&name), dir.join(&name))?;
        Ok(fs::remove_dir_all(dir.join("target"))?)
    })?;
    Ok(dir.join(name))
}

fn build_node(script: &str) -> Result<Driver> {
    let node = Node::locate()?;
    let dir = cached_build("peers/node", |dir| node.npm(dir, &["install"]).map(drop))?;
    Ok(Driver::of_script(node.program, dir.join(script)))
}

fn build_python(script: &str) -> Result<Driver> {
    let dir = cached_build("peers/python", |dir| {
        let mut pip = Python::empty(&dir.join("venv"))?.pip();
        shell::run(pip.args(["-r", "requirements.txt"]).current_dir(dir))
    })?;
    Ok(Driver::of_script(Python::of(&dir.join("venv")).program, dir.join(script)))
}

/// Copies a directory of the checkout into the cache and runs `build` there, once for each
/// version of its files.
fn cached_build(source: &str, build: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let files = sources(&shell::root().join(source), Path::new(""))?;
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    let dir = cache_dir()?.join(format!("{source}-{:016x}", hasher.finish()));
    install_once(&dir, || {
        eprintln!("Building {source} in {}", dir.display());
        for (name, contents) in &files {
            let file = dir.join(name);
            fs::create_dir_all(file.parent().unwrap_or(&dir))?;
            fs::write(file, contents)?;
        }
        build(&dir)
    })?;
    Ok(dir)
}

fn sources(base: &Path, dir: &Path) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(base.join(dir))? {
        let entry = entry?;
        let name = dir.join(entry.file_name());
        if entry.file_type()?.is_file() {
            files.push((name, fs::read(entry.path())?));
        } else if entry.file_name() == "src" || entry.file_name() == "candidate" {
            files.extend(sources(base, &name)?);
        }
    }
    files.sort();
    Ok(files)
}
