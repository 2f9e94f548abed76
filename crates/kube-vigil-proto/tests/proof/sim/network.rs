//! Connections, and the requests and answers on their way over them.

use std::collections::VecDeque;

use fastrand::Rng;
use kube_vigil_proto::{BadData, Failure, Protocol, Request, RequestId, Time};

use super::{
    Setup, Trouble,
    cluster::{Cluster, Message, Watcher, refused},
    millis, secs,
};

const PING_LIMIT: Time = secs(10);
const DIAL_LIMIT: Time = secs(10);
/// The server closes a watch, with no error, when this much is unread.
const WATCH_BUFFER: usize = 100;

pub type Script = Box<dyn FnMut(&Request) -> Option<Failure>>;

pub struct Network {
    setup: Setup,
    rng: Rng,
    pub exchanges: Vec<Exchange>,
    /// The connections that new requests may use.
    pool: Vec<Connection>,
    dialled: u64,
    pub troubles: Vec<(Time, Trouble)>,
    /// Fails the requests that a scenario picks.
    pub script: Option<Script>,
}

#[derive(Clone, Copy)]
pub struct Connection {
    pub id: u64,
    pub replica: usize,
    is_silent: bool,
    /// When the transport gives up on it.
    fails_at: Time,
}

pub struct Exchange {
    pub id: RequestId,
    pub request: Request,
    pub connection: Connection,
    server: Server,
    /// Each message with its arrival and the store's timeline.
    inbox: VecDeque<(Time, Message, u32)>,
    holds_headers: bool,
    cut: Option<(Time, Message)>,
}

enum Server {
    Awaited(Time),
    Watching(Watcher),
    Done,
}

impl Exchange {
    pub fn is_watch(&self) -> bool {
        matches!(self.request, Request::Watch { .. })
    }

    /// Nothing more is sent.
    pub fn stall(&mut self) {
        (self.server, self.cut) = (Server::Done, None);
        self.inbox.clear();
    }

    pub fn cut(&mut self, at: Time, last: Message) {
        if !matches!(self.server, Server::Done) {
            self.cut = Some((at, last));
        }
    }

    fn put(&mut self, mut at: Time, message: Message, timeline: u32) {
        if std::mem::take(&mut self.holds_headers) {
            self.inbox.push_back((at, Message::Headers, timeline));
            at += millis(1);
        }
        if message.is_last() {
            (self.server, self.cut) = (Server::Done, None);
        }
        self.inbox.push_back((at, message, timeline));
    }
}

impl Network {
    pub fn new(setup: &Setup, rng: Rng) -> Self {
        let (exchanges, pool, troubles) = Default::default();
        Self { setup: setup.clone(), rng, exchanges, pool, dialled: 0, troubles, script: None }
    }

    pub fn send(&mut self, id: RequestId, request: Request, cluster: &Cluster, now: Time) -> u64 {
        self.pool.retain(|connection| now < connection.fails_at);
        let pooled = match self.setup.protocol {
            Protocol::Http1 => self.pool.pop(),
            Protocol::Http2 => self.pool.last().copied(),
        };
        let mut arrives_at = now + self.setup.latency * if pooled.is_some() { 1 } else { 5 };
        let connection = pooled.unwrap_or_else(|| self.dial(cluster, now));
        for (_, trouble) in self.troubles.iter().filter(|(until, _)| now < *until) {
            if let (Trouble::Slow(delay), _) | (Trouble::SlowLists(delay), Request::List { .. }) =
                (trouble, &request)
            {
                arrives_at = arrives_at.max(now + *delay);
            }
        }
        self.exchanges.push(Exchange {
            id,
            request,
            connection,
            server: if connection.is_silent { Server::Done } else { Server::Awaited(arrives_at) },
            inbox: VecDeque::new(),
            holds_headers: false,
            cut: None,
        });
        connection.id
    }

    /// The balancer prefers a replica that is not frozen.
    fn dial(&mut self, cluster: &Cluster, now: Time) -> Connection {
        self.dialled += 1;
        let pick = self.rng.usize(..2);
        let replica = if now < cluster.replicas[pick].frozen_until { 1 - pick } else { pick };
        let meets = |it| self.troubles.iter().any(|(until, other)| now < *until && *other == it);
        let fails_at = match (meets(Trouble::Partition), meets(Trouble::Outage)) {
            (true, _) => now + DIAL_LIMIT,
            (_, true) => now + self.setup.latency * 2,
            _ => Time::MAX,
        };
        let is_silent = fails_at != Time::MAX;
        let connection = Connection { id: self.dialled, replica, is_silent, fails_at };
        if self.setup.protocol == Protocol::Http2 && !is_silent {
            self.pool.push(connection);
        }
        connection
    }

    pub fn cancel(&mut self, id: RequestId, evict: bool) {
        self.exchanges.retain(|exchange| exchange.id != id);
        if evict {
            self.pool.clear();
        }
    }

    pub fn reset(&mut self, now: Time) {
        self.pool.clear();
        for exchange in &mut self.exchanges {
            exchange.stall();
            exchange.connection.fails_at = now;
        }
    }

    pub fn silence(&mut self, answers_pings: bool, now: Time) {
        self.exchanges.iter_mut().for_each(Exchange::stall);
        let busy = self.exchanges.iter_mut().map(|exchange| &mut exchange.connection);
        for connection in self.pool.iter_mut().chain(busy) {
            connection.is_silent = true;
            if self.setup.protocol == Protocol::Http2 && !answers_pings {
                connection.fails_at = connection.fails_at.min(now + PING_LIMIT);
            }
        }
    }

    pub fn wake_at(&self, cluster: &Cluster, is_reading: bool) -> Time {
        let wake_at = |exchange: &Exchange| {
            let server = match &exchange.server {
                Server::Awaited(at) => *at,
                Server::Watching(watcher) => watcher.wake_at(cluster),
                Server::Done => Time::MAX,
            };
            let client = exchange.inbox.front().map_or(exchange.connection.fails_at, |next| next.0);
            let cut = exchange.cut.as_ref().map_or(Time::MAX, |cut| cut.0);
            server.min(cut).min(if is_reading { client } else { Time::MAX })
        };
        self.exchanges.iter().map(wake_at).min().unwrap_or(Time::MAX)
    }

    /// Lets the server do all that is due.
    pub fn serve(&mut self, cluster: &mut Cluster, now: Time) {
        self.troubles.retain(|(until, _)| now < *until);
        let (arrival, timeline) = (now + self.setup.latency, cluster.store.timeline);
        let mut exchanges = std::mem::take(&mut self.exchanges);
        for exchange in &mut exchanges {
            if matches!(exchange.server, Server::Awaited(at) if at <= now) {
                self.answer(exchange, cluster, now);
            }
            if let Some((_, last)) = exchange.cut.take_if(|(at, _)| *at <= now) {
                exchange.holds_headers |= matches!(exchange.server, Server::Awaited(_));
                exchange.put(arrival, last, timeline);
            }
            while let Server::Watching(watcher) = &mut exchange.server {
                let is_full = exchange.inbox.get(WATCH_BUFFER).is_some_and(|next| next.0 < now);
                let next = if is_full { Some(Message::Closed) } else { watcher.poll(cluster, now) };
                let Some(message) = next else { break };
                exchange.put(arrival, message, timeline);
            }
        }
        self.exchanges = exchanges;
    }

    fn answer(&mut self, exchange: &mut Exchange, cluster: &mut Cluster, now: Time) {
        let (mut messages, watcher) =
            cluster.answer(&exchange.request, exchange.connection.replica, now);
        let is_watch = exchange.is_watch();
        let mut failure = self.script.as_mut().and_then(|script| script(&exchange.request));
        for (_, trouble) in &self.troubles {
            match *trouble {
                Trouble::Refuse(with) => failure = Some(with),
                Trouble::RefuseSome(with) if self.rng.bool() => failure = Some(with),
                Trouble::ForbidWatches if is_watch => failure = Some(refused(403)),
                Trouble::Flap { after, clean } if is_watch => {
                    let last = if clean {
                        Message::ClosedEarly
                    } else {
                        Message::Failed(Failure::Network)
                    };
                    exchange.cut = Some((now + after, last));
                }
                Trouble::Garbage if messages.len() > 1 || watcher.is_some() => {
                    messages.truncate(self.rng.usize(1..messages.len().max(2)));
                    let bad = [BadData::CutOff, BadData::Html, BadData::Malformed { at: 0 }];
                    messages.push(Message::Failed(Failure::BadData(bad[self.rng.usize(..3)])));
                    break;
                }
                _ => {}
            }
        }
        if let Some(failure) = failure {
            let in_stream = is_watch && matches!(failure, Failure::Refused { code: 429 | 500, .. });
            messages = Vec::from_iter((in_stream && self.rng.bool()).then_some(Message::Headers));
            messages.push(Message::Failed(failure));
        }
        exchange.server = watcher.map_or(Server::Done, Server::Watching);
        for (index, message) in messages.into_iter().enumerate() {
            if is_watch && self.setup.late_headers && matches!(message, Message::Headers) {
                exchange.holds_headers = true;
            } else {
                // A body takes time, so that streams and faults can come between its items.
                let at = now + self.setup.latency + Time::from_micros(20) * index as u32;
                exchange.put(at, message, cluster.store.timeline);
            }
        }
    }

    pub fn receive(&mut self, now: Time) -> Option<(RequestId, Message, u32)> {
        let next_at = |exchange: &Exchange| {
            exchange.inbox.front().map_or(exchange.connection.fails_at, |next| next.0)
        };
        let (index, exchange) = (self.exchanges.iter_mut().enumerate())
            .filter(|(_, exchange)| next_at(exchange) <= now)
            .min_by_key(|(_, exchange)| next_at(exchange))?;
        let broken = (now, Message::Failed(Failure::Network), 0);
        let (id, (_, message, timeline)) =
            (exchange.id, exchange.inbox.pop_front().unwrap_or(broken));
        if message.is_last() {
            let Exchange { connection, .. } = self.exchanges.remove(index);
            let is_reusable = !matches!(message, Message::Failed(_))
                && connection.fails_at == Time::MAX
                && self.setup.protocol == Protocol::Http1;
            self.pool.extend(is_reusable.then_some(connection));
        }
        Some((id, message, timeline))
    }
}
