//! Reads and writes an object's `status.conditions`.

use futures_util::future::BoxFuture;
use http::Method;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Context;
use crate::{
    Error, Object, Result,
    amend::Stored,
    call::{names_unknown_fields, unless_missing},
    error::invalid,
};

/// One of an object's `status.conditions`, from [`Object::condition`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StatusCondition {
    /// `None` is `Unknown`.
    pub status: Option<bool>,
    /// One word, for programs. It may be empty.
    pub reason: String,
    /// For people. It may be empty.
    pub message: String,
    /// The generation that it speaks of. If the object's is higher, the condition is out of date.
    pub observed_generation: Option<i64>,
}

impl<K> Object<K> {
    /// The condition of this type, if the object has it. It fails for an object that has only metadata.
    pub fn condition(&self, condition_type: &str) -> Result<Option<StatusCondition>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Parts {
            kind: String,
            status: Value,
        }
        let Parts { kind, status } = self.view()?;
        if kind == "PartialObjectMetadata" {
            return Err(invalid(format!("{} has only its metadata, and no status", self.key())));
        }
        let mut all = status["conditions"].as_array().into_iter().flatten();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Ok(all.find(|it| it["type"] == condition_type).map(|found| StatusCondition {
            status: [("True", true), ("False", false)]
                .into_iter()
                .find_map(|(word, holds)| (found["status"] == word).then_some(holds)),
            reason: text(&found["reason"]),
            message: text(&found["message"]),
            observed_generation: found["observedGeneration"].as_i64(),
        }))
    }
}

/// Changes to the conditions of a call's object, from [`Context::conditions`]. Await it to make them
/// all in one write. Of two changes to one type, the later counts.
#[derive(Debug)]
#[must_use = "nothing is written until this is awaited"]
pub struct Conditions {
    cx: Context,
    /// Each type, with the fields to set. There are none for a removal.
    changes: Vec<(String, Option<Value>)>,
}

impl Context {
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
        self.conditions().set(condition_type, status, reason, message).await
    }

    /// Like [`set_condition`](Self::set_condition), for several at once, and to remove one.
    ///
    /// ```
    /// # async fn example(cx: kube_vigil::reconcile::Context) -> kube_vigil::Result<()> {
    /// cx.conditions().set("Ready", true, "Published", "").remove("Progressing").await
    /// # }
    /// ```
    pub fn conditions(&self) -> Conditions {
        Conditions { cx: self.clone(), changes: Vec::new() }
    }
}

impl Conditions {
    /// See [`Context::set_condition`].
    pub fn set(
        self,
        condition_type: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: &str,
    ) -> Self {
        let status = status.into().map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let mut fields =
            json!({"type": condition_type, "status": status, "reason": reason, "message": message});
        if let Some(generation) = self.cx.object().generation() {
            fields["observedGeneration"] = generation.into();
        }
        self.change(condition_type, Some(fields))
    }

    /// Removes the condition of this type, if there is one.
    pub fn remove(self, condition_type: &str) -> Self {
        self.change(condition_type, None)
    }

    fn change(mut self, condition_type: &str, fields: Option<Value>) -> Self {
        self.changes.retain(|(earlier, _)| earlier != condition_type);
        self.changes.push((condition_type.into(), fields));
        self
    }

    async fn write(mut self) -> Result<()> {
        let is_written = match self.write_what_the_schema_takes().await {
            Err(error) if error.is_not_found() => false,
            outcome => outcome?,
        };
        // For a custom kind, the server says the same of a missing object and a missing subresource.
        if !is_written && unless_missing(self.cx.request(Method::GET, "")?.bytes().await)?.is_some()
        {
            let kind = self.cx.origin().kind.kind();
            return Err(invalid(format!(
                "cannot set a condition: {kind} has no status subresource"
            )));
        }
        Ok(())
    }

    /// Tells whether the server has found the object's status.
    async fn write_what_the_schema_takes(&mut self) -> Result<bool> {
        let mut now = Some(Timestamp::now());
        loop {
            let patch_for = |stored: &Stored| patch(&stored.status, &self.changes, now);
            let error = match self.cx.amend("/status", patch_for).await {
                Err(error) if names_unknown_fields(&error) => error,
                outcome => return Ok(outcome?.is_some()),
            };
            // A schema may do without the fields that we add, and those that the caller left empty.
            let is_unknown = |field: &str| names_unknown_member(&error, field);
            let before = (self.changes.clone(), now);
            now = now.filter(|_| !is_unknown("lastTransitionTime"));
            for fields in self.changes.iter_mut().filter_map(|it| it.1.as_mut()?.as_object_mut()) {
                fields.retain(|field, value| {
                    !is_unknown(field) || field != "observedGeneration" && *value != ""
                });
            }
            if before == (self.changes.clone(), now) {
                return Err(error);
            }
        }
    }
}

impl IntoFuture for Conditions {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.write())
    }
}

/// The server names such a field by its path, as in `"status.conditions[0].reason"`.
fn names_unknown_member(error: &Error, field: &str) -> bool {
    error.status().is_some_and(|status| status.message.contains(&format!("].{field}\"")))
}

/// There is no `now` if the schema has no `lastTransitionTime`.
fn patch(
    status: &Value,
    changes: &[(String, Option<Value>)],
    now: Option<Timestamp>,
) -> Option<Value> {
    let before = status["conditions"].as_array().cloned().unwrap_or_default();
    let mut conditions = before.clone();
    for (condition_type, wanted) in changes {
        let is_it = |condition: &Value| condition["type"] == **condition_type;
        let Some(wanted) = wanted else {
            conditions.retain(|condition| !is_it(condition));
            continue;
        };
        let at = conditions.iter().position(is_it).unwrap_or_else(|| {
            conditions.push(json!({}));
            conditions.len() - 1
        });
        let (condition, fields) = (&mut conditions[at], wanted.as_object()?);
        // Built-in kinds leave empty texts out.
        let is_set = |(key, value): (&String, &Value)| {
            condition[key] == *value || condition[key].is_null() && value == ""
        };
        if fields.iter().all(is_set) {
            continue;
        }
        if let Some(now) = now
            && (condition["status"] != wanted["status"]
                || condition["lastTransitionTime"].is_null())
        {
            condition["lastTransitionTime"] = format!("{now:.0}").into();
        }
        condition.as_object_mut()?.extend(fields.clone());
    }
    (conditions != before).then(|| json!({"status": {"conditions": conditions}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_neighbours_and_its_time_until_its_status_changes() {
        let now = Timestamp::from_millisecond(60_500).ok();
        let ready = |status, reason| json!({"type": "Ready", "status": status, "reason": reason, "message": ""});
        let condition_patch = |status, wanted: &Value, now| {
            patch(status, &[("Ready".into(), Some(wanted.clone()))], now)
        };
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
