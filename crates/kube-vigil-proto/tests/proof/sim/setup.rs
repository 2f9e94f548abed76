//! What stays the same for the life of a world.

use std::time::Duration;

use kube_vigil_proto::{Protocol, Settings, Start};

use super::{millis, secs};

#[derive(Clone, Debug)]
pub struct Setup {
    pub settings: Settings,
    pub protocol: Protocol,
    pub bookmarks: Bookmarks,
    pub streaming: Streaming,
    /// One way.
    pub latency: Duration,
    /// How far a healthy watch cache is behind.
    pub cache_lag: Duration,
    pub names: u32,
    /// The mean time between writes.
    pub write_gap: Option<Duration>,
    /// The server's page size, whatever was asked for.
    pub page_size: Option<usize>,
    pub numeric_versions: bool,
    pub front: Front,
    /// The front picks a replica for each request, and not for each connection.
    pub balances_requests: bool,
    pub bend: Bend,
    /// Objects that the server scans and the selectors leave out.
    pub unselected: u64,
    /// A relay gets the settings' audit interval too.
    pub audits_relay: bool,
    /// How long each retry must let other watches go first.
    pub wait_for_turn: Duration,
}

/// What a proxy does to a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    Nothing,
    /// It sends the headers only with the first byte of the body.
    HoldsHeaders,
    /// It holds the body until ten messages fill its buffer, or the watch ends. Either it holds
    /// the headers too, or they give its name.
    Buffers {
        holds_headers: bool,
    },
    /// It cuts a stream that has been quiet for this long.
    CutsIdle(Duration),
}

/// How the server departs from the protocol, or the role from the usual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bend {
    Nothing,
    IgnoresTimeout,
    IgnoresExact,
    /// Each watch starts with all that exists.
    IgnoresVersion,
    NoListVersion,
    LowProbeVersions,
    WatchOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bookmarks {
    /// Other objects of the kind keep changing.
    Flowing,
    /// Only once the kind has changed since the watch began.
    AfterWrites,
    /// A consistent read also moves the watch cache on, as on a current etcd.
    AfterReads,
    /// The kind has no watch cache, and its history ends where etcd compacts.
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Streaming {
    Works,
    Rejected,
    ErrorInStream,
    NoEndMarker,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            protocol: Protocol::Http2,
            bookmarks: Bookmarks::AfterWrites,
            streaming: Streaming::ErrorInStream,
            latency: millis(5),
            cache_lag: millis(2),
            names: 20,
            write_gap: None,
            page_size: None,
            numeric_versions: true,
            front: Front::Nothing,
            balances_requests: false,
            bend: Bend::Nothing,
            unselected: 0,
            audits_relay: false,
            wait_for_turn: Duration::ZERO,
        }
    }
}

impl Setup {
    pub fn limit(&self) -> Duration {
        let usual = secs(if self.protocol == Protocol::Http2 { 90 } else { 30 });
        self.settings.max_staleness.unwrap_or(usual).min(secs(u32::MAX.into()))
    }

    /// The time that reconnecting and relisting take when nothing is wrong.
    pub fn slack(&self) -> Duration {
        let pages = self.names / self.page_size.map_or(500, |size| size as u32) + 1;
        let fallback = secs(if self.streaming_never_ends() { 4 } else { 0 });
        secs(2) + fallback + self.cache_lag + self.latency * 2 * (12 + pages)
    }

    /// Whether consistent reads wait for the watch cache, as on a current etcd.
    pub fn has_cached_reads(&self) -> bool {
        let is_current = self.bookmarks == Bookmarks::AfterReads
            || self.streaming == Streaming::Works && self.bookmarks != Bookmarks::Never;
        is_current && self.numeric_versions
    }

    /// Whether the end marker of a streaming list fails to arrive, with no error.
    pub fn streaming_never_ends(&self) -> bool {
        self.streaming == Streaming::NoEndMarker
            || self.streaming == Streaming::Works && matches!(self.front, Front::Buffers { .. })
    }

    pub fn cannot_resume(&self) -> bool {
        matches!(self.bend, Bend::NoListVersion | Bend::IgnoresVersion)
    }

    pub fn holds_headers(&self) -> bool {
        matches!(self.front, Front::HoldsHeaders | Front::Buffers { holds_headers: true })
    }

    /// The longest that a watch's headers can take.
    pub fn headers_delay(&self) -> Duration {
        if self.holds_headers() { secs(18) } else { secs(0) }
    }

    /// The longest that an event can take on a healthy path, beyond the slack.
    pub fn event_delay(&self) -> Duration {
        match self.front {
            // What happens between a list and its watch is left to the next list.
            _ if self.cannot_resume() => self.limit(),
            Front::Buffers { .. } => secs(17),
            _ => secs(0),
        }
    }

    /// How long it takes to meet this server's or front's habit, which shows as a fault.
    pub fn learning_time(&self) -> Duration {
        match (self.bend, self.front) {
            (Bend::IgnoresTimeout | Bend::LowProbeVersions, _) => self.limit() * 2 + secs(20),
            _ => self.headers_delay(),
        }
    }

    pub fn has_audit(&self) -> bool {
        (!self.is_relay() || self.audits_relay) && self.bend != Bend::WatchOnly
    }

    pub fn is_relay(&self) -> bool {
        matches!(self.settings.start, Start::Relay { .. })
    }

    pub fn format(&self, version: u64) -> String {
        if self.numeric_versions { version.to_string() } else { format!("v{:x}", !version) }
    }

    pub fn parse(&self, version: &str) -> u64 {
        match version.strip_prefix('v') {
            Some(hex) => u64::from_str_radix(hex, 16).map(|version| !version),
            None => version.parse(),
        }
        .expect("the watcher sends only versions that it was given")
    }
}
