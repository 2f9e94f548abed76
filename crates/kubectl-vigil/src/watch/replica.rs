//! `--leader-elect`: handles events only while this replica holds the Lease.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::{TryStreamExt, future, stream};
use kube_vigil::{
    Client, internal,
    lease::{Election, LeaseSettings, Term},
};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Job, handled, memory::Memory, news::News, program::Program};
use crate::{
    exit::{Failure, Outcome},
    signals::Signals,
    terminal,
};

/// How long the handlers get to be killed, and the state file to be saved and closed.
const LAST_SAVE: Duration = Duration::from_secs(2);

/// One term's right to handle events. It is dropped once nothing of that term is running.
pub struct Lead {
    pub term: Arc<Term>,
    pub memory: Memory,
    _at_work: DropGuard,
}

pub async fn run(job: &Job, client: &Client, lease: &str, signals: &mut Signals) -> Outcome {
    // A standby with a broken handler should fail now, and not on the day that it takes over.
    Program::new(&job.args, false)?;
    let settings = match lease.split_once('/') {
        Some((namespace, name)) => LeaseSettings::named(name).in_namespace(namespace),
        None => LeaseSettings::named(lease),
    };
    let election = Election::new(client, settings);
    job.admin.metrics().add_election(&election);
    let memory = Memory::default();
    loop {
        terminal::say(format_args!("standing by for the Lease {lease}"));
        let term = match signals.unless_signalled(stand_by(job, &election)).await {
            Ok(term) => Arc::new(term?),
            Err(signal) => return Ok(signal.exit_code()),
        };
        terminal::say(format_args!("leading, with the Lease {lease}"));
        let is_new = |path: &Path| !path.metadata().is_ok_and(|file| file.len() > 0);
        if job.args.watch_only && job.args.state.as_deref().map_or(memory.is_empty(), is_new) {
            terminal::say(
                "there is no saved state, so --watch-only skips all that changed until now; \
                 replicas that share a --state file skip nothing at a takeover",
            );
        }
        let stopped = CancellationToken::new();
        let lead = Lead {
            term: term.clone(),
            memory: memory.clone(),
            _at_work: stopped.clone().drop_guard(),
        };
        let outcome = term.run(handled::run(job, Some(lead), signals)).await;
        let _ = timeout(LAST_SAVE, stopped.cancelled()).await;
        term.release().await;
        // The term can end while handlers are finishing after a signal.
        if let Some(outcome) = outcome.or(signals.last().map(|signal| Ok(signal.exit_code()))) {
            return outcome;
        }
    }
}

/// Watches the metadata and drops it. That gives the probes and `--give-up-after` their meaning,
/// and keeps a replica that could not watch from taking the Lease.
async fn stand_by(job: &Job, election: &Election) -> Result<Term, Failure> {
    let watches: Vec<_> =
        job.targets.iter().map(|it| it.query.clone().metadata_only().watch()).collect();
    let monitors: Vec<_> = watches.iter().map(|watch| watch.monitor()).collect();
    let _news = News::of_standby(job, &monitors);
    let watching = stream::select_all(watches).try_for_each(|_| future::ok(()));
    tokio::select! {
        biased;
        Err(error) = watching => Err(error.into()),
        term = internal::campaign_while_current(election, &monitors) => term.map_err(|error| {
            let is_forbidden = error.is_forbidden();
            let failure = Failure::from(error);
            match is_forbidden {
                true => failure.remedy("--leader-elect needs get, create, update, list and watch on leases"),
                false => failure,
            }
        }),
    }
}
