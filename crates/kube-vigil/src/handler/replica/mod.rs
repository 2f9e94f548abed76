//! Runs a handler in one of several replicas, and loses no change when another takes over.
//!
//! A list gives a new leader all that exists, so what a takeover can lose is a deletion. Three
//! things keep that from happening, and the first that applies is used:
//!
//! 1. The checkpoint was last written by the term before, as when the replicas share one.
//! 2. The standby has watched since the last leader's [mark](annotation::Mark), and saw the deletion.
//! 3. The server still has its history since that mark.
//!
//! If none applies, the handler gets all that is known, and the handling ends with an error.

mod annotation;
mod handover;
mod history;
mod standby;
mod takeover;
mod tracks;

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use self::{
    annotation::Annotation,
    handover::LeaseHandover,
    standby::{Legacy, Standby},
};
use super::{
    Handling, Role,
    dispatch::Handler,
    handling::{Controls, Tenure},
    session::{Plan, Prepared},
};
use crate::{
    Error, Event, Monitor, Reason, Result,
    checkpoint::{Memory, Store},
    error::unfinished,
    lease::{Election, LeaseSettings, Term, Views},
};

/// The news of a takeover belongs with that of its Lease.
const LOG_TARGET: &str = "kube_vigil::lease";
/// How often we try a file's lock, whose release sends no event.
const RECHECK: Duration = Duration::from_millis(200);
/// How long a drain waits for a takeover, or for the leader, which tells every 2 s how far it is.
const DRAIN_PATIENCE: Duration = Duration::from_secs(12);

struct Replica<K> {
    plan: Plan<K>,
    controls: Controls,
    election: Election,
    handover: Arc<LeaseHandover<K>>,
    /// The checkpoint, if the user has given none.
    memory: Arc<Memory>,
    /// The first takeover that may have missed deletions.
    doubt: Option<Error>,
}

pub(super) fn start<K: Send + Sync + 'static>(
    mut plan: Plan<K>,
    lease: LeaseSettings,
) -> Result<Handling> {
    let handover = Arc::new(LeaseHandover::new());
    plan.calls.handler = once_marked(plan.calls.handler, handover.clone());
    let election = Election::with_handover(&plan.specs[0].client, lease, Some(handover.clone()));
    let controls = Controls {
        #[cfg(feature = "metrics")]
        held_leases: election.held_leases.clone(),
        ..Controls::default()
    };
    let replica = Replica {
        plan,
        controls: controls.clone(),
        election,
        handover,
        memory: Arc::default(),
        doubt: None,
    };
    let standbys = replica.stand_by()?;
    Ok(Handling::spawn(controls, replica.run(standbys)))
}

/// The handler hears of no namespace that has joined or left before the Lease tells of that.
fn once_marked<K: Send + Sync + 'static>(
    handler: Arc<Handler<K>>,
    handover: Arc<LeaseHandover<K>>,
) -> Arc<Handler<K>> {
    Arc::new(move |events| {
        let (handler, handover) = (handler.clone(), handover.clone());
        Box::pin(async move {
            for (watch, event) in &events {
                let Some(namespace) = event.id().and_then(|id| id.namespace()) else { continue };
                let is_deletion = matches!(event, Event::Deleted { .. });
                handover.until_marked(*watch, namespace, is_deletion).await;
            }
            handler(events).await
        })
    })
}

/// A namespace holds back only its own events, so the best of several decides who may lead.
fn views_of<'a>(monitors: impl Iterator<Item = &'a Monitor>) -> Views {
    Views::new(&Vec::from_iter(monitors.map(Monitor::at_best)))
}

impl<K: Send + Sync + 'static> Replica<K> {
    fn stand_by(&self) -> Result<Vec<Standby>> {
        let standbys: Vec<_> = self.plan.specs.iter().map(Standby::start).collect::<Result<_>>()?;
        self.handover.begin_standby(&standbys);
        self.announce(&standbys, None);
        Ok(standbys)
    }

    fn announce(&self, standbys: &[Standby], tenure: Option<Tenure>) {
        let monitors = standbys.iter().map(|standby| standby.monitor.clone()).collect();
        self.controls.role.send_replace(Role { monitors, tenure, backlog: None });
    }

    async fn run(mut self, mut standbys: Vec<Standby>) -> Result<()> {
        let signals = self.controls.signals.clone();
        loop {
            let views = views_of(standbys.iter().map(|standby| &standby.monitor));
            let term = tokio::select! {
                biased;
                () = signals.to_stop() => break self.cut_short(),
                ended = standby::ended(&standbys) => break ended,
                term = self.election.campaign_while(&views) => Arc::new(term?),
                outcome = self.leave_to_the_leader(&standbys) => break outcome,
            };
            let outcome = self.lead(&term, standbys, &views).await;
            let is_over = term.is_held() || signals.is_to_stop() || outcome.is_err();
            self.handover.end_session();
            term.release().await;
            if is_over {
                break outcome;
            }
            standbys = self.stand_by()?;
        }?;
        self.doubt.map_or(Ok(()), Err)
    }

    async fn lead(
        &mut self,
        term: &Arc<Term>,
        standbys: Vec<Standby>,
        views: &Views,
    ) -> Result<()> {
        let (tenure, signals) =
            (Tenure { term: Some(term.clone()) }, self.controls.signals.clone());
        self.announce(&standbys, Some(tenure.clone()));
        let too_long = async {
            signals.drain.cancelled().await;
            sleep(DRAIN_PATIENCE).await;
        };
        let watches = tokio::select! {
            biased;
            () = signals.to_stop() => return self.cut_short(),
            () = too_long => return self.cut_short(),
            ended = standby::ended(&standbys) => return ended,
            () = term.end_when_stale(views) => return Ok(()),
            watches = term.run(self.take_over(&standbys)) => watches,
        };
        let Some(watches) = watches.transpose()? else { return Ok(()) };
        let session = self.plan.start(watches, &self.controls, tenure);
        let intakes = session.intakes();
        let views = views_of(intakes.iter().map(|intake| &intake.monitor));
        self.handover.begin_session(intakes);
        drop(standbys);

        let mut working = std::pin::pin!(session.run());
        tokio::select! {
            outcome = &mut working => return outcome,
            () = term.end_when_stale(&views) => {}
        }
        working.await
    }

    async fn take_over(&mut self, standbys: &[Standby]) -> Result<Vec<Prepared>> {
        let mut watches = self.plan.prepare(Some(self.open_checkpoint().await?)).await?;
        let (term, inherited) = (self.handover.term(), self.handover.inherited());
        let changes_only = self.plan.changes_only;
        let each: Vec<_> = std::iter::zip(&mut watches, standbys)
            .map(|(watch, standby)| {
                takeover::prepare(watch, standby, &inherited, &term, changes_only)
            })
            .collect();
        for doubt in try_join_all(each).await?.into_iter().flatten() {
            tracing::warn!(target: LOG_TARGET, "{doubt}");
            self.doubt.get_or_insert(doubt);
        }
        Ok(watches)
    }

    /// A leader that is frozen keeps its lock on a shared file, until it wakes or is killed.
    async fn open_checkpoint(&self) -> Result<Arc<dyn Store>> {
        let mut has_waited = false;
        loop {
            match self.plan.open_checkpoint().await {
                Err(error) if error.reason() == Some(&Reason::CheckpointLocked) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::warn!(target: LOG_TARGET, "{error}; waiting for the last leader to let go");
                    }
                    sleep(RECHECK).await;
                }
                opened => return Ok(opened?.unwrap_or_else(|| self.memory.clone())),
            }
        }
    }

    /// A standby can drain nothing, but it can tell whether the leader has handled all up to now.
    async fn leave_to_the_leader(&self, standbys: &[Standby]) -> Result<()> {
        self.controls.signals.drain.cancelled().await;
        let mut trouble = "changes may be missing: the server has not answered".to_owned();
        let wait = async {
            let mut inherited = self.handover.until(|_| true).await;
            // A leader with another query says nothing of our objects.
            inherited.marks.retain(|id, _| standbys.iter().any(|it| it.monitor.id() == id));
            let mut owed = Vec::new();
            let legacies = try_join_all(standbys.iter().map(|it| it.inherit(&inherited))).await?;
            for (standby, legacies) in standbys.iter().zip(legacies) {
                for legacy in legacies {
                    let Legacy { namespace, has_left, is_initial, inheritance, doubt, .. } = legacy;
                    if legacy.is_held_back {
                        return Err(unfinished(format!(
                            "the namespace {namespace} cannot be watched"
                        )));
                    }
                    if let Some(doubt) = doubt {
                        return Err(unfinished(format!("deletions may be missing: {doubt}")));
                    }
                    let changes = inheritance.changes(is_initial && !self.plan.changes_only);
                    owed.extend(changes.map(|it| (standby, namespace.clone(), has_left, it)));
                }
            }
            let is_all_handled = |annotation: &Annotation| {
                owed.retain(|(standby, namespace, has_left, (id, is_deletion))| {
                    let Some(whole) = annotation.marks.get(standby.monitor.id()) else {
                        return true;
                    };
                    match whole.part(namespace) {
                        Some(mark) => *has_left || !mark.is_past(id, *is_deletion),
                        None => !has_left,
                    }
                });
                trouble = format!(
                    "no leader has told of handling {} event(s); the next gets them",
                    owed.len()
                );
                owed.is_empty()
            };
            self.handover.until(is_all_handled).await;
            Ok(())
        };
        timeout(DRAIN_PATIENCE, wait).await.unwrap_or_else(|_| Err(unfinished(trouble)))
    }

    /// The outcome of a replica that ends while it is not handling events.
    fn cut_short(&self) -> Result<()> {
        if !self.controls.signals.drain.is_cancelled() {
            return Ok(());
        }
        Err(unfinished("this replica has not taken over; the next leader gets what is left"))
    }
}
