//! The model's API server: two replicas with watch caches, in front of one store.

use kube_vigil_proto::{EventType, Failure, Page, Request, Time};

use super::{
    Bookmarks, Setup, Streaming, secs,
    store::{Change, Name, Object, Store},
};

#[derive(Clone, Debug)]
pub enum Message {
    Headers,
    Item(Object),
    PageEnd(Page),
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
    Failed(Failure),
}

#[derive(Clone, Copy, Default)]
pub struct Replica {
    pub lag: Time,
    pub lags_until: Time,
    pub frozen_until: Time,
    /// It has lost etcd, so its consistent reads fail too.
    pub reads_fail_until: Time,
}

pub struct Cluster {
    pub store: Store,
    pub replicas: [Replica; 2],
    pub page_size: Option<usize>,
    setup: Setup,
    /// Where the watch caches began.
    cache_start: u64,
    last_read: u64,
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
        matches!(self, Self::Closed | Self::ClosedEarly | Self::PageEnd(_) | Self::Failed(_))
    }
}

pub fn refused(code: u16) -> Failure {
    Failure::Refused { code, retry_after: None }
}

impl Cluster {
    pub fn new(setup: &Setup) -> Self {
        let store = Store::new(setup.names);
        let (replicas, setup) = (Default::default(), setup.clone());
        Self {
            cache_start: store.version,
            last_read: 0,
            page_size: setup.page_size,
            store,
            replicas,
            setup,
        }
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
        self.last_read = 0;
    }

    pub fn answer(
        &mut self,
        request: &Request,
        replica: usize,
        now: Time,
    ) -> (Vec<Message>, Option<Watcher>) {
        let is_read = !matches!(request, Request::Watch { from: Some(_), .. });
        if is_read && now < self.replicas[replica].reads_fail_until {
            return (vec![Message::Failed(Failure::TooNew)], None);
        }
        if is_read {
            self.last_read = self.store.version;
        }
        match request {
            Request::Check => (self.list(1, self.store.version, 0), None),
            Request::List { limit, exact, page_token, .. } => {
                assert!(exact.is_none() || page_token.is_none(), "a token excludes a version");
                let (version, first) = match (exact, page_token) {
                    (Some(exact), _) => (self.setup.parse(exact), 0),
                    (_, Some(token)) => {
                        let (version, name) = token.split_once('/').unwrap();
                        (version.parse().unwrap(), name.parse().unwrap())
                    }
                    _ => (self.store.version, 0),
                };
                let asked = limit.map_or(usize::MAX, |limit| limit as usize);
                (self.list(self.page_size.unwrap_or(asked), version, first), None)
            }
            Request::Watch { from, timeout_seconds } => {
                assert!(*timeout_seconds > 0, "a timeout of 0 leaves the choice to the server");
                let version = from.as_ref().map_or(self.store.version, |v| self.setup.parse(v));
                let closes_at = now + secs(*timeout_seconds);
                let mut watcher = Watcher {
                    replica,
                    from: version,
                    sent: version,
                    next_bookmark: now,
                    closes_at,
                };
                watcher.plan_bookmark(now);
                let opening = if from.is_some() { self.resume(version, now) } else { self.prime() };
                let is_open = !matches!(opening.last(), Some(Message::Failed(_)));
                (opening, is_open.then_some(watcher))
            }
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
        let next = rest.next().map(|(name, _)| format!("{version}/{name}"));
        let version = self.setup.format(version);
        messages.push(Message::PageEnd(Page { version, next, ..Page::default() }));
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

    fn prime(&self) -> Vec<Message> {
        let initial = self.store.objects.values().map(|object| Message::Initial(*object));
        let opening = [Message::Headers].into_iter().chain(initial);
        let end = Message::Bookmark { version: self.store.version, ends_initial: true };
        match self.setup.streaming {
            Streaming::Works => opening.chain([end]).collect(),
            Streaming::NoEndMarker => opening.collect(),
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
        let known = match cluster.setup.bookmarks {
            Bookmarks::Flowing => cluster.store.version,
            Bookmarks::AfterWrites => self.sent,
            Bookmarks::AfterReads => self.sent.max(cluster.last_read),
            Bookmarks::Never => return None,
        };
        let unseen = cluster.store.after(self.sent).first();
        let version = unseen.map_or(known, |change| known.min(change.object.version - 1));
        (version > self.from).then_some(Message::Bookmark { version, ends_initial: false })
    }

    /// Each minute, and two seconds before the close.
    fn plan_bookmark(&mut self, now: Time) {
        let last = self.closes_at.saturating_sub(secs(2));
        self.next_bookmark = if now < last { last.min(now + secs(60)) } else { Time::MAX };
    }
}
