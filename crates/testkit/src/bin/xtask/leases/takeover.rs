//! How long a standby takes to begin its work, with Leases of 15 s.

use super::Lab;
use super::replica::{Replica, now};
use crate::bench::figures::{Runs, Table};
use crate::websites::leases;
use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};
use std::path::Path;
use std::time::Duration;
use testkit::{Relay, configmap, path};
use tokio::time::sleep;

/// Longer than a Lease lasts, so that a standby has had every chance to take it wrongly.
const SIDE_BY_SIDE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Ours,
    ClientGo,
}

struct Pair {
    namespace: String,
    /// The leader's link.
    relay: Relay,
    leader: Replica,
    standby: Replica,
}

impl Side {
    fn title(self) -> &'static str {
        if self == Self::Ours { "kube-vigil" } else { "client-go" }
    }

    /// What it prints when its work begins. Ours has passed the barrier by then.
    fn word(self) -> &'static str {
        if self == Self::Ours { "begin" } else { "leading" }
    }
}

/// Prints a table, and gives the targets that were missed.
pub async fn run(lab: &Lab, candidate: &Path) -> Result<Vec<String>> {
    let runs = if lab.quick { 1 } else { 5 };
    let mut table = Table::new(
        "Takeovers",
        &["Leader", "Standby", "After a clean exit, s", "After `kill -9`, s"],
    );
    let mut misses = Vec::new();
    let pairs =
        [(Side::Ours, Side::Ours), (Side::ClientGo, Side::Ours), (Side::Ours, Side::ClientGo)];
    let measure = |sides, is_clean| {
        try_join_all((0..runs).map(move |_| takeover(lab, candidate, sides, is_clean)))
    };
    let rows = join_all(
        pairs.map(async |sides| tokio::try_join!(measure(sides, true), measure(sides, false))),
    );
    let (rows, silent_drop) = tokio::join!(rows, silent_drop(lab, candidate));
    for ((leader, standby), row) in pairs.into_iter().zip(rows) {
        let (clean, killed) = row?;
        let [clean, killed] = [(clean, 3.0), (killed, 18.0)].map(|(times, target)| {
            let is_checked = standby == Side::Ours && !lab.quick;
            let late = times.iter().filter(|time| is_checked && **time > target);
            misses.extend(late.map(|time| {
                format!("a takeover from {} took {time:.1} s, not {target} s", leader.title())
            }));
            Runs::from_iter(times)
        });
        table.row(&[&leader.title(), &standby.title(), &clean, &killed]);
    }
    println!("{}\n", table.finish());
    match silent_drop {
        Ok(()) => println!("A silent drop cost the leader nothing.\n"),
        Err(error) => misses.push(format!("{error:#}")),
    }
    Ok(misses)
}

async fn start(lab: &Lab, candidate: &Path, (leader, standby): (Side, Side)) -> Result<Pair> {
    // Trials start apart, and meet every phase of the renewals.
    sleep(Duration::from_millis(fastrand::u64(..8000))).await;
    let (plane, admin) = (&lab.plane, lab.plane.admin());
    let (namespace, relay) = (admin.namespace().await, Relay::start(plane.addr()));
    admin
        .create(&path("configmaps", &namespace), &serde_json::json!({"metadata": {"name": "one"}}))
        .await;
    let launch = |side, addr| {
        let kubeconfig = plane.kubeconfig_in(addr, plane.token(), &namespace);
        match side {
            Side::Ours => {
                Replica::start(plane.command(&lab.worker, &kubeconfig).args(["0", "15", "0"]))
            }
            Side::ClientGo => {
                Replica::start(plane.command(candidate, &kubeconfig).args(["worker", &namespace]))
            }
        }
    };
    let first = launch(leader, relay.addr())?;
    first.says(leader.word()).await;
    let standby = launch(standby, plane.addr())?;
    Ok(Pair { namespace, relay, leader: first, standby })
}

/// In seconds.
async fn takeover(lab: &Lab, candidate: &Path, sides: (Side, Side), is_clean: bool) -> Result<f64> {
    let Pair { mut leader, standby, relay: _relay, .. } = start(lab, candidate, sides).await?;
    sleep(SIDE_BY_SIDE + Duration::from_millis(fastrand::u64(..2000))).await;
    let word = sides.1.word();
    ensure!(standby.said(word).is_empty(), "{} led beside {}", sides.1.title(), sides.0.title());
    let since = now();
    if is_clean {
        leader.process.terminate();
    } else {
        leader.process.child.kill()?;
    }
    Ok(standby.says(word).await.saturating_sub(since).as_secs_f64())
}

async fn silent_drop(lab: &Lab, candidate: &Path) -> Result<()> {
    let Pair { namespace, relay, leader, standby } =
        start(lab, candidate, (Side::Ours, Side::ClientGo)).await?;
    let admin = lab.plane.admin();
    let record = async || admin.get(&format!("{}/worker", leases(&namespace))).await["spec"].take();
    let before = record().await;
    relay.freeze();
    sleep(SIDE_BY_SIDE).await;
    // A new term would have begun with another call.
    let is_unbroken =
        leader.said("begin").len() == 1 && record().await["acquireTime"] == before["acquireTime"];
    ensure!(
        is_unbroken && standby.said("leading").is_empty(),
        "a silent drop ended the leader's term"
    );
    admin.create(&path("configmaps", &namespace), &configmap("two", "1")).await;
    testkit::eventually("a call after the drop", async || leader.said("begin").len() > 1).await;
    Ok(())
}
