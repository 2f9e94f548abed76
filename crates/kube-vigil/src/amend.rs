//! Writes that depend on what is stored, and start again if someone else wrote in between.

use std::time::Duration;

use kube_vigil_proto::Backoff;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Result, call::Call, object::decode_json, wire::media::MERGE_PATCH};

/// The parts of an object that are amended.
#[derive(Clone, Deserialize)]
#[cfg_attr(not(feature = "reconcile"), expect(dead_code))]
pub(crate) struct Stored {
    pub(crate) metadata: Metadata,
    #[serde(default)]
    pub(crate) status: Value,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
#[cfg_attr(not(feature = "reconcile"), expect(dead_code))]
pub(crate) struct Metadata {
    #[serde(default)]
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    finalizers: Option<Vec<String>>,
    pub(crate) annotations: Option<Value>,
}

impl Stored {
    /// The patch that adds or removes a finalizer, unless there is nothing to do.
    pub(crate) fn finalizer_patch(&self, finalizer: &str, present: bool) -> Option<Value> {
        let mut finalizers = self.metadata.finalizers.clone().unwrap_or_default();
        match (finalizers.iter().any(|known| known == finalizer), present) {
            (false, true) => finalizers.push(finalizer.into()),
            (true, false) => finalizers.retain(|known| known != finalizer),
            _ => return None,
        }
        Some(json!({"metadata": {"finalizers": finalizers}}))
    }
}

/// Sends the merge patch that `patch_for` makes from the stored state, and gives the new state. A
/// state that is `known` saves the first read.
pub(crate) async fn amend(
    read: Call,
    write: Call,
    mut known: Option<Stored>,
    patch_for: impl Fn(&Stored) -> Option<Value>,
) -> Result<Stored> {
    let mut contention = Contention::new(write.timeout);
    loop {
        let stored = match known.take() {
            Some(known) => known,
            None => decode_json(&read.bytes().await?)?,
        };
        let Some(mut patch) = patch_for(&stored) else { return Ok(stored) };
        patch["metadata"]["resourceVersion"] = stored.metadata.resource_version.into();
        match write.clone().body(MERGE_PATCH, patch.to_string()).bytes().await {
            Ok(answer) => return decode_json(&answer),
            Err(error) => contention.pause_after(error).await?,
        }
    }
}

/// Full jitter spreads out writers that all lost at the same moment.
const AFTER_CONFLICT: Backoff =
    Backoff { first: Duration::from_millis(35), longest: Duration::from_millis(1100), jitter: 1.0 };

/// Paces the attempts of a writer that keeps losing to others.
pub(crate) struct Contention {
    started: Instant,
    limit: Duration,
    conflicts: u32,
}

impl Contention {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit, conflicts: 0 }
    }

    /// Gives the error back unless it is a conflict and there is time for another attempt.
    pub(crate) async fn pause_after(&mut self, error: crate::Error) -> Result<()> {
        let pause = AFTER_CONFLICT.delay(self.conflicts);
        if !error.is_conflict() || self.started.elapsed() + pause >= self.limit {
            return Err(error);
        }
        self.conflicts += 1;
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
