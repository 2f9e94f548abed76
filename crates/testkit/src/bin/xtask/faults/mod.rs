//! `cargo xtask faults`: how long each client's view stays wrong after a fault.

mod behind;
mod client;
mod controller;
mod link;
mod scenario;
mod table;
mod trial;
mod worker;

use crate::{peers::Driver, shell, websites::Websites};
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use client::Client;
use futures_util::future::join_all;
use scenario::Scenario;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use testkit::{Assets, ControlPlane, Haproxy, Nginx, Scratch};
use tokio::sync::{Mutex, Semaphore};

/// Enough for one run of every scenario at once.
const MOST_SERVERS: usize = 17;

#[derive(Args)]
pub struct Options {
    /// Only kube-vigil and the example operator, with shortened limits; check the outcomes and not the timings
    #[arg(long)]
    quick: bool,
    /// Run these clients only: kube-vigil, cache, operator, to_kube, node-informer, node-watcher,
    /// python-watch, a peer (client-go, kube-rs, client-node, fluent-client, python, kopf),
    /// controller-manager, scheduler, or one of those last eight behind `kubectl-vigil proxy`, as in
    /// client-go+proxy
    #[arg(long, value_delimiter = ',')]
    clients: Vec<Client>,
    /// Run these scenarios only
    #[arg(long, value_delimiter = ',')]
    scenarios: Vec<Scenario>,
    /// Run each fault this often, at different moments of the watch's cycle, and show the worst [default: 5, or 1 with --quick]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// Stop waiting for a client after this many seconds [default: 660, or 60 with --quick]
    #[arg(long, value_name = "SECONDS")]
    cutoff: Option<u32>,
    /// Use this kubectl-vigil instead of a debug build of the checkout
    #[arg(long, value_name = "FILE")]
    command: Option<PathBuf>,
    /// Where the clients' standard error goes [default: target/faults]
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
}

/// What all scenarios share.
struct Lab {
    quick: bool,
    runs: u32,
    cutoff: Duration,
    clients: Vec<Client>,
    command: PathBuf,
    operator: PathBuf,
    kube_watcher: PathBuf,
    cache_events: PathBuf,
    drop_ins: Vec<(Client, Driver)>,
    logs: PathBuf,
    /// For the scenarios that leave the server alone.
    plane: ControlPlane,
    /// Scenarios wait side by side, but take turns with work that would disturb the others' timings.
    turn: Mutex<()>,
    /// Places for the scenarios that need servers of their own.
    servers: Semaphore,
}

impl Lab {
    /// `kubectl-vigil proxy`, still without its command.
    fn proxy(&self, plane: &ControlPlane, kubeconfig: &Path, scenario: Scenario) -> Command {
        let mut proxy = plane.command(&self.command, kubeconfig);
        proxy.arg("proxy").args(scenario.staleness_flag(self.quick));
        proxy
    }
}

pub async fn run(options: &Options) -> Result<()> {
    let clients = match (&options.clients[..], options.quick) {
        ([], true) => vec![Client::Ours, Client::Operator],
        ([], false) => Client::all(),
        (chosen, _) => chosen.to_vec(),
    };
    let mut scenarios = Scenario::value_variants().to_vec();
    scenarios.retain(|scenario| match &options.scenarios[..] {
        [] => !options.quick || !matches!(scenario, Scenario::Outage | Scenario::LiveRestore),
        chosen => chosen.contains(scenario),
    });

    // Whatever is missing should be said now, and not after ten minutes.
    Assets::locate()?;
    if scenarios.iter().any(|scenario| scenario.needs_haproxy()) {
        Haproxy::program()?;
    }
    if scenarios.contains(&Scenario::Buffering) {
        Nginx::program()?;
    }
    for peer in clients.iter().filter_map(|client| client.peer()) {
        peer.build()?;
    }
    for controller in clients.iter().filter_map(|client| client.controller()) {
        controller.program()?;
    }
    let mut drop_ins = Vec::new();
    for client in &clients {
        if let Client::DropIn(drop_in) = client {
            drop_ins.push((*client, drop_in.build(false)?));
        }
    }
    // A copy, so that a build during the run changes nothing.
    let scratch = Scratch::new()?;
    let command = scratch.path().join(shell::executable("kubectl-vigil"));
    let original = options.command.clone().map_or_else(|| shell::build_command(false), Ok)?;
    ensure!(original.is_file(), "{} is not a file", original.display());
    fs::copy(original, &command)?;
    let example = |client: Client, name: &str| {
        let copy = scratch.path().join(shell::executable(name));
        if clients.contains(&client) {
            let [built] = shell::build_examples(false, [name])?;
            fs::copy(built, &copy)?;
        }
        anyhow::Ok(copy)
    };
    let operator = example(Client::Operator, "website_operator")?;
    let kube_watcher = example(Client::ToKube, "kube_watcher")?;
    let cache_events = example(Client::Cache, "cache_events")?;
    let logs = options.logs.clone().unwrap_or_else(|| shell::root().join("target/faults"));
    fs::create_dir_all(&logs)?;

    let cutoff =
        Duration::from_secs(options.cutoff.unwrap_or(if options.quick { 60 } else { 660 }).into());
    let plane = ControlPlane::private(&[]).await;
    Websites::install_kind(&plane).await;
    let lab = Lab {
        quick: options.quick,
        runs: options.runs.unwrap_or(if options.quick { 1 } else { 5 }),
        cutoff,
        clients,
        command,
        operator,
        kube_watcher,
        cache_events,
        drop_ins,
        logs,
        plane,
        turn: Mutex::new(()),
        servers: Semaphore::new(MOST_SERVERS),
    };
    let outcomes = join_all(scenarios.iter().map(|scenario| scenario.worst_of_runs(&lab))).await;

    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for (scenario, outcome) in scenarios.iter().zip(outcomes) {
        match outcome {
            Ok(measured) => rows.extend(measured),
            Err(error) => failures.push(format!("{scenario}: {error:#}")),
        }
    }
    print!("{}", table::render(&rows, &lab.clients));
    failures.extend(rows.iter().flat_map(table::Row::misses));
    ensure!(
        failures.is_empty(),
        "targets were missed (logs: {}):\n{}",
        lab.logs.display(),
        failures.join("\n")
    );
    Ok(())
}
