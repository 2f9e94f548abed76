//! The clients side by side, on the real server.

use super::client::{Client, Job};
use super::figures::{Runs, Table, rounded};
use super::meter::{Meter, Metered, SyncCost};
use super::{Lab, chart};
use crate::drop_ins::DropIn;
use anyhow::{Context, Result};
use std::path::Path;
use std::time::Duration;
use testkit::Tunnel;

/// Longer than the minute between two bookmarks.
const IDLE: Duration = Duration::from_secs(65);

#[derive(Clone, Default)]
struct Costs {
    sync_cpu: Runs,
    sync_wall: Runs,
    server_cpu: Runs,
    event_cpu: Runs,
    peak_rss: Runs,
}

type Column = (&'static str, fn(&Costs) -> &Runs);

const SYNC_CPU: Column = ("Sync CPU, s", |costs| &costs.sync_cpu);
const SYNC_WALL: Column = ("Sync wall time, s", |costs| &costs.sync_wall);
const SERVER_CPU: Column = ("Server CPU, s", |costs| &costs.server_cpu);
const EVENT_CPU: Column = ("CPU per event, µs", |costs| &costs.event_cpu);
const PEAK_RSS: Column = ("Peak RSS, MiB", |costs| &costs.peak_rss);

impl Lab {
    pub(super) async fn sync(&self, client: Client, job: Job<'_>) -> Result<(Metered, SyncCost)> {
        let plane = &self.cluster.plane;
        let mut running =
            Metered::start(self.programs.driver(client, plane, job)?, plane.scratch())?;
        let cost = running.synced(job.objects).await.context(client.title())?;
        running.settle().await?;
        Ok((running, cost))
    }

    /// Also gives the CPU that the API server spent, until it was at rest again.
    async fn sync_with_server_cost(
        &self,
        client: Client,
        job: Job<'_>,
    ) -> Result<(Metered, SyncCost, f64)> {
        let server = Meter { pid: self.cluster.plane.server_pid() };
        server.settle_as_server().await?;
        let before = server.cpu()?;
        let (running, cost) = self.sync(client, job).await?;
        server.settle_as_server().await?;
        Ok((running, cost, server.cpu()? - before))
    }

    /// The clients that also run where the slow ones would only cost time.
    pub(super) fn compiled_clients(&self) -> Vec<Client> {
        let is_wanted = |client: &Client| !client.is_slow() && *client != Client::OursDecoding;
        self.clients.iter().copied().filter(is_wanted).collect()
    }
}

pub async fn pods(lab: &Lab, chart_file: &Path) -> Result<String> {
    let job = lab.cluster.job();
    let job = Job { events: job.objects / 4, ..job };
    let costs = measure(lab, &lab.clients, job, lab.runs).await?;
    let columns = [SYNC_CPU, SYNC_WALL, SERVER_CPU, EVENT_CPU, PEAK_RSS];
    let panels = [SYNC_CPU, SYNC_WALL, EVENT_CPU, PEAK_RSS]
        .map(|(title, of)| (title, costs.iter().map(|c| of(c).median()).collect()));
    std::fs::write(chart_file, chart::draw(&lab.clients, &panels))
        .with_context(|| format!("cannot write {}", chart_file.display()))?;
    let title = format!("{} pods, then {} status updates", job.objects, job.events);
    Ok(table(&title, &lab.clients, &costs, &columns))
}

pub async fn secrets(lab: &Lab) -> Result<String> {
    let (job, clients) = (Job { resource: "secrets", ..lab.cluster.job() }, lab.compiled_clients());
    lab.cluster.create_secrets(job.objects).await;
    let costs = measure(lab, &clients, job, lab.runs_if_slow()).await?;
    let title = format!("{} Secrets of 4 KiB of random bytes", job.objects);
    Ok(table(&title, &clients, &costs, &[SYNC_CPU, SYNC_WALL, SERVER_CPU, PEAK_RSS]))
}

pub async fn link(lab: &Lab) -> Result<String> {
    let plane = &lab.cluster.plane;
    let tunnel = Tunnel::start(plane, 100e6);
    let columns = ["Client", SYNC_CPU.0, SYNC_WALL.0, "Downloaded, MB"];
    let mut table = Table::new("The pods over a link of 100 Mbit/s", &columns);
    for (client, is_off) in [(Client::Ours, false), (Client::Ours, true), (Client::Go, false)] {
        let kubeconfig = tunnel.kubeconfig(plane, is_off);
        let [mut cpu, mut wall, mut megabytes]: [Runs; 3] = Default::default();
        for _ in 0..lab.runs_if_slow() {
            let (_, sync) =
                lab.sync(client, Job { kubeconfig: &kubeconfig, ..lab.cluster.job() }).await?;
            cpu.push(sync.cpu);
            wall.push(sync.wall);
            megabytes.push(tunnel.take_downloaded() as f64 / 1e6);
        }
        let name = format!("{}{}", client.title(), if is_off { ", gzip off" } else { "" });
        table.row(&[&name, &cpu, &wall, &rounded(megabytes.median())]);
    }
    Ok(table.finish())
}

pub async fn informer_list(lab: &Lab) -> Result<String> {
    let (plane, job) = (&lab.cluster.plane, lab.cluster.job());
    let mut driver = DropIn::Informer.build(true)?;
    driver.script = driver.script.map(|script| script.with_file_name("list.mts"));
    let columns = ["Client", "The first call, ms", "Each later one, ms"];
    let mut table = Table::new("`list()` of an informer in Node.js", &columns);
    let packages =
        [(Client::OursInNode, "kube-vigil/client-node"), (Client::Node, "@kubernetes/client-node")];
    for (client, package) in packages {
        let mut times: [Runs; 2] = Default::default();
        for _ in 0..lab.runs_if_slow() {
            let mut command = driver.command(plane, job.kubeconfig, job.resource, job.namespace);
            command.env("PEER_PACKAGE", package);
            let mut running = Metered::start(command, plane.scratch())?;
            for runs in &mut times {
                runs.push(running.line().await?.0.parse::<f64>()? / 1000.0);
            }
            running.synced(job.objects).await?;
        }
        table.row(&[&client.title(), &times[0], &times[1]]);
    }
    Ok(table.finish())
}

pub async fn idle(lab: &Lab) -> Result<String> {
    let mut running = Vec::new();
    for client in lab.compiled_clients() {
        running.push((client, lab.sync(client, lab.cluster.job()).await?.0));
    }
    let before = running.iter().map(|(_, process)| process.cpu()).collect::<Result<Vec<_>>>()?;
    tokio::time::sleep(IDLE).await;
    let mut table = Table::new(&format!("Idle for {IDLE:?}"), &["Client", "% of a core"]);
    for ((client, process), before) in running.iter().zip(before) {
        let share = (process.cpu()? - before) / IDLE.as_secs_f64();
        table.row(&[&client.title(), &rounded(100.0 * share)]);
    }
    Ok(table.finish())
}

/// In each run the clients sync one at a time, and then all get the same events.
async fn measure(lab: &Lab, clients: &[Client], job: Job<'_>, runs: usize) -> Result<Vec<Costs>> {
    let mut costs = vec![Costs::default(); clients.len()];
    for run in 0..runs {
        let mut running = Vec::new();
        // Each run starts with another client.
        for at in (0..clients.len()).map(|turn| (turn + run) % clients.len()) {
            if clients[at].is_slow() && run % 2 == 1 {
                continue;
            }
            let (process, sync, server_cpu) = lab.sync_with_server_cost(clients[at], job).await?;
            costs[at].server_cpu.push(server_cpu);
            costs[at].sync_cpu.push(sync.cpu);
            costs[at].sync_wall.push(sync.wall);
            running.push((at, process));
        }
        let before =
            running.iter().map(|(_, process)| process.cpu()).collect::<Result<Vec<_>>>()?;
        lab.cluster.update_pods(job.events).await;
        for ((at, process), before) in running.iter_mut().zip(before) {
            if job.events > 0 {
                process.expect("done").await.context(clients[*at].title())?;
                costs[*at].event_cpu.push(1e6 * (process.cpu()? - before) / job.events as f64);
            }
            costs[*at].peak_rss.push(process.peak_rss()?);
        }
    }
    Ok(costs)
}

fn table(title: &str, clients: &[Client], costs: &[Costs], columns: &[Column]) -> String {
    let titles = ["Client"].into_iter().chain(columns.iter().map(|(title, _)| *title));
    let mut table = Table::new(title, &Vec::from_iter(titles));
    let mut row = |name: &str, cell: &dyn Fn(&Column) -> String| {
        table.row(&[&name, &Vec::from_iter(columns.iter().map(cell)).join(" | ")]);
    };
    for (client, costs) in clients.iter().zip(costs) {
        row(client.title(), &|(_, of)| of(costs).to_string());
    }
    let costs_of = |wanted| Some(&costs[clients.iter().position(|client| *client == wanted)?]);
    for (name, ours, theirs) in [
        ("**kube-vigil ÷ client-go**", Client::Ours, Client::Go),
        ("**decoding all ÷ kube-rs**", Client::OursDecoding, Client::KubeRs),
        ("**in Node.js ÷ client-node**", Client::OursInNode, Client::Node),
        ("**in Python ÷ its official client**", Client::OursInPython, Client::Python),
    ] {
        if let Some((ours, theirs)) = costs_of(ours).zip(costs_of(theirs)) {
            row(name, &|(_, of)| format!("**{}**", of(ours).ratio_to(of(theirs))));
        }
    }
    table.finish()
}
