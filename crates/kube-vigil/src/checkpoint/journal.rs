//! One watch's use of a checkpoint.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use kube_vigil_proto::Backoff;

use super::{Claim, Cluster, Header, Progress, Record, Saved, Store, failure};
use crate::{Client, Result, engine::WatchSpec, selection::Collection};

const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(30), jitter: 0.5 };

pub(crate) struct Journal {
    store: Arc<dyn Store>,
    _claim: Claim,
    client: Client,
    watch: String,
    query: String,
    /// As saved, until it has been checked.
    cluster: Option<Cluster>,
}

impl Journal {
    pub(crate) async fn load(
        store: Arc<dyn Store>,
        spec: &WatchSpec,
        watch: &str,
    ) -> Result<(Self, Saved)> {
        let (client, query) = (spec.client.clone(), describe(spec)?);
        let mut claim = store.claim(watch).await?;
        let saved = Saved::decode(store.load(watch).await?, &query)?;
        let cluster =
            saved.header.as_ref().map(|header| header.cluster.clone()).or(claim.cluster.take());
        Ok((Self { store, _claim: claim, client, watch: watch.into(), query, cluster }, saved))
    }

    /// Must pass before anything is handled or saved.
    pub(crate) async fn check_cluster(&mut self) -> Result<()> {
        let mut failures = 0u32;
        let found = loop {
            let error = match Cluster::identify(&self.client).await {
                Ok(found) => break found,
                Err(error) => error,
            };
            tracing::warn!(watch = self.watch, "cannot tell yet which cluster this is: {error}");
            let asked = error.status().and_then(|status| status.retry_after).unwrap_or_default();
            let wait = BACKOFF.delay(failures).max(asked);
            tokio::time::sleep(wait.min(BACKOFF.longest)).await;
            failures = failures.saturating_add(1);
        };
        self.cluster = Some(match &self.cluster {
            Some(saved) => found.merge(saved).map_err(failure)?,
            None => found,
        });
        Ok(())
    }

    /// A record of `None` is removed.
    pub(crate) fn save(
        &self,
        progress: Progress,
        records: HashMap<Arc<str>, Option<Record>>,
    ) -> BoxFuture<'static, Result<()>> {
        let header =
            Header::new(self.query.clone(), self.cluster.clone().unwrap_or_default(), progress);
        let encode = |(key, record): (Arc<str>, Option<Record>)| {
            (key.to_string(), record.map(|it| it.encode()))
        };
        let changes = records.into_iter().map(encode).chain([header.encode()]).collect();
        let (store, watch) = (self.store.clone(), self.watch.clone());
        Box::pin(async move { store.save(&watch, changes).await })
    }
}

/// The path and selectors, for people. Checkpoints hold this text, so it must never change.
pub(crate) fn describe(spec: &WatchSpec) -> Result<String> {
    let Collection { mut path, label_selector, field_selector, .. } =
        spec.selection.widened().collection()?;
    if spec.selection.namespaces.is_some() {
        path += " in chosen namespaces";
    }
    let part = |word: &str, selector: String| {
        if selector.is_empty() { selector } else { format!(" with {word} {selector}") }
    };
    Ok(path + &part("labels", label_selector) + &part("fields", field_selector))
}
