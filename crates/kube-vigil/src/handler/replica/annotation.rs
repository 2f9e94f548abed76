//! What the leader writes into its Lease: how far the handler has come in each watch.
//!
//! It is JSON in one annotation, and goes with each renewal. One is brought forward when a
//! namespace joins or leaves:
//!
//! ```json
//! {"term": "3f..", "holder": "..", "marks": {"WATCH ID": {
//!     "scope": ["pods", "NAMESPACE", null], "version": "815", "deletions": "815",
//!     "undone": [["DELETED", "NAMESPACE", "NAME", "UID", "VERSION", "SINCE"]]
//! }}}
//! ```
//!
//! A query with several namespaces has a mark for each, under `namespaces` in its own.

use std::collections::BTreeMap;

use kube_vigil_proto::{
    Identity,
    version::{has_reached, later, precedes},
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
    #[serde(skip_serializing_if = "Scope::is_empty")]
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
    /// The namespace has left, and the handler knows of none of its objects but those in `undone`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) left: bool,
    /// The annotation's author has no such watch, and keeps the mark for a replica that has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) foreign: bool,
    /// With these, the mark's own `deletions` is a *floor*: any namespace that has no mark here was
    /// first listed after that version. It is empty if the handler knows nothing of any other.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) namespaces: BTreeMap<String, Mark>,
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
        match self.marks.get(id) {
            Some(own) => Some(own.clone()),
            None => self.after_precursors(initial),
        }
    }

    /// The same for one of several namespaces, which is in the scope of `initial`.
    pub(super) fn start_in(&self, id: &str, namespace: &str, initial: Mark) -> Option<Mark> {
        let Some(whole) = self.marks.get(id) else {
            let mut mark = self.after_precursors(initial)?;
            mark.undone.retain(|it| it.identity().namespace() == namespace);
            return Some(mark);
        };
        let own = whole.namespaces.get(namespace).cloned();
        Some(own.unwrap_or_else(|| whole.for_newcomer(&initial.deletions)))
    }

    fn after_precursors(&self, initial: Mark) -> Option<Mark> {
        let precursors = self.marks.values().filter(|mark| mark.scope.overlaps(&initial.scope));
        let (older, latest): (Vec<_>, Vec<_>) = precursors.partition(|mark| mark.foreign);
        let precursors = if latest.is_empty() { older } else { latest };
        let namespace = initial.scope.1.clone();
        let parts = precursors.iter().flat_map(|mark| mark.parts_for(namespace.as_deref()));
        (!precursors.is_empty()).then(|| parts.fold(initial, Mark::joined))
    }

    /// The namespaces that have a mark, each after the id of its watch, and whether a next leader
    /// would look at its objects.
    pub(super) fn marked_namespaces(&self) -> impl Iterator<Item = ((String, String), bool)> {
        self.marks.iter().flat_map(|(id, whole)| {
            let each = whole.namespaces.iter();
            each.map(|(name, mark)| ((id.clone(), name.clone()), !mark.foreign && !mark.left))
        })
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
    pub(super) fn in_namespace(&self, namespace: &str) -> Self {
        Self(self.0.clone(), Some(namespace.into()), self.2.clone())
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn overlaps(&self, other: &Self) -> bool {
        let may_agree = |one: &Option<String>, other: &Option<String>| {
            one.is_none() || other.is_none() || one == other
        };
        self.0 == other.0 && may_agree(&self.1, &other.1) && may_agree(&self.2, &other.2)
    }
}

impl Mark {
    /// For a new term, which has yet to end and has this watch.
    pub(super) fn resumed(mut self) -> Self {
        (self.last, self.foreign) = (false, false);
        self.namespaces.values_mut().for_each(|mark| mark.last = false);
        self
    }

    /// The mark of a namespace that has none under ours: all its objects are yet to be handled.
    fn for_newcomer(&self, listed_at: &str) -> Self {
        let deletions = if self.deletions.is_empty() { listed_at } else { &self.deletions };
        Self { deletions: deletions.into(), initial: true, ..Self::default() }
    }

    /// The handler is about to get the deletions of this namespace's leaving. If it comes back, the
    /// objects have their old versions and are yet to be handled all the same.
    pub(super) fn forget_objects_of(&mut self, namespace: &str) {
        if let Some(mark) = self.namespaces.get_mut(namespace) {
            (mark.version, mark.initial) = (String::new(), true);
        }
    }

    /// Whether it vouches for none of its objects, or has this one's addition undone.
    pub(super) fn has_yet_to_add(&self, id: &Identity) -> bool {
        let is_its_addition = |it: &Undone| it.0[3] == id.uid() && it.verb() == Verb::Added;
        self.initial && self.version.is_empty() || self.undone.iter().any(is_its_addition)
    }

    /// That of one namespace. The empty one stands for a query's only watch.
    pub(super) fn part(&self, namespace: &str) -> Option<&Self> {
        if namespace.is_empty() { Some(self) } else { self.namespaces.get(namespace) }
    }

    /// The marks that speak of this namespace, or of any.
    fn parts_for(&self, namespace: Option<&str>) -> Vec<&Self> {
        match namespace {
            Some(namespace) => vec![self.namespaces.get(namespace).unwrap_or(self)],
            None => self.namespaces.values().chain([self]).collect(),
        }
    }

    pub(super) fn advance<B: Body>(&mut self, ledger: &Ledger<B>, bytes: usize, has_ended: bool) {
        self.advance_in("", ledger.waiting().collect(), &ledger.tracker, bytes, has_ended);
    }

    /// For a query with several namespaces. One that has left keeps its mark until its deletions are done.
    pub(super) fn advance_each<B: Body>(
        &mut self,
        ledger: &Ledger<B>,
        bytes: usize,
        has_ended: bool,
    ) {
        let (tracker, frontiers) = (&ledger.tracker, &ledger.tracker.frontiers);
        let mut waiting = BTreeMap::<_, Vec<_>>::new();
        for (number, change) in ledger.waiting() {
            waiting.entry(change.id.namespace()).or_default().push((number, change));
        }
        // One may be amid its first list, or have come and gone since the last mark. No object is
        // newer than the list that has brought it.
        let unlisted = waiting.iter().map(|(namespace, changes)| {
            let newest = changes.iter().map(|(_, change)| change.id.version()).reduce(later);
            (*namespace, newest.unwrap_or_default())
        });
        for (namespace, version) in frontiers.listed().chain(unlisted) {
            if !self.namespaces.contains_key(namespace) {
                self.namespaces.insert(namespace.into(), self.for_newcomer(version));
            }
        }
        self.namespaces.retain(|namespace, mark| {
            let frontier = frontiers.get(namespace);
            let is_ours = frontier.is_some();
            let mut changes = waiting.get(&**namespace).into_iter().flatten();
            let is_unknown = frontier.is_none_or(|it| it.is_untouched())
                && changes.all(|it| matches!(it.1.verb, Verb::Deleted { .. }));
            if mark.left && is_ours && !self.deletions.is_empty() {
                mark.deletions.clone_from(&self.deletions);
            }
            mark.foreign &= is_unknown && !is_ours;
            let has_left = ledger.is_synced() && !is_ours && !mark.foreign;
            mark.left = is_unknown && (mark.left || has_left);
            !has_left || waiting.contains_key(&**namespace)
        });
        let bytes = bytes / waiting.len().max(1);
        for (namespace, mark) in &mut self.namespaces {
            let waiting = waiting.remove(&**namespace).unwrap_or_default();
            mark.advance_in(namespace, waiting, tracker, bytes, has_ended);
        }
        if frontiers.is_amid_a_first_list() {
            return;
        }
        if has_ended && ledger.is_synced() {
            self.deletions.clear();
        } else if let Some(floor) = frontiers.floor() {
            self.deletions = floor.into();
        }
    }

    /// Each version stays where it is while the changes that fit into `bytes` do not reach past the
    /// first list.
    fn advance_in<B>(
        &mut self,
        namespace: &str,
        waiting: Vec<(u64, &Change<B>)>,
        tracker: &ProgressTracker,
        bytes: usize,
        has_ended: bool,
    ) {
        let (deletions, others): (Vec<_>, Vec<_>) =
            waiting.into_iter().partition(|(_, it)| matches!(it.verb, Verb::Deleted { .. }));
        let Some(frontier) = tracker.frontiers.get(namespace) else {
            // The namespace has left, so its versions stay. A deletion may be older than they are.
            if !self.foreign && !deletions.is_empty() {
                let (undone, first_left_out) = fit(deletions, tracker, bytes);
                self.undone = undone;
                self.left &= first_left_out.is_none();
            }
            return;
        };
        for (waiting, are_deletions) in [(deletions, true), (others, false)] {
            let (undone, first_left_out) = fit(waiting, tracker, bytes / 2);
            let version = first_left_out.map_or(frontier.latest(), |it| tracker.version_before(it));
            let Some(version) = version else { continue };
            self.undone.retain(|it| it.is_deletion() != are_deletions);
            self.undone.extend(undone);
            if are_deletions {
                self.deletions = version.into();
                self.last = has_ended && first_left_out.is_none() && frontier.is_at_a_version();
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
        let since = tracker.version_before(number).unwrap_or_default();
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Object,
        handler::{backlog::Job, frontier::Frontiers, ledger::Pacing},
    };

    #[test]
    fn the_only_namespace_has_a_version_to_replay_from_amid_its_first_list() {
        let mut tracker = ProgressTracker::new(None, false);
        tracker.frontiers = Frontiers::for_several_namespaces();
        tracker.frontiers.join("only");
        let mut ledger = Ledger::<Object<()>>::new(tracker, Pacing::default());
        for version in ["9", "12", "7"] {
            let id = Identity::new("only", version, version, version);
            let change = Change { verb: Verb::Added, id, body: None };
            ledger.push(Job::Change(change), true, Default::default());
        }
        let mut whole = Mark::default();
        whole.advance_each(&ledger, BYTES_FOR_UNDONE, false);
        assert_eq!(whole.namespaces["only"].deletions, "12");
        assert!(whole.namespaces["only"].has_yet_to_add(&Identity::new("only", "a", "a", "1")));
    }
}
