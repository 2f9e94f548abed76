//! What the watches of one client remember for each other.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use kube_vigil_proto::{Pace, STREAMING_REST};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A server chooses some of the texts, so their number needs a bound.
pub(super) const MOST_WARNINGS: usize = 256;

#[derive(Default)]
pub(super) struct Memory {
    /// When a streaming list of each resource last failed.
    streaming_failed_at: Mutex<HashMap<String, Instant>>,
    /// Resources whose protobuf could not be read.
    pub(super) needs_json: Mutex<HashSet<String>>,
    logged_warnings: Mutex<HashSet<String>>,
    /// With the time from which it counts.
    retries: Mutex<Option<(Pace, Instant)>>,
}

impl Memory {
    /// How long a retry must wait, so that watches that broke together do not come back together.
    pub(super) fn wait_for_turn(&self) -> Duration {
        let mut retries = self.retries.lock();
        let (pace, origin) = retries.get_or_insert_with(|| (Pace::of_retries(), Instant::now()));
        let now = origin.elapsed();
        pace.next_turn(now) - now
    }

    pub(super) fn note_streaming_failure(&self, resource: &str) {
        let mut failures = self.streaming_failed_at.lock();
        failures.retain(|_, at| at.elapsed() < STREAMING_REST);
        failures.insert(resource.into(), Instant::now());
    }

    pub(super) fn has_streaming_failed_lately(&self, resource: &str) -> bool {
        let failures = self.streaming_failed_at.lock();
        failures.get(resource).is_some_and(|at| at.elapsed() < STREAMING_REST)
    }

    pub(super) fn log_once(&self, warning: String) {
        let mut logged = self.logged_warnings.lock();
        if logged.len() < MOST_WARNINGS && !logged.contains(&warning) {
            tracing::warn!("{warning}");
            logged.insert(warning);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failure_to_stream_holds_for_one_resource_and_for_a_while() {
        let memory = Memory::default();
        memory.note_streaming_failure("pods");
        assert!(memory.has_streaming_failed_lately("pods"));
        assert!(!memory.has_streaming_failed_lately("secrets"));
        tokio::time::advance(STREAMING_REST).await;
        assert!(!memory.has_streaming_failed_lately("pods"));
    }
}
