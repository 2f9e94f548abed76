//! The faults, and what kube-vigil must achieve under each.

use super::Lab;
use super::client::Client;
use super::table::{Cell, Row, Target};
use super::trial::{Subject, Trial};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures_util::future::join_all;
use std::fmt;
use std::time::{Duration, Instant};
use testkit::{ControlPlane, Relay, Writer, configmap, path};
use tokio::sync::MutexGuard;
use tokio::time::{sleep, sleep_until};

/// In the order in which they start: the longest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Nothing happens, while the kind has writes elsewhere
    Idle,
    /// Nothing happens to the kind anywhere, so the server sends no bookmarks
    IdleQuiet,
    /// A balancer drops the connection silently
    Silent,
    /// The same, on a path that offers only HTTP/1.1
    SilentHttp1,
    /// An HTTP/2 proxy answers PINGs while its upstream connections are dead
    DeadUpstream,
    /// The same, with --max-staleness (kube-vigil only)
    MaxStaleness,
    /// etcd is restored from an older backup
    Restore,
    /// The connection is reset
    Reset,
    /// The server loses its history during an outage (410)
    Expired,
    /// Every connection dies after 100 ms
    Flapping,
}

/// Where the relay that breaks sits.
#[derive(PartialEq)]
pub enum Route {
    Direct,
    BeforeHttp1Balancer,
    BehindHttp2Balancer,
}

type Turn<'a> = MutexGuard<'a, ()>;

impl Scenario {
    pub async fn run(self, lab: &Lab) -> Result<Vec<Row>> {
        let turn = lab.turn.lock().await;
        eprintln!("{self}: starting");
        let private = match self {
            Self::Restore | Self::Expired => Some(ControlPlane::private(&[]).await),
            _ => None,
        };
        let plane = private.as_ref().unwrap_or(&lab.plane);
        let trial = Trial::start(lab, plane, self).await?;
        let mut rows = match self {
            Self::Idle | Self::IdleQuiet => idle(self, lab, &trial, turn).await?,
            Self::Restore => restore(plane, &trial, turn).await?,
            Self::Expired => expired(plane, &trial, turn).await,
            Self::Flapping => flapping(lab, &trial, turn).await,
            _ => broken_link(self, lab, &trial, turn).await,
        };
        for subject in trial.subjects.iter().filter(|subject| subject.client == Client::Ours) {
            let inexact = subject.observer.inexact();
            ensure!(
                inexact.is_empty(),
                "kube-vigil's events were not exact: {}",
                inexact.join("; ")
            );
        }
        if lab.quick {
            rows.iter_mut().for_each(Row::ignore_timing);
        }
        Ok(rows)
    }

    pub fn route(self) -> Route {
        match self {
            Self::SilentHttp1 => Route::BeforeHttp1Balancer,
            Self::DeadUpstream | Self::MaxStaleness => Route::BehindHttp2Balancer,
            _ => Route::Direct,
        }
    }

    pub fn needs_haproxy(self) -> bool {
        self.route() != Route::Direct
    }

    pub fn resource(self) -> &'static str {
        if self == Self::IdleQuiet { "secrets" } else { "configmaps" }
    }

    pub fn includes(self, client: Client) -> bool {
        self != Self::MaxStaleness || client == Client::Ours
    }

    /// In seconds.
    pub fn max_staleness(self, quick: bool) -> Option<u32> {
        match (self, quick) {
            (Self::MaxStaleness, false) => Some(30),
            (Self::MaxStaleness, true) => Some(5),
            (Self::SilentHttp1 | Self::DeadUpstream, true) => Some(10),
            _ => None,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no scenario is hidden").get_name())
    }
}

/// The link breaks right after an event, which is the worst case for a silence limit.
async fn broken_link(scenario: Scenario, lab: &Lab, trial: &Trial<'_>, turn: Turn<'_>) -> Vec<Row> {
    let (title, seconds) = match scenario {
        Scenario::Reset => ("Connection reset", 1),
        Scenario::Silent => ("Connection dropped silently", 12),
        Scenario::SilentHttp1 => ("Dropped silently, HTTP/1.1-only path", 32),
        _ => ("HTTP/2 proxy answers PINGs, upstream dead", 92),
    };
    let (title, seconds) = match scenario.max_staleness(lab.quick) {
        Some(limit) => (format!("{title}, `--max-staleness {limit}s`"), limit + 2),
        None => (title.to_owned(), seconds),
    };
    let since = Instant::now();
    trial.each_relay(if scenario == Scenario::Reset { Relay::reset } else { Relay::freeze });
    let cells = trial.recoveries(&trial.change().await, since, turn).await;
    vec![Row::new(title, cells, Target::Seconds(seconds)).for_proxy(Target::Seconds(seconds))]
}

async fn restore(plane: &ControlPlane, trial: &Trial<'_>, turn: Turn<'_>) -> Result<Vec<Row>> {
    let backup = plane.backup();
    // Enough that the restored server's own writes do not catch up before the cut-off.
    for _ in 0..300 {
        trial.admin.touch(&trial.collection, "object-0").await;
    }
    trial.settle().await?;
    plane.restore(&backup).await;
    let since = Instant::now();
    let cells = trial.recoveries(&trial.change().await, since, turn).await;
    let row = Row::new("etcd restored, from the server's return", cells, Target::Seconds(12));
    Ok(vec![row.for_proxy(Target::Recovers)])
}

async fn expired(plane: &ControlPlane, trial: &Trial<'_>, turn: Turn<'_>) -> Vec<Row> {
    trial.each_relay(Relay::refuse);
    let state = trial.change().await;
    plane.expire().await;
    trial.each_relay(Relay::heal);
    let cells = trial.recoveries(&state, Instant::now(), turn).await;
    // Some clients are right before they have finished repeating themselves.
    sleep(Duration::from_secs(1)).await;
    let inexact = trial.count(|subject| subject.observer.inexact().len());
    vec![
        Row::new("410 after an outage, from its end", cells, Target::Recovers)
            .for_proxy(Target::Recovers),
        Row::new("Events repeated or mislabelled after the 410", inexact, Target::Count(0)),
    ]
}

async fn flapping(lab: &Lab, trial: &Trial<'_>, turn: Turn<'_>) -> Vec<Row> {
    let seconds = if lab.quick { 8 } else { 30 };
    let requests = |subject: &Subject| lab.plane.requests(&subject.user).len();
    let connections = |subject: &Subject| subject.relay.total_connections();
    let before = [trial.count(requests), trial.count(connections)];
    let writer =
        Writer::start(&trial.admin, &trial.collection, Duration::from_millis(100), |name| {
            configmap(name, "1")
        });
    trial.each_relay(|relay| relay.flap(Duration::from_millis(100)));
    sleep(Duration::from_secs(seconds)).await;
    let [requests, connections] =
        [since(&before[0], trial.count(requests)), since(&before[1], trial.count(connections))];
    trial.each_relay(Relay::heal);
    let healed = Instant::now();
    writer.stop().await;
    let cells = trial.recoveries(&trial.change().await, healed, turn).await;
    vec![
        Row::new("Flapping link, from its end", cells, Target::Recovers)
            .for_proxy(Target::Recovers),
        Row::new(format!("Requests in {seconds} s of flapping"), requests, Target::Count(20)),
        Row::new(format!("Connections in {seconds} s of flapping"), connections, Target::None),
    ]
}

fn since(before: &[(Client, Cell)], mut after: Vec<(Client, Cell)>) -> Vec<(Client, Cell)> {
    for ((_, before), (_, after)) in before.iter().zip(&mut after) {
        if let (Cell::Count(before), Cell::Count(after)) = (before, after) {
            *after -= before;
        }
    }
    after
}

async fn idle(
    scenario: Scenario,
    lab: &Lab,
    trial: &Trial<'_>,
    turn: Turn<'_>,
) -> Result<Vec<Row>> {
    drop(turn);
    let (seconds, period) =
        if lab.quick { (30, "30 idle seconds") } else { (900, "15 idle minutes") };
    let elsewhere = path("configmaps", &trial.admin.namespace().await);
    let _writer = (scenario == Scenario::Idle).then(|| {
        Writer::start(&trial.admin, &elsewhere, Duration::from_secs(10), |name| {
            configmap(name, "1")
        })
    });
    let count = async |subject: &Subject| {
        sleep_until((subject.started + Duration::from_secs(seconds)).into()).await;
        let requests = lab.plane.requests(&subject.user);
        std::fs::write(
            lab.logs.join(format!("{scenario}-{}.requests", subject.client)),
            requests.join("\n"),
        )?;
        eprintln!("{scenario}: {}: {}", subject.client, requests.len());
        anyhow::Ok((subject.client, Cell::Count(requests.len())))
    };
    let mut cells =
        join_all(trial.subjects.iter().map(count)).await.into_iter().collect::<Result<Vec<_>>>()?;

    // A low count is worth nothing from a client that has stopped watching.
    let (state, deadline) = (trial.change().await, Instant::now() + Duration::from_secs(60));
    for (subject, (_, cell)) in trial.subjects.iter().zip(&mut cells) {
        if subject.observer.reaches(&state, deadline).await.is_err() {
            *cell = Cell::Stuck;
        }
    }
    let kind = if scenario == Scenario::Idle { "" } else { ", no bookmarks" };
    Ok(vec![Row::new(format!("Requests in {period}{kind}"), cells, Target::Count(18))])
}
