//! For `kubectl-vigil` alone, which is released together with this crate. It promises no stability.

pub use crate::connect::{
    ResponseBody,
    internal::{send, send_streaming, with_environment},
};
use std::borrow::Cow;

pub use crate::watch::relay::{Relay, RelayRequest, Relayed, relay};
use crate::{Object, Query, wait::Wait};

/// An object as valid JSON on one line.
pub fn json<K>(object: &Object<K>) -> Cow<'_, [u8]> {
    object.json()
}

/// Judges the objects of `others` with the wait's own, and counts its timeout from `started`.
pub fn widen_wait<K>(
    mut wait: Wait<K>,
    others: Vec<Query<K>>,
    started: tokio::time::Instant,
) -> Wait<K> {
    wait.queries.extend(others);
    wait.started = Some(started);
    wait
}

/// A query's path and selectors, as checkpoints hold them.
pub fn describe<K>(query: &crate::Query<K>) -> crate::Result<String> {
    crate::checkpoint::describe(query)
}

/// [`Client::resolve_all`](crate::Client::resolve_all) in one attempt, for a caller that retries.
pub async fn resolve_once(
    client: &crate::Client,
    names: &[&str],
) -> crate::Result<Vec<crate::ApiKind>> {
    client.resolve_names(names, false).await
}
