//! Starts a handler's watches from what its checkpoint holds.

use std::{collections::HashSet, sync::Arc};

use kube_vigil_proto::Identity;
use tokio::sync::Notify;

use super::{
    Role,
    dispatch::{Calls, Dispatcher},
    frontier::Frontiers,
    handling::{Controls, Tenure},
    intake::Intake,
    ledger::{Ledger, Pacing},
    progress::{self, Departure, ProgressTracker},
    watch::HandledWatch,
};
use crate::{
    Result,
    checkpoint::{Journal, Record, Saved, Store},
    engine::{Engine, WatchSpec},
    error::invalid,
    queue::ChangeFilter,
};

/// All that the user has chosen.
pub(super) struct Plan<K> {
    pub(super) specs: Vec<WatchSpec>,
    pub(super) calls: Calls<K>,
    pub(super) changes_only: bool,
    pub(super) pacing: Pacing,
    pub(super) filter: Option<ChangeFilter<K>>,
    pub(super) checkpoint: Option<CheckpointTarget>,
}

/// Where progress is kept.
pub(super) enum CheckpointTarget {
    Given(Arc<dyn Store>),
    #[cfg(feature = "file-checkpoint")]
    File(std::path::PathBuf),
}

/// A watch that is ready to start.
pub(super) struct Prepared {
    engine: Engine,
    journal: Option<Journal>,
    pub(super) saved: Option<Saved>,
    pub(super) takeover: Option<Takeover>,
}

/// What a term of a Lease begins with, beside its checkpoint.
#[derive(Default)]
pub(super) struct Takeover {
    pub(super) term: String,
    /// What the handler may know of, and is gone. Oldest first.
    pub(super) deletions: Vec<Identity>,
    /// Records that the checkpoint lacks.
    pub(super) seeds: Vec<Record>,
    /// The objects that have the name of one of those deletions now.
    pub(super) successors: Vec<Record>,
    /// Of several namespaces, those that have left since the last term.
    pub(super) departed: Vec<String>,
}

impl<K: Send + Sync + 'static> Plan<K> {
    pub(super) async fn open_checkpoint(&self) -> Result<Option<Arc<dyn Store>>> {
        Ok(match &self.checkpoint {
            None => None,
            Some(CheckpointTarget::Given(store)) => Some(store.clone()),
            #[cfg(feature = "file-checkpoint")]
            Some(CheckpointTarget::File(path)) => {
                let queries = self.specs.iter().map(crate::checkpoint::describe);
                let queries = queries.collect::<Result<_>>()?;
                let file = crate::FileCheckpoint::open_for_queries(path.clone(), queries).await?;
                Some(Arc::new(file))
            }
        })
    }

    pub(super) async fn prepare(&self, store: Option<Arc<dyn Store>>) -> Result<Vec<Prepared>> {
        let (mut watches, mut ids) = (Vec::new(), HashSet::new());
        for spec in &self.specs {
            let engine = spec.engine()?;
            let (mut journal, mut saved) = (None, None);
            if let Some(store) = &store {
                let id = engine.monitor().id();
                if !ids.insert(id.to_owned()) {
                    return Err(invalid(format!("the handler has the same query twice: {spec:?}")));
                }
                (journal, saved) = Some(Journal::load(store.clone(), spec, id).await?).unzip();
            }
            watches.push(Prepared { engine, journal, saved, takeover: None });
        }
        Ok(watches)
    }

    /// Nothing is handled until the dispatcher runs.
    pub(super) fn start(
        &self,
        watches: Vec<Prepared>,
        controls: &Controls,
        tenure: Tenure,
    ) -> Dispatcher<K> {
        let wakeup = Arc::new(Notify::new());
        let each = watches.into_iter().map(|watch| self.open(watch, &wakeup));
        let (watches, engines): (Vec<_>, Vec<_>) = each.unzip();
        let intakes: Vec<_> = watches.iter().map(|it| it.intake.clone()).collect();
        let monitors = intakes.iter().map(|intake| intake.monitor.clone()).collect();
        let counted = intakes.clone();
        let backlog = move || counted.iter().map(|it| it.ledger().tracker.outstanding()).sum();
        let role =
            Role { monitors, tenure: Some(tenure.clone()), backlog: Some(Arc::new(backlog)) };
        controls.role.send_replace(role);
        for (engine, intake) in engines.into_iter().zip(intakes) {
            engine.start(intake);
        }
        Dispatcher::new(watches, wakeup, self.calls.clone(), controls.signals.clone(), tenure)
    }

    fn open(&self, watch: Prepared, wakeup: &Arc<Notify>) -> (HandledWatch<K>, Engine) {
        let Prepared { mut engine, journal, saved, takeover } = watch;
        let monitor = engine.monitor().clone();
        // A term knows what it begins with, so it has no initial state to skip.
        let is_restored =
            takeover.is_some() || saved.as_ref().is_some_and(|it| it.header.is_some());
        let mut tracker = ProgressTracker::new(saved.as_ref(), self.changes_only && !is_restored);
        if monitor.has_members() {
            tracker.frontiers = Frontiers::for_several_namespaces();
            tracker.departures = takeover.is_some().then(Default::default);
        }
        let mut ledger = Ledger::new(tracker, self.pacing);
        if let Some(Takeover { term, deletions, seeds, successors, departed }) = takeover {
            for namespace in departed {
                ledger.tracker.note_departure(&namespace, Departure::Over);
            }
            for id in deletions {
                ledger.inherit_deletion(id, monitor.now());
            }
            ledger.tracker.begin_term(term, seeds, successors);
        }
        let filter = self.filter.as_ref().map(ChangeFilter::renewed);
        let intake = Intake::new(ledger, filter, monitor, wakeup.clone());
        intake.report(Default::default());
        if is_restored && let Some(saved) = saved {
            let (version, verified_ago) =
                (saved.resume_version().map(Into::into), saved.verified_ago());
            engine.restore(progress::known(saved), version, verified_ago);
        }
        // A checkpoint is filed under the path, which has the API version in it.
        if journal.is_some() {
            engine.pin_api_version();
        }
        (HandledWatch::new(intake, journal, engine.closed()), engine)
    }
}
