//! Runs the watches whose events are handled and not just printed, as with `--state` and
//! `-- HANDLER`.

use std::{
    future::{pending, ready},
    path::Path,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    StreamExt,
    future::{join_all, select_all},
    stream,
};
use kube_vigil::{FileCheckpoint, Handling, internal};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Job, batch,
    news::{self, News},
    outlet::{Outlet, STOPPING, Sender},
    program::Program,
    replica::Lead,
};
use crate::{
    exit::{self, Failure, Outcome},
    output::stdout,
    signals::Signals,
    terminal,
};

/// Events on their way to stdout at once, so that many share one flush.
const PRINTS_IN_FLIGHT: usize = 256;
/// How long a new leader waits for its predecessor to let go of the state file.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);
const LOCK_RETRY: Duration = Duration::from_millis(200);

pub async fn run(job: &Job, lead: Option<Lead>, signals: &mut Signals) -> Outcome {
    let Job { args, targets, admin, .. } = job;
    let (stdout, mut to_print) = mpsc::unbounded_channel();
    let (batches, parts) = mpsc::unbounded_channel();
    let outlet = Arc::new(Outlet {
        program: Program::new(args, job.formatter().names_resource)?,
        permits: Semaphore::new(args.concurrency.into()),
        stdout,
        batches: args.batch.then_some(batches),
        lead,
        status_events: args.status_events,
        started_at: Instant::now(),
        stopping: CancellationToken::new(),
    });
    let handlings = match signals.unless_signalled(start(job, &outlet)).await {
        Ok(handlings) => handlings?,
        Err(signal) => return Ok(signal.exit_code()),
    };
    let monitors: Vec<_> = handlings.iter().map(Handling::monitor).collect();
    let _news = News::start(job, &monitors);
    // With no state to go by, objects may have been deleted unseen, and that calls for a run too.
    let must_run = args.state.is_none() && !args.watch_only;
    let _batches = AbortOnDropHandle::new(tokio::spawn(batch::gather(
        parts,
        monitors.clone(),
        must_run,
        outlet.clone(),
    )));

    let events = stream::poll_fn(move |cx| to_print.poll_recv(cx));
    let statuses = news::statuses(args, targets, &monitors);
    // Events can wait for a slow reader until long after their term.
    let term = outlet.lead.as_ref().map(|lead| lead.term.clone());
    let is_ours = move |_: &_| ready(term.as_ref().is_none_or(|term| term.is_held()));
    let items = news::interleave(events, statuses).filter(is_ours);
    let printing = stdout::print(items, job.formatter());
    let resigning = async {
        if let Some(lead) = &outlet.lead {
            internal::end_term_when_stale(&lead.term, &monitors).await;
        }
        pending().await
    };
    let outcome = tokio::select! {
        outcome = ended(&handlings) => outcome,
        outcome = printing => outcome,
        () = stdout::closed() => Ok(exit::DONE),
        signal = signals.next() => Ok(signal.exit_code()),
        never = resigning => never,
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

/// When one watch gives up, the events that wait in the others are still handled.
async fn ended(handlings: &[Handling]) -> Outcome {
    let (first, _, others) = select_all(handlings.iter().map(|it| Box::pin(it.ended()))).await;
    if first.as_ref().is_err_and(|error| error.kind() == kube_vigil::ErrorKind::GaveUp) {
        handlings.iter().for_each(Handling::drain);
        join_all(others).await;
    }
    Ok(first.map(|()| exit::DONE)?)
}

async fn start(job: &Job, outlet: &Arc<Outlet>) -> Result<Vec<Handling>, Failure> {
    let Job { args, targets, .. } = job;
    let checkpoint = match &args.state {
        Some(path) => Some(open_state(job, path).await?),
        None => None,
    };

    let memory = outlet.lead.as_ref().map(|lead| lead.memory.clone());
    let only_prints = outlet.program.is_none();
    let concurrency = if only_prints { PRINTS_IN_FLIGHT } else { args.concurrency.into() };
    let mut handlings = Vec::new();
    for (number, target) in targets.iter().enumerate() {
        let (started, monitor) = watch::channel(None);
        let (kind, label) = (Arc::new(target.query.api_kind().clone()), target.label());
        let (outlet, from) =
            (outlet.clone(), Arc::new(Sender { number, kind, label: label.clone(), monitor }));
        let handle = move |events| outlet.clone().handle(from.clone(), events);
        let mut builder = match args.batch {
            true => target.query.watch_in_batches(handle),
            false => target.query.watch_with(move |event| handle(vec![event])),
        };
        builder = builder.concurrency(concurrency).on_failure(move |failure| {
            if failure.cause != STOPPING {
                terminal::say(format_args!("{label}: {failure}"));
            }
        });
        match args.debounce.filter(|quiet| !quiet.is_zero()) {
            Some(quiet) => builder = builder.debounce(quiet),
            None if only_prints => builder = internal::without_merging(builder),
            None => {}
        }
        if let Some(fields) = job.fields.clone() {
            builder = builder.when_changed(move |object| fields.values(object));
        }
        if args.watch_only {
            builder = builder.changes_only();
        }
        if let Some(checkpoint) = &checkpoint {
            builder = builder.checkpoint(checkpoint.clone());
        } else if let Some(memory) = memory.clone() {
            // Another replica may have led meanwhile, and a replay would undo its work.
            builder = internal::without_replay(builder.checkpoint(memory));
        }
        let handling = builder.start().await?;
        started.send_replace(Some(handling.monitor()));
        handlings.push(handling);
    }
    Ok(handlings)
}

async fn open_state(job: &Job, path: &Path) -> Result<FileCheckpoint, Failure> {
    let queries = job.targets.iter().map(|target| internal::describe(&target.query));
    let (queries, since) = (queries.collect::<Result<Vec<_>, _>>()?, Instant::now());
    let mut has_waited = false;
    loop {
        let error = match internal::open_state(path, queries.clone()).await {
            Ok(checkpoint) => return Ok(checkpoint),
            Err(error) => error,
        };
        if job.args.leader_elect.is_none()
            || !exit::is_locked(&error)
            || since.elapsed() > LOCK_PATIENCE
        {
            return Err(error.into());
        }
        if !std::mem::replace(&mut has_waited, true) {
            terminal::say(format_args!("{error}; waiting for the last leader to let go"));
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}
