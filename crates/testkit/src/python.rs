//! Python, and the package in `python/`.

use crate::assets::output_of;
use crate::{Scratch, cache_dir, conda_environment, install_once};
use anyhow::{Context, Result};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX, OS};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const PYTEST: &str = "pytest==9.2.0";
const HATCHLING: &str = "hatchling==1.33.0";

/// The programs of the command.
pub const PROGRAMS: [&str; 2] = ["kubectl-vigil", "kubectl_complete-vigil"];

/// A virtual environment in the user's cache.
pub struct Python {
    pub program: PathBuf,
}

impl Python {
    /// The one on PATH, with the newest clients that the drop-ins stand in for.
    pub fn current() -> Result<Self> {
        let packages =
            ["kubernetes==37.0.3", "kubernetes_asyncio==37.3.0", "gevent==26.9.0", PYTEST];
        Self::with(system_python(), &packages)
    }

    /// The oldest that we support, with the oldest clients.
    pub fn oldest() -> Result<Self> {
        let base = conda_environment("python-3.10", &["python=3.10"])?.join("python");
        Self::with(&base, &["kubernetes==32.0.1", "kubernetes_asyncio==32.3.2", PYTEST])
    }

    fn with(base: &Path, packages: &[&str]) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        (base, packages).hash(&mut hasher);
        let dir = cache_dir()?.join(format!("venv-{:016x}", hasher.finish()));
        let python = Self::of(&dir);
        install_once(&dir, || Self::create(base, &dir)?.pip_install(packages))?;
        Ok(python)
    }

    /// A new, empty one.
    pub fn empty(dir: &Path) -> Result<Self> {
        Self::create(system_python(), dir)
    }

    fn create(base: &Path, dir: &Path) -> Result<Self> {
        output_of(Command::new(base).args(["-m", "venv"]).arg(dir))?;
        Ok(Self::of(dir))
    }

    /// The one that is in this directory.
    pub fn of(dir: &Path) -> Self {
        Self { program: dir.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" }) }
    }

    pub fn pip(&self) -> Command {
        let mut pip = Command::new(&self.program);
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
        pip
    }

    fn pip_install(&self, packages: &[&str]) -> Result<()> {
        output_of(self.pip().args(packages)).map(drop)
    }

    /// Packs what cargo has built in `built` into a wheel in `dist`.
    pub fn build_wheel(built: &Path, dist: &Path) -> Result<PathBuf> {
        let scratch = Scratch::new()?;
        let module = format!("{DLL_PREFIX}kube_vigil_python{DLL_SUFFIX}");
        for name in PROGRAMS.map(|it| format!("{it}{EXE_SUFFIX}")).iter().chain([&module]) {
            copy_stripped(&built.join(name), &scratch.path().join(name))?;
        }
        let mut hatchling = Command::new(Self::with(system_python(), &[HATCHLING])?.program);
        hatchling
            .args(["-B", "-m", "hatchling", "build", "--target=wheel", "--directory"])
            .arg(dist);
        hatchling.env("KUBE_VIGIL_BUILT", scratch.path());
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
        output_of(hatchling.current_dir(root.context("testkit lies in crates/")?))?;
        let mut files = fs::read_dir(dist)?.flatten().map(|entry| entry.path());
        files.find(|it| it.extension().is_some_and(|it| it == "whl")).context("there is no wheel")
    }

    /// Builds that wheel and installs it beside `built`. Gives the directory, for PYTHONPATH.
    pub fn install_wheel(built: &Path) -> Result<PathBuf> {
        let (scratch, dir) = (Scratch::new()?, built.join("python"));
        let wheel = Self::build_wheel(built, scratch.path())?;
        let _ = fs::remove_dir_all(&dir);
        output_of(Self::current()?.pip().arg("--target").arg(&dir).arg(wheel))?;
        Ok(dir)
    }
}

fn system_python() -> &'static Path {
    Path::new(if cfg!(windows) { "python" } else { "python3" })
}

/// Copies a program or a library without its symbols.
pub fn copy_stripped(from: &Path, to: &Path) -> Result<()> {
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    match OS {
        // The symbols are in a file of their own.
        "windows" => Ok(()),
        "macos" => output_of(Command::new("strip").arg("-x").arg(to)).map(drop),
        _ => output_of(Command::new("strip").arg(to)).map(drop),
    }
}
