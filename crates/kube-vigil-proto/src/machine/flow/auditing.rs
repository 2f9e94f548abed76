//! Starts audits, and acts on what they find.

use super::Relist;
use crate::{
    Basis, Event, Failure, Input, Notice, Pager, Step, Time, Unproven,
    machine::{
        FirstSync, Machine, Plan,
        audit::{Audit, Progress, Purpose},
        audit_schedule::Size,
        shortcut::{self, LONGEST_SHORTCUT, LULL},
        stream::Stream,
    },
    version,
};

impl Machine {
    pub(in crate::machine) fn size(&self) -> Size {
        Size { objects: self.view.len(), has_cached_reads: self.quirks.has_cached_reads() }
    }

    pub(in crate::machine) fn schedule_audit(&mut self, looked_at: Time, as_of: Time) {
        self.audits.verified(looked_at, as_of, self.size(), &mut self.rng);
    }

    /// When the audit's list has hung, or the next audit starts.
    pub(in crate::machine) fn audit_deadline(&self) -> Option<Time> {
        if let Some(audit) = &self.audit {
            return Some(audit.pages()?.heard_at() + self.audits.patience());
        }
        let is_ready = self.freshness.is_synced() || self.first_sync == FirstSync::AuditAndProof;
        let is_connected = self.stream().is_some() && !self.retries.is_recovering();
        let routine =
            self.audits.next_at().filter(|_| is_ready && is_connected && self.can_audit());
        routine.into_iter().chain(self.shortcut_at()).min()
    }

    /// When to audit for a barrier whose probe the stream has not reached. An audit does not show an
    /// object that came and went, so this is only for a consumer of the state.
    fn shortcut_at(&self) -> Option<Time> {
        let (asked_at, stream) = (self.barrier?.asked_at, self.stream()?);
        let probed_at = self.probes.markers().find(|it| it.sent.at >= asked_at)?.answered_at;
        let is_possible = self.settings.may_skip_backlog
            && self.audit.is_none()
            && self.freshness.is_synced()
            && !(self.retries.is_recovering() || stream.is_abandoned() || stream.is_mid_event())
            && (self.can_audit() && self.view.is_ordered() && self.view.knows_all())
            && (self.audits.is_on() && self.audits.may_start(probed_at))
            && self.shortcut.is_open(self.size(), self.settings.is_selective, asked_at);
        is_possible.then(|| stream.event_at().map_or(probed_at, |at| probed_at.max(at + LULL)))
    }

    pub(in crate::machine) fn shortcut_ends_by(&self) -> Option<Time> {
        let listing = self.audit.as_ref().filter(|it| it.is_shortcut() && it.pages().is_some());
        Some(listing.map(Audit::started_at).or_else(|| self.shortcut_at())? + LONGEST_SHORTCUT)
    }

    fn take_shortcut(&mut self, now: Time) {
        self.shortcut.take(now);
        let mut audit = Audit::new(Purpose::Shortcut, self.freshness.moment(now), &self.view, now);
        let pager = Pager::new(Some(shortcut::page_size(self.size())), None, true);
        audit.list(pager, &mut self.view, &mut self.out, now);
        self.audit = Some(audit);
    }

    pub(in crate::machine) fn on_audit_deadline(&mut self, now: Time) {
        match self.audit.as_ref().and_then(Audit::pages) {
            Some(pages) => self.fail_audit(Failure::stalled(pages.heard_at(), now), now),
            None if self.shortcut_at().is_some_and(|at| at <= now) => self.take_shortcut(now),
            None => self.start_audit(Purpose::Routine, now),
        }
    }

    fn can_audit(&self) -> bool {
        self.view.position().is_some() && self.probes.may_list() && !self.etcd.is_abandoned()
    }

    pub(super) fn can_audit_for_proof(&self) -> bool {
        self.can_audit()
            && self.view.is_ordered()
            && self.view.knows_all()
            && self.audits.can_stand_in(self.size(), self.freshness.limit())
    }

    /// Whether a barrier should wait for an audit to replace a claim that is only presumed.
    pub(in crate::machine) fn is_proof_pending(&self) -> bool {
        let basis = self.freshness.claim().map(|claim| claim.basis);
        basis == Some(Basis::Presumed(Unproven::TimeoutIgnored))
            && self.can_audit_for_proof()
            && !self.audits.has_failed()
    }

    pub(super) fn audit_for_proof(&mut self, as_of: Time, now: Time) {
        if self.audit.is_none() && self.audits.may_start(now) {
            self.audits.demand(as_of);
            self.start_audit(Purpose::Proof, now);
        }
    }

    /// Learns what a consumer has that began at a version. The state at that very version is the
    /// best baseline. A later one hides only the deletions that the stream has lost until then.
    pub(super) fn start_baseline(&mut self, now: Time) {
        let is_wanted = !self.is_relay() || self.settings.audit_interval.is_some();
        if is_wanted && self.view.has_gap() && self.audit.is_none() && self.can_audit() {
            self.start_audit(Purpose::Baseline, now);
        }
    }

    fn start_audit(&mut self, purpose: Purpose, now: Time) {
        let (recent_since, moment) = (self.audits.start(now), self.freshness.moment(now));
        let recent = self.probes.latest().filter(|marker| marker.sent.at >= recent_since);
        let (version, as_of) = match (self.view.horizon(), recent) {
            (Some(ours), _) if purpose == Purpose::Baseline && !self.settings.is_selective => {
                (self.if_exact_is_cheap(ours), moment)
            }
            // The list must not be behind what we have delivered.
            (Some(ours), Some(marker)) if version::is_ordered(&marker.version) => {
                let later = version::later(&marker.version, ours);
                (self.if_exact_is_cheap(later), marker.sent)
            }
            _ => (None, moment),
        };
        let mut audit =
            Audit::new(purpose, if version.is_some() { as_of } else { moment }, &self.view, now);
        if version.is_none() && self.view.is_ordered() && !self.audits.refuses_exact() {
            audit.count(&mut self.out, now);
        } else {
            audit.list(self.lists.pager(version, true), &mut self.view, &mut self.out, now);
        }
        self.audit = Some(audit);
    }

    fn if_exact_is_cheap(&self, version: &str) -> Option<String> {
        let is_cheap = version::is_ordered(version) && self.audits.is_exact_list_cheap(self.size());
        is_cheap.then(|| version.to_owned())
    }

    pub(in crate::machine) fn on_audit_input(&mut self, input: Input<'_>, now: Time) {
        if matches!(input, Input::FormatChanged) {
            return self.restart_audit(now);
        }
        let Some(audit) = &mut self.audit else { return };
        let Some(progress) = audit.handle(input, &mut self.view, &mut self.out, now) else {
            return;
        };
        match progress {
            Progress::Counted { version, objects } => {
                self.audits.counted(objects);
                let pager =
                    self.lists.pager(version.and_then(|it| self.if_exact_is_cheap(&it)), true);
                if let Some(audit) = &mut self.audit {
                    audit.list(pager, &mut self.view, &mut self.out, now);
                }
            }
            Progress::Listed => {
                let took = now.saturating_sub(audit.started_at());
                if audit.is_shortcut() {
                    self.shortcut.listed(self.size(), took, now);
                } else {
                    self.audits.listed(took, now);
                    self.shortcut.note_speed(self.size(), took);
                }
                self.judge_audit(now);
            }
            Progress::RolledBack { ours, server } if self.stream().is_some() => {
                self.audit = None;
                self.roll_back(ours, &server, now)
            }
            // A relist must not cut a backoff short.
            Progress::RolledBack { .. } => self.restart_audit(now),
            Progress::Failed(failure) => self.fail_audit(failure, now),
        }
    }

    /// Gives the verdict, if the stream has come far enough for one.
    pub(super) fn judge_audit(&mut self, now: Time) {
        let is_watching = self.stream().is_some();
        let Some(audit) = &mut self.audit else { return };
        let Some((listed, _)) = audit.settling() else { return };
        let has_passed = self.view.has_reached(listed);
        if has_passed {
            audit.adopt_unseen(&mut self.view);
        }
        // The consumer may have objects that we have not seen, and that the list no longer has.
        let can_tell = has_passed || !self.view.has_gap();
        if audit.suspects().len() == 0 && can_tell {
            self.pass_audit(now);
        } else if has_passed && is_watching && self.view.horizon().is_some() {
            self.convict(now);
        }
    }

    /// The stream has closed with nothing more to send, and has not reached the list's version.
    /// Tells whether that has led to a list.
    pub(super) fn settle_audit(&mut self, stream: &Stream, now: Time) -> bool {
        let Some(audit) = &mut self.audit else { return false };
        audit.adopt_unseen(&mut self.view);
        if audit.suspects().len() == 0 {
            self.pass_audit(now);
            return false;
        }
        // Events may be lost, or only late. The replica behind this connection may be frozen.
        let (listed, as_of) = (audit.settling().unwrap_or_default().0.to_owned(), audit.as_of());
        self.out.cancel(stream.request(), true);
        self.out.notify(Notice::Audited { misses: 0 });
        let is_behind = self.view.horizon().is_none_or(|ours| version::precedes(&listed, ours));
        self.out.notify(Notice::HistoryMerged);
        let version = if is_behind { None } else { self.if_exact_is_cheap(&listed) };
        self.relist(Plan::repair(version, as_of), Relist::Repair, now);
        true
    }

    fn pass_audit(&mut self, now: Time) {
        let Some(audit) = self.audit.take() else { return };
        let Some((listed, _)) = audit.settling() else { return };
        self.view.close_gap(listed);
        // Without an order, an event that acquits an object may be older than the list.
        let is_proof = version::is_ordered(listed) && self.view.knows_all();
        if !audit.is_shortcut() {
            self.schedule_audit(audit.started_at(), audit.as_of().map_or(now, |it| it.at));
            if audit.as_of().is_some() {
                self.out.notify(Notice::Audited { misses: 0 });
                self.out.emit(Event::Verified);
            }
        }
        if is_proof && let Some(as_of) = audit.as_of() {
            self.record(as_of, Basis::Audit, listed, now);
        }
        self.stop_awaiting_audit(now);
    }

    fn stop_awaiting_audit(&mut self, now: Time) {
        if self.first_sync == FirstSync::AuditAndProof {
            self.first_sync = FirstSync::Proof;
            self.announce_claim(now);
        }
    }

    fn convict(&mut self, now: Time) {
        let Some(audit) = self.audit.take() else { return };
        audit.suspects().for_each(|id| self.out.notify(Notice::CacheMiss(id.clone())));
        self.out.notify(Notice::Audited { misses: audit.suspects().len() });
        self.disprove(now);
        self.cancel(true, now);
        self.view.close_gap("");
        let version = self.view.horizon().and_then(|ours| self.if_exact_is_cheap(ours));
        if version.is_none() {
            self.out.notify(Notice::HistoryMerged);
        }
        self.relist(Plan::repair(version, audit.as_of()), Relist::Repair, now);
    }

    fn fail_audit(&mut self, failure: Failure, now: Time) {
        let Some(mut audit) = self.audit.take() else { return };
        let is_version_refused = audit.is_exact() && matches!(failure.code(), Some(400 | 422));
        let is_baseline_gone =
            audit.as_of().is_none() && matches!(failure, Failure::Expired | Failure::TooNew);
        if is_version_refused {
            self.audits.exact_was_refused();
        }
        if is_version_refused || is_baseline_gone {
            audit.cancel(false, &mut self.out);
            return self.audits.demand(now);
        }
        audit.cancel(failure.spoils_connection(), &mut self.out);
        if failure == Failure::Expired {
            self.lists.enlarge_pages();
        }
        // A role that may only watch is no fault, and a probe tells whether ours is one.
        if failure.code() == Some(403) && !self.audits.has_failed() {
            self.probes.owe(now);
        } else {
            self.out.notify(Notice::Failed(Step::Audit, failure));
        }
        self.audits.failed(failure, self.size(), &mut self.rng, now);
        if failure.spoils_connection() {
            self.leave_connection(now);
        }
        // An audit that cannot be had does not keep a restored watch from syncing.
        self.stop_awaiting_audit(now);
    }

    pub(super) fn restart_audit(&mut self, now: Time) {
        if let Some(mut audit) = self.audit.take() {
            audit.cancel(false, &mut self.out);
            self.audits.demand(now);
        }
    }
}
