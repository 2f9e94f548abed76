//! Which connection carries a request.

mod frames;
mod heartbeat;
mod http1;
mod http2;
mod inflow;
mod outage;

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Response, header, request::Parts};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(super) use self::heartbeat::PATIENCE;
use self::{heartbeat::PingInterval, outage::Outage};
use super::{
    body::{RequestBody, ResponseBody},
    dial::{Dialed, Dialer},
    single_flight::SingleFlight,
    tls::Tls,
};
use crate::{Error, ErrorKind, Result};

/// Below the server's own 90 s, so that a request seldom races its close.
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const IDLE_HTTP1_KEPT: usize = 16;
/// Each GOAWAY costs the requests in flight one of these.
const RESENDS: usize = 8;
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(10);
const RECENT_PONG: Duration = Duration::from_secs(10);
/// Missed deadlines that add up to less than this say nothing about the connection.
const TELLING_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    dialer: Dialer,
    http1_only: bool,
    ping_interval: PingInterval,
    dialled: AtomicU64,
    connections: Mutex<Connections>,
    shared_dial: SingleFlight<Result<()>>,
    outage: Outage,
}

/// Why the pool's PINGs do not reach the API server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PingGap {
    NoHttp2,
    /// A front ends the HTTP/2 connection, and answers them itself.
    Front,
}

#[derive(Default)]
struct Connections {
    http2: Vec<Arc<http2::Connection>>,
    idle_http1: Vec<http1::Connection>,
    /// The server last declined HTTP/2, so there is no dial to share.
    declines_http2: bool,
    /// The last HTTP/2 connection ended at something other than an API server.
    has_front: bool,
    /// The newest TLS settings seen. Connections made with older ones take no new request.
    tls_serial: u64,
}

/// The pool's hold on one connection.
struct Link {
    id: u64,
    pool: Weak<Pool>,
    address: SocketAddr,
    tls_serial: u64,
    opened_at: Instant,
    is_direct: AtomicBool,
    /// Its last request asked for an upgrade, after which it carries no other.
    is_upgrading: AtomicBool,
    retired: AtomicBool,
    /// The sum of the deadlines that were missed since the last answer.
    waited_in_vain: Mutex<Duration>,
    last_pong: Mutex<Option<Instant>>,
}

/// Put one in a request's extensions to keep a hold on the connection that carries it.
#[derive(Clone, Default)]
pub(crate) struct ConnectionHandle(Arc<Mutex<Option<Arc<Link>>>>);

/// Put one in a request's extensions to send it over this connection, if that can take it.
#[derive(Clone, Copy)]
pub(crate) struct Preference {
    pub(crate) connection: u64,
    /// It is over so soon that it may use the streams that are kept in reserve.
    pub(crate) is_brief: bool,
}

/// Put this in a request's extensions to send it over HTTP/1.1.
#[derive(Clone, Copy)]
pub(crate) struct Http1Only;

/// Put this in a request's extensions to give it a new HTTP/1.1 connection.
#[derive(Clone, Copy)]
pub(super) struct Alone;

/// Put this in the extensions of a request that is sent for another program, whose deadline we do
/// not know. If it is dropped unanswered, that deadline was missed.
#[derive(Clone, Copy)]
pub(super) struct OnBehalf;

enum Checkout {
    Http1(http1::Connection),
    Http2(http2::Checkout),
}

enum NewConnection {
    Http1(http1::Connection),
    Http2(Arc<http2::Connection>),
}

struct Failure {
    error: Error,
    /// The server is known not to have acted on the request.
    unprocessed: bool,
    /// The body, if none of it was read.
    unsent: Option<RequestBody>,
}

impl Pool {
    pub(super) fn new(
        dialer: Dialer,
        http1_only: bool,
        ping_interval: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new(Self {
            dialer,
            http1_only,
            ping_interval: PingInterval::new(ping_interval),
            dialled: AtomicU64::new(0),
            connections: Mutex::default(),
            shared_dial: SingleFlight::new(),
            outage: Outage::new(),
        })
    }

    /// There is none before the first connection has shown it.
    pub(super) fn ping_gap(&self) -> Option<PingGap> {
        let connections = self.connections.lock();
        if self.http1_only || connections.declines_http2 {
            return Some(PingGap::NoHttp2);
        }
        connections.has_front.then_some(PingGap::Front)
    }

    pub(super) fn ping_interval(&self) -> Duration {
        self.ping_interval.get()
    }

    /// Gives no open connection a further request.
    pub(super) fn retire_all(&self) {
        let mut connections = self.connections.lock();
        connections.http2.iter().for_each(|it| it.link.retired.store(true, Relaxed));
        connections.idle_http1.clear();
        connections.prune();
    }

    /// Sends a request whose URI is absolute.
    pub(super) async fn send(
        self: &Arc<Self>,
        head: Parts,
        mut body: RequestBody,
        tls: &Arc<Tls>,
    ) -> Result<Response<ResponseBody>> {
        let is_upgrade = head.headers.contains_key(header::UPGRADE);
        let http1_only =
            self.http1_only || head.extensions.get::<Http1Only>().is_some() || is_upgrade;
        let is_on_behalf = head.extensions.get::<OnBehalf>().is_some();
        let patience = if is_on_behalf { TELLING_WAIT } else { SUSPICIOUS_WAIT };
        let mut resends = 0;
        loop {
            let checkout = match head.extensions.get::<Alone>() {
                Some(_) => self.checkout_new(tls, false).await?,
                None => self.checkout(tls, http1_only, head.extensions.get().copied()).await?,
            };
            let link = Arc::clone(match &checkout {
                Checkout::Http1(connection) => &connection.link,
                Checkout::Http2(checkout) => checkout.link(),
            });
            link.is_upgrading.store(is_upgrade, Relaxed);
            if let Some(handle) = head.extensions.get::<ConnectionHandle>() {
                *handle.0.lock() = Some(Arc::clone(&link));
            }
            let mut unanswered =
                Unanswered { link: Some(Arc::clone(&link)), since: Instant::now(), patience };
            let spare = body.try_clone();
            let outcome = match checkout {
                Checkout::Http1(connection) => {
                    connection.send(head.clone(), body, &self.dialer).await
                }
                Checkout::Http2(checkout) => checkout.send(head.clone(), body).await,
            };
            unanswered.link = None;
            let Failure { error, unprocessed, unsent } = match outcome {
                Ok(response) => {
                    *link.waited_in_vain.lock() = Duration::ZERO;
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            match unsent.or(spare) {
                Some(again) if unprocessed && resends < RESENDS => body = again,
                _ => return Err(error),
            }
            resends += 1;
        }
    }

    async fn checkout(
        self: &Arc<Self>,
        tls: &Arc<Tls>,
        http1_only: bool,
        preference: Option<Preference>,
    ) -> Result<Checkout> {
        let mut wasted_dials = 0;
        loop {
            let (dial_alone, had_connections) = {
                let mut connections = self.connections.lock();
                connections.tls_serial = connections.tls_serial.max(tls.serial);
                connections.prune();
                let preferred =
                    preference.and_then(|it| connections.checkout_preferred(it, http1_only));
                if let Some(checkout) = preferred.or_else(|| connections.checkout(http1_only)) {
                    return Ok(checkout);
                }
                (http1_only || connections.declines_http2, !connections.http2.is_empty())
            };
            // Others may fill each new connection first. But if none even lasts, stop dialling.
            wasted_dials = if had_connections { 0 } else { wasted_dials + 1 };
            if dial_alone || wasted_dials > 2 {
                return self.checkout_new(tls, !http1_only).await;
            }
            let (pool, tls) = (Arc::clone(self), Arc::clone(tls));
            let dial = async move {
                pool.adopt(pool.dial(&tls, true).await?);
                Ok(())
            };
            self.shared_dial.join(dial).await?;
        }
    }

    async fn checkout_new(self: &Arc<Self>, tls: &Tls, offer_http2: bool) -> Result<Checkout> {
        Ok(match self.dial(tls, offer_http2).await? {
            NewConnection::Http1(connection) => Checkout::Http1(connection),
            NewConnection::Http2(connection) => {
                let checkout = connection.checkout();
                self.connections.lock().http2.push(connection);
                Checkout::Http2(checkout)
            }
        })
    }

    async fn dial(self: &Arc<Self>, tls: &Tls, offer_http2: bool) -> Result<NewConnection> {
        let greet = |Dialed { io, address, is_http2 }| {
            let (link, ping_interval) = (self.link(address, tls), self.ping_interval.clone());
            async move {
                tracing::debug!(%address, is_http2, "connected");
                if is_http2 {
                    http2::Connection::open(io, link, ping_interval).await.map(NewConnection::Http2)
                } else {
                    http1::Connection::open(io, link).await.map(NewConnection::Http1)
                }
            }
        };
        // Boxed, so that the many callers that never dial do not carry its state.
        let fresh = Box::pin(self.dialer.dial(tls, offer_http2, greet)).await;
        self.outage.note_dial(&fresh);
        let fresh = fresh?;
        if offer_http2 {
            let mut connections = self.connections.lock();
            connections.declines_http2 = matches!(fresh, NewConnection::Http1(_));
            connections.has_front = !fresh.link().is_direct.load(Relaxed);
        }
        Ok(fresh)
    }

    fn link(self: &Arc<Self>, address: SocketAddr, tls: &Tls) -> Arc<Link> {
        Arc::new(Link {
            id: self.dialled.fetch_add(1, Relaxed),
            pool: Arc::downgrade(self),
            address,
            tls_serial: tls.serial,
            opened_at: Instant::now(),
            is_direct: false.into(),
            is_upgrading: false.into(),
            retired: false.into(),
            waited_in_vain: Mutex::default(),
            last_pong: Mutex::default(),
        })
    }

    fn adopt(&self, fresh: NewConnection) {
        match fresh {
            NewConnection::Http1(connection) => self.keep(connection),
            NewConnection::Http2(connection) => self.connections.lock().http2.push(connection),
        }
    }

    fn keep(&self, connection: http1::Connection) {
        let mut connections = self.connections.lock();
        connections.idle_http1.push(connection);
        connections.prune();
    }
}

impl NewConnection {
    fn link(&self) -> &Link {
        match self {
            Self::Http1(connection) => &connection.link,
            Self::Http2(connection) => &connection.link,
        }
    }
}

impl Connections {
    fn checkout_preferred(&mut self, preference: Preference, http1_only: bool) -> Option<Checkout> {
        let Preference { connection: id, is_brief } = preference;
        if let Some(connection) = self.http2.iter().find(|it| it.link.id == id) {
            return (!http1_only && connection.has_room(is_brief))
                .then(|| Checkout::Http2(connection.checkout()));
        }
        let at = self.idle_http1.iter().position(|it| it.link.id == id)?;
        Some(Checkout::Http1(self.idle_http1.remove(at)))
    }

    fn checkout(&mut self, http1_only: bool) -> Option<Checkout> {
        if !http1_only && let Some(connection) = self.http2.iter().find(|it| it.has_room(false)) {
            return Some(Checkout::Http2(connection.checkout()));
        }
        // A caller that could have PINGs does not settle for a connection left by one that cannot.
        if http1_only || self.declines_http2 {
            self.idle_http1.pop().map(Checkout::Http1)
        } else {
            None
        }
    }

    /// A connection closes once neither the pool nor a response holds it.
    fn prune(&mut self) {
        let usable = |link: &Link, idle: Duration| {
            !link.retired.load(Relaxed) && link.tls_serial >= self.tls_serial && idle < IDLE_LIMIT
        };
        self.http2.retain(|connection| usable(&connection.link, connection.idle_for()));
        self.idle_http1.retain(|connection| usable(&connection.link, connection.idle_for()));
        self.idle_http1.drain(..self.idle_http1.len().saturating_sub(IDLE_HTTP1_KEPT));
    }
}

impl Link {
    fn prune_pool(&self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.connections.lock().prune();
        }
    }

    fn note_pong(&self) {
        *self.last_pong.lock() = Some(Instant::now());
    }

    /// Gives the connection no further request.
    fn retire(&self) {
        self.retired.store(true, Relaxed);
        self.prune_pool();
    }

    /// Retires a connection that went silent, and distrusts what shares its path.
    fn evict(&self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.dialer.suspect(self.address);
            // Nothing guards these, and each would cost a request its whole deadline.
            pool.connections.lock().idle_http1.clear();
        }
        self.retire();
    }

    fn missed_deadline(&self, limit: Duration) {
        let waited = {
            let mut waited = self.waited_in_vain.lock();
            *waited = waited.saturating_add(limit);
            *waited
        };
        if waited >= TELLING_WAIT {
            self.evict();
        }
    }

    fn broken(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        if let Some(pool) = self.pool.upgrade() {
            pool.outage.note_break(self.opened_at.elapsed());
        }
        // rustls words this one with a link to its manual.
        let mut causes = std::iter::successors(Some(cause), |&error| error.source());
        let is_eof = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
        let what = format!("the connection to {}", self.address);
        if causes.any(|it| it.downcast_ref().is_some_and(is_eof)) {
            return Error::new(ErrorKind::Network, what + " was closed from the other end")
                .with_source(cause);
        }
        super::tls::explain(cause)
            .unwrap_or_else(|| Error::caused_by(ErrorKind::Network, what + " broke", cause))
    }
}

impl ConnectionHandle {
    fn link(&self) -> Option<Arc<Link>> {
        self.0.lock().clone()
    }

    /// Gives that connection no further request. Its other streams go on.
    pub(crate) fn evict(&self) {
        if let Some(link) = self.link() {
            link.evict();
        }
    }

    /// The error for a missed deadline. If that suggests a dead connection, the next request gets another.
    pub(crate) fn timed_out(&self, limit: Duration) -> Error {
        if let Some(link) = self.link() {
            link.missed_deadline(limit);
        }
        Error::new(ErrorKind::Timeout, format!("no complete answer within {limit:?}"))
    }

    /// Tells that connection from the client's others. There is none before the request is sent.
    pub(crate) fn connection(&self) -> Option<u64> {
        self.link().map(|link| link.id)
    }

    /// The same, unless it takes no further request.
    pub(crate) fn usable_connection(&self) -> Option<u64> {
        let link = self.link()?;
        (!link.retired.load(Relaxed) && !link.is_upgrading.load(Relaxed)).then_some(link.id)
    }

    /// Whether that connection is HTTP/2, and ends at an API server.
    pub(crate) fn is_direct(&self) -> bool {
        self.link().is_some_and(|link| link.is_direct.load(Relaxed))
    }

    /// Whether the nearest hop has answered a PING lately.
    pub(crate) fn answers_pings(&self) -> bool {
        let last_pong = self.link().and_then(|link| *link.last_pong.lock());
        last_pong.is_some_and(|at| at.elapsed() < RECENT_PONG)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.link().is_some_and(|link| link.retired.load(Relaxed))
    }
}

/// A caller that gives up on the headers after a long wait will try again, and needs another path.
struct Unanswered {
    link: Option<Arc<Link>>,
    since: Instant,
    patience: Duration,
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some(link) = &self.link
            && self.since.elapsed() >= self.patience
        {
            link.evict();
        }
    }
}

#[cfg(test)]
mod tests;
