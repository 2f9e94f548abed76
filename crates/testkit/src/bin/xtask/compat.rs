//! `cargo xtask compat`: what was written against the release, or by it, still works.

use crate::shell::{self, executable, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::{
    Assets, ControlPlane, Process, Scratch, cache_dir, configmap, eventually, install_once, path,
};

/// The commit whose API and files every later one must keep.
pub const RELEASED: &str = "d00242b";
const SEMVER_CHECKS: &str = "0.51.0";

pub async fn run() -> Result<()> {
    Assets::locate()?;
    check_api()?;
    println!("ok: the library's API is compatible with {RELEASED}");
    let (released, ours) = (build_released()?, shell::build_command(false)?);
    let plane = ControlPlane::private(&[]).await;
    check_checkpoint(&plane, &released, &ours).await?;
    println!("ok: a state file written by {RELEASED} resumes");
    check_sidecar(&plane, &released, &ours).await?;
    println!("ok: a sidecar's state file written by {RELEASED} keeps its clients");
    Ok(())
}

fn check_api() -> Result<()> {
    let tool = cache_dir()?.join(format!("cargo-semver-checks-{SEMVER_CHECKS}"));
    install_once(&tool, || {
        let mut install = shell::cargo();
        install.args([
            "install",
            "--locked",
            "--quiet",
            "cargo-semver-checks",
            "--version",
            SEMVER_CHECKS,
        ]);
        // It runs for seconds, so a quick build matters more.
        install.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_LTO", "off");
        shell::run(install.arg("--root").arg(&tool))
    })?;
    let mut check = Command::new(tool.join("bin").join(executable("cargo-semver-checks")));
    check.args(["semver-checks", "--package", "kube-vigil", "--all-features"]);
    shell::run(
        check.args(["--baseline-rev", RELEASED, "--release-type", "minor"]).current_dir(root()),
    )
}

fn build_released() -> Result<PathBuf> {
    let dir = cache_dir()?.join(format!("released-{RELEASED}"));
    let program = dir.join(executable("kubectl-vigil"));
    install_once(&dir, || {
        let scratch = Scratch::new()?;
        let (archive, source) = (scratch.fresh("source.tar"), scratch.fresh("source"));
        let mut export = Command::new("git");
        shell::run(
            export.args(["archive", RELEASED, "--output"]).arg(&archive).current_dir(root()),
        )?;
        tar::Archive::new(fs::File::open(archive)?).unpack(&source)?;
        // The checkout's build directory has most of the dependencies already.
        let mut install = shell::cargo();
        install.args(["install", "--locked", "--debug", "--quiet", "--no-track", "--path"]);
        install
            .arg(source.join("crates/kubectl-vigil"))
            .arg("--target-dir")
            .arg(root().join("target"));
        shell::run(install.arg("--root").arg(scratch.path()))?;
        fs::create_dir(&dir)?;
        fs::copy(scratch.path().join("bin").join(executable("kubectl-vigil")), &program)?;
        Ok(())
    })?;
    Ok(program)
}

/// The release handles three objects, and then we must give just what happened to them since.
async fn check_checkpoint(plane: &ControlPlane, released: &Path, ours: &Path) -> Result<()> {
    let admin = plane.admin();
    let namespace = admin.namespace().await;
    let (collection, state) = (path("configmaps", &namespace), plane.scratch().fresh("state"));
    for name in ["changed", "deleted", "kept"] {
        admin.create(&collection, &configmap(name, "1")).await;
    }
    let until_synced = async |program: &Path| {
        let (mut watch, log) =
            (plane.command(program, &plane.kubeconfig()), plane.scratch().fresh("log"));
        watch.args([
            "watch",
            "configmaps",
            "-n",
            &namespace,
            "--status-events",
            "-o",
            "name",
            "--state",
        ]);
        let process = Process::logged(watch.arg(&state), &log)?;
        let output = || fs::read_to_string(&log).unwrap_or_default();
        eventually("the sync", async || output().contains("SYNCED")).await;
        // Progress is saved within a second.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        drop(process);
        anyhow::Ok(output())
    };
    until_synced(released).await?;
    admin.touch(&collection, "changed").await;
    admin.delete(&collection, "deleted").await;
    let resumed = until_synced(ours).await?;
    let expected = "configmap/changed\nconfigmap/deleted\nSYNCED configmaps\n";
    ensure!(resumed == expected, "from the released state file came:\n{resumed}");
    Ok(())
}

/// A client that has read the release's kubeconfig must get through our proxy with it.
async fn check_sidecar(plane: &ControlPlane, released: &Path, ours: &Path) -> Result<()> {
    let (written, kept) = (plane.scratch().fresh("proxied"), plane.scratch().fresh("kept"));
    let serve = async |program: &Path| {
        let (mut proxy, log) =
            (plane.command(program, &plane.kubeconfig()), plane.scratch().fresh("log"));
        let process =
            Process::logged(proxy.args(["proxy", "--write-kubeconfig"]).arg(&written), &log)?;
        eventually("the proxy", async || {
            fs::read_to_string(&log).is_ok_and(|it| it.contains("serving"))
        })
        .await;
        anyhow::Ok(process)
    };
    drop(serve(released).await?);
    fs::copy(&written, &kept)?;
    let _proxy = serve(ours).await?;
    let mut kubectl = plane.command(plane.kubectl(), &kept);
    shell::read(kubectl.args(["get", "namespace", "default"]))
        .context("the released kubeconfig")
        .map(drop)
}
