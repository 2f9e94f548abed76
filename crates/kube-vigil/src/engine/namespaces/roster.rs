//! Follows the namespaces that a label selector matches.

use std::{collections::BTreeSet, sync::Arc};

use super::Supervisor;
use crate::{
    ApiKind, Error,
    clock::Instant,
    engine::{Change, Delivery, Options, Sink, Verb, WatchSpec},
    object::Incoming,
    selection::{Selection, labels::LabelSelector, namespaces::Follower},
};

/// The watch of Namespace objects, with the limits of the query that it serves.
pub(super) fn spec(query: &WatchSpec, selector: &LabelSelector) -> WatchSpec {
    let mut selection = Selection::new(ApiKind::cluster_scoped("v1", "Namespace", "namespaces"));
    selection.labels = selector.clone();
    let mut options = Options { metadata_only: true, as_table: false, ..query.options.clone() };
    options.settings.awaits_kind = false;
    WatchSpec { client: query.client.clone(), selection, options }
}

/// A namespace that is being deleted stays, because its objects' finalizers have yet to run.
pub(super) struct RosterSink {
    supervisor: Arc<Supervisor>,
    names: BTreeSet<String>,
    /// These are gone, and leave with the next proof. We may be replaying history in which one is
    /// made again, and its own watch may have delivered the new objects already.
    deleted: BTreeSet<String>,
    has_news: bool,
    /// A list deletes and adds a namespace that was made again, whose own watch can go on.
    is_listing: bool,
}

impl RosterSink {
    pub(super) fn new(supervisor: Arc<Supervisor>) -> Self {
        Self {
            supervisor,
            names: BTreeSet::new(),
            deleted: BTreeSet::new(),
            has_news: true,
            is_listing: true,
        }
    }

    fn take(&mut self, Change { verb, id, body }: Change<Incoming<'_>>) {
        let name = id.name().to_owned();
        if !matches!(verb, Verb::Deleted { .. }) {
            self.deleted.remove(&name);
            self.has_news |= self.names.insert(name);
        } else if body.is_some_and(|last| last.to_object::<()>().is_being_deleted()) {
            self.deleted.insert(name);
            if let Some(roster) = self.supervisor.monitor.roster() {
                roster.ask_for_proof(Instant::now());
            }
        } else {
            self.has_news |= self.names.remove(&name);
        }
    }
}

impl Sink for RosterSink {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Change(change) => self.take(change),
            Delivery::Claimed { .. } => {
                for name in std::mem::take(&mut self.deleted) {
                    self.has_news |= self.names.remove(&name);
                }
                self.flush();
            }
            Delivery::ListStarted => self.is_listing = true,
            Delivery::ListEnded => {
                self.is_listing = false;
                self.flush();
            }
            // The names must be in force before a proof of them is published.
            _ => self.flush(),
        }
    }

    fn flush(&mut self) {
        if !self.is_listing && std::mem::take(&mut self.has_news) {
            self.supervisor.follow(&self.names);
        }
    }

    fn end(&mut self, error: Option<Error>) {
        self.supervisor.end(error.map(|error| error.context("cannot follow the namespaces")));
    }
}
