//! The watches of a replica that does not lead. They fetch only metadata.

use std::{future::pending, sync::Arc};

use futures_util::future::select_all;
use parking_lot::Mutex;

use super::{
    note::{Mark, Scope},
    witness::{Inheritance, Witness},
};
use crate::{
    Error, ErrorKind, Monitor, Result,
    engine::{Delivery, Engine, Sink, WatchSpec},
    lease::Views,
};

/// Dropping it closes its watch.
pub(super) struct Standby {
    spec: WatchSpec,
    pub(super) monitor: Monitor,
    pub(super) witness: Arc<Mutex<Witness>>,
}

struct Feed {
    witness: Arc<Mutex<Witness>>,
    is_synced: bool,
}

impl Standby {
    pub(super) fn start(spec: &WatchSpec) -> Result<Self> {
        let mut spec = spec.clone();
        (spec.options.metadata_only, spec.options.as_table) = (true, false);
        // A handler is given what comes, and promises no age.
        spec.options.accepts_unproven = true;
        let engine = spec.engine()?;
        let (resource, namespace) = engine.monitor().subject();
        let scope = Scope(resource.into(), namespace.map(Into::into), spec.selection.name.clone());
        Ok(Self::watch(spec, engine, Witness::new(scope)))
    }

    fn watch(spec: WatchSpec, engine: Engine, witness: Witness) -> Self {
        let (monitor, witness) = (engine.monitor().clone(), Arc::new(Mutex::new(witness)));
        engine.start(Feed { witness: witness.clone(), is_synced: false });
        Self { spec, monitor, witness }
    }

    /// What the last leader has left, and why deletions may be missing from that, if they may.
    pub(super) async fn inherit(
        &self,
        mark: Option<Mark>,
    ) -> Result<(Inheritance, Option<String>)> {
        Views::new([&self.monitor]).catch_up().await?;
        let mark = {
            let witness = self.witness.lock();
            let Some(mark) = mark else {
                return Ok((witness.inheritance(&witness.initial_mark(), None), None));
            };
            if witness.is_behind(&mark) {
                let doubt = format!("the server has gone back from version {}", mark.deletions);
                let mark = Mark { version: String::new(), deletions: String::new(), ..mark };
                return Ok((witness.inheritance(&mark, None), Some(doubt)));
            }
            if witness.has_all_deletions_since(&mark) {
                return Ok((witness.inheritance(&mark, None), None));
            }
            mark
        };
        // We began, or had to list again, after the mark. The server may still have what we missed.
        let mut spec = self.spec.clone();
        (spec.options.from_version, spec.options.relist_if_expired) =
            (Some(mark.deletions.clone()), false);
        let engine = spec.engine()?;
        let replay = Self::watch(spec, engine, Witness::starting_at(&mark.deletions));
        let replayed = Views::new([&replay.monitor]).catch_up().await;
        Views::new([&self.monitor]).catch_up().await?;
        let (witness, replay) = (self.witness.lock(), replay.witness.lock());
        let doubt = match replayed {
            Err(error) if error.kind() != ErrorKind::VersionExpired => Some(error.to_string()),
            // A replay that had to list has compared with the state at the mark, and so has missed
            // only the objects that came and went since.
            Ok(()) if mark.last || replay.has_all_deletions_since(&mark) => None,
            _ => Some(format!("the server has forgotten what followed version {}", mark.deletions)),
        };
        Ok((witness.inheritance(&mark, Some(&replay)), doubt))
    }
}

/// Completes when one of the watches ends. That is no error if the user has closed it.
pub(super) async fn ended(standbys: &[Standby]) -> Result<()> {
    let ends = standbys.iter().map(|standby| Box::pin(standby.monitor.until(|_| false)));
    match select_all(ends).await.0 {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
        Err(error) => Err(error),
        Ok(_) => pending().await,
    }
}

impl Sink for Feed {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        let mut witness = self.witness.lock();
        match delivery {
            Delivery::Change(change) => witness.saw(change.verb, change.id),
            Delivery::ListStarted if self.is_synced => witness.list_started(),
            Delivery::Reached(version) => witness.reached(version),
            Delivery::Claimed { version, .. } => witness.proved(version),
            Delivery::Synced => self.is_synced = true,
            _ => {}
        }
    }

    fn end(&mut self, _: Option<Error>) {}
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.monitor.close();
    }
}
