//! What the leader writes into its Lease: how far the handler has come in each watch.
//!
//! It is JSON in one annotation, and goes with each renewal, so it costs no request:
//!
//! ```json
//! {"term": "3f..", "holder": "..", "marks": {"WATCH ID": {
//!     "resource": "pods", "version": "815", "deletions": "815",
//!     "undone": [["DELETED", "NAMESPACE", "NAME", "UID", "VERSION"]]
//! }}}
//! ```

use std::collections::BTreeMap;

use kube_vigil_proto::{
    Identity,
    version::{has_reached, precedes},
};
use serde::{Deserialize, Serialize};

use crate::{
    Monitor,
    engine::{Change, Verb},
    handler::{backlog::Body, ledger::Ledger},
};

/// For the undone changes of all watches together. A Lease is written every two seconds.
pub(super) const BYTES_FOR_UNDONE: usize = 16 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Note {
    /// A random name for the term that wrote it.
    pub(super) term: String,
    /// The Lease's `holderIdentity` in that term.
    pub(super) holder: String,
    /// By the id of the watch.
    pub(super) marks: BTreeMap<String, Mark>,
}

/// Every change up to `version` is done, but for those in `undone`. With that list, an object whose
/// handler keeps failing does not hold the version back until the server has forgotten it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Mark {
    pub(super) resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) namespace: Option<String>,
    pub(super) version: String,
    /// As `version`, for deletions alone. Only they need the server's history, and a long backlog of
    /// other changes does not hold this back.
    pub(super) deletions: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) undone: Vec<Undone>,
    /// The first leader began here, and may not have handled the objects that existed then.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) initial: bool,
    /// The leader stopped here, so no handler knows of an object that came after `deletions`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) last: bool,
}

/// The type of an event, and its object's namespace, name, UID and version.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Undone([String; 5]);

impl Note {
    pub(super) fn mark_of(&self, watch: &Monitor) -> Option<Mark> {
        self.marks.get(watch.id()).cloned()
    }

    /// Gives a watch that has no mark that of an earlier query for its objects, as after a change of
    /// selector.
    pub(super) fn adopt(&mut self, watches: &[&Monitor]) {
        let mut adopted = Vec::new();
        for watch in watches {
            let is_precursor = |(id, mark): &(&String, &Mark)| {
                mark.overlaps(watch) && watches.iter().all(|ours| ours.id() != *id)
            };
            let precursors: Vec<_> = self.marks.iter().filter(is_precursor).collect();
            if !self.marks.contains_key(watch.id())
                && let Some(mark) = precursors.iter().map(|it| it.1.clone()).reduce(Mark::joined)
            {
                adopted.extend(precursors.iter().map(|(id, _)| (*id).clone()));
                self.marks.insert(watch.id().into(), Mark { last: false, ..mark }.placed(watch));
            }
        }
        self.marks.retain(|id, _| !adopted.contains(id));
    }
}

impl Mark {
    pub(super) fn placed(self, watch: &Monitor) -> Self {
        let (resource, namespace) = watch.subject();
        Self { resource: resource.into(), namespace: namespace.map(Into::into), ..self }
    }

    /// Each version stays where it is while the changes that fit into `bytes` do not reach past the
    /// first list.
    pub(super) fn advance<B: Body>(&mut self, ledger: &Ledger<B>, bytes: usize, has_ended: bool) {
        let (deletions, others): (Vec<_>, Vec<_>) =
            ledger.waiting().partition(|(_, change)| matches!(change.verb, Verb::Deleted { .. }));
        for (waiting, are_deletions) in [(deletions, true), (others, false)] {
            let (undone, first_left_out) = fit(waiting, bytes / 2);
            let Some(version) = ledger.books.version_before(first_left_out) else { continue };
            self.undone.retain(|it| it.is_deletion() != are_deletions);
            self.undone.extend(undone);
            if are_deletions {
                self.deletions = version.into();
                self.last = has_ended && first_left_out.is_none() && ledger.books.is_at_a_version();
            } else {
                (self.version, self.initial) = (version.into(), false);
            }
        }
    }

    /// Whether the leader has handled this state of the object, or this deletion.
    pub(super) fn is_past(&self, id: &Identity, is_deletion: bool) -> bool {
        let version = if is_deletion { &self.deletions } else { &self.version };
        (is_deletion || !self.initial)
            && has_reached(version, id.version())
            && self.undone.iter().all(|undone| undone.identity().uid() != id.uid())
    }

    fn overlaps(&self, watch: &Monitor) -> bool {
        let (resource, namespace) = watch.subject();
        let namespaces = self.namespace.as_deref().zip(namespace);
        self.resource == resource && namespaces.is_none_or(|(one, other)| one == other)
    }

    /// Leaves undone all that either does.
    fn joined(mut self, other: Self) -> Self {
        for (ours, theirs) in
            [(&mut self.version, other.version), (&mut self.deletions, other.deletions)]
        {
            if precedes(&theirs, ours) {
                *ours = theirs;
            }
        }
        self.undone.extend(other.undone);
        self.initial |= other.initial;
        self
    }
}

/// The oldest changes that fit into `bytes`, and the number of the first that does not.
fn fit<B>(mut waiting: Vec<(u64, &Change<B>)>, mut bytes: usize) -> (Vec<Undone>, Option<u64>) {
    waiting.sort_unstable_by_key(|(number, _)| *number);
    let mut undone = Vec::new();
    for (number, Change { verb, id, .. }) in waiting {
        let parts = [verb.word(), id.namespace(), id.name(), id.uid(), id.version()];
        let Some(left) = bytes.checked_sub(parts.iter().map(|part| part.len() + 4).sum()) else {
            return (undone, Some(number));
        };
        bytes = left;
        undone.push(Undone(parts.map(Into::into)));
    }
    (undone, None)
}

impl Undone {
    pub(super) fn verb(&self) -> Verb {
        let verbs = [Verb::Added, Verb::Modified];
        let verb = verbs.into_iter().find(|verb| verb.word() == self.0[0]);
        verb.unwrap_or(Verb::Deleted { inferred: true })
    }

    fn is_deletion(&self) -> bool {
        matches!(self.verb(), Verb::Deleted { .. })
    }

    pub(super) fn identity(&self) -> Identity {
        let [_, namespace, name, uid, version] = &self.0;
        Identity::new(namespace, name, uid, version)
    }
}
