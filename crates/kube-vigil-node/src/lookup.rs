//! Asks the server which kind is meant, and goes on asking while it cannot be reached.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kube_vigil::{
    ApiKind, Client, Error, ErrorKind,
    internal::{self, Backoff},
};
use serde::Deserialize;
use serde_json::json;

use crate::thrown;

/// As a watch has after a connection failure.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(10), jitter: 0.5 };

#[derive(Deserialize)]
#[serde(
    untagged,
    rename_all_fields = "camelCase",
    expecting = "the kind must be a name, such as \"pods\""
)]
pub(crate) enum Kind {
    /// Any name that kubectl takes.
    Named(String),
    /// Without `kind`, the server is asked for it.
    Exact { api_version: String, plural: String, kind: Option<String> },
}

pub(crate) struct Lookup {
    wanted: Kind,
    started: Instant,
    failures: AtomicU32,
    pub(crate) found: OnceLock<ApiKind>,
}

impl Lookup {
    pub(crate) fn new(wanted: Kind) -> Self {
        Self { wanted, started: Instant::now(), failures: 0.into(), found: OnceLock::new() }
    }

    /// Gives the fault if another attempt is due, and nothing once the kind is found.
    pub(crate) async fn attempt(
        &self,
        client: &Client,
        patience: Duration,
    ) -> napi::Result<Option<Error>> {
        let time_left = || patience.saturating_sub(self.started.elapsed());
        if let Some(earlier) = self.failures.fetch_add(1, Relaxed).checked_sub(1) {
            tokio::time::sleep(BACKOFF.delay(earlier).min(time_left())).await;
        }
        let found = match self.ask(client).await {
            Ok(found) => found,
            Err(error) if internal::may_pass(&error) && !time_left().is_zero() => {
                return Ok(Some(error));
            }
            Err(error) => return Err(thrown(error)),
        };
        // A name may also match a short name, or the start of a group.
        if let Kind::Exact { api_version, plural, .. } = &self.wanted
            && (found.api_version() != api_version || found.plural() != plural)
        {
            let message = format!("the server has no {plural} in {api_version}");
            return Err(thrown(json!({"kind": ErrorKind::UnknownKind, "message": message})));
        }
        self.found.get_or_init(|| found);
        Ok(None)
    }

    async fn ask(&self, client: &Client) -> kube_vigil::Result<ApiKind> {
        match &self.wanted {
            Kind::Named(name) => client.resolve(name).await,
            // Across all namespaces, the two scopes have the same path.
            Kind::Exact { api_version, plural, kind: Some(kind) } => {
                Ok(ApiKind::namespaced(api_version, kind, plural))
            }
            Kind::Exact { api_version, plural, kind: None } => {
                let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
                client.resolve(&format!("{plural}.{version}.{group}")).await
            }
        }
    }
}
