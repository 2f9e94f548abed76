//! `cargo xtask weight`: what a program that only watches pays to build, on kube and on us.

use crate::outside::{K8S_OPENAPI, SMALLEST, crates_of, new_crate, sees_pods, snapshot};
use crate::shell::{self, executable};
use anyhow::Result;
use serde_json::json;
use std::fs;
use std::time::Instant;
use testkit::{Assets, ControlPlane, Scratch};

const ON_KUBE: &str = r#"
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{WatchStreamExt, watcher};

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    let pods = kube::Api::<Pod>::namespaced(kube::Client::try_default().await?, "default");
    let pods = watcher(pods, Default::default()).applied_objects();
    pods.for_each(async |pod| println!("{:?}", pod.map(|pod| pod.metadata.name))).await;
    Ok(())
}
"#;

const ON_US: &str = r#"
#[tokio::main]
async fn main() -> kube_vigil::Result<()> {
    // This panics if rustls has two providers.
    #[allow(deprecated)]
    let _ = rustls::ClientConfig::builder();
    let pods = kube_vigil::ApiKind::namespaced("v1", "Pod", "pods");
    let mut watch = kube_vigil::Client::infer().await?.dynamic(pods).in_namespace("default").watch();
    while let Some(event) = watch.next().await {
        println!("{:?}", event?);
    }
    Ok(())
}
"#;

const RUSTLS: &str = r#"rustls = { version = "0.23", default-features = false }"#;

pub async fn run() -> Result<()> {
    Assets::locate()?;
    let scratch = Scratch::new()?;
    let source = format!("git = {}", json!(format!("file://{}", snapshot(&scratch)?.display())));
    let usual = format!("kube-vigil = {{ {source} }}\n{RUSTLS}\n{K8S_OPENAPI}");
    let smallest = format!("kube-vigil = {{ {source}, {SMALLEST} }}\n{RUSTLS}");
    let kube = format!(
        "kube = {{ version = \"5\", features = [\"runtime\"] }}\nfutures-util = \"0.3\"\n{K8S_OPENAPI}"
    );

    let (mut rows, mut programs) = (Vec::new(), Vec::new());
    for (title, dependencies, program) in [
        ("kube with its runtime", kube, ON_KUBE),
        ("Only the feature `ring`", smallest, ON_US),
        ("Default features", usual, ON_US),
    ] {
        eprintln!("Building: {title}");
        let dir = new_crate(&scratch, "watcher", &[&dependencies], program)?;
        let cargo = || {
            let mut cargo = shell::cargo();
            cargo.current_dir(&dir).env("CARGO_TARGET_DIR", dir.join("target"));
            cargo
        };
        // This downloads the crates too, so that the time is that of the build alone.
        let crates = crates_of(&mut cargo())?.len() - 1;
        let started = Instant::now();
        shell::run(cargo().args(["build", "--quiet"]))?;
        rows.push(format!("| {title} | {crates} | {} s |", started.elapsed().as_secs()));

        let kept = dir.join(executable("watcher"));
        fs::rename(dir.join("target/debug").join(executable("watcher")), &kept)?;
        fs::remove_dir_all(dir.join("target"))?;
        programs.push(kept);
    }
    let plane = ControlPlane::private(&[]).await;
    for program in programs {
        sees_pods(&plane, &mut plane.command(program, &plane.kubeconfig())).await?;
    }
    println!("| Dependencies | Crates | Cold debug build |\n|---|--:|--:|\n{}", rows.join("\n"));
    Ok(())
}
