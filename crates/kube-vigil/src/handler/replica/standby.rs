//! The watches of a replica that does not lead. They fetch only metadata.

use std::{future::pending, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::select_all, stream};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    annotation::{Annotation, Mark, Scope},
    history::{History, Inheritance},
    tracks::{Track, Tracks},
};
use crate::{
    ErrorKind, Monitor, Result, State, engine::WatchSpec, lease::Views,
    selection::namespaces::Namespaces,
};

/// How long a takeover waits for one of several namespaces, and for how many at once.
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(10);
const MOST_AT_ONCE: usize = 64;

/// Dropping it closes its watch.
pub(super) struct Standby {
    spec: WatchSpec,
    pub(super) monitor: Monitor,
    pub(super) tracks: Tracks,
}

/// What the last leader has left in one watch.
pub(super) struct Legacy {
    /// Empty for a query with one watch.
    pub(super) namespace: String,
    pub(super) has_left: bool,
    /// No leader may have handled the objects that have not changed.
    pub(super) is_initial: bool,
    pub(super) inheritance: Inheritance,
    /// Why deletions may be missing from that, if they may.
    pub(super) doubt: Option<String>,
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
        let (monitor, tracks) = (engine.monitor().clone(), Tracks::new(engine.monitor(), scope));
        engine.start(tracks.clone());
        Ok(Self { spec, monitor, tracks })
    }

    /// A watch of one namespace, or the query's only one, that gives the changes after this version.
    fn replay(&self, namespace: &str, version: &str) -> Result<(Self, Track)> {
        let mut spec = WatchSpec { selection: self.spec.selection.widened(), ..self.spec.clone() };
        if !namespace.is_empty() {
            spec.selection.set_namespace(namespace)?;
        }
        (spec.options.from_version, spec.options.relist_if_expired) = (Some(version.into()), false);
        let engine = spec.engine()?;
        let monitor = engine.monitor().clone();
        let tracks = Tracks::new(&monitor, Scope::default());
        let track = tracks.start_with(History::starting_at(version));
        engine.start(tracks.clone());
        Ok((Self { spec, monitor, tracks }, track))
    }

    pub(super) async fn inherit(&self, inherited: &Annotation) -> Result<Vec<Legacy>> {
        Views::new(&self.monitor.roster()).catch_up().await?;
        let tracks = self.tracks.all();
        let mut legacies =
            self.legacies_of_unknown_namespaces(inherited, |it| tracks.contains_key(it));
        let each: Vec<_> =
            tracks.into_iter().map(|(name, track)| self.legacy(name, track, inherited)).collect();
        legacies.extend(stream::iter(each).buffered(MOST_AT_ONCE).try_collect::<Vec<_>>().await?);
        Ok(legacies)
    }

    /// These left before we began. Where a list names them, it is the query that has changed.
    fn legacies_of_unknown_namespaces(
        &self,
        inherited: &Annotation,
        is_known: impl Fn(&str) -> bool,
    ) -> Vec<Legacy> {
        let is_fixed = matches!(self.spec.selection.namespaces, Some(Namespaces::Fixed(_)));
        let whole = inherited.marks.get(self.monitor.id()).filter(|_| !is_fixed);
        let marks = whole.into_iter().flat_map(|whole| &whole.namespaces);
        let legacy = |(namespace, mark): (&String, &Mark)| Legacy {
            namespace: namespace.clone(),
            has_left: true,
            is_initial: false,
            inheritance: History::default().inheritance(mark, None),
            doubt: Some(format!("the namespace {namespace} left before this replica watched it")),
        };
        marks.filter(|(namespace, _)| !is_known(namespace)).map(legacy).collect()
    }

    async fn legacy(
        &self,
        namespace: String,
        track: Track,
        inherited: &Annotation,
    ) -> Result<Legacy> {
        let mark = || self.tracks.start_in(&namespace, &track, inherited);
        let whole = inherited.marks.get(self.monitor.id());
        let was_handled = whole.is_some_and(|it| it.namespaces.contains_key(&namespace));
        let work = self.catch_up(&namespace, track.watch.as_ref(), &track.history, mark);
        let caught_up = match &track.watch {
            Some(watch) if watch.is_member() => unless_held_back(watch, work).await,
            Some(_) => Some(Ok(work.await?)),
            None if was_handled => timeout(NAMESPACE_PATIENCE, work).await.ok(),
            None => None,
        };
        let has_left = !track.watch.as_ref().is_some_and(|watch| self.monitor.has(watch));
        let (inheritance, doubt) = caught_up.and_then(Result::ok).unwrap_or_else(|| {
            let (mark, history) = (mark().unwrap_or_default(), track.history.lock());
            let is_whole = has_left && history.has_all_deletions_since(&mark);
            let doubt = (was_handled && !is_whole).then(|| "it cannot be watched".to_owned());
            (history.inheritance(&mark, None), doubt)
        });
        let doubt = doubt.map(|why| match &*namespace {
            "" => why,
            _ => format!("in the namespace {namespace}, {why}"),
        });
        let is_initial = mark().is_none_or(|it| it.initial);
        Ok(Legacy { namespace: namespace.clone(), has_left, is_initial, inheritance, doubt })
    }

    /// What the last leader has left, and why deletions may be missing from that, if they may. A
    /// namespace that has left has no watch.
    async fn catch_up(
        &self,
        namespace: &str,
        watch: Option<&Monitor>,
        history: &Mutex<History>,
        mark: impl Fn() -> Option<Mark>,
    ) -> Result<(Inheritance, Option<String>)> {
        Views::new(watch).catch_up().await?;
        let mark = {
            let (mark, history) = (mark(), history.lock());
            let Some(mark) = mark else {
                return Ok((history.inheritance(&history.initial_mark(), None), None));
            };
            if watch.is_some() && history.is_behind(&mark) {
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
        let (replay, track) = self.replay(namespace, &mark.deletions)?;
        let replayed = Views::new([&replay.monitor]).catch_up().await;
        Views::new(watch).catch_up().await?;
        let (history, replay) = (history.lock(), track.history.lock());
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

/// One of several namespaces must not keep the others from their new leader.
async fn unless_held_back<T>(watch: &Monitor, work: impl Future<Output = T>) -> Option<T> {
    let held_back = watch.until(|it| it.state == State::Stale || watch.cannot_sync().is_some());
    tokio::select! {
        outcome = timeout(NAMESPACE_PATIENCE, work) => outcome.ok(),
        _ = held_back => None,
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

impl Drop for Standby {
    fn drop(&mut self) {
        self.monitor.close();
    }
}
