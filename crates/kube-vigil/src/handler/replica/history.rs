//! What a standby has seen of one watch's objects, and what of that the leader has left undone.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use kube_vigil_proto::{
    Identity,
    version::{has_reached, precedes},
};

use super::annotation::{Mark, Scope};
use crate::{
    engine::Verb,
    handler::backlog::{RecordKey, key},
};

/// While no leader gets on, the oldest deletions are forgotten past this many.
const MOST_DELETIONS: usize = 100_000;

/// A leader whose mark has reached this version has heard of the change too. The changes that a list
/// finds have none until it ends, since it does not show when they happened.
type Stamp = Option<Arc<str>>;

#[derive(Default)]
pub(super) struct History {
    scope: Scope,
    objects: HashMap<RecordKey, Seen>,
    /// Oldest first.
    deletions: VecDeque<(Identity, Stamp)>,
    unstamped: Vec<RecordKey>,
    /// That of the first list.
    first_version: String,
    /// The latest that the watch has reached, or has been proven to cover.
    version: String,
    /// No deletion after this version is missing, not even of an object that was never listed.
    whole_since: String,
    is_relisting: bool,
}

struct Seen {
    id: Identity,
    changed: Stamp,
    /// An upper bound. It is empty for an object that is older than all that we know.
    added: Stamp,
}

/// What a new leader takes over.
#[derive(Default)]
pub(super) struct Inheritance {
    /// Oldest first.
    pub(super) deletions: Vec<Identity>,
    /// Each object that exists, with the event for it that may be undone.
    pub(super) objects: Vec<(Identity, Option<Verb>)>,
}

impl Inheritance {
    pub(super) fn extend(&mut self, other: Self) {
        self.deletions.extend(other.deletions);
        self.objects.extend(other.objects);
    }

    /// Each change that may be undone, and whether it is a deletion.
    pub(super) fn changes(self, with_every_object: bool) -> impl Iterator<Item = (Identity, bool)> {
        let objects =
            self.objects.into_iter().filter(move |it| with_every_object || it.1.is_some());
        self.deletions.into_iter().map(|id| (id, true)).chain(objects.map(|(id, _)| (id, false)))
    }
}

impl History {
    pub(super) fn new(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    /// For a watch that gives only the changes after this version.
    pub(super) fn starting_at(version: &str) -> Self {
        let mut history = Self::default();
        history.reached(version);
        history
    }

    pub(super) fn saw(&mut self, verb: Verb, id: Identity) {
        let key = key(&id);
        if let Verb::Deleted { .. } = verb {
            self.objects.remove(&key);
            // The first list may have had to start over, and nobody has heard of what it took back.
            if !self.first_version.is_empty() {
                // The watch's version stays just below a deletion's, where a leader may be that
                // has not heard of it. Further deletions of that version wait for a later one.
                let is_first_of_version = verb == Verb::Deleted { inferred: false }
                    && precedes(&self.version, id.version())
                    && self.deletions.back().is_none_or(|(last, _)| last.version() != id.version());
                self.deletions.push_back((id.clone(), None));
                if is_first_of_version {
                    self.stamp_deletions(&id.version().into());
                }
            }
        } else if self.first_version.is_empty() {
            let stamp = Some(Arc::from(id.version()));
            self.objects.insert(key, Seen { id, changed: stamp.clone(), added: stamp });
        } else {
            let added = match (verb, self.objects.remove(&key)) {
                (Verb::Added, _) => None,
                (_, Some(earlier)) => earlier.added,
                (_, None) => Some("".into()),
            };
            self.objects.insert(key.clone(), Seen { id, changed: None, added });
            self.unstamped.push(key);
        }
    }

    /// A list shows neither an object that came and went, nor when the others changed.
    pub(super) fn list_started(&mut self) {
        self.is_relisting = true;
    }

    fn stamp_deletions(&mut self, stamp: &Arc<str>) {
        for (_, unstamped) in self.deletions.iter_mut().rev().take_while(|(_, it)| it.is_none()) {
            *unstamped = Some(stamp.clone());
        }
    }

    pub(super) fn reached(&mut self, version: &str) {
        let stamp: Arc<str> = version.into();
        for key in self.unstamped.drain(..) {
            if let Some(seen) = self.objects.get_mut(&key) {
                seen.changed = Some(stamp.clone());
                seen.added.get_or_insert_with(|| stamp.clone());
            }
        }
        // A bookmark can come among the deletions of its version, and a leader's mark with it.
        if self.deletions.back().is_some_and(|(last, _)| last.version() != version) {
            self.stamp_deletions(&stamp);
        }
        if std::mem::take(&mut self.is_relisting) || self.first_version.is_empty() {
            version.clone_into(&mut self.whole_since);
        }
        if self.first_version.is_empty() {
            version.clone_into(&mut self.first_version);
        }
        version.clone_into(&mut self.version);
        while self.deletions.len() > MOST_DELETIONS {
            self.forget_oldest_deletion();
        }
    }

    pub(super) fn proved(&mut self, version: &str) {
        if precedes(&self.version, version) {
            version.clone_into(&mut self.version);
        }
    }

    pub(super) fn has_listed(&self) -> bool {
        !self.first_version.is_empty()
    }

    pub(super) fn version(&self) -> &str {
        &self.version
    }

    /// The mark of a watch that no leader has had.
    pub(super) fn initial_mark(&self) -> Mark {
        let (scope, version) = (self.scope.clone(), self.first_version.clone());
        Mark { scope, deletions: version.clone(), version, initial: true, ..Mark::default() }
    }

    /// Whether the server has never been at the mark's version, as far as we have seen. Once we
    /// have caught up, that shows a restore of etcd.
    pub(super) fn is_behind(&self, mark: &Mark) -> bool {
        precedes(&self.version, &mark.version) || precedes(&self.version, &mark.deletions)
    }

    pub(super) fn has_all_deletions_since(&self, mark: &Mark) -> bool {
        mark.left || has_reached(&mark.deletions, &self.whole_since)
    }

    pub(super) fn forget_done(&mut self, mark: &Mark) {
        while !self.is_behind(mark)
            && self.deletions.front().is_some_and(|(_, stamp)| is_done(stamp, &mark.deletions))
        {
            self.forget_oldest_deletion();
        }
    }

    /// `replay` has seen the changes since the mark, where we have not.
    pub(super) fn inheritance(&self, mark: &Mark, replay: Option<&Self>) -> Inheritance {
        let undone: Vec<_> = mark.undone.iter().map(|it| (it.identity(), it.verb())).collect();
        let noted = undone.iter().filter(|(_, verb)| matches!(verb, Verb::Deleted { .. }));
        let seen = replay.into_iter().chain([self]).flat_map(|history| &history.deletions);
        let seen = seen.filter(|(_, stamp)| !mark.left && !is_done(stamp, &mark.deletions));
        let seen = seen.map(|(id, _)| id);
        let mut deleted = HashSet::new();
        let deletions = noted.map(|(id, _)| id).chain(seen).filter(|id| deleted.insert(id.uid()));
        let deletions: Vec<_> = deletions.cloned().collect();

        let mut noted: HashMap<&str, Verb> = HashMap::new();
        for (id, verb) in &undone {
            noted.entry(id.uid()).or_insert(*verb);
        }
        let objects = self.objects.iter().map(|(key, seen)| {
            let replayed = replay.and_then(|it| it.objects.get(key));
            let added = &replayed.filter(|it| it.id.uid() == seen.id.uid()).unwrap_or(seen).added;
            let verb = match noted.get(seen.id.uid()) {
                Some(verb) => Some(*verb),
                None if is_done(&seen.changed, &mark.version) => None,
                None if is_done(added, &mark.version) => Some(Verb::Modified),
                None => Some(Verb::Added),
            };
            (seen.id.clone(), verb)
        });
        Inheritance { deletions, objects: objects.collect() }
    }

    fn forget_oldest_deletion(&mut self) {
        if let Some((_, Some(stamp))) = self.deletions.pop_front()
            && !precedes(&stamp, &self.whole_since)
        {
            self.whole_since = stamp.to_string();
        }
    }
}

fn is_done(stamp: &Stamp, mark: &str) -> bool {
    stamp.as_deref().is_some_and(|stamp| stamp.is_empty() || has_reached(mark, stamp))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_covers_only_the_first_deletion_of_its_version() {
        let mut history = History::starting_at("5");
        for name in ["a", "b", "c"] {
            history.saw(Verb::Deleted { inferred: false }, Identity::new("", name, name, "9"));
            if name == "a" {
                history.reached("8");
            }
        }
        history.reached("9");
        history.reached("10");
        let undone = |version: &str| {
            let mark =
                Mark { version: version.into(), deletions: version.into(), ..Mark::default() };
            let deletions = history.inheritance(&mark, None).deletions;
            deletions.iter().map(Identity::name).collect::<String>()
        };
        assert_eq!([undone("8"), undone("9"), undone("10")], ["abc", "bc", ""]);
    }
}
