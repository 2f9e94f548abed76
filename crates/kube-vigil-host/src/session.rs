//! One query's life, from connecting until it is closed.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use kube_vigil::{ApiKind, ErrorKind, Lookup, Query, State, wait::Condition};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Feed, Object, Result, Spelling, Store,
    connection::connect,
    error::invalid,
    expiry,
    kind::Kind,
    options::{Milliseconds, Options, Purpose, parse},
    status::Status,
};

const SYNC_TIMEOUT: Duration = Duration::from_secs(30);

/// A query that is started once, in one of several ways. A start that fails closes it.
pub struct Session {
    purpose: Purpose,
    kind: Kind,
    options: Options,
    variables: BTreeMap<String, String>,
    /// Each timeout counts from here, so it includes connecting and looking up the kind.
    started: OnceLock<Instant>,
    status: Arc<Status>,
    closed: CancellationToken,
}

impl Session {
    /// Checks `kind` and `options`, which are JSON, and starts nothing. `purpose` is `watch`, `cache`,
    /// `wait` or `dropIn`, and decides which options there are. `variables` are the environment as
    /// the host sees it, which in a worker thread is not the process's.
    pub fn new(
        purpose: &str,
        kind: &str,
        options: &str,
        variables: BTreeMap<String, String>,
        spelling: Spelling,
    ) -> Result<Self> {
        let purpose = serde_json::from_value(purpose.into()).map_err(invalid)?;
        let (kind, options) = (parse(kind)?, Options::parse(options, purpose, spelling)?);
        let (status, (started, closed)) = (Status::new(spelling).into(), Default::default());
        Ok(Self { purpose, kind, options, variables, started, status, closed })
    }

    /// Starts a watch, which a slow program slows down.
    pub async fn watch(&self) -> Result<Arc<Feed>> {
        let limit = self.options.timeout.map_or(Duration::MAX, |limit| limit.0);
        self.run(async {
            let query = timeout(limit, self.query(Duration::MAX)).await;
            let query = query.map_err(|_| expiry::not_live(State::Syncing))??;
            let watch = query.watch();
            self.status.follow(&watch.monitor());
            let items = expiry::end_after(watch, self.time_left(limit)).boxed();
            Ok(self.track(Feed::new(query.api_kind().clone(), self.closed.clone(), items)))
        })
        .await
    }

    /// Starts a cache, and gives it once it is complete.
    pub async fn cache(&self) -> Result<Store> {
        Ok(self.run(self.synced_store()).await?.1)
    }

    /// Starts a cache, and gives its events too. After an `earlier` feed of the same query, they begin
    /// with the differences from what the program took of that.
    pub async fn subscribe(&self, earlier: Option<&Feed>) -> Result<(Store, Arc<Feed>)> {
        let (kind, store) = self.run(self.synced_store()).await?;
        let subscription = Arc::new(Mutex::new(store.subscribe()));
        let observed = subscription.clone();
        self.status.add_lag(move || observed.lock().lag());
        let events = stream::poll_fn(move |cx| subscription.lock().poll_next_unpin(cx));
        let delivered = earlier.and_then(|feed| feed.delivered.clone()).unwrap_or_default();
        let mut differences = delivered.differences();
        let items = events.map_ok(move |event| stream::iter(differences(event.into())).map(Ok));
        let mut feed =
            Feed::new(kind, self.closed.clone(), items.map_err(Error::from).try_flatten().boxed());
        feed.delivered = Some(delivered);
        Ok((store, self.track(feed)))
    }

    /// Gives the objects once they meet a condition, or each of a list. `conditions` is JSON.
    pub async fn wait(&self, conditions: &str) -> Result<Vec<Object>> {
        let Options { fail_on, at_least, timeout, .. } = &self.options;
        let met = self.run(async {
            // A mistake is refused before the server is needed, which may be down for long.
            let mut conditions = read_conditions(&parse(conditions)?)?.into_iter();
            let first = conditions.next().ok_or_else(|| invalid("no condition was given"))?;
            let failures = fail_on.as_ref().map_or(Ok(Vec::new()), read_conditions)?;
            let query = self.query(timeout.map_or(Duration::MAX, |limit| limit.0)).await?;
            let mut wait = query.wait_until(first).started_at(self.started());
            for condition in conditions {
                wait = wait.and(condition);
            }
            for condition in failures {
                wait = wait.fail_on(condition);
            }
            if let Some(objects) = *at_least {
                wait = wait.at_least(objects);
            }
            if let Some(Milliseconds(limit)) = *timeout {
                wait = wait.timeout(limit);
            }
            Ok(wait.await?)
        });
        met.await.inspect(|_| self.close())
    }

    /// The library's `Health`, or the chief fields of it until there is a watch.
    pub fn health(&self) -> Value {
        let mut health = self.status.health();
        if self.closed.is_cancelled() {
            health["state"] = json!(State::Ended);
        }
        health
    }

    /// The next notice, or `None` once the session has ended.
    pub async fn next_notice(&self) -> Option<Value> {
        self.status.notices.lock().await.next().await
    }

    /// Ends all that was started, and each call that is pending.
    pub fn close(&self) {
        self.closed.cancel();
        self.status.close();
    }

    async fn run<T>(&self, start: impl Future<Output = Result<T>>) -> Result<T> {
        self.started.set(Instant::now()).map_err(|_| invalid("a session starts only once"))?;
        let closed = || Err(Error::Host(ErrorKind::Closed, "the watch was closed".into()));
        let outcome = self.closed.run_until_cancelled(start).await.unwrap_or_else(closed);
        outcome.inspect_err(|_| self.close())
    }

    async fn synced_store(&self) -> Result<(ApiKind, Store)> {
        let default = if self.purpose == Purpose::Cache { SYNC_TIMEOUT } else { Duration::MAX };
        let patience = self.options.sync_timeout.map_or(default, |limit| limit.0);
        let query = self.query(patience).await?;
        let store = query.cache().start()?;
        // A cache has several watches only across chosen namespaces, which no option asks for.
        self.status.follow(&store.monitors()[0]);
        store.synced(patience).await?;
        Ok((query.api_kind().clone(), store))
    }

    /// Connects and looks up the kind. A limit of zero asks for a single attempt, however long.
    async fn query(&self, limit: Duration) -> Result<Query<Value>> {
        let connection = connect(&self.options, &self.variables);
        let left = if limit.is_zero() { Duration::MAX } else { self.time_left(limit) };
        let client = timeout(left, connection.clone()).await.map_err(|_| {
            let step = "reading the kubeconfig or waiting for its credential plugin";
            Error::Host(ErrorKind::Timeout, format!("timed out after {limit:?}, {step}"))
        })??;
        let kind =
            self.kind.resolve(|name| self.configure(client.look_up(name).timeout(limit))).await?;
        let closed = self.closed.clone();
        Ok(self.options.query(&client, kind).cancel_on(async move {
            closed.cancelled().await;
            // Until here, other sessions can share it.
            drop(connection);
        }))
    }

    fn configure(&self, mut lookup: Lookup<ApiKind>) -> Lookup<ApiKind> {
        if let Some(Milliseconds(patience)) = self.options.give_up_after {
            lookup = lookup.give_up_after(patience);
        }
        if self.purpose == Purpose::Cache {
            lookup = lookup.await_crd();
        }
        let status = self.status.clone();
        lookup.started_at(self.started()).on_retry(move |error| status.report_lookup_fault(error))
    }

    fn track(&self, mut feed: Feed) -> Arc<Feed> {
        if let Some(Milliseconds(delay)) = self.options.retry_delay {
            feed.retry_delay = delay;
        }
        let feed = Arc::new(feed);
        let observed = feed.clone();
        self.status.add_lag(move || observed.lag());
        feed
    }

    fn started(&self) -> Instant {
        *self.started.get_or_init(Instant::now)
    }

    fn time_left(&self, limit: Duration) -> Duration {
        limit.saturating_sub(self.started().elapsed())
    }
}

fn read_conditions(one_or_many: &Value) -> Result<Vec<Condition>> {
    let all = one_or_many.as_array().map_or(std::slice::from_ref(one_or_many), Vec::as_slice);
    let read = |it: &Value| match it.as_str() {
        Some(text) => Ok(text.parse()?),
        None => Err(invalid(format!("a condition is a text, such as \"ready\", and not {it}"))),
    };
    all.iter().map(read).collect()
}
