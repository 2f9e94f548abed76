//! Installs each artefact of `cargo xtask package` as a user with no Rust would, and watches with it.

use crate::npm_apps;
use crate::outside::sees_pods;
use crate::package::{self, Artefacts, sha256};
use crate::shell::{self, executable};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs};
use testkit::{ControlPlane, Node, Python, Scratch};

const WATCH: [&str; 6] = ["watch", "pods", "-n", "default", "-o", "json"];

/// It must be run from the directory that it is installed in.
const APPLICATION: &str = r#"
import { watch } from "kube-vigil";
for await (const event of watch("pods")) console.log(event.object?.metadata.name);
"#;

pub const PYTHON_APPLICATION: [&str; 3] =
    ["-u", "-c", "import kube_vigil\nfor event in kube_vigil.watch('pods'): print(event.object)"];

pub async fn check(plane: &ControlPlane, scratch: &Scratch) -> Result<()> {
    let options = package::Options { debug: true, base_url: None };
    let Artefacts { npm, alias, wheel, archive, krew_manifest } =
        package::build(&options, &scratch.fresh("dist"))?;
    let node = Node::locate()?;
    let has_rust =
        |dir: &PathBuf| ["cargo", "rustc"].iter().any(|name| dir.join(executable(name)).exists());
    let path = env::join_paths(env::split_paths(&node.path()?).filter(|dir| !has_rust(dir)))?;
    let user = |program: &Path| {
        let mut command = plane.command(program, &plane.kubeconfig());
        command.env("PATH", &path).current_dir(scratch.path());
        command
    };

    let project = scratch.fresh("project");
    fs::create_dir(&project)?;
    fs::write(project.join("package.json"), "{}")?;
    fs::write(project.join("app.mjs"), APPLICATION)?;
    shell::read(
        user(Path::new("npm")).current_dir(&project).args(["install", "--offline"]).args(&npm),
    )?;
    let proxied = ["--offline", "kube-vigil", "proxy", "--", "node", "app.mjs"];
    sees_pods(plane, user(Path::new("npx")).current_dir(&project).args(proxied)).await?;
    println!("ok: the npm package watches a real server, through the proxy that it brings");
    if cfg!(unix) {
        let mut wrapped = user(&project.join("node_modules/.bin/kube-vigil"));
        wrapped.args(["proxy", "--", "node", "--print", "String(process.ppid)"]);
        let started = wrapped.stdout(Stdio::piped()).spawn()?;
        let (pid, output) = (started.id(), started.wait_with_output()?);
        ensure!(
            output.stdout == format!("{pid}\n").as_bytes(),
            "a process stands between the caller and the proxy, where signals can be lost"
        );
    }
    npm_apps::check_forms(plane, scratch, &npm).await?;
    npm_apps::check_pepr(plane, scratch, &npm, &alias).await?;

    let python = Python::empty(&scratch.fresh("python"))?;
    shell::run(python.pip().args(["--no-index", "--only-binary=:all:"]).arg(wheel))?;
    let command = python.program.with_file_name(executable("kubectl-vigil"));
    sees_pods(plane, user(&command).args(WATCH)).await?;
    sees_pods(plane, user(&python.program).args(PYTHON_APPLICATION)).await?;
    println!("ok: the wheel's command and its module watch a real server");

    // What krew does with a manifest.
    let manifest: Value = fs::read_to_string(krew_manifest)?.parse()?;
    let field = |name: &str| {
        manifest["spec"]["platforms"][0][name].as_str().context("the krew manifest lacks a field")
    };
    let named = Path::new(field("uri")?.trim_start_matches("file://"));
    ensure!(
        named == archive && sha256(named)? == field("sha256")?,
        "the krew manifest does not match the archive"
    );
    let plugins = scratch.fresh("plugins");
    tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(named)?)).unpack(&plugins)?;
    ensure!(
        plugins.join(field("bin")?).is_file() && plugins.join("LICENSE").is_file(),
        "the archive lacks a file"
    );
    sees_pods(plane, user(&plane.kubectl()).env("PATH", &plugins).arg("vigil").args(WATCH)).await?;
    println!("ok: the archive's command watches a real server as a plugin of kubectl");
    Ok(())
}
