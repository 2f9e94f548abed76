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
    ErrorKind, Monitor, Result, State,
    engine::WatchSpec,
    handler::backlog::{RecordKey, key},
    lease::Views,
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
    /// The namespace is still ours, and could not be watched up to now. So we may lack objects.
    pub(super) is_held_back: bool,
    /// No leader may have handled the objects that have not changed.
    pub(super) is_initial: bool,
    /// The objects that no checkpoint vouches for. Their namespace may have left and come back under
    /// another leader, which no version shows.
    pub(super) anew: Vec<RecordKey>,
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
        let is_fixed = matches!(spec.selection.namespaces, Some(Namespaces::Fixed(_)));
        let monitor = engine.monitor().clone();
        let tracks = Tracks::new(&monitor, scope, is_fixed);
        engine.start(tracks.clone());
        Ok(Self { spec, monitor, tracks })
    }

    /// The query in one namespace, or as it is if that is empty.
    fn spec_for(&self, namespace: &str) -> Result<WatchSpec> {
        let mut spec = WatchSpec { selection: self.spec.selection.widened(), ..self.spec.clone() };
        if !namespace.is_empty() {
            spec.selection.set_namespace(namespace)?;
        }
        Ok(spec)
    }

    /// A further watch with this history.
    fn beside(spec: WatchSpec, history: History) -> Result<(Self, Track)> {
        let engine = spec.engine()?;
        let monitor = engine.monitor().clone();
        let tracks = Tracks::new(&monitor, Scope::default(), false);
        let track = tracks.start_with(history);
        engine.start(tracks.clone());
        Ok((Self { spec, monitor, tracks }, track))
    }

    pub(super) async fn inherit(&self, inherited: &Annotation) -> Result<Vec<Legacy>> {
        Views::new(&self.monitor.roster()).catch_up().await?;
        let tracks = self.tracks.with_those_that_left_unseen(inherited).into_iter();
        let each: Vec<_> = tracks.map(|(name, it)| self.legacy(name, it, inherited)).collect();
        stream::iter(each).buffered(MOST_AT_ONCE).try_collect().await
    }

    async fn legacy(
        &self,
        namespace: String,
        track: Track,
        inherited: &Annotation,
    ) -> Result<Legacy> {
        let mark = || self.tracks.start_in(&namespace, &track, inherited);
        let mut caught_up = None;
        if let Some(watch) = &track.watch {
            let work = self.catch_up(&namespace, watch, &track.history, mark);
            caught_up = if watch.is_member() {
                unless_held_back(watch, work).await
            } else {
                Some(work.await?)
            };
        }
        let has_left = !track.watch.as_ref().is_some_and(|watch| self.monitor.has(watch));
        let is_held_back = caught_up.is_none() && !has_left;
        let (inheritance, doubt) = match caught_up {
            Some(caught_up) => caught_up,
            None => {
                let whole = inherited.marks.get(self.monitor.id());
                let was_handled = whole.is_some_and(|it| it.namespaces.contains_key(&namespace));
                let mark = mark().unwrap_or_default();
                let is_whole =
                    mark.left || has_left && track.history.lock().has_all_deletions_since(&mark);
                let so_far = track.history.lock().inheritance(&mark, None);
                if was_handled && !is_whole {
                    self.afresh(&namespace, mark, so_far).await
                } else {
                    (so_far, None)
                }
            }
        };
        let doubt = doubt.map(|why| match &*namespace {
            "" => why,
            _ => format!("in the namespace {namespace}, {why}"),
        });
        let mark = mark();
        let is_initial = mark.as_ref().is_none_or(|it| it.initial);
        let own_mark = mark.filter(|_| !namespace.is_empty());
        let objects = inheritance.objects.iter().map(|(id, _)| id);
        let anew = objects.filter(|id| own_mark.as_ref().is_some_and(|it| it.has_yet_to_add(id)));
        let anew = anew.map(key).collect();
        Ok(Legacy { namespace, has_left, is_held_back, is_initial, anew, inheritance, doubt })
    }

    /// Our own watch of the namespace has ended, or is in a backoff, and a new one may well work.
    async fn afresh(
        &self,
        namespace: &str,
        mark: Mark,
        mut so_far: Inheritance,
    ) -> (Inheritance, Option<String>) {
        let work = async {
            let spec = self.spec_for(namespace).ok()?;
            let (standby, track) = Self::beside(spec, History::default()).ok()?;
            let work =
                self.catch_up(namespace, &standby.monitor, &track.history, || Some(mark.clone()));
            unless_held_back(&standby.monitor, work).await
        };
        let Some((fresh, doubt)) = work.await else {
            return (so_far, Some("it cannot be watched".into()));
        };
        so_far.objects.clear();
        so_far.extend(fresh);
        (so_far, doubt)
    }

    /// What the last leader has left, and why deletions may be missing from that, if they may.
    async fn catch_up(
        &self,
        namespace: &str,
        watch: &Monitor,
        history: &Mutex<History>,
        mark: impl Fn() -> Option<Mark>,
    ) -> Result<(Inheritance, Option<String>)> {
        Views::new([watch]).catch_up().await?;
        let mark = {
            let (mark, history) = (mark(), history.lock());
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
        let mut spec = self.spec_for(namespace)?;
        (spec.options.from_version, spec.options.relist_if_expired) =
            (Some(mark.deletions.clone()), false);
        let (replay, track) = Self::beside(spec, History::starting_at(&mark.deletions))?;
        let replayed = Views::new([&replay.monitor]).catch_up().await;
        Views::new([watch]).catch_up().await?;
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
async fn unless_held_back<T>(watch: &Monitor, work: impl Future<Output = Result<T>>) -> Option<T> {
    let held_back = watch.until(|it| it.state == State::Stale || watch.cannot_sync().is_some());
    tokio::select! {
        outcome = timeout(NAMESPACE_PATIENCE, work) => outcome.ok()?.ok(),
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
