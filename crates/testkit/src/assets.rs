//! Finds or fetches kube-apiserver, etcd and kubectl.

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha512};
use std::env::{self, consts};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The version fetched from conda-forge unless another is asked for.
pub const KUBERNETES_VERSION: &str = "1.34.3";

const PROGRAMS: [&str; 3] = ["kube-apiserver", "etcd", "kubectl"];
const ARCHIVES: &str = include_str!("archives.txt");
/// conda-forge's etcd is too old for what current clusters do, so one is built from these.
const ETCD_MODULE: [(&str, &str); 2] =
    [("go.mod", include_str!("../etcd/go.mod")), ("go.sum", include_str!("../etcd/go.sum"))];
/// conda-forge has no server this new, so one is built from these.
const NEWEST_MINOR: &str = "37";
const NEWEST_VERSION: &str = "1.37.3";
const NEWEST_MODULE: [(&str, &str); 2] = [
    ("go.mod", include_str!("../apiserver/go.mod")),
    ("go.sum", include_str!("../apiserver/go.sum")),
];
const OLD_ETCD_WARNING: &str = "\
*** WARNING: THIS RUN USES AN OLD ETCD. ***
*** The API server then has no streaming lists and no consistent reads from its cache, ***
*** unlike any current cluster. Faults may stay hidden, and timings do not carry over. ***";

/// A directory that holds kube-apiserver, etcd and kubectl.
#[derive(Clone, Debug)]
pub struct Assets {
    dir: PathBuf,
}

impl Assets {
    /// Takes `KUBEBUILDER_ASSETS` if it is set, else a server with a current etcd, else
    /// conda-forge's with its old one. `KUBE_VIGIL_ETCD=current` or `old` insists on one of them.
    pub fn locate() -> Result<Self> {
        static FOUND: OnceLock<Assets> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Ok(found.clone());
        }
        let wanted = env::var("KUBE_VIGIL_ETCD").unwrap_or_default();
        let given = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty());
        let assets = match (given, &*wanted) {
            (Some(dir), "" | "current" | "old") => {
                Self::at(dir).context("KUBEBUILDER_ASSETS is set")?
            }
            (None, "current") => Self::with_current_etcd()?,
            (None, "old") => Self::from_conda(KUBERNETES_VERSION)?,
            (None, "") => Self::with_current_etcd().or_else(|cause| {
                eprintln!("No current etcd can be had: {cause:#}");
                Self::from_conda(KUBERNETES_VERSION).with_context(|| {
                    format!("no server binaries: set KUBEBUILDER_ASSETS to a directory with {PROGRAMS:?}")
                })
            })?,
            _ => bail!("KUBE_VIGIL_ETCD is {wanted:?}: write current or old"),
        };
        match (assets.has_current_etcd()?, &*wanted) {
            (true, "old") | (false, "current") => {
                bail!(
                    "KUBE_VIGIL_ETCD is {wanted}, but the etcd in {} is not",
                    assets.dir.display()
                )
            }
            (false, "") => eprintln!("{OLD_ETCD_WARNING}"),
            _ => {}
        }
        Ok(FOUND.get_or_init(|| assets).clone())
    }

    /// conda-forge's Kubernetes with an etcd built from its Go module, else Kubernetes' archive.
    fn with_current_etcd() -> Result<Self> {
        Self::from_conda_and_go().or_else(|built| {
            let (sha512, url) = archive_for(consts::OS, consts::ARCH)?;
            let dir = cache_dir()?.join(format!("archive-{}", &sha512[..12]));
            Self::from_archive(url, sha512, &dir)
                .with_context(|| format!("conda-forge and Go: {built:#}; Kubernetes' archive"))
        })
    }

    fn from_conda_and_go() -> Result<Self> {
        let stock = Self::from_conda(KUBERNETES_VERSION)?;
        let name = format!("{KUBERNETES_VERSION}-etcd");
        stock.with_built("etcd", &name, ETCD_MODULE, &["go.etcd.io/etcd/server/v3"])
    }

    /// The newest Kubernetes that the tests know, on a current etcd.
    pub fn newest() -> Result<Self> {
        let facts = [
            format!("gitVersion=v{NEWEST_VERSION}"),
            "gitMajor=1".into(),
            format!("gitMinor={NEWEST_MINOR}"),
        ];
        let flags = facts.map(|fact| format!("-X k8s.io/component-base/version.{fact}")).join(" ");
        let args = ["-ldflags", &flags, "k8s.io/kubernetes/cmd/kube-apiserver"];
        Self::with_current_etcd()?.with_built(
            "kube-apiserver",
            NEWEST_VERSION,
            NEWEST_MODULE,
            &args,
        )
    }

    /// These programs, but for one that is built from a Go module, in a directory of the cache.
    fn with_built(
        &self,
        program: &str,
        name: &str,
        module: [(&str, &str); 2],
        args: &[&str],
    ) -> Result<Self> {
        let digest = hex(&Sha512::digest(module[0].1)[..6]);
        let assets = Self { dir: cache_dir()?.join(format!("{name}-{digest}")) };
        install_once(&assets.dir, || {
            eprintln!("Building {program} in {}", assets.dir.display());
            fs::create_dir(&assets.dir)?;
            for (name, contents) in module {
                fs::write(assets.dir.join(name), contents)?;
            }
            let mut build = go()?;
            build.args(["build", "-buildvcs=false", "-o"]).arg(assets.program(program));
            output_of(build.args(args).current_dir(&assets.dir))?;
            for name in PROGRAMS.into_iter().filter(|name| *name != program) {
                fs::copy(self.program(name), assets.program(name))?;
            }
            Ok(())
        })?;
        Ok(assets)
    }

    /// Whether the API server trusts this etcd's progress notifications. Without them it has
    /// neither streaming lists nor consistent reads from its watch cache.
    pub fn has_current_etcd(&self) -> Result<bool> {
        let text = output_of(Command::new(self.program("etcd")).arg("--version"))?;
        let version = text.split_whitespace().nth(2).unwrap_or_default();
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        ensure!(numbers.len() >= 2, "cannot read etcd's version from {text:?}");
        Ok(numbers >= vec![3, 5, 13] || (vec![3, 4, 31]..vec![3, 5]).contains(&numbers))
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
            let found = hex(&Sha512::digest(&download.stdout));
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

/// The Go tool, from conda-forge if none is installed. It needs no C compiler.
pub fn go() -> Result<Command> {
    let mut go = Command::new(match find_program("go") {
        Some(go) => go,
        None => conda_environment("go", &["go-nocgo>=1.26"])?.join("go"),
    });
    go.env("CGO_ENABLED", "0");
    Ok(go)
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
        output_of(create.arg(&prefix).args(packages)).map(drop)
    })?;
    Ok(prefix.join(if cfg!(windows) { "Library/bin" } else { "bin" }))
}

/// Runs a command that must succeed.
pub(crate) fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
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
