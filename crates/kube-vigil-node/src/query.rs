//! What to watch, and the three things that can be done with it.

use kube_vigil::{ApiKind, Client, ErrorKind, internal, wait::Condition};
use napi_derive::napi;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{duration, feed::Feed, invalid, parse, store::Store, text, thrown};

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

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Options {
    namespace: Option<String>,
    all_namespaces: bool,
    name: Option<String>,
    label_selector: String,
    field_selector: String,
    metadata_only: bool,
    from_version: Option<String>,
    max_staleness: Option<f64>,
    audit_interval: Option<f64>,
    give_up_after: Option<f64>,
    retry_delay: Option<f64>,
    retry_limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Goal {
    conditions: Vec<String>,
    fail_on: Vec<String>,
    at_least: Option<usize>,
    timeout: Option<f64>,
}

#[napi]
pub struct Query {
    client: Client,
    kind: Kind,
    options: Options,
    closed: CancellationToken,
}

#[napi]
impl Query {
    pub(crate) fn new(client: Client, kind: Kind, options: Options) -> Self {
        Self { client, kind, options, closed: CancellationToken::new() }
    }

    #[napi]
    pub async fn watch(&self) -> napi::Result<Feed> {
        let query = self.unless_closed(self.build()).await?;
        let watch = query.watch();
        Ok(Feed::new(query.api_kind().clone(), watch.monitor(), watch))
    }

    /// The store is incomplete until its `synced` has returned.
    #[napi]
    pub async fn cache(&self) -> napi::Result<Store> {
        let query = self.unless_closed(self.build()).await?;
        let cache = internal::launch_cache(query.cache()).map_err(thrown)?;
        Ok(Store::new(query.api_kind().clone(), cache))
    }

    /// Gives the objects that met the goal.
    #[napi]
    pub async fn wait(&self, goal: String) -> napi::Result<Vec<String>> {
        let Goal { conditions, fail_on, at_least, timeout } = parse(&goal)?;
        let read = |texts: Vec<String>| -> napi::Result<Vec<Condition>> {
            texts.iter().map(|text| text.parse().map_err(thrown)).collect()
        };
        let (mut conditions, fail_on) = (read(conditions)?.into_iter(), read(fail_on)?);
        let first = conditions.next().ok_or_else(|| invalid("no condition was given"))?;
        self.unless_closed(async {
            let mut wait = self.build().await?.wait_until(first);
            wait = conditions.fold(wait, |wait, condition| wait.and(condition));
            wait = fail_on.into_iter().fold(wait, |wait, condition| wait.fail_on(condition));
            if let Some(objects) = at_least {
                wait = wait.at_least(objects);
            }
            if let Some(timeout) = timeout {
                wait = wait.timeout(duration("timeout", timeout)?);
            }
            Ok(wait.await.map_err(thrown)?.iter().map(text).collect())
        })
        .await
    }

    /// Ends all that was started from it, and each call that is pending.
    #[napi(catch_unwind)]
    pub fn close(&self) {
        self.closed.cancel();
    }

    async fn unless_closed<T>(
        &self,
        work: impl Future<Output = napi::Result<T>>,
    ) -> napi::Result<T> {
        let closed =
            || thrown(json!({"kind": ErrorKind::Closed, "message": "the watch was closed"}));
        self.closed.run_until_cancelled(work).await.ok_or_else(closed)?
    }

    async fn build(&self) -> napi::Result<kube_vigil::Query<Value>> {
        let options = &self.options;
        let mut query = self.client.dynamic(self.resolve().await?);
        query = match (&options.namespace, options.all_namespaces) {
            (Some(_), true) => return Err(invalid("give namespace or allNamespaces, not both")),
            (Some(namespace), false) => query.in_namespace(namespace),
            (None, false) if query.api_kind().is_namespaced() => {
                query.in_namespace(self.client.default_namespace())
            }
            (None, _) => query,
        };
        query = query.with_label_selector(&options.label_selector);
        query = query.with_field_selector(&options.field_selector);
        if let Some(name) = &options.name {
            query = query.named(name);
        }
        if options.metadata_only {
            query = query.metadata_only();
        }
        if let Some(version) = &options.from_version {
            query = query.from_version(version);
        }
        if let Some(limit) = options.max_staleness {
            query = query.max_staleness(duration("maxStaleness", limit)?);
        }
        query = match options.audit_interval {
            None => query,
            Some(0.0) => query.without_audit(),
            Some(interval) => query.audit_interval(duration("auditInterval", interval)?),
        };
        if let Some(patience) = options.give_up_after {
            query = query.give_up_after(duration("giveUpAfter", patience)?);
        }
        if let Some(delay) = options.retry_delay {
            query = query.retry_delay(duration("retryDelay", delay)?);
        }
        if let Some(retries) = options.retry_limit {
            query = query.retry_limit(retries);
        }
        Ok(query.cancel_on(self.closed.clone().cancelled_owned()))
    }

    async fn resolve(&self) -> napi::Result<ApiKind> {
        match &self.kind {
            Kind::Named(name) => self.client.resolve(name).await.map_err(thrown),
            // Across all namespaces, the two scopes have the same path.
            Kind::Exact { api_version, plural, kind: Some(kind) } => {
                Ok(ApiKind::namespaced(api_version, kind, plural))
            }
            Kind::Exact { api_version, plural, kind: None } => {
                let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
                let name = format!("{plural}.{version}.{group}");
                let found = self.client.resolve(&name).await.map_err(thrown)?;
                // A name may also match a short name, or the start of a group.
                if found.api_version() != api_version || found.plural() != plural {
                    let message = format!("the server has no {plural} in {api_version}");
                    return Err(thrown(
                        json!({"kind": ErrorKind::UnknownKind, "message": message}),
                    ));
                }
                Ok(found)
            }
        }
    }
}
