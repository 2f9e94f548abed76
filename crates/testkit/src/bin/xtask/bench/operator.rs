//! The example operator beside the same one on controller-runtime and kube-rs, and what shards gain.

use super::figures::{Runs, Table};
use super::meter::Metered;
use crate::leases::replica::{Replica, now, shares};
use crate::websites::{Websites, leases};
use crate::{peers, shell};
use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use serde_json::json;
use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;
use testkit::{ControlPlane, eventually, path};
use tokio::time::sleep;

const CHANGES: usize = 300;
/// Long enough for the calls and writes that one change causes.
const BETWEEN_CHANGES: Duration = Duration::from_millis(40);
const SLEEP_MILLISECONDS: &str = "25";

struct Contender {
    title: &'static str,
    program: PathBuf,
    is_ours: bool,
    figures: [Runs; 6],
}

const COLUMNS: [&str; 7] = [
    "Framework",
    "Peak RSS, MiB",
    "CPU for the start, s",
    "Time for the start, s",
    "CPU per change, ms",
    "Change to call, median, ms",
    "99th percentile, ms",
];

pub async fn compare(objects: usize, runs: usize) -> Result<String> {
    let [ours, _] = shell::build_examples(true, ["website_operator", "sharded_worker"])?;
    let programs = [
        ("kube-vigil", ours),
        ("controller-runtime 0.25", peers::build_controller_runtime()?),
        ("kube-rs 5.3", peers::build_kube_rs_operator()?),
    ];
    let mut contenders = programs.map(|(title, program)| Contender {
        title,
        program,
        is_ours: title == "kube-vigil",
        figures: Default::default(),
    });
    eprintln!("Starting an API server, and writing {objects} sites with their children");
    let plane = ControlPlane::private(&[]).await;
    Websites::install_kind(&plane).await;
    let sites = Websites::new(&plane).await;
    stream::iter(0..objects)
        .for_each_concurrent(8, async |n| sites.create(&format!("site-{n}")).await)
        .await;
    let mut first = start(&plane, &sites, &contenders[0]).await?;
    first_pass(&mut first, objects).await?;
    first.settle().await?;
    drop(first);

    // They take turns, so that a slow spell of the machine hits them all.
    for run in 0..runs {
        for contender in &mut contenders {
            eprintln!("Run {} of {}", run + 1, contender.title);
            let figures = measure(&plane, &sites, contender, objects).await?;
            contender.figures.iter_mut().zip(figures).for_each(|(runs, figure)| runs.push(figure));
        }
    }
    let mut table = Table::new(&format!("An operator with {objects} objects"), &COLUMNS);
    for Contender { title, figures: [a, b, c, d, e, f], .. } in &contenders {
        table.row(&[title, a, b, c, d, e, f]);
    }
    for other in &contenders[1..] {
        let [a, b, c, d, e, f] =
            std::array::from_fn(|at| contenders[0].figures[at].ratio_to(&other.figures[at]));
        table.row(&[&format!("**kube-vigil ÷ {}**", other.title), &a, &b, &c, &d, &e, &f]);
    }
    Ok(table.finish())
}

async fn start(plane: &ControlPlane, sites: &Websites, contender: &Contender) -> Result<Metered> {
    // The last operator was killed, and nobody should have to wait for its Lease.
    plane.admin().must("DELETE", &leases(&sites.namespace), None).await;
    let kubeconfig = plane.kubeconfig_in(plane.addr(), plane.token(), &sites.namespace);
    let mut command = plane.command(&contender.program, &kubeconfig);
    command.args((!contender.is_ours).then_some(&sites.namespace));
    Metered::start(command, plane.scratch())
}

/// The seconds until each site has had a call.
async fn first_pass(operator: &mut Metered, objects: usize) -> Result<f64> {
    let mut called = HashSet::new();
    loop {
        let (line, seconds) = operator.line().await?;
        called.extend(line.split(' ').nth(1).map(String::from));
        if called.len() == objects {
            return Ok(seconds);
        }
    }
}

/// In the order of the columns.
async fn measure(
    plane: &ControlPlane,
    sites: &Websites,
    contender: &Contender,
    objects: usize,
) -> Result<[f64; 6]> {
    let server = super::meter::Meter { pid: plane.server_pid() };
    server.settle_as_server().await?;
    let mut operator = start(plane, sites, contender).await?;
    let start_time = first_pass(&mut operator, objects).await?;
    operator.settle().await?;
    let start_cpu = operator.cpu()?;
    server.settle_as_server().await?;

    let (mut delays, cpu_before) = (Vec::new(), operator.cpu()?);
    for _ in 0..CHANGES {
        let (name, sent_at) = (format!("site-{}", fastrand::usize(..objects)), operator.elapsed());
        let generation = sites.set_content(&name, &format!("<h1>{}</h1>", fastrand::u64(..))).await;
        let call = format!("reconciling {name} {generation}");
        let called_at = loop {
            let (line, at) = operator.line().await?;
            if line == call {
                break at;
            }
        };
        delays.push((called_at - sent_at) * 1000.0);
        sleep(BETWEEN_CHANGES).await;
    }
    operator.settle().await?;
    let cpu_per_change = (operator.cpu()? - cpu_before) * 1000.0 / CHANGES as f64;
    let (peak, wrong) = (operator.peak_rss()?, sites.wrong().await);
    ensure!(wrong.is_empty(), "{} left {} sites wrong", contender.title, wrong.len());
    delays.sort_by(f64::total_cmp);
    Ok([
        peak,
        start_cpu,
        start_time,
        cpu_per_change,
        delays[CHANGES / 2],
        delays[CHANGES * 99 / 100],
    ])
}

/// How soon one replica and four get through all objects, when calls only sleep.
pub async fn shards(objects: usize, runs: usize) -> Result<String> {
    let [_, worker] = shell::build_examples(true, ["website_operator", "sharded_worker"])?;
    let plane = ControlPlane::private(&[]).await;
    let admin = plane.admin();
    let namespace = admin.namespace().await;
    let collection = path("configmaps", &namespace);
    let create = async |n| {
        drop(admin.create(&collection, &json!({"metadata": {"name": format!("object-{n}")}})).await)
    };
    stream::iter(0..objects).for_each_concurrent(8, create).await;

    let kubeconfig = plane.kubeconfig_in(plane.addr(), plane.token(), &namespace);
    let mut table = Table::new("Shards", &["Replicas", "Calls a second", "Times one replica's"]);
    let (mut replicas, mut alone) = (Vec::new(), None);
    for count in [1, 4] {
        while replicas.len() < count {
            replicas.push(Replica::start(plane.command(&worker, &kubeconfig).args([
                "16",
                "15",
                SLEEP_MILLISECONDS,
            ]))?);
        }
        eventually("even shares", async || {
            shares(&admin, &namespace).await == vec![16 / count; count]
        })
        .await;
        let mut rates = Runs::default();
        for _ in 0..runs {
            rates.push(objects as f64 / one_pass(&mut replicas, objects).await?.as_secs_f64());
        }
        table.row(&[&count, &rates, &rates.ratio_to(alone.get_or_insert_with(|| rates.clone()))]);
    }
    Ok(table.finish())
}

async fn one_pass(replicas: &mut [Replica], objects: usize) -> Result<Duration> {
    // The calls for a new shard, which wait for its barrier, must not count.
    let take_lines = |replicas: &[Replica]| {
        replicas.iter().map(|it| it.lines.lock().drain(..).count()).sum::<usize>()
    };
    loop {
        sleep(Duration::from_secs(3)).await;
        if take_lines(replicas) == 0 {
            break;
        }
    }
    let since = now();
    replicas.iter_mut().try_for_each(Replica::press_enter)?;
    let ends = || replicas.iter().flat_map(|replica| replica.said("end"));
    eventually("a call for each object", async || ends().count() >= objects).await;
    let called: HashSet<_> =
        replicas.iter().flat_map(|it| it.lines.lock().clone()).map(|line| line.name).collect();
    ensure!(called.len() == objects, "only {} objects had a call", called.len());
    Ok(ends().max().unwrap_or(since) - since)
}
