//! Has released commands write their state files, and resumes from those.

use crate::outside::cargo_in;
use crate::shell::{self, executable, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use testkit::{
    Assets, ControlPlane, Process, cache_dir, configmap, eventually, install_once, path,
};

pub async fn check(releases: &[&str]) -> Result<()> {
    Assets::locate()?;
    let ours = shell::build_command(false)?;
    for release in releases {
        let released = build(release)?;
        let plane = ControlPlane::private(&[]).await;
        check_checkpoint(&plane, &released, &ours).await?;
        println!("ok: a state file written by {release} resumes");
        check_sidecar(&plane, &released, &ours).await?;
        println!("ok: a sidecar's state file written by {release} keeps its clients");
    }
    Ok(())
}

fn build(release: &str) -> Result<PathBuf> {
    let dir = cache_dir()?.join(format!("released-{release}"));
    install_once(&dir, || {
        let mut install = cargo_in(&cache_dir()?);
        install.args(["install", "--locked", "--debug", "--quiet", "kubectl-vigil"]);
        install.args(["--git", &format!("file://{}", root().display()), "--rev", release]);
        shell::run(install.arg("--root").arg(&dir))
    })?;
    Ok(dir.join("bin").join(executable("kubectl-vigil")))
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
