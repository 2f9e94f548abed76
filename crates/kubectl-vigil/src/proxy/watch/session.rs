//! Turns what the engine relays into the events of one client's watch.

use std::{future::pending, mem, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use http::{HeaderValue, header};
use kube_vigil::{
    Error, Health, State, Verb,
    relay::{Relay, Relayed, TablePage, TablePages},
};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    initial::{Missing, TypeMeta, in_time},
    request::{InitialEvents, Shape, WatchRequest},
};
use crate::{
    admin::Tracked,
    proxy::{
        answer::Break,
        parking::Reached,
        status::{Status, event},
        status_page::{NEW_FOR, PageEntry},
        upstream::Upstream,
    },
};

/// How long past its timeout a watch may stay open for its first proof.
const FIRST_PROOF: Duration = Duration::from_secs(5);
/// Events that are already waiting go out together, up to this size.
const BATCH: usize = 64 * 1024;
/// A watch that has not begun is refused after this many. The first may be a dead connection's.
const ATTEMPTS: u32 = 2;
const INCOMPLETE: &str = "the initial events could not be completed; list again";

pub struct Session {
    request: WatchRequest,
    upstream: Arc<Upstream>,
    /// Dropped before the source, so that it sees the watch as the client left it.
    page_entry: PageEntry,
    source: Source,
    deadline: Option<Instant>,
    /// Whether the initial events are over, so that the client holds a version to resume from.
    is_resumable: bool,
    /// None unless the relay is audited and can serve the client's next request.
    reached: Option<Reached>,
    types: Option<TypeMeta>,
    tracked: Option<Tracked>,
    /// The 410 that waits while the state is restated after a rollback.
    postponed: Option<Error>,
    /// The server's `Warning` headers, for our own answer.
    pub warnings: Vec<HeaderValue>,
}

enum Source {
    /// The engine cannot list tables.
    Rows(TablePages),
    Relay(Relay),
}

/// Why the client's watch ends.
pub enum End {
    OnTime,
    /// With this 410, which has the client list again.
    Expired(Status),
    Refused(Status),
    Broken(Break),
    /// It takes a list that we cannot have, though the server may allow the watch itself.
    CannotList,
}

impl Session {
    pub fn start(mut request: WatchRequest, upstream: Arc<Upstream>) -> Self {
        let settings = &upstream.settings;
        request.relay.max_staleness = settings.max_staleness;
        request.relay.give_up_after = Some(settings.give_up_after);
        request.relay.audit_interval = settings.audit_interval;
        let mut this = Self {
            page_entry: upstream.status_page.add(&request.relay),
            source: Source::Rows(TablePages::default()),
            deadline: request.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            is_resumable: request.relay.version.is_some(),
            reached: None,
            types: None,
            tracked: None,
            postponed: None,
            warnings: Vec::new(),
            request,
            upstream,
        };
        let parked = this.upstream.parking.take(&this.request.relay);
        if let Some((relay, reached)) =
            parked.filter(|(relay, _)| can_go_on(&relay.monitor().health()))
        {
            this.page_entry.follow(relay.monitor());
            (this.source, this.reached) = (Source::Relay(relay), Some(reached));
            this.track();
        } else if this.is_resumable || this.request.shape != Shape::Table {
            this.start_relay();
        }
        this
    }

    fn start_relay(&mut self) {
        let relay = Relay::start(&self.upstream.client, self.request.relay.clone());
        self.upstream.follow(relay.monitor(), self.request.relay.resource.clone());
        self.page_entry.follow(relay.monitor());
        self.source = Source::Relay(relay);
    }

    fn track(&mut self) {
        if let Source::Relay(relay) = &self.source {
            let monitor = relay.monitor().clone();
            self.tracked = Some(self.upstream.admin.track_with_grace(monitor, NEW_FOR));
        }
    }

    pub async fn begin(&mut self) -> Result<Bytes, End> {
        // A relay that was parked has begun long ago.
        if self.tracked.is_some() {
            return Ok(Bytes::new());
        }
        let Source::Relay(relay) = &self.source else { return self.next().await };
        let monitor = relay.monitor().clone();
        let has_failed = monitor
            .until(|health| health.failures_in_a_row >= ATTEMPTS && health.last_error.is_some());
        let error = tokio::select! {
            biased;
            first = self.next() => return first,
            Ok(health) = has_failed => health.last_error,
        };
        Err(error.map_or(End::OnTime, |error| self.fail(&error)))
    }

    pub async fn next_batch(&mut self) -> (Bytes, Option<End>) {
        let first = match self.next().await {
            Ok(first) => first,
            Err(end) => return (Bytes::new(), Some(end)),
        };
        let mut batch = BytesMut::from(first);
        while batch.len() < BATCH
            && let Source::Relay(relay) = &mut self.source
            && let Some(item) = relay.next_ready()
        {
            match self.render(item).await {
                Ok(line) => batch.extend_from_slice(&line),
                Err(end) => return (batch.freeze(), Some(end)),
            }
        }
        (batch.freeze(), None)
    }

    /// Waits until the watch must end even if its client is not reading.
    pub fn overdue(&self) -> impl Future<Output = ()> + use<> {
        let deadline = self.deadline;
        async move {
            let Some(deadline) = deadline else { return pending().await };
            sleep_until(deadline + FIRST_PROOF).await;
        }
    }

    /// The last bytes of a watch whose headers are sent.
    pub fn conclude(self, end: End) -> Result<Bytes, Break> {
        match end {
            End::OnTime => Ok(Bytes::new()),
            End::Expired(status) => Ok(status.into_event()),
            // After a break, the client would resume from some object's version and miss the rest.
            _ if !self.is_resumable => Ok(Status::expired(INCOMPLETE).into_event()),
            End::Broken(cause) => Err(cause),
            // The client asks again, and then has the refusal as an HTTP status.
            End::Refused(_) | End::CannotList => Err(Break::new("the server refuses to go on")),
        }
    }

    /// What to send next, which may be nothing.
    async fn next(&mut self) -> Result<Bytes, End> {
        let relay = match &mut self.source {
            Source::Relay(relay) => relay,
            Source::Rows(pages) => {
                let has_begun = pages.has_begun();
                let rows = in_time(pages.next(&self.upstream.client, &self.request.relay)).await;
                let rows = rows.map_err(|missing| self.end_without(missing, has_begun))?;
                return self.take_rows(rows).await;
            }
        };
        let (deadline, monitor) = (self.deadline, relay.monitor().clone());
        let timed_out = async move {
            let Some(deadline) = deadline else { return pending().await };
            sleep_until(deadline).await;
            let has_verdict = monitor.until(|health| !is_catching_up(health));
            let _ = timeout_at(deadline + FIRST_PROOF, has_verdict).await;
        };
        tokio::select! {
            biased;
            () = timed_out => Err(self.time_out()),
            item = relay.next() => match item {
                Some(item) => self.render(item).await,
                None => Err(End::Broken(Break::new("shutting down"))),
            },
        }
    }

    async fn take_rows(&mut self, mut page: TablePage) -> Result<Bytes, End> {
        if self.request.initial_events == InitialEvents::Omitted {
            page.rows.clear();
        }
        let events = page.rows.iter().flat_map(|row| event("ADDED", row.as_bytes())).collect();
        let Some(version) = page.version else { return Ok(events) };
        self.types = Some(TypeMeta { api_version: page.api_version, kind: "Table".into() });
        let marker = self.end_initial_events(&version).await?;
        self.request.relay.version = Some(version);
        self.start_relay();
        Ok([events, marker].concat().into())
    }

    async fn render(&mut self, item: kube_vigil::Result<Relayed>) -> Result<Bytes, End> {
        if !matches!(item, Ok(Relayed::Change(..) | Relayed::Warnings(_)))
            && let Some(expired) = self.postponed.take()
        {
            return Err(self.fail(&expired));
        }
        if item.is_err() {
            self.reached = None;
        }
        if let Err(error) = &item
            && self.must_restate()
        {
            self.postponed = Some(error.clone());
            self.request.relay.version = None;
            self.start_relay();
            return Ok(Bytes::new());
        }
        let is_omitted =
            !self.is_resumable && self.request.initial_events == InitialEvents::Omitted;
        match item.map_err(|error| self.fail(&error))? {
            Relayed::Change(..) | Relayed::Lost if is_omitted => Ok(Bytes::new()),
            Relayed::Change(verb, object) => {
                if !self.is_resumable && self.types.is_none() {
                    self.types = object.view().ok();
                }
                if let Some(reached) = &mut self.reached {
                    reached.event(object.resource_version());
                }
                let is_restated = self.postponed.is_some() && verb == Verb::Added;
                let verb = if is_restated { Verb::Modified } else { verb };
                Ok(event(verb.as_str(), &object.json()))
            }
            Relayed::Warnings(warnings) => {
                self.warnings = warnings;
                Ok(Bytes::new())
            }
            Relayed::Lost if self.is_resumable => {
                self.reached = None;
                Err(End::Expired(Status::expired("a change was missed; list again")))
            }
            Relayed::Lost => Err(self.initial_events_broke()),
            Relayed::Bookmark(object) if self.request.bookmarks => {
                if let Some(reached) = &mut self.reached {
                    reached.bookmark(&object);
                }
                Ok(event("BOOKMARK", &object))
            }
            Relayed::Synced(version) => {
                // Only from here on, or every new watch would fail the readiness probe.
                self.track();
                let marker = self.end_initial_events(&version).await?;
                if self.request.relay.audit_interval.is_some() {
                    self.reached.insert(Reached::default()).event(&version);
                }
                Ok(marker)
            }
            _ => Ok(Bytes::new()),
        }
    }

    /// When kubernetes-fluent-client lists again, it skips each object whose version is lower than
    /// the one it holds. So after a rollback, only events can put it right.
    fn must_restate(&self) -> bool {
        let agent = self.request.relay.headers.get(header::USER_AGENT);
        agent.is_some_and(|agent| agent.as_bytes().starts_with(b"kubernetes-fluent-client"))
            && matches!(&self.source, Source::Relay(relay) if relay.monitor().health().counters.rollbacks > 0)
    }

    async fn end_initial_events(&mut self, version: &str) -> Result<Bytes, End> {
        let mut marker = Bytes::new();
        if !self.is_resumable && self.request.initial_events == InitialEvents::Marked {
            let types = match self.types.take() {
                Some(types) => Ok(types),
                None => TypeMeta::discover(&self.upstream.client, &self.request).await,
            };
            marker = types.map_err(|missing| self.end_without(missing, false))?.end_marker(version);
        }
        self.is_resumable = true;
        Ok(marker)
    }

    fn fail(&self, error: &Error) -> End {
        self.upstream.failed(error);
        self.page_entry.fail(error);
        match Status::try_from(error) {
            _ if error.is_forbidden() && !self.is_resumable => End::CannotList,
            Ok(status) if status.is_expired() => End::Expired(status),
            Ok(status) => End::Refused(status),
            Err(cause) => End::Broken(cause),
        }
    }

    /// A passing fault must not turn the watch into one that is merely passed through.
    fn end_without(&self, missing: Missing, has_begun: bool) -> End {
        match missing {
            _ if has_begun => self.initial_events_broke(),
            Missing::ForNow(cause) => self.unavailable(&format!("cannot list: {cause}")),
            Missing::Refused(error) => self.fail(&error),
            Missing::ForGood => End::CannotList,
        }
    }

    fn initial_events_broke(&self) -> End {
        self.page_entry.fail(INCOMPLETE);
        End::Expired(Status::expired(INCOMPLETE))
    }

    fn unavailable(&self, message: &str) -> End {
        self.upstream.suspect(message);
        self.page_entry.fail(message);
        End::Broken(Break::new(message))
    }

    pub fn time_out_unread(&self) -> End {
        self.page_entry.fail("the client did not read its events within timeoutSeconds");
        self.time_out()
    }

    /// A clean close says that nothing was missed up to the last event, and that all is well.
    fn time_out(&self) -> End {
        let Source::Relay(relay) = &self.source else {
            return self.initial_events_broke();
        };
        let health = relay.monitor().health();
        match health.state {
            _ if !self.is_resumable && health.objects > 0 => self.initial_events_broke(),
            _ if self.tracked.is_none() => {
                self.unavailable("the server did not begin the watch within timeoutSeconds")
            }
            // Otherwise a run of brief watches would hide a stall, since each starts afresh.
            State::Stale | State::Syncing | State::Ended => self.unavailable(&health.to_string()),
            _ => End::OnTime,
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(reached) = self.reached.take()
            && let Source::Relay(relay) =
                mem::replace(&mut self.source, Source::Rows(TablePages::default()))
        {
            self.upstream.parking.park(relay, self.request.relay.clone(), reached);
        }
    }
}

/// In an outage, a new relay gives the client the answer that it would get directly.
fn can_go_on(health: &Health) -> bool {
    health.state != State::Stale && health.failures_in_a_row < ATTEMPTS
}

fn is_catching_up(health: &Health) -> bool {
    health.synced && health.state == State::Syncing
}
