//! How to ask for a log from a position on.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::position::Position;
use crate::{ErrorKind, Result};

/// A quiet log cannot be told from a stalled one, so the server is asked again after this long.
/// The time doubles while that shows nothing new.
pub(super) const SILENCE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(60));

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Follow,
    Rest,
    /// What is left of the run before the latest.
    Previous,
}

impl Request {
    /// `chosen` is what the user asked for at `started_at`. Its `tailLines` gives way to `tail`.
    pub(super) fn parameters(
        self,
        chosen: &BTreeMap<&'static str, String>,
        started_at: Instant,
        position: &Position,
        tail: Option<usize>,
    ) -> BTreeMap<&'static str, String> {
        let mut parameters = chosen.clone();
        parameters.retain(|name, _| match *name {
            "sinceSeconds" | "sinceTime" => position.is_at_start(),
            name => !matches!(name, "follow" | "tailLines"),
        });
        // The limit must not move on while we wait or retry.
        parameters.entry("sinceSeconds").and_modify(|seconds| {
            *seconds = (seconds.parse().unwrap_or(0) + started_at.elapsed().as_secs()).to_string();
        });
        parameters.extend(position.resume_at().map(|time| ("sinceTime", time.to_string())));
        parameters.extend(tail.map(|lines| ("tailLines", lines.to_string())));
        parameters.insert("timestamps", "true".into());
        match self {
            Self::Follow => parameters.insert("follow", "true".into()),
            Self::Previous => parameters.insert("previous", "true".into()),
            Self::Rest => None,
        };
        parameters
    }
}

/// None if the kubelet has no log of a previous run.
pub(super) fn unless_absent<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.code() == Some(400) || error.kind() == ErrorKind::BadData => Ok(None),
        outcome => outcome.map(Some),
    }
}
