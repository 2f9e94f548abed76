//! `cargo xtask demo`: the real command, on a real server, over a link that keeps breaking.

use crate::age::History;
use crate::observer::Observer;
use crate::shell;
use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde_json::{Value, json};
use std::path::Path;
use std::time::{Duration, Instant};
use testkit::{Admin, Assets, ControlPlane, PATIENCE, Relay, Writer, path, pod};
use tokio::time::sleep;

#[derive(Args, Default)]
pub struct Options {
    /// Keep the server running afterwards, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

struct Stage {
    admin: Admin,
    pods: String,
    observer: Observer,
}

pub async fn run(options: &Options) -> Result<()> {
    Assets::locate()?;
    let program = shell::build_command(false)?;
    println!("Starting etcd and kube-apiserver on loopback.");
    let plane = ControlPlane::private(&[]).await;
    let (admin, pods) = (plane.admin(), path("pods", "default"));
    for name in ["api", "cache", "web", "worker"] {
        admin.create(&pods, &pod(name)).await;
    }

    let relay = Relay::start(plane.addr());
    let args = [
        "watch",
        "pods",
        "-n",
        "default",
        "-o",
        "json",
        "--status-events",
        "--max-staleness",
        "10s",
    ];
    println!(
        "\n1. Running `kubectl-vigil {}` through a relay. Its events are shortened here.",
        args.join(" ")
    );
    let started = Instant::now();
    let observer = Observer::start(
        plane.command(&program, &plane.kubeconfig_for(relay.addr())).args(args),
        false,
        show,
    )?;
    let stage = Stage { admin, pods, observer };
    stage.catches_up(started, "the start").await?;
    break_the_link(&stage, &plane, &relay).await?;
    congest_the_link(&stage, &relay).await?;

    let inexact = stage.observer.inexact();
    ensure!(inexact.is_empty(), "some events were not exact: {}", inexact.join("; "));
    let (events, count) = (stage.observer.events(), stage.admin.list(&stage.pods).await.len());
    println!(
        "\nThe {events} events add up to the server's {count} pods. None came twice or out of order."
    );
    drop(stage);
    if options.keep {
        keep_running(&plane, &program).await?;
    }
    Ok(())
}

async fn break_the_link(stage: &Stage, plane: &ControlPlane, relay: &Relay) -> Result<()> {
    let Stage { admin, pods, .. } = stage;
    let set_phase =
        async |name, phase| admin.set_status(pods, name, &json!({"phase": phase})).await;
    set_phase("api", "Running").await;
    stage.catches_up(Instant::now(), "the write").await?;

    println!("\n2. The connection is reset, and `web` starts.");
    let broken = Instant::now();
    relay.reset();
    set_phase("web", "Running").await;
    stage.catches_up(broken, "the reset").await?;

    println!("\n3. A balancer drops the connection and tells nobody. Meanwhile `worker` fails.");
    let broken = Instant::now();
    relay.freeze();
    set_phase("worker", "Failed").await;
    stage.catches_up(broken, "the drop").await?;

    println!("\n4. For 3 s every connection dies after 100 ms, while pods come and go.");
    relay.flap(Duration::from_millis(100));
    let writer = Writer::start(admin, pods, Duration::from_millis(500), pod);
    sleep(Duration::from_secs(3)).await;
    writer.stop().await;
    relay.heal();
    stage.catches_up(Instant::now(), "the link held again").await?;

    println!(
        "\n5. During an outage `worker` is deleted, `web` is re-created, and the server loses its history (410)."
    );
    relay.refuse();
    admin.delete(pods, "worker").await;
    admin.delete(pods, "web").await;
    admin.create(pods, &pod("web")).await;
    plane.expire().await;
    relay.heal();
    stage.catches_up(Instant::now(), "the server came back").await
}

async fn congest_the_link(stage: &Stage, relay: &Relay) -> Result<()> {
    let Stage { admin, pods, observer } = stage;
    println!(
        "\n6. The link slows to 12 kB/s while `api` keeps changing. Events still flow, but ever later."
    );
    let says = async |is_current| {
        let said = observer.says(is_current, Instant::now() + PATIENCE).await;
        said.map_err(|miss| anyhow!("the status did not change: {miss:?}"))
    };
    says(true).await?;
    let mut history = History::default();
    history.push(Instant::now(), admin.state(pods).await);
    relay.throttle(12_000.0);
    let write = async {
        loop {
            let began = Instant::now();
            let text: String =
                std::iter::repeat_with(fastrand::alphanumeric).take(30_000).collect();
            admin.patch(pods, "api", &json!({"metadata": {"annotations": {"text": text}}})).await;
            history.push(began, admin.state(pods).await);
            sleep(Duration::from_millis(800)).await;
        }
    };
    tokio::select! {
        said = says(false) => said?,
        () = write => {}
    }
    relay.throttle(f64::INFINITY);
    stage.catches_up(Instant::now(), "the link cleared").await?;
    says(true).await?;
    let oldest = observer.oldest_passed(&history).unwrap_or_default().as_secs_f64();
    println!(
        "   => the oldest data that passed as current was {oldest:.1} s old, with a limit of 10 s"
    );
    ensure!(oldest <= 12.0, "that is too old");
    Ok(())
}

impl Stage {
    async fn catches_up(&self, since: Instant, what: &str) -> Result<()> {
        let state = self.admin.state(&self.pods).await;
        let reached = self.observer.reaches(&state, since + PATIENCE).await;
        let at = reached.map_err(|miss| anyhow!("the view does not match the server: {miss:?}"))?;
        println!("   => matches the server {:.2} s after {what}", (at - since).as_secs_f64());
        Ok(())
    }
}

fn show(event: &Value) {
    let object = &event["object"];
    let [kind, name, phase] =
        [&event["type"], &object["metadata"]["name"], &object["status"]["phase"]]
            .map(|field| field.as_str().unwrap_or_default());
    let note = match event["ageSeconds"].as_f64() {
        Some(age) => format!("(at most {age:.1} s old)"),
        None if event["inferred"] == true => "(inferred)".into(),
        None => String::new(),
    };
    println!("   {}", format!("{kind:<9}{name:<9}{phase:<9}{note}").trim_end());
}

async fn keep_running(plane: &ControlPlane, program: &Path) -> Result<()> {
    println!("\nThe server stays up until Ctrl-C. In other terminals:\n");
    println!("    export KUBECONFIG='{}'", plane.kubeconfig().display());
    println!("    '{}' watch pods", program.display());
    println!("    '{}' run hello --image=hello", plane.kubectl().display());
    Ok(tokio::signal::ctrl_c().await?)
}
