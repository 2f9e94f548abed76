//! Runs a handler in one of several replicas, and loses no change when another takes over.
//!
//! A list gives a new leader all that exists, so what a takeover can lose is a deletion. Three
//! things keep that from happening, and the first that applies is used:
//!
//! 1. The checkpoint was last written by the term before, as when the replicas share one.
//! 2. The standby has watched since the last leader's [mark](note::Mark), and saw the deletion.
//! 3. The server still has its history since that mark.
//!
//! If none applies, the handler gets all that is known, and the handling ends with an error.

mod note;
mod standby;
mod takeover;
mod witness;

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use self::{
    note::{BYTES_FOR_UNDONE, Mark, Note},
    standby::Standby,
    witness::Witness,
};
use super::{
    Handling, Role,
    handling::{Controls, Tenure},
    intake::Intake,
    session::{Plan, Prepared},
};
use crate::{
    Error, ErrorKind, Result,
    checkpoint::{Memory, Store, is_locked},
    lease::{Election, Handover, LeaseSettings, Term, Views},
};

const ANNOTATION: &str = "kube-vigil/progress";
/// The news of a takeover belongs with that of its Lease.
const LOG_TARGET: &str = "kube_vigil::lease";
const LOCK_RETRY: Duration = Duration::from_millis(200);
/// How long a standby that is to drain waits for the leader, which tells every 2 s how far it is.
const LEADERS_LAG: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

struct Replica<K> {
    plan: Plan<K>,
    controls: Controls,
    election: Election,
    progress: Arc<Progress<K>>,
    /// The checkpoint, if the user has given none.
    memory: Arc<Memory>,
    /// The first takeover that may have missed deletions.
    doubt: Option<Error>,
}

/// Reads the last leader's note, and writes ours.
struct Progress<K>(Mutex<Sources<K>>);

struct Sources<K> {
    /// The name of the term that we are in, or compete for.
    term: String,
    /// The last note that is not of that term.
    inherited: Note,
    /// A holder that leaves no note, such as an older release, may have handled more than it says.
    saw_a_stranger: bool,
    /// What we have last written, or are yet to.
    marks: Note,
    /// By the id of the watch.
    witnesses: Vec<(String, Arc<Mutex<Witness>>)>,
    /// There are none until the term's own watches have started.
    intakes: Vec<Arc<Intake<K>>>,
}

pub(super) fn start<K: Send + Sync + 'static>(
    plan: Plan<K>,
    lease: LeaseSettings,
) -> Result<Handling> {
    let (term, inherited, saw_a_stranger, marks, witnesses, intakes) = Default::default();
    let sources = Sources { term, inherited, saw_a_stranger, marks, witnesses, intakes };
    let progress = Arc::new(Progress(Mutex::new(sources)));
    let election = Election::with_handover(&plan.specs[0].client, lease, Some(progress.clone()));
    #[cfg(feature = "metrics")]
    let seats = election.seats.clone();
    let controls = Controls::default();
    let replica = Replica {
        plan,
        controls: controls.clone(),
        election,
        progress,
        memory: Arc::default(),
        doubt: None,
    };
    let standbys = replica.stand_by()?;
    #[cfg_attr(not(feature = "metrics"), expect(unused_mut))]
    let mut handling = Handling::spawn(controls, replica.run(standbys));
    #[cfg(feature = "metrics")]
    {
        handling.seats = seats;
    }
    Ok(handling)
}

impl<K: Send + Sync + 'static> Replica<K> {
    fn stand_by(&self) -> Result<Vec<Standby>> {
        let standbys: Vec<_> = self.plan.specs.iter().map(Standby::start).collect::<Result<_>>()?;
        let witnesses = standbys.iter().map(|it| (it.monitor.id().into(), it.witness.clone()));
        self.progress.0.lock().begin_standby(witnesses.collect());
        self.announce(&standbys, None);
        Ok(standbys)
    }

    fn announce(&self, standbys: &[Standby], tenure: Option<Tenure>) {
        let monitors = standbys.iter().map(|standby| standby.monitor.clone()).collect();
        self.controls.role.send_replace(Role { monitors, tenure, backlog: None });
    }

    async fn run(mut self, mut standbys: Vec<Standby>) -> Result<()> {
        let orders = self.controls.orders.clone();
        loop {
            let views = Views::new(standbys.iter().map(|standby| &standby.monitor));
            let term = tokio::select! {
                biased;
                () = orders.given() => break self.leave_to_the_leader().await,
                ended = standby::ended(&standbys) => break ended,
                term = self.election.campaign_while(&views) => Arc::new(term?),
            };
            let outcome = self.lead(&term, standbys, &views).await;
            let is_over = term.is_held() || orders.is_given() || outcome.is_err();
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
        let (tenure, orders) = (Tenure { term: Some(term.clone()) }, self.controls.orders.clone());
        self.announce(&standbys, Some(tenure.clone()));
        let watches = tokio::select! {
            biased;
            () = orders.given() => return self.judge_leftovers(),
            ended = standby::ended(&standbys) => return ended,
            () = term.end_when_stale(views) => return Ok(()),
            watches = term.run(self.take_over(&standbys)) => watches,
        };
        let Some(watches) = watches.transpose()? else { return Ok(()) };
        let session = self.plan.start(watches, &self.controls, Some(tenure));
        let intakes = session.intakes();
        let views = Views::new(intakes.iter().map(|intake| &intake.monitor));
        self.progress.0.lock().begin_session(intakes);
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
        let (term, inherited) = {
            let sources = self.progress.0.lock();
            let mut inherited = sources.inherited.clone();
            if sources.saw_a_stranger {
                // No checkpoint is then that of the term before.
                inherited.term.clear();
            }
            (sources.term.clone(), inherited)
        };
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
                Err(error) if is_locked(&error) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::warn!(target: LOG_TARGET, "{error}; waiting for the last leader to let go");
                    }
                    sleep(LOCK_RETRY).await;
                }
                opened => return Ok(opened?.unwrap_or_else(|| self.memory.clone())),
            }
        }
    }

    /// A standby can drain nothing, but it can tell whether the leader has done what it has seen.
    async fn leave_to_the_leader(&self) -> Result<()> {
        let orders = &self.controls.orders;
        let look_until_done = async {
            while self.judge_leftovers().is_err() && !orders.finish.is_cancelled() {
                sleep(LOOK_INTERVAL).await;
                let _ = self.election.look().await;
            }
        };
        orders.cancel.run_until_cancelled(timeout(LEADERS_LAG, look_until_done)).await;
        self.judge_leftovers()
    }

    fn judge_leftovers(&self) -> Result<()> {
        let undone = self.progress.0.lock().undone(self.plan.changes_only);
        if undone == 0 || !self.controls.orders.drain.is_cancelled() {
            return Ok(());
        }
        let message =
            format!("no leader has told of handling {undone} event(s); the next gets them");
        Err(Error::new(ErrorKind::Unfinished, message))
    }
}

impl<K> Sources<K> {
    fn begin_standby(&mut self, witnesses: Vec<(String, Arc<Mutex<Witness>>)>) {
        // If the Lease is deleted, our own last note is the latest that there is.
        if !self.marks.term.is_empty() {
            self.inherited = self.note();
        }
        (self.term, self.saw_a_stranger) = (format!("{:016x}", fastrand::u64(..)), false);
        (self.marks, self.witnesses, self.intakes) = (Note::default(), witnesses, Vec::new());
    }

    fn begin_session(&mut self, intakes: Vec<Arc<Intake<K>>>) {
        self.note();
        (self.witnesses, self.intakes) = (Vec::new(), intakes);
    }

    /// A watch keeps its last mark until it has a better one.
    fn note(&mut self) -> Note {
        self.marks.term.clone_from(&self.term);
        for (id, witness) in &self.witnesses {
            let mark = self.inherited.marks.get(id).cloned();
            self.marks
                .marks
                .insert(id.clone(), mark.unwrap_or_else(|| witness.lock().initial_mark()));
        }
        for intake in &self.intakes {
            if let Some(mark) = Mark::of(&intake.ledger(), BYTES_FOR_UNDONE / self.intakes.len()) {
                self.marks.marks.insert(intake.monitor.id().into(), mark);
            }
        }
        self.marks.clone()
    }

    /// How many of the changes that the standby has seen the last note leaves open.
    fn undone(&self, changes_only: bool) -> usize {
        let each = self.witnesses.iter().map(|(id, witness)| {
            let witness = witness.lock();
            let mark =
                self.inherited.marks.get(id).cloned().unwrap_or_else(|| witness.initial_mark());
            let inheritance = witness.inheritance(&mark, None);
            let owes_all = mark.initial && !changes_only;
            let changed = inheritance.objects.iter().filter(|(_, verb)| owes_all || verb.is_some());
            inheritance.deletions.len() + changed.count()
        });
        each.sum()
    }
}

impl<K: Send + Sync> Handover for Progress<K> {
    fn key(&self) -> &'static str {
        ANNOTATION
    }

    fn saw(&self, note: &str, holder: Option<&str>) {
        let mut sources = self.0.lock();
        let note = serde_json::from_str::<Note>(note).ok();
        let author = note.as_ref().map(|note| &*note.holder);
        sources.saw_a_stranger |= holder.is_some() && holder != author;
        let Some(note) = note.filter(|note| note.term != sources.term) else { return };
        for (id, witness) in &sources.witnesses {
            if let Some(mark) = note.marks.get(id) {
                witness.lock().forget_done(mark);
            }
        }
        sources.inherited = note;
    }

    fn note(&self, holder: &str) -> String {
        serde_json::json!(Note { holder: holder.into(), ..self.0.lock().note() }).to_string()
    }
}
