//! One query's life, from connecting until it is closed.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt};
use kube_vigil::{ApiKind, Client, ErrorKind, Lookup, Query, State, relay::LogRequest};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{runtime::Handle, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Event, Feed, Host, Mirror, Result,
    connection::Connection,
    error::invalid,
    expiry,
    feed::Source,
    handler::Handler,
    json,
    kind::Kind,
    options::{Milliseconds, Options, Purpose, parse},
    status::Status,
    wait::Release,
};

/// A query that is started once, in one of several ways. A start that fails closes it.
pub struct Session {
    purpose: Purpose,
    subject: Subject,
    /// Another client's request to follow a log, which takes the place of the subject.
    pub(crate) log: Option<LogRequest>,
    pub(crate) options: Options,
    host: Host,
    /// Each timeout counts from that time, so it includes connecting and looking up the kind.
    started: OnceLock<(Instant, Handle)>,
    connection: Mutex<Option<Arc<Connection>>>,
    feeds: Mutex<Vec<Arc<Feed>>>,
    pub(crate) handler: Handler,
    pub(crate) status: Arc<Status>,
    pub(crate) closed: CancellationToken,
}

enum Subject {
    Kind(Kind),
    Release(Release),
}

impl Session {
    /// Checks `subject` and `options`, which are JSON, and starts nothing. `purpose` is `watch`,
    /// `cache`, `wait`, `logs`, `handle` or `dropIn`, and decides which options there are. The
    /// subject is a kind. A wait also takes `{"files": PATH}` and `{"manifest": TEXT}`.
    pub fn new(purpose: &str, subject: &str, options: &str, host: Host) -> Result<Self> {
        let mut purpose = serde_json::from_value(purpose.into()).map_err(invalid)?;
        let mut subject = if purpose == Purpose::Wait && parse::<Value>(subject)?.is_object() {
            purpose = Purpose::WaitForRelease;
            let forms = "expected a kind, or an object with either files or manifest";
            Subject::Release(parse(subject).map_err(|_| invalid(forms))?)
        } else {
            Subject::Kind(parse(subject)?)
        };
        let mut options = Options::parse(options, purpose, host.spelling)?;
        if let (Purpose::Logs, Subject::Kind(Kind::Named(target))) = (purpose, &mut subject) {
            options.take_name_from(target)?;
            if options.name.is_some() && options.all_namespaces {
                let all = (host.spelling)("all_namespaces");
                return Err(invalid(format!("a name needs its namespace, so drop {all}")));
            }
        }
        let (started, connection, feeds, handler, closed) = Default::default();
        let status = Status::new(host.spelling).into();
        Ok(Self {
            purpose,
            subject,
            log: None,
            options,
            host,
            started,
            connection,
            feeds,
            handler,
            status,
            closed,
        })
    }

    /// Starts a watch, which a slow program slows down. Each event is applied to `mirror` as it is taken.
    pub async fn watch(&self, mirror: Option<Mirror>) -> Result<Arc<Feed>> {
        self.watch_as(mirror, json::of_event).await
    }

    pub(crate) async fn watch_as(
        &self,
        mirror: Option<Mirror>,
        render: fn(&Event, &ApiKind) -> String,
    ) -> Result<Arc<Feed>> {
        let limit = self.options.timeout.map_or(Duration::MAX, |limit| limit.0);
        self.run(async {
            let query = timeout(limit, self.query(None)).await;
            let query = query.map_err(|_| expiry::not_live(State::Syncing))??;
            let watch = match &mirror {
                Some(mirror) => self.watch_for(&query, mirror)?,
                None => query.watch(),
            };
            self.status.follow(watch.monitor());
            let kind = query.api_kind().clone();
            let events =
                expiry::end_after(watch, self.time_left(limit)).map_ok(
                    move |event| match &mirror {
                        Some(mirror) => render(&mirror.apply(event), &kind),
                        None => render(&event, &kind),
                    },
                );
            Ok(self.open_feed(events.boxed()))
        })
        .await
    }

    /// The library's `Health`, or the chief fields of it until there is a watch.
    pub fn health(&self) -> Value {
        let lag = self.feeds.lock().iter().map(|feed| feed.lag()).max();
        let mut health = self.status.health(lag.unwrap_or_default());
        if self.closed.is_cancelled() {
            health["state"] = json!(State::Ended);
        }
        health
    }

    /// The next notice, or `None` once the session has ended.
    pub async fn next_notice(&self) -> Option<Value> {
        self.status.notices.lock().await.next().await
    }

    /// Replaces the option `kubeconfig_text`, whose credentials the next requests then use.
    pub fn renew(&self, kubeconfig_text: String) {
        if let Some(connection) = &*self.connection.lock() {
            connection.renew(kubeconfig_text);
        }
    }

    /// Replaces the option `namespaces` with a list in JSON, also while the watch runs.
    pub fn set_namespaces(&self, names: &str) -> Result<()> {
        self.check_open()?;
        let Some(set) = &self.options.namespaces else {
            let option = (self.host.spelling)("namespaces");
            return Err(invalid(format!("only a watch that was given {option} can change them")));
        };
        Ok(set.replace(parse::<Vec<String>>(names)?)?)
    }

    /// Ends all that was started, and each call that is pending.
    pub fn close(&self) {
        self.closed.cancel();
        self.status.close();
        self.feeds.lock().drain(..).for_each(|feed| feed.close());
        self.handler.handling.lock().take();
        self.connection.lock().take();
    }

    pub(crate) async fn run<T>(&self, start: impl Future<Output = Result<T>>) -> Result<T> {
        let now = (Instant::now(), Handle::current());
        self.started.set(now).map_err(|_| invalid("a session starts only once"))?;
        let outcome = self.closed.run_until_cancelled(start).await;
        // A close on another thread may have come too early to end what has just been started.
        let outcome = self.check_open().and_then(|()| outcome.unwrap_or_else(|| Err(closed())));
        outcome.inspect_err(|_| self.close())
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.closed.is_cancelled() { Err(closed()) } else { Ok(()) }
    }

    pub(crate) fn release(&self) -> Option<&Release> {
        match &self.subject {
            Subject::Release(release) => Some(release),
            Subject::Kind(_) => None,
        }
    }

    /// A limit of zero asks for a single attempt, however long.
    pub(crate) async fn client(&self, limit: Option<Duration>) -> Result<Client> {
        let connection = Connection::share(&self.options, &self.host);
        *self.connection.lock() = Some(connection.clone());
        let limit = limit.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX);
        let client = timeout(self.time_left(limit), connection.client()).await.map_err(|_| {
            let step = "reading the kubeconfig or waiting for its credential plugin";
            Error::Host(ErrorKind::Timeout, format!("timed out after {limit:?}, {step}"))
        });
        Ok(client??)
    }

    /// Connects and looks up the kind.
    pub(crate) async fn query(&self, limit: Option<Duration>) -> Result<Query<Value>> {
        let Subject::Kind(kind) = &self.subject else {
            return Err(invalid("only a wait takes a manifest"));
        };
        let client = self.client(limit).await?;
        let look_up = |name| client.look_up(name).timeout(limit.unwrap_or(Duration::MAX));
        let kind = kind.resolve(|name| self.configure(look_up(name))).await?;
        Ok(self.options.query(&client, kind).cancel_on(self.closed.clone().cancelled_owned()))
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

    pub(crate) fn open_feed(&self, source: impl Source) -> Arc<Feed> {
        let runtime = self.started.get().map_or_else(Handle::current, |started| started.1.clone());
        let feed = Arc::new(Feed::new(source, runtime));
        let mut feeds = self.feeds.lock();
        feeds.retain(|feed| feed.is_open());
        feeds.push(feed.clone());
        feed
    }

    pub(crate) fn started(&self) -> Instant {
        self.started.get().map_or_else(Instant::now, |started| started.0)
    }

    fn time_left(&self, limit: Duration) -> Duration {
        limit.saturating_sub(self.started().elapsed())
    }
}

fn closed() -> Error {
    Error::Host(ErrorKind::Closed, "the watch was closed".into())
}
