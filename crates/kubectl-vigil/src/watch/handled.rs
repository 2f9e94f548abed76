//! Runs the watches whose events are handled and not just printed, as with `--state`,
//! `--leader-elect` and `-- HANDLER`.

use std::{
    future::{pending, ready},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use kube_vigil::{Client, ErrorKind, HandlerBuilder, Handling, Role, lease::LeaseSettings};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    Invocation,
    handler::{Handler, TermStart},
    program::Program,
    reporting::{self, Reporter},
};
use crate::{
    args::{Target, Untyped},
    exit::{self, Failure, Outcome},
    output::{
        Status, StatusKind,
        stdout::{self, Item},
    },
    signals::{Signal, Signals},
    terminal,
};

/// Events on their way to stdout at once, so that many share one flush.
const PRINTS_IN_FLIGHT: usize = 256;
/// After `--timeout`, how long handlers go on being started for the events that wait.
const LAST_EVENTS: Duration = Duration::from_secs(30);
/// After a second signal, how long we wait for the checkpoint's save and the Lease's release.
const LAST_SAVE: Duration = Duration::from_secs(2);

pub async fn run(invocation: &Invocation, client: &Client, signals: &mut Signals) -> Outcome {
    let Invocation { args, targets, admin, .. } = invocation;
    let (stdout, mut to_print) = mpsc::unbounded_channel();
    let (role, roles) = watch::channel(Role::default());
    let handler = Arc::new(Handler {
        program: Program::new(args, client, invocation.formatter().names_resource)?,
        sources: targets
            .iter()
            .map(|it| (Arc::new(it.query.api_kind().clone()), it.label()))
            .collect(),
        // With no state to go by, objects may have been deleted unseen, and that calls for a run too.
        runs_for_nothing: args.batch && args.state.is_none() && !args.watch_only,
        running: Default::default(),
        stdout,
        role: roles.clone(),
        status_events: args.status_events,
        term: TermStart { started_at: Instant::now(), follows_a_break: false }.into(),
        stopping: CancellationToken::new(),
        output_ended: CancellationToken::new(),
    });
    let handling = match signals.unless_signalled(builder(invocation, &handler).start()).await {
        Ok(handling) => handling?,
        Err(signal) => return Ok(signal.exit_code()),
    };
    admin.metrics().add_handling(&handling);

    let (status, mut statuses) = mpsc::unbounded_channel();
    let events = stream::poll_fn(move |cx| to_print.poll_recv(cx));
    let items = reporting::interleave(events, stream::poll_fn(move |cx| statuses.poll_recv(cx)));
    // Events can wait for a slow reader until long after their term.
    let items = items.filter(move |item| {
        let is_stale = matches!(item, Item::Status(status) if status.kind == StatusKind::Stale);
        ready(is_stale || roles.borrow().is_leader())
    });
    let printing = stdout::print(items, invocation.formatter());
    let ending = async {
        let signal = signals.next().await;
        if signal != Signal::Deadline(exit::DONE) {
            return signal;
        }
        // That code promises every change so far.
        handling.drain();
        signals
            .unless_signalled(timeout(LAST_EVENTS, pending::<()>()))
            .await
            .err()
            .unwrap_or(signal)
    };
    let mut signal = None;
    let outcome = tokio::select! {
        never = follow_roles(invocation, &handling, &handler.term, &role, status) => never,
        _ = handling.ended() => Ok(exit::DONE),
        outcome = printing => outcome,
        () = stdout::closed() => Ok(exit::DONE),
        last = ending => Ok(signal.insert(last).exit_code()),
    };
    let signal = signal.or(signals.last());
    // Without a signal to explain it, a handler's undone event is an error, wherever it is kept.
    if signal.is_none() && handler.program.is_some() {
        handling.drain();
    }
    shut_down(invocation, handling, &handler, signals, outcome, signal).await
}

async fn shut_down(
    invocation: &Invocation,
    handling: Handling,
    handler: &Handler,
    signals: &mut Signals,
    outcome: Outcome,
    signal: Option<Signal>,
) -> Outcome {
    invocation.admin.set_unready("stopping");
    handler.stopping.cancel();
    if let running @ 1.. = handler.running_programs() {
        terminal::say(format_args!(
            "waiting for {running} running handler(s); a signal kills them"
        ));
    }
    let released = handling.ended();
    let ended = match signals.unless_signalled(handling.shutdown()).await {
        Ok(ended) => ended,
        Err(signal) => {
            let _ = timeout(LAST_SAVE, released).await;
            return outcome.and(Ok(signal.exit_code()));
        }
    };
    let code = outcome?;
    match (ended, signal) {
        (Ok(()), _) => Ok(code),
        (Err(error), _) if error.kind() != ErrorKind::Unfinished => Err(error.into()),
        (Err(error), Some(Signal::Deadline(_))) => {
            Err(Failure::new(exit::TIMEOUT, format!("the time is up, and {error}")))
        }
        (Err(error), Some(signal)) => Err(Failure::new(signal.exit_code(), error)),
        // A reader that has had enough is no error.
        (Err(_), None) if handler.program.is_none() => Ok(code),
        (Err(error), None) => Err(error.into()),
    }
}

/// Tells of each role, and reports on its watches.
async fn follow_roles(
    invocation: &Invocation,
    handling: &Handling,
    term: &Mutex<TermStart>,
    current: &watch::Sender<Role>,
    statuses: mpsc::UnboundedSender<Status>,
) -> Outcome {
    // The last role's watches are reported on until the command ends.
    let (mut roles, mut was_leader) = (handling.roles().chain(stream::pending()), None);
    let mut next = roles.next().await;
    while let Some(role) = next {
        let is_leader = role.is_leader();
        let before = was_leader.replace(is_leader);
        if let Some(lease) = &invocation.args.leader_elect
            && before != Some(is_leader)
        {
            let state = if is_leader { "leading, with" } else { "standing by for" };
            terminal::say(format_args!("{state} the Lease {lease}"));
            let mut term = term.lock();
            term.started_at = Instant::now();
            term.follows_a_break |= before == Some(true);
        }
        // What a reader has had from us is not kept current any longer.
        if before == Some(true) && !is_leader && invocation.args.status_events {
            for target in &invocation.targets {
                let mut status = Status::bare(StatusKind::Stale, target.label());
                status.reason = Some("this replica has lost its Lease".into());
                let _ = statuses.send(status);
            }
        }
        current.send_replace(role.clone());
        let monitors = role.monitors();
        let _reporter = if is_leader {
            Reporter::start(invocation, monitors)
        } else {
            Reporter::of_standby(invocation, monitors)
        };
        let telling = async {
            let mut feed =
                reporting::statuses(&invocation.args, &invocation.targets, monitors, true);
            while is_leader && let Some(status) = feed.next().await {
                let _ = statuses.send(status);
            }
            pending().await
        };
        next = tokio::select! {
            next = roles.next() => next,
            never = telling => never,
        };
    }
    pending().await
}

fn builder(invocation: &Invocation, handler: &Arc<Handler>) -> HandlerBuilder<Untyped> {
    let Invocation { args, targets, .. } = invocation;
    let (only_prints, handler) = (handler.program.is_none(), handler.clone());
    let output_ended = handler.output_ended.clone();
    let queries = targets.iter().map(|target| target.query.clone());
    let mut builder = if args.batch {
        HandlerBuilder::for_batches(queries, move |events| handler.clone().handle(events))
    } else {
        HandlerBuilder::for_each(queries, move |from, event| {
            handler.clone().handle(vec![(from, event)])
        })
    };
    let labels: Vec<_> = targets.iter().map(Target::label).collect();
    builder = builder
        .concurrency(if only_prints { PRINTS_IN_FLIGHT } else { args.concurrency.into() })
        .on_failure(move |failure| {
            if !output_ended.is_cancelled() {
                terminal::say(format_args!("{}: {failure}", labels[failure.query]));
            }
        });
    match args.debounce.filter(|quiet| !quiet.is_zero()) {
        Some(quiet) => builder = builder.debounce(quiet),
        None if only_prints => builder = builder.without_merging(),
        None => {}
    }
    if let Some(fields) = invocation.fields.clone() {
        builder = builder.when_changed(move |object| fields.values(object));
    }
    if args.watch_only {
        builder = builder.changes_only();
    }
    if let Some(path) = &args.state {
        builder = builder.checkpoint_file(path);
    }
    if let Some(lease) = &args.leader_elect {
        builder = builder.leader_elect(match lease.split_once('/') {
            Some((namespace, name)) => LeaseSettings::named(name).in_namespace(namespace),
            None => LeaseSettings::named(lease),
        });
    }
    builder
}
