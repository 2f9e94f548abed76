//! Server-side apply.

use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    BoxFuture, Query,
    ignored::{OtherPart, Part, leaves, rehearse},
};
use crate::{
    Result,
    call::{Call, unless_missing},
    error::invalid,
    object::{Partial, decode_json, strip_metadata_kind, to_json},
    wire::media::APPLY_PATCH,
};

impl<K: DeserializeOwned> Query<K> {
    /// Server-side apply: creates the object, or sets the fields given and removes those that
    /// this [field manager](Self::field_manager) gave before and no longer does.
    ///
    /// `fields` is a `K`, or anything that serializes to a part of one. If it was read from the
    /// server, the apply may remove nothing, because a type or a cache may have left that out.
    ///
    /// That check costs a `get` and a dry run. An object counts as read if it has a
    /// `creationTimestamp`, or both a `uid` and a `resourceVersion`.
    pub fn apply(&self, fields: &impl Serialize) -> Apply<K> {
        let (query, fields) = (self.clone(), to_json(fields));
        Apply { query, fields, force: false, part: self.main_part(), is_checked: true }
    }
}

/// A server-side apply, made by [`Query::apply`]. Await it to send it.
#[derive(derive_more::Debug)]
#[must_use = "nothing is sent until this is awaited"]
#[debug("Apply({query:?}, ..)")]
pub struct Apply<K> {
    query: Query<K>,
    fields: Result<Value>,
    force: bool,
    part: Part,
    is_checked: bool,
}

impl<K> Apply<K> {
    /// Takes over fields that another manager owns, where the apply would fail with a conflict.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    /// Applies to the `status` subresource.
    pub fn on_status(mut self) -> Self {
        self.part = Part::Status;
        self
    }

    /// For a file, which says all that its author wants, and may have been exported with a status.
    #[cfg(feature = "manifests")]
    pub(crate) fn unchecked(mut self) -> Self {
        self.is_checked = false;
        self
    }
}

impl<K: DeserializeOwned> Apply<K> {
    async fn send(self) -> Result<K> {
        let Self { query, fields, force, part, is_checked } = self;
        let mut fields = fields?;
        match Partial::of(&fields) {
            // The type shows that metadata is all that the caller means to give.
            Some(Partial::MetadataOnly) if query.settings.type_holds_only_metadata => {}
            Some(partial) => return Err(partial.refusal("apply")),
            None => {}
        }
        strip_metadata_kind(&mut fields);
        let path = query.target_of("apply", &mut fields)?.object_path("apply")?;
        // An object that was read has them, and the server refuses the first.
        if let Value::Object(metadata) = &mut fields["metadata"] {
            metadata.retain(|field, _| field != "managedFields" && field != "selfLink");
        }
        let call = query
            .write_call(Method::PATCH, format!("{path}{}", part.subresource()))
            .param("force", if force { "true" } else { "" })
            .body(APPLY_PATCH, to_yaml(&fields));
        if !is_checked {
            return query.send(&call, &Value::Null, &Value::Null).await;
        }
        OtherPart::of_fields(part, &fields, true).without_blanks().check(&call).await?;
        if was_read(&fields) {
            refuse_removals(&query.call(Method::GET, path), &call, &fields).await?;
        }
        query.send(&call, &fields, &Value::Null).await
    }
}

impl<K: DeserializeOwned + 'static> IntoFuture for Apply<K> {
    type Output = Result<K>;
    type IntoFuture = BoxFuture<K>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

/// A UID or a version alone may have been written by hand, as a precondition.
fn was_read(fields: &Value) -> bool {
    let has = |field: &str| fields["metadata"][field].is_string();
    has("creationTimestamp") || has("uid") && has("resourceVersion")
}

/// What an object that was read lacks, its type may have dropped. If the caller removed it, the
/// server would do so only where no other manager owns the field.
async fn refuse_removals(read: &Call, apply: &Call, fields: &Value) -> Result<()> {
    let Some(stored) = unless_missing(read.bytes().await)? else { return Ok(()) };
    let (mut stored, result): (Value, _) = (decode_json(&stored)?, rehearse(apply).await?);
    if let Some(Value::Object(metadata)) = stored.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    let is_lost = |(pointer, value): &(String, Value)| {
        let is_given = fields.pointer(pointer).is_some_and(|given| covers(given, value));
        !is_given && !result.pointer(pointer).is_some_and(|kept| covers(kept, value))
    };
    match leaves(&stored).into_iter().find(is_lost) {
        Some((pointer, _)) => Err(invalid(format!(
            "apply would erase all or part of {pointer}, which the object that was read lacks: \
             call update, or apply only the fields that this program sets"
        ))),
        None => Ok(()),
    }
}

/// Whether `new` has each field and as many items as `old` has, whatever their values.
fn covers(new: &Value, old: &Value) -> bool {
    match old {
        Value::Null => true,
        Value::Object(fields) => {
            new.is_object() && fields.iter().all(|(key, old)| covers(&new[key], old))
        }
        Value::Array(old) => {
            let new = new.as_array().map_or(&[][..], Vec::as_slice);
            new.len() >= old.len() && old.iter().all(|old| new.iter().any(|new| covers(new, old)))
        }
        _ => !new.is_null(),
    }
}

/// JSON is YAML, once the characters that YAML forbids or reads as line breaks are escaped.
fn to_yaml(object: &Value) -> String {
    let mut yaml = String::new();
    for c in object.to_string().chars() {
        if c.is_control()
            || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
        {
            yaml.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            yaml.push(c);
        }
    }
    yaml
}
