//! Compares what was delivered with a consistent list, while the stream runs on.
//!
//! A difference is at first only a suspect, because its event may be on the way. It is a miss once
//! the stream has passed the list's version, or has shown by an idle, on-time close that it has
//! nothing more to send.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Machine, Phase, Plan,
    listing::{Pager, Turn},
};
use crate::{
    Failure, Identity, Input, Notice, Output, Proof, RequestId, Step, Time, backoff::between,
    known::Known, liveness::MOST_PATIENCE, version,
};

const OBJECTS_PER_SECOND: u32 = 20;
/// The server spends at most one part in this many of its time on our audit.
const DUTY_CYCLE: u32 = 30;
/// The server keeps at least five minutes of history.
const INTERVAL_WITHIN_HISTORY: Duration = Duration::from_secs(270);
/// For a silent list. The silence limit is about the stream, and may be less than a list needs.
const PATIENCE: Duration = Duration::from_secs(25);
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A stream with no event for this long is not working through a backlog.
const IDLE: Duration = Duration::from_secs(1);
/// How far a healthy watch cache may lag behind a consistent read.
const SETTLE: Duration = Duration::from_millis(2500);
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);
/// Where versions have no order, a stream that is never idle gives no verdict by itself.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

type Key = (String, String);

#[derive(Default)]
pub(super) struct Audit {
    run: Option<Run>,
    due: Option<Time>,
    demanded: bool,
    /// What Retry-After asked for. It holds for an audit on demand too.
    not_before: Time,
    last_took: Duration,
    failures: u32,
    expires_when_quiet: bool,
    /// A clean audit's version and time. Events before it may still be on the way.
    vouched: Option<(String, Time)>,
}

struct Run {
    stage: Stage,
    started_at: Time,
    /// How the list has each object that differs. The flag is false if it is not in the list.
    suspects: BTreeMap<Key, (Identity, bool)>,
}

enum Stage {
    Listing {
        request: RequestId,
        heard_at: Time,
        pager: Pager,
        version_at_start: String,
        /// The last event of each object that changed meanwhile.
        changes: BTreeMap<Key, Identity>,
    },
    Settling {
        version: String,
        since: Time,
    },
}

fn key_of(id: &Identity) -> Key {
    (id.namespace().to_owned(), id.name().to_owned())
}

impl Run {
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

impl Audit {
    pub(super) fn request(&self) -> Option<RequestId> {
        match self.run.as_ref()?.stage {
            Stage::Listing { request, .. } => Some(request),
            Stage::Settling { .. } => None,
        }
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        match self.run.as_mut().map(|run| &mut run.stage) {
            Some(Stage::Listing { heard_at, pager, .. }) => {
                *heard_at += pause;
                pager.started_at += pause;
            }
            Some(Stage::Settling { since, .. }) => *since += pause,
            None => {}
        }
    }

    /// The stream broke off. Its silence meant nothing, and the next may be on another history.
    pub(super) fn distrust_stream(&mut self, now: Time) {
        self.vouched = None;
        if let Some(Run { stage: Stage::Settling { since, .. }, .. }) = &mut self.run {
            *since = now;
        }
    }

    /// A healthy watch met a 410, so this kind gets no bookmarks and only audits advance it.
    pub(super) fn expect_expiry_when_quiet(&mut self) {
        self.expires_when_quiet = true;
    }

    /// While suspects wait, watches are brief: their close is the verdict.
    pub(super) fn verdict_timeout(&self) -> Option<Duration> {
        matches!(self.run, Some(Run { stage: Stage::Settling { .. }, .. }))
            .then_some(VERDICT_TIMEOUT)
    }

    pub(super) fn note_change(&mut self, id: Identity, known: &Known) {
        // The stream is behind the audit, and could have more to send.
        self.vouched.take_if(|(version, _)| version::precedes(id.version(), version));
        let Some(run) = &mut self.run else { return };
        match &mut run.stage {
            Stage::Listing { changes, .. } => drop(changes.insert(key_of(&id), id)),
            Stage::Settling { version, .. } => {
                let version = version.clone();
                run.acquit_if_explained(&key_of(&id), Some(&id), &version, known);
            }
        }
    }
}

impl Machine {
    /// Audits as soon as the watch is connected and no audit is under way.
    pub fn audit_now(&mut self) {
        self.audit.demanded = !self.is_relay();
    }

    pub(super) fn audit_interval(&self) -> Option<Duration> {
        Some(self.chosen_audit_interval()?.max(self.gentlest_audit_interval()))
    }

    fn chosen_audit_interval(&self) -> Option<Duration> {
        let chosen = self.settings.audit_interval.filter(|_| !self.is_relay())?;
        Some(if self.audit.expires_when_quiet {
            chosen.min(INTERVAL_WITHIN_HISTORY)
        } else {
            chosen
        })
    }

    fn gentlest_audit_interval(&self) -> Duration {
        let by_size = Duration::from_secs(self.known.len() as u64) / OBJECTS_PER_SECOND;
        by_size.max(self.audit.last_took * DUTY_CYCLE)
    }

    /// The jitter is downward from the chosen interval, which is a bound, and upward from the gentlest.
    pub(super) fn schedule_audit(&mut self, last_look: Time) {
        let gentlest = self.gentlest_audit_interval();
        self.audit.failures = 0;
        self.audit.due = self.chosen_audit_interval().map(|chosen| {
            let least = gentlest.max(chosen * 17 / 20);
            let most = if gentlest > chosen { gentlest * 21 / 20 } else { chosen * 19 / 20 };
            last_look + between(least, most, &mut self.rng)
        });
    }

    pub(super) fn audit_deadline(&self) -> Option<Time> {
        let stream = match &self.phase {
            Phase::Watching(stream) if !self.troubled && self.synced => Some(stream),
            _ => None,
        };
        match self.audit.run.as_ref().map(|run| &run.stage) {
            None if self.audit.demanded => stream.map(|_| self.audit.not_before),
            None => stream.and(self.audit.due).map(|due| due.max(self.audit.not_before)),
            Some(Stage::Listing { heard_at, .. }) => Some(*heard_at + self.audit_patience()),
            Some(Stage::Settling { since, .. }) => {
                let stream = stream?;
                let idle_at = stream.idle_since.max(*since) + IDLE;
                let is_soon_over = stream.lasts_at_most(VERDICT_TIMEOUT)
                    || stream.closes_at() <= idle_at + 2 * VERDICT_TIMEOUT;
                (!is_soon_over).then_some(idle_at)
            }
        }
    }

    fn audit_patience(&self) -> Duration {
        (PATIENCE * (1 << self.audit.failures.min(2))).min(MOST_PATIENCE)
    }

    pub(super) fn on_audit_deadline(&mut self, now: Time) {
        match self.audit.run.as_ref().map(|run| &run.stage) {
            None => self.start_audit(now),
            Some(Stage::Listing { heard_at, .. }) => {
                self.fail_audit(
                    Failure::Stalled { silent_for: now.saturating_sub(*heard_at) },
                    now,
                );
            }
            Some(Stage::Settling { .. }) => {
                self.cancel(false, now);
                self.attempt(now);
            }
        }
    }

    fn start_audit(&mut self, now: Time) {
        self.audit.demanded = false;
        self.known.start_pass();
        let (pager, request) = self.lists.pager(None, true, now);
        let stage = Stage::Listing {
            request: self.send(request),
            heard_at: now,
            pager,
            version_at_start: self.version().unwrap_or_default().to_owned(),
            changes: BTreeMap::new(),
        };
        self.audit.run = Some(Run { stage, started_at: now, suspects: BTreeMap::new() });
    }

    pub(super) fn on_audit_input(&mut self, input: Input<'_>, now: Time) {
        let Some(Run { stage: Stage::Listing { heard_at, pager, .. }, suspects, .. }) =
            &mut self.audit.run
        else {
            return;
        };
        *heard_at = now;
        match input {
            Input::Item(id) if !self.known.tick_off(&id) => {
                drop(suspects.insert(key_of(&id), (id, true)))
            }
            Input::PageEnded(page) => match pager.turn(page) {
                Ok(Turn::Next(next)) => {
                    let next = self.send(next);
                    if let Some(Run { stage: Stage::Listing { request, .. }, .. }) =
                        &mut self.audit.run
                    {
                        *request = next;
                    }
                }
                Ok(Turn::Last { version }) => self.on_audit_listed(&version, now),
                Err(bad) => self.fail_audit(Failure::BadData(bad), now),
            },
            Input::Failed(failure) => self.fail_audit(failure, now),
            _ => {}
        }
    }

    fn on_audit_listed(&mut self, version: &str, now: Time) {
        let Some(run) = &mut self.audit.run else { return };
        let settling = Stage::Settling { version: version.to_owned(), since: now };
        let Stage::Listing { pager, version_at_start, changes, .. } =
            std::mem::replace(&mut run.stage, settling)
        else {
            return;
        };
        self.audit.last_took = now.saturating_sub(pager.started_at);
        if version::precedes(version, &version_at_start) {
            if matches!(self.phase, Phase::Watching(_)) {
                return self.roll_back(version_at_start, version, now);
            }
            // A relist must not cut a backoff short.
            (self.audit.run, self.audit.demanded) = (None, true);
            return;
        }
        for id in self.known.not_met() {
            run.suspects.entry(key_of(id)).or_insert_with(|| (id.clone(), false));
        }
        for key in run.suspects.keys().cloned().collect::<Vec<_>>() {
            run.acquit_if_explained(&key, changes.get(&key), version, &self.known);
        }
        self.judge_audit(now);
    }

    /// Gives the verdict, if the stream has come far enough for one.
    pub(super) fn judge_audit(&mut self, now: Time) {
        let Some(Run { stage: Stage::Settling { version, since }, suspects, started_at }) =
            &self.audit.run
        else {
            return;
        };
        if suspects.is_empty() {
            let started_at = *started_at;
            self.audit.vouched = version::is_ordered(version).then(|| (version.clone(), *since));
            self.audit.run = None;
            self.notify(Notice::Audited { misses: 0 });
            self.confirm(Proof::Audit, started_at, now);
            self.schedule_audit(started_at);
        } else if !matches!(self.phase, Phase::Watching(_)) {
            // A repair must not cut a backoff short. The next stream gives the verdict.
        } else if let Some(ours) = self.version().filter(|ours| version::has_reached(ours, version))
        {
            self.repair(Some(ours.to_owned()), now);
        } else if !version::is_ordered(version) && now >= *since + LONGEST_WAIT {
            self.repair(None, now);
        }
    }

    /// A stream closed on time. If it was idle, it had sent all that its server knew. Tells
    /// whether that led to a repair.
    pub(super) fn settle_audit(&mut self, idle_since: Time, now: Time) -> bool {
        if now < idle_since + IDLE {
            return false;
        }
        if let Some((version, _)) = self.audit.vouched.take_if(|(_, at)| now >= *at + SETTLE) {
            self.advance_if_later(&version);
        }
        let exactly_at = match self.audit.run.as_ref().map(|run| &run.stage) {
            Some(Stage::Settling { since, .. }) if now < *since + SETTLE => return false,
            Some(Stage::Settling { version, .. }) if version::is_ordered(version) => {
                let ours = self.version().filter(|ours| version::precedes(version, ours));
                Some(ours.unwrap_or(version).to_owned())
            }
            Some(Stage::Settling { .. }) => None,
            _ => return false,
        };
        self.repair(exactly_at, now);
        true
    }

    fn repair(&mut self, exactly_at: Option<String>, now: Time) {
        let Some(Run { suspects, started_at: as_of, .. }) = self.audit.run.take() else { return };
        let plan = exactly_at.map_or(Plan::Current, |version| Plan::Repair { version, as_of });
        self.is_disproved = true;
        let misses = suspects.len();
        suspects.into_values().for_each(|(id, _)| self.notify(Notice::CacheMiss(id)));
        self.notify(Notice::Audited { misses });
        // The replica behind this connection may be frozen.
        let id = self.request().unwrap_or(RequestId(self.requests_sent));
        self.outputs.push_back(Output::Cancel { id, evict: true });
        self.phase = Phase::Waiting { until: now };
        self.on_probation = false;
        self.relist(plan, Failure::Expired, now);
    }

    fn fail_audit(&mut self, failure: Failure, now: Time) {
        let evict = failure.spoils_connection();
        self.outputs.extend(self.audit.request().map(|id| Output::Cancel { id, evict }));
        self.audit.run = None;
        self.audit.failures = self.audit.failures.saturating_add(1);
        if failure == Failure::Expired {
            self.lists.enlarge_pages();
        }
        self.audit.not_before = now + failure.retry_after().unwrap_or_default();
        let longest = (RETRY_AFTER * (1 << (self.audit.failures - 1).min(4)))
            .min(self.audit_interval().unwrap_or(Duration::MAX));
        self.audit.due = Some(now + between(longest / 2, longest, &mut self.rng));

        // A replica that has lost etcd keeps its streams open and closes them on time. Only a
        // consistent read shows it, so the stream must pass a check before it is believed again.
        if evict && matches!(self.phase, Phase::Watching(_)) {
            self.cancel(true, now);
            self.fail_in(Step::Audit, failure, now);
        } else {
            self.notify(Notice::Failed(Step::Audit, failure));
        }
    }

    /// An audit that shares a spoiled connection would stall too, and report the same fault again.
    pub(super) fn restart_audit(&mut self) {
        if self.audit.request().is_some() {
            self.abandon_audit();
            self.audit.demanded = true;
        }
    }

    /// A list does all that an audit does.
    pub(super) fn abandon_audit(&mut self) {
        self.outputs.extend(self.audit.request().map(|id| Output::Cancel { id, evict: false }));
        self.audit.run = None;
        self.audit.vouched = None;
    }
}
