//! The logs of a pod, or of a workload's pods.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, SystemTime},
};

use futures_core::Stream;
use futures_util::{FutureExt, StreamExt, future, stream};
use serde_json::Value;

use super::{BoxFuture, Query};
use crate::{
    Result,
    engine::Cancellation,
    logs::{self, Containers, LogLine, Options},
    selection::workload::pod_kind,
};

impl<K> Query<K> {
    /// The logs of the matching pods or, for a named Deployment, StatefulSet, DaemonSet,
    /// ReplicaSet or Job, of the pods that it owns. For a Service, or anything else that has only a
    /// `spec.selector`, they are those of the pods that it selects.
    pub fn logs(&self) -> Logs {
        Logs {
            query: self.clone().cast(),
            options: Options::default(),
            finish: future::pending().boxed().shared(),
        }
    }
}

/// A request for logs, made by [`Query::logs`]. Await it for the lines.
#[derive(derive_more::Debug)]
#[must_use = "nothing is read until this is awaited"]
#[debug("Logs({query:?}, {options:?})")]
pub struct Logs {
    query: Query<Value>,
    options: Options,
    finish: Cancellation,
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
    pub fn follow(mut self) -> Self {
        self.options.log.follow = true;
        self
    }

    /// Keeps about this many requests for logs open at most. With [`follow`](Self::follow), the logs
    /// for which no stream is left are asked for every second. By default each has its stream.
    pub fn max_requests(mut self, requests: usize) -> Self {
        self.options.most_requests = Some(requests);
        self
    }

    /// With [`follow`](Self::follow): fails if no container has started after this
    /// long. By default it waits for ever.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.options.start_timeout = Some(limit);
        self
    }

    /// Starts this many lines before the end of each log.
    pub fn tail(mut self, lines: u32) -> Self {
        self.options.log.tail_lines = Some(lines.into());
        self
    }

    /// Leaves out lines older than this.
    pub fn since(mut self, age: Duration) -> Self {
        let seconds = age.as_nanos().div_ceil(1_000_000_000).clamp(1, i32::MAX as u128);
        self.options.log.since_seconds = Some(seconds as u64);
        self
    }

    /// Leaves out lines from before this time, which the server rounds down to a second.
    pub fn since_time(mut self, time: SystemTime) -> Self {
        match jiff::Timestamp::try_from(time)
            .and_then(|it| jiff::Timestamp::from_second(it.as_second()))
        {
            Ok(time) => self.options.log.since_time = Some(time),
            Err(_) => self.query = self.query.misused("the time to start at is out of range"),
        }
        self
    }

    /// Reads the container's run before its last restart. That has ended, so nothing is followed.
    pub fn previous(mut self) -> Self {
        self.options.log.previous = true;
        self
    }

    /// Starts each line with its time, in RFC 3339.
    pub fn timestamps(mut self) -> Self {
        self.options.log.timestamps = true;
        self
    }

    /// Ends each log after this many bytes.
    pub fn limit_bytes(mut self, bytes: u64) -> Self {
        self.options.log.limit_bytes = Some(bytes);
        self
    }

    /// With [`follow`](Self::follow): once `signal` completes, each log is read to its present end
    /// and no further.
    pub fn finish_on(mut self, signal: impl Future<Output: Send> + Send + 'static) -> Self {
        self.finish = signal.map(drop).boxed().shared();
        self
    }

    /// Has the API server accept any certificate from the kubelet, as kubectl's flag does.
    pub fn insecure_skip_tls_verify_backend(mut self) -> Self {
        self.options.log.insecure_skip_tls_verify_backend = true;
        self
    }

    async fn start(self) -> Result<LogLines> {
        let Self { query, options, finish } = self;
        let collection = query.collection()?;
        if collection.kind != pod_kind() || collection.name.is_some() {
            query.object_path("logs")?;
        }
        let is_one_log = collection.kind == pod_kind()
            && collection.name.is_some()
            && !matches!(options.containers, Containers::All);
        let is_read_once = !options.log.follow || options.log.previous;
        let mut lines = logs::read(query.watch_spec(), options, query.settings.timeout, finish)
            .await?
            .fuse()
            .boxed();
        // If the only log cannot be had, that is an error of the call.
        let first = if is_one_log && is_read_once { lines.next().await.transpose()? } else { None };
        Ok(LogLines(stream::iter(first.map(Ok)).chain(lines).boxed()))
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
#[derive(derive_more::Debug)]
#[must_use = "a stream does nothing until it is read"]
#[debug("LogLines {{ .. }}")]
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
