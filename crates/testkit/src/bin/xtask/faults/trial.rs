//! One scenario's cast: every client watches the same ten objects, each over a link of its own.

use super::Lab;
use super::client::Client;
use super::link::Link;
use super::operator::Operator;
use super::scenario::Scenario;
use super::table::Cell;
use crate::age::History;
use crate::observer::{Miss, Observer};
use anyhow::{Result, anyhow, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use testkit::{Admin, ControlPlane, PATIENCE, Relay, State, User, path};
use tokio::sync::MutexGuard;

/// How long a scenario keeps the machine to itself after its fault, for the quick recoveries.
const UNDISTURBED: Duration = Duration::from_secs(13);

pub struct Trial<'a> {
    lab: &'a Lab,
    scenario: Scenario,
    pub admin: Admin,
    pub collection: String,
    pub subjects: Vec<Subject>,
    /// It has objects of its own, which change whenever the others' do.
    pub operator: Option<Operator>,
    history: Mutex<History>,
}

pub struct Subject {
    pub client: Client,
    pub user: User,
    pub started: Instant,
    pub observer: Observer,
    pub link: Link,
}

impl<'a> Trial<'a> {
    /// Starts the clients, and waits until each has listed and has then seen a live event.
    pub async fn start(
        lab: &'a Lab,
        plane: &ControlPlane,
        upstream: SocketAddr,
        scenario: Scenario,
    ) -> Result<Self> {
        let admin = plane.admin();
        let namespace = admin.namespace().await;
        let collection = path(scenario.resource(), &namespace);
        let mut trial = Self {
            lab,
            scenario,
            admin,
            collection,
            subjects: Vec::new(),
            operator: None,
            history: Mutex::default(),
        };
        for number in 0..10 {
            trial.create(&format!("object-{number}")).await;
        }
        let mut clients = lab.clients.clone();
        clients.retain(|client| scenario.includes(*client, lab.quick));
        if clients.extract_if(.., |client| *client == Client::Operator).count() > 0 {
            trial.operator = Some(Operator::start(lab, plane, upstream, scenario).await?);
        }
        // Ours comes last: a watch that is about to be renewed anyway would notice a fault sooner.
        for batch in clients.chunks(4).rev() {
            for client in batch {
                trial.subjects.push(trial.launch(plane, upstream, *client, &namespace).await?);
            }
            trial.settle().await?;
        }
        // A write would make the server send bookmarks to the watches that began before it.
        if scenario.resource() != "secrets" {
            trial.admin.touch(&trial.collection, "object-0").await;
            trial.settle().await?;
        }
        trial.record(Instant::now()).await;
        Ok(trial)
    }

    async fn launch(
        &self,
        plane: &ControlPlane,
        upstream: SocketAddr,
        client: Client,
        namespace: &str,
    ) -> Result<Subject> {
        let link = Link::start(plane, upstream, self.scenario.route()).await?;
        let user = plane.superuser();
        let mut command =
            self.command(plane, client, &plane.kubeconfig_as(link.entrance, &user), namespace)?;
        command
            .stderr(File::create(self.lab.logs.join(format!("{}-{client}.log", self.scenario)))?);
        let observer = Observer::start(&mut command, self.scenario == Scenario::Restore, |_| {})?;
        Ok(Subject { client, user, started: Instant::now(), observer, link })
    }

    fn command(
        &self,
        plane: &ControlPlane,
        client: Client,
        kubeconfig: &Path,
        namespace: &str,
    ) -> Result<Command> {
        let resource = self.scenario.resource();
        let mut ours = plane.command(&self.lab.command, kubeconfig);
        match client {
            Client::Peer(peer) => {
                return Ok(peer.build()?.command(plane, kubeconfig, resource, namespace));
            }
            Client::Proxied(peer) => {
                let driver = peer.build()?;
                ours.args(["proxy", "--"])
                    .arg(driver.program)
                    .args(driver.script)
                    .args([resource, namespace]);
            }
            Client::ToKube => {
                let mut watcher = plane.command(&self.lab.kube_watcher, kubeconfig);
                watcher.arg(namespace);
                return Ok(watcher);
            }
            Client::Operator => unreachable!("the operator is no watcher"),
            Client::Ours => {
                ours.args(["watch", resource, "-n", namespace, "-o", "json", "--status-events"]);
                ours.args(
                    self.scenario
                        .max_staleness(self.lab.quick)
                        .map(|limit| format!("--max-staleness={limit}s")),
                );
            }
        }
        Ok(ours)
    }

    async fn create(&self, name: &str) {
        self.admin.create(&self.collection, &json!({"metadata": {"name": name}})).await;
    }

    /// Waits until every client is right, as it must be before the fault.
    pub async fn settle(&self) -> Result<()> {
        let (state, deadline) =
            (self.admin.state(&self.collection).await, Instant::now() + PATIENCE);
        for Subject { client, observer, .. } in &self.subjects {
            observer
                .reaches(&state, deadline)
                .await
                .map_err(|miss| anyhow!("{client} did not get ready: {miss:?}"))?;
        }
        if let Some(operator) = &self.operator {
            let cell = operator.recovery(Instant::now(), PATIENCE).await;
            ensure!(matches!(cell, Cell::Seconds(_)), "the operator did not get ready: {cell}");
        }
        Ok(())
    }

    pub fn each_relay(&self, fault: impl Fn(&Relay)) {
        self.subjects.iter().for_each(|subject| fault(&subject.link.relay));
        self.operator.iter().for_each(|operator| fault(&operator.link.relay));
    }

    /// Updates one object, deletes one, re-creates one and adds one. Seven stay as they are.
    pub async fn change(&self) -> State {
        let began = Instant::now();
        self.admin.touch(&self.collection, "object-1").await;
        self.admin.delete(&self.collection, "object-2").await;
        self.admin.delete(&self.collection, "object-3").await;
        self.create("object-3").await;
        self.create("new").await;
        let state = self.record(began).await;
        if let Some(operator) = &self.operator {
            operator.sites.disturb().await;
        }
        state
    }

    /// Gives the first object 10 kB of new data.
    pub async fn rewrite(&self) {
        let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(10_000).collect();
        let ours = async {
            let began = Instant::now();
            self.admin.patch(&self.collection, "object-0", &json!({"data": {"text": text}})).await;
            self.record(began).await;
        };
        let sites =
            self.operator.iter().map(|operator| operator.sites.set_content("site-0", &text));
        tokio::join!(ours, join_all(sites));
    }

    /// Notes the state that the writes since then have made.
    async fn record(&self, began: Instant) -> State {
        let state = self.admin.state(&self.collection).await;
        self.history.lock().push(began, state.clone());
        state
    }

    /// The oldest data that kube-vigil passed as current.
    pub fn oldest_passed(&self) -> Option<Duration> {
        self.subjects
            .iter()
            .find_map(|subject| subject.observer.oldest_passed(&self.history.lock()))
    }

    /// The seconds from `since` until each client's view equals `state`.
    pub async fn recoveries(
        &self,
        state: &State,
        since: Instant,
        turn: MutexGuard<'_, ()>,
    ) -> Vec<(Client, Cell)> {
        let recovery = async |subject: &Subject| {
            let cell = match subject.observer.reaches(state, since + self.lab.cutoff).await {
                Ok(at) => Cell::Seconds((at - since).as_secs_f64()),
                Err(Miss::TimedOut) => Cell::Over(self.lab.cutoff),
                Err(Miss::Exited) => Cell::Exited,
            };
            let wrong = match cell {
                Cell::Seconds(_) => String::new(),
                _ => format!(", wrong about {:?}", subject.observer.differences(state)),
            };
            eprintln!("{}: {}: {cell}{wrong}", self.scenario, subject.client);
            (subject.client, cell)
        };
        let of_operator = async |operator: &Operator| {
            let cell = operator.recovery(since, self.lab.cutoff).await;
            eprintln!("{}: operator: {cell}", self.scenario);
            (Client::Operator, cell)
        };
        let mut all = std::pin::pin!(async {
            let watchers = join_all(self.subjects.iter().map(recovery));
            let (watchers, operator) =
                tokio::join!(watchers, join_all(self.operator.iter().map(of_operator)));
            [watchers, operator].concat()
        });
        if let Ok(cells) = tokio::time::timeout(UNDISTURBED, &mut all).await {
            return cells;
        }
        drop(turn);
        all.await
    }

    pub fn count(&self, count: impl Fn(&Subject) -> usize) -> Vec<(Client, Cell)> {
        self.subjects.iter().map(|subject| (subject.client, Cell::Count(count(subject)))).collect()
    }
}
