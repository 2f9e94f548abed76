//! Runs the reader for one container, within the limits that all logs of a request share.

use std::{sync::Arc, time::Duration};

use http::HeaderMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::{
    LogLine, Options,
    line::Origin,
    pod::{Pod, Status},
    reader::{Body, Host, Line, LogOptions, Reader},
};
use crate::{Client, Error, ErrorKind, Result, call::get};

/// How many bytes of lines may wait for the consumer.
const WAITING_BYTES: usize = 1 << 20;
/// How many answers that are not followed are read at once, and how many followed ones may be held
/// up by the consumer. Each can hold a window of 1 MiB.
const READINGS: usize = 12;

/// Lines or an error, and the room that they take until the consumer has them.
pub(super) type Delivery = (Result<Vec<LogLine>>, Option<OwnedSemaphorePermit>);

/// What all containers of one request share.
pub(super) struct Shared {
    pub(super) client: Client,
    pub(super) options: Options,
    pub(super) timeout: Duration,
    give_up_after: Option<Duration>,
    deliveries: mpsc::UnboundedSender<Delivery>,
    room: Arc<Semaphore>,
    readings: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    held_up: Arc<Semaphore>,
}

pub(super) struct Container {
    shared: Arc<Shared>,
    origin: Arc<Origin>,
    pod_uid: String,
    /// Its node had ended the pod before the request, and other pods may serve in its place.
    eviction: Option<String>,
    stream: Option<OwnedSemaphorePermit>,
    held_up: Option<OwnedSemaphorePermit>,
}

impl Shared {
    pub(super) fn new(
        client: Client,
        options: Options,
        timeout: Duration,
        give_up_after: Option<Duration>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Delivery>) {
        let (deliveries, receiver) = mpsc::unbounded_channel();
        let most = options.most_requests.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let readings = most.div_ceil(4).clamp(1, READINGS);
        let shared = Self {
            client,
            options,
            timeout,
            give_up_after,
            deliveries,
            room: Semaphore::new(WAITING_BYTES).into(),
            readings: Semaphore::new(readings).into(),
            streams: Semaphore::new(most.saturating_sub(readings)).into(),
            held_up: Semaphore::new(READINGS).into(),
        };
        (shared.into(), receiver)
    }

    pub(super) fn fail(&self, error: Error) {
        let _ = self.deliveries.send((Err(error), None));
    }
}

impl Container {
    pub(super) fn new(
        shared: &Arc<Shared>,
        origin: Arc<Origin>,
        pod: &Pod,
        is_one_of_many: bool,
    ) -> Self {
        let (shared, pod_uid) = (shared.clone(), pod.metadata.uid.clone());
        let eviction = if is_one_of_many { pod.eviction().map(Into::into) } else { None };
        Self { shared, origin, pod_uid, eviction, stream: None, held_up: None }
    }

    /// Reads the log as far as it goes now. It tells whether the container had one to give.
    pub(super) async fn read_once(mut self, never_started: Option<Error>) -> bool {
        let options = LogOptions { follow: false, ..self.shared.options.log.clone() };
        let outcome = Reader::new(&mut self, options, None).read().await;
        self.report(outcome.map_err(|error| never_started.unwrap_or(error)))
    }

    /// `was_there` tells a pod that existed at the start from one that came later.
    pub(super) async fn follow(mut self, status: watch::Receiver<Status>, was_there: bool) {
        let options = self.shared.options.log.clone();
        let reader = Reader::new(&mut self, options, Some(status.clone()));
        let outcome = if was_there { reader } else { reader.with_every_run() }.read().await;
        self.report(outcome.and_then(|()| status.borrow().never_started().map_or(Ok(()), Err)));
    }

    /// Passes an error on. An evicted pod's lack of a log is none, and gives false.
    fn report(&self, outcome: Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        let name = self.origin.describe();
        if let Some(reason) = &self.eviction
            && !error.is_forbidden()
        {
            tracing::info!("{name} has no log, since its node has ended it ({reason})");
            return false;
        }
        self.shared.fail(error.context(name));
        true
    }
}

impl Host for &mut Container {
    async fn open(&self, options: LogOptions, is_aside: bool) -> Result<Body> {
        let Shared { client, readings, timeout, .. } = &*self.shared;
        let mut turn = if is_aside { None } else { readings.clone().acquire_owned().await.ok() };
        // A followed stream takes its turn only until it is open.
        let held = if options.follow { None } else { turn.take() };
        self.origin.open(client, options, (&HeaderMap::new(), *timeout), held).await
    }

    async fn send(&mut self, lines: Vec<Line>) -> Result<()> {
        let bytes: usize = lines.iter().map(|(bytes, _)| bytes.len() + size_of::<LogLine>()).sum();
        let room =
            self.shared.room.clone().acquire_many_owned(bytes.min(WAITING_BYTES) as u32).await;
        let lines =
            lines.into_iter().map(|(bytes, is_cut)| LogLine::new(&self.origin, bytes, is_cut));
        let sent = self.shared.deliveries.send((Ok(lines.collect()), room.ok()));
        self.held_up = None;
        sent.map_err(|_| Error::new(ErrorKind::Closed, "the log's reader has gone"))
    }

    async fn tell_of_gap(&mut self, gap: Error) -> Result<()> {
        self.shared.fail(gap.context(self.name()));
        Ok(())
    }

    async fn is_replaced(&self) -> Result<bool> {
        match get::<Pod>(&self.shared.client, &self.origin.pod_path()?).await {
            Ok(pod) => Ok(pod.is_none_or(|pod| pod.metadata.uid != self.pod_uid)),
            Err(error) if error.is_forbidden() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// A stream that the consumer holds up goes on filling its window, so only a few may stay open.
    fn may_follow(&mut self, has_lines: bool) -> bool {
        let Shared { room, streams, held_up, .. } = &*self.shared;
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_owned().ok();
        let is_held_up = has_lines && room.available_permits() == 0;
        self.held_up =
            if is_held_up { self.held_up.take().or_else(|| take(held_up)) } else { None };
        self.stream = self.stream.take().or_else(|| take(streams));
        self.stream.is_some() && (!is_held_up || self.held_up.is_some())
    }

    fn give_up_after(&self) -> Option<Duration> {
        self.shared.give_up_after
    }

    fn name(&self) -> String {
        self.origin.describe()
    }
}
