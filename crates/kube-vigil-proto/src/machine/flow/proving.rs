//! Sends probes and checks against etcd, and turns their answers into the view's age.

use super::Relist;
use crate::{
    Basis, Ending, Event, Failure, Input, Notice, Probed, Quirk, Step, Time, Unproven, Via,
    freshness::Moment,
    machine::{
        FirstSync, Machine, Phase, Plan,
        etcd_check::Verdict,
        probes::{Marker, Rollback},
        schedule::CACHE_LAG,
        strategy::{PollingCause, Strategy},
        stream::Stream,
    },
    version,
};

/// The age.
impl Machine {
    /// The view holds all that the server had at `moment`, when that was at `version`.
    pub(super) fn record(&mut self, moment: Moment, basis: Basis, version: &str, now: Time) {
        let before = self.freshness.claim().map(|claim| claim.basis);
        self.probes.forget_up_to(moment.at);
        if !self.freshness.record(moment, basis, version) {
            return;
        }
        if let Basis::Presumed(why) = basis {
            if before != Some(basis) {
                self.out.notify(Notice::Unproven(why));
            }
        } else if !self.can_check_etcd() && !self.etcd.is_abandoned() {
            self.etcd.clear_doubt();
            self.freshness.record_etcd_check(moment);
        }
        self.strategy.proven(basis == Basis::Bookmark);
        self.backlog.reset();
        self.announce_claim(now);
    }

    /// Claims the newest marker that our position has reached.
    pub(super) fn reach_markers(&mut self, basis: Basis, now: Time) {
        let reached = self.probes.markers().rfind(|it| self.view.has_reached(&it.version)).cloned();
        if let Some(marker) = reached {
            if basis != Basis::Probe {
                self.retries.forget_stalls();
            }
            self.record(marker.sent, basis, &marker.version, now);
        }
    }

    pub(super) fn announce_claim(&mut self, now: Time) {
        if self.freshness.claim().is_none() {
            return;
        }
        self.pass_barrier();
        self.out.emit(Event::Claimed);
        let is_ready = self.first_sync == FirstSync::Proof
            || self.first_sync == FirstSync::AuditAndProof && !self.probes.may_list();
        if is_ready {
            self.mark_synced(now);
        }
        self.review_freshness(now);
    }

    pub(in crate::machine) fn pass_barrier(&mut self) {
        let Some(claim) = self.freshness.claim() else { return };
        // A refusal may yet turn out to be a starting server's.
        let is_refusal_doubtful = claim.basis == Basis::Presumed(Unproven::MayNotList)
            && !self.probes.is_refused_for_good();
        if !is_refusal_doubtful && !self.is_proof_pending() {
            self.barrier.take_if(|barrier| barrier.asked_at <= claim.at);
        }
    }

    /// As of when the stream should be brought up to the server, sooner than the limit asks.
    pub(in crate::machine) fn proof_wanted_at(&self) -> Option<Time> {
        let is_presumed =
            self.freshness.claim().is_some_and(|it| matches!(it.basis, Basis::Presumed(_)));
        let asked_at = self.barrier.map(|barrier| barrier.asked_at);
        if is_presumed && asked_at.is_some() || self.freshness.kept_up_at() < asked_at {
            return asked_at;
        }
        // An audit gives the stream a moment to explain its suspects, unless a probe has gone anyway.
        let listed_at = self.audit.as_ref()?.settling()?.1;
        let probed_at = self.probes.markers().map(|it| it.sent.at).find(|at| *at >= listed_at);
        Some(probed_at.unwrap_or(Time::MAX).min(listed_at + CACHE_LAG))
    }

    /// The server is behind our version, so what we have delivered may be of an abandoned history.
    pub(super) fn roll_back(&mut self, ours: String, server: &str, now: Time) {
        if !server.is_empty() {
            // Whatever cache held an abandoned history, that version is not from it.
            self.etcd.clear_doubt();
        }
        self.cancel(false, now);
        self.out.notify(Notice::RolledBack { ours, server: server.to_owned() });
        self.disprove(now);
        self.relist(Plan::Current, Relist::Unexpected(Failure::TooNew), now);
    }

    pub(super) fn disprove(&mut self, now: Time) {
        self.freshness.disprove();
        self.out.emit(Event::Withdrawn);
        self.review_freshness(now);
    }
}

/// Probes.
impl Machine {
    /// When the probe in flight has hung, or the next is due.
    pub(in crate::machine) fn probe_deadline(&self) -> Option<Time> {
        match (self.probes.waiting_since(), self.stream()) {
            (Some(since), _) => Some(self.schedule().read_hangs_at(since, self.probes.failures())),
            (None, Some(stream)) if self.strategy.resumes() => {
                Some(self.schedule().next_probe_at(stream))
            }
            _ => None,
        }
    }

    pub(in crate::machine) fn on_probe_deadline(&mut self, now: Time) {
        match self.probes.waiting_since() {
            Some(since) => self.on_probe_failed(Failure::stalled(since, now), now),
            None => self.send_probe(now),
        }
    }

    pub(super) fn send_probe(&mut self, now: Time) {
        let not_before = self.schedule().shared_probe_bound(now);
        self.probes.send(not_before, &self.view, self.freshness.moment(now), &mut self.out);
    }

    pub(in crate::machine) fn on_probe_input(&mut self, input: Input<'_>, now: Time) {
        match input {
            Input::Probed(answer) => self.on_probed(answer, now),
            Input::FormatChanged => {
                self.probes.cancel(false, &mut self.out);
                self.send_probe(now);
            }
            Input::Failed(failure) => self.on_probe_failed(failure, now),
            _ => {}
        }
    }

    fn on_probed(&mut self, answer: &Probed, now: Time) {
        self.note_route(answer.route);
        let outcome = self.probes.answered(answer, &self.view);
        self.strategy.set_probes_refused(false);
        match outcome {
            Err(Rollback { ours }) => return self.roll_back(ours, &answer.version, now),
            Ok(Some(moment)) => self.infer_etcd_check(moment, now),
            Ok(None) => {}
        }
        self.reach_markers(Basis::Probe, now);
        self.start_awaited_watch(now);
    }

    fn start_awaited_watch(&mut self, now: Time) {
        if let Phase::Probing { is_round } = self.phase {
            // Only a brief watch is sure to bring its headers, with which a recovery ends.
            let is_proven = self.probes.has_just_proven() && !self.retries.awaits_watch();
            self.start_watch(is_round && !is_proven || self.schedule().needs_round(now), now);
        }
    }

    fn on_probe_failed(&mut self, failure: Failure, now: Time) {
        self.probes.cancel(failure.spoils_connection(), &mut self.out);
        if failure.spoils_connection() {
            self.leave_connection(now);
        }
        let holds_up_the_watch = matches!(self.phase, Phase::Probing { .. });
        if matches!(failure.code(), Some(400 | 403 | 405 | 422)) {
            self.probes.refused(!holds_up_the_watch, &mut self.rng, now);
        } else if holds_up_the_watch && self.probes.is_owed() {
            return self.recover(Step::Probe, failure, now);
        } else {
            let delay = self.probes.failed(failure, self.settings.retry_delay, &mut self.rng, now);
            self.report_failed_read(failure, delay.is_zero());
        }
        self.strategy.set_probes_refused(self.probes.is_refused());
        self.start_awaited_watch(now);
    }

    /// A broken connection takes the stream with it, and one fault is told once.
    fn report_failed_read(&mut self, failure: Failure, is_first: bool) {
        if failure != Failure::Network || !is_first {
            self.out.notify(Notice::Failed(Step::Probe, failure));
        }
    }
}

/// Checks against etcd.
impl Machine {
    /// It takes the right to list, and a server whose versions are etcd's.
    pub(super) fn can_check_etcd(&self) -> bool {
        self.view.is_ordered()
            && (self.etcd.has_worked() || !self.probes.has_low_versions())
            && !self.probes.is_watch_only()
            && !self.probes.is_refused_for_good()
    }

    /// Something other than a check has shown that the server was on etcd's history at that moment.
    pub(super) fn infer_etcd_check(&mut self, moment: Moment, now: Time) {
        if !self.etcd.is_in_doubt() && self.freshness.record_etcd_check(moment) {
            self.announce_claim(now);
        }
    }

    /// When the check in flight has hung, or the next is due.
    pub(in crate::machine) fn etcd_check_deadline(&self) -> Option<Time> {
        if let Some(since) = self.etcd.waiting_since() {
            return Some(self.schedule().read_hangs_at(since, self.etcd.failures()));
        }
        // While probes fail, a check would gain nothing.
        let is_connected = matches!(self.phase, Phase::Watching(_) | Phase::Probing { .. });
        if !is_connected
            || self.probes.is_owed() && self.stream().is_none()
            || self.probes.is_failing()
            || !self.can_check_etcd()
        {
            return None;
        }
        let asked_at = self.barrier.map(|barrier| barrier.asked_at);
        let holds_up_barrier =
            self.freshness.etcd_checked_at() < asked_at && self.freshness.kept_up_at() >= asked_at;
        let is_urgent =
            holds_up_barrier || self.etcd.is_in_doubt() || self.freshness.awaits_etcd_check();
        let at = if is_urgent { Time::ZERO } else { self.schedule().etcd_check_at() };
        // A probe's answer may make the check needless.
        let after_probe =
            self.probes.waiting_since().map(|since| since.min(at) + self.schedule().margin() / 4);
        Some(at.max(after_probe.unwrap_or_default()).max(self.etcd.retry_at()))
    }

    pub(in crate::machine) fn on_etcd_check_deadline(&mut self, now: Time) {
        if let Some(since) = self.etcd.waiting_since() {
            return self.on_etcd_check_input(&Input::Failed(Failure::stalled(since, now)), now);
        }
        let ours = self.view.horizon().or(self.view.position()).unwrap_or_default();
        let connection =
            self.stream().filter(|it| it.is_via(Via::Direct)).and_then(Stream::connection);
        let is_telling = |probe: &&Marker| {
            Some(probe.connection) == connection && version::precedes(ours, &probe.version)
        };
        if let Some(probe) = self.probes.latest().filter(is_telling)
            && !self.quirks.has_cached_reads()
            && self.etcd.compare_probe(probe, self.freshness.moment(now), &mut self.out)
        {
            return;
        }
        let probed = self.probes.latest().map_or("", |marker| &marker.version);
        self.etcd.start(
            version::later(ours, probed),
            None,
            self.freshness.moment(now),
            &mut self.out,
        );
    }

    pub(in crate::machine) fn on_etcd_check_input(&mut self, input: &Input<'_>, now: Time) {
        let Some(verdict) = self.etcd.handle(input, &mut self.out, now) else { return };
        if matches!(verdict, Verdict::Abandoned { .. } | Verdict::RolledBack { .. }) {
            self.probes.forget_false_rollbacks();
        }
        match verdict {
            Verdict::Passed(moment) => {
                if self.strategy == Strategy::Polling(PollingCause::AbandonedCache) {
                    self.strategy = Strategy::default();
                }
                self.infer_etcd_check(moment, now);
            }
            Verdict::OnlyListsPass(_) if self.is_relay() => return self.end(Ending::VersionGone),
            Verdict::OnlyListsPass(moment) => {
                self.strategy = Strategy::Polling(PollingCause::AbandonedCache);
                self.quirks
                    .tell_once(Quirk::AbandonedCache { lists_reach_etcd: true }, &mut self.out);
                if !matches!(self.phase, Phase::Checking { .. }) {
                    // The check came late, and a watch has been open meanwhile.
                    let ours = self.view.position().unwrap_or_default().to_owned();
                    return self.roll_back(ours, "", now);
                }
                self.infer_etcd_check(moment, now);
            }
            Verdict::RolledBack { ours } => return self.roll_back(ours, "", now),
            Verdict::Abandoned { ours } if !self.freshness.is_disproved() => {
                self.out.notify(Notice::RolledBack { ours, server: String::new() });
                self.quirks
                    .tell_once(Quirk::AbandonedCache { lists_reach_etcd: false }, &mut self.out);
                self.disprove(now);
            }
            Verdict::Abandoned { .. } => {}
            Verdict::Overtaken => {
                self.audits.avoid_cache();
                let plan = Plan::repair(self.view.horizon().map(str::to_owned), None);
                self.cancel(false, now);
                return self.relist(plan, Relist::Routine, now);
            }
            Verdict::Failed(failure) => {
                let has_hung = matches!(failure, Failure::Stalled { .. });
                self.etcd.cancel(has_hung, &mut self.out);
                self.report_failed_read(failure, self.etcd.failures() == 0);
                self.etcd.back_off(failure, &mut self.rng, now);
                if has_hung {
                    self.leave_connection(now);
                }
            }
        }
        self.go_on_after_list(now);
    }
}
