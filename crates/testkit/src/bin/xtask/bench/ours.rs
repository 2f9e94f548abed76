//! What only kube-vigil is asked: cache reads, the command's start, and relists.

use super::Lab;
use super::client::{Client, Job};
use super::figures::{Runs, Table, rounded};
use super::meter::Metered;
use super::replay::Replay;
use anyhow::{Context, Result, ensure};
use std::time::Duration;
use testkit::{Relay, path, pod};

pub async fn reads(lab: &Lab) -> Result<String> {
    let (plane, job) = (&lab.cluster.plane, lab.cluster.job());
    let mut steps: Vec<(String, Runs, Runs)> = Vec::new();
    for _ in 0..lab.runs_if_slow() {
        let mut command = plane.command(&lab.programs.cache_reads, job.kubeconfig);
        command.arg(job.namespace);
        let mut process = Metered::start(command, plane.scratch())?;
        for step in 0.. {
            let (line, _) = process.line().await?;
            if line == "done" {
                break;
            }
            process.settle().await?;
            let before = process.cpu()?;
            process.press_enter()?;
            let count: f64 = process.line().await?.0.parse()?;
            process.settle().await?;
            if step == steps.len() {
                steps.push((line, Runs::default(), Runs::default()));
            }
            steps[step].1.push(1e6 * (process.cpu()? - before) / count);
            steps[step].2.push(process.rss()?);
            process.press_enter()?;
        }
    }
    let mut table = Table::new("Reading the cache", &["Read", "CPU per pod, µs", "RSS, MiB"]);
    steps.iter().for_each(|(name, cpu, rss)| table.row(&[name, cpu, &rounded(rss.median())]));
    Ok(table.finish())
}

pub async fn start(lab: &Lab) -> Result<String> {
    let (plane, kubeconfig) = (&lab.cluster.plane, &lab.cluster.kubeconfig);
    let small = plane.admin().namespace().await;
    plane.admin().create(&path("pods", &small), &pod("only")).await;
    let commands = [
        ("`kubectl vigil watch pods -o name`", &lab.programs.command, &["watch", "pods"][..]),
        ("`kubectl get pods -w -o name`", &plane.kubectl(), &["get", "pods", "-w"]),
    ];
    // One home for all runs, so that kubectl has its discovery cache.
    let home = plane.scratch().fresh("home");
    let mut times: [[Runs; 2]; 2] = Default::default();
    // The very first run only warms up.
    let plans = [(&small, 0..=2 * lab.runs), (&lab.cluster.namespace, 1..=lab.runs_if_slow())];
    for (column, (namespace, runs)) in plans.into_iter().enumerate() {
        for run in runs {
            for ((_, program, args), times) in commands.iter().zip(&mut times) {
                let mut command = plane.command(program, kubeconfig);
                command.args(*args).args(["-o", "name", "-n", namespace]).env("HOME", &home);
                let (line, wall) = Metered::start(command, plane.scratch())?.line().await?;
                ensure!(line.contains("pod/"), "the first line is no event: {line:?}");
                if run > 0 {
                    times[column].push(1000.0 * wall);
                }
                // Lets the server finish the list that nobody reads any more.
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
    let many = format!("{} pods, ms", lab.cluster.job().objects);
    let mut table = Table::new("Time to the first event", &["Command", "1 pod, ms", &many]);
    for ((name, ..), [one, many]) in commands.iter().zip(&times) {
        table.row(&[name, one, many]);
    }
    Ok(table.finish())
}

pub async fn relist(lab: &Lab) -> Result<String> {
    let (cluster, plane) = (&lab.cluster, &lab.cluster.plane);
    let pods = cluster.job().objects;
    let columns = ["Pods changed", "Steady RSS, MiB", "Peak RSS, MiB", "Peak ÷ steady"];
    let mut table = Table::new("Memory during a relist", &columns);

    let (relay, user) = (Relay::start(plane.addr()), plane.superuser());
    let kubeconfig = plane.kubeconfig_as(relay.addr(), &user);
    let job = Job { kubeconfig: &kubeconfig, events: pods / 10, ..cluster.job() };
    let (mut process, _) = lab.sync(Client::Ours, job).await?;
    // A 410 that comes before the watch has proved healthy would enlarge the pages.
    tokio::time::sleep(Duration::from_secs(6)).await;
    let steady = process.rss()?;
    process.forget_peak()?;
    relay.refuse();
    cluster.update_pods(job.events).await;
    plane.expire().await;
    let requests_before = plane.requests(&user).len();
    relay.heal();
    process.expect("done").await?;
    let requests = plane.requests(&user).split_off(requests_before);
    let is_list = |uri: &&String| uri.contains("limit=500") || uri.contains("sendInitialEvents");
    requests.iter().find(is_list).context("the client caught up without a relist")?;
    let mut row = |name: &str, steady: f64, peak: f64| {
        table.row(&[&name, &rounded(steady), &rounded(peak), &rounded(peak / steady)]);
    };
    row("A tenth", steady, process.peak_rss()?);

    let replay = Replay::start(cluster, pods);
    let (mut process, _) = lab.sync(Client::Ours, replay.job(cluster, pods)).await?;
    let steady = process.rss()?;
    process.forget_peak()?;
    replay.expire().await?;
    process.expect("done").await?;
    row("All (replayed)", steady, process.peak_rss()?);
    Ok(table.finish())
}
