//! However a handler ends or hands over, each change was handled or its exit says that it was not.
#![cfg(unix)]

use std::{
    collections::HashSet,
    fs::{self, OpenOptions},
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{Relay, State, Writer};
use tokio::time::sleep;

use crate::harness::{Run, Stage};

/// A handler that appends its event to the file that its first argument names.
const APPEND: &str = r#"printf '%s\n' "$(cat)" >> "$0""#;

/// What is wrong with the events in `log`, given the server's state. Repeats are allowed.
fn unhandled(log: &Path, state: &State) -> Vec<String> {
    let (mut states, mut deleted) = (HashSet::new(), HashSet::new());
    // A handler that is killed can leave half a line.
    let text = fs::read_to_string(log).unwrap_or_default();
    for event in text.lines().filter_map(|line| line.parse::<Value>().ok()) {
        let field = |name| event["object"]["metadata"][name].as_str().unwrap().to_owned();
        if event["type"] == "DELETED" {
            deleted.insert(field("uid"));
        } else {
            states.insert((field("uid"), field("resourceVersion")));
        }
    }
    let live: HashSet<_> = state.values().map(|(uid, _)| uid).collect();
    let gone = states.iter().map(|(uid, _)| uid).filter(|uid| !live.contains(uid));
    let lost: HashSet<_> = gone.filter(|uid| !deleted.contains(*uid)).collect();
    let behind = state.iter().filter(|(_, latest)| !states.contains(*latest));
    let behind = behind.map(|(name, _)| format!("the latest state of {name}"));
    lost.into_iter().map(|uid| format!("the deletion of {uid}")).chain(behind).collect()
}

trait Replica {
    /// In seconds.
    const LEASE: u64;

    fn start(stage: &Stage, kubeconfig: &Path, log: &Path) -> Self;
    /// It gets no chance to release its Lease.
    async fn kill(self, relay: &Relay);
    async fn freeze(&self, time: Duration);
    /// It must not have ended, and must have no doubt to report.
    async fn stop(self);
}

struct Process(Run);

impl Replica for Process {
    const LEASE: u64 = 15;

    fn start(stage: &Stage, kubeconfig: &Path, log: &Path) -> Self {
        let mut command =
            stage.command("watch cm --leader-elect lead --concurrency 4 --kubeconfig");
        Self(Run::start(command.arg(kubeconfig).args(["--", "sh", "-c", APPEND]).arg(log)))
    }

    async fn kill(mut self, _: &Relay) {
        assert!(!self.0.is_over() && !self.0.stderr().contains("missed"), "{}", self.0.stderr());
        self.0.kill().await;
    }

    async fn freeze(&self, time: Duration) {
        self.0.signal(Signal::STOP);
        sleep(time).await;
        self.0.signal(Signal::CONT);
    }

    async fn stop(mut self) {
        self.0.until_stderr("the Lease").await;
        self.0.signal(Signal::TERM);
        assert_eq!(self.0.exit_code().await, Some(143), "{}", self.0.stderr());
    }
}

/// The library's handler, on a runtime of its own that can be blocked or dropped.
struct Thread {
    orders: tokio::sync::mpsc::UnboundedSender<Order>,
    thread: std::thread::JoinHandle<kube_vigil::Result<()>>,
}

enum Order {
    Freeze(Duration),
    Stop,
}

impl Replica for Thread {
    const LEASE: u64 = 5;

    fn start(stage: &Stage, kubeconfig: &Path, log: &Path) -> Self {
        use kube_vigil::{ApiKind, Client, Event, lease::LeaseSettings};

        let (kubeconfig, log, namespace) =
            (kubeconfig.to_owned(), log.to_owned(), stage.namespace.clone());
        let append = move |event: Event<Value>| {
            let kind = if matches!(event, Event::Deleted { .. }) { "DELETED" } else { "CHANGED" };
            let line = event.id().map(|id| json!({"type": kind, "object": {"metadata": id}}));
            let file = OpenOptions::new().append(true).create(true).open(&log);
            async move { line.map_or(Ok(()), |line| file?.write_all(format!("{line}\n").as_bytes())) }
        };
        let (orders, mut next_order) = tokio::sync::mpsc::unbounded_channel();
        let work = async move {
            let k8s = Client::builder().kubeconfig(kubeconfig).build().await?;
            let maps = k8s.dynamic(ApiKind::namespaced("v1", "ConfigMap", "configmaps"));
            let lease = LeaseSettings::named("lead").duration(Duration::from_secs(Self::LEASE));
            let handler = maps.in_namespace(namespace).watch_with(append);
            let handling = handler.leader_elect(lease).start().await?;
            while let Some(order) = next_order.recv().await {
                match order {
                    Order::Freeze(time) => std::thread::sleep(time),
                    Order::Stop => return handling.shutdown().await,
                }
            }
            Ok(())
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { orders, thread: std::thread::spawn(move || runtime.block_on(work)) }
    }

    async fn kill(self, relay: &Relay) {
        relay.refuse();
        drop(self.orders);
        testkit::eventually("the thread's end", async || self.thread.is_finished()).await;
        relay.heal();
    }

    async fn freeze(&self, time: Duration) {
        self.orders.send(Order::Freeze(time)).unwrap();
        sleep(time).await;
    }

    async fn stop(self) {
        self.orders.send(Order::Stop).unwrap();
        testkit::eventually("the thread's end", async || self.thread.is_finished()).await;
        self.thread.join().unwrap().unwrap();
    }
}

#[tokio::test]
async fn two_replicas_of_the_library_lose_nothing_through_a_hundred_faults() {
    hand_over::<Thread>(2).await;
}

#[tokio::test]
async fn two_replicas_of_the_command_lose_nothing_through_a_hundred_faults() {
    hand_over::<Process>(1).await;
}

/// Kills, freezes and partitions, with no shared state, while objects come, change and go.
async fn hand_over<R: Replica>(seed: u64) {
    let seed = std::env::var("CHAOS_SEED").map_or(seed, |seed| seed.parse().unwrap());
    let (stage, mut rng) = (Stage::shared().await, Rng::with_seed(seed));
    let (log, leases) = (stage.file("log"), stage.leases());
    let relays = [(); 2].map(|()| Relay::start(stage.plane.addr()));
    let kubeconfigs: Vec<PathBuf> = relays
        .iter()
        .map(|relay| stage.plane.kubeconfig_in(relay.addr(), stage.plane.token(), &stage.namespace))
        .collect();
    let start = |at: usize| Some(R::start(&stage, &kubeconfigs[at], &log));
    let mut replicas = [start(0), start(1)];
    let pause = Duration::from_millis(100);
    let writer =
        Writer::start(&stage.admin, &stage.configmaps, pause, |it| testkit::configmap(it, "1"));
    testkit::eventually("a first event", async || log.exists()).await;

    for _ in 0..100 {
        // Now and then a fault outlasts the Lease.
        let is_long = rng.u64(..) % (R::LEASE / 2 + 3) == 0;
        let time = Duration::from_millis(rng.u64(100..1200) + u64::from(is_long) * R::LEASE * 1000);
        let at = rng.usize(..2);
        match rng.u8(..7) {
            0 | 1 => replicas[at].as_ref().unwrap().freeze(time).await,
            2 | 3 => {
                if rng.bool() {
                    relays[at].refuse()
                } else {
                    relays[at].block()
                }
                sleep(time).await;
                relays[at].heal();
                relays[at].reset();
            }
            kill => {
                let victims = if kill == 4 { 0..2 } else { at..at + 1 };
                for at in victims.clone() {
                    replicas[at].take().unwrap().kill(&relays[at]).await;
                }
                sleep(Duration::from_millis(rng.u64(100..600))).await;
                // This spares the test the wait for a dead leader's Lease to run out. A live one
                // would not be told, so it is done only where the other has stopped renewing.
                if kill == 4 || !stage.is_lease_renewed(R::LEASE).await {
                    stage.cut_lease_short().await;
                }
                victims.for_each(|at| replicas[at] = start(at));
            }
        }
        sleep(Duration::from_millis(rng.u64(..1500))).await;
    }

    let writes = writer.stop().await;
    let state = stage.admin.state(&stage.configmaps).await;
    let deadline = tokio::time::Instant::now() + testkit::PATIENCE / 2;
    while !unhandled(&log, &state).is_empty() && tokio::time::Instant::now() < deadline {
        sleep(Duration::from_millis(200)).await;
    }
    let lost = unhandled(&log, &state);
    assert!(lost.is_empty(), "{} were lost: {lost:?}", lost.len());
    let terms = stage.admin.get(&format!("{leases}/lead")).await["spec"]["leaseTransitions"].take();
    println!("{writes} writes, {terms} takeovers");
    assert!(terms.as_u64() >= Some(10), "{terms}");
    for replica in replicas.into_iter().flatten() {
        replica.stop().await;
    }
}

#[tokio::test]
async fn exit_code_zero_means_that_every_change_was_handled() {
    let trials = (0..16).map(async |seed| {
        let (stage, mut rng) = (Stage::shared().await, Rng::with_seed(seed));
        for number in 0..6 {
            stage.create(&format!("map-{number}")).await;
        }
        let (log, state) =
            (stage.file("log"), format!("--state {}", stage.file("state").display()));
        let flags = rng.choice(["", "--debounce 1m", "--batch", "--leader-elect lead", &state]);
        let (can_finish, script) = match rng.u8(..3) {
            0 => (false, format!(r#"[ "$VIGIL_NAME" = map-1 ] && {APPEND}"#)),
            1 => (true, format!("sleep 2; {APPEND}")),
            _ => (true, APPEND.into()),
        };
        let is_signalled = rng.u8(..4) == 0;
        let line = format!("watch cm --status-events --timeout 8s {} -- sh -c", flags.unwrap());
        let mut run = Run::start(stage.command(&line).arg(script).arg(&log));
        sleep(Duration::from_secs(4)).await;
        stage.admin.touch(&stage.configmaps, "map-2").await;
        stage.admin.delete(&stage.configmaps, "map-1").await;
        if is_signalled {
            run.signal(Signal::TERM);
        }
        let code = run.exit_code().await;
        let lost = unhandled(&log, &stage.admin.state(&stage.configmaps).await);
        assert!(code != Some(0) || lost.is_empty(), "seed {seed} lost {lost:?}");
        assert!(code != Some(0) || can_finish && !is_signalled, "seed {seed}");
        assert!(matches!(code, Some(0 | 4 | 143)), "seed {seed}: {}", run.stderr());
        code == Some(0)
    });
    assert!(join_all(trials).await.contains(&true));
}
