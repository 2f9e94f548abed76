//! The task of one watch: it does what the state machine says, and tells it what happened.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use kube_vigil_proto::{
    Barrier, Event, Failure, Format, Identity, Input, Machine, Notice, Output, Page, Polling,
    Probed, Request, RequestId, Scanned, Standing, StreamingLists, Time,
};
use tokio::time::Sleep;

use super::{
    Change, Delivery, Engine, Monitor, Sink, Verb,
    exchange::Listener,
    memory::Memory,
    options::Cancellation,
    probe,
    report::Reporter,
    requests::{Command, Requests},
    source::Source,
    versions::Rediscovery,
};
use crate::{
    ApiKind, Client, Error, ErrorKind, Reason, Result,
    error::invalid,
    object::{Incoming, TypeFields},
    wire::status,
};

/// Chunks to read before other tasks get their turn.
const CHUNKS_PER_TURN: usize = 32;

pub(super) fn spawn(engine: Engine, sink: Box<dyn Sink>) {
    let Engine { client, mut source, mut settings, cancellation, monitor, .. } = engine;
    let memory = client.extension::<Memory>();
    if settings.streaming_lists == StreamingLists::Try
        && memory.has_streaming_failed_lately(&source.resource)
    {
        settings.streaming_lists = StreamingLists::Later;
    }
    source.is_json_only =
        client.is_json_only() || memory.needs_json.lock().contains(&source.resource);
    settings.is_selective = source.is_selective();
    if settings.polling == Polling::Lists && source.sole_name.is_some() {
        settings.polling = Polling::ListsOrGets;
    }
    let core = Core {
        machine: Machine::new(settings, fastrand::u64(..), monitor.now()),
        sink,
        reporter: Reporter::new(monitor, source.describe(), memory),
        types: source.types.clone().unwrap_or_default(),
        commands: VecDeque::new(),
        rediscovery: Rediscovery::default(),
        end: None,
        client,
        source,
    };
    let mut driver = Driver { core, requests: Requests::default(), renewal: None, link: None };
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn(driver.run(cancellation))),
        Err(_) => driver.core.end = Some(Err(no_runtime())),
    }
}

pub(super) fn no_runtime() -> Error {
    invalid("a watch must be started inside a tokio runtime")
}

/// The end of a watch whose task is dropped before it has finished.
pub(super) fn why_dropped(monitor: &Monitor) -> Option<Error> {
    let aborted = |why| Error::new(ErrorKind::Aborted, why);
    if std::thread::panicking() {
        Some(aborted("the watch's task panicked"))
    } else if monitor.is_closing() {
        // `main` returned before the task had its turn to notice.
        None
    } else {
        Some(aborted("the watch's runtime shut down").because(Reason::RuntimeShutDown))
    }
}

struct Driver {
    core: Core,
    requests: Requests,
    /// A credential plugin can take longer than an attempt may, as when someone has to log in.
    renewal: Option<BoxFuture<'static, ()>>,
    /// Completes when the link is back, while a retry waits for nothing else.
    link: Option<BoxFuture<'static, ()>>,
}

/// All but the exchanges, so that it can listen to one of them.
struct Core {
    client: Client,
    source: Source,
    types: TypeFields,
    machine: Machine,
    sink: Box<dyn Sink>,
    reporter: Reporter,
    commands: VecDeque<Command>,
    rediscovery: Rediscovery,
    end: Option<Result<()>>,
}

impl Driver {
    async fn run(mut self, cancellation: Option<Cancellation>) {
        let mut cancelled = stream::iter(cancellation).flat_map(FutureExt::into_stream);
        let mut timer = pin!(tokio::time::sleep(Time::ZERO));
        poll_fn(|cx| {
            let demands = self.core.reporter.monitor.take_demands(cx);
            let is_closing = self.core.reporter.monitor.is_closing();
            if is_closing || cancelled.poll_next_unpin(cx) == Poll::Ready(Some(())) {
                self.core.end = Some(Ok(()));
                return Poll::Ready(());
            }
            let now = self.core.reporter.monitor.now();
            if demands.audit {
                self.core.machine.audit_now(now);
            }
            if let Some(Barrier { asked_at, until }) = demands.catch_up {
                self.core.machine.catch_up(asked_at, until);
            }
            if demands.relist {
                self.core.machine.relist_now(now);
            }
            self.turn(cx, timer.as_mut());
            if self.core.end.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn turn(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) {
        self.core.dispatch(None);
        let mut has_more = true;
        for _ in 0..CHUNKS_PER_TURN {
            self.obey();
            // What has arrived is read before any deadline is judged.
            if self.core.end.is_some() || !(self.read(cx) || self.tick(cx, timer.as_mut())) {
                has_more = false;
                break;
            }
        }
        if has_more {
            self.core.tick(self.core.reporter.monitor.now());
            cx.waker().wake_by_ref();
        }
        self.watch_link(cx);
        self.renewal.take_if(|renewal| renewal.poll_unpin(cx).is_ready());
        if let Some(kind) = self.core.rediscovery.poll(cx) {
            self.core.on_other_version(kind);
        }
        self.core.sink.flush();
        self.core.reporter.publish(self.core.machine.snapshot());
    }

    fn watch_link(&mut self, cx: &mut Context<'_>) {
        let Core { machine, client, reporter, .. } = &mut self.core;
        if !machine.awaits_link() {
            self.link = None;
            return;
        }
        let link = self.link.get_or_insert_with(|| client.clone().until_link_restored().boxed());
        if link.poll_unpin(cx).is_ready() {
            self.link = None;
            machine.link_restored(reporter.monitor.now());
            cx.waker().wake_by_ref();
        }
    }

    /// Tells whether anything was read.
    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        let mut now = self.core.reporter.monitor.now();
        if self.core.sink.poll_ready(cx).is_pending() {
            self.core.machine.pause(now);
            // A request that is on its way may be dialling for other watches too.
            self.requests.poll_answers(true, cx);
            return false;
        }
        self.core.machine.unpause(now);
        self.requests.poll_answers(false, cx);
        let mut has_read = false;
        for (id, exchange) in &mut self.requests.exchanges {
            let purpose = match exchange.request {
                Request::Count => Purpose::Count,
                Request::AtVersion(_) | Request::CacheVersion => Purpose::EtcdCheck,
                _ => Purpose::Objects,
            };
            let mut listener =
                Answer { core: &mut self.core, id: *id, purpose, asked_for: exchange.format, now };
            has_read |= exchange.poll_step(cx, &mut listener).is_ready();
            now = listener.now;
        }
        has_read
    }

    /// Tells whether a deadline has passed.
    fn tick(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> bool {
        let Some(deadline) = self.core.machine.deadline() else { return false };
        let monitor = &self.core.reporter.monitor;
        let (now, wake_at) = (monitor.now(), monitor.instant(deadline).for_timer());
        if now >= deadline {
            self.renewal = self.core.client.renewal_under_way();
            let waiting = "still waiting for the credentials to be renewed";
            self.core.reporter.cause =
                self.renewal.is_some().then(|| Error::new(ErrorKind::Credentials, waiting));
            self.core.reporter.answers_pings = self.requests.answers_pings();
            self.core.tick(now);
            self.core.reporter.cause = None;
            return true;
        }
        // Each event moves the deadline on. Waking early once is cheaper than following it.
        if timer.is_elapsed() || wake_at < timer.deadline() {
            timer.as_mut().reset(wake_at);
        }
        timer.poll(cx).is_ready()
    }

    fn obey(&mut self) {
        let Core { commands, client, source, reporter, .. } = &mut self.core;
        while let Some(command) = commands.pop_front() {
            let is_request =
                matches!(command, Command::Machine(Output::Send(..) | Output::Prefetch(..)));
            reporter.counters.requests += u64::from(is_request);
            self.requests.obey(command, client, source, &reporter.monitor);
        }
        self.requests.drop_finished();
    }
}

/// The end is reported here, so that a panic or a runtime that shuts down cannot skip it.
impl Drop for Driver {
    fn drop(&mut self) {
        (self.requests, self.renewal, self.link, self.core.rediscovery) = Default::default();
        let error = match self.core.end.take() {
            Some(end) => end.err(),
            None => why_dropped(&self.core.reporter.monitor),
        };
        self.core.reporter.end(error.as_ref());
        self.core.sink.end(error);
    }
}

impl Core {
    fn tick(&mut self, now: Time) {
        self.machine.take_turn(now, || self.reporter.memory.wait_for_turn());
        self.machine.tick(now);
        self.dispatch(None);
    }

    /// When the view will be stale, unless it is not current now.
    fn current_until(&self) -> Option<Time> {
        let snapshot = self.machine.snapshot();
        (snapshot.standing(self.reporter.monitor.now()) == Standing::Current)
            .then_some(snapshot.stale_at)
    }

    fn fall_back_to_json(&mut self, cause: &Error) {
        if !std::mem::replace(&mut self.source.is_json_only, true) {
            self.reporter.memory.needs_json.lock().insert(self.source.resource.clone());
            self.reporter.warn(format!("{cause}, so the watch goes on in JSON and loses nothing"));
        }
    }

    /// The server answers 404, and has the kind at this version.
    fn on_other_version(&mut self, other: ApiKind) {
        let Some(ours) = self.source.kind.clone() else { return };
        let (from, to) = (ours.api_version(), other.api_version().to_owned());
        if ours.is_any_version && self.source.move_to(other).is_ok() {
            self.types = self.source.types.clone().unwrap_or_default();
            self.reporter.warn(format!(
                "the server no longer serves {from}, so the watch goes on with {to}"
            ));
        } else {
            self.reporter.explain_not_found(format!(
                "the server no longer serves {from}, which a type, a name or a checkpoint pins this watch to; it serves {to}"
            ));
        }
    }

    /// Takes the machine's outputs. `object` is that of the input that it has just handled.
    fn dispatch(&mut self, object: Option<&Scanned<'_>>) {
        while let Some(output) = self.machine.poll_output() {
            match output {
                Output::Send(..)
                | Output::Prefetch(..)
                | Output::Read(_)
                | Output::Cancel { .. } => self.commands.push_back(Command::Machine(output)),
                Output::Event(event) => self.deliver(&event, object),
                Output::Notice(Notice::StreamingListsUnsupported) => {
                    self.reporter.memory.note_streaming_failure(&self.source.resource);
                }
                Output::Notice(Notice::CompressionPays) => self.client.note_slow_link(),
                Output::Notice(notice) => {
                    if let (Notice::Bookmark, Some(object)) = (&notice, object) {
                        self.sink.deliver(Delivery::Bookmark(object));
                    }
                    if let Notice::RolledBack { .. } = notice {
                        self.sink.deliver(Delivery::RolledBack);
                    }
                    // Whoever hears of this may look at the health next. But a claim must not be
                    // published ahead of the events that it speaks of, which precede only `Live`.
                    if notice == Notice::Live
                        || notice == Notice::Stale && self.current_until().is_none()
                    {
                        self.reporter.publish(self.machine.snapshot());
                    }
                    self.reporter.report(notice, self.machine.version());
                }
                Output::End(ending) => {
                    self.end = Some(Err(self.reporter.explain(ending, self.source.kind.as_ref())))
                }
            }
        }
    }

    fn deliver<'a>(&mut self, event: &'a Event, object: Option<&Scanned<'_>>) {
        let types = &self.types;
        let change = |verb, id: &'a Identity| {
            let object = if verb == (Verb::Deleted { inferred: true }) { None } else { object };
            let body = object.map(|scanned| Incoming { id, scanned, types });
            Some(Delivery::Change(Change { verb, id: id.clone(), body }))
        };
        let delivery = match event {
            Event::Added(id) => change(Verb::Added, id),
            Event::Modified(id) => change(Verb::Modified, id),
            Event::Deleted { id, inferred } => change(Verb::Deleted { inferred: *inferred }, id),
            Event::ListStarted => Some(Delivery::ListStarted),
            Event::ListEnded => Some(Delivery::ListEnded),
            Event::Synced => {
                // Whoever hears of the sync may look at the health next.
                self.reporter.publish(self.machine.snapshot());
                Some(Delivery::Synced)
            }
            Event::Claimed => Some(Delivery::Claimed {
                version: self.machine.claimed_version(),
                current_until: self.current_until(),
                basis: self.machine.snapshot().claim.map(|claim| claim.basis),
            }),
            Event::Withdrawn => {
                Some(Delivery::Claimed { version: "", current_until: None, basis: None })
            }
            Event::Verified => Some(Delivery::Verified),
            Event::Reached => self.machine.version().map(Delivery::Reached),
        };
        let Some(delivery) = delivery else { return };
        match delivery {
            Delivery::Change(_) => self.reporter.counters.events += 1,
            Delivery::Reached(version) => self.reporter.advanced(version),
            _ => {}
        }
        self.sink.deliver(delivery);
    }
}

/// Listens to the answer to one request.
struct Answer<'a> {
    core: &'a mut Core,
    id: RequestId,
    purpose: Purpose,
    asked_for: Format,
    now: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Objects,
    Count,
    EtcdCheck,
}

impl Listener for Answer<'_> {
    fn input(&mut self, input: Input<'_>, object: Option<&Scanned<'_>>) {
        self.core.machine.handle(self.id, input, self.now);
        self.core.dispatch(object);
    }

    fn page(&mut self, page: &Page) {
        if self.purpose != Purpose::Objects {
            return;
        }
        let core = &mut *self.core;
        if let (None, Some(kind)) = (&core.source.types, page.kind.strip_suffix("List")) {
            core.types = TypeFields::new(&page.api_version, kind);
        }
        self.input(Input::PageMetadata(page), None);
    }

    fn headers(&mut self, headers: &http::HeaderMap) {
        if headers.contains_key(http::header::WARNING) {
            status::warnings(headers).for_each(|warning| self.core.reporter.warn(warning));
            self.core.sink.deliver(Delivery::Warnings(headers));
        }
    }

    fn probed(&mut self, answer: probe::Answer) {
        let probe::Answer { version, sent_at, answered_at, route, forms_refused, may_list } =
            answer;
        let core = &mut *self.core;
        core.source.probe_forms_refused += forms_refused;
        core.source.note_probe(may_list);
        core.commands.push_back(Command::Follow { connection: route.connection });
        let [sent_at, answered_at] =
            [sent_at, answered_at].map(|at| core.reporter.monitor.time(at));
        // The answer is read after the turn began.
        self.now = self.now.max(answered_at);
        self.input(Input::Probed(&Probed { version, sent_at, answered_at, route, may_list }), None);
    }

    fn failed(&mut self, failure: Failure, error: Error) {
        let core = &mut *self.core;
        if self.asked_for == Format::Protobuf && error.calls_for_json() {
            core.fall_back_to_json(&error);
            return self.input(Input::FormatChanged, None);
        }
        if self.purpose == Purpose::EtcdCheck && error.is_not_found() && core.source.learn_scope() {
            return self.input(Input::FormatChanged, None);
        }
        if let Some(kind) = &core.source.kind
            && error.is_not_found()
            && !kind.group().is_empty()
        {
            core.rediscovery.start(&core.client, kind);
        }
        self.core.reporter.cause = Some(error);
        self.input(Input::Failed(failure), None);
        self.core.reporter.cause = None;
    }
}
