//! Checks that the API server is on etcd's history.
//!
//! When etcd is restored under a running API server, its watch cache keeps the abandoned history,
//! and waits for a revision that etcd has not reached. Streams come from that cache, and on a
//! current server so do probes and lists, so all of them agree. Only a read of one key at an exact
//! version goes to etcd on every server, and etcd refuses a version from its future.

use std::time::Duration;

use fastrand::Rng;

use super::{outbox::Outbox, probes::Marker};
use crate::{
    Failure, Input, Request, RequestId, Time, backoff::Streaks, freshness::Moment, version,
};

/// A probe that fails beside a check is tried again at once, and one of the two is enough.
const LEAST_REST: Duration = Duration::from_millis(500);
/// Between checks of a server whose reads are of an abandoned history.
const RECHECK: Duration = Duration::from_secs(10);
/// Once etcd has overtaken such a cache, it takes the server up to about six minutes to find the
/// cache wrong. Only then does a list at an exact version come from etcd.
const SERVERS_OWN_CHECK: Duration = Duration::from_secs(420);

#[derive(Default)]
pub(super) struct EtcdCheck {
    run: Option<Run>,
    doubt: Doubt,
    /// The server has answered one, so a refusal is not for want of the feature.
    has_worked: bool,
    /// Whether a consistent read was ahead of the watch cache, and so did not come from that.
    /// `None` until a probe has been compared with it.
    reads_reach_etcd: Option<bool>,
    failures: Streaks,
    retry_at: Time,
}

enum Doubt {
    None,
    /// No check has followed our start, or our last list. A version that did not come from the
    /// cache says nothing of it, though it will feed our watch.
    Unchecked {
        is_from_cache: bool,
    },
    /// The server's reads were of this version when etcd did not have it.
    Abandoned {
        version: String,
        overtaken_at: Option<Time>,
        recheck_at: Time,
    },
}

impl Default for Doubt {
    fn default() -> Self {
        Self::Unchecked { is_from_cache: false }
    }
}

struct Run {
    request: RequestId,
    step: Step,
    ours: String,
    asked: Moment,
    waiting_since: Time,
}

#[derive(Clone, Copy)]
enum Step {
    /// With the time at which our version was listed, if that was just now.
    AskCache {
        listed: Option<Moment>,
    },
    CheckCache,
    CheckOurs {
        is_cache_abandoned: bool,
    },
}

#[derive(Debug)]
pub(super) enum Verdict {
    /// The server was on etcd's history at that moment, or there is no way to ask.
    Passed(Moment),
    /// So was our list, but the cache is not, so a watch would lead us astray.
    OnlyListsPass(Moment),
    /// etcd has not reached our version. Another list may mend that.
    RolledBack {
        ours: String,
    },
    /// The server's lists are of a history that etcd does not have.
    Abandoned {
        ours: String,
    },
    /// A list at an exact version can now be trusted.
    Overtaken,
    Failed(Failure),
}

impl EtcdCheck {
    pub(super) fn start(
        &mut self,
        ours: &str,
        listed: Option<Moment>,
        asked: Moment,
        out: &mut Outbox,
    ) {
        let ours = match &self.doubt {
            Doubt::Abandoned { version, .. } => version,
            _ => ours,
        };
        let (step, request) = match self.doubt {
            Doubt::Unchecked { is_from_cache: false } => {
                (Step::AskCache { listed }, Request::CacheVersion)
            }
            _ => (Step::CheckOurs { is_cache_abandoned: false }, Request::AtVersion(ours.into())),
        };
        let (request, ours) = (out.send(request), ours.to_owned());
        self.run = Some(Run { request, step, ours, asked, waiting_since: asked.at });
    }

    /// Starts a check that also shows whether this probe came from etcd, unless that has been asked.
    pub(super) fn compare_probe(
        &mut self,
        probe: &Marker,
        asked: Moment,
        out: &mut Outbox,
    ) -> bool {
        let is_due = self.reads_reach_etcd.is_none() && !self.is_in_doubt();
        if is_due {
            self.reads_reach_etcd = Some(false);
            let (request, ours) = (out.send(Request::CacheVersion), probe.version.clone());
            let step = Step::AskCache { listed: Some(probe.sent) };
            self.run = Some(Run { request, step, ours, asked, waiting_since: asked.at });
        }
        is_due
    }

    pub(super) fn cancel(&mut self, evict: bool, out: &mut Outbox) {
        if let Some(run) = self.run.take() {
            out.cancel(run.request, evict);
        }
    }

    /// Gives the verdict, once there is one. After `Failed`, call [`Self::back_off`].
    pub(super) fn handle(
        &mut self,
        input: &Input<'_>,
        out: &mut Outbox,
        now: Time,
    ) -> Option<Verdict> {
        self.has_worked |= matches!(input, Input::Failed(Failure::TooNew));
        let is_unsupported = matches!(input, Input::Failed(it) if self.is_unsupported(*it));
        let run = self.run.as_mut()?;
        let (step, request) = match (run.step, input) {
            (Step::AskCache { .. }, Input::PageEnded(page))
                if version::precedes(&run.ours, &page.version) =>
            {
                (Step::CheckCache, Request::AtVersion(page.version.clone()))
            }
            // A cache that is behind our list did not give it, so etcd did.
            (Step::AskCache { listed: Some(listed) }, Input::PageEnded(page))
                if version::precedes(&page.version, &run.ours) =>
            {
                (run.asked, self.reads_reach_etcd) = (listed, Some(true));
                return self.conclude(true, now);
            }
            (Step::AskCache { .. }, Input::PageEnded(_)) => (
                Step::CheckOurs { is_cache_abandoned: false },
                Request::AtVersion(run.ours.clone()),
            ),
            (Step::CheckCache, Input::Failed(Failure::TooNew)) => {
                (Step::CheckOurs { is_cache_abandoned: true }, Request::AtVersion(run.ours.clone()))
            }
            (Step::CheckOurs { .. }, Input::Failed(Failure::TooNew)) => {
                return self.conclude(false, now);
            }
            // etcd can only have compacted a version that it has reached.
            (_, Input::PageEnded(_) | Input::Failed(Failure::Expired)) => {
                self.has_worked |= !matches!(run.step, Step::AskCache { .. });
                return self.conclude(true, now);
            }
            _ if is_unsupported => return self.conclude(true, now),
            (_, &Input::Failed(failure)) => return Some(Verdict::Failed(failure)),
            (_, Input::FormatChanged) => {
                let (ours, asked) = (run.ours.clone(), run.asked);
                self.cancel(false, out);
                self.start(&ours, None, asked, out);
                return None;
            }
            _ => return None,
        };
        (run.step, run.request, run.waiting_since) = (step, out.send(request), now);
        None
    }

    /// Aggregated APIs need not know exact versions, and a role may be limited to watching.
    fn is_unsupported(&self, failure: Failure) -> bool {
        let has_lasted = self.failures.failures() >= 2;
        let is_refusal = matches!(failure.code(), Some(400 | 403..=406 | 422 | 501))
            || failure.code() == Some(500) && has_lasted;
        is_refusal && failure.retry_after().is_none() && !self.has_worked
    }

    fn conclude(&mut self, has_ours: bool, now: Time) -> Option<Verdict> {
        let Run { step, ours, asked, .. } = self.run.take()?;
        self.failures = Streaks::default();
        Some(match (std::mem::replace(&mut self.doubt, Doubt::None), has_ours) {
            (Doubt::None, false) => Verdict::RolledBack { ours },
            (Doubt::Abandoned { overtaken_at: Some(at), .. }, true)
                if now >= at + SERVERS_OWN_CHECK =>
            {
                Verdict::Overtaken
            }
            // The cache goes on from its abandoned state, so it lacks what etcd wrote meanwhile.
            (Doubt::Abandoned { overtaken_at, .. }, true) => {
                self.stay_abandoned(ours, overtaken_at.or(Some(now)), now)
            }
            (_, false) => self.stay_abandoned(ours, None, now),
            (_, true) if matches!(step, Step::CheckOurs { is_cache_abandoned: true }) => {
                Verdict::OnlyListsPass(asked)
            }
            (_, true) => Verdict::Passed(asked),
        })
    }

    fn stay_abandoned(
        &mut self,
        version: String,
        overtaken_at: Option<Time>,
        now: Time,
    ) -> Verdict {
        let ours = version.clone();
        self.doubt = Doubt::Abandoned { version, overtaken_at, recheck_at: now + RECHECK };
        Verdict::Abandoned { ours }
    }

    pub(super) fn back_off(&mut self, failure: Failure, rng: &mut Rng, now: Time) {
        self.retry_at = now + self.failures.fail(failure, None, rng).max(LEAST_REST);
    }

    /// A list of the abandoned version or later may be that cache's, and settles nothing.
    pub(super) fn listed(&mut self, listed: &str, is_from_cache: bool) {
        self.reads_reach_etcd = None;
        if !matches!(&self.doubt, Doubt::Abandoned { version, .. } if version::has_reached(listed, version))
        {
            self.doubt = Doubt::Unchecked { is_from_cache };
        }
    }

    /// The server has a new watch cache, or no check is possible.
    pub(super) fn clear_doubt(&mut self) {
        self.doubt = Doubt::None;
    }

    /// While this holds, nothing but a check shows that the server is on etcd's history.
    pub(super) fn is_in_doubt(&self) -> bool {
        !matches!(self.doubt, Doubt::None)
    }

    /// If so, a probe is a check too.
    pub(super) fn do_reads_reach_etcd(&self) -> bool {
        self.reads_reach_etcd == Some(true)
    }

    pub(super) fn has_worked(&self) -> bool {
        self.has_worked
    }

    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self.doubt, Doubt::Abandoned { .. })
    }

    pub(super) fn request(&self) -> Option<RequestId> {
        self.run.as_ref().map(|run| run.request)
    }

    pub(super) fn waiting_since(&self) -> Option<Time> {
        self.run.as_ref().map(|run| run.waiting_since)
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures.failures()
    }

    pub(super) fn retry_at(&self) -> Time {
        match self.doubt {
            Doubt::Abandoned { recheck_at, .. } => recheck_at.max(self.retry_at),
            _ => self.retry_at,
        }
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        if let Some(run) = &mut self.run {
            run.waiting_since += pause;
        }
    }
}
