//! The logs of a pod, or of a workload's pods.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_core::Stream;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{BoxFuture, Query};
use crate::{
    Result,
    call::Call,
    logs::{self, Containers, LineReader, LogLine, Options, Origin, Pod, Read},
    selection::{Selection, workload::pod_kind},
};

impl<K> Query<K> {
    /// The logs of the matching pods or, for a named Deployment, StatefulSet, DaemonSet,
    /// ReplicaSet, Job, Service or anything else with a `spec.selector`, of the pods it selects.
    pub fn logs(&self) -> Logs {
        Logs {
            query: self.clone().cast(),
            options: Options::default(),
            wrap_up: CancellationToken::new(),
        }
    }
}

/// A request for logs, made by [`Query::logs`]. Await it for the lines.
#[derive(Debug)]
#[must_use = "nothing is read until this is awaited"]
pub struct Logs {
    query: Query<Value>,
    options: Options,
    pub(crate) wrap_up: CancellationToken,
}

impl Logs {
    /// Reads this container, in place of each pod's default one.
    pub fn container(mut self, name: impl Into<String>) -> Self {
        self.options.containers = Containers::Named(name.into());
        self
    }

    /// Reads every container, init containers included.
    pub fn all_containers(mut self) -> Self {
        self.options.containers = Containers::All;
        self
    }

    /// Follows through faults, with no line lost or repeated. It waits for the workload and its
    /// pods, and picks up new pods and restarted containers.
    ///
    /// It ends when a named pod or a Job has finished, or when the workload and its pods are gone.
    /// Where lines can no longer be had, as after a rotation, it yields
    /// [`LogGap`](crate::ErrorKind::LogGap) and goes on.
    ///
    /// With [`previous`](Self::previous) or [`limit_bytes`](Self::limit_bytes) there is nothing to
    /// resume, so it reads the pods that exist now, and a broken connection is an error.
    pub fn follow(self) -> Self {
        self.param("follow", true)
    }

    /// With [`follow`](Self::follow): fails if no container has started after this
    /// long. By default it waits for ever.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.options.start_timeout = Some(limit);
        self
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

    /// Leaves out lines from before this time, which the server rounds down to a second.
    pub fn since_time(mut self, time: SystemTime) -> Self {
        let Ok(time) = jiff::Timestamp::try_from(time) else {
            self.query = self.query.misused("the time to start at is out of range");
            return self;
        };
        self.param("sinceTime", format_args!("{time:.0}"))
    }

    /// Reads the container's run before its last restart.
    pub fn previous(self) -> Self {
        self.param("previous", true)
    }

    /// Starts each line with its time, in RFC 3339.
    pub fn timestamps(self) -> Self {
        self.param("timestamps", true)
    }

    /// Ends each log after about this many bytes.
    pub fn limit_bytes(self, bytes: u64) -> Self {
        self.param("limitBytes", bytes)
    }

    pub(crate) fn param(mut self, name: &'static str, value: impl ToString) -> Self {
        self.options.parameters.insert(name, value.to_string());
        self
    }

    fn has(&self, parameter: &str) -> bool {
        self.options.parameters.contains_key(parameter)
    }

    async fn start(self) -> Result<LogLines> {
        let collection = self.query.collection()?;
        let is_workload = collection.kind != pod_kind();
        if is_workload || collection.name.is_some() {
            self.query.object_path("logs")?;
        }
        if self.has("follow") && !self.has("previous") && !self.has("limitBytes") {
            return Ok(LogLines(
                logs::follow(self.query.watch_spec(), self.options, self.wrap_up)?.boxed(),
            ));
        }
        let pods = self.pods().await?;
        let origins = pods.iter().flat_map(|pod| pod.origins(&self.options.containers));
        let mut sources = origins.map(|origin| self.source(origin)).collect::<Result<Vec<_>>>()?;
        if sources.len() == 1
            && let Some(only) = sources.pop()
        {
            return Ok(LogLines(only.open().await?.fuse().boxed()));
        }
        let logs =
            sources.into_iter().map(|source| stream::once(source.open()).try_flatten().boxed());
        Ok(LogLines(match self.has("follow") {
            true => stream::select_all(logs).boxed(),
            false => stream::iter(Vec::from_iter(logs)).flatten().boxed(),
        }))
    }

    async fn pods(&self) -> Result<Vec<Pod>> {
        let collection = self.query.collection()?;
        let pods = if collection.kind != pod_kind() {
            let selection = Selection::by_workload(pod_kind(), &self.query.get().await?)?;
            Query { selection, ..self.query.clone() }
        } else if collection.name.is_some() {
            return Ok(vec![self.query.clone().cast().get().await?]);
        } else {
            self.query.clone()
        };
        pods.list_stream().and_then(|pod| future::ready(pod.view())).try_collect().await
    }

    fn source(&self, origin: Arc<Origin>) -> Result<Source> {
        let mut call = origin.call(&self.query.client, &self.options.parameters)?;
        call.timeout = self.query.settings.timeout;
        Ok(Source { call, origin, follow: self.has("follow") })
    }
}

impl IntoFuture for Logs {
    type Output = Result<LogLines>;
    type IntoFuture = BoxFuture<LogLines>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

/// Lines from one or more pods. An `Err` ends that container's log, unless it tells of a
/// [gap](crate::ErrorKind::LogGap), and the others go on.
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

/// One container's log, read once.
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
        Ok(stream::try_unfold((self, LineReader::new(reply)), |(source, mut reader)| async {
            let read =
                reader.next(Duration::MAX).await.map_err(|error| source.call.blame(error))?;
            let Read::Piece(bytes, end) = read else { return Ok(None) };
            Ok(Some((LogLine::new(&source.origin, &bytes, end), (source, reader))))
        }))
    }
}
