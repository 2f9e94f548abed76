//! Compares what was delivered with a list, while the stream runs on.
//!
//! A difference is at first only a suspect, because its event may be on the way. It is a miss once
//! the stream has passed the list's version, or has shown by an idle, on-time close that it has
//! nothing more to send.
//!
//! A current server answers a consistent list from the very cache that feeds the stream, so the two
//! agree even about an event that the cache has lost. A list at an exact version may reach etcd.

use std::{collections::BTreeMap, time::Duration};

use super::{Delivery, Machine, Phase, Plan, Relist, schedule::MOST_PATIENCE, stream::IDLE};
use crate::{
    Basis, Event, Failure, Identity, Input, Notice, Output, Page, Pager, Request, RequestId, Step,
    Time, Turn, freshness::Moment, known::Known, version,
};

/// For a silent list. The limit on the view's age may be less than a list needs.
const PATIENCE: Duration = Duration::from_secs(25);
/// How far a healthy watch cache may lag behind a consistent read.
const SETTLE: Duration = Duration::from_millis(2500);
/// A stream that closes within this long is left to give the verdict.
const SOON: Duration = Duration::from_secs(4);
/// Where versions have no order, a stream that is never idle gives no verdict by itself. After
/// this many brief ones have closed on time, a suspect's event is no longer on the way.
const BUSY_CLOSES: u32 = 5;
/// A probe's version that is older than this may have been compacted.
const RECENT: Duration = Duration::from_secs(90);

type Key = (String, String);
/// The last event of each object that changed meanwhile.
type Changes = BTreeMap<Key, Identity>;

/// An audit that is under way.
pub(super) struct Audit {
    purpose: Purpose,
    stage: Stage,
    started_at: Time,
    /// The list is current as of then.
    as_of: Moment,
    version_at_start: String,
    /// How the list has each object that differs. The flag is false if it is not in the list.
    suspects: BTreeMap<Key, (Identity, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// To find what the stream has lost.
    Routine,
    /// To prove the view's age where a probe cannot. The watch cache's own list will do for that.
    Proof,
    /// To learn what a relay's client has, so that later audits have something to compare.
    Baseline,
}

enum Stage {
    /// Learns the server's version, and how much it would scan.
    Counting {
        request: RequestId,
        heard_at: Time,
        items: u64,
        changes: Changes,
    },
    Listing {
        request: RequestId,
        heard_at: Time,
        pager: Pager,
        is_exact: bool,
        changes: Changes,
    },
    /// Waits for the stream to explain the suspects.
    Settling {
        version: String,
        since: Time,
        busy_closes: u32,
    },
}

fn key_of(id: &Identity) -> Key {
    (id.namespace().to_owned(), id.name().to_owned())
}

impl Audit {
    pub(super) fn excuse(&mut self, pause: Duration) {
        self.started_at += pause;
        match &mut self.stage {
            Stage::Counting { heard_at: since, .. }
            | Stage::Listing { heard_at: since, .. }
            | Stage::Settling { since, .. } => *since += pause,
        }
    }

    fn acquit_if_explained(
        &mut self,
        key: &Key,
        change: Option<&Identity>,
        list_version: &str,
        known: &Known,
    ) {
        let Some((id, is_listed)) = self.suspects.get(key) else { return };
        let agrees = known.get(id.key()) == is_listed.then_some(id);
        let is_superseded =
            change.is_some_and(|change| !version::has_reached(list_version, change.version()));
        if agrees || is_superseded {
            self.suspects.remove(key);
        }
    }
}

impl Machine {
    pub(super) fn audit_request(&self) -> Option<RequestId> {
        match self.audit.as_ref()?.stage {
            Stage::Counting { request, .. } | Stage::Listing { request, .. } => Some(request),
            Stage::Settling { .. } => None,
        }
    }

    pub(super) fn is_auditing_for_proof(&self) -> bool {
        self.audit_request().is_some()
            && self.audit.as_ref().is_some_and(|audit| audit.purpose == Purpose::Proof)
    }

    /// While suspects wait, watches are brief: their close is the verdict.
    pub(super) fn awaits_audit_verdict(&self) -> bool {
        matches!(self.audit, Some(Audit { stage: Stage::Settling { .. }, .. }))
    }

    /// The stream broke off. Its silence meant nothing, and the next may be on another history.
    pub(super) fn distrust_earlier_streams(&mut self, now: Time) {
        self.audits.vouched = None;
        if let Some(Audit { stage: Stage::Settling { since, busy_closes, .. }, .. }) =
            &mut self.audit
        {
            (*since, *busy_closes) = (now, 0);
        }
    }

    pub(super) fn audit_change(&mut self, id: Identity) {
        // The stream is behind the audit, and could have more to send.
        self.audits.vouched.take_if(|(version, _)| version::precedes(id.version(), version));
        let Some(audit) = &mut self.audit else { return };
        match &mut audit.stage {
            Stage::Counting { changes, .. } | Stage::Listing { changes, .. } => {
                drop(changes.insert(key_of(&id), id))
            }
            Stage::Settling { version, .. } => {
                let version = version.clone();
                // One that came and went before the list is a suspect until it has gone.
                if version::precedes(id.version(), &version) {
                    audit.suspects.entry(key_of(&id)).or_insert_with(|| (id.clone(), false));
                }
                audit.acquit_if_explained(&key_of(&id), Some(&id), &version, &self.known);
            }
        }
    }

    pub(super) fn audit_deadline(&self) -> Option<Time> {
        let is_comparable = !self.recovery.is_recovering() && self.delivery != Delivery::Replayed;
        let stream = self.stream().filter(|_| is_comparable);
        match self.audit.as_ref().map(|audit| &audit.stage) {
            None => {
                self.last_resort_audit_at(stream?).into_iter().chain(self.routine_audit_at()).min()
            }
            Some(Stage::Counting { heard_at, .. } | Stage::Listing { heard_at, .. }) => {
                Some(*heard_at + (PATIENCE * (1 << self.audits.failures.min(2))).min(MOST_PATIENCE))
            }
            Some(Stage::Settling { since, .. }) => {
                let stream = stream?;
                let idle_at =
                    self.stops_flowing_at(stream).max(*since).max(stream.quiet_since()) + 2 * IDLE;
                (stream.closes_at() > idle_at + SOON).then_some(idle_at)
            }
        }
    }

    pub(super) fn on_audit_deadline(&mut self, now: Time) {
        match self.audit.as_ref().map(|audit| &audit.stage) {
            None if self.routine_audit_at().is_some_and(|at| now >= at) => {
                self.start_routine_audit(now)
            }
            None => self.audit_for_proof(now),
            Some(Stage::Counting { heard_at, .. } | Stage::Listing { heard_at, .. }) => {
                let silent_for = now.saturating_sub(*heard_at);
                self.fail_audit(Failure::Stalled { silent_for }, now);
            }
            Some(Stage::Settling { .. }) => {
                self.cancel(false, now);
                self.resume(true, now);
            }
        }
    }

    pub(super) fn audit_for_proof(&mut self, now: Time) {
        self.audits.last_resort_for = self.freshness.as_of();
        if self.audit.is_none() && self.is_ready_for_another_audit(now) {
            let stage = self.list_for_audit(None, now);
            self.begin_audit(Purpose::Proof, stage, self.freshness.moment(now), now);
        }
    }

    /// The state at the client's own version is the best baseline. If that is dear or gone, a later
    /// one hides only what the stream has lost until then.
    pub(super) fn start_baseline(&mut self, now: Time) {
        let is_first = !std::mem::replace(&mut self.audits.lacks_baseline, true);
        let exact = self.version().filter(|_| is_first).and_then(|ours| self.exact_version(ours));
        self.audits.demanded = false;
        // Only a count tells whether an exact list with selectors is dear.
        let must_count = is_first && self.settings.is_selective;
        let stage =
            if must_count { self.count_for_audit(now) } else { self.list_for_audit(exact, now) };
        self.begin_audit(Purpose::Baseline, stage, self.freshness.moment(now), now);
    }

    fn start_routine_audit(&mut self, now: Time) {
        if self.audits.lacks_baseline {
            return self.start_baseline(now);
        }
        // One that somebody asked for must see the writes before the call.
        let may_be_earlier = !std::mem::take(&mut self.audits.demanded)
            && !self.settings.is_selective
            && self.audits.failures == 0;
        let recent = self.probes.latest.clone().filter(|(_, sent)| {
            may_be_earlier
                && sent.at + RECENT.min(self.audit_interval().unwrap_or_default() / 3) >= now
        });
        let is_ordered = self.has_ordered_versions();
        let (stage, as_of) = match recent {
            Some((version, sent)) if self.exact_version(&version).is_some() => {
                (self.list_for_audit(self.exact_version(&version), now), sent)
            }
            _ if is_ordered => (self.count_for_audit(now), self.freshness.moment(now)),
            _ => (self.list_for_audit(None, now), self.freshness.moment(now)),
        };
        self.begin_audit(Purpose::Routine, stage, as_of, now);
    }

    fn begin_audit(&mut self, purpose: Purpose, stage: Stage, as_of: Moment, now: Time) {
        let version_at_start = self.version().unwrap_or_default().to_owned();
        let suspects = BTreeMap::new();
        self.audit =
            Some(Audit { purpose, stage, started_at: now, as_of, version_at_start, suspects });
    }

    /// The version to list at, given the server's. It must not be behind what we have delivered.
    fn exact_version(&self, server: &str) -> Option<String> {
        let ours = self.version().filter(|_| self.is_exact_list_cheap())?;
        Some(if version::compare(ours, server)?.is_gt() { ours } else { server }.to_owned())
    }

    fn count_for_audit(&mut self, now: Time) -> Stage {
        let request = self.send(Request::Count);
        Stage::Counting { request, heard_at: now, items: 0, changes: Changes::new() }
    }

    fn list_for_audit(&mut self, exact: Option<String>, now: Time) -> Stage {
        self.known.start_pass();
        let is_exact = exact.is_some();
        let pager = Pager::new(self.lists.page_size, exact, true);
        let request = self.send(pager.request());
        Stage::Listing { request, heard_at: now, pager, is_exact, changes: BTreeMap::new() }
    }

    fn set_audit_stage(&mut self, stage: Stage) {
        if let Some(audit) = &mut self.audit {
            audit.stage = stage;
        }
    }

    pub(super) fn on_audit_input(&mut self, input: Input<'_>, now: Time) {
        let Some(Audit { purpose, stage, suspects, .. }) = &mut self.audit else { return };
        let is_baseline = *purpose == Purpose::Baseline;
        if let Stage::Counting { heard_at, .. } | Stage::Listing { heard_at, .. } = stage {
            *heard_at = now;
        }
        match (stage, input) {
            (Stage::Counting { items, .. }, Input::Item(_)) => *items += 1,
            (Stage::Counting { items, .. }, Input::PageEnded(page)) => {
                let items = *items;
                self.on_counted(items, page, now);
            }
            // A role may be limited to what the selectors match.
            (Stage::Counting { .. }, Input::Failed(failure)) if failure.is_permanent() => {
                let stage = self.list_for_audit(None, now);
                self.set_audit_stage(stage);
            }
            (
                Stage::Listing { is_exact: true, .. },
                Input::Failed(Failure::Refused { code: 400 | 422, .. }),
            ) => {
                self.audits.exact_is_refused = true;
                self.restart_audit();
            }
            (
                Stage::Listing { is_exact: true, .. },
                Input::Failed(Failure::Expired | Failure::TooNew),
            ) if is_baseline => self.restart_audit(),
            (Stage::Listing { changes, .. }, Input::Item(id)) if is_baseline => {
                let has_newer_event = changes.contains_key(&key_of(&id));
                if !has_newer_event {
                    self.known.put(id, true, drop);
                }
            }
            (Stage::Listing { .. }, Input::Item(id)) if !self.known.tick_off(&id) => {
                suspects.insert(key_of(&id), (id, true));
            }
            (Stage::Listing { pager, .. }, Input::PageEnded(page)) => match pager.turn(page) {
                Ok(Turn::Next) => {
                    let next = pager.request();
                    let next = self.send(next);
                    if let Some(Audit { stage: Stage::Listing { request, .. }, .. }) =
                        &mut self.audit
                    {
                        *request = next;
                    }
                }
                Ok(Turn::Last { version }) => self.on_audit_listed(&version, now),
                Err(bad) => self.fail_audit(Failure::BadData(bad), now),
            },
            (_, Input::FormatChanged) => {
                self.audits.last_resort_for = None;
                self.restart_audit();
            }
            (_, Input::Failed(failure)) => self.fail_audit(failure, now),
            _ => {}
        }
    }

    fn on_counted(&mut self, items: u64, page: &Page, now: Time) {
        if self.settings.is_selective {
            let rest = if page.next.is_some() { page.remaining } else { Some(0) };
            self.audits.scanned = rest.map(|rest| rest.saturating_add(items));
        }
        if let Some(Audit {
            purpose: Purpose::Baseline,
            stage: Stage::Counting { changes, .. },
            version_at_start,
            ..
        }) = &mut self.audit
        {
            let (so_far, start) = (std::mem::take(changes), version_at_start.clone());
            let mut stage = self.list_for_audit(self.exact_version(&start).and(Some(start)), now);
            if let Stage::Listing { changes, .. } = &mut stage {
                *changes = so_far;
            }
            return self.set_audit_stage(stage);
        }
        // A lower version is a rollback, which only a list of the current state can confirm.
        let is_lower = self
            .audit
            .as_ref()
            .is_some_and(|audit| version::precedes(&page.version, &audit.version_at_start));
        let exact = self.exact_version(&page.version).filter(|_| !is_lower);
        let stage = self.list_for_audit(exact, now);
        self.set_audit_stage(stage);
    }

    fn on_audit_listed(&mut self, version: &str, now: Time) {
        let Some(started_at) = self.audit.as_ref().map(|audit| audit.started_at) else { return };
        self.note_audit_took(now.saturating_sub(started_at), now);
        if std::mem::take(&mut self.audits.lacks_baseline) {
            self.audit = None;
            return self.schedule_audit(started_at, started_at);
        }
        let Some(audit) = &mut self.audit else { return };
        let settling = Stage::Settling { version: version.to_owned(), since: now, busy_closes: 0 };
        let Stage::Listing { changes, .. } = std::mem::replace(&mut audit.stage, settling) else {
            return;
        };
        if version::precedes(version, &audit.version_at_start) {
            let ours = std::mem::take(&mut audit.version_at_start);
            if matches!(self.phase, Phase::Watching(_)) {
                return self.roll_back(ours, version, now);
            }
            // A relist must not cut a backoff short.
            (self.audit, self.audits.demanded) = (None, true);
            return;
        }
        for id in self.known.not_met() {
            audit.suspects.entry(key_of(id)).or_insert_with(|| (id.clone(), false));
        }
        for key in audit.suspects.keys().cloned().collect::<Vec<_>>() {
            audit.acquit_if_explained(&key, changes.get(&key), version, &self.known);
        }
        self.judge_audit(now);
    }

    /// Gives the verdict, if the stream has come far enough for one.
    pub(super) fn judge_audit(&mut self, now: Time) {
        let Some(Audit { stage: Stage::Settling { version, since, .. }, suspects, .. }) =
            &self.audit
        else {
            return;
        };
        if suspects.is_empty() {
            self.pass_audit(version.clone(), *since, now);
        } else if !matches!(self.phase, Phase::Watching(_)) {
            // A repair must not cut a backoff short. The next stream gives the verdict.
        } else if let Some(ours) = self.version().filter(|ours| version::has_reached(ours, version))
        {
            self.repair(Some(ours.to_owned()), now);
        }
    }

    fn pass_audit(&mut self, version: String, listed_at: Time, now: Time) {
        let Some(Audit { purpose, started_at, as_of, .. }) = self.audit.take() else { return };
        self.notify(Notice::Audited { misses: 0 });
        if purpose == Purpose::Routine {
            self.emit(Event::Verified);
            self.schedule_audit(started_at, as_of.at);
        }
        // Without an order, an event that acquits an object may be older than the list.
        if version::is_ordered(&version) {
            self.claim(as_of, Basis::Audit, &version, now);
            self.audits.vouched = Some((version, listed_at));
        }
        self.sync_if_ready(now);
    }

    /// A stream closed on time. If it was idle, it had sent all that its server knew. Tells
    /// whether that led to a repair.
    pub(super) fn settle_audit(&mut self, was_idle: bool, closed_at: Time, now: Time) -> bool {
        if let Some((version, _)) =
            self.audits.vouched.take_if(|(_, at)| was_idle && closed_at >= *at + SETTLE)
            && self.audits.expires_when_quiet
        {
            self.tell_of_merge(&version);
            self.advance(&version, now);
        }
        let Some(Audit { stage: Stage::Settling { version, since, busy_closes }, .. }) =
            &mut self.audit
        else {
            return false;
        };
        *busy_closes += 1;
        let is_ordered = version::is_ordered(version);
        if closed_at < *since + SETTLE || !was_idle && (is_ordered || *busy_closes < BUSY_CLOSES) {
            return false;
        }
        let exactly_at = is_ordered.then(|| version.clone());
        self.repair(exactly_at, now);
        true
    }

    fn tell_of_merge(&mut self, to: &str) {
        if let Some(ours) = self.version().filter(|ours| !version::has_reached(ours, to)) {
            self.notify(Notice::HistoryMerged { from: ours.to_owned(), to: to.to_owned() });
        }
    }

    fn repair(&mut self, exactly_at: Option<String>, now: Time) {
        let Some(Audit { suspects, as_of, .. }) = self.audit.take() else { return };
        let misses = suspects.len();
        for (id, _) in suspects.into_values() {
            self.notify(Notice::CacheMiss(id));
        }
        self.notify(Notice::Audited { misses });
        let exactly_at = exactly_at.and_then(|version| self.exact_version(&version));
        self.tell_of_merge(exactly_at.as_deref().unwrap_or_default());
        self.disprove(now);
        // The replica behind this connection may be frozen.
        let id = self.request().unwrap_or(self.last_request);
        self.outputs.push_back(Output::Cancel { id, evict: true });
        self.phase = Phase::Waiting { until: now };
        let plan = exactly_at.map_or(Plan::Current, |version| Plan::Repair { version, as_of });
        self.relist(plan, Relist::Repair, now);
    }

    fn fail_audit(&mut self, failure: Failure, now: Time) {
        let evict = failure.spoils_connection();
        self.outputs.extend(self.audit_request().map(|id| Output::Cancel { id, evict }));
        self.audit = None;
        if failure == Failure::Expired {
            self.lists.enlarge_pages();
        }
        // A role that may only watch is no fault. If probes turn out to work, the next refusal is one.
        if matches!(failure, Failure::Refused { code: 403, .. })
            && self.audits.failures == 0
            && !self.probes.is_failing()
        {
            self.note_refusal(true, now);
        } else {
            self.notify(Notice::Failed(Step::Audit, failure));
        }
        self.schedule_audit_retry(failure, now);
        // The probe takes another connection, and a quiet stream then follows it there.
        if evict && self.stream().is_some() {
            self.abandon_connection();
            self.cancel_probe();
            self.owe_check(now);
        }
        // An audit that cannot be had does not keep a restored watch from syncing.
        self.audits.holds_sync = false;
        self.sync_if_ready(now);
    }

    /// An audit that shares a spoiled connection would stall too, and report the same fault again.
    pub(super) fn restart_audit(&mut self) {
        if self.audit_request().is_some() {
            self.audits.demanded |= !self.is_auditing_for_proof();
            self.abandon_audit();
        }
    }

    /// A list does all that an audit does.
    pub(super) fn abandon_audit(&mut self) {
        self.outputs.extend(self.audit_request().map(|id| Output::Cancel { id, evict: false }));
        (self.audit, self.audits.vouched) = (None, None);
    }
}
