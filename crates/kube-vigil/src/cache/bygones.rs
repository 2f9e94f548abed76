//! Keeps an object that an audit has shown to be gone from ever being read.
//!
//! An audit proves the state, while the events of an object that came and went before it may still
//! be on their way. They wait here until its deletion, and then go into the store together. So
//! subscribers get them all, and no reader sees the object after a barrier.

use std::{collections::HashSet, vec::Drain};

use kube_vigil_proto::version::has_reached;

use crate::{
    engine::{Change, Verb},
    queue::merged,
};

/// Past this, and two for each object, the waiting changes are merged.
const MOST_WAITING: usize = 1000;

pub(super) struct Bygones<B> {
    /// The version of the last audit's list.
    audited: String,
    /// The UIDs whose deletion has yet to come.
    awaited: HashSet<String>,
    waiting: Vec<Change<B>>,
}

impl<B> Default for Bygones<B> {
    fn default() -> Self {
        Self { audited: String::new(), awaited: HashSet::new(), waiting: Vec::new() }
    }
}

impl<B> Bygones<B> {
    pub(super) fn audited(&mut self, version: &str) {
        if !has_reached(&self.audited, version) {
            version.clone_into(&mut self.audited);
        }
    }

    /// Tells whether states were skipped to make room.
    pub(super) fn push(&mut self, change: Change<B>) -> bool {
        match change.verb {
            _ if !has_reached(&self.audited, change.id.version()) => self.awaited.clear(),
            Verb::Added => drop(self.awaited.insert(change.id.uid().into())),
            Verb::Modified => {}
            Verb::Deleted { .. } => drop(self.awaited.remove(change.id.uid())),
        }
        self.waiting.push(change);
        let is_full = self.waiting.len() > MOST_WAITING + 2 * self.awaited.len();
        if is_full {
            self.waiting = merged(std::mem::take(&mut self.waiting));
        }
        is_full
    }

    /// The view is said to hold all up to this version, so nothing may be kept from it any longer.
    pub(super) fn reached(&mut self, version: &str) {
        if has_reached(version, &self.audited) {
            self.awaited.clear();
        }
    }

    /// The changes that may be stored now, if there are any.
    pub(super) fn release(&mut self) -> Option<Drain<'_, Change<B>>> {
        (self.awaited.is_empty() && !self.waiting.is_empty()).then(|| self.waiting.drain(..))
    }

    /// A list takes over, which may be of another history.
    pub(super) fn reset(&mut self) -> Vec<Change<B>> {
        std::mem::take(self).waiting
    }
}

#[cfg(test)]
mod tests {
    use kube_vigil_proto::Identity;

    use super::*;

    const DELETED: Verb = Verb::Deleted { inferred: false };

    /// Gives how many changes are released.
    fn push(bygones: &mut Bygones<()>, verb: Verb, name: &str, version: usize) -> usize {
        let id = Identity::new("", name, name, &version.to_string());
        bygones.push(Change { verb, id, body: Some(()) });
        bygones.release().map_or(0, Iterator::count)
    }

    fn audited_at(version: &str) -> Bygones<()> {
        let mut bygones = Bygones::default();
        bygones.audited(version);
        bygones
    }

    #[test]
    fn objects_from_before_the_audit_are_released_only_with_their_deletions() {
        let bygones = &mut audited_at("20");
        let steps = [(Verb::Added, "a"), (Verb::Added, "b"), (DELETED, "a"), (DELETED, "b")];
        let released: Vec<_> =
            (11..).zip(steps).map(|(at, (verb, name))| push(bygones, verb, name, at)).collect();
        assert_eq!(released, [0, 0, 0, 4]);
        assert_eq!(push(bygones, Verb::Added, "c", 21), 1);
    }

    #[test]
    fn a_deletion_that_never_comes_holds_up_nothing_after_the_audit() {
        let bygones = &mut audited_at("20");
        assert_eq!(push(bygones, Verb::Added, "a", 11), 0);
        assert_eq!(push(bygones, Verb::Modified, "b", 21), 2);

        let bygones = &mut audited_at("20");
        push(bygones, Verb::Added, "a", 11);
        for (version, is_released) in [("19", false), ("20", true)] {
            bygones.reached(version);
            assert_eq!(bygones.release().is_some(), is_released);
        }
    }

    #[test]
    fn a_long_life_takes_no_more_room_than_a_short_one() {
        let bygones = &mut audited_at("100000");
        push(bygones, Verb::Added, "a", 1);
        for version in 2..10_000 {
            assert_eq!(push(bygones, Verb::Modified, "a", version), 0);
            assert!(bygones.waiting.len() <= MOST_WAITING + 2);
        }
    }
}
