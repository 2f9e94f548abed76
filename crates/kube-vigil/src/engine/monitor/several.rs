//! What a monitor does for a query with several namespaces, and for each of their watches.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::RwLockReadGuard;

use super::{Members, Monitor, Quorum, Shared};
use crate::{Error, Notice, Result, clock::Instant, engine::source::id_of};

/// A namespace whose first list has failed this often counts as held back, whatever the cause.
const FAILURES_TO_HOLD_BACK: u32 = 3;

impl Monitor {
    /// The monitor for this query of all namespaces, once it keeps to chosen ones. Its id does not
    /// say which, so that a checkpoint outlasts a change of them.
    pub(in crate::engine) fn for_several_namespaces(&self) -> Self {
        let id = id_of(&format!("{} in chosen namespaces", self.0.id));
        let (resource, members) = (self.0.resource.clone(), Some(Default::default()));
        Self(Arc::new(Shared { id, resource, members, ..Shared::default() }), Quorum::All)
    }

    /// A monitor like `other`, which reports to this one and shares its clock and its consumer.
    pub(in crate::engine) fn adopt(&self, other: &Self) -> Self {
        let shared = Shared {
            id: other.0.id.clone(),
            resource: other.0.resource.clone(),
            namespace: other.0.namespace.clone(),
            accepts_unproven: other.accepts_unproven().into(),
            origin: self.0.origin,
            backlog_since: self.0.backlog_since.clone(),
            parent: Some(Arc::downgrade(&self.0)),
            ..Shared::default()
        };
        Self(Arc::new(shared), Quorum::All)
    }

    /// The same monitor, which goes by the namespace in the best state. So it tells whether the
    /// process can work at all.
    #[cfg(feature = "reconcile")]
    pub(crate) fn at_best(&self) -> Self {
        Self(self.0.clone(), Quorum::Best)
    }

    pub(crate) fn has_members(&self) -> bool {
        self.0.members.is_some()
    }

    #[cfg(feature = "reconcile")]
    pub(crate) fn has_member(&self, namespace: &str) -> bool {
        self.members().is_some_and(|members| members.by_namespace.contains_key(namespace))
    }

    /// Whether it is the watch of one namespace among several.
    pub(crate) fn is_member(&self) -> bool {
        self.0.parent.is_some() && self.0.namespace.is_some()
    }

    pub(crate) fn namespace(&self) -> Option<&str> {
        self.0.namespace.as_deref()
    }

    /// The watches that it speaks for, which may be just itself.
    pub(crate) fn watches(&self) -> Vec<Self> {
        self.members().map_or_else(|| vec![self.clone()], |it| it.all().cloned().collect())
    }

    /// The watch that finds the namespaces, if a selector chooses them.
    pub(crate) fn roster(&self) -> Option<Self> {
        self.members()?.roster.clone()
    }

    /// Cheaper than the whole health.
    #[cfg(feature = "cache")]
    pub(crate) fn is_synced(&self) -> bool {
        match self.members() {
            Some(members) => members.are_known && members.all().all(Self::is_underway),
            None => self.is_underway(),
        }
    }

    /// Whether the first sync is done, but for any namespaces that cannot sync.
    pub(crate) fn is_underway(&self) -> bool {
        match self.members() {
            Some(members) => members.is_underway,
            None => self.0.published.read().snapshot.synced,
        }
    }

    /// The error that keeps the first list from working, once that is more than a blip.
    pub(crate) fn cannot_sync(&self) -> Option<Error> {
        let published = self.0.published.read();
        let (failures, is_synced) = (published.snapshot.failures, published.snapshot.synced);
        let error = published.last_error.as_ref().filter(|_| failures > 0 && !is_synced)?;
        (failures >= FAILURES_TO_HOLD_BACK || !error.is_transient()).then(|| error.clone())
    }

    pub(super) fn is_running(&self) -> bool {
        !self.is_closing() && !self.0.published.read().ended
    }

    pub(super) fn members(&self) -> Option<RwLockReadGuard<'_, Members>> {
        Some(self.0.members.as_ref()?.read())
    }

    pub(super) fn parent(&self) -> Option<Self> {
        Some(Self(self.0.parent.as_ref()?.upgrade()?, Quorum::All))
    }

    pub(in crate::engine) fn edit_members(&self, edit: impl FnOnce(&mut Members)) {
        if let Some(members) = &self.0.members {
            edit(&mut members.write());
            self.0.on_publish.notify_waiters();
        }
    }

    pub(in crate::engine) fn add_member(&self, namespace: &str, watch: &Self) {
        self.edit_members(|members| {
            _ = members.by_namespace.insert(namespace.into(), watch.clone())
        });
    }

    pub(in crate::engine) fn remove_member(&self, namespace: &str) {
        self.edit_members(|members| {
            if let Some(watch) = members.by_namespace.remove(namespace) {
                members.past_counters.add(watch.health().counters);
            }
        });
        self.note_staleness(namespace, false);
    }

    /// Has the parent's notices tell that this namespace cannot sync, or has synced after all.
    pub(in crate::engine) fn tell_if_held_back(&self, is_held_back: bool) {
        if let Some(parent) = self.parent() {
            parent.hear(self, if is_held_back { Notice::Stale } else { Notice::Live });
        }
    }

    /// Takes a notice of one of its watches.
    pub(super) fn hear(&self, watch: &Self, notice: Notice) {
        if !self.is_running() || !self.has(watch) {
            return;
        }
        let name = watch.namespace().unwrap_or_default();
        match notice {
            Notice::Stale if self.note_staleness(name, true) && watch.is_member() => {
                let (namespace, health) = (name.into(), watch.health().to_string());
                self.announce(Notice::HeldBack { namespace, health });
            }
            Notice::Live => _ = self.note_staleness(name, false),
            notice => {
                if let Some(notice) = notice.passed_on(watch.namespace()) {
                    self.0.broadcast.lock().tell(notice);
                }
            }
        }
    }

    /// Tells whether that is news. The lock keeps `Stale` and `Live` in the order of their causes.
    fn note_staleness(&self, name: &str, is_stale: bool) -> bool {
        let Some(members) = &self.0.members else { return false };
        let told = &mut members.write().told_stale;
        let is_news = if is_stale { told.insert(name.into()) } else { told.remove(name) };
        if is_news && told.len() == usize::from(is_stale) {
            self.0.broadcast.lock().tell(if is_stale { Notice::Stale } else { Notice::Live });
        }
        is_news
    }

    /// Whether that watch is still one of ours.
    pub(crate) fn has(&self, watch: &Self) -> bool {
        self.members().is_none_or(|members| match watch.namespace() {
            Some(namespace) => members.by_namespace.get(namespace).is_some_and(|it| it.is(watch)),
            None => true,
        })
    }

    /// The roster goes first, since it may bring further namespaces.
    pub(super) async fn catch_up_members(
        &self,
        instant: Instant,
        deadline: Duration,
    ) -> Result<()> {
        let started = Instant::now();
        self.ask_for_proof_within(instant, deadline);
        let catch_up = async |watch: Self| match watch
            .catch_up_alone(instant, deadline.saturating_sub(started.elapsed()))
            .await
        {
            Err(_) if !self.has(&watch) => Ok(()),
            outcome => outcome,
        };
        let mut outcome = try_join_all(self.roster().map(catch_up)).await;
        while outcome.is_ok() {
            let watches = self.watches();
            outcome = try_join_all(watches.iter().cloned().map(catch_up)).await;
            // One that has left may have joined again, with a new watch.
            if watches.iter().all(|watch| self.has(watch)) {
                break;
            }
        }
        if self.is_running() { outcome.map(drop) } else { Err(self.why_ended()) }
    }
}
