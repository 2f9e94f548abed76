//! What to watch, and the three things that can be done with it.

use std::time::Duration;

use kube_vigil::{Client, ErrorKind, wait::Condition};
use napi_derive::napi;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    duration,
    feed::Feed,
    invalid,
    lookup::{Kind, Lookup},
    parse,
    store::Store,
    text, thrown,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Options {
    namespace: Option<String>,
    all_namespaces: bool,
    name: Option<String>,
    label_selector: String,
    field_selector: String,
    metadata_only: bool,
    accept_unproven_age: bool,
    /// A kind whose CRD is not installed yet is looked up again.
    awaits_kind: bool,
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

/// Refuses a mistake in a goal before the server is needed, which may be down for long.
#[napi(catch_unwind)]
pub fn check_goal(goal: String) -> napi::Result<()> {
    let Goal { conditions, fail_on, .. } = parse(&goal)?;
    read(&conditions).and(read(&fail_on)).map(drop)
}

fn read(conditions: &[String]) -> napi::Result<Vec<Condition>> {
    conditions.iter().map(|text| text.parse().map_err(thrown)).collect()
}

#[napi]
pub struct Query {
    client: Client,
    lookup: Lookup,
    options: Options,
    closed: CancellationToken,
}

#[napi]
impl Query {
    pub(crate) fn new(
        client: Client,
        kind: Kind,
        options: Options,
        started: Instant,
    ) -> napi::Result<Self> {
        let give_up_after =
            options.give_up_after.map(|it| duration("giveUpAfter", it)).transpose()?;
        let lookup = Lookup::new(&client, kind, started, give_up_after, options.awaits_kind);
        Ok(Self { client, lookup, options, closed: CancellationToken::new() })
    }

    /// Call it first, and again for as long as it gives a fault.
    #[napi]
    pub async fn look_up(&self, timeout: Option<f64>) -> napi::Result<Option<String>> {
        let limit = timeout.map_or(Ok(Duration::MAX), |it| duration("a timeout", it))?;
        let fault = self.unless_closed(self.lookup.attempt(limit)).await?;
        Ok(fault.map(|error| json!(error).to_string()))
    }

    #[napi]
    pub async fn watch(&self) -> napi::Result<Feed> {
        let query = self.build()?;
        let watch = query.watch();
        Ok(Feed::new(query.api_kind().clone(), watch.monitor(), watch, Box::new(Duration::default)))
    }

    /// The store is incomplete until its `synced` has returned.
    #[napi]
    pub async fn cache(&self) -> napi::Result<Store> {
        let query = self.build()?;
        let cache = query.cache().start().map_err(thrown)?;
        Ok(Store::new(query.api_kind().clone(), cache))
    }

    /// Gives the objects that met the goal.
    #[napi]
    pub async fn wait(&self, goal: String) -> napi::Result<Vec<String>> {
        let Goal { conditions, fail_on, at_least, timeout } = parse(&goal)?;
        let (mut conditions, fail_on) = (read(&conditions)?.into_iter(), read(&fail_on)?);
        let first = conditions.next().ok_or_else(|| invalid("no condition was given"))?;
        self.unless_closed(async {
            let query = self.build()?;
            let mut wait = query.wait_until(first).started_at(self.lookup.started.into_std());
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

    fn namespace(&self, kind: &kube_vigil::ApiKind) -> Option<String> {
        let has_default = kind.is_namespaced() && !self.options.all_namespaces;
        let default = has_default.then(|| self.client.default_namespace().to_owned());
        self.options.namespace.clone().or(default)
    }

    fn build(&self) -> napi::Result<kube_vigil::Query<Value>> {
        let options = &self.options;
        let kind = self.lookup.found.get().ok_or_else(|| invalid("the kind was not looked up"))?;
        let mut query = self.client.dynamic(kind.clone());
        if options.namespace.is_some() && options.all_namespaces {
            return Err(invalid("give namespace or allNamespaces, not both"));
        }
        if let Some(namespace) = self.namespace(kind) {
            query = query.in_namespace(namespace);
        }
        query = query.with_label_selector(&options.label_selector);
        query = query.with_field_selector(&options.field_selector);
        if let Some(name) = &options.name {
            query = query.named(name);
        }
        if options.metadata_only {
            query = query.metadata_only();
        }
        if options.accept_unproven_age {
            query = query.accept_unproven_age();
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
}
