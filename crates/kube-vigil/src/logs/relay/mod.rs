//! Keeps another program's followed log open through broken streams.
//!
//! It gives the bytes that one unbroken stream would, so it ends with the container's run. It asks
//! for nothing but the log, since the program may have no right to the pod.

mod start;

use std::{collections::BTreeMap, mem, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    End, Origin,
    entries::{Entries, Entry},
    position::{Position, Replay, Verdict},
    request::{Request, SILENCE, unless_absent},
};
use crate::{
    Client, Error, ErrorKind, Result,
    call::{BACKOFF, Call},
    failure::may_pass,
};

/// Lines that are already waiting go out together, up to this size.
const BATCH: usize = 64 * 1024;
/// The stream of a container that has stopped closes well within this time.
const BRIEF: Duration = Duration::from_secs(5);

/// A client's request to follow a log.
#[derive(Clone, Debug, Default)]
pub struct LogRequest {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// As the API names them. `timestamps` is there only if it is true.
    pub parameters: BTreeMap<&'static str, String>,
    /// Headers to pass on.
    pub headers: HeaderMap,
    /// How long to try to resume.
    pub give_up_after: Duration,
}

/// A followed log that the server has accepted.
pub struct LogRelay {
    log: Log,
    reading: Reading,
}

struct Log {
    client: Client,
    origin: Origin,
    request: LogRequest,
    started_at: Instant,
    position: Position,
    batch: Vec<u8>,
}

/// One answer of the server's.
struct Reading {
    entries: Entries,
    replay: Replay,
    is_empty: bool,
    new_lines: usize,
    /// A last line with no newline. The stream may have been cut there.
    unfinished: Option<Entry>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Closed,
    Silent,
    /// The log does not hold the last line that we had.
    Break,
}

type Outlet = mpsc::Sender<Bytes>;

impl LogRelay {
    /// Makes one attempt, so that the client learns of a refusal or an outage as it would directly.
    pub async fn open(client: &Client, request: LogRequest) -> Result<Self> {
        let (namespace, pod) = (request.namespace.clone(), request.pod.clone());
        let mut log = Log {
            client: client.clone(),
            origin: Origin { namespace, pod, container: String::new() },
            request,
            started_at: Instant::now(),
            position: Position::default(),
            batch: Vec::new(),
        };
        log.find_start().await?;
        let reading = log.open(Request::Follow).await?;
        Ok(Self { log, reading })
    }

    /// Sends the log until the container stops. After an error, lines may be missing at its end.
    pub async fn send_to(self, outlet: &Outlet) -> Result<()> {
        let Self { mut log, reading } = self;
        let outcome = log.until_over(reading, outlet).await;
        log.flush(outlet).await?;
        outcome.map_err(|error| error.context(log.name()))
    }
}

impl Log {
    async fn until_over(&mut self, mut reading: Reading, outlet: &Outlet) -> Result<()> {
        let (mut has_closed, mut brief_streams) = (false, 0u32);
        loop {
            let opened_at = Instant::now();
            let stop = match self.follow(&mut reading, outlet).await {
                Err(error) if matches!(error.kind(), ErrorKind::BadData | ErrorKind::Closed) => {
                    return Err(error);
                }
                outcome => outcome.ok(),
            };
            let is_brief = reading.new_lines == 0 && opened_at.elapsed() < BRIEF;
            if stop == Some(Stop::Closed)
                && self.is_over(&reading, has_closed && is_brief, outlet).await
            {
                break;
            }
            has_closed = stop == Some(Stop::Closed) || has_closed && stop == Some(Stop::Break);
            brief_streams = if is_brief { brief_streams.saturating_add(1) } else { 0 };
            self.flush(outlet).await?;
            sleep(BACKOFF.delay(brief_streams).saturating_sub(opened_at.elapsed())).await;
            // Half a line shows that the stream was cut, or else is the run's last.
            match self.resume(has_closed && reading.unfinished.is_none(), outlet).await {
                Ok(Some(next)) => reading = next,
                Ok(None) => return Ok(()),
                // The pod or the container is gone, which is why the stream was closed.
                Err(error) if has_closed && matches!(error.code(), Some(400 | 404)) => break,
                Err(error) => return Err(error),
            }
        }
        self.finish(reading);
        Ok(())
    }

    /// A balancer can close a stream as cleanly as the kubelet, but only the stream of a stopped
    /// container closes again at once, with nothing left to read after it.
    async fn is_over(&mut self, closed: &Reading, has_closed_again: bool, outlet: &Outlet) -> bool {
        // With no line to go by, the next run's log could not be told from this one's.
        if self.position.is_at_start() && closed.is_empty {
            return true;
        }
        has_closed_again
            && self.read_on(Request::Rest, outlet).await.is_ok_and(|(rest, goes_on)| {
                (goes_on || rest.is_empty)
                    && rest.new_lines == 0
                    && rest.unfinished == closed.unfinished
            })
    }

    /// Stops at silence only if the log holds a line that the stream has not brought.
    async fn follow(&mut self, reading: &mut Reading, outlet: &Outlet) -> Result<Stop> {
        loop {
            let lines_before = reading.new_lines;
            let stop = self.read(reading, outlet).await?;
            if stop != Stop::Silent {
                return Ok(stop);
            }
            // A check that fails is no reason to give up a stream that may be sound.
            let last = self.last_line().await.ok().flatten();
            if last.is_some_and(|it| it.end == End::Newline && !self.position.ends_with(it.mark)) {
                return Ok(stop);
            }
            let patience = &mut reading.entries.patience;
            let is_quiet = reading.new_lines == lines_before;
            *patience = if is_quiet { (*patience * 2).min(SILENCE.1) } else { SILENCE.0 };
        }
    }

    /// A new stream, or none if the run is over.
    async fn resume(&mut self, has_closed: bool, outlet: &Outlet) -> Result<Option<Reading>> {
        let (started, mut failures) = (Instant::now(), 0);
        loop {
            let error = match self.catch_up(has_closed, outlet).await {
                Err(error) if may_pass(&error) => error,
                outcome => return outcome,
            };
            self.flush(outlet).await?;
            if started.elapsed() > self.request.give_up_after {
                return Err(error.context("gave up").with_kind(ErrorKind::GaveUp));
            }
            sleep(BACKOFF.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    /// Reads without following first, because a followed log that is empty would not show a break.
    async fn catch_up(&mut self, has_closed: bool, outlet: &Outlet) -> Result<Option<Reading>> {
        let gap = |why| Error::new(ErrorKind::LogGap, format!("lines may be missing: {why}"));
        if self.position.is_at_start() && self.has_lost_a_run().await? {
            return Err(gap("the container restarted before its first line could be read"));
        }
        let (rest, goes_on) = self.read_on(Request::Rest, outlet).await?;
        if goes_on {
            return self.open(Request::Follow).await.map(Some);
        }
        if let Some((previous, true)) =
            unless_absent(self.read_on(Request::Previous, outlet).await)?
        {
            self.finish(previous);
            return Ok(None);
        }
        // A container may stop right after a rotation. If it has not, its next line shows the break.
        if has_closed && rest.is_empty {
            return self.open(Request::Follow).await.map(Some);
        }
        Err(gap("the log no longer holds the last line that was sent, as after a rotation"))
    }

    /// Whether the run before the latest has written a line since the request came.
    async fn has_lost_a_run(&self) -> Result<bool> {
        let mut chosen = self.request.parameters.clone();
        chosen.remove("sinceTime");
        chosen.insert("sinceSeconds", "1".into());
        let parameters =
            Request::Previous.parameters(&chosen, self.started_at, &self.position, Some(1));
        let last = async { Entries::open(self.call_with(&parameters)?, None).await?.next().await };
        Ok(unless_absent(last.await)?.flatten().is_some())
    }

    /// Reads a log to its present end, and tells whether it goes on from the position.
    async fn read_on(&mut self, request: Request, outlet: &Outlet) -> Result<(Reading, bool)> {
        let mut reading = self.open(request).await?;
        let stop = self.read(&mut reading, outlet).await?;
        let goes_on = stop != Stop::Break && self.position.is_reached_by(&reading.replay);
        Ok((reading, goes_on))
    }

    async fn read(&mut self, reading: &mut Reading, outlet: &Outlet) -> Result<Stop> {
        while let Some(entry) = self.next_entry(&mut reading.entries, outlet).await? {
            reading.is_empty = false;
            if entry.end == End::Body {
                let is_new = self.position.is_reached_by(&reading.replay);
                reading.unfinished = is_new.then_some(entry);
                return Ok(Stop::Closed);
            }
            match self.position.judge(&mut reading.replay, entry.mark) {
                Verdict::Repeated => {}
                Verdict::AfterBreak => return Ok(Stop::Break),
                Verdict::New => {
                    self.take(entry);
                    reading.new_lines += 1;
                }
            }
        }
        Ok(if reading.entries.fell_silent { Stop::Silent } else { Stop::Closed })
    }

    /// Sends the batch before it waits.
    async fn next_entry(
        &mut self,
        entries: &mut Entries,
        outlet: &Outlet,
    ) -> Result<Option<Entry>> {
        if self.batch.len() < BATCH
            && let Some(entry) = entries.next().now_or_never()
        {
            return entry;
        }
        self.flush(outlet).await?;
        entries.next().await
    }

    async fn last_line(&self) -> Result<Option<Entry>> {
        let mut entries = Entries::open(self.call(Request::Rest, Some(1))?, None).await?;
        let mut last = None;
        while let Some(entry) = entries.next().await? {
            last = Some(entry);
        }
        Ok(last)
    }

    async fn open(&self, request: Request) -> Result<Reading> {
        let patience = (request == Request::Follow).then_some(SILENCE.0);
        let entries = Entries::open(self.call(request, None)?, patience).await?;
        Ok(Reading {
            entries,
            replay: Replay::default(),
            is_empty: true,
            new_lines: 0,
            unfinished: None,
        })
    }

    fn call(&self, request: Request, tail: Option<usize>) -> Result<Call> {
        let chosen = &self.request.parameters;
        self.call_with(&request.parameters(chosen, self.started_at, &self.position, tail))
    }

    fn call_with(&self, parameters: &BTreeMap<&str, String>) -> Result<Call> {
        let mut call = self.origin.call(&self.client, parameters)?;
        call.headers.extend(self.request.headers.clone());
        call.retries = false;
        Ok(call)
    }

    fn take(&mut self, Entry { mark, bytes, text_at, end }: Entry) {
        let start = if self.request.parameters.contains_key("timestamps") { 0 } else { text_at };
        self.batch.extend_from_slice(&bytes[start..]);
        self.batch.extend((end == End::Newline).then_some(b'\n'));
        self.position.advance(mark);
    }

    /// Only at the end of the run is a line without a newline known to be whole.
    fn finish(&mut self, last: Reading) {
        if let Some(entry) = last.unfinished {
            self.take(entry);
        }
    }

    async fn flush(&mut self, outlet: &Outlet) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let sent = outlet.send(mem::take(&mut self.batch).into()).await;
        sent.map_err(|_| Error::new(ErrorKind::Closed, "the log's reader has gone"))
    }

    fn name(&self) -> String {
        format!("the log of pod {}", self.origin.pod)
    }
}
