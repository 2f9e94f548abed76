//! Writes that read first, and start again if someone else wrote in between.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Query, write::written};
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
    use serde_json::json;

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
