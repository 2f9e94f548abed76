//! Starts a Job and learns how its pod ended, however long that takes and whatever the network does:
//! `cargo run --example ci_job -- busybox sh -c 'sleep 3600'`.

use std::process::ExitCode;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube_vigil::{
    Client, DurationExt,
    wait::{deleted, phase},
};
use serde_json::json;

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((image, command)) = arguments.split_first() else {
        eprintln!("usage: ci_job IMAGE [COMMAND...]");
        return Ok(ExitCode::from(2));
    };
    let k8s = Client::infer().await?;
    let namespace = k8s.default_namespace();

    let job = serde_json::from_value(json!({
        "metadata": {"generateName": "ci-"},
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 86400, "template": {"spec": {
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": image, "command": command}],
        }}},
    }))?;
    let job = k8s.kind::<Job>().in_namespace(namespace).create(&job).await?;
    let name = job.metadata.name.unwrap_or_default();
    println!("started {name}");

    // The pod does not exist yet, and is waited for.
    let pods = k8s.kind::<Pod>().in_namespace(namespace).with_label("job-name", &name);
    pods.wait_until(phase("Succeeded"))
        .fail_on(phase("Failed"))
        .fail_on(deleted())
        .timeout(180.minutes())
        .on_progress(|progress| println!("waiting: {progress}"))
        .await?;
    println!("{name} succeeded");
    Ok(ExitCode::SUCCESS)
}
