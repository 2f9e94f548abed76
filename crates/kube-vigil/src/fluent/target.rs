//! What all verbs share: their settings, and the way from a query to one object's URL.

use std::{num::NonZeroU32, time::Duration};

use http::Method;
use serde_json::Value;

use super::Query;
use crate::{
    Client, Result,
    call::Call,
    error::invalid,
    listing::PAGE_SIZE,
    selection::{Collection, path},
};

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) timeout: Duration,
    pub(super) page_size: NonZeroU32,
    pub(super) dry_run: bool,
    pub(super) field_manager: String,
    /// So the answer to a write, which has the whole object, is partial once it is decoded.
    pub(super) type_holds_only_metadata: bool,
}

impl Settings {
    pub(super) fn new(client: &Client) -> Self {
        Self {
            timeout: client.request_timeout(),
            page_size: PAGE_SIZE,
            dry_run: false,
            type_holds_only_metadata: false,
            field_manager: client.field_manager().into(),
        }
    }
}

/// Settings for the verbs. Watches have their own.
impl<K> Query<K> {
    /// The deadline for each request, its retries included. The default, or zero, is the client's.
    ///
    /// A 429 is retried ten times, unless it comes from a disruption budget. Reads, and deletions
    /// with [`if_uid`](crate::Delete::if_uid), are also retried ten times after a 5xx with
    /// Retry-After, and four times after a 502 to 504 or a network error. The pauses double from
    /// 0.1 s, and one that would pass the deadline gives the error at once. Time between a stream's
    /// items does not count.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout =
            if timeout.is_zero() { self.client.request_timeout() } else { timeout };
        self
    }

    /// How many objects [`list`](Self::list) asks for at a time. The default is 500.
    pub fn page_size(mut self, objects: u32) -> Self {
        let Some(objects) = NonZeroU32::new(objects) else {
            return self.misused("the page size must be at least 1");
        };
        self.settings.page_size = objects;
        self
    }

    /// Has the server check and answer every write, but store nothing.
    pub fn dry_run(mut self) -> Self {
        self.settings.dry_run = true;
        self
    }

    /// Who owns the fields that writes set. The default is [the client's](crate::ClientBuilder::field_manager).
    pub fn field_manager(mut self, name: impl Into<String>) -> Self {
        self.settings.field_manager = name.into();
        match self.settings.field_manager.len() {
            1..=128 => self,
            _ => self.misused("the name of a field manager must be 1 to 128 bytes long"),
        }
    }

    pub(super) fn call(&self, method: Method, path: String) -> Call {
        let mut call = Call::new(&self.client, method, path);
        call.timeout = self.settings.timeout;
        call
    }

    pub(super) fn write_call(&self, method: Method, path: String) -> Call {
        self.call(method, path)
            .written_by(&self.settings.field_manager)
            .param("dryRun", if self.settings.dry_run { "All" } else { "" })
    }

    /// The one object that the query names.
    pub(super) fn target(&self, verb: &str) -> Result<Target> {
        let Collection { kind, namespace, name, path, .. } = self.collection()?;
        // The server would ignore a selector here, and act on an object that does not match.
        if !self.selection.labels.is_empty() || !self.selection.fields.is_empty() {
            return Err(invalid(format!("{verb} acts on one object and takes no selector")));
        }
        if kind.is_namespaced() && namespace.is_none() {
            let kind = kind.kind();
            return Err(invalid(format!("{verb} needs the {kind}'s namespace: call in_namespace")));
        }
        Ok(Target { collection: path, name })
    }

    /// The path of that object.
    pub(super) fn object_path(&self, verb: &str) -> Result<String> {
        self.target(verb)?.object_path(verb)
    }

    /// Completes the query and the object from each other. They must not disagree.
    pub(super) fn target_of(&self, verb: &str, object: &mut Value) -> Result<Target> {
        let Collection { kind, namespace, name, .. } = self.collection()?;
        let mut query = self.clone();
        settle(object, "apiVersion", Some(kind.api_version()))?;
        settle(object, "kind", Some(kind.kind()))?;
        if object["metadata"].is_null() {
            object["metadata"] = Value::Object(Default::default());
        }
        let metadata = &mut object["metadata"];
        self.check_scope(metadata)?;
        // Templates put a namespace on everything, and kubectl drops it likewise.
        if !kind.is_namespaced()
            && let Value::Object(metadata) = metadata
        {
            metadata.remove("namespace");
        }
        if let Some(namespace) = settle(metadata, "namespace", namespace.as_deref())? {
            query = query.in_namespace(namespace);
        }
        if let Some(name) = settle(metadata, "name", name.as_deref())? {
            query = query.named(name);
        }
        query.target(verb)
    }

    /// `set_owner` gives a child its owner's namespace. If the child's kind has none, the server
    /// takes the reference all the same, and the child outlives its owner.
    pub(super) fn check_scope(&self, metadata: &Value) -> Result<()> {
        let has_namespace = metadata["namespace"].as_str().is_some_and(|it| !it.is_empty());
        let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let kind = self.api_kind();
        if !kind.is_namespaced() && has_namespace && owners.any(|it| it["controller"] == true) {
            return Err(invalid(format!(
                "a {} is cluster-scoped, so an owner in a namespace would never take it along: \
                 delete it in a finalizer instead, or remove its namespace if the owner has none",
                kind.kind()
            )));
        }
        Ok(())
    }
}

pub(super) struct Target {
    pub(super) collection: String,
    pub(super) name: Option<String>,
}

impl Target {
    pub(super) fn object_path(&self, verb: &str) -> Result<String> {
        let name = self.name.as_deref();
        let name = name.ok_or_else(|| invalid(format!("{verb} needs a name: call named")))?;
        path::object(&self.collection, name)
    }
}

/// Fills in `field` where it is unset, and returns what it then holds.
fn settle(object: &mut Value, field: &str, ours: Option<&str>) -> Result<Option<String>> {
    let Value::Object(object) = object else {
        return Err(invalid("an object and its metadata must each be a JSON object"));
    };
    let theirs = match object.get(field) {
        None | Some(Value::Null) => None,
        Some(Value::String(text)) => Some(text.clone()).filter(|text| !text.is_empty()),
        Some(_) => return Err(invalid(format!("the object's {field} must be a string"))),
    };
    match (theirs, ours) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            Err(invalid(format!("the object's {field} is {theirs:?}, but the query's is {ours:?}")))
        }
        (None, Some(ours)) => {
            object.insert(field.into(), ours.into());
            Ok(Some(ours.into()))
        }
        (theirs, _) => Ok(theirs),
    }
}
