//! Gives every byte of one container's log once, or says that it cannot. It does no I/O: a [`Host`]
//! does that, and the tests are one.
//!
//! It takes nothing about the node on trust:
//!
//! | What a node may get wrong | What the reader does |
//! |---|---|
//! | An answer can end early and look whole | It asks where the log ends, and reads until it is there (`end`) |
//! | The clock can step, so `sinceTime` can hide lines | It resumes with `tailLines`, and finds its last lines again (`run`) |
//! | `tailLines` may be ignored, and counts records and not lines | It skips to its position, and asks for more if that is not there |
//! | Timestamps may be missing, or stand within a line | It checks them against the log without timestamps (`output`) |
//! | `restartCount` can fall or rise early | It knows a run by its container's id, and by its lines (`restarts`) |

mod end;
mod follow;
mod output;
mod reading;
mod restarts;
mod run;
#[cfg(test)]
mod simulation;
mod start;

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use self::output::Output;
use super::{
    kubelet::is_refusal,
    piece::Piece,
    pod::{Run, Status},
    position::Position,
};
use crate::{Error, ErrorKind, Result, call::BACKOFF};

/// How often a log that is read once is asked for again, while no line comes.
const RETRIES: u32 = 3;
/// The kubelet refuses while a container starts, is replaced or is lost. It gets this long for one
/// that has stopped, and for one that is said to run.
const REFUSALS: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));

/// Which part of a log to read, with the meanings that the API gives them.
#[derive(Clone, Debug, Default)]
pub(crate) struct LogOptions {
    pub(crate) follow: bool,
    pub(crate) previous: bool,
    pub(crate) timestamps: bool,
    pub(crate) tail_lines: Option<u64>,
    pub(crate) since_seconds: Option<u64>,
    pub(crate) since_time: Option<Timestamp>,
    pub(crate) limit_bytes: Option<u64>,
    pub(crate) insecure_skip_tls_verify_backend: bool,
}

/// A line or a piece of one, and whether the next goes on with the same line.
pub(super) type Line = (Bytes, bool);
pub(super) type Body = BoxStream<'static, Result<Bytes>>;

/// All that a reader needs of the world.
pub(super) trait Host: Send + Sync {
    /// Makes one request. `is_aside` tells that another is open.
    fn open(
        &self,
        options: LogOptions,
        is_aside: bool,
    ) -> impl Future<Output = Result<Body>> + Send;

    /// It completes when the consumer has room for them.
    fn send(&mut self, lines: Vec<Line>) -> impl Future<Output = Result<()>> + Send;

    /// The reader goes on unless this fails.
    fn tell_of_gap(&mut self, gap: Error) -> impl Future<Output = Result<()>> + Send;

    /// Whether the pod's name is another pod's by now, or nobody's.
    fn is_replaced(&self) -> impl Future<Output = Result<bool>> + Send {
        async { Ok(false) }
    }

    /// Whether a followed stream may be open now, with or without lines to send. If not, the reader
    /// asks for the rest in a while.
    fn may_follow(&mut self, _has_lines: bool) -> bool {
        true
    }

    /// The place at which the log starts is settled.
    fn started(&mut self) {}

    /// How long to go on while requests fail, if not for ever.
    fn give_up_after(&self) -> Option<Duration>;

    /// For messages.
    fn name(&self) -> String;
}

pub(super) struct Reader<H> {
    host: H,
    /// Its `tail_lines` and `since_seconds` are taken out once the start is settled.
    options: LogOptions,
    asked_at: Instant,
    status: watch::Receiver<Status>,
    output: Output,
    /// What is known of the run that is being read.
    run: RunState,
}

#[derive(Default)]
struct RunState {
    /// There is none before the container's first start.
    identity: Option<Run>,
    position: Position,
    is_started: bool,
    is_done: bool,
    /// The kubelet has it as the run before its latest.
    is_previous: bool,
    /// Where the run before it ends, once that is known. Until we have had a line, only a change
    /// of that shows a restart.
    precursor: Option<Option<Position>>,
    /// What followed the position in the last reading, with no newline.
    unfinished: Option<Piece>,
    /// The last stream ended as it does when the container stops, and nothing has failed since.
    has_closed: bool,
    /// How many streams in a row have closed at once.
    brief_streams: u32,
    /// How many streams in a row have started after the position.
    overshoots: u32,
    /// Where the log ended when we first looked, until a reading has come by there.
    owed: Option<Position>,
    /// The file starts with what the kubelet cannot parse, and has this many records after that.
    readable: Option<u64>,
}

impl<H: Host> Reader<H> {
    /// With no `status`, it reads the run that is the latest now, and no other.
    pub(super) fn new(
        host: H,
        mut options: LogOptions,
        status: Option<watch::Receiver<Status>>,
    ) -> Self {
        options.follow &= !options.previous;
        let status = status.unwrap_or_else(|| watch::channel(Status::unknown()).1);
        let identity = status.borrow().latest.clone();
        let is_done = identity.is_none();
        let run =
            RunState { identity, is_done, is_previous: options.previous, ..RunState::default() };
        Self { host, output: Output::new(&options), options, asked_at: Instant::now(), status, run }
    }

    /// For a pod that has appeared since the request, all of whose runs are wanted.
    pub(super) fn with_every_run(mut self) -> Self {
        self.run = RunState { is_done: true, ..RunState::default() };
        self
    }

    pub(super) async fn read(mut self) -> Result<()> {
        let outcome = self.until_over().await;
        self.flush().await?;
        outcome
    }

    async fn until_over(&mut self) -> Result<()> {
        let (mut failures, mut failing_since, mut told) = (0, Instant::now(), String::new());
        while !self.output.is_full() {
            let status = self.status.borrow_and_update().clone();
            let has_new_run = self.is_new_run(&status);
            if self.run.is_done && !has_new_run {
                if status.is_last_turn {
                    return Ok(());
                }
                if self.run.identity.is_none() && told != status.hindrance {
                    told = status.hindrance;
                    tracing::info!("waiting for {} to start: {told}", self.host.name());
                }
                self.flush().await?;
                self.pause(Duration::MAX).await;
                continue;
            }
            if status.is_gone {
                if has_new_run {
                    // That whole run is lost, however ours has ended.
                    (self.run.is_done, self.run.has_closed) = (false, false);
                }
                return self.leave().await;
            }
            let sent_before = self.output.bytes();
            let outcome = if has_new_run {
                self.move_on(&status).await
            } else {
                self.read_run(&status).await
            };
            self.flush().await?;
            if outcome.is_ok() || self.output.bytes() > sent_before || failures == 0 {
                (failures, failing_since) = (0, Instant::now());
            }
            if let Err(error) = outcome
                && !self.output.is_full()
            {
                self.back_off(error, failures, failing_since.elapsed()).await?;
                failures = failures.saturating_add(1);
            }
            if self.run.is_done && !status.is_known {
                break;
            }
        }
        Ok(())
    }

    /// Waits before the next attempt, unless the error is final.
    async fn back_off(&mut self, error: Error, failures: u32, failing_for: Duration) -> Result<()> {
        let status = self.status.borrow().clone();
        let is_refusal = is_refusal(&error);
        self.run.has_closed &= is_refusal;
        let is_gone = error.code().is_some() && self.run.unfinished.is_some();
        if is_refusal && self.options.follow && !status.is_known && (self.run.has_closed || is_gone)
        {
            // The pod or the container is gone, which is why the stream was closed.
            return self.give_run_up(&error.to_string()).await;
        }
        if is_refusal && status.is_known && (self.run.is_started || !status.is_last_turn) {
            let limit = if status.is_running { REFUSALS.1 } else { REFUSALS.0 };
            if !status.is_lost && failing_for > limit {
                if status.is_running || !self.run.is_started && status.is_last_turn {
                    return Err(error);
                }
                return self.give_run_up(&error.to_string()).await;
            }
        } else if !error.is_transient()
            || failures >= RETRIES && (is_refusal || !self.options.follow)
        {
            return Err(error);
        } else if let Some(limit) = self.host.give_up_after().filter(|limit| failing_for >= *limit)
        {
            return Err(if limit.is_zero() {
                error
            } else {
                error.context("gave up").with_kind(ErrorKind::GaveUp)
            });
        } else if failures == 1 {
            tracing::info!("{}: {error}; retrying", self.host.name());
        }
        let delay = BACKOFF.delay(failures);
        if is_refusal {
            self.pause(delay).await
        } else {
            sleep(delay).await
        }
        Ok(())
    }

    async fn tell_of_gap(&mut self, why: &str) -> Result<()> {
        self.flush().await?;
        let gap = Error::new(ErrorKind::LogGap, format!("lines may be missing: {why}"));
        self.host.tell_of_gap(gap).await
    }

    /// Ends early when the pod's status changes.
    async fn pause(&mut self, duration: Duration) {
        let _ = timeout(duration, status_changed(&mut self.status)).await;
    }
}

async fn status_changed(status: &mut watch::Receiver<Status>) {
    if status.changed().await.is_err() {
        std::future::pending().await
    }
}

fn cut_short() -> Error {
    Error::new(ErrorKind::Network, "the log broke off before its end")
}
