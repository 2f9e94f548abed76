//! `delete`, `delete_collection`, `delete_all` and `evict`.

use std::{marker::PhantomData, time::Duration};

use http::Method;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{BoxFuture, Query};
use crate::{
    Result,
    call::{Call, unless_missing},
    error::invalid,
    object::decode_json,
    selection::Collection,
    wire::media::JSON,
};

impl<K> Query<K> {
    /// Deletes the named object. That it is already gone is success.
    pub fn delete(&self) -> Delete<Deletion> {
        Delete::new(self, Scope::Object)
    }

    /// Deletes the objects that the query's selectors match. A namespaced kind needs a namespace.
    ///
    /// It fails if there is no selector, or if one is blank, as from a variable that was not set.
    pub fn delete_collection(&self) -> Delete<()> {
        Delete::new(self, Scope::Matching)
    }

    /// Deletes **every** object of the kind. A namespaced kind needs a namespace, and the query may
    /// have no selector.
    pub fn delete_all(&self) -> Delete<()> {
        Delete::new(self, Scope::All)
    }

    /// Deletes the named pod if its disruption budgets allow it; if not, the error has code 429.
    /// That the pod is already gone is success.
    pub fn evict(&self) -> Delete<()> {
        Delete::new(self, Scope::Eviction)
    }
}

/// What became of a deleted object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deletion {
    /// This call removed it.
    Removed,
    /// It is marked for deletion, and stays until its finalizers or its grace period are done.
    Pending,
    /// It was not there.
    AlreadyGone,
}

/// What happens to the objects that a deleted object owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Propagation {
    /// They are deleted after it.
    Background,
    /// They are deleted first, and it stays until they are gone.
    Foreground,
    /// They are kept.
    Orphan,
}

/// A deletion or an eviction. Await it to send it.
#[derive(derive_more::Debug)]
#[must_use = "nothing is deleted until this is awaited"]
#[debug("Delete({scope:?}, {query:?}, {options})")]
pub struct Delete<T> {
    query: Query<()>,
    scope: Scope,
    options: Value,
    outcome: PhantomData<fn() -> T>,
}

#[derive(Clone, Copy, Debug)]
enum Scope {
    Object,
    Matching,
    All,
    Eviction,
}

impl<T> Delete<T> {
    fn new<K>(query: &Query<K>, scope: Scope) -> Self {
        let mut options = json!({"apiVersion": "v1", "kind": "DeleteOptions"});
        // Where a delete has a body, the server ignores a dryRun in the URL.
        if query.settings.dry_run {
            options["dryRun"] = json!(["All"]);
        }
        Self { query: query.clone().cast(), scope, options, outcome: PhantomData }
    }

    /// What happens to dependents. The default is the kind's own, which for Jobs is to keep them.
    pub fn propagation(mut self, policy: Propagation) -> Self {
        self.options["propagationPolicy"] = json!(match policy {
            Propagation::Background => "Background",
            Propagation::Foreground => "Foreground",
            Propagation::Orphan => "Orphan",
        });
        self
    }

    /// How long a pod gets to shut down, rounded up to seconds. Zero removes it at once.
    pub fn grace_period(mut self, period: Duration) -> Self {
        let seconds = period.as_nanos().div_ceil(1_000_000_000);
        // The server counts in nanoseconds, where more would overflow into the past.
        self.options["gracePeriodSeconds"] = json!(i32::try_from(seconds).unwrap_or(i32::MAX));
        self
    }

    /// Fails with a conflict if the name now belongs to another object.
    pub fn if_uid(mut self, uid: impl Into<String>) -> Self {
        self.options["preconditions"]["uid"] = uid.into().into();
        self
    }

    /// Fails with a conflict if the object has changed.
    pub fn if_version(mut self, resource_version: impl Into<String>) -> Self {
        self.options["preconditions"]["resourceVersion"] = resource_version.into().into();
        self
    }

    fn call(self) -> Result<Call> {
        let Self { query, scope, options, .. } = self;
        // With a UID, a second attempt cannot hit a successor of the same name.
        let repeatable = options["preconditions"]["uid"].is_string();
        let collection = query.collection()?;
        let mut call = match scope {
            Scope::Object => query
                .call(Method::DELETE, query.object_path("delete")?)
                .body(JSON, options.to_string()),
            Scope::Matching | Scope::All => {
                check_reach(scope, &collection, query.selection.has_blank_selector)?;
                query
                    .call(Method::DELETE, collection.path)
                    .param("labelSelector", &collection.label_selector)
                    .param("fieldSelector", &collection.field_selector)
                    .body(JSON, options.to_string())
            }
            Scope::Eviction => {
                let resource = collection.kind.resource();
                if resource != "pods" {
                    return Err(invalid(format!("only pods can be evicted, not {resource}")));
                }
                let eviction = json!({
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": collection.name, "namespace": collection.namespace},
                    "deleteOptions": options,
                });
                let path = query.object_path("evict")? + "/eviction";
                query.write_call(Method::POST, path).body(JSON, eviction.to_string())
            }
        };
        call.repeatable = repeatable;
        Ok(call)
    }
}

impl IntoFuture for Delete<Deletion> {
    type Output = Result<Deletion>;
    type IntoFuture = BoxFuture<Deletion>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let answer = unless_missing(self.call()?.whole().await)?;
            Ok(answer.map_or(Deletion::AlreadyGone, |(head, body)| outcome(head.status, &body)))
        })
    }
}

impl IntoFuture for Delete<()> {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<()>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let scope = self.scope;
            // The body lists every deleted object.
            let answer = self.call()?.unread().await;
            match scope {
                Scope::Eviction => unless_missing(answer).map(drop),
                Scope::Object | Scope::Matching | Scope::All => answer,
            }
        })
    }
}

/// Refuses a deletion of many objects that may reach further than the caller meant.
fn check_reach(scope: Scope, collection: &Collection, has_blank_selector: bool) -> Result<()> {
    let has_selector =
        !collection.label_selector.is_empty() || !collection.field_selector.is_empty();
    let mistake = match scope {
        _ if collection.kind.is_namespaced() && collection.namespace.is_none() => {
            "deleting many objects needs a namespace: call in_namespace"
        }
        Scope::Matching if has_blank_selector || !has_selector => {
            "delete_collection needs a selector that is not empty: call delete_all to delete every object"
        }
        Scope::All if has_blank_selector || has_selector => {
            "delete_all takes no name or selector: call delete_collection"
        }
        _ => return Ok(()),
    };
    Err(invalid(mistake))
}

/// Depending on the kind, the answer is a Status or the object, whether it is gone or not.
fn outcome(status: http::StatusCode, answer: &[u8]) -> Deletion {
    #[derive(Default, Deserialize)]
    struct Answer {
        metadata: Metadata,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Metadata {
        deletion_timestamp: Option<IgnoredAny>,
        deletion_grace_period_seconds: Option<i64>,
        finalizers: Vec<IgnoredAny>,
    }

    let Answer { metadata } = decode_json(answer).unwrap_or_default();
    let held = metadata.deletion_grace_period_seconds != Some(0) || !metadata.finalizers.is_empty();
    let pending = match metadata.deletion_timestamp {
        Some(_) => held,
        None => status == http::StatusCode::ACCEPTED,
    };
    if pending { Deletion::Pending } else { Deletion::Removed }
}
