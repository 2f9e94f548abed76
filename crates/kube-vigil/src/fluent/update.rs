//! Writes that read first, and start again if someone else wrote in between.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Query, carry_over::carry_over, write::decode_written};
use crate::{
    Error, Result,
    amend::{Contention, amend},
    call::unless_missing,
    error::invalid,
    object::{decode_json, to_json},
    wire::media::JSON,
};

/// What an update writes to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Object,
    Status,
}

impl<K: Serialize + DeserializeOwned> Query<K> {
    /// Reads the named object, lets `change` edit it, and writes it back. After a conflict it
    /// starts again, until the [deadline](Self::request_timeout), so `change` may run many times.
    ///
    /// Fields that `K` does not know are kept. If it is unclear which list item they belong to
    /// after the edit, as after a rename, the call fails. If nothing changed, nothing is written.
    ///
    /// Most kinds ignore an edit of `status` here, which logs a warning: see
    /// [`update_status`](Self::update_status).
    // To outlive `self` it would need a named type parameter, which is a change of released API.
    pub async fn update(&self, change: impl FnMut(&mut K)) -> Result<K> {
        self.clone().edit(Part::Object, infallible(change)).await
    }

    /// Like [`update`](Self::update), but an error from `change` ends it, and nothing is written.
    pub fn try_update<E: From<Error>, F: FnMut(&mut K) -> Result<(), E>>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<K, E>> + use<K, E, F> {
        self.clone().edit(Part::Object, change)
    }

    /// Like [`update`](Self::update), for the `status` subresource. An edit of anything but
    /// `status` is an error, as the server would ignore it.
    pub fn update_status<F: FnMut(&mut K)>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<K>> + use<K, F> {
        self.clone().edit(Part::Status, infallible(change))
    }

    async fn edit<E: From<Error>>(
        self,
        part: Part,
        mut change: impl FnMut(&mut K) -> Result<(), E>,
    ) -> Result<K, E> {
        let (verb, subresource) = match part {
            Part::Object => ("update", ""),
            Part::Status => ("update_status", "/status"),
        };
        let path = self.object_path(verb)?;
        let mut contention = Contention::new(self.settings.timeout);
        loop {
            let json = self.call(Method::GET, path.clone()).bytes().await?;
            let stored: Value = decode_json(&json)?;
            let mut body = {
                let mut object: K = decode_json(&json)?;
                let before = to_json(&object)?;
                change(&mut object)?;
                let after = to_json(&object)?;
                if before == after {
                    return Ok(object);
                }
                if part == Part::Status && without_status(&before) != without_status(&after) {
                    let message = "update_status can change only status: call update for the rest";
                    return Err(invalid(message).into());
                }
                carry_over(&stored, &before, after)?
            };
            self.target_of(verb, &mut body)?;
            // Without it the write would be unconditional, whatever `change` did.
            body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
            let call = self.write_call(Method::PUT, format!("{path}{subresource}"));
            let call = call.body(JSON, body.to_string());
            match call.bytes().await {
                Ok(answer) => {
                    if part == Part::Object && ignored_status(&stored, &body, &answer) {
                        tracing::warn!(
                            "the server ignored the change to the status of {path}: call update_status"
                        );
                    }
                    return Ok(decode_written(&call, &answer)?);
                }
                Err(error) => contention.pause_after(error).await?,
            }
        }
    }
}

fn infallible<K>(mut change: impl FnMut(&mut K)) -> impl FnMut(&mut K) -> Result<()> {
    move |object| {
        change(object);
        Ok(())
    }
}

fn without_status(object: &Value) -> Value {
    let mut object = object.clone();
    if let Value::Object(fields) = &mut object {
        fields.remove("status");
    }
    object
}

/// Whether we sent a new status, and the server's answer has the old one.
fn ignored_status(stored: &Value, sent: &Value, answer: &[u8]) -> bool {
    sent["status"] != stored["status"]
        && decode_json::<Value>(answer).is_ok_and(|answer| answer["status"] == stored["status"])
}

impl<K> Query<K> {
    /// Adds a finalizer to the named object, unless it is there. No concurrent write is lost.
    pub fn add_finalizer(&self, finalizer: &str) -> impl Future<Output = Result<()>> + use<K> {
        self.clone().set_finalizer("add_finalizer", finalizer.into(), true)
    }

    /// Removes a finalizer from the named object. That either is already gone is success.
    pub fn remove_finalizer(&self, finalizer: &str) -> impl Future<Output = Result<()>> + use<K> {
        let removal = self.clone().set_finalizer("remove_finalizer", finalizer.into(), false);
        async move { unless_missing(removal.await).map(drop) }
    }

    async fn set_finalizer(
        self,
        verb: &'static str,
        finalizer: String,
        present: bool,
    ) -> Result<()> {
        let path = self.object_path(verb)?;
        if finalizer.is_empty() {
            return Err(invalid("the name of the finalizer is empty"));
        }
        let (read, write) =
            (self.call(Method::GET, path.clone()), self.write_call(Method::PATCH, path));
        amend(read, write, None, |stored| stored.finalizer_patch(&finalizer, present))
            .await
            .map(drop)
    }
}
