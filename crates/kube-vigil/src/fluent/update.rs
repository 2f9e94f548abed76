//! Writes that read first, and start again if someone else wrote in between.

use std::time::Duration;

use http::Method;
use kube_vigil_proto::Backoff;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Query,
    target::unless_missing,
    write::{MERGE_PATCH, to_json, written},
};
use crate::{Result, error::invalid, object::decode_json, wire::media::JSON};

impl<K: Serialize + DeserializeOwned> Query<K> {
    /// Reads the named object, lets `change` edit it, and writes it back. After a conflict it
    /// starts again, until the [deadline](Self::request_timeout), so `change` may run many times.
    ///
    /// Fields that `K` does not know are kept, except in an edited list item that has no `name`.
    /// If nothing changed, nothing is written.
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
                let mut body = carry_over(&stored, &before, after);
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
        #[derive(Deserialize)]
        struct Stored {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            resource_version: String,
            finalizers: Option<Vec<String>>,
        }

        let path = self.object_path(verb)?;
        if finalizer.is_empty() {
            return Err(invalid("the name of the finalizer is empty"));
        }
        let mut contention = Contention::new(self.settings.timeout);
        loop {
            let Stored { metadata } =
                decode_json(&self.call(Method::GET, path.clone()).bytes().await?)?;
            let mut finalizers = metadata.finalizers.unwrap_or_default();
            match (finalizers.iter().any(|known| known == finalizer), present) {
                (false, true) => finalizers.push(finalizer.into()),
                (true, false) => finalizers.retain(|known| known != finalizer),
                _ => return Ok(()),
            }
            let version = metadata.resource_version;
            let patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
            let call = self.write_call(Method::PATCH, path.clone());
            match call.body(MERGE_PATCH, patch.to_string()).bytes().await {
                Ok(_) => return Ok(()),
                Err(error) => contention.pause_after(error).await?,
            }
        }
    }
}

/// Full jitter spreads out writers that all lost at the same moment.
const AFTER_CONFLICT: Backoff =
    Backoff { first: Duration::from_millis(35), longest: Duration::from_millis(1100), jitter: 1.0 };

/// Paces the attempts of a writer that keeps losing to others.
struct Contention {
    started: Instant,
    limit: Duration,
    conflicts: u32,
}

impl Contention {
    fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit, conflicts: 0 }
    }

    /// Gives the error back unless it is a conflict and there is time for another attempt.
    async fn pause_after(&mut self, error: crate::Error) -> Result<()> {
        let pause = AFTER_CONFLICT.delay(self.conflicts);
        if !error.is_conflict() || self.started.elapsed() + pause >= self.limit {
            return Err(error);
        }
        self.conflicts += 1;
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

/// Makes the edit from `before` to `after` on `stored`, which may have fields that both lack.
fn carry_over(stored: &Value, before: &Value, after: Value) -> Value {
    if *before == after {
        return stored.clone();
    }
    match (stored, before, after) {
        (Value::Object(stored), Value::Object(before), Value::Object(after)) => {
            let mut merged = stored.clone();
            merged.retain(|key, _| !before.contains_key(key));
            merged.extend(after.into_iter().map(|(key, after)| {
                let value = match (stored.get(&key), before.get(&key)) {
                    (Some(stored), Some(before)) => carry_over(stored, before, after),
                    _ => after,
                };
                (key, value)
            }));
            Value::Object(merged)
        }
        (Value::Array(stored), Value::Array(before), Value::Array(after))
            if stored.len() == before.len() =>
        {
            let items = after.into_iter().enumerate().map(|(index, item)| {
                match origin(before, index, &item) {
                    Some(origin) => carry_over(&stored[origin], &before[origin], item),
                    None => item,
                }
            });
            items.collect()
        }
        (_, _, after) => after,
    }
}

/// Which item of the old list became this one: an equal one, or else one of the same name.
/// Position alone is no evidence, and would hand a removed item's fields to its successor.
fn origin(before: &[Value], index: usize, item: &Value) -> Option<usize> {
    let name = item.get("name");
    (before.get(index) == Some(item))
        .then_some(index)
        .or_else(|| before.iter().position(|old| old == item))
        .or_else(|| {
            let mut same =
                (0..before.len()).filter(|&at| name.is_some() && before[at].get("name") == name);
            same.next().filter(|_| same.next().is_none())
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_what_the_type_does_not_know() {
        let stored = json!({"new": 1, "a": 1, "b": 1, "list": [
            {"name": "x", "new": 2}, {"name": "y", "v": 1, "new": 3}, {"v": 5, "new": 4}]});
        let before =
            json!({"a": 1, "b": 1, "list": [{"name": "x"}, {"name": "y", "v": 1}, {"v": 5}]});
        let after =
            json!({"a": 2, "c": 1, "list": [{"name": "z"}, {"v": 5}, {"name": "y", "v": 2}]});
        let expected = json!({"new": 1, "a": 2, "c": 1, "list": [
            {"name": "z"}, {"v": 5, "new": 4}, {"name": "y", "v": 2, "new": 3}]});
        assert_eq!(carry_over(&stored, &before, after), expected);
    }
}
