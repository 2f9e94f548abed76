//! The task of one watch: it does what the state machine says, and tells it what happened.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::atomic::Ordering,
    task::{Context, Poll},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use kube_vigil_proto::{
    Event, Failure, Input, Machine, Notice, Output, Page, Request, RequestId, Scanned, Time,
};
use tokio::time::Sleep;

use super::{
    Delivery, Engine, Sink,
    exchange::{Exchange, Listener},
    options::Cancellation,
    report::Reporter,
    target::Target,
};
use crate::{
    Client, Error, ErrorKind,
    connect::Carrier,
    object::{Incoming, TypeFields},
};

/// Chunks to read before other tasks get their turn.
const CHUNKS_PER_TURN: usize = 32;

pub(super) fn spawn(engine: Engine, sink: Box<dyn Sink>) {
    let Engine { client, target, mut settings, cancellation, monitor } = engine;
    settings.streaming_lists &= !client.no_streaming_lists().load(Ordering::Relaxed);
    let core = Core {
        machine: Machine::new(settings, fastrand::u64(..), monitor.now()),
        sink,
        reporter: Reporter::new(monitor, target.describe()),
        types: target.types.clone().unwrap_or_default(),
        commands: VecDeque::new(),
        last_list_version: String::new(),
        end: None,
        client,
        target,
    };
    let mut driver =
        Driver { core, exchanges: Vec::new(), next_page: None, last_carrier: None, renewal: None };
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => drop(runtime.spawn(driver.run(cancellation))),
        Err(_) => {
            let error = Error::new(
                ErrorKind::InvalidInput,
                "a watch must be started inside a tokio runtime",
            );
            driver.core.end = Some(Some(error));
        }
    }
}

struct Driver {
    core: Core,
    exchanges: Vec<(RequestId, Exchange)>,
    /// Asked for as soon as its token is seen, so that the server works while we read. It is
    /// dropped with the page that it follows.
    next_page: Option<(RequestId, Exchange)>,
    last_carrier: Option<Carrier>,
    /// A credential plugin can take longer than an attempt may, as when someone has to log in.
    renewal: Option<BoxFuture<'static, ()>>,
}

/// All but the exchanges, so that it can listen to one of them.
struct Core {
    client: Client,
    target: Target,
    types: TypeFields,
    machine: Machine,
    sink: Box<dyn Sink>,
    reporter: Reporter,
    commands: VecDeque<Command>,
    last_list_version: String,
    /// Set once it is over. A close has no error.
    end: Option<Option<Error>>,
}

enum Command {
    Send(RequestId, Request),
    Cancel { id: RequestId, evict: bool },
    Prefetch { after: RequestId, token: String },
}

impl Driver {
    async fn run(mut self, cancellation: Option<Cancellation>) {
        let mut cancelled = stream::iter(cancellation).flat_map(FutureExt::into_stream);
        let mut timer = pin!(tokio::time::sleep(Time::ZERO));
        poll_fn(|cx| {
            let orders = self.core.reporter.monitor.take_orders(cx);
            if orders.close || cancelled.poll_next_unpin(cx) == Poll::Ready(Some(())) {
                self.core.end = Some(None);
                return Poll::Ready(());
            }
            if orders.audit {
                self.core.machine.audit_now();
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
            self.core.machine.tick(self.core.reporter.monitor.now());
            self.core.dispatch(None);
            cx.waker().wake_by_ref();
        }
        self.renewal.take_if(|renewal| renewal.poll_unpin(cx).is_ready());
        self.core.sink.flush();
        self.core.reporter.publish(self.core.machine.snapshot());
    }

    /// Tells whether anything was read.
    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        let now = self.core.reporter.monitor.now();
        if self.core.sink.poll_ready(cx).is_pending() {
            self.core.machine.pause(now);
            // A request that is on its way may be dialling for other watches too.
            for (_, exchange) in self.exchanges.iter_mut().chain(&mut self.next_page) {
                let _ = exchange.poll_answer(cx);
            }
            return false;
        }
        self.core.machine.unpause(now);
        if let Some((_, exchange)) = &mut self.next_page {
            let _ = exchange.poll_answer(cx);
        }
        let mut has_read = false;
        for (id, exchange) in &mut self.exchanges {
            let is_check = exchange.request == Request::Check;
            let mut listener = Answer { core: &mut self.core, id: *id, is_check, now };
            has_read |= exchange.poll_step(cx, &mut listener).is_ready();
        }
        has_read
    }

    /// Tells whether a deadline has passed.
    fn tick(&mut self, cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> bool {
        let Some(deadline) = self.core.machine.deadline() else { return false };
        let monitor = &self.core.reporter.monitor;
        let (now, wake_at) = (monitor.now(), monitor.instant(deadline));
        if now >= deadline {
            self.renewal = self.core.client.renewal_under_way();
            self.core.reporter.cause = self.renewal.as_ref().map(|_| {
                Error::new(
                    ErrorKind::Credentials,
                    "still waiting for the credentials to be renewed",
                )
            });
            self.core.machine.tick(now);
            self.core.dispatch(None);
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
        while let Some(command) = self.core.commands.pop_front() {
            match command {
                Command::Send(id, request) => {
                    let prefetched =
                        self.next_page.take_if(|(_, exchange)| exchange.request == request);
                    let exchange = prefetched
                        .map_or_else(|| self.core.start(request), |(_, exchange)| exchange);
                    self.last_carrier = Some(exchange.carrier.clone());
                    self.exchanges.push((id, exchange));
                }
                Command::Cancel { id, evict } => {
                    let exchange = self.exchanges.extract_if(.., |(other, _)| *other == id).next();
                    let carrier = exchange.as_ref().map(|(_, exchange)| &exchange.carrier);
                    if evict && let Some(carrier) = carrier.or(self.last_carrier.as_ref()) {
                        carrier.evict();
                    }
                    self.next_page.take_if(|(after, _)| *after == id);
                }
                Command::Prefetch { after, token } => {
                    let page = self.exchanges.iter().find(|(id, _)| *id == after);
                    let page = page.map(|(_, exchange)| &exchange.request);
                    // Audits and baselines are in no hurry.
                    if let Some(Request::List { limit, metadata_only: false, .. }) = page {
                        let next = Request::List {
                            limit: *limit,
                            exact: None,
                            page_token: Some(token),
                            metadata_only: false,
                        };
                        self.next_page = Some((after, self.core.start(next)));
                    }
                }
            }
        }
        self.exchanges.retain(|(_, exchange)| !exchange.is_done());
    }
}

/// The end is reported here, so that a panic or a runtime that shuts down cannot skip it.
impl Drop for Driver {
    fn drop(&mut self) {
        (self.exchanges, self.next_page, self.renewal) = (Vec::new(), None, None);
        let error = self.core.end.take().unwrap_or_else(|| {
            Some(Error::new(
                ErrorKind::Aborted,
                "the watch's task panicked, or its runtime shut down",
            ))
        });
        self.core.reporter.end(error.as_ref());
        self.core.sink.end(error);
    }
}

impl Core {
    fn start(&mut self, request: Request) -> Exchange {
        self.reporter.counters.requests += 1;
        let http = self.target.request(&request);
        Exchange::start(&self.client, request, http)
    }

    /// Takes the machine's outputs. `object` is that of the input that it has just handled.
    fn dispatch(&mut self, object: Option<&Scanned<'_>>) {
        while let Some(output) = self.machine.poll_output() {
            match output {
                Output::Send(id, request) => self.commands.push_back(Command::Send(id, request)),
                Output::Cancel { id, evict } => {
                    self.commands.push_back(Command::Cancel { id, evict })
                }
                Output::Event(event) => self.deliver(&event, object),
                Output::Notice(Notice::StreamingListsUnsupported) => {
                    self.client.no_streaming_lists().store(true, Ordering::Relaxed);
                }
                Output::Notice(notice) => {
                    if let (Notice::Bookmark, Some(object)) = (&notice, object) {
                        self.sink.deliver(Delivery::Bookmark(object.json));
                    }
                    if notice == (Notice::Audited { misses: 0 }) {
                        self.sink.audited(&self.last_list_version);
                    }
                    self.reporter.report(notice, self.machine.version());
                }
                Output::End(ending) => self.end = Some(Some(self.reporter.explain(ending))),
            }
        }
    }

    fn deliver(&mut self, event: &Event, object: Option<&Scanned<'_>>) {
        let types = &self.types;
        let incoming = |id| object.map(|scanned| Incoming { id, scanned, types });
        let delivery = match event {
            Event::Added(id) => incoming(id).map(Delivery::Added),
            Event::Modified(id) => incoming(id).map(Delivery::Modified),
            Event::Deleted { id, inferred } => {
                Some(Delivery::Deleted { id, last: incoming(id).filter(|_| !inferred) })
            }
            Event::ListStarted => Some(Delivery::ListStarted),
            Event::ListEnded => Some(Delivery::ListEnded),
            Event::Synced => {
                // Whoever hears of the sync may look at the health next.
                self.reporter.publish(self.machine.snapshot());
                Some(Delivery::Synced)
            }
            Event::Reached => self.machine.version().map(Delivery::Reached),
        };
        match &delivery {
            Some(Delivery::Added(_) | Delivery::Modified(_) | Delivery::Deleted { .. }) => {
                self.reporter.counters.events += 1
            }
            Some(Delivery::Reached(version)) => self.reporter.advanced(version),
            _ => {}
        }
        delivery.into_iter().for_each(|delivery| self.sink.deliver(delivery));
    }
}

/// Listens to the answer to one request.
struct Answer<'a> {
    core: &'a mut Core,
    id: RequestId,
    is_check: bool,
    now: Time,
}

impl Listener for Answer<'_> {
    fn input(&mut self, input: Input<'_>, object: Option<&Scanned<'_>>) {
        self.core.machine.handle(self.id, input, self.now);
        self.core.dispatch(object);
    }

    fn page(&mut self, page: &Page) {
        if self.is_check {
            return;
        }
        let core = &mut *self.core;
        core.last_list_version.clone_from(&page.version);
        if let (None, Some(kind)) = (&core.target.types, page.kind.strip_suffix("List")) {
            core.types = TypeFields::new(&page.api_version, kind);
        }
        core.commands
            .extend(page.next.clone().map(|token| Command::Prefetch { after: self.id, token }));
    }

    fn failed(&mut self, failure: Failure, error: Error) {
        self.core.reporter.cause = Some(error);
        self.input(Input::Failed(failure), None);
        self.core.reporter.cause = None;
    }
}
