//! `--state` and `-- HANDLER`: an event is done when the program exits 0, or stdout has taken it.

use std::{pin::pin, sync::Arc, time::Instant};

use futures_util::{
    future::{join_all, select_all},
    stream,
};
use kube_vigil::{ApiKind, Event, Handling, Monitor};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{
    LAST_WRITE, WatchArgs,
    news::{self, News},
    program::Program,
};
use crate::{
    admin::Admin,
    args::{Target, Untyped},
    exit::{self, Failure, Outcome},
    output::{
        Change, Formatter, Status,
        stdout::{self, Item},
    },
    signals::Signals,
    terminal,
};

/// Events on their way to stdout at once, so that many share one flush.
const PRINTS_IN_FLIGHT: usize = 256;
/// The cause of a call that was not made because we are stopping. It is no failure to report.
const STOPPING: &str = "stopping";

struct Outlet {
    program: Option<Program>,
    /// `--concurrency`, over all watches.
    permits: Semaphore,
    /// It holds no more than the calls in flight.
    stdout: mpsc::UnboundedSender<Item>,
    status_events: bool,
    started_at: Instant,
    stopping: CancellationToken,
}

pub async fn run(
    args: &WatchArgs,
    targets: &[Target],
    formatter: Formatter,
    admin: &Admin,
    signals: &mut Signals,
) -> Outcome {
    let (stdout, mut to_print) = mpsc::unbounded_channel();
    let outlet = Arc::new(Outlet {
        program: Program::new(&args.handler, args.handler_timeout)?,
        permits: Semaphore::new(args.concurrency.into()),
        stdout,
        status_events: args.status_events,
        started_at: Instant::now(),
        stopping: CancellationToken::new(),
    });
    let handlings = match signals.unless_signalled(start(args, targets, &outlet)).await {
        Ok(handlings) => handlings?,
        Err(signal) => return Ok(signal.exit_code()),
    };
    let monitors: Vec<_> = handlings.iter().map(Handling::monitor).collect();
    let _news = News::start(args, targets, &monitors, admin);

    let events = stream::poll_fn(move |cx| to_print.poll_recv(cx));
    let statuses = news::statuses(args, targets, &monitors);
    let items = news::interleave(events, statuses);
    let printing = stdout::print(items, formatter);
    let ends = handlings.iter().map(|handling| Box::pin(handling.ended()));
    let outcome = tokio::select! {
        (ended, ..) = select_all(ends) => ended.map(|()| exit::DONE).map_err(Failure::from),
        outcome = printing => outcome,
        () = stdout::closed() => Ok(exit::DONE),
        signal = signals.next() => Ok(signal.exit_code()),
    };

    admin.set_unready(STOPPING);
    outlet.stopping.cancel();
    let running = usize::from(args.concurrency) - outlet.permits.available_permits();
    if running > 0 {
        terminal::say(format_args!(
            "waiting for {running} running handler(s); a signal kills them"
        ));
    }
    let mut shutdowns = pin!(join_all(handlings.into_iter().map(Handling::shutdown)));
    match signals.unless_signalled(&mut shutdowns).await {
        Ok(saved) => {
            let code = outcome?;
            saved.into_iter().collect::<Result<(), _>>()?;
            Ok(code)
        }
        Err(signal) => outcome.and(Ok(signal.exit_code())),
    }
}

async fn start(
    args: &WatchArgs,
    targets: &[Target],
    outlet: &Arc<Outlet>,
) -> Result<Vec<Handling>, Failure> {
    let queries = targets.iter().map(|target| kube_vigil::internal::describe(&target.query));
    let queries = queries.collect::<Result<Vec<_>, _>>()?;
    let checkpoint = match &args.state {
        Some(path) => Some(kube_vigil::internal::open_state(path, queries).await?),
        None => None,
    };

    let only_prints = outlet.program.is_none();
    let concurrency = if only_prints { PRINTS_IN_FLIGHT } else { args.concurrency.into() };
    let mut handlings = Vec::new();
    for target in targets {
        let (outlet, label) = (outlet.clone(), Arc::<str>::from(target.label()));
        let (kind, resource) = (Arc::new(target.query.api_kind().clone()), label.clone());
        // The handler is made before its watch, and may be called before `start` has returned.
        let (started, monitor) = watch::channel(None);
        let handle = move |event| {
            outlet.clone().handle(kind.clone(), resource.clone(), monitor.clone(), event)
        };
        let mut builder =
            target.query.watch_with(handle).concurrency(concurrency).on_failure(move |failure| {
                if failure.cause != STOPPING {
                    terminal::say(format_args!("{label}: {failure}"));
                }
            });
        if only_prints {
            builder = kube_vigil::internal::without_merging(builder);
        }
        if args.watch_only {
            builder = builder.changes_only();
        }
        if let Some(checkpoint) = &checkpoint {
            builder = builder.checkpoint(checkpoint.clone());
        }
        let handling = builder.start().await?;
        started.send_replace(Some(handling.monitor()));
        handlings.push(handling);
    }
    Ok(handlings)
}

impl Outlet {
    async fn handle(
        self: Arc<Self>,
        kind: Arc<ApiKind>,
        resource: Arc<str>,
        mut monitor: watch::Receiver<Option<Monitor>>,
        event: Event<Untyped>,
    ) -> Result<(), String> {
        match (Change::new(&kind, event), &self.program) {
            (Some(change), Some(program)) => {
                let permit = self.stopping.run_until_cancelled(self.permits.acquire()).await;
                let _permit = permit.filter(|_| !self.stopping.is_cancelled()).ok_or(STOPPING)?;
                program.run(change).await
            }
            (Some(change), None) => self.print(Item::Change(change)).await,
            (None, _) if self.status_events => {
                let started = monitor.wait_for(Option::is_some).await.ok();
                let health =
                    started.and_then(|it| it.as_ref().map(Monitor::health)).ok_or(STOPPING)?;
                let status = Status::synced(resource.to_string(), &health, self.started_at);
                self.print(Item::Status(status)).await
            }
            (None, _) => Ok(()),
        }
    }

    async fn print(&self, item: Item) -> Result<(), String> {
        let (receipt, flushed) = oneshot::channel();
        // If the printer has ended, the receipt is dropped.
        let _ = self.stdout.send(item).and_then(|()| self.stdout.send(Item::Receipt(receipt)));
        let too_late = async {
            self.stopping.cancelled().await;
            tokio::time::sleep(LAST_WRITE).await;
        };
        tokio::select! {
            flushed = flushed => flushed.map_err(|_| STOPPING.into()),
            () = too_late => Err(STOPPING.into()),
        }
    }
}
