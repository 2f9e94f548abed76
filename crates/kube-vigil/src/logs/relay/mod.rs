//! Keeps another program's followed log open through broken streams.
//!
//! It gives the bytes that one unbroken stream would, so it ends with the container's run. It asks
//! for nothing but the log, since the program may have no right to the pod.

use std::{collections::BTreeMap, mem, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    End, LOG_TARGET, Origin,
    entries::{Entries, Entry},
    position::{Position, Replay, Verdict},
    request::{Request, SILENCE},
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
    /// The server chose the first line, so there is no position to resume from until it has come.
    is_tailed: bool,
    batch: Vec<u8>,
}

/// One answer of the server's.
struct Reading {
    entries: Entries,
    replay: Replay,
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
        let mut tail = request.parameters.get("tailLines").and_then(|lines| lines.parse().ok());
        let mut log = Log {
            client: client.clone(),
            origin: Origin { namespace, pod, container: String::new() },
            request,
            started_at: Instant::now(),
            position: Position::default(),
            is_tailed: false,
            batch: Vec::new(),
        };
        log.position.skip_head();
        // Where the tail has no line, the position must come from elsewhere.
        if let Some(lines) = tail {
            match log.last_line().await? {
                None => tail = None,
                Some(last) if lines == 0 && last.end == End::Newline => {
                    log.position.advance(last.mark);
                    tail = None;
                }
                Some(_) => log.is_tailed = true,
            }
        }
        let reading = log.open(Request::Follow, tail).await?;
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
            // A balancer can close a stream as cleanly as the kubelet, but only the stream of a
            // stopped container closes again at once, with nothing left to read after it.
            let is_brief = reading.new_lines == 0 && opened_at.elapsed() < BRIEF;
            if has_closed
                && is_brief
                && stop == Some(Stop::Closed)
                && let Ok(Some(rest)) = self.read_on(Request::Rest, outlet).await
                && rest.new_lines == 0
                && rest.unfinished == reading.unfinished
            {
                break;
            }
            has_closed = stop == Some(Stop::Closed) || has_closed && stop == Some(Stop::Break);
            brief_streams = if is_brief { brief_streams.saturating_add(1) } else { 0 };
            self.flush(outlet).await?;
            sleep(BACKOFF.delay(brief_streams).saturating_sub(opened_at.elapsed())).await;
            match self.resume(outlet).await {
                Ok(Some(next)) => reading = next,
                Ok(None) => return Ok(()),
                // Most likely the pod is gone, and directly the client would have seen the close.
                Err(error) if has_closed && error.kind() != ErrorKind::GaveUp => {
                    let name = self.name();
                    tracing::info!(target: LOG_TARGET, "{name} was closed, and cannot be checked for more: {error}");
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.finish(reading);
        Ok(())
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
    async fn resume(&mut self, outlet: &Outlet) -> Result<Option<Reading>> {
        let (started, mut failures) = (Instant::now(), 0);
        loop {
            let error = match self.catch_up(outlet).await {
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
    async fn catch_up(&mut self, outlet: &Outlet) -> Result<Option<Reading>> {
        let gap = |why| Error::new(ErrorKind::LogGap, format!("lines may be missing: {why}"));
        if self.is_tailed && self.position.is_at_start() {
            return Err(gap("the stream broke before its first line"));
        }
        if self.read_on(Request::Rest, outlet).await?.is_some() {
            return self.open(Request::Follow, None).await.map(Some);
        }
        match self.read_on(Request::Previous, outlet).await {
            Ok(Some(previous)) => {
                self.finish(previous);
                Ok(None)
            }
            Err(error) if error.code() != Some(400) && error.kind() != ErrorKind::BadData => {
                Err(error)
            }
            _ => Err(gap("the log was rotated or replaced while it was not being read")),
        }
    }

    /// Reads a log to its present end. There is none if it does not go on from the position.
    async fn read_on(&mut self, request: Request, outlet: &Outlet) -> Result<Option<Reading>> {
        let mut reading = self.open(request, None).await?;
        let stop = self.read(&mut reading, outlet).await?;
        let goes_on = stop != Stop::Break && self.position.is_reached_by(&reading.replay);
        Ok(goes_on.then_some(reading))
    }

    async fn read(&mut self, reading: &mut Reading, outlet: &Outlet) -> Result<Stop> {
        while let Some(entry) = self.next_entry(&mut reading.entries, outlet).await? {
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

    async fn open(&self, request: Request, tail: Option<usize>) -> Result<Reading> {
        let patience = (request == Request::Follow).then_some(SILENCE.0);
        let entries = Entries::open(self.call(request, tail)?, patience).await?;
        Ok(Reading { entries, replay: Replay::default(), new_lines: 0, unfinished: None })
    }

    fn call(&self, request: Request, tail: Option<usize>) -> Result<Call> {
        let LogRequest { parameters, headers, .. } = &self.request;
        let parameters = request.parameters(parameters, self.started_at, &self.position, tail);
        let mut call = self.origin.call(&self.client, &parameters)?;
        call.headers.extend(headers.clone());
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
