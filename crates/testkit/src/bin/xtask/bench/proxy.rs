//! What the proxy adds: delay, memory, and requests after a fault.

use super::figures::{Runs, Table};
use super::meter::Meter;
use crate::sidecar::Sidecar;
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use testkit::{Admin, ControlPlane, Relay, User, configmap, path, soon};
use tokio::time::sleep;

const WATCHES: usize = 1000;
const STUCK: usize = 10;
const SAMPLES: usize = 300;
/// Long enough for every watch to have its first proof, or to be back after a reset.
const SETTLING: Duration = Duration::from_secs(15);

/// A proxy in front of one namespace, as a user whom the server may throttle.
struct Bench<'a> {
    plane: &'a ControlPlane,
    relay: Relay,
    user: User,
    sidecar: Sidecar,
    collection: String,
}

pub async fn measure(runs: usize) -> Result<String> {
    let (command, plane) =
        (super::client::Programs::build(&[])?.command, ControlPlane::private(&[]).await);
    let mut figures: BTreeMap<usize, (&str, Runs)> = BTreeMap::new();
    for _ in 0..runs {
        let bench = Bench::start(&plane, &command).await?;
        let measured = [
            bench.delays().await?,
            bench.many_watches().await?,
            Bench::start(&plane, &command).await?.stuck_clients().await?,
        ]
        .concat();
        for (row, (title, value)) in measured.into_iter().enumerate() {
            figures.entry(row).or_insert((title, Runs::default())).1.push(value);
        }
    }
    let mut table = Table::new("The proxy", &["Figure", "Measured"]);
    for (title, runs) in figures.values() {
        table.row(&[title, runs]);
    }
    Ok(table.finish())
}

impl<'a> Bench<'a> {
    async fn start(plane: &'a ControlPlane, command: &Path) -> Result<Self> {
        let (admin, relay, user) = (plane.admin(), Relay::start(plane.addr()), plane.user());
        let namespace = admin.namespace().await;
        admin.grant(&user, &namespace, "configmaps", &["get", "list", "watch"]).await;
        let collection = path("configmaps", &namespace);
        admin.create(&collection, &configmap("timed", &"x".repeat(2000))).await;
        let sidecar =
            Sidecar::start(plane, command, &plane.kubeconfig_as(relay.addr(), &user)).await?;
        Ok(Self { plane, relay, user, sidecar, collection })
    }

    /// The two ways take turns, so that neither meets a busier server. Both cross the relay.
    async fn delays(&self) -> Result<Vec<(&'static str, f64)>> {
        let direct = Admin::new(self.relay.addr(), self.plane.authority(), &self.user.token);
        let (ways, admin) = ([direct, self.sidecar.client()?], self.plane.admin());
        let (mut reads, mut events) = (<[Runs; 2]>::default(), <[Runs; 2]>::default());
        for turn in 0..2 * SAMPLES {
            let started = Instant::now();
            ways[turn % 2].get(&format!("{}/timed", self.collection)).await;
            reads[turn % 2].push(milliseconds(started));
        }
        for (way, events) in ways.iter().zip(&mut events) {
            let mut watch =
                self.watch(way, "timed", &admin.version(&self.collection).await).await?;
            for _ in 0..SAMPLES {
                let started = Instant::now();
                let arrival =
                    async { next_event(&mut watch).await.map(|()| milliseconds(started)) };
                events.push(tokio::join!(admin.touch(&self.collection, "timed"), arrival).1?);
            }
        }
        Ok(vec![
            ("A GET, directly (ms)", reads[0].median()),
            ("A GET, added by the proxy (ms)", reads[1].median() - reads[0].median()),
            ("From a write to its event, directly (ms)", events[0].median()),
            (
                "From a write to its event, added by the proxy (ms)",
                events[1].median() - events[0].median(),
            ),
        ])
    }

    /// Each watches one object by its name, on a connection of its own.
    async fn many_watches(&self) -> Result<Vec<(&'static str, f64)>> {
        let (admin, client) = (self.plane.admin(), self.sidecar.client()?);
        let meter = Meter { pid: self.sidecar.process.child.id() };
        let (at_rest, version) = (meter.rss()?, admin.version(&self.collection).await);
        let names: Vec<_> = (0..WATCHES).map(|number| format!("object-{number}")).collect();
        let mut watches = Vec::new();
        for batch in names.chunks(20) {
            let opening = batch.iter().map(|name| self.watch(&client, name, &version));
            watches.extend(try_join_all(opening).await?);
        }
        sleep(SETTLING).await;
        let loaded = meter.rss()?;

        let (requests, throttled) = (self.requests(), throttled(&admin).await?);
        self.relay.reset();
        sleep(SETTLING).await;
        let requests = self.requests() - requests;
        let throttled = self::throttled(&admin).await? - throttled;
        // A low count is worth nothing from watches that are not back.
        for (name, watch) in names.iter().zip(&mut watches) {
            admin.create(&self.collection, &json!({"metadata": {"name": name}})).await;
            next_event(watch).await?;
        }
        Ok(vec![
            ("Memory with no watch (MiB)", at_rest),
            ("Memory with 1,000 watches (MiB)", loaded),
            ("Peak memory, through a reset of them all (MiB)", meter.peak_rss()?),
            ("Requests in the 15 s after that reset", requests as f64),
            ("Of those, refused with 429", throttled),
        ])
    }

    /// The stuck clients' small events share their connection with another watch's large ones.
    async fn stuck_clients(&self) -> Result<Vec<(&'static str, f64)>> {
        let (admin, client) = (self.plane.admin(), self.sidecar.client()?);
        let meter = Meter { pid: self.sidecar.process.child.id() };
        admin.create(&self.collection, &configmap("large", "")).await;
        let version = admin.version(&self.collection).await;
        let mut reading = self.watch(&client, "large", &version).await?;
        let mut write_both = async |rounds: usize| {
            for round in 0..rounds {
                let data =
                    |size: usize| json!({"data": {"text": format!("{round}{}", "x".repeat(size))}});
                let (small, large) = (data(20_000), data(200_000));
                tokio::join!(
                    admin.patch(&self.collection, "timed", &small),
                    admin.patch(&self.collection, "large", &large)
                );
                next_event(&mut reading).await?;
            }
            meter.rss()
        };
        let before = write_both(20).await?;
        let version = admin.version(&self.collection).await;
        let _stuck =
            try_join_all((0..STUCK).map(|_| self.watch(&client, "timed", &version))).await?;
        // Enough to fill the sockets' buffers, and then all of the proxy's.
        let growth = write_both(500).await? - before;
        Ok(vec![("Memory for each client that does not read (MiB)", growth / STUCK as f64)])
    }

    async fn watch(&self, client: &Admin, name: &str, version: &str) -> Result<Incoming> {
        let query =
            format!("watch=1&resourceVersion={version}&fieldSelector=metadata.name%3D{name}");
        client.download(&format!("{}?{query}", self.collection), "application/json").await
    }

    fn requests(&self) -> usize {
        self.plane.requests(&self.user).len()
    }
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}

async fn next_event(watch: &mut Incoming) -> Result<()> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") {
        let frame = soon("an event", watch.frame()).await.context("a watch ended")??;
        line.extend(frame.into_data().unwrap_or_default());
    }
    ensure!(!line.starts_with(br#"{"type":"ERROR""#), "{}", String::from_utf8_lossy(&line));
    Ok(())
}

/// How many requests the server's flow control has refused so far.
pub async fn throttled(admin: &Admin) -> Result<f64> {
    let page = admin.get("/metrics").await;
    let page = page.as_str().filter(|page| page.contains("apiserver_flowcontrol_"));
    let lines = page.context("the server has no metrics of its flow control")?.lines();
    let series = lines.filter(|it| it.starts_with("apiserver_flowcontrol_rejected_requests_total"));
    let counts = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    Ok(counts.fold(0.0, |sum, count| sum + count))
}
