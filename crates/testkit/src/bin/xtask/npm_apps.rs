//! Installs the npm tarballs into the applications in `node/apps`, and runs those.

use crate::outside::sees_pods;
use crate::shell::root;
use anyhow::Result;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use testkit::{ControlPlane, Node, Scratch};

pub async fn check_forms(
    plane: &ControlPlane,
    scratch: &Scratch,
    tarballs: &[PathBuf],
) -> Result<()> {
    let (node, app) = (Node::locate()?, copy_app(scratch, "forms")?);
    node.npm(&app, &["install", "--prefer-offline"])?;
    install(&node, &app, tarballs)?;
    // esbuild runs only if its own optional package has come through the second install.
    node.npm(&app, &["run", "build"])?;
    for program in ["main.mts", "commonjs/main.js", "bundle.mjs", "bundle.cjs"] {
        let mut command = plane.command(&node.program, &plane.kubeconfig());
        sees_pods(plane, command.arg(app.join(program))).await?;
    }
    println!("ok: an application works as ESM, as CommonJS from strict TypeScript 5, and bundled");
    Ok(())
}

pub async fn check_pepr(
    plane: &ControlPlane,
    scratch: &Scratch,
    tarballs: &[PathBuf],
    alias: &Path,
) -> Result<()> {
    let (node, app, admin) = (Node::locate()?, copy_app(scratch, "pepr")?, plane.admin());
    let alias = format!("dependencies.kubernetes-fluent-client=file:{}", alias.display());
    node.npm(&app, &["pkg", "set", &alias])?;
    install(&node, &app, tarballs)?;
    admin.create("/api/v1/namespaces", &json!({"metadata": {"name": "pepr-system"}})).await;
    admin.install_kind("pepr.dev", "PeprStore").await;
    let mut command = plane.command(&node.program, &plane.kubeconfig());
    sees_pods(plane, command.arg(app.join("main.mts")).env("PEPR_WATCH_MODE", "true")).await?;
    println!("ok: Pepr, unmodified, watches through the alias");
    Ok(())
}

fn copy_app(scratch: &Scratch, name: &str) -> Result<PathBuf> {
    let app = scratch.fresh(name);
    fs::create_dir(&app)?;
    for entry in fs::read_dir(root().join("node/apps").join(name))? {
        let entry = entry?;
        fs::copy(entry.path(), app.join(entry.file_name()))?;
    }
    Ok(app)
}

fn install(node: &Node, app: &Path, tarballs: &[PathBuf]) -> Result<()> {
    let tarballs = tarballs.iter().filter_map(|tarball| tarball.to_str());
    let args = Vec::from_iter(["install", "--prefer-offline"].into_iter().chain(tarballs));
    node.npm(app, &args).map(drop)
}
