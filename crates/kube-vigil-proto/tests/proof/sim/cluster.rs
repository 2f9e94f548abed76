//! The model's API server: two replicas with watch caches, in front of one store.

use kube_vigil_proto::{EventType, Failure, Page, Request, Time};

use super::{
    Bend, Bookmarks, Setup, Streaming, millis, secs,
    store::{Change, Name, Object, Store},
};

/// How long a consistent read waits for the watch cache, before it goes to etcd.
const CACHE_WAIT: Time = secs(3);

#[derive(Clone, Debug)]
pub enum Message {
    Headers,
    /// The first bytes of the next message.
    Partial,
    PageStart(Page),
    Item(Object),
    /// With the version that the page is of, whatever it says.
    PageEnd(Page, u64),
    Probed(String),
    /// Part of the initial state of a streaming list.
    Initial(Object),
    Change(EventType, Object),
    Bookmark {
        version: u64,
        ends_initial: bool,
    },
    Closed,
    /// To the client this is a clean close too.
    ClosedEarly,
    /// The client cannot read what comes next, and turns to another format.
    Unreadable,
    Failed(Failure),
}

/// What becomes of a consistent read on a replica whose watch cache is frozen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reads {
    #[default]
    Work,
    Fail,
    /// The replica has lost etcd, and the balancer has not noticed.
    Hang,
}

#[derive(Clone, Copy, Default)]
pub struct Replica {
    pub lag: Time,
    pub lags_until: Time,
    pub frozen_until: Time,
    pub reads: Reads,
    /// The version of the last consistent read, which moves the watch cache on.
    last_read: u64,
}

pub struct Cluster {
    pub store: Store,
    pub replicas: [Replica; 2],
    pub page_size: Option<usize>,
    setup: Setup,
    /// Where the watch caches began.
    cache_start: u64,
}

/// What the server says, after how long, and the watch that stays open.
#[derive(Default)]
pub struct Answer {
    pub after: Time,
    pub messages: Vec<Message>,
    pub watcher: Option<Watcher>,
}

/// The server's side of an open watch.
pub struct Watcher {
    replica: usize,
    from: u64,
    sent: u64,
    next_bookmark: Time,
    closes_at: Time,
}

impl Message {
    pub fn is_last(&self) -> bool {
        matches!(
            self,
            Self::Closed
                | Self::ClosedEarly
                | Self::PageEnd(..)
                | Self::Probed(_)
                | Self::Unreadable
                | Self::Failed(_)
        )
    }
}

pub fn refused(code: u16) -> Failure {
    Failure::Refused { code, retry_after: None }
}

fn failing(failure: Failure) -> Answer {
    Answer { messages: vec![Message::Failed(failure)], ..Answer::default() }
}

impl Cluster {
    pub fn new(setup: &Setup) -> Self {
        let store = Store::new(setup.names);
        let (replicas, setup) = (Default::default(), setup.clone());
        Self { cache_start: store.version, page_size: setup.page_size, store, replicas, setup }
    }

    pub fn write(&mut self, name: Name, delete: bool, withheld: bool, now: Time) -> Change {
        let visible_at = self.replicas.map(|replica| {
            let lag = if now < replica.lags_until { replica.lag } else { self.setup.cache_lag };
            (now + lag).max(replica.frozen_until)
        });
        self.store.write(name, delete, visible_at, withheld)
    }

    pub fn forget_history(&mut self) {
        self.store.compacted = self.store.version;
        self.cache_start = self.store.version;
        self.replicas.iter_mut().for_each(|replica| replica.last_read = 0);
    }

    pub fn answer(&mut self, request: &Request, replica: usize, now: Time) -> Answer {
        if self.setup.bend == Bend::WatchOnly && !matches!(request, Request::Watch { .. }) {
            return failing(refused(403));
        }
        let is_read = !matches!(request, Request::Watch { from: Some(_), .. });
        let is_frozen = now < self.replicas[replica].frozen_until;
        match self.replicas[replica].reads {
            Reads::Fail if is_read && is_frozen => return failing(Failure::TooNew),
            Reads::Hang if is_read && is_frozen => return Answer::default(),
            _ => {}
        }
        if is_read && !is_frozen {
            self.replicas[replica].last_read = self.store.version;
        }
        let caught_up_at = self.store.log.last().map_or(now, |change| change.visible_at[replica]);
        let wait = caught_up_at.max(self.replicas[replica].frozen_until).saturating_sub(now);
        let waits = self.setup.has_cached_reads() && matches!(request, Request::Probe { .. });
        let after = if waits { wait.min(CACHE_WAIT) } else { Time::ZERO };
        let messages = match request {
            Request::Probe { .. } if self.setup.bend == Bend::LowProbeVersions => {
                vec![Message::Probed("1".into())]
            }
            Request::Probe { .. } => vec![Message::Probed(self.list_version(self.store.version))],
            Request::Count => self.list(1, self.store.version, 0),
            Request::List { limit, exact, page_token, .. } => {
                assert!(exact.is_none() || page_token.is_none(), "a token excludes a version");
                let (version, first) = match (exact, page_token) {
                    (Some(exact), _) if self.setup.bend != Bend::IgnoresExact => {
                        (self.setup.parse(exact), 0)
                    }
                    (_, Some(token)) => {
                        let (version, name) = token.split_once('/').unwrap();
                        (version.parse().unwrap(), name.parse().unwrap())
                    }
                    _ => (self.store.version, 0),
                };
                let asked = limit.map_or(usize::MAX, |limit| limit as usize);
                self.list(self.page_size.unwrap_or(asked), version, first)
            }
            Request::Watch { from, timeout_seconds } => {
                return self.watch(from.as_deref(), *timeout_seconds, replica, now);
            }
        };
        Answer { after, messages, watcher: None }
    }

    fn watch(&self, from: Option<&str>, timeout_seconds: u64, replica: usize, now: Time) -> Answer {
        assert!(timeout_seconds > 0, "a timeout of 0 leaves the choice to the server");
        let starts_afresh = self.setup.bend == Bend::IgnoresVersion && from.is_some();
        let given = from.filter(|from| !from.is_empty() && !starts_afresh);
        let version = given.map_or(self.store.version, |given| self.setup.parse(given));
        let lasts = if self.setup.bend == Bend::IgnoresTimeout { 1 << 30 } else { timeout_seconds };
        let mut watcher = Watcher {
            replica,
            from: version,
            sent: version,
            next_bookmark: now,
            closes_at: now + secs(lasts),
        };
        watcher.plan_bookmark(now);
        let messages = match from {
            Some(_) if starts_afresh => self.restate().collect(),
            Some(_) => self.resume(version, now),
            None => self.prime(),
        };
        let is_open = !matches!(messages.last(), Some(Message::Failed(_)));
        Answer { after: Time::ZERO, messages, watcher: is_open.then_some(watcher) }
    }

    fn list_version(&self, version: u64) -> String {
        if self.setup.bend == Bend::NoListVersion {
            String::new()
        } else {
            self.setup.format(version)
        }
    }

    fn list(&self, limit: usize, version: u64, first: Name) -> Vec<Message> {
        if version < self.store.compacted {
            return vec![Message::Failed(Failure::Expired)];
        }
        if version > self.store.version {
            return vec![Message::Failed(Failure::TooNew)];
        }
        let past = (!self.store.after(version).is_empty()).then(|| self.store.state_at(version));
        let mut rest = past.as_ref().unwrap_or(&self.store.objects).range(first..);
        let mut messages = vec![Message::Headers];
        messages.extend(rest.by_ref().take(limit).map(|(_, object)| Message::Item(*object)));
        let remaining = Some(rest.clone().count() as u64 + self.setup.unselected);
        let next = rest.next().map(|(name, _)| format!("{version}/{name}"));
        let page = Page { version: self.list_version(version), next, remaining, ..Page::default() };
        messages.insert(1, Message::PageStart(page.clone()));
        messages.push(Message::PageEnd(page, version));
        messages
    }

    /// A version from the future is accepted.
    fn resume(&self, version: u64, now: Time) -> Vec<Message> {
        let log = &self.store.log;
        let dropped = log.partition_point(|change| change.at + secs(75) < now);
        let dropped = &log[..dropped.min(log.len().saturating_sub(20))];
        let oldest = match self.setup.bookmarks {
            Bookmarks::Never => self.store.compacted,
            _ => dropped.last().map_or(0, |change| change.object.version).max(self.cache_start),
        };
        let expired = (version < oldest).then_some(Message::Failed(Failure::Expired));
        [Message::Headers].into_iter().chain(expired).collect()
    }

    fn restate(&self) -> impl Iterator<Item = Message> {
        let initial = self.store.objects.values().map(|object| Message::Initial(*object));
        [Message::Headers].into_iter().chain(initial)
    }

    fn prime(&self) -> Vec<Message> {
        let end = Message::Bookmark { version: self.store.version, ends_initial: true };
        match self.setup.streaming {
            Streaming::Works => self.restate().chain([end]).collect(),
            Streaming::NoEndMarker => self.restate().collect(),
            Streaming::Rejected => vec![Message::Failed(refused(422))],
            Streaming::ErrorInStream => vec![Message::Headers, Message::Failed(refused(500))],
        }
    }
}

impl Watcher {
    pub fn wake_at(&self, cluster: &Cluster) -> Time {
        let change = cluster.store.after(self.sent).first();
        let change_at = change.map_or(Time::MAX, |change| change.visible_at[self.replica]);
        change_at.min(self.next_bookmark).min(self.closes_at)
    }

    pub fn poll(&mut self, cluster: &Cluster, now: Time) -> Option<Message> {
        if now >= self.closes_at {
            return Some(Message::Closed);
        }
        for change in cluster.store.after(self.sent) {
            if now < change.visible_at[self.replica] {
                break;
            }
            self.sent = change.object.version;
            if !change.withheld {
                return Some(Message::Change(change.kind, change.object));
            }
        }
        if now < self.next_bookmark {
            return None;
        }
        self.plan_bookmark(now);
        let replica = &cluster.replicas[self.replica];
        let known = match cluster.setup.bookmarks {
            Bookmarks::Flowing if now >= replica.frozen_until => cluster.store.version,
            Bookmarks::Flowing | Bookmarks::AfterWrites => self.sent,
            Bookmarks::AfterReads => self.sent.max(replica.last_read),
            Bookmarks::Never => return None,
        };
        let unseen = cluster.store.after(self.sent).first();
        let version = unseen.map_or(known, |change| known.min(change.object.version - 1));
        (version > self.from).then_some(Message::Bookmark { version, ends_initial: false })
    }

    /// Each minute, and two seconds before the close, at the server's next tick.
    fn plan_bookmark(&mut self, now: Time) {
        let last = self.closes_at.saturating_sub(secs(2));
        self.next_bookmark =
            if now < last { next_tick(last.min(now + secs(60))) } else { Time::MAX };
    }
}

/// Ticks are 1 to 1.25 s apart.
fn next_tick(after: Time) -> Time {
    let tick = |number: u64| millis(number * 1125 + fastrand::Rng::with_seed(number).u64(..125));
    let first = after.as_millis() as u64 / 1125;
    (first..).map(tick).find(|at| *at >= after).unwrap()
}
