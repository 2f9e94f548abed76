//! Follows one container's log through broken streams and restarts.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use http::Method;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    End, LOG_TARGET, LogLine, Options, Origin, Pod,
    entries::{Entries, Entry},
    pod::Run,
    position::{Position, Replay, Verdict},
    request::{Request, SILENCE, unless_absent},
};
use crate::{
    Client, Error, ErrorKind, Result,
    call::{BACKOFF, Call, unless_missing},
    error::invalid,
    failure::may_pass,
    object::decode_json,
};

/// The kubelet refuses for a moment while a container starts or is replaced.
const REFUSALS: u32 = 6;

/// What all containers of one request share.
pub(super) struct Shared {
    pub(super) client: Client,
    pub(super) options: Options,
    pub(super) started_at: Instant,
    pub(super) give_up_after: Option<Duration>,
    pub(super) lines: mpsc::Sender<Result<LogLine>>,
    /// Once it is cancelled, each log is read to its present end and no further.
    pub(super) wrap_up: CancellationToken,
}

pub(super) struct Follower {
    shared: Arc<Shared>,
    origin: Arc<Origin>,
    pod: watch::Receiver<Pod>,
    position: Position,
    /// The lines to start with, until that is done.
    tail: Option<usize>,
    /// The run that the position is in.
    run: u32,
    is_run_complete: bool,
    /// The log need not hold the last line that we had, because it is a new file.
    expects_break: bool,
    /// The server ended the last stream, as it does when the container stops.
    has_stream_ended: bool,
    silence: Duration,
}

/// How one reading went.
#[derive(Default)]
struct Reading {
    new_lines: usize,
    /// It passed the last line that we had, so nothing is missing before its new ones.
    is_contiguous: bool,
    stopped_at_break: bool,
    fell_silent: bool,
    /// A last line with no newline. The stream may have been cut there.
    unfinished: Option<Entry>,
}

impl Follower {
    /// `was_there` tells a pod that existed at the start from one that came later.
    pub(super) fn new(
        shared: Arc<Shared>,
        origin: Arc<Origin>,
        pod: watch::Receiver<Pod>,
        was_there: bool,
    ) -> Self {
        let run = pod.borrow().run_of(&origin.container).filter(|_| was_there);
        let parameters = &shared.options.parameters;
        let tail =
            parameters.get("tailLines").filter(|_| run.is_some()).and_then(|it| it.parse().ok());
        let mut position = Position::default();
        if tail.is_some() || parameters.keys().any(|name| name.starts_with("since")) {
            position.skip_head();
        }
        Self {
            shared,
            origin,
            pod,
            position,
            tail,
            run: run.map_or(0, |run| run.number),
            is_run_complete: false,
            expects_break: false,
            has_stream_ended: false,
            silence: SILENCE.0,
        }
    }

    pub(super) async fn run(mut self) {
        if let Err(error) = self.until_over().await {
            let _ = self.shared.lines.send(Err(error.context(self.name()))).await;
        }
    }

    async fn until_over(&mut self) -> Result<()> {
        if !self.pod.borrow().has_container(&self.origin.container) {
            return Err(invalid("the pod has no such container"));
        }
        let (mut failures, mut failing_since, mut told) = (0, Instant::now(), String::new());
        loop {
            let pod = self.pod.borrow_and_update().clone();
            let is_last_turn = pod.is_over() || self.shared.wrap_up.is_cancelled();
            let latest = pod.run_of(&self.origin.container);
            let has_more = |run: &Run| {
                run.number > self.run || run.number == self.run && !self.is_run_complete
            };
            let Some(latest) = latest.filter(has_more) else {
                if is_last_turn {
                    return Ok(());
                }
                let why = pod.why_not_started(&self.origin.container);
                if latest.is_none() && told != why {
                    tracing::info!(target: LOG_TARGET, "waiting for {} to start: {why}", self.name());
                    why.clone_into(&mut told);
                }
                self.pause(Duration::MAX).await;
                continue;
            };
            // Its name may be another pod's by now.
            if pod.is_gone {
                return self.leave(latest).await;
            }
            let error = match self.read_run(latest, is_last_turn).await {
                Ok(()) if is_last_turn && self.is_run_complete => return Ok(()),
                Ok(()) => {
                    (failures, failing_since) = (0, Instant::now());
                    continue;
                }
                Err(error) if error.is_not_found() && pod.is_leaving() => {
                    return self.leave(latest).await;
                }
                Err(error) => error,
            };
            let is_refusal = matches!(error.code(), Some(400 | 404))
                || error.kind() == ErrorKind::BadData && !latest.is_running;
            let is_final = if is_refusal { failures >= REFUSALS } else { !may_pass(&error) };
            if is_final {
                return Err(error);
            }
            if failures == 0 {
                failing_since = Instant::now();
            }
            if self.shared.give_up_after.is_some_and(|limit| failing_since.elapsed() > limit) {
                return Err(error.context("gave up").with_kind(ErrorKind::GaveUp));
            }
            if failures == 1 && !is_refusal {
                tracing::info!(target: LOG_TARGET, "{}: {error}; retrying", self.name());
            }
            sleep(BACKOFF.delay(failures)).await;
            failures = failures.saturating_add(1);
        }
    }

    /// Gets on with the latest run, after what is left of those before it.
    async fn read_run(&mut self, latest: Run, is_last_turn: bool) -> Result<()> {
        if let Some(lines) = self.tail {
            self.read_tail(lines).await?;
            self.tail = None;
        }
        if latest.number > self.run {
            self.finish_runs_before(latest).await?;
        }
        if latest.is_running && !is_last_turn {
            return self.follow().await;
        }
        // A stream that was cut between two lines ends like a whole one, so a second reading confirms it.
        let (mut unfinished, mut fell_short) = (None, 0);
        loop {
            let reading = self.read(Request::Rest).await?;
            let falls_short = !reading.is_contiguous && !self.expects_break;
            fell_short += u32::from(falls_short);
            if reading.stopped_at_break || fell_short > 2 {
                return self.explain_break().await;
            }
            if falls_short {
                continue;
            }
            let is_confirmed =
                reading.new_lines == 0 && unfinished.as_ref() == Some(&reading.unfinished);
            unfinished = Some(reading.unfinished);
            if is_confirmed || latest.is_running {
                if let Some(entry) = unfinished.flatten() {
                    self.deliver(entry).await?;
                }
                self.is_run_complete = true;
                return Ok(());
            }
        }
    }

    async fn follow(&mut self) -> Result<()> {
        let (wrap_up, opened_at) = (self.shared.wrap_up.clone(), Instant::now());
        let Some(reading) = wrap_up.run_until_cancelled(self.read(Request::Follow)).await else {
            return Ok(());
        };
        let reading = reading.inspect_err(|error| self.has_stream_ended &= error.is_not_found())?;
        self.silence = match reading.new_lines {
            0 if reading.fell_silent => (self.silence * 2).min(SILENCE.1),
            _ => SILENCE.0,
        };
        if reading.stopped_at_break {
            return self.explain_break().await;
        }
        self.has_stream_ended = !reading.fell_silent && reading.unfinished.is_none();
        // If the container has stopped, the pod will soon say so.
        let least = Duration::from_millis(if reading.new_lines > 0 { 100 } else { 1000 });
        self.pause(least.saturating_sub(opened_at.elapsed())).await;
        Ok(())
    }

    /// The kubelet keeps the logs of the latest run and of the one before it.
    async fn finish_runs_before(&mut self, latest: Run) -> Result<()> {
        let mut unread = latest.number - self.run - u32::from(self.is_run_complete);
        if unread > 0
            && latest.has_previous
            && let Some(reading) = self.read_previous().await?
        {
            let is_ours = latest.number == self.run + 1;
            unread -= u32::from(reading.is_contiguous || !is_ours);
        }
        if unread > 0 {
            self.tell_of_gap("the container restarted before they could be read").await;
        }
        (self.run, self.is_run_complete, self.expects_break) = (latest.number, false, true);
        Ok(())
    }

    /// The log no longer holds the last line that we had. Our view of the pod may lag behind a
    /// restart, or even behind a new pod of the same name.
    async fn explain_break(&mut self) -> Result<()> {
        let call = Call::new(&self.shared.client, Method::GET, self.origin.pod_path()?);
        let uid = self.pod.borrow().metadata.uid.clone();
        let is_replaced = match unless_missing(call.bytes().await) {
            Ok(Some(json)) => decode_json::<Pod>(&json)?.metadata.uid != uid,
            Ok(None) => true,
            Err(error) if error.is_forbidden() => false,
            Err(error) => return Err(error),
        };
        if is_replaced {
            let _ = self.pod.wait_for(|pod| pod.is_gone).await;
            return Ok(());
        }
        if self.read_previous().await?.is_some_and(|reading| reading.is_contiguous) {
            self.run += 1;
        } else {
            self.tell_of_gap("the log was rotated or replaced while it was not being read").await;
        }
        self.expects_break = true;
        Ok(())
    }

    /// There is none if the kubelet no longer has that log.
    async fn read_previous(&mut self) -> Result<Option<Reading>> {
        let Some(mut reading) = unless_absent(self.read(Request::Previous).await)? else {
            return Ok(None);
        };
        if let Some(entry) = reading.unfinished.take() {
            self.deliver(entry).await?;
        }
        Ok(Some(reading))
    }

    async fn leave(&mut self, latest: Run) -> Result<()> {
        if !self.has_stream_ended || latest.number > self.run {
            self.tell_of_gap("the pod was deleted before they could be read").await;
        }
        Ok(())
    }

    /// One more line is asked for than is wanted, so that even with none there is a position.
    async fn read_tail(&mut self, wanted: usize) -> Result<()> {
        let mut entries = Entries::open(self.call(Request::Rest, Some(wanted + 1))?, None).await?;
        let mut tail = VecDeque::new();
        while let Some(entry) = entries.next().await?.filter(|it| it.end != End::Body) {
            tail.push_back(entry);
        }
        let has_one_more = tail.len() > wanted;
        if let Some(before) = tail.pop_front_if(|_| has_one_more) {
            self.position.advance(before.mark);
        }
        for entry in tail {
            self.deliver(entry).await?;
        }
        Ok(())
    }

    async fn read(&mut self, request: Request) -> Result<Reading> {
        let patience = Some(self.silence).filter(|_| request == Request::Follow);
        let opening = Entries::open(self.call(request, None)?, patience);
        let Ok(entries) = timeout(patience.unwrap_or(Duration::MAX), opening).await else {
            return Ok(Reading { fell_silent: true, ..Reading::default() });
        };
        let mut entries = entries?;
        let (mut reading, mut replay, mut has_break) =
            (Reading::default(), Replay::default(), false);
        while let Some(entry) = entries.next().await? {
            let verdict = self.position.judge(&mut replay, entry.mark);
            match verdict {
                Verdict::Repeated => continue,
                // Half a line that we had is no break.
                _ if entry.end == End::Body => {
                    has_break |= verdict == Verdict::AfterBreak;
                    reading.unfinished = Some(entry).filter(|_| !has_break || self.expects_break);
                    break;
                }
                Verdict::AfterBreak if request != Request::Previous && !self.expects_break => {
                    return Ok(Reading { stopped_at_break: true, ..reading });
                }
                _ => has_break |= verdict == Verdict::AfterBreak,
            }
            self.deliver(entry).await?;
            self.expects_break &= request == Request::Previous;
            reading.new_lines += 1;
        }
        let is_break_harmless = request != Request::Previous && reading.new_lines > 0;
        reading.is_contiguous =
            self.position.is_reached_by(&replay) && (!has_break || is_break_harmless);
        Ok(Reading { fell_silent: entries.fell_silent, ..reading })
    }

    fn call(&self, request: Request, tail: Option<usize>) -> Result<Call> {
        let Shared { client, options, started_at, .. } = &*self.shared;
        let parameters = request.parameters(&options.parameters, *started_at, &self.position, tail);
        let mut call = self.origin.call(client, &parameters)?;
        call.retries = false;
        Ok(call)
    }

    /// Safe to cancel: the position moves only with a line that is handed over.
    async fn deliver(&mut self, Entry { mark, bytes, text_at, end }: Entry) -> Result<()> {
        let closed = |_| Error::new(ErrorKind::Closed, "the log's reader has gone");
        let room = self.shared.lines.reserve().await.map_err(closed)?;
        let start =
            if self.shared.options.parameters.contains_key("timestamps") { 0 } else { text_at };
        room.send(Ok(LogLine::new(&self.origin, &bytes[start..], end)));
        self.position.advance(mark);
        Ok(())
    }

    async fn tell_of_gap(&self, why: &str) {
        let message = format!("{}: lines may be missing: {why}", self.name());
        let _ = self.shared.lines.send(Err(Error::new(ErrorKind::LogGap, message))).await;
    }

    /// Ends early with news of the pod.
    async fn pause(&mut self, duration: Duration) {
        tokio::select! {
            () = sleep(duration) => {}
            Ok(()) = self.pod.changed() => {}
            () = self.shared.wrap_up.cancelled() => {}
        }
    }

    fn name(&self) -> String {
        format!("container {} of pod {}", self.origin.container, self.origin.pod)
    }
}
