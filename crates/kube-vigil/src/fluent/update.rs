//! Writes that read first, and start again if someone else wrote in between.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Query, carry_over::carry_over, write::written};
use crate::{
    Result,
    amend::{Contention, amend},
    call::unless_missing,
    error::invalid,
    object::{decode_json, to_json},
    wire::media::JSON,
};

impl<K: Serialize + DeserializeOwned> Query<K> {
    /// Reads the named object, lets `change` edit it, and writes it back. After a conflict it
    /// starts again, until the [deadline](Self::request_timeout), so `change` may run many times.
    ///
    /// Fields that `K` does not know are kept. If it is unclear which list item they belong to
    /// after the edit, as after a rename, the call fails. If nothing changed, nothing is written.
    pub async fn update(&self, mut change: impl FnMut(&mut K)) -> Result<K> {
        let path = self.object_path("update")?;
        let mut contention = Contention::new(self.settings.timeout);
        loop {
            let stored = self.call(Method::GET, path.clone()).bytes().await?;
            let body = {
                let mut object: K = decode_json(&stored)?;
                let before = to_json(&object)?;
                change(&mut object);
                let after = to_json(&object)?;
                if before == after {
                    return Ok(object);
                }
                let stored: Value = decode_json(&stored)?;
                let mut body = carry_over(&stored, &before, after)?;
                self.target_of("update", &mut body)?;
                // Without it the write would be unconditional, whatever `change` did.
                body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
                body.to_string()
            };
            let error =
                match written(self.write_call(Method::PUT, path.clone()).body(JSON, body)).await {
                    Ok(object) => return Ok(object),
                    Err(error) => error,
                };
            contention.pause_after(error).await?;
        }
    }
}

impl<K> Query<K> {
    /// Adds a finalizer to the named object, unless it is there. No concurrent write is lost.
    pub async fn add_finalizer(&self, finalizer: &str) -> Result<()> {
        self.set_finalizer("add_finalizer", finalizer, true).await
    }

    /// Removes a finalizer from the named object. That either is already gone is success.
    pub async fn remove_finalizer(&self, finalizer: &str) -> Result<()> {
        unless_missing(self.set_finalizer("remove_finalizer", finalizer, false).await).map(drop)
    }

    async fn set_finalizer(&self, verb: &str, finalizer: &str, present: bool) -> Result<()> {
        let path = self.object_path(verb)?;
        if finalizer.is_empty() {
            return Err(invalid("the name of the finalizer is empty"));
        }
        let (read, write) =
            (self.call(Method::GET, path.clone()), self.write_call(Method::PATCH, path));
        amend(read, write, None, |stored| stored.finalizer_patch(finalizer, present))
            .await
            .map(drop)
    }
}
