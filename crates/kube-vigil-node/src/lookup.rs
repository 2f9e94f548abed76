//! Which kind a program means.

use std::{sync::OnceLock, time::Duration};

use kube_vigil::{ApiKind, Client, Error, ErrorKind};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::{Mutex, mpsc},
    time::Instant,
};

use crate::thrown;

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

type Search = futures_util::future::BoxFuture<'static, kube_vigil::Result<ApiKind>>;

pub(crate) struct Lookup {
    wanted: Kind,
    /// There is none for a kind that was given in full.
    unstarted: parking_lot::Mutex<Option<kube_vigil::Lookup<ApiKind>>>,
    search: Mutex<Option<(Search, mpsc::UnboundedReceiver<Error>)>>,
    pub(crate) started: Instant,
    pub(crate) found: OnceLock<ApiKind>,
}

impl Lookup {
    pub(crate) fn new(
        client: &Client,
        wanted: Kind,
        started: Instant,
        give_up_after: Option<Duration>,
        awaits_crd: bool,
    ) -> Self {
        let found = OnceLock::new();
        let mut lookup = match &wanted {
            Kind::Named(name) if awaits_crd => Some(client.look_up(name).await_crd()),
            Kind::Named(name) => Some(client.look_up(name)),
            Kind::Exact { api_version, plural, kind: Some(kind) } => {
                // Across all namespaces, the two scopes have the same path.
                found.get_or_init(|| ApiKind::namespaced(api_version, kind, plural));
                None
            }
            Kind::Exact { api_version, plural, kind: None } => {
                let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
                Some(client.look_up(format!("{plural}.{version}.{group}")))
            }
        };
        if let Some(limit) = give_up_after {
            lookup = lookup.map(|lookup| lookup.give_up_after(limit));
        }
        Self { wanted, unstarted: lookup.into(), search: None.into(), started, found }
    }

    /// Gives the fault if another attempt is due, and nothing once the kind is found. A limit of zero
    /// asks for a single attempt.
    pub(crate) async fn attempt(&self, limit: Duration) -> napi::Result<Option<Error>> {
        let mut search = self.search.lock().await;
        if let Some(lookup) = self.unstarted.lock().take() {
            let (sender, faults) = mpsc::unbounded_channel();
            let lookup = lookup
                .timeout(limit)
                .started_at(self.started.into_std())
                .on_retry(move |error| drop(sender.send(error.clone())));
            *search = Some((lookup.into_future(), faults));
        }
        let Some((search, faults)) = &mut *search else { return Ok(None) };
        let found = tokio::select! {
            found = search => found.map_err(thrown)?,
            Some(fault) = faults.recv() => return Ok(Some(fault)),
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
}
