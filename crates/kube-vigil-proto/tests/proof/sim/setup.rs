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
    /// A proxy sends a watch's headers only with the first byte of its body.
    pub late_headers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bookmarks {
    /// Other objects of the kind keep changing.
    Flowing,
    /// Only once the kind has changed since the watch began.
    AfterWrites,
    /// A consistent read also moves the watch cache on.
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
            late_headers: false,
        }
    }
}

impl Setup {
    pub fn silence_limit(&self) -> Duration {
        let usual = secs(if self.protocol == Protocol::Http2 { 90 } else { 30 });
        self.settings.max_staleness.unwrap_or(usual).min(secs(u32::MAX.into()))
    }

    /// The time that reconnecting and relisting take when nothing is wrong.
    pub fn slack(&self) -> Duration {
        let pages = self.names / self.page_size.map_or(500, |size| size as u32) + 1;
        let fallback = secs(if self.streaming == Streaming::NoEndMarker { 4 } else { 0 });
        secs(2) + fallback + self.cache_lag + self.latency * 2 * (12 + pages)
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
