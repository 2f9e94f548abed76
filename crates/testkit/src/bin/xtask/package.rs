//! `cargo xtask package`: what a user can install without Rust, for this machine's platform.

use crate::shell::{self, executable, root};
use anyhow::{Context, Result};
use clap::Args;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use testkit::{Node, NpmPlatform, PROGRAMS, Python, Scratch, copy_stripped};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Args, Default)]
pub struct Options {
    /// Package debug builds, which is quicker
    #[arg(long)]
    pub debug: bool,
    /// Where the archive will be served, for the krew manifest [default: its directory, as a file URL]
    #[arg(long, value_name = "URL")]
    pub base_url: Option<String>,
}

pub struct Artefacts {
    /// The package `kube-vigil`, and this platform's.
    pub npm: [PathBuf; 2],
    /// The stand-in for kubernetes-fluent-client.
    pub alias: PathBuf,
    pub wheel: PathBuf,
    pub archive: PathBuf,
    pub krew_manifest: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    let dist = root().join("target/dist");
    let Artefacts { npm, alias, wheel, archive, krew_manifest } = build(options, &dist)?;
    for file in npm.into_iter().chain([alias, wheel, archive, krew_manifest]) {
        println!("{}", file.display());
    }
    Ok(())
}

/// Replaces all that `dist` holds.
pub fn build(options: &Options, dist: &Path) -> Result<Artefacts> {
    let _ = fs::remove_dir_all(dist);
    fs::create_dir_all(dist)?;
    let (scratch, built) = (Scratch::new()?, shell::build_addon(!options.debug)?);
    let programs = scratch.fresh("programs");
    fs::create_dir(&programs)?;
    for name in PROGRAMS.map(executable) {
        copy_stripped(&built.with_file_name(&name), &programs.join(&name))?;
    }
    let addon = scratch.fresh("addon");
    copy_stripped(&built, &addon)?;

    let npm = pack_npm(&scratch, &addon, &programs.join(executable(PROGRAMS[0])), dist)?;
    // In a directory of its own, so that `npm install *.tgz` leaves it out.
    let alias = crate::fluent_alias::pack(&scratch, &dist.join("alias"))?;
    let archive = write_archive(&programs, dist)?;
    let base_url = options.base_url.clone().unwrap_or(format!("file://{}", dist.display()));
    let krew_manifest = describe_archive(&archive, &base_url)?;
    let wheel =
        Python::build_wheel(built.parent().context("the addon lies in a directory")?, dist)?;
    Ok(Artefacts { npm, alias, wheel, archive, krew_manifest })
}

pub fn sha256(file: &Path) -> Result<String> {
    Ok(testkit::hex(&Sha256::digest(fs::read(file)?)))
}

fn pack_npm(scratch: &Scratch, addon: &Path, command: &Path, dist: &Path) -> Result<[PathBuf; 2]> {
    let node = Node::locate()?;
    let source = node.build_package(addon)?;
    let (main, platform) = (scratch.fresh("main"), scratch.fresh("platform"));
    let output = main.join("dist").display().to_string();
    node.npm(&source, &["exec", "--", "tsc", "--outDir", &output])?;
    let mut manifest: Value = fs::read_to_string(source.join("package.json"))?.parse()?;
    // npm checks an optional peer's version, and never asks a registry for it.
    let addon_package = NpmPlatform::of_this_build().package();
    manifest["peerDependencies"][&addon_package] = json!(VERSION);
    manifest["peerDependenciesMeta"][&addon_package] = json!({"optional": true});
    manifest.as_object_mut().context("package.json holds no object")?.remove("devDependencies");
    fs::write(main.join("package.json"), format!("{manifest:#}\n"))?;
    fs::copy(source.join("addon.d.ts"), main.join("addon.d.ts"))?;
    fs::copy(root().join("docs/guides/node.md"), main.join("README.md"))?;
    NpmPlatform::of_this_build().write_package(&platform, addon, Some(command))?;

    Ok([npm_pack(&main, dist)?, npm_pack(&platform, dist)?])
}

pub fn npm_pack(package: &Path, dist: &Path) -> Result<PathBuf> {
    fs::copy(root().join("LICENSE"), package.join("LICENSE"))?;
    fs::create_dir_all(dist)?;
    let args = ["pack", "--pack-destination", &dist.display().to_string()];
    Ok(dist.join(Node::locate()?.npm(package, &args)?.trim()))
}

/// As krew and Go name them.
fn os_and_arch() -> (&'static str, &'static str) {
    let arch = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    (if OS == "macos" { "darwin" } else { OS }, arch)
}

fn write_archive(programs: &Path, dist: &Path) -> Result<PathBuf> {
    let ((os, arch), libc) = (os_and_arch(), if cfg!(target_env = "musl") { "-musl" } else { "" });
    let path = dist.join(format!("kubectl-vigil-{VERSION}-{os}-{arch}{libc}.tar.gz"));
    let mut archive =
        tar::Builder::new(GzEncoder::new(File::create(&path)?, Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);
    for name in PROGRAMS.map(executable) {
        archive.append_path_with_name(programs.join(&name), &name)?;
    }
    archive.append_path_with_name(root().join("LICENSE"), "LICENSE")?;
    archive.into_inner()?.finish()?;
    Ok(path)
}

/// Writes the archive's checksum and its krew manifest, and gives the manifest's path.
fn describe_archive(archive: &Path, base_url: &str) -> Result<PathBuf> {
    let (name, sum) =
        (archive.file_name().unwrap_or_default().display().to_string(), sha256(archive)?);
    fs::write(archive.with_added_extension("sha256"), format!("{sum}  {name}\n"))?;
    let (os, arch) = os_and_arch();
    let platform = json!({
        "selector": {"matchLabels": {"os": os, "arch": arch}},
        "uri": format!("{}/{name}", base_url.trim_end_matches('/')),
        "sha256": sum,
        "bin": executable(PROGRAMS[0]),
    });
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin",
        "metadata": {"name": "vigil"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Watch, wait and follow logs, never silently stale",
            "platforms": [platform],
        },
    });
    // JSON is YAML too.
    let path = archive.with_file_name("vigil.yaml");
    fs::write(&path, format!("{manifest:#}\n"))?;
    Ok(path)
}
