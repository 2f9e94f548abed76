//! Reads the last leader's annotation from the Lease, and writes ours.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    annotation::{Annotation, BYTES_FOR_UNDONE},
    standby::Standby,
    tracks::Tracks,
};
use crate::{
    handler::{intake::Intake, progress::Departure},
    lease::Handover,
};

const ANNOTATION: &str = "kube-vigil/progress";

pub(super) struct LeaseHandover<K> {
    state: Mutex<State<K>>,
    on_look: Notify,
    on_write: Notify,
    demand: Notify,
}

struct State<K> {
    /// That of the term that we are in, or compete for, as it was last written.
    ours: Annotation,
    /// The [marked namespaces](Annotation::marked_namespaces) of the last write.
    marks_sent: BTreeMap<(String, String), bool>,
    /// Those of them that the Lease is sure to have.
    marks_stored: BTreeMap<(String, String), bool>,
    /// The last annotation that is not of that term.
    inherited: Annotation,
    has_seen_the_lease: bool,
    /// A holder that leaves no annotation, such as an older release, may have handled more than it says.
    saw_a_stranger: bool,
    /// By the id of the watch.
    tracks: BTreeMap<String, Tracks>,
    /// There are none until the term's own watches have started.
    intakes: Vec<Arc<Intake<K>>>,
    /// No more calls are made in this term.
    has_ended: bool,
}

impl<K> LeaseHandover<K> {
    pub(super) fn new() -> Self {
        let (on_look, on_write, demand) = Default::default();
        let state = Mutex::new(State::after(Annotation::default(), &[]));
        Self { state, on_look, on_write, demand }
    }

    pub(super) fn begin_standby(&self, standbys: &[Standby]) {
        let mut state = self.state.lock();
        // If the Lease is deleted, our own last annotation is the latest that there is.
        let next = State::after(state.annotation(), standbys);
        // A stranger that ended our term may be gone again before we next read the Lease.
        *state = State { saw_a_stranger: state.saw_a_stranger, ..next };
    }

    pub(super) fn begin_session(&self, intakes: Vec<Arc<Intake<K>>>) {
        let mut state = self.state.lock();
        state.annotation();
        state.saw_a_stranger = false;
        (state.tracks, state.intakes) = (BTreeMap::new(), intakes);
    }

    pub(super) fn end_session(&self) {
        self.state.lock().has_ended = true;
    }

    pub(super) fn term(&self) -> String {
        self.state.lock().ours.term.clone()
    }

    /// Waits until a look at the Lease has found an annotation that `is_met` accepts, and gives that.
    pub(super) async fn until(&self, mut is_met: impl FnMut(&Annotation) -> bool) -> Annotation {
        loop {
            let next_look = self.on_look.notified();
            let has_seen_the_lease = self.state.lock().has_seen_the_lease;
            let annotation = self.inherited();
            if has_seen_the_lease && is_met(&annotation) {
                return annotation;
            }
            next_look.await;
        }
    }

    /// Waits until the Lease tells whether the namespace of an event has joined or left. Otherwise
    /// a next leader could take an object for unknown to the handler, or a deleted one for known.
    pub(super) async fn until_marked(&self, watch: usize, namespace: &str, is_deletion: bool) {
        loop {
            let next_write = self.on_write.notified();
            if !self.state.lock().lacks_mark(watch, namespace, is_deletion) {
                return;
            }
            self.demand.notify_one();
            next_write.await;
        }
    }

    /// It names no term if a stranger has led since, so that no checkpoint passes for the latest.
    pub(super) fn inherited(&self) -> Annotation {
        let state = self.state.lock();
        let mut annotation = state.inherited.clone();
        if state.saw_a_stranger {
            annotation.term.clear();
        }
        annotation
    }
}

impl<K> State<K> {
    fn after(inherited: Annotation, standbys: &[Standby]) -> Self {
        Self {
            ours: Annotation {
                term: format!("{:016x}", fastrand::u64(..)),
                ..Annotation::default()
            },
            marks_sent: BTreeMap::new(),
            marks_stored: BTreeMap::new(),
            inherited,
            has_seen_the_lease: false,
            saw_a_stranger: false,
            tracks: standbys.iter().map(|it| (it.monitor.id().into(), it.tracks.clone())).collect(),
            intakes: Vec::new(),
            has_ended: false,
        }
    }

    fn lacks_mark(&self, watch: usize, namespace: &str, is_deletion: bool) -> bool {
        let Some(intake) = self.intakes.get(watch) else { return false };
        let Some(departures) = &intake.ledger().tracker.departures else { return false };
        let stored = self.marks_stored.get(&(intake.monitor.id().into(), namespace.into()));
        departures.contains_key(namespace) || stored.is_none_or(|is_live| !is_live && !is_deletion)
    }

    fn annotation(&mut self) -> Annotation {
        if !self.tracks.is_empty() {
            self.ours.marks = self.inherited.foreign_marks(|id| self.tracks.contains_key(id));
        }
        for (id, tracks) in &self.tracks {
            self.ours.marks.insert(id.clone(), tracks.first_mark(&self.inherited));
        }
        for intake in &self.intakes {
            if let Some(mark) = self.ours.marks.get_mut(intake.monitor.id()) {
                let bytes = BYTES_FOR_UNDONE / self.intakes.len();
                let mut ledger = intake.ledger();
                let Some(departures) = &mut ledger.tracker.departures else {
                    mark.advance(&ledger, bytes, self.has_ended);
                    continue;
                };
                for (namespace, _) in departures.extract_if(.., |_, it| *it == Departure::Over) {
                    mark.forget_objects_of(&namespace);
                    self.marks_stored.remove(&(intake.monitor.id().into(), namespace));
                }
                mark.advance_each(&ledger, bytes, self.has_ended);
            }
        }
        self.ours.clone()
    }
}

impl<K: Send + Sync> Handover for LeaseHandover<K> {
    fn key(&self) -> &'static str {
        ANNOTATION
    }

    fn saw(&self, annotation: &str, holder: Option<&str>) {
        let mut state = self.state.lock();
        let annotation = serde_json::from_str::<Annotation>(annotation).ok();
        let author = annotation.as_ref().map(|annotation| &*annotation.holder);
        state.saw_a_stranger |= holder.is_some() && holder != author;
        state.has_seen_the_lease = true;
        // Those who wake need the lock, and so see all that follows.
        self.on_look.notify_waiters();
        let Some(annotation) = annotation.filter(|annotation| annotation.term != state.ours.term)
        else {
            return;
        };
        for (id, tracks) in &state.tracks {
            if let Some(mark) = annotation.marks.get(id) {
                tracks.forget_done(mark);
            }
        }
        state.inherited = annotation;
    }

    fn annotation(&self, holder: &str) -> String {
        let state = &mut *self.state.lock();
        let annotation = Annotation { holder: holder.into(), ..state.annotation() };
        state.marks_sent = annotation.marked_namespaces().collect();
        state.marks_stored.retain(|key, is_live| state.marks_sent.get(key) == Some(is_live));
        serde_json::json!(annotation).to_string()
    }

    fn wrote(&self) {
        let state = &mut *self.state.lock();
        state.marks_stored.clone_from(&state.marks_sent);
        self.on_write.notify_waiters();
    }

    fn demand(&self) -> &Notify {
        &self.demand
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_that_ended_our_term_counts_until_the_next_takeover() {
        let handover = LeaseHandover::<()>::new();
        handover.saw(&handover.annotation("us"), Some("stranger"));
        handover.begin_standby(&[]);
        handover.saw("", None);
        assert_eq!(handover.inherited().term, "");

        let term = handover.term();
        handover.begin_session(Vec::new());
        handover.begin_standby(&[]);
        assert_eq!(handover.inherited().term, term);
    }
}
