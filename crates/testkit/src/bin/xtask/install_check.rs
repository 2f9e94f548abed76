//! `cargo xtask install-check`: what a new user does, outside the checkout.

use crate::outside::{
    K8S_OPENAPI, SMALLEST, cargo_in, crates_of, first_rust_program, new_crate, sees_pods, snapshot,
    target_dir,
};
use crate::shell::{self, executable};
use crate::without_rust::PYTHON_APPLICATION;
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use testkit::{Assets, ControlPlane, Python, Scratch};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Dependencies of the command or the tests that a user of the library must not have to build.
const NOT_IN_LIBRARY: [&str; 7] = [
    "clap",
    "clap_complete",
    "indicatif",
    "rcgen",
    "tracing-subscriber",
    "kube-runtime",
    "testkit",
];

/// What the smallest build leaves out.
const NOT_IN_SMALLEST: [&str; 3] = ["redb", "zstd-sys", "aws-lc-sys"];

/// A program on `kube` with its default features. It never calls the library that it has added.
const KUBE_PROGRAM: &str = r#"
use k8s_openapi::api::core::v1::Pod;

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    let pods = kube::Api::<Pod>::namespaced(kube::Client::try_default().await?, "default");
    loop {
        for pod in pods.list(&Default::default()).await? {
            println!("{:?}", pod.metadata.name);
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}
"#;

#[derive(Args)]
pub struct Options {
    /// Also install from the crates that `cargo package --workspace` builds, beside kube, and by
    /// pip from git
    #[arg(long)]
    pub packaged: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    Assets::locate()?;
    let scratch = Scratch::new()?;
    let repository = snapshot(&scratch)?;
    let url = format!("file://{}", repository.display());

    let mut commands =
        vec![("git", install(&scratch, &["--locked", "--git", &url, "kubectl-vigil"])?)];
    let mut library = format!("{{ git = {} }}", json!(url));
    let mut patches = Vec::new();
    if options.packaged {
        let crates = package(&scratch, &repository)?;
        let unpacked = |name: &str| crates.join(format!("{name}-{VERSION}"));
        // The crates are not published, so each must be told where the others are.
        for name in ["kube-vigil", "kube-vigil-proto"] {
            patches.push(format!("--config=patch.crates-io.{name}.path={}", json!(unpacked(name))));
        }
        let source = format!("--path={}", unpacked("kubectl-vigil").display());
        commands.push((
            "the packaged crates",
            install(&scratch, &[&source, &patches[0], &patches[1]])?,
        ));
        library = json!(VERSION).to_string();
    }
    let example = build_readme_example(&scratch, &repository, &library, &patches)?;
    let plane = ControlPlane::private(&[]).await;
    for (source, program) in commands {
        let mut watch = plane.command(program, &plane.kubeconfig());
        sees_pods(&plane, watch.args(["watch", "pods", "-n", "default", "-o", "json"])).await?;
        println!("ok: the command installed from {source} watches a real server");
    }
    sees_pods(&plane, &mut plane.command(example, &plane.kubeconfig())).await?;
    println!("ok: the README's example watches a real server from a new crate");
    if options.packaged {
        let dependencies = [&format!("kube-vigil = {library}"), K8S_OPENAPI, r#"kube = "5""#];
        let beside_kube = new_crate(&scratch, "beside-kube", &dependencies, KUBE_PROGRAM)?;
        let beside_kube = build(&beside_kube, "beside-kube", &patches)?;
        sees_pods(&plane, &mut plane.command(beside_kube, &plane.kubeconfig())).await?;
        println!("ok: a program on kube's default features still works with the library added");

        let python = Python::empty(&scratch.fresh("python"))?;
        shell::run(python.pip().arg(format!("git+{url}")).env("CARGO_TARGET_DIR", target_dir()))?;
        let mut application = plane.command(&python.program, &plane.kubeconfig());
        sees_pods(&plane, application.args(PYTHON_APPLICATION)).await?;
        println!("ok: the Python module that pip has installed from git watches a real server");
    }
    crate::without_rust::check(&plane, &scratch).await
}

fn install(scratch: &Scratch, source: &[&str]) -> Result<PathBuf> {
    let prefix = scratch.fresh("installed");
    shell::run(
        cargo_in(scratch.path())
            .args(["install", "--quiet", "--debug", "--root"])
            .arg(&prefix)
            .args(source),
    )?;
    Ok(prefix.join("bin").join(executable("kubectl-vigil")))
}

/// Packages the published crates, and returns the directory that they are unpacked in.
fn package(scratch: &Scratch, repository: &Path) -> Result<PathBuf> {
    // Installing them verifies them.
    let published = ["kube-vigil-proto", "kube-vigil", "kubectl-vigil"];
    let packages = published.map(|name| format!("--package={name}"));
    shell::run(cargo_in(repository).args(["package", "--no-verify", "--quiet"]).args(packages))?;
    let crates = scratch.fresh("crates");
    fs::create_dir(&crates)?;
    for name in published {
        let archive = target_dir().join(format!("package/{name}-{VERSION}.crate"));
        shell::run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&crates))?;
    }
    Ok(crates)
}

fn build_readme_example(
    scratch: &Scratch,
    repository: &Path,
    library: &str,
    patches: &[String],
) -> Result<PathBuf> {
    let readme =
        fs::read_to_string(repository.join("README.md")).context("cannot read README.md")?;
    let program = first_rust_program(&readme).context("README.md has no Rust example")?;
    let dependencies = [&format!("kube-vigil = {library}"), K8S_OPENAPI];
    let dir = new_crate(scratch, "readme-example", &dependencies, program)?;

    let smallest = format!(
        "kube-vigil = {{ path = {}, {SMALLEST} }}",
        json!(repository.join("crates/kube-vigil"))
    );
    let smallest = new_crate(scratch, "smallest", &[&smallest], "")?;
    for (dir, unwanted) in [(&dir, &NOT_IN_LIBRARY[..]), (&smallest, &NOT_IN_SMALLEST)] {
        let mut crates = crates_of(cargo_in(dir).args(patches))?;
        crates.retain(|(name, _)| unwanted.contains(&name.as_str()));
        ensure!(crates.is_empty(), "in {}, the library depends on {crates:?}", dir.display());
    }
    println!(
        "ok: the library has none of the command's dependencies, and its features leave out more"
    );

    build(&dir, "readme-example", patches)
}

fn build(dir: &Path, name: &str, patches: &[String]) -> Result<PathBuf> {
    shell::run(cargo_in(dir).args(["build", "--quiet"]).args(patches))?;
    Ok(target_dir().join("debug").join(executable(name)))
}
