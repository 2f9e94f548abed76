//! More pods and more events than the real server can give in the time, from the replay server.

use super::Lab;
use super::client::Client;
use super::figures::{Runs, Table, rounded};
use super::meter::Metered;
use super::replay::{Change, Replay};
use anyhow::Result;
use std::time::{Duration, Instant};

pub async fn growth(lab: &Lab) -> Result<String> {
    let sizes = [1, 10].map(|times| times * lab.cluster.job().objects);
    let mut costs: [[Runs; 3]; 2] = Default::default();
    for _ in 0..lab.runs_if_slow() {
        for (pods, [cpu, wall, rss]) in sizes.into_iter().zip(&mut costs) {
            let replay = Replay::start(&lab.cluster, pods);
            let (process, sync) = lab.sync(Client::Ours, replay.job(&lab.cluster, 0)).await?;
            cpu.push(sync.cpu);
            wall.push(sync.wall);
            rss.push(process.peak_rss()?);
        }
    }
    let columns = ["Pods", "Sync CPU, s", "Sync wall time, s", "Peak RSS, MiB"];
    let mut table = Table::new("Ten times the pods (replayed)", &columns);
    for (pods, [cpu, wall, rss]) in sizes.iter().zip(&costs) {
        table.row(&[pods, cpu, wall, rss]);
    }
    let [cpu, wall, rss] = [0, 1, 2].map(|at| costs[1][at].median() / costs[0][at].median());
    table.row(&[&"Growth", &rounded(cpu), &rounded(wall), &rounded(rss)]);
    Ok(table.finish())
}

pub async fn rate(lab: &Lab) -> Result<String> {
    let (cluster, clients) = (&lab.cluster, lab.compiled_clients());
    let (pods, events) = (cluster.job().objects / 10, cluster.job().objects / 2);
    let mut costs = vec![[Runs::default(), Runs::default()]; clients.len()];
    for _ in 0..lab.runs_if_slow() {
        for (&client, [rate, cpu]) in clients.iter().zip(&mut costs) {
            let replay = Replay::start(cluster, pods);
            let (mut process, _) = lab.sync(client, replay.job(cluster, events)).await?;
            let (started, before) = (Instant::now(), process.cpu()?);
            replay.modify(events, Change::ToNeighbour).await?;
            process.expect("done").await?;
            rate.push(events as f64 / started.elapsed().as_secs_f64());
            cpu.push(1e6 * (process.cpu()? - before) / events as f64);
        }
    }
    let title = format!("A burst of {events} events (replayed)");
    let mut table = Table::new(&title, &["Client", "Events a second", "CPU per event, µs"]);
    for (client, [rate, cpu]) in clients.iter().zip(&costs) {
        table.row(&[&client.title(), rate, cpu]);
    }
    Ok(table.finish())
}

pub async fn endurance(lab: &Lab) -> Result<String> {
    let (cluster, pods) = (&lab.cluster, lab.cluster.job().objects);
    let mut table = Table::new("Memory over time (replayed)", &["After", "RSS, MiB"]);
    let mut note = async |moment: &str, process: &Metered| {
        process.settle().await?;
        table.row(&[&moment, &rounded(process.rss()?)]);
        anyhow::Ok(())
    };
    let empty = Replay::start(cluster, 0);
    note("a sync of no pods", &lab.sync(Client::Ours, empty.job(cluster, 0)).await?.0).await?;

    let replay = Replay::start(cluster, pods);
    let (mut process, _) = lab.sync(Client::Ours, replay.job(cluster, 101 * pods)).await?;
    note(&format!("a sync of {pods} pods"), &process).await?;
    let mut sent = 0;
    for total in [10, 25, 50, 75, 100].map(|times| times * pods) {
        replay.modify(total - std::mem::replace(&mut sent, total), Change::ToStranger).await?;
        note(&format!("{total} events"), &process).await?;
    }
    replay.delete_all().await?;
    process.expect("done").await?;
    // The cache waits for a run of deletions to end.
    tokio::time::sleep(Duration::from_secs(2)).await;
    note("deleting all pods", &process).await?;
    Ok(table.finish())
}
