//! Tells a dead HTTP/2 connection from a quiet or a slow one.
//!
//! Any byte from the socket counts as life. Waiting for the PING's own answer would kill a slow
//! link, where it queues behind data. Counting what consumers read would hide a dead one.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::io::InspectReader;

use super::frames::{Finding, FrameScanner};
use crate::connect::io::Io;

/// With [`PATIENCE`], this leaves one second of the promised ten for reconnecting.
const QUIET: Duration = Duration::from_secs(4);
pub(in crate::connect) const PATIENCE: Duration = Duration::from_secs(5);
/// After a complaint: once a minute, and then past the five minutes that gRPC servers ask for.
const CALMER: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(310)];
const LONGEST_TICK: Duration = Duration::from_secs(15);

/// How long a connection may be silent before we send a PING. A pool's connections share it.
#[derive(Clone)]
pub(super) struct PingInterval(Arc<Mutex<Duration>>);

/// Why a connection ended, where its streams' errors do not tell.
#[derive(Clone, Copy)]
pub(super) enum Cause {
    WentSilent { silent_for: Duration },
    TooManyPings { next_interval: Duration },
}

impl PingInterval {
    pub(super) fn new(chosen: Option<Duration>) -> Self {
        Self(Arc::new(Mutex::new(chosen.unwrap_or(QUIET))))
    }

    pub(super) fn get(&self) -> Duration {
        *self.0.lock()
    }

    /// Connections that are sent away together slow the PINGs down once.
    fn slow_down_from(&self, too_short: Duration) -> Duration {
        let longer = CALMER.into_iter().find(|it| *it > too_short).unwrap_or(too_short * 2);
        let mut interval = self.0.lock();
        *interval = longer.max(*interval);
        *interval
    }
}

pub(super) struct Heartbeat {
    interval: PingInterval,
    last_read: Mutex<Instant>,
    /// The interval after which the last PING was sent.
    pinged_after: Mutex<Option<Duration>>,
    pub(super) cause: OnceLock<Cause>,
    /// The peer is an API server, so its answers to PINGs speak for the whole path.
    pub(super) is_end_to_end: AtomicBool,
}

/// Has the stream note when it last gave data.
pub(super) fn monitor(io: Box<dyn Io>, interval: PingInterval) -> (impl Io, Arc<Heartbeat>) {
    let (pinged_after, cause, is_end_to_end) = Default::default();
    let last_read = Instant::now().into();
    let heartbeat = Arc::new(Heartbeat { interval, last_read, pinged_after, cause, is_end_to_end });
    let (noted, mut scanner) = (heartbeat.clone(), FrameScanner::default());
    let note = move |bytes: &[u8]| {
        *noted.last_read.lock() = Instant::now();
        scanner.scan(bytes, |finding| noted.note(finding));
    };
    (InspectReader::new(io, note), heartbeat)
}

impl Heartbeat {
    fn note(&self, finding: Finding) {
        match (finding, *self.pinged_after.lock()) {
            (Finding::IsApiServer, _) => self.is_end_to_end.store(true, Relaxed),
            (Finding::AsksForCalm, Some(interval)) => {
                let next_interval = self.interval.slow_down_from(interval);
                self.cause.get_or_init(|| Cause::TooManyPings { next_interval });
            }
            (Finding::AsksForCalm, None) => {}
        }
    }

    /// Returns when the connection is dead. Calls `tick` every few seconds until then, and
    /// `answered` when a PING has had a sign of life.
    pub(super) async fn until_dead(
        &self,
        mut pings: h2::PingPong,
        tick: impl Fn(),
        answered: impl Fn(),
    ) {
        let last_read = || *self.last_read.lock();
        loop {
            tick();
            let (heard, interval) = (last_read(), self.interval.get());
            sleep_until((heard + interval).min(Instant::now() + LONGEST_TICK)).await;
            if last_read() != heard || heard.elapsed() < interval {
                continue;
            }
            *self.pinged_after.lock() = Some(interval);
            // Only one PING can be out. If the last is still unanswered, that one serves.
            let _ = std::future::poll_fn(|cx| pings.poll_pong(cx)).now_or_never();
            let _ = pings.send_ping(h2::Ping::opaque());
            // Counted from the PING, so that a process that was suspended does not blame the link.
            let first = interval.min(QUIET);
            sleep(first).await;
            if last_read() == heard {
                sleep(PATIENCE - first).await;
                if last_read() == heard {
                    self.cause
                        .get_or_init(|| Cause::WentSilent { silent_for: interval + PATIENCE });
                    return;
                }
            }
            answered();
        }
    }
}
