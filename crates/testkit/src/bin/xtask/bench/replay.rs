//! Serves recorded pods over TLS and HTTP/2, in numbers and at rates that a real server cannot.

use super::{client::Job, cluster::Cluster, recording::Recording};
use anyhow::Result;
use futures_util::{StreamExt, stream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use testkit::{Proxy, Reply, Seen, protobuf};
use tokio::sync::{Mutex, mpsc};

const OBJECTS_PER_CHUNK: usize = 25;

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
    events: mpsc::Sender<Vec<u8>>,
}

struct Shared {
    recording: Arc<Recording>,
    pods: usize,
    /// What the client asked for in its list.
    is_protobuf: AtomicBool,
    /// A list gives every pod this version, so a relist finds that all have changed.
    version: AtomicUsize,
    /// An empty chunk ends the watch.
    events: Mutex<mpsc::Receiver<Vec<u8>>>,
}

impl Replay {
    pub fn start(cluster: &Cluster, pods: usize) -> Self {
        let (events, receiver) = mpsc::channel(4);
        let recording = cluster.recording.clone();
        let shared = Arc::new(Shared {
            recording,
            pods,
            is_protobuf: false.into(),
            version: 1.into(),
            events: Mutex::new(receiver),
        });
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
        let event = if self.shared.is_protobuf.load(Relaxed) {
            let status = [protobuf::field(4, "Expired"), protobuf::number_field(6, 410)].concat();
            protobuf::event("ERROR", &protobuf::body("v1", "Status", &status))
        } else {
            let status = r#"{"kind":"Status","status":"Failure","reason":"Expired","code":410}"#;
            format!("{{\"type\":\"ERROR\",\"object\":{status}}}\n").into()
        };
        self.events.send(event).await?;
        Ok(self.events.send(Vec::new()).await?)
    }

    async fn send(
        &self,
        event_type: &str,
        pods: impl Iterator<Item = usize>,
        change: Change,
    ) -> Result<()> {
        let Shared { recording, version, is_protobuf, .. } = &*self.shared;
        for pods in Vec::from_iter(pods).chunks(OBJECTS_PER_CHUNK) {
            let mut chunk = Vec::with_capacity(OBJECTS_PER_CHUNK * 12_000);
            for &pod in pods {
                let version = version.fetch_add(1, Relaxed) + 1;
                let contents = match change {
                    Change::ToNeighbour => pod + 1,
                    Change::ToStranger => fastrand::usize(..),
                };
                chunk.extend(if is_protobuf.load(Relaxed) {
                    let body =
                        protobuf::body("v1", "Pod", &recording.protobuf(pod, contents, version));
                    protobuf::event(event_type, &body)
                } else {
                    let members = &recording.json(pod, contents, version)[1..];
                    let object = format!(r#"{{"kind":"Pod","apiVersion":"v1",{members}"#);
                    format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n").into()
                });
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
        let is_protobuf =
            request.header("accept").is_some_and(|it| it.starts_with(protobuf::MEDIA_TYPE));
        self.is_protobuf.store(is_protobuf, Relaxed);
        let (chunks, suffix) = if request.is_watch() {
            let next = async |shared: Arc<Self>| {
                let chunk = shared.events.lock().await.recv().await?;
                (!chunk.is_empty()).then_some((chunk, shared))
            };
            (stream::unfold(self, next).boxed(), ";stream=watch")
        } else {
            (stream::iter([self.page(request, is_protobuf)]).boxed(), "")
        };
        let reply =
            Reply { body: chunks.map(|chunk| Ok(chunk.into())).boxed(), ..Reply::new(200, "") };
        if is_protobuf {
            return reply.with_header("content-type", &format!("{}{suffix}", protobuf::MEDIA_TYPE));
        }
        reply
    }

    fn page(&self, request: &Seen, is_protobuf: bool) -> Vec<u8> {
        let number = |name| request.param(name).and_then(|value| value.parse::<usize>().ok());
        let first = number("continue").unwrap_or(0);
        let end = number("limit").map_or(self.pods, |limit| self.pods.min(first + limit));
        let next = if end < self.pods { end.to_string() } else { String::new() };
        let version = self.version.load(Relaxed);
        if is_protobuf {
            let metadata = [protobuf::field(2, version.to_string()), protobuf::field(3, next)];
            let mut list = vec![protobuf::field(1, metadata.concat())];
            list.extend(
                (first..end)
                    .map(|pod| protobuf::field(2, self.recording.protobuf(pod, pod, version))),
            );
            return protobuf::body("v1", "PodList", &list.concat());
        }
        let items = Vec::from_iter((first..end).map(|pod| self.recording.json(pod, pod, version)))
            .join(",");
        let metadata = format!(r#"{{"resourceVersion":"{version}","continue":"{next}"}}"#);
        format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{metadata},"items":[{items}]}}"#)
            .into()
    }
}
