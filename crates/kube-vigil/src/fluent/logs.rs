//! The logs of a pod, or of a workload's pods.

use std::{
    collections::BTreeMap,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_core::Stream;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use http::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{BoxFuture, Query};
use crate::{
    Result,
    call::{Call, Reply},
    selection::{Selection, workload::pod_kind},
};

/// A longer line arrives in pieces, so that a log without newlines cannot fill the memory.
const LINE_LIMIT: usize = 1 << 20;
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

impl<K> Query<K> {
    /// The logs of the matching pods or, for a named Deployment, StatefulSet, DaemonSet,
    /// ReplicaSet, Job, Service or anything else with a `spec.selector`, of the pods it selects.
    pub fn logs(&self) -> Logs {
        Logs { query: self.clone().cast(), container: None, follow: false, params: BTreeMap::new() }
    }
}

/// A request for logs, made by [`Query::logs`]. Await it for the lines.
#[derive(Debug)]
#[must_use = "nothing is read until this is awaited"]
pub struct Logs {
    query: Query<Value>,
    container: Option<String>,
    follow: bool,
    params: BTreeMap<&'static str, String>,
}

impl Logs {
    /// Reads this container, in place of each pod's default one.
    pub fn container(mut self, name: impl Into<String>) -> Self {
        self.container = Some(name.into());
        self
    }

    /// Goes on until the containers stop, with the pods' lines interleaved as they come.
    /// Pods that appear later are not added, and a broken connection is an error.
    pub fn follow(mut self) -> Self {
        self.follow = true;
        self.param("follow", true)
    }

    /// Starts this many lines before the end of each log.
    pub fn tail(self, lines: u32) -> Self {
        self.param("tailLines", lines)
    }

    /// Leaves out lines older than this.
    pub fn since(self, age: Duration) -> Self {
        self.param(
            "sinceSeconds",
            age.as_nanos().div_ceil(1_000_000_000).clamp(1, i32::MAX as u128),
        )
    }

    /// Reads the container's run before its last restart.
    pub fn previous(self) -> Self {
        self.param("previous", true)
    }

    /// Starts each line with its time, in RFC 3339.
    pub fn timestamps(self) -> Self {
        self.param("timestamps", true)
    }

    fn param(mut self, name: &'static str, value: impl ToString) -> Self {
        self.params.insert(name, value.to_string());
        self
    }

    async fn start(self) -> Result<LogLines> {
        let mut sources = Vec::new();
        for pod in self.pods().await? {
            sources.push(self.source(pod)?);
        }
        if sources.len() == 1
            && let Some(only) = sources.pop()
        {
            return Ok(LogLines(only.open().await?.fuse().boxed()));
        }
        let logs =
            sources.into_iter().map(|source| stream::once(source.open()).try_flatten().boxed());
        Ok(LogLines(match self.follow {
            true => stream::select_all(logs).boxed(),
            false => stream::iter(Vec::from_iter(logs)).flatten().boxed(),
        }))
    }

    async fn pods(&self) -> Result<Vec<Pod>> {
        let collection = self.query.collection()?;
        let pods = if collection.kind != pod_kind() {
            self.query.object_path("logs")?;
            let workload = self.query.get().await?;
            Query { selection: Selection::by_workload(pod_kind(), &workload)?, ..self.all_pods() }
        } else if collection.name.is_some() {
            self.query.object_path("logs")?;
            return Ok(vec![self.query.clone().cast().get().await?]);
        } else {
            self.query.clone()
        };
        pods.list_stream().and_then(|pod| future::ready(pod.view())).try_collect().await
    }

    fn all_pods(&self) -> Query<Value> {
        Query { settings: self.query.settings.clone(), ..self.query.client.dynamic(pod_kind()) }
    }

    fn source(&self, Pod { mut metadata, spec }: Pod) -> Result<Source> {
        let names = || spec.containers.iter().map(|container| container.name.clone());
        let preferred = metadata.annotations.remove(DEFAULT_CONTAINER);
        let container = (self.container.clone())
            .or(preferred.filter(|preferred| names().any(|name| name == *preferred)))
            .or_else(|| names().next())
            .unwrap_or_default();
        let pod = self.all_pods().in_namespace(&metadata.namespace).named(&metadata.name);
        let call = pod.call(Method::GET, pod.object_path("logs")? + "/log");
        let call = call.accept("application/json, */*").param("container", &container);
        Ok(Source {
            call: self.params.iter().fold(call, |call, (name, value)| call.param(name, value)),
            origin: Arc::new(Origin {
                namespace: metadata.namespace,
                pod: metadata.name,
                container,
            }),
            follow: self.follow,
        })
    }
}

impl IntoFuture for Logs {
    type Output = Result<LogLines>;
    type IntoFuture = BoxFuture<LogLines>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// Lines from one or more pods. An `Err` ends that pod's log, and the others go on.
#[must_use = "a stream does nothing until it is read"]
pub struct LogLines(stream::BoxStream<'static, Result<LogLine>>);

impl LogLines {
    /// The next line, or `None` once every log has ended.
    pub async fn next(&mut self) -> Option<Result<LogLine>> {
        self.0.next().await
    }
}

impl Stream for LogLines {
    type Item = Result<LogLine>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for LogLines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogLines").finish_non_exhaustive()
    }
}

/// One line of a container's log.
#[derive(Clone, Debug)]
pub struct LogLine {
    origin: Arc<Origin>,
    text: String,
}

impl LogLine {
    /// The pod's namespace.
    pub fn namespace(&self) -> &str {
        &self.origin.namespace
    }

    /// The pod's name.
    pub fn pod(&self) -> &str {
        &self.origin.pod
    }

    /// The container's name.
    pub fn container(&self) -> &str {
        &self.origin.container
    }

    /// The line without its ending, and with any control characters that the container wrote.
    /// What is not UTF-8 becomes U+FFFD. A line of more than 1 MiB arrives in pieces.
    pub fn text(&self) -> &str {
        &self.text
    }
}

#[derive(Debug)]
struct Origin {
    namespace: String,
    pod: String,
    container: String,
}

struct Source {
    call: Call,
    origin: Arc<Origin>,
    follow: bool,
}

impl Source {
    async fn open(self) -> Result<impl Stream<Item = Result<LogLine>>> {
        let mut reply = self.call.open().await?;
        if self.follow {
            reply.lift_deadline();
        }
        let reader = LineReader { reply, unread: Bytes::new() };
        Ok(stream::try_unfold((self, reader), |(source, mut reader)| async {
            let text = reader.next().await.map_err(|error| source.call.blame(error))?;
            Ok(text.map(|text| (LogLine { origin: source.origin.clone(), text }, (source, reader))))
        }))
    }
}

struct LineReader {
    reply: Reply,
    unread: Bytes,
}

impl LineReader {
    async fn next(&mut self) -> Result<Option<String>> {
        let text = |line: &[u8]| String::from_utf8_lossy(line).into_owned();
        let mut line = Vec::new();
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                line.extend_from_slice(&self.unread[..end]);
                self.unread.advance(end + 1);
                return Ok(Some(text(line.strip_suffix(b"\r").unwrap_or(&line))));
            }
            line.extend_from_slice(&std::mem::take(&mut self.unread));
            if line.len() > LINE_LIMIT {
                // Cut before the last character, which may not be all here yet.
                let tail = line.iter().rev().take(4).position(|byte| byte & 0xC0 != 0x80);
                self.unread = line.split_off(line.len() - 1 - tail.unwrap_or(0)).into();
                return Ok(Some(text(&line)));
            }
            match self.reply.chunk().await? {
                Some(chunk) => self.unread = chunk,
                None => return Ok((!line.is_empty()).then(|| text(&line))),
            }
        }
    }
}

#[derive(Deserialize)]
struct Pod {
    metadata: PodMetadata,
    spec: PodSpec,
}

#[derive(Deserialize)]
struct PodMetadata {
    namespace: String,
    name: String,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
}
