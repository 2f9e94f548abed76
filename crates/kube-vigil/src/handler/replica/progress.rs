//! Reads the last leader's note from the Lease, and writes ours.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    note::{BYTES_FOR_UNDONE, Mark, Note},
    standby::Standby,
    witness::Witness,
};
use crate::{handler::intake::Intake, lease::Handover};

const ANNOTATION: &str = "kube-vigil/progress";

pub(super) struct Progress<K> {
    sources: Mutex<Sources<K>>,
    on_look: Notify,
}

struct Sources<K> {
    /// That of the term that we are in, or compete for, as it was last written.
    ours: Note,
    /// The last note that is not of that term.
    inherited: Note,
    has_seen_the_lease: bool,
    /// A holder that leaves no note, such as an older release, may have handled more than it says.
    saw_a_stranger: bool,
    /// By the id of the watch.
    witnesses: BTreeMap<String, Arc<Mutex<Witness>>>,
    /// There are none until the term's own watches have started.
    intakes: Vec<Arc<Intake<K>>>,
    /// No more calls are made in this term.
    has_ended: bool,
}

impl<K> Progress<K> {
    pub(super) fn new() -> Self {
        Self { sources: Mutex::new(Sources::after(Note::default(), &[])), on_look: Notify::new() }
    }

    pub(super) fn begin_standby(&self, standbys: &[Standby]) {
        let mut sources = self.sources.lock();
        // If the Lease is deleted, our own last note is the latest that there is.
        let next = Sources::after(sources.note(), standbys);
        // A stranger that ended our term may be gone again before we next read the Lease.
        *sources = Sources { saw_a_stranger: sources.saw_a_stranger, ..next };
    }

    pub(super) fn begin_session(&self, intakes: Vec<Arc<Intake<K>>>) {
        let mut sources = self.sources.lock();
        sources.note();
        sources.saw_a_stranger = false;
        (sources.witnesses, sources.intakes) = (BTreeMap::new(), intakes);
    }

    pub(super) fn end_session(&self) {
        self.sources.lock().has_ended = true;
    }

    pub(super) fn term(&self) -> String {
        self.sources.lock().ours.term.clone()
    }

    /// Waits until a look at the Lease has found a note that `is_met` accepts, and gives that.
    pub(super) async fn until(&self, mut is_met: impl FnMut(&Note) -> bool) -> Note {
        loop {
            let next_look = self.on_look.notified();
            let has_seen_the_lease = self.sources.lock().has_seen_the_lease;
            let note = self.inherited();
            if has_seen_the_lease && is_met(&note) {
                return note;
            }
            next_look.await;
        }
    }

    /// It names no term if a stranger has led since, so that no checkpoint passes for the latest.
    pub(super) fn inherited(&self) -> Note {
        let sources = self.sources.lock();
        let mut note = sources.inherited.clone();
        if sources.saw_a_stranger {
            note.term.clear();
        }
        note
    }
}

impl<K> Sources<K> {
    fn after(inherited: Note, standbys: &[Standby]) -> Self {
        Self {
            ours: Note { term: format!("{:016x}", fastrand::u64(..)), ..Note::default() },
            inherited,
            has_seen_the_lease: false,
            saw_a_stranger: false,
            witnesses: standbys
                .iter()
                .map(|it| (it.monitor.id().into(), it.witness.clone()))
                .collect(),
            intakes: Vec::new(),
            has_ended: false,
        }
    }

    fn note(&mut self) -> Note {
        if !self.witnesses.is_empty() {
            self.ours.marks = self.inherited.foreign_marks(|id| self.witnesses.contains_key(id));
        }
        for (id, witness) in &self.witnesses {
            let initial = witness.lock().initial_mark();
            let mark = self.inherited.start_for(id, initial.clone()).unwrap_or(initial);
            self.ours.marks.insert(id.clone(), Mark { last: false, foreign: false, ..mark });
        }
        for intake in &self.intakes {
            if let Some(mark) = self.ours.marks.get_mut(intake.monitor.id()) {
                let bytes = BYTES_FOR_UNDONE / self.intakes.len();
                mark.advance(&intake.ledger(), bytes, self.has_ended);
            }
        }
        self.ours.clone()
    }
}

impl<K: Send + Sync> Handover for Progress<K> {
    fn key(&self) -> &'static str {
        ANNOTATION
    }

    fn saw(&self, note: &str, holder: Option<&str>) {
        let mut sources = self.sources.lock();
        let note = serde_json::from_str::<Note>(note).ok();
        let author = note.as_ref().map(|note| &*note.holder);
        sources.saw_a_stranger |= holder.is_some() && holder != author;
        sources.has_seen_the_lease = true;
        // Those who wake need the lock, and so see all that follows.
        self.on_look.notify_waiters();
        let Some(note) = note.filter(|note| note.term != sources.ours.term) else { return };
        for (id, witness) in &sources.witnesses {
            if let Some(mark) = note.marks.get(id) {
                witness.lock().forget_done(mark);
            }
        }
        sources.inherited = note;
    }

    fn note(&self, holder: &str) -> String {
        serde_json::json!(Note { holder: holder.into(), ..self.sources.lock().note() }).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_that_ended_our_term_counts_until_the_next_takeover() {
        let progress = Progress::<()>::new();
        progress.saw(&progress.note("us"), Some("stranger"));
        progress.begin_standby(&[]);
        progress.saw("", None);
        assert_eq!(progress.inherited().term, "");

        let term = progress.term();
        progress.begin_session(Vec::new());
        progress.begin_standby(&[]);
        assert_eq!(progress.inherited().term, term);
    }
}
