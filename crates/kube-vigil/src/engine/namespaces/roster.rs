//! Follows the namespaces that a label selector matches.

use std::{collections::BTreeSet, sync::Arc};

use super::Supervisor;
use crate::{
    ApiKind, Error,
    engine::{Delivery, Options, Sink, Verb, WatchSpec},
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
    has_news: bool,
    /// A list deletes and adds a namespace that was made again, whose own watch can go on.
    is_listing: bool,
}

impl RosterSink {
    pub(super) fn new(supervisor: Arc<Supervisor>) -> Self {
        Self { supervisor, names: BTreeSet::new(), has_news: true, is_listing: true }
    }
}

impl Sink for RosterSink {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Change(change) => {
                self.has_news |= match change.verb {
                    Verb::Deleted { .. } => self.names.remove(change.id.name()),
                    _ => self.names.insert(change.id.name().into()),
                };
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
