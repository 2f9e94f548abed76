//! Serves recorded pods over TLS and HTTP/2, in numbers and at rates that a real server cannot.

use super::client::Job;
use super::cluster::Cluster;
use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use testkit::{Proxy, Reply, Seen};
use tokio::sync::{Mutex, mpsc};

const OBJECTS_PER_CHUNK: usize = 25;

pub struct Recording(Vec<Recorded>);

/// A pod's JSON, less its first brace and its version.
struct Recorded {
    through_name: String,
    until_version: String,
    rest: String,
}

impl Recording {
    pub fn of(list: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Vec<&'a RawValue>,
        }
        let cut = |json: &str| {
            let value_of = |key: &str| {
                let start = json.find(key)? + key.len();
                Some(start..start + json[start..].find('"')?)
            };
            let (name, version) = (value_of(r#""name":""#)?, value_of(r#""resourceVersion":""#)?);
            Some(Recorded {
                through_name: json[1..name.end].into(),
                until_version: json.get(name.end..version.start)?.into(),
                rest: json[version.end..].into(),
            })
        };
        let items = serde_json::from_str::<List<'_>>(list)?.items;
        let pods = items.iter().map(|item| cut(item.get())).collect::<Option<_>>();
        pods.map(Self).context("a listed pod lacks its name or version")
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn mean_size(&self) -> f64 {
        let mut all = String::new();
        (0..self.len()).for_each(|pod| self.write(&mut all, pod, pod, 1));
        all.len() as f64 / self.len() as f64
    }

    /// One pod's identity with the contents of another. Numbers past the end give renamed copies.
    fn write(&self, json: &mut String, pod: usize, contents: usize, version: usize) {
        let Recorded { through_name, until_version, .. } = &self.0[pod % self.len()];
        let (copy, rest) = (pod / self.len(), &self.0[contents % self.len()].rest);
        json.extend(
            [through_name, &format!("-{copy}{until_version}{version}"), rest].map(|s| &**s),
        );
    }
}

/// Whose contents a changed pod gets.
#[derive(Clone, Copy)]
pub enum Change {
    /// The next in the list, which is mostly of the same workload.
    ToNeighbour,
    /// Any pod's. This is the worst case for kube-vigil's store, and for the allocator.
    ToStranger,
}

/// Serves one client.
pub struct Replay {
    _proxy: Proxy,
    kubeconfig: PathBuf,
    shared: Arc<Shared>,
    events: mpsc::Sender<String>,
}

struct Shared {
    recording: Arc<Recording>,
    pods: usize,
    /// A list gives every pod this version, so a relist finds that all have changed.
    version: AtomicUsize,
    /// An empty chunk ends the watch.
    events: Mutex<mpsc::Receiver<String>>,
}

impl Replay {
    pub fn start(cluster: &Cluster, pods: usize) -> Self {
        let (events, receiver) = mpsc::channel(4);
        let recording = cluster.recording.clone();
        let shared =
            Arc::new(Shared { recording, pods, version: 1.into(), events: Mutex::new(receiver) });
        let (proxy, script) = (Proxy::start(&cluster.plane), shared.clone());
        proxy.script(move |call| std::future::ready(script.clone().answer(&call.request)));
        let kubeconfig = cluster.plane.kubeconfig_for(proxy.addr());
        Self { _proxy: proxy, kubeconfig, shared, events }
    }

    pub fn job<'a>(&'a self, cluster: &'a Cluster, events: usize) -> Job<'a> {
        Job { kubeconfig: &self.kubeconfig, objects: self.shared.pods, events, ..cluster.job() }
    }

    /// Changes random pods, as fast as the client reads.
    pub async fn modify(&self, count: usize, change: Change) -> Result<()> {
        let pods = (0..count).map(|_| fastrand::usize(..self.shared.pods));
        self.send("MODIFIED", pods, change).await
    }

    pub async fn delete_all(&self) -> Result<()> {
        let mut pods = Vec::from_iter(0..self.shared.pods);
        fastrand::shuffle(&mut pods);
        self.send("DELETED", pods.into_iter(), Change::ToNeighbour).await
    }

    /// Makes the client list again.
    pub async fn expire(&self) -> Result<()> {
        self.shared.version.fetch_add(1, Relaxed);
        let status = r#"{"kind":"Status","status":"Failure","reason":"Expired","code":410}"#;
        self.events.send(format!("{{\"type\":\"ERROR\",\"object\":{status}}}\n")).await?;
        Ok(self.events.send(String::new()).await?)
    }

    async fn send(
        &self,
        event_type: &str,
        pods: impl Iterator<Item = usize>,
        change: Change,
    ) -> Result<()> {
        let start =
            format!(r#"{{"type":"{event_type}","object":{{"kind":"Pod","apiVersion":"v1","#);
        for pods in Vec::from_iter(pods).chunks(OBJECTS_PER_CHUNK) {
            let mut chunk = String::with_capacity(OBJECTS_PER_CHUNK * 12_000);
            for &pod in pods {
                let version = self.shared.version.fetch_add(1, Relaxed) + 1;
                chunk.push_str(&start);
                let contents = match change {
                    Change::ToNeighbour => pod + 1,
                    Change::ToStranger => fastrand::usize(..),
                };
                self.shared.recording.write(&mut chunk, pod, contents, version);
                chunk.push_str("}\n");
            }
            testkit::soon("the client to read on", self.events.send(chunk)).await?;
        }
        Ok(())
    }
}

impl Shared {
    fn answer(self: Arc<Self>, request: &Seen) -> Reply {
        if request.is_streaming_list() {
            return Reply::status(422, "Invalid");
        }
        let chunks = if request.is_watch() {
            let next = async |shared: Arc<Self>| {
                let chunk = shared.events.lock().await.recv().await?;
                (!chunk.is_empty()).then_some((chunk, shared))
            };
            stream::unfold(self, next).boxed()
        } else {
            stream::iter(self.page(request)).boxed()
        };
        Reply { body: chunks.map(|chunk| Ok(chunk.into())).boxed(), ..Reply::new(200, "") }
    }

    fn page(self: Arc<Self>, request: &Seen) -> impl Iterator<Item = String> + use<> {
        let number = |name| request.param(name).and_then(|value| value.parse::<usize>().ok());
        let first = number("continue").unwrap_or(0);
        let end = number("limit").map_or(self.pods, |limit| self.pods.min(first + limit));
        let next = if end < self.pods { end.to_string() } else { String::new() };
        let version = self.version.load(Relaxed);
        let metadata = format!(r#"{{"resourceVersion":"{version}","continue":"{next}"}}"#);
        let head =
            format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{metadata},"items":["#);
        let items = (first..end).step_by(OBJECTS_PER_CHUNK).map(move |from| {
            let mut chunk = String::with_capacity(OBJECTS_PER_CHUNK * 12_000);
            for pod in from..end.min(from + OBJECTS_PER_CHUNK) {
                chunk.push_str(if pod == first { "{" } else { ",{" });
                self.recording.write(&mut chunk, pod, pod, version);
            }
            chunk
        });
        [head].into_iter().chain(items).chain(["]}".into()])
    }
}
