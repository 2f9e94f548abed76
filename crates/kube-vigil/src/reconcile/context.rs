//! What a call is given beside its object.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::owner::with_owner;
use crate::{
    Client, Error, Object, OwnerReference, Result,
    amend::{Stored, amend},
    cache::Origin,
    call::{Call, names_unknown_fields, unless_missing},
    error::invalid,
    object::{decode_json, to_json},
    selection::path,
    writes::OwnWrites,
};

/// The client, and helpers that act for the object of one call.
#[derive(Clone, derive_more::Debug)]
#[debug("Context({:?}, ..)", _0.object.id())]
pub struct Context(Arc<Shared>);

struct Shared {
    origin: Arc<Origin>,
    cache: Arc<dyn OwnWrites>,
    object: Object<()>,
    failures: u32,
    wrote_elsewhere: AtomicBool,
}

impl Context {
    pub(super) fn new(
        origin: Arc<Origin>,
        cache: Arc<dyn OwnWrites>,
        object: Object<()>,
        failures: u32,
    ) -> Self {
        let wrote_elsewhere = AtomicBool::new(false);
        Self(Arc::new(Shared { origin, cache, object, failures, wrote_elsewhere }))
    }

    /// The client that the object's cache came from.
    pub fn client(&self) -> &Client {
        &self.0.origin.client
    }

    /// How many calls for this object have just failed in a row.
    pub fn failures(&self) -> u32 {
        self.0.failures
    }

    /// Says that this call writes by other means than the caches' own client, as with another
    /// client or another program. The object's next call then waits for every cache to
    /// [catch up](crate::Cache::catch_up). Call it before the write.
    pub fn writes_elsewhere(&self) {
        self.0.wrote_elsewhere.store(true, Ordering::Relaxed);
    }

    pub(super) fn object(&self) -> &Object<()> {
        &self.0.object
    }

    pub(super) fn wrote_elsewhere(&self) -> bool {
        self.0.wrote_elsewhere.load(Ordering::Relaxed)
    }

    /// Makes the object the controlling owner of `child`, which is yet to be written. Kubernetes
    /// then deletes the child with it, and [`owns`](super::Reconciler::owns) finds it.
    ///
    /// A child with no namespace gets the owner's. It fails if the child is in another namespace,
    /// or names another controller. A cluster-scoped child cannot have an owner in a namespace: that
    /// fails here for a built-in kind, and otherwise at the write. What is stored under the child's name is not looked at.
    pub fn set_owner<T: Serialize + DeserializeOwned>(&self, child: &mut T) -> Result<()> {
        let Shared { origin, object, .. } = &*self.0;
        let ours = OwnerReference {
            api_version: origin.kind.api_version().into(),
            kind: origin.kind.kind().into(),
            name: object.name().into(),
            uid: object.uid().into(),
            controller: true,
            block_owner_deletion: true,
        };
        let owned = with_owner(to_json(child)?, &ours, object.namespace())?;
        let typed: T = decode_json(owned.to_string().as_bytes())?;
        let owners = &to_json(&typed)?["metadata"]["ownerReferences"];
        if !owners.as_array().into_iter().flatten().any(|owner| owner["uid"] == ours.uid) {
            return Err(invalid(
                "the child's type has no metadata.ownerReferences: add that field",
            ));
        }
        *child = typed;
        Ok(())
    }

    /// Sets one of the object's `status.conditions`, with the generation that this call was given.
    /// A `status` of `None` is `Unknown`. Other conditions are kept, `lastTransitionTime` moves
    /// only with the status, and nothing is written if the cache shows it so already.
    ///
    /// It needs the rights to get the object, and to patch its `status` subresource.
    pub async fn set_condition(
        &self,
        condition_type: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: &str,
    ) -> Result<()> {
        let status = status.into().map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let mut wanted =
            json!({"type": condition_type, "status": status, "reason": reason, "message": message});
        if let Some(generation) = self.0.object.generation() {
            wanted["observedGeneration"] = generation.into();
        }
        let is_written = match self.write_condition(wanted).await {
            Err(error) if error.is_not_found() => false,
            outcome => outcome?,
        };
        // For a custom kind, the server says the same of a missing object and a missing subresource.
        if !is_written && unless_missing(self.request(Method::GET, "")?.bytes().await)?.is_some() {
            let kind = self.0.origin.kind.kind();
            return Err(invalid(format!(
                "cannot set a condition: {kind} has no status subresource"
            )));
        }
        Ok(())
    }

    /// Tells whether the server has found the object's status.
    async fn write_condition(&self, mut wanted: Value) -> Result<bool> {
        let now = jiff::Timestamp::now();
        let mut has_times = true;
        loop {
            let patch_for = |stored: &Stored| {
                condition_patch(&stored.status, &wanted, has_times.then_some(now))
            };
            let error = match self.amend("/status", patch_for).await {
                Err(error) if names_unknown_fields(&error) => error,
                outcome => return Ok(outcome?.is_some()),
            };
            // A schema may do without the fields that we add, and those that the caller left empty.
            let is_unknown = |field: &str| names_unknown_member(&error, field);
            let before = (wanted.clone(), has_times);
            has_times &= !is_unknown("lastTransitionTime");
            if let Value::Object(fields) = &mut wanted {
                fields.retain(|field, value| {
                    !is_unknown(field) || field != "observedGeneration" && *value != ""
                });
            }
            if before == (wanted.clone(), has_times) {
                return Err(error);
            }
        }
    }

    /// The cache then gets an event, be it of this write or of one that made it needless.
    pub(super) async fn add_finalizer(&self, name: &str) -> Result<()> {
        let stored = self.amend("", |stored| stored.finalizer_patch(name, true)).await?;
        match stored.filter(|stored| stored.metadata.uid == self.0.object.uid()) {
            Some(stored) if stored.finalizer_patch(name, true).is_some() => {
                Err(invalid(format!("the server drops the finalizer {name}")))
            }
            Some(stored)
                if stored.metadata.resource_version == self.0.object.resource_version() =>
            {
                Err(invalid(format!("the cache's transform drops the finalizer {name}")))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn remove_finalizer(&self, name: &str) -> Result<()> {
        self.amend("", |stored| stored.finalizer_patch(name, false)).await.map(drop)
    }

    /// There is none if the server finds no such thing. A successor of the same name is left alone.
    pub(super) async fn amend(
        &self,
        subresource: &str,
        patch_for: impl Fn(&Stored) -> Option<Value>,
    ) -> Result<Option<Stored>> {
        let Shared { origin, cache, object, .. } = &*self.0;
        // The call may have written to its object since it was given it.
        let is_cache_exact = origin.is_verbatim && !self.wrote_elsewhere();
        let latest = if is_cache_exact { cache.latest(object.id()) } else { None };
        let known = latest.and_then(|latest| {
            // Ours is unpacked already.
            let state = if latest.id() == object.id() { object } else { &latest };
            state.view().ok()
        });
        let write =
            self.request(Method::PATCH, subresource)?.written_by(origin.client.field_manager());
        let patch_for = |stored: &Stored| {
            if stored.metadata.uid == object.uid() { patch_for(stored) } else { None }
        };
        unless_missing(amend(self.request(Method::GET, "")?, write, known, patch_for).await)
    }

    fn request(&self, method: Method, subresource: &str) -> Result<Call> {
        let Shared { origin, object, .. } = &*self.0;
        let path =
            path::object(&path::collection(&origin.kind, object.namespace())?, object.name())?;
        Ok(Call::new(&origin.client, method, path + subresource))
    }
}

/// The server names such a field by its path, as in `"status.conditions[0].reason"`.
fn names_unknown_member(error: &Error, field: &str) -> bool {
    error.status().is_some_and(|status| status.message.contains(&format!("].{field}\"")))
}

/// There is no `now` if the schema has no `lastTransitionTime`.
fn condition_patch(status: &Value, wanted: &Value, now: Option<jiff::Timestamp>) -> Option<Value> {
    let mut conditions = status["conditions"].as_array().cloned().unwrap_or_default();
    let at = conditions.iter().position(|it| it["type"] == wanted["type"]).unwrap_or_else(|| {
        conditions.push(json!({}));
        conditions.len() - 1
    });
    let (condition, fields) = (&mut conditions[at], wanted.as_object()?);
    // Built-in kinds leave empty texts out.
    let is_set = |(key, value): (&String, &Value)| {
        condition[key] == *value || condition[key].is_null() && value == ""
    };
    if fields.iter().all(is_set) {
        return None;
    }
    if let Some(now) = now
        && (condition["status"] != wanted["status"] || condition["lastTransitionTime"].is_null())
    {
        condition["lastTransitionTime"] = format!("{now:.0}").into();
    }
    condition.as_object_mut()?.extend(fields.clone());
    Some(json!({"status": {"conditions": conditions}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_neighbours_and_its_time_until_its_status_changes() {
        let now = jiff::Timestamp::from_millisecond(60_500).ok();
        let ready = |status, reason| json!({"type": "Ready", "status": status, "reason": reason, "message": ""});
        let old = json!({"type": "Ready", "status": "True", "reason": "A", "lastTransitionTime": "then", "more": 1});
        let status = json!({"conditions": [{"type": "Other"}, old]});
        assert_eq!(condition_patch(&status, &ready("True", "A"), now), None);
        for (wanted, time) in
            [(ready("True", "B"), "then"), (ready("False", "B"), "1970-01-01T00:01:00Z")]
        {
            let mut new = wanted.clone();
            (new["lastTransitionTime"], new["more"]) = (time.into(), 1.into());
            let expected = json!({"status": {"conditions": [{"type": "Other"}, new]}});
            assert_eq!(condition_patch(&status, &wanted, now), Some(expected));
        }
    }
}
