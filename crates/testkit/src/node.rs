//! Node.js, and the npm package in `node/`.

use crate::{conda_environment, find_program};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::env::consts::{ARCH, EXE_SUFFIX, OS};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// A Node.js that runs TypeScript as it is.
pub struct Node {
    pub program: PathBuf,
}

impl Node {
    /// Takes the one on PATH, or else fetches one from conda-forge.
    pub fn locate() -> Result<Self> {
        let program = match find_program("node").filter(|node| is_recent(node)) {
            Some(node) => node,
            None => conda_environment("nodejs", &["nodejs>=22.19"])
                .context("no Node.js 22.19 or later")?
                .join("node"),
        };
        Ok(Self { program })
    }

    /// PATH with this Node.js first, since npm and its programs run on the first `node` there.
    pub fn path(&self) -> Result<OsString> {
        let path = env::var_os("PATH").unwrap_or_default();
        let own = self.program.parent().map(PathBuf::from);
        Ok(env::join_paths(own.into_iter().chain(env::split_paths(&path)))?)
    }

    /// Runs npm in `dir`, and gives its output.
    pub fn npm(&self, dir: &Path, args: &[&str]) -> Result<String> {
        let mut npm = Command::new(if cfg!(windows) { "npm.cmd" } else { "npm" });
        npm.args(["--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]).args(args);
        let output =
            npm.env("PATH", self.path()?).current_dir(dir).output().context("cannot run npm")?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "`npm {}` failed:\n{stdout}{stderr}", args.join(" "));
        Ok(stdout.into_owned())
    }

    /// Compiles `node/`, and gives it this addon. The programs inside it can then import
    /// `kube-vigil`. Gives its directory.
    pub fn build_package(&self, addon: &Path) -> Result<PathBuf> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
        let dir = root.context("testkit lies in crates/")?.join("node");
        self.npm(&dir, &["install", "--no-package-lock", "--prefer-offline"])?;
        self.npm(&dir, &["exec", "--", "tsc"])?;
        let platform = NpmPlatform::of_this_build();
        platform.write_package(&dir.join("node_modules").join(platform.package()), addon, None)?;
        Ok(dir)
    }
}

/// A system as npm names it. Each has a package of its own, with the addon and the command.
#[derive(Clone, Copy)]
pub struct NpmPlatform {
    os: &'static str,
    cpu: &'static str,
    is_musl: bool,
}

impl NpmPlatform {
    pub fn of_this_build() -> Self {
        let os = match OS {
            "macos" => "darwin",
            "windows" => "win32",
            other => other,
        };
        let cpu = match ARCH {
            "x86_64" => "x64",
            "aarch64" => "arm64",
            other => other,
        };
        Self { os, cpu, is_musl: cfg!(target_env = "musl") }
    }

    /// As `node/src/platform.ts` has it.
    pub fn package(self) -> String {
        let libc = match (self.os, self.is_musl) {
            ("linux", true) => "-musl",
            ("linux", false) => "-gnu",
            _ => "",
        };
        format!("@kube-vigil/{}-{}{libc}", self.os, self.cpu)
    }

    pub fn write_package(self, dir: &Path, addon: &Path, command: Option<&Path>) -> Result<()> {
        let mut manifest = json!({
            "name": self.package(), "version": env!("CARGO_PKG_VERSION"), "license": env!("CARGO_PKG_LICENSE"),
            "description": "The addon and the command of kube-vigil, for one platform",
            "os": [self.os], "cpu": [self.cpu],
        });
        if self.os == "linux" {
            manifest["libc"] = json!([if self.is_musl { "musl" } else { "glibc" }]);
        }
        // Writing into an addon that is loaded would crash its process.
        let _ = fs::remove_dir_all(dir);
        fs::create_dir_all(dir)?;
        fs::write(dir.join("package.json"), format!("{manifest:#}\n"))?;
        fs::copy(addon, dir.join("kube-vigil.node"))
            .with_context(|| format!("cannot copy {}", addon.display()))?;
        if let Some(command) = command {
            fs::copy(command, dir.join(format!("kubectl-vigil{EXE_SUFFIX}")))?;
        }
        Ok(())
    }
}

/// The file that cargo builds from `crates/kube-vigil-node`.
pub fn addon_file() -> String {
    format!("{}kube_vigil_node{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX)
}

fn is_recent(node: &Path) -> bool {
    let output =
        Command::new(node).arg("--version").output().map(|it| it.stdout).unwrap_or_default();
    let version = String::from_utf8_lossy(&output);
    let numbers: Vec<u32> =
        version.trim_start_matches('v').split('.').map_while(|part| part.parse().ok()).collect();
    numbers >= vec![22, 19]
}
