//! Writes that read first, and start again if someone else wrote in between.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Query,
    carry_over::carry_over,
    ignored::{Part, is_default, rehearse},
};
use crate::{
    Error, Result,
    amend::{Contention, amend},
    call::{Call, unless_missing},
    error::invalid,
    object::{Partial, SERVER_METADATA, decode_json, may_hide_mark, to_json},
    wire::media::JSON,
};

/// What the closure of [`Query::update`] returns: `()`, or a `Result<(), E>` if it can fail.
pub trait EditOutcome {
    /// The error of the update, which takes this crate's errors too.
    type Error: From<Error>;

    /// An error ends the update, and nothing is written.
    fn into_result(self) -> Result<(), Self::Error>;
}

impl EditOutcome for () {
    type Error = Error;

    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: From<Error>> EditOutcome for Result<(), E> {
    type Error = E;

    fn into_result(self) -> Self {
        self
    }
}

impl<K: Serialize + DeserializeOwned> Query<K> {
    /// Reads the named object, lets `change` edit it, and writes it back. After a conflict it
    /// starts again, until the [deadline](Self::request_timeout), so `change` may run many times.
    /// If it returns an error, or changes nothing, nothing is written.
    ///
    /// Fields that `K` does not know are kept. The call fails if it is unclear where they belong
    /// after the edit, as after a rename, or if the edit is one for
    /// [`update_status`](Self::update_status).
    pub fn update<R: EditOutcome, F: FnMut(&mut K) -> R>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<K, R::Error>> + use<K, R, F> {
        self.clone().edit("update", self.main_part(), change)
    }

    /// Like [`update`](Self::update), for the `status` subresource. An edit of anything but
    /// `status` is an error, as the server would ignore it.
    pub fn update_status<R: EditOutcome, F: FnMut(&mut K) -> R>(
        &self,
        change: F,
    ) -> impl Future<Output = Result<K, R::Error>> + use<K, R, F> {
        self.clone().edit("update_status", Part::Status, change)
    }

    /// Replaces all of the object that `K` knows. If it has a resourceVersion that is no longer the
    /// server's, the write fails with a conflict.
    ///
    /// It reads the stored object first, and keeps the fields that `K` does not know as
    /// [`update`](Self::update) does. An object that is not whole is refused, such as one from
    /// [`metadata_only`](Self::metadata_only).
    ///
    /// An object with no status leaves the stored one. If `K` has no `metadata.selfLink`, the type
    /// is refused once the program has used `metadata_only` or a cache's `transform` on it.
    pub fn replace(&self, object: &K) -> impl Future<Output = Result<K>> + use<K> {
        self.clone().replace_with(to_json(object))
    }

    async fn edit<R: EditOutcome>(
        self,
        verb: &'static str,
        part: Part,
        mut change: impl FnMut(&mut K) -> R,
    ) -> Result<K, R::Error> {
        let path = self.object_path(verb)?;
        let mut contention = Contention::new(self.settings.timeout);
        loop {
            let json = self.call(Method::GET, path.clone()).bytes().await?;
            let (before, after) = {
                let mut object: K = decode_json(&json)?;
                let before = to_json(&object)?;
                change(&mut object).into_result()?;
                (before, to_json(&object)?)
            };
            let stored = decode_json(&json)?;
            let mut body = carry_over(&stored, &before, after.clone())?;
            // A type's default looks the same whether the closure has set it or not. A status is
            // its writer's own, so there it is stored.
            if part == Part::Status && after["status"].is_object() {
                fill_in(&mut body["status"], &after["status"]);
            }
            if body == stored {
                return Ok(self.decode_whole(&json)?);
            }
            check_edit(verb, part, &before, &after)?;
            self.target_of(verb, &mut body)?;
            match self.put(&path, part, &stored, body).await {
                Ok(written) => return Ok(written),
                Err(error) => contention.pause_after(error).await?,
            }
        }
    }

    async fn replace_with(self, object: Result<Value>) -> Result<K> {
        let mut object = object?;
        if let Some(partial) = Partial::of(&object) {
            return Err(partial.refusal("replace"));
        }
        if may_hide_mark::<K>(&object) {
            return Err(invalid(
                "replace would erase fields if this object came from metadata_only or a transform, \
                 and its type has no metadata.selfLink to tell by: call update",
            ));
        }
        let path = self.target_of("replace", &mut object)?.object_path("replace")?;
        let version = object["metadata"]["resourceVersion"].as_str().filter(|it| !it.is_empty());
        // Without a status of its own, an object does not ask for the stored one to be cleared.
        let keeps_status =
            object["status"].is_null() || version.is_none() && is_default(&object["status"]);
        let unread =
            |error: Error| error.context("replace reads the object first, to lose no field");
        let mut contention = Contention::new(self.settings.timeout);
        loop {
            let read = self.call(Method::GET, path.clone()).bytes().await;
            let json = unless_missing(read).map_err(unread)?.unwrap_or_else(|| b"null".into());
            let stored: Value = decode_json(&json)?;
            // The server decides these: it answers 404 or 409, or for a few kinds creates the object.
            if stored.is_null()
                || version.is_some_and(|it| stored["metadata"]["resourceVersion"] != it)
            {
                return self
                    .send(&self.put_call(&path, Part::Object, &object), &object, &stored)
                    .await;
            }
            let mut before = to_json(&decode_json::<K>(&json).map_err(unread)?)?;
            self.target_of("replace", &mut before)?;
            let mut after = object.clone();
            // The server gives a Namespace its spec.
            if self.main_part() == Part::Metadata
                && is_default(&object["spec"])
                && version.is_none()
            {
                after["spec"] = before["spec"].clone();
            }
            if keeps_status {
                after["status"] = before["status"].clone();
            }
            let mut body = carry_over(&stored, &before, after)?;
            // An object that was built, and not read, means its type's defaults too.
            if version.is_none() {
                fill_in(&mut body, &without_status(&object));
            }
            match self.put(&path, self.main_part(), &stored, body).await {
                Err(error) if version.is_none() => contention.pause_after(error).await?,
                outcome => return outcome,
            }
        }
    }

    /// Writes `body` in place of `stored`, unless the server would ignore a part that is new.
    async fn put(&self, path: &str, part: Part, stored: &Value, body: Value) -> Result<K> {
        let body = pinned(body, stored);
        let call = self.put_call(path, part, &body);
        for field in part.fixed_fields() {
            let (old, new) = (&stored[field], &body[field]);
            let is_edited = old != new && !(is_blank(old) && is_blank(new));
            if is_edited && rehearse(&call).await?[field] == *old {
                return Err(part.refusal());
            }
        }
        self.send(&call, &body, stored).await
    }

    fn put_call(&self, path: &str, part: Part, body: &Value) -> Call {
        let path = format!("{path}{}", part.subresource());
        self.write_call(Method::PUT, path).body(JSON, body.to_string())
    }
}

/// Makes the write fail if `stored` is no longer the server's state, whatever the edit did.
fn pinned(mut body: Value, stored: &Value) -> Value {
    body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
    body
}

/// Adds the fields of `given` that `body` lacks.
fn fill_in(body: &mut Value, given: &Value) {
    match (body, given) {
        (Value::Object(body), Value::Object(given)) => {
            for (key, given) in given.iter().filter(|(_, given)| !given.is_null()) {
                fill_in(body.entry(key).or_insert(Value::Null), given);
            }
        }
        (body @ Value::Null, Value::Object(_)) => {
            *body = Value::Object(Default::default());
            fill_in(body, given);
        }
        (body @ Value::Null, given) => *body = given.clone(),
        _ => {}
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|fields| fields.values().all(is_blank))
}

fn check_edit(verb: &str, part: Part, before: &Value, after: &Value) -> Result<()> {
    if let Some(partial) = Partial::of(after) {
        return Err(partial.refusal(verb));
    }
    // Clearing such a field asks for nothing, and the version is ours to set.
    let is_changed = |field: &&str| {
        let (old, new) = (&before["metadata"][field], &after["metadata"][field]);
        *field != "resourceVersion" && !new.is_null() && old != new
    };
    if let Some(field) = SERVER_METADATA.into_iter().find(is_changed) {
        return Err(invalid(format!(
            "only the server can change metadata.{field}: leave it as it is"
        )));
    }
    if part == Part::Status && without_status(before) != without_status(after) {
        return Err(part.refusal());
    }
    Ok(())
}

fn without_status(object: &Value) -> Value {
    let mut object = object.clone();
    if let Value::Object(fields) = &mut object {
        fields.remove("status");
    }
    object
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
