//! Says what a wait still lacks, and why it has ended.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::{GRACE, LastList, READ_TIMEOUT, Run};
use crate::{Error, ErrorKind, Health, Monitor, Object, State, wait::progress::Standing};

const NAMED_IN_PROGRESS: usize = 3;
const NAMED_AT_TIMEOUT: usize = 20;
const DIAGNOSED_AT_TIMEOUT: usize = 5;

impl<K: 'static> Run<K> {
    pub(super) fn report(&mut self) {
        if self.on_progress.is_none() {
            return;
        }
        let mut progress = self.judge.progress(NAMED_IN_PROGRESS, &self.diagnostics);
        // Ages would be news at every tick, so they are left out.
        if let Some(health) = self.troubled().map(Monitor::health) {
            let cause = health.last_error.map(|error| format!(" ({error})")).unwrap_or_default();
            match health.state {
                State::Syncing | State::Live => progress.summary += &cause,
                state => progress.trouble = Some(format!("the view is {state}{cause}")),
            }
        }
        if let Some(report) = &mut self.on_progress
            && self.reported.as_ref() != Some(&progress)
        {
            report(self.reported.insert(progress));
        }
    }

    fn troubled(&self) -> Option<&Monitor> {
        let monitors = || self.views.iter().map(|view| view.tracker.monitor());
        let in_state = |state| monitors().find(|monitor| monitor.state() == state);
        [State::Stale, State::Syncing, State::Reconnecting].into_iter().find_map(in_state)
    }

    async fn diagnose_once_more(&mut self, objects: Vec<Object<K>>, limit: Duration) {
        if self.judge.goal.is_readiness() {
            for (object, causes) in
                join_all(objects.into_iter().map(|it| self.diagnose(it, limit))).await
            {
                self.diagnostics.record(&object, causes, Instant::now());
            }
        }
    }

    pub(super) async fn explain_failure(&mut self, error: Error) -> Error {
        let Some((object, standing)) = self.judge.culprit.clone() else { return error };
        if standing == Standing::Failed {
            self.diagnostics.review(std::slice::from_ref(&object), Instant::now());
            self.diagnose_once_more(vec![object.clone()], READ_TIMEOUT).await;
        }
        // A failed pod's reason is its cause already.
        let cause = self.diagnostics.causes(object.uid()).first();
        match cause.filter(|cause| standing == Standing::Stuck || !cause.is_about(object.name())) {
            Some(cause) => Error::new(error.kind(), format!("{error}; {cause}")),
            None => error,
        }
    }

    pub(super) async fn explain_timeout(&mut self, limit: Duration) -> Error {
        let mut unmet = self.judge.unmet();
        unmet.truncate(DIAGNOSED_AT_TIMEOUT);
        self.diagnose_once_more(unmet, GRACE).await;
        let unmet = self.judge.progress(NAMED_AT_TIMEOUT, &self.diagnostics).summary;
        if self.is_checked() {
            return Error::new(ErrorKind::Timeout, format!("not met right now: {unmet}"));
        }
        let monitor = self.troubled().or(self.views.first().map(|view| view.tracker.monitor()));
        let health = monitor.map(Monitor::health);
        // The timeout was shorter than it takes for a 403 to be final.
        if let Some(Health { state: State::Syncing, last_error: Some(error), .. }) = &health
            && error.is_forbidden()
        {
            return error.clone();
        }
        let mut message = if self.is_single_check && self.judge.is_whole() {
            "cannot tell right now: ".to_owned()
        } else {
            format!("timed out after {limit:?}: ")
        };
        message += if self.judge.is_met() {
            "the condition holds, but only in a view that may be out of date"
        } else {
            &unmet
        };
        if let Some(health) = health {
            message += &format!("; the view was {health}");
        }
        if self.views.iter().any(|view| view.last_list != LastList::NotAwaited) {
            message += &format!("; a last list did not come in {GRACE:?}");
        }
        Error::new(ErrorKind::Timeout, message)
    }
}
