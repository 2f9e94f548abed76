//! What goes into the state machine, and what comes out.

use std::time::Duration;

use crate::{BadData, EventType, Identity, Page, Time, Unproven};

/// Ties a response to its request. Input for a request that was cancelled is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Discovery of the kind. Only a failure is input, and a kind that is not served is a 404.
    Kind,
    /// One page. With neither `exact` nor `page_token` it is a consistent read.
    List {
        limit: Option<u32>,
        exact: Option<String>,
        page_token: Option<String>,
        metadata_only: bool,
    },
    /// A consistent read of no object: only its version matters. Another watch's probe of the
    /// same resource will do, if it was sent at `not_before` or later.
    Probe { not_before: Time },
    /// A read of no object at exactly this version. It is of a single key, which no watch cache
    /// answers, so it fails with `TooNew` if etcd has not reached that version.
    AtVersion(String),
    /// A read of no object, whose version is that of the server's watch cache.
    CacheVersion,
    /// The one object that the query names, as a page with that item or with none.
    Get,
    /// A consistent list of at most one object. For a query with selectors it leaves them out, and
    /// so tells how many objects the server must scan for that query.
    Count,
    /// Without a version this is a streaming list. With an empty one, the server chooses where to
    /// start, and may first repeat all that exists.
    Watch { from: Option<String>, timeout_seconds: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    Http2,
}

/// The way that an answer came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub protocol: Protocol,
    /// Equal for answers over one connection, which usually means one API server.
    pub connection: u64,
    pub via: Via,
}

/// What stands between us and the API server, as far as one answer shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Nothing: the HTTP/2 connection ends at an API server.
    Direct,
    /// A WebSocket, which a front passes on unread. Its connection serves nothing else.
    WebSocket,
    /// Perhaps a front, which may hold a body back or choose a server for each request.
    Unknown,
}

/// The answer to a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probed {
    /// Empty if the server gave none.
    pub version: String,
    pub sent_at: Time,
    pub answered_at: Time,
    pub route: Route,
    /// False if the server refused the read as a list, and answered it as a streaming list.
    pub may_list: bool,
}

/// Part of the response to one request.
#[derive(Clone, Debug)]
pub enum Input<'a> {
    /// Headers with a status of success.
    Accepted(Route),
    /// More bytes of a list, or bytes of a watch that leave an event incomplete.
    Progress,
    /// A list's next bytes came this long after we were ready for them. It is given only where they
    /// could have been compressed, and were not.
    Downloaded {
        bytes: usize,
        waited: Duration,
    },
    /// All that a probe gives, unless it fails.
    Probed(&'a Probed),
    /// A page's metadata. Built-in kinds send it before their items, custom kinds after.
    PageMetadata(&'a Page),
    Item(Identity),
    /// A page arrived whole.
    PageEnded(&'a Page),
    Change(EventType, Identity),
    Bookmark {
        version: &'a str,
        ends_initial_events: bool,
    },
    /// A watch's body ended cleanly.
    Closed,
    /// The rest of the answer cannot be read, and later requests will ask for another format. This
    /// is no fault of the server or the link.
    FormatChanged,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The connection could not be made, or it broke.
    Network,
    /// A balancer says that it cannot reach the server.
    Gateway {
        retry_after: Option<Duration>,
    },
    /// Our configuration or credentials, or the server's certificate, will not do.
    Setup,
    /// An error from the server, as an HTTP status or inside the stream.
    Refused {
        code: u16,
        retry_after: Option<Duration>,
    },
    /// The version or the page token is older than the server's history.
    Expired,
    /// The version is one that the server has not reached.
    TooNew,
    BadData(BadData),
    /// Found by the machine: a deadline passed after this much silence.
    Stalled {
        silent_for: Duration,
    },
    /// Found by the machine: a watch ended cleanly, just after it began.
    ClosedAtOnce,
}

/// What a request was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    List,
    Probe,
    Watch,
    Audit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Send(RequestId, Request),
    /// Send the request, so that the server works on it, but give no input for it until `Read`.
    Prefetch(RequestId, Request),
    Read(RequestId),
    /// Drop the request. With `evict`, no later request may use a connection that is open now.
    Cancel {
        id: RequestId,
        evict: bool,
    },
    Event(Event),
    Notice(Notice),
    /// Nothing follows.
    End(Ending),
}

/// The body of an added, modified or not inferred deleted object is that of the input just handled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Added(Identity),
    Modified(Identity),
    Deleted {
        id: Identity,
        inferred: bool,
    },
    /// Until `ListEnded`, the events so far add up to no state that the server ever had.
    ListStarted,
    ListEnded,
    /// The initial state is complete. It comes once.
    Synced,
    /// Everything up to [`Machine::version`](crate::Machine::version) has been delivered.
    Reached,
    /// The [claim](crate::Snapshot::claim) has changed. It speaks of the events before this one.
    Claimed,
    /// The events that follow contradict the claim. It holds again only with the next `Claimed`.
    Withdrawn,
    /// A list or an audit has compared all that was delivered with the server's state.
    Verified,
}

/// A way in which the server or the path departs from the protocol, and what we do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    /// Events are held back until the watch ends, so no watch lasts longer than this.
    Buffering { longest_watch: Duration },
    /// A stream is cut when it has been quiet for this long, so watches are shorter.
    IdleCutoff { after: Duration, times: u32 },
    /// Watches outlive `timeoutSeconds`, so we end them.
    TimeoutIgnored,
    /// A watch cannot resume from a version, so a list comes before each.
    NoResume,
    /// Probes give versions that are lower than the server's, so those are not compared.
    LowProbeVersions,
    /// etcd was restored under a running server, whose watch cache keeps the abandoned history.
    /// If lists still reach etcd they replace the watch. Otherwise the view is stale.
    AbandonedCache { lists_reach_etcd: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A watch was accepted, at the start or after trouble.
    Connected,
    Listed {
        objects: usize,
    },
    /// A paged list worked where a streaming one did not: worth remembering for this server.
    StreamingListsUnsupported,
    /// Lists come so slowly that they should ask for compression from now on.
    CompressionPays,
    Failed(Step, Failure),
    Bookmark,
    ReconnectPending {
        attempt: u32,
        delay: Duration,
    },
    Reconnecting {
        attempt: u32,
    },
    FailureCount(u32),
    RolledBack {
        ours: String,
        /// Empty if we know only that it is lower.
        server: String,
    },
    CacheMiss(Identity),
    Audited {
        misses: usize,
    },
    /// A list takes the place of events that the server may still have. An object that came and
    /// went meanwhile is not seen.
    HistoryMerged,
    /// This refusal would have ended the watch, so lists take its place.
    Polling(Step, Failure),
    Quirk(Quirk),
    /// From here on the age is presumed.
    Unproven(Unproven),
    Stale,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Before the first sync: retrying cannot mend this.
    Fatal(Step, Failure),
    /// The server cannot serve the version, and a relist was not wanted.
    VersionGone,
    RetryLimit {
        failures: u32,
    },
    StaleTooLong,
}

impl Request {
    /// The query parameters of a read or a watch, but for the selectors.
    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        let text = |is_set: bool, value: &str| is_set.then(|| value.to_owned());
        let parameters = match self {
            Self::List { limit, exact, page_token, .. } => vec![
                ("limit", limit.map(|limit| limit.to_string())),
                ("continue", page_token.clone()),
                ("resourceVersion", exact.clone()),
                ("resourceVersionMatch", text(exact.is_some(), "Exact")),
            ],
            Self::Watch { from, timeout_seconds } => vec![
                ("watch", Some("true".into())),
                // With no version to resume from, bookmarks are of no use.
                ("allowWatchBookmarks", text(from.as_deref() != Some(""), "true")),
                ("timeoutSeconds", Some(timeout_seconds.to_string())),
                ("resourceVersion", from.clone()),
                ("sendInitialEvents", text(from.is_none(), "true")),
                ("resourceVersionMatch", text(from.is_none(), "NotOlderThan")),
            ],
            Self::AtVersion(version) => vec![
                ("resourceVersion", Some(version.clone())),
                ("resourceVersionMatch", Some("Exact".into())),
            ],
            Self::CacheVersion => vec![("resourceVersion", Some("0".into()))],
            Self::Kind | Self::Probe { .. } | Self::Count | Self::Get => Vec::new(),
        };
        parameters.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

impl Failure {
    /// Whether only a person can mend it.
    pub fn is_permanent(self) -> bool {
        match self {
            Self::Setup => true,
            Self::Refused { code, .. } => {
                (300..500).contains(&code) && !matches!(code, 408 | 409 | 425 | 429)
            }
            Self::BadData(bad) => bad.is_past_a_limit(),
            _ => false,
        }
    }

    /// Whether the request never got an answer from the server, so that trying again costs it nothing.
    pub(crate) fn is_link_trouble(self) -> bool {
        matches!(self, Self::Network | Self::Gateway { .. } | Self::Stalled { .. })
    }

    /// Whether the version that we resume from could be to blame, if this keeps happening.
    pub(crate) fn may_stick_to_version(self) -> bool {
        matches!(
            self,
            Self::BadData(_)
                | Self::ClosedAtOnce
                | Self::Refused { code: 400 | 422 | 500 | 504, .. }
        )
    }

    pub(crate) fn could_be_about_version(self) -> bool {
        matches!(self, Self::Expired | Self::TooNew) || self.may_stick_to_version()
    }

    /// Whether another connection could reach a better server.
    pub(crate) fn spoils_connection(self) -> bool {
        matches!(self, Self::Stalled { .. } | Self::TooNew | Self::Refused { code: 500 | 504, .. })
    }

    pub(crate) fn stalled(since: Time, now: Time) -> Self {
        Self::Stalled { silent_for: now.saturating_sub(since) }
    }

    /// Whether an answer broke off on its way.
    pub(crate) fn is_cut(self) -> bool {
        matches!(self, Self::Network | Self::BadData(BadData::CutOff))
    }

    /// The server's status code, if it refused.
    pub(crate) fn code(self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    pub(crate) fn retry_after(self) -> Option<Duration> {
        /// Real servers ask for 32 s at most. A wild value must not park a watch for good.
        const LONGEST: Duration = Duration::from_secs(600);
        match self {
            Self::Refused { retry_after, .. } | Self::Gateway { retry_after } => {
                retry_after.map(|wait| wait.min(LONGEST))
            }
            _ => None,
        }
    }
}
