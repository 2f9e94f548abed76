//! Finds the pods whose logs are read, as they come and go, and knows when the last has ended.

use std::{collections::HashMap, future::poll_fn, sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use http::Method;
use serde_json::Value;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    LogLine, Options,
    container::{Container, Shared},
    ownership::Ownership,
    pod::{Pod, Status},
};
use crate::{
    Client, Error, ErrorKind, Event, Object, Reason, Result,
    call::Call,
    call::get,
    engine::{Cancellation, WatchSpec},
    error::invalid,
    listing::Listing,
    object::decode_json,
    selection::{Selection, path, workload::pod_kind},
    tracker::{Step, Tracker},
};

/// While no log is open, the workload is read this often: soon at first, and then seldom.
const WORKLOAD_INTERVAL: (Duration, Duration) =
    (Duration::from_millis(250), Duration::from_secs(10));

struct Supervisor {
    shared: Arc<Shared>,
    /// The query for the pods.
    spec: WatchSpec,
    /// The workload's path and UID.
    workload: Option<(String, Value)>,
    ownership: Ownership,
    /// By the pod's UID and the container's name.
    pods: HashMap<String, HashMap<String, watch::Sender<Status>>>,
    followers: JoinSet<()>,
    /// Once it is cancelled, each log is read to its present end and no further.
    wrap_up: Cancellation,
    asked_at: Instant,
    is_synced: bool,
    has_started: bool,
    /// No pod is to come.
    is_closed: bool,
}

/// The lines of the pods that `spec` names or selects, or of the workload that it names. Dropping
/// the stream stops it all.
pub(crate) async fn read(
    spec: WatchSpec,
    options: Options,
    timeout: Duration,
    wrap_up: Cancellation,
) -> Result<impl Stream<Item = Result<LogLine>>> {
    let follows = options.log.follow && !options.log.previous;
    let present = if follows { None } else { Some(present_pods(&spec).await?) };
    let (shared, mut deliveries) =
        Shared::new(spec.client.clone(), options, timeout, spec.options.settings.give_up_after);
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        let outcome = match present {
            Some((pods, is_named)) => read_once(&shared, &pods, is_named).await,
            None => supervise(shared.clone(), spec, wrap_up).await,
        };
        outcome.unwrap_or_else(|error| shared.fail(error));
    }));
    let deliveries = stream::poll_fn(move |cx| {
        let _keeps_running = &task;
        deliveries.poll_recv(cx)
    });
    Ok(deliveries.flat_map(|(lines, _room)| {
        let (lines, error) = lines.map_or_else(|error| (Vec::new(), Some(error)), |it| (it, None));
        stream::iter(lines.into_iter().map(Ok).chain(error.map(Err)))
    }))
}

/// It also tells whether the query names a pod.
async fn present_pods(spec: &WatchSpec) -> Result<(Vec<Pod>, bool)> {
    let (client, collection) = (&spec.client, spec.selection.collection()?);
    let (mut selection, mut ownership) = (spec.selection.clone(), Ownership::default());
    if let Some(name) = &collection.name {
        let call = Call::new(client, Method::GET, path::object(&collection.path, name)?);
        let found = call.bytes().await?;
        if collection.kind == pod_kind() {
            return Ok((vec![decode_json(&found)?], true));
        }
        let workload: Value = decode_json(&found)?;
        (selection, ownership) =
            (Selection::by_workload(pod_kind(), &workload)?, Ownership::of(&workload));
    }
    let mut pods = Vec::new();
    for pod in Listing::new(client, &selection.collection()?, false).all::<()>().await?.0 {
        let pod = pod.view()?;
        if ownership.includes(client, &pod).await? {
            pods.push(pod);
        }
    }
    if pods.is_empty() {
        let place = collection.namespace.as_deref().unwrap_or("any namespace");
        tracing::info!("no pods were found in {place}");
    }
    Ok((pods, false))
}

/// Reads one log after the other.
async fn read_once(shared: &Arc<Shared>, pods: &[Pod], is_named: bool) -> Result<()> {
    let mut has_log = pods.is_empty();
    for pod in pods {
        for origin in pod.origins(&shared.options.containers) {
            let mut status = Status::default();
            status.update(pod, &origin.container);
            let never_started =
                if pod.has_container(&origin.container) { status.never_started() } else { None };
            has_log |=
                Container::new(shared, origin, pod, !is_named).read_once(never_started).await;
        }
    }
    if has_log { Ok(()) } else { Err(Error::new(ErrorKind::Api, "none of the pods has a log")) }
}

async fn supervise(shared: Arc<Shared>, mut spec: WatchSpec, wrap_up: Cancellation) -> Result<()> {
    let (collection, asked_at) = (spec.selection.collection()?, Instant::now());
    let (mut workload, mut ownership) = (None, Ownership::default());
    (spec.options.metadata_only, spec.options.from_version) = (false, None);
    if let Some(name) = &collection.name
        && collection.kind != pod_kind()
    {
        let path = path::object(&collection.path, name)?;
        let subject = format!("{} {name}", collection.kind.kind());
        let found = tokio::select! {
            biased;
            found = until_it_exists(&spec.client, &path, &subject, &wrap_up) => found?,
            error = start_deadline(&shared, asked_at) => return Err(error),
        };
        let Some(found) = found else { return Ok(()) };
        spec.selection = Selection::by_workload(pod_kind(), &found)?;
        ownership = Ownership::of(&found);
        workload = Some((path, found["metadata"]["uid"].clone()));
    }
    let supervisor = Supervisor {
        shared,
        spec,
        workload,
        ownership,
        pods: HashMap::new(),
        followers: JoinSet::new(),
        wrap_up,
        asked_at,
        is_synced: false,
        has_started: false,
        is_closed: false,
    };
    supervisor.run().await
}

impl Supervisor {
    async fn run(mut self) -> Result<()> {
        let (mut tracker, shared) = (Tracker::<()>::start(self.spec.clone()), self.shared.clone());
        let (mut interval, mut check_at) = (WORKLOAD_INTERVAL.0, Instant::now());
        let (mut wrap_up, mut is_wrapping_up) = (self.wrap_up.clone(), false);
        while !(self.is_closed && self.followers.is_empty()) {
            let is_idle = self.is_synced && self.followers.is_empty() && self.workload.is_some();
            tokio::select! {
                step = poll_fn(|cx| tracker.poll_step(cx)) => self.take(step?).await?,
                Some(_) = self.followers.join_next() => {
                    (interval, check_at) = (WORKLOAD_INTERVAL.0, Instant::now());
                }
                () = sleep_until(check_at), if is_idle => {
                    if self.has_workload_ended().await? {
                        self.close().await?;
                    }
                    check_at = Instant::now() + interval;
                    interval = (interval * 2).min(WORKLOAD_INTERVAL.1);
                }
                () = &mut wrap_up, if !is_wrapping_up => {
                    is_wrapping_up = true;
                    self.close().await?;
                    for status in self.pods.values().flat_map(HashMap::values) {
                        status.send_modify(|status| status.is_last_turn = true);
                    }
                }
                error = start_deadline(&shared, self.asked_at), if !self.has_started => return Err(error),
            }
        }
        Ok(())
    }

    async fn take(&mut self, step: Step<()>) -> Result<()> {
        match step {
            Step::Event(event) => {
                if let Some(pod) = event.object() {
                    self.observe(pod).await?;
                }
                if let Event::Deleted { id, .. } = &event {
                    for status in self.pods.remove(id.uid()).unwrap_or_default().values() {
                        status.send_modify(|status| {
                            (status.is_gone, status.is_last_turn) = (true, true)
                        });
                    }
                }
            }
            Step::Whole(true) if !self.is_synced => {
                self.is_synced = true;
                if self.pods.is_empty() {
                    tracing::info!("waiting for a pod");
                }
            }
            Step::Whole(_) | Step::CurrentUntil(_) | Step::Unproven | Step::RolledBack => {}
        }
        Ok(())
    }

    async fn observe(&mut self, object: &Object<()>) -> Result<()> {
        let pod: Pod = object.view()?;
        let is_own = || self.ownership.includes(&self.spec.client, &pod);
        if !self.pods.contains_key(object.uid()) && (self.is_closed || !retrying(is_own).await?) {
            return Ok(());
        }
        let is_named = self.spec.selection.collection()?.name.is_some();
        let containers = self.pods.entry(object.uid().into()).or_default();
        for origin in pod.origins(&self.shared.options.containers) {
            let is_new = !containers.contains_key(&origin.container);
            let status = containers.entry(origin.container.clone()).or_default();
            status.send_if_modified(|status| {
                let earlier = status.clone();
                // After the last list, the watch may still deliver earlier states.
                if !status.is_last_turn {
                    status.update(&pod, &origin.container);
                }
                *status != earlier
            });
            self.has_started |= status.borrow().latest.is_some();
            if is_new && !pod.has_container(&origin.container) {
                self.shared
                    .fail(invalid("the pod has no such container").context(origin.describe()));
            } else if is_new {
                let container = Container::new(&self.shared, origin, &pod, !is_named);
                self.followers.spawn(container.follow(status.subscribe(), !self.is_synced));
            }
        }
        // A named pod is the only one.
        self.is_closed |= is_named;
        Ok(())
    }

    /// Whether it was deleted, or is a Job that has finished.
    async fn has_workload_ended(&self) -> Result<bool> {
        let Some((path, uid)) = &self.workload else { return Ok(false) };
        let workload = match get::<Value>(&self.spec.client, path).await {
            Err(error) if error.is_transient() => return Ok(false),
            workload => workload?,
        };
        let Some(workload) = workload.filter(|it| it["metadata"]["uid"] == *uid) else {
            return Ok(true);
        };
        let mut conditions = workload["status"]["conditions"].as_array().into_iter().flatten();
        let is_end = |it: &Value| {
            it["status"] == "True" && (it["type"] == "Complete" || it["type"] == "Failed")
        };
        Ok(workload["kind"] == "Job" && conditions.any(is_end))
    }

    /// The watch may be behind, so a list finds the last pods.
    async fn close(&mut self) -> Result<()> {
        let listing = Listing::new(&self.spec.client, &self.spec.selection.collection()?, false);
        for pod in &retrying(|| listing.all()).await?.0 {
            self.observe(pod).await?;
        }
        self.is_closed = true;
        Ok(())
    }
}

async fn retrying<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    loop {
        match request().await {
            Err(error) if error.is_transient() => sleep(Duration::from_secs(1)).await,
            outcome => return outcome,
        }
    }
}

/// There is none if it is time to wrap up first.
async fn until_it_exists(
    client: &Client,
    path: &str,
    subject: &str,
    wrap_up: &Cancellation,
) -> Result<Option<Value>> {
    let (mut interval, mut told) = (WORKLOAD_INTERVAL.0, String::new());
    loop {
        let message = match get(client, path).await {
            Ok(None) if wrap_up.clone().now_or_never().is_none() => {
                format!("waiting for {subject} to exist")
            }
            Err(error) if error.is_transient() => format!("{error}; retrying"),
            found => return found,
        };
        if told != message {
            tracing::info!("{message}");
            told = message;
        }
        sleep(interval).await;
        interval = (interval * 2).min(Duration::from_secs(2));
    }
}

async fn start_deadline(shared: &Shared, asked_at: Instant) -> Error {
    let Some(limit) = shared.options.start_timeout else { return std::future::pending().await };
    sleep(limit.saturating_sub(asked_at.elapsed())).await;
    Error::new(ErrorKind::Timeout, format!("no container has started in {limit:?}"))
        .because(Reason::NoContainerStarted)
}
