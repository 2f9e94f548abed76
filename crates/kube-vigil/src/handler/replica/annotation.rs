//! What the leader writes into its Lease: how far the handler has come in each watch.
//!
//! It is JSON in one annotation, and goes with each renewal, so it costs no request:
//!
//! ```json
//! {"term": "3f..", "holder": "..", "marks": {"WATCH ID": {
//!     "scope": ["pods", "NAMESPACE", null], "version": "815", "deletions": "815",
//!     "undone": [["DELETED", "NAMESPACE", "NAME", "UID", "VERSION", "SINCE"]]
//! }}}
//! ```

use std::collections::BTreeMap;

use kube_vigil_proto::{
    Identity,
    version::{has_reached, precedes},
};
use serde::{Deserialize, Serialize};

use crate::{
    engine::{Change, Verb},
    handler::{backlog::Body, ledger::Ledger, progress::ProgressTracker},
};

/// For the undone changes of all watches together. A Lease is written every two seconds.
pub(super) const BYTES_FOR_UNDONE: usize = 16 << 10;
const BYTES_FOR_FOREIGN_MARKS: usize = 32 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Annotation {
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
    pub(super) scope: Scope,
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
    /// The annotation's author has no such watch, and keeps the mark for a replica that has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) foreign: bool,
}

/// A watch's resource, and its namespace and name if it has one.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Scope(pub(super) String, pub(super) Option<String>, pub(super) Option<String>);

/// The type of an event, and its object's namespace, name, UID and version. Last comes the
/// watch's version before the event, or before the first that was merged into it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Undone([String; 6]);

impl Annotation {
    /// Where a new leader's watch goes on from. Without a mark of its own, as after a change of
    /// selector, that is where the last queries for such objects were, or where it began if that
    /// is earlier. There is none if no leader has had such objects.
    pub(super) fn start_for(&self, id: &str, initial: Mark) -> Option<Mark> {
        if let Some(own) = self.marks.get(id) {
            return Some(own.clone());
        }
        let precursors = self.marks.values().filter(|mark| mark.scope.overlaps(&initial.scope));
        let (older, latest): (Vec<_>, Vec<_>) = precursors.partition(|mark| mark.foreign);
        let precursors = if latest.is_empty() { older } else { latest };
        (!precursors.is_empty()).then(|| precursors.into_iter().fold(initial, Mark::joined))
    }

    /// The marks of other watches than ours, the latest first, for as far as there is room.
    pub(super) fn foreign_marks(&self, is_ours: impl Fn(&str) -> bool) -> BTreeMap<String, Mark> {
        let mut marks: Vec<_> = self.marks.iter().filter(|(id, _)| !is_ours(id)).collect();
        marks.sort_by_key(|(_, mark)| mark.foreign);
        let mut bytes = 0;
        let fitting = marks.into_iter().take_while(|(_, mark)| {
            bytes += serde_json::json!(mark).to_string().len();
            bytes <= BYTES_FOR_FOREIGN_MARKS
        });
        fitting.map(|(id, mark)| (id.clone(), Mark { foreign: true, ..mark.clone() })).collect()
    }
}

impl Scope {
    fn overlaps(&self, other: &Self) -> bool {
        let may_agree = |one: &Option<String>, other: &Option<String>| {
            one.is_none() || other.is_none() || one == other
        };
        self.0 == other.0 && may_agree(&self.1, &other.1) && may_agree(&self.2, &other.2)
    }
}

impl Mark {
    /// Each version stays where it is while the changes that fit into `bytes` do not reach past the
    /// first list.
    pub(super) fn advance<B: Body>(&mut self, ledger: &Ledger<B>, bytes: usize, has_ended: bool) {
        let (deletions, others): (Vec<_>, Vec<_>) =
            ledger.waiting().partition(|(_, change)| matches!(change.verb, Verb::Deleted { .. }));
        for (waiting, are_deletions) in [(deletions, true), (others, false)] {
            let (undone, first_left_out) = fit(waiting, &ledger.tracker, bytes / 2);
            let Some(version) = ledger.tracker.version_before(first_left_out) else { continue };
            self.undone.retain(|it| it.is_deletion() != are_deletions);
            self.undone.extend(undone);
            if are_deletions {
                self.deletions = version.into();
                self.last =
                    has_ended && first_left_out.is_none() && ledger.tracker.is_at_a_version();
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
            && self.undone.iter().all(|undone| {
                let [_, _, _, uid, _, since] = &undone.0;
                uid != id.uid() || !is_deletion && has_reached(since, id.version())
            })
    }

    /// Leaves undone all that either does.
    fn joined(mut self, other: &Self) -> Self {
        for (ours, theirs) in
            [(&mut self.version, &other.version), (&mut self.deletions, &other.deletions)]
        {
            if precedes(theirs, ours) {
                ours.clone_from(theirs);
            }
        }
        self.undone.extend_from_slice(&other.undone);
        self
    }
}

/// The oldest changes that fit into `bytes`, and the number of the first that does not.
fn fit<B>(
    mut waiting: Vec<(u64, &Change<B>)>,
    tracker: &ProgressTracker,
    mut bytes: usize,
) -> (Vec<Undone>, Option<u64>) {
    waiting.sort_unstable_by_key(|(number, _)| *number);
    let mut undone = Vec::new();
    for (number, Change { verb, id, .. }) in waiting {
        let since = tracker.version_before(Some(number)).unwrap_or_default();
        let parts = [verb.as_str(), id.namespace(), id.name(), id.uid(), id.version(), since];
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
        let verb = verbs.into_iter().find(|verb| verb.as_str() == self.0[0]);
        verb.unwrap_or(Verb::Deleted { inferred: true })
    }

    fn is_deletion(&self) -> bool {
        matches!(self.verb(), Verb::Deleted { .. })
    }

    pub(super) fn identity(&self) -> Identity {
        let [_, namespace, name, uid, version, _] = &self.0;
        Identity::new(namespace, name, uid, version)
    }
}
