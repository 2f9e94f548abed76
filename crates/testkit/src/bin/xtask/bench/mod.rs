//! `cargo xtask bench`: the CPU, time and memory that kube-vigil and other clients need.

mod barrier;
mod chart;
mod client;
mod cluster;
mod compare;
pub mod figures;
mod meter;
mod namespaces;
mod operator;
mod ours;
mod pods;
mod proxy;
mod recording;
mod replay;
mod scale;
mod ways;

use crate::shell;
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use client::{Client, Programs};
use cluster::Cluster;
use std::fs;
use std::path::PathBuf;
use std::time::Instant;

#[derive(Args)]
pub struct Options {
    /// Run these sections only
    #[arg(long, value_delimiter = ',')]
    sections: Vec<Section>,
    /// Compare with these clients only. kube-vigil and client-go always run
    #[arg(long, value_delimiter = ',')]
    clients: Vec<Client>,
    /// Pods on the real server. The other counts follow from it
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(100..))]
    pods: u32,
    /// Runs of each measurement. Slow ones get about half as many
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Where the chart of the pods section goes [default: target/performance.svg]
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Keep the loaded server until Ctrl-C, to profile against it
    #[arg(long)]
    hold: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Section {
    /// Sync, events and memory of each client
    Pods,
    /// Sync and memory for objects that do not compress
    Secrets,
    /// Sync over a link of 100 Mbit/s
    Link,
    /// What a streaming list and pages cost the server
    Ways,
    /// Reading from the cache
    Reads,
    /// A repeated `list()` of an informer in Node.js
    List,
    /// `catch_up` after another client's write
    Barrier,
    /// The command's time to its first event
    Start,
    /// CPU while nothing happens
    Idle,
    /// Ten times the pods, replayed
    Scale,
    /// The highest event rate, replayed
    Rate,
    /// Memory over a million events and after deletes, replayed
    Endurance,
    /// Memory during a relist
    Relist,
    /// The same operator on three frameworks, with half as many sites as there are pods
    Operator,
    /// What four replicas gain over one
    Shards,
    /// The delay that the proxy adds, and its memory and requests for 1,000 watches
    Proxy,
    /// A cache with a watch in each of 100 and 1,000 namespaces
    Namespaces,
}

/// What all sections share.
struct Lab {
    cluster: Cluster,
    programs: Programs,
    clients: Vec<Client>,
    runs: usize,
}

impl Lab {
    fn runs_if_slow(&self) -> usize {
        self.runs.div_ceil(2)
    }
}

pub async fn run(options: &Options) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    let has = |section: &Section| options.sections.is_empty() || options.sections.contains(section);
    // These four have servers of their own.
    let (sites, runs) = (options.pods as usize / 2, options.runs as usize);
    if has(&Section::Operator) {
        println!("{}\n", operator::compare(sites, runs).await?);
    }
    if has(&Section::Shards) {
        println!("{}\n", operator::shards(sites, runs.div_ceil(2)).await?);
    }
    if has(&Section::Proxy) {
        println!("{}\n", proxy::measure(runs).await?);
    }
    if has(&Section::Namespaces) {
        println!("{}\n", namespaces::measure().await?);
    }
    let needs_pods = |section: &&Section| {
        !matches!(
            section,
            Section::Operator | Section::Shards | Section::Proxy | Section::Namespaces
        )
    };
    let sections: Vec<_> =
        Section::value_variants().iter().filter(needs_pods).filter(|it| has(it)).collect();
    if sections.is_empty() {
        return Ok(());
    }

    let chosen = |client: &Client| {
        let always = matches!(client, Client::Ours | Client::Go);
        always || options.clients.is_empty() || options.clients.contains(client)
    };
    let clients: Vec<_> = Client::value_variants().iter().copied().filter(chosen).collect();
    let programs = Programs::build(&clients)?;
    let started = Instant::now();
    let cluster = Cluster::with_pods(options.pods as usize).await?;
    let lab = Lab { cluster, programs, clients, runs };
    println!("{}", introduction(&lab).await?);

    let chart = options.chart.clone().unwrap_or(shell::root().join("target/performance.svg"));
    for section in sections {
        eprintln!("[{:>3} s] Measuring: {section:?}", started.elapsed().as_secs());
        let markdown = match section {
            Section::Pods => compare::pods(&lab, &chart).await,
            Section::Secrets => compare::secrets(&lab).await,
            Section::Link => compare::link(&lab).await,
            Section::Ways => ways::measure(&lab).await,
            Section::Reads => ours::reads(&lab).await,
            Section::List => compare::informer_list(&lab).await,
            Section::Barrier => barrier::measure(&lab).await,
            Section::Start => ours::start(&lab).await,
            Section::Idle => compare::idle(&lab).await,
            Section::Scale => scale::growth(&lab).await,
            Section::Rate => scale::rate(&lab).await,
            Section::Endurance => scale::endurance(&lab).await,
            Section::Relist => ours::relist(&lab).await,
            Section::Operator | Section::Shards | Section::Proxy | Section::Namespaces => continue,
        };
        println!("\n{}", markdown.with_context(|| format!("in the section {section:?}"))?);
    }
    eprintln!("[{:>3} s] Done", started.elapsed().as_secs());
    if options.hold {
        let Cluster { plane, namespace, .. } = &lab.cluster;
        eprintln!("KUBECONFIG={}, namespace {namespace}", plane.kubeconfig().display());
        std::future::pending::<()>().await;
    }
    Ok(())
}

async fn introduction(lab: &Lab) -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name"));
    let Cluster { plane, recording, .. } = &lab.cluster;
    Ok(format!(
        "Kubernetes 1.{} on {} etcd, {} cores ({}). {} pods of {:.1} KB on average, in {} workloads.\n\
         Figures are medians, with the lowest and highest run in brackets.",
        plane.admin().minor_version().await,
        if plane.has_current_etcd() { "a current" } else { "an old" },
        std::thread::available_parallelism()?,
        model.unwrap_or(std::env::consts::ARCH).trim_start_matches([':', ' ', '\t']),
        recording.len(),
        recording.mean_size() / 1000.0,
        lab.cluster.workloads(),
    ))
}
