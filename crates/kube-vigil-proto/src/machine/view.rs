//! What the consumer has been told, and the version that a watch would resume from.

use std::collections::HashSet;

use super::outbox::Outbox;
use crate::{Event, EventType, Identity, Time, known::Known, version};

#[derive(Default)]
pub(super) struct View {
    known: Known,
    /// Every change up to this version has been delivered. There is none during a list.
    position: Option<String>,
    moved_at: Time,
    /// The version of the last deletion, unless our position has moved on since.
    last_deletion: Option<String>,
    /// The version before our position, while that is a bookmark's. The server may send one among
    /// the deletions of its version.
    before_bookmark: Option<String>,
    /// A deletion has borne its object's last version, and not its own.
    has_old_deletions: bool,
    gap: Option<Gap>,
}

/// The consumer began at a version, and has objects from before it that we have not seen.
/// Events about those pass as they come, until a list tells us what they are.
#[derive(Default)]
struct Gap {
    start: String,
    /// The deletions since any other event, which a watch from our position may send again.
    deleted: HashSet<Identity>,
    /// Listed objects that the consumer is only assumed to have, since versions have no order.
    assumed: HashSet<Identity>,
    /// An audit has shown us the objects, but for any whose deletion the stream has yet to bring.
    is_listed: bool,
}

impl View {
    /// The consumer has exactly these objects.
    pub(super) fn restored(objects: Vec<Identity>, position: Option<String>) -> Self {
        let mut view = Self { position, ..Self::default() };
        objects.into_iter().for_each(|id| view.known.put(id, false, drop));
        view
    }

    /// The consumer has whatever existed at this version.
    pub(super) fn starting_at(version: String) -> Self {
        let gap = Gap { start: version.clone(), ..Gap::default() };
        Self { position: Some(version), gap: Some(gap), ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.known.len()
    }

    pub(super) fn get(&self, id: &Identity) -> Option<&Identity> {
        self.known.get(id.key())
    }

    pub(super) fn position(&self) -> Option<&str> {
        self.position.as_deref()
    }

    /// Where the next watch starts, so that it misses nothing.
    pub(super) fn resume_version(&self) -> Option<&str> {
        self.before_bookmark.as_deref().or(self.position())
    }

    /// The version of the last change that was delivered. A list at an earlier one would undo it.
    /// It is unknown after a deletion that bore its object's old version.
    pub(super) fn horizon(&self) -> Option<&str> {
        match &self.last_deletion {
            Some(_) if self.has_old_deletions => None,
            Some(version) => version::precedes(self.position()?, version).then_some(version),
            None => self.position(),
        }
    }

    pub(super) fn moved_at(&self) -> Time {
        self.moved_at
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.position().is_some_and(version::is_ordered)
    }

    pub(super) fn has_reached(&self, version: &str) -> bool {
        // Equal versions that are no numbers may be a constant, which would show nothing.
        let order = self.position().and_then(|ours| version::compare(ours, version));
        order.is_some_and(|order| order.is_ge())
    }

    pub(super) fn has_gap(&self) -> bool {
        self.gap.as_ref().is_some_and(|gap| !gap.is_listed)
    }

    /// Whether a list would show just how the server's state differs from the consumer's.
    pub(super) fn has_baseline(&self) -> bool {
        self.gap.as_ref().is_none_or(|gap| gap.is_listed && gap.assumed.is_empty())
    }

    /// Whether the consumer can have no object that we do not know of.
    pub(super) fn knows_all(&self) -> bool {
        self.gap.is_none()
    }

    pub(super) fn has_earlier_state(&self, id: &Identity) -> bool {
        self.get(id).is_some_and(|held| {
            held.uid() == id.uid() && version::precedes(held.version(), id.version())
        })
    }

    /// The version of the deletion that our position has yet to pass.
    pub(super) fn last_deletion(&self) -> Option<&str> {
        self.last_deletion.as_deref()
    }

    /// Whether an event is of a version after our position, and not one that is sent again.
    pub(super) fn is_news(&self, event_type: EventType, id: &Identity) -> bool {
        // Some servers give a deletion the version that its object had before.
        let is_held = self.get(id).is_some_and(|held| held.version() == id.version());
        !(self.has_reached(id.version())
            || is_held
            || event_type == EventType::Deleted && self.is_gone(id))
    }

    /// Whether the consumer is known not to have this object.
    pub(super) fn is_gone(&self, id: &Identity) -> bool {
        self.get(id).is_none() && self.gap.as_ref().is_none_or(|gap| gap.deleted.contains(id))
    }

    /// Delivers what a stream's event changes for the consumer. Tells whether our position moved.
    pub(super) fn apply(
        &mut self,
        event_type: EventType,
        id: &Identity,
        out: &mut Outbox,
        now: Time,
    ) -> bool {
        let is_deletion = event_type == EventType::Deleted;
        self.drop_assumption(id);
        let held = self.get(id);
        let is_unseen = held.is_none() && self.gap.is_some();
        // A list whose pages are not one snapshot leaves some objects ahead of the stream.
        let is_superseded = held.is_some_and(|held| {
            version::precedes(id.version(), held.version()) && !self.has_reached(held.version())
        });
        let is_old_deletion = is_deletion && held == Some(id);
        self.has_old_deletions |= is_old_deletion;
        // etcd expires many objects in one revision, so more deletions may share this version.
        let has_moved = if is_deletion {
            version::before(id.version()).is_some_and(|before| self.move_to(&before, now))
        } else {
            self.move_to(id.version(), now)
        };
        if has_moved
            && !is_deletion
            && let Some(gap) = &mut self.gap
        {
            gap.deleted.clear();
        }
        let is_bookmarked = self.before_bookmark.is_some() && self.position() == Some(id.version());
        if is_deletion && !is_bookmarked {
            self.last_deletion = Some(id.version().to_owned());
        }
        let is_repeat =
            is_deletion && self.gap.as_mut().is_some_and(|gap| !gap.deleted.insert(id.clone()));
        match event_type {
            _ if is_superseded || is_repeat => {}
            EventType::Deleted if is_unseen => {
                out.emit(Event::Deleted { id: id.clone(), inferred: false })
            }
            EventType::Modified if is_unseen => {
                self.known.put(id.clone(), false, drop);
                out.emit(Event::Modified(id.clone()));
            }
            EventType::Deleted => self.known.remove(id.clone(), |event| out.emit(event)),
            _ => self.known.put(id.clone(), false, |event| out.emit(event)),
        }
        has_moved
    }

    /// The list may have been ahead of the stream, which knows better what the consumer lacks.
    fn drop_assumption(&mut self, id: &Identity) {
        if let Some(gap) = &mut self.gap
            && let Some(assumed) = self.known.get(id.key()).and_then(|held| gap.assumed.take(held))
        {
            self.known.remove(assumed, drop);
        }
    }

    /// Tells whether our position moved.
    pub(super) fn bookmark(&mut self, version: &str, now: Time) -> bool {
        let has_moved = self.move_to(version, now);
        if has_moved {
            self.before_bookmark = version::before(version);
        }
        has_moved
    }

    /// A lagging replica's bookmark, or a deletion with its object's old version, never takes us
    /// back. Tells whether our position moved.
    fn move_to(&mut self, version: &str, now: Time) -> bool {
        let Some(position) = &mut self.position else { return false };
        if version::has_reached(position, version) {
            return false;
        }
        version.clone_into(position);
        (self.moved_at, self.last_deletion, self.before_bookmark) = (now, None, None);
        true
    }

    /// Until the list has ended, there is nothing to resume from.
    pub(super) fn start_list(&mut self) {
        (self.position, self.last_deletion, self.before_bookmark) = (None, None, None);
        self.known.start_pass();
    }

    pub(super) fn put_listed(&mut self, id: Identity, out: &mut Outbox) {
        if self.is_from_before_the_start(&id) {
            self.known.put(id, true, drop);
        } else {
            self.known.put(id, true, |event| out.emit(event));
        }
    }

    /// What a whole list did not have is gone.
    pub(super) fn end_list(&mut self, position: Option<String>, out: &mut Outbox, now: Time) {
        for id in self.known.remove_not_met() {
            out.emit(Event::Deleted { id, inferred: true });
        }
        (self.position, self.moved_at, self.gap) = (position, now, None);
    }

    /// Whether the consumer must have this object, though we have not seen it.
    pub(super) fn is_from_before_the_start(&self, id: &Identity) -> bool {
        self.gap.as_ref().is_some_and(|gap| {
            !gap.is_listed && self.get(id).is_none() && !version::precedes(&gap.start, id.version())
        })
    }

    /// Records an object that the consumer has already.
    pub(super) fn adopt(&mut self, id: Identity) {
        if !version::is_ordered(id.version())
            && let Some(gap) = &mut self.gap
        {
            gap.assumed.insert(id.clone());
        }
        self.known.put(id, true, drop);
    }

    /// An audit's list of this version has shown us all that the consumer has.
    pub(super) fn close_gap(&mut self, listed: &str) {
        if self.has_reached(listed) {
            self.gap = None;
        } else if let Some(gap) = &mut self.gap {
            // By the second audit, the stream has had ample time to say otherwise.
            if gap.is_listed {
                gap.assumed = HashSet::new();
            }
            gap.is_listed = true;
        }
    }

    pub(super) fn start_comparison(&mut self) {
        self.known.start_pass();
    }

    /// Tells whether the consumer has a listed object just as it is listed.
    pub(super) fn compare(&mut self, id: &Identity) -> bool {
        self.known.tick_off(id)
    }

    /// The objects that a whole comparison did not meet.
    pub(super) fn unlisted(&self) -> impl Iterator<Item = &Identity> {
        self.known.not_met()
    }
}
