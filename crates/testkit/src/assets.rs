//! Finds or fetches kube-apiserver, etcd and kubectl.

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha512};
use std::env::{self, consts};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The version fetched from conda-forge unless another is asked for.
pub const KUBERNETES_VERSION: &str = "1.34.3";

const PROGRAMS: [&str; 3] = ["kube-apiserver", "etcd", "kubectl"];
const ARCHIVES: &str = include_str!("archives.txt");

/// A directory that holds kube-apiserver, etcd and kubectl.
#[derive(Clone, Debug)]
pub struct Assets {
    dir: PathBuf,
}

impl Assets {
    /// Takes `KUBEBUILDER_ASSETS` if it is set, else conda-forge's packages, else Kubernetes' archive.
    pub fn locate() -> Result<Self> {
        if let Some(dir) = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty()) {
            return Self::at(dir).context("KUBEBUILDER_ASSETS is set");
        }
        Self::from_conda(KUBERNETES_VERSION).or_else(|conda| {
            let (sha512, url) = archive_for(consts::OS, consts::ARCH)?;
            Self::from_archive(url, sha512, &cache_dir()?.join(format!("archive-{}", &sha512[..12]))).with_context(|| {
                format!("no server binaries: set KUBEBUILDER_ASSETS to a directory with {PROGRAMS:?}. conda-forge: {conda:#}")
            })
        })
    }

    pub fn at(dir: impl AsRef<Path>) -> Result<Self> {
        let assets = Self { dir: std::path::absolute(dir)? };
        for name in PROGRAMS {
            ensure!(assets.program(name).is_file(), "{} holds no {name}", assets.dir.display());
        }
        Ok(assets)
    }

    pub fn from_conda(version: &str) -> Result<Self> {
        let packages = [
            &format!("kubernetes-server={version}"),
            &format!("kubernetes-client={version}"),
            "etcd",
        ];
        Self::at(conda_environment(&format!("kubernetes-{version}"), &packages)?)
    }

    /// Downloads a `.tar.gz`, checks it, and unpacks the three programs into `dir`.
    pub fn from_archive(url: &str, sha512: &str, dir: &Path) -> Result<Self> {
        install_once(dir, || {
            eprintln!("Downloading {url}");
            let mut curl = Command::new("curl");
            curl.args([
                "--fail",
                "--silent",
                "--show-error",
                "--location",
                "--connect-timeout",
                "30",
            ]);
            let download =
                curl.args(["--noproxy", "127.0.0.1", url]).output().context("cannot run curl")?;
            ensure!(
                download.status.success(),
                "cannot download {url}: {}",
                String::from_utf8_lossy(&download.stderr)
            );
            let found: String =
                Sha512::digest(&download.stdout).iter().map(|byte| format!("{byte:02x}")).collect();
            ensure!(found == sha512, "{url} has the SHA-512 {found}, not {sha512}");
            unpack(&download.stdout, dir)?;
            Self::at(dir).map(drop)
        })?;
        Self::at(dir)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}{}", consts::EXE_SUFFIX))
    }
}

/// kube-vigil's directory in the user's cache.
pub fn cache_dir() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let base = variable("XDG_CACHE_HOME")
        .or_else(|| variable("LOCALAPPDATA"))
        .or_else(|| Some(env::home_dir()?.join(in_home)));
    Ok(base.context("no cache directory: set XDG_CACHE_HOME")?.join("kube-vigil"))
}

/// Looks on `PATH`, then where Debian puts daemons.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into()]);
    dirs.map(|dir| dir.join(format!("{name}{}", consts::EXE_SUFFIX))).find(|file| file.is_file())
}

/// Lets `install` create `dir`, unless it did so before. Other processes wait for it, and an
/// interrupted attempt starts over.
pub fn install_once(dir: &Path, install: impl FnOnce() -> Result<()>) -> Result<()> {
    let marker = dir.join(".complete");
    fs::create_dir_all(dir.parent().context("cannot install into the root directory")?)?;
    let lock = File::create(dir.with_added_extension("lock"))?;
    lock.lock()?;
    if !marker.exists() {
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        install()?;
        fs::write(marker, "")?;
    }
    Ok(())
}

/// Installs conda-forge packages into the cache, and returns the directory of their programs.
pub fn conda_environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = cache_dir()?.join(name);
    install_once(&prefix, || {
        let tool = ["micromamba", "mamba", "conda"].into_iter().find_map(find_program);
        let tool = tool.context("none of micromamba, mamba and conda is on PATH")?;
        eprintln!("Installing {} into {}", packages.join(", "), prefix.display());
        let mut create = Command::new(&tool);
        create.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ]);
        let output = create.arg(&prefix).args(packages).output()?;
        ensure!(
            output.status.success(),
            "{} failed: {}",
            tool.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    })?;
    Ok(prefix.join(if cfg!(windows) { "Library/bin" } else { "bin" }))
}

fn archive_for(os: &str, arch: &str) -> Result<(&'static str, &'static str)> {
    let platform = format!("{os}-{arch}")
        .replace("macos", "darwin")
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64");
    match ARCHIVES
        .lines()
        .find(|line| line.ends_with(&format!("-{platform}.tar.gz")))
        .and_then(|line| line.split_once("  "))
    {
        Some(archive) => Ok(archive),
        None => bail!("Kubernetes has no server binaries for {platform}: set KUBEBUILDER_ASSETS"),
    }
}

fn unpack(archive: &[u8], dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let stem = entry.path()?.file_stem().unwrap_or_default().to_owned();
        if entry.header().entry_type().is_file()
            && let Some(name) = PROGRAMS.into_iter().find(|name| stem == *name)
        {
            entry.unpack(dir.join(format!("{name}{}", consts::EXE_SUFFIX)))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_platform_has_its_own_archive() {
        for (os, arch, name) in
            [("linux", "x86_64", "linux-amd64"), ("macos", "aarch64", "darwin-arm64")]
        {
            let (sha512, url) = archive_for(os, arch).unwrap();
            assert_eq!(sha512.len(), 128);
            assert!(url.starts_with("https://") && url.contains(name), "{url}");
        }
        assert!(
            archive_for("linux", "riscv64").unwrap_err().to_string().contains("KUBEBUILDER_ASSETS")
        );
    }
}
