//! The watches of a replica that does not lead. They fetch only metadata.

use std::{future::pending, sync::Arc};

use futures_util::future::select_all;
use parking_lot::Mutex;

use super::{
    annotation::{Mark, Scope},
    history::{History, Inheritance},
};
use crate::{
    Error, ErrorKind, Monitor, Result,
    engine::{Delivery, Engine, Sink, WatchSpec},
    error::invalid,
    lease::Views,
};

/// Dropping it closes its watch.
pub(super) struct Standby {
    spec: WatchSpec,
    pub(super) monitor: Monitor,
    pub(super) history: Arc<Mutex<History>>,
}

struct Feed {
    history: Arc<Mutex<History>>,
    is_synced: bool,
}

impl Standby {
    pub(super) fn start(spec: &WatchSpec) -> Result<Self> {
        // A leader's mark is one version for each query, and each namespace would have its own.
        if spec.selection.namespaces.is_some() {
            return Err(invalid("a handler with ").then_option(
                "leader_elect",
                " takes one namespace or all, since a takeover could miss deletions in several",
            ));
        }
        let mut spec = spec.clone();
        (spec.options.metadata_only, spec.options.as_table) = (true, false);
        // A handler is given what comes, and promises no age.
        spec.options.accepts_unproven = true;
        let engine = spec.engine()?;
        let (resource, namespace) = engine.monitor().subject();
        let scope = Scope(resource.into(), namespace.map(Into::into), spec.selection.name.clone());
        Ok(Self::watch(spec, engine, History::new(scope)))
    }

    fn watch(spec: WatchSpec, engine: Engine, history: History) -> Self {
        let (monitor, history) = (engine.monitor().clone(), Arc::new(Mutex::new(history)));
        engine.start(Feed { history: history.clone(), is_synced: false });
        Self { spec, monitor, history }
    }

    /// What the last leader has left, and why deletions may be missing from that, if they may.
    pub(super) async fn inherit(
        &self,
        mark: Option<Mark>,
    ) -> Result<(Inheritance, Option<String>)> {
        Views::new([&self.monitor]).catch_up().await?;
        let mark = {
            let history = self.history.lock();
            let Some(mark) = mark else {
                return Ok((history.inheritance(&history.initial_mark(), None), None));
            };
            if history.is_behind(&mark) {
                let doubt = format!("the server has gone back from version {}", mark.deletions);
                let mark = Mark { version: String::new(), deletions: String::new(), ..mark };
                return Ok((history.inheritance(&mark, None), Some(doubt)));
            }
            if history.has_all_deletions_since(&mark) {
                return Ok((history.inheritance(&mark, None), None));
            }
            mark
        };
        // We began, or had to list again, after the mark. The server may still have what we missed.
        let mut spec = self.spec.clone();
        (spec.options.from_version, spec.options.relist_if_expired) =
            (Some(mark.deletions.clone()), false);
        let engine = spec.engine()?;
        let replay = Self::watch(spec, engine, History::starting_at(&mark.deletions));
        let replayed = Views::new([&replay.monitor]).catch_up().await;
        Views::new([&self.monitor]).catch_up().await?;
        let (history, replay) = (self.history.lock(), replay.history.lock());
        let doubt = match replayed {
            Err(error) if error.kind() != ErrorKind::VersionExpired => Some(error.to_string()),
            // A replay that had to list has compared with the state at the mark, and so has missed
            // only the objects that came and went since.
            Ok(()) if mark.last || replay.has_all_deletions_since(&mark) => None,
            _ => Some(format!("the server has forgotten what followed version {}", mark.deletions)),
        };
        Ok((history.inheritance(&mark, Some(&replay)), doubt))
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
        let mut history = self.history.lock();
        match delivery {
            Delivery::Change(change) => history.saw(change.verb, change.id),
            Delivery::ListStarted if self.is_synced => history.list_started(),
            Delivery::Reached(version) => history.reached(version),
            Delivery::Claimed { version, .. } => history.proved(version),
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
