//! Applies manifests in order, and waits for the kinds that they define.

use std::{
    collections::{HashMap, hash_map::Entry},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Manifest,
    order::{Stage, stage},
    text,
};
use crate::{
    ApiKind, Client, Error, ErrorKind, Query, Result, call::BACKOFF, error::invalid,
    object::strip_server_metadata,
};

/// With several API servers, a new CRD is established only after 5 s.
const DEFINITION_WAIT: Duration = Duration::from_secs(60);

impl Client {
    /// Applies the manifests with server-side apply, each after what it may depend on. It gives the
    /// stored objects, in the order of `manifests`.
    ///
    /// An unknown kind or an object that comes twice fails before anything is written. A kind that
    /// one of the manifests defines is waited for, up to 60 s. After any other error, the objects
    /// before it stay applied, and it is safe to apply all again.
    ///
    /// The order is: namespaces; CRDs; quotas, service accounts, network policies and classes;
    /// Secrets, ConfigMaps, volumes, Services and roles; bindings; all else; and last admission
    /// webhooks, admission policies and APIServices. Nothing but a CRD is waited for, so a custom
    /// resource whose webhook is not running yet fails.
    ///
    /// Metadata that the server sets is left out, but `ownerReferences` stay: remove those of an
    /// owner that is gone. Objects that are no longer in the files are not deleted.
    pub fn apply_manifests(&self, manifests: &[Manifest]) -> ApplyManifests {
        ApplyManifests {
            client: self.clone(),
            manifests: manifests.to_vec(),
            namespace: None,
            field_manager: self.field_manager().into(),
            force: false,
        }
    }
}

/// An apply of several objects, made by [`Client::apply_manifests`]. Await it to send it.
#[derive(derive_more::Debug)]
#[must_use = "nothing is sent until this is awaited"]
#[debug("ApplyManifests({manifests:?}, ..)")]
pub struct ApplyManifests {
    client: Client,
    manifests: Vec<Manifest>,
    namespace: Option<String>,
    field_manager: String,
    force: bool,
}

/// One manifest, checked and ready to be sent.
struct Step<'a> {
    position: usize,
    manifest: &'a Manifest,
    query: Query<Value>,
    /// The CRD among the manifests that defines its kind.
    definition: Option<&'a Manifest>,
}

impl ApplyManifests {
    /// The namespace for objects that name none. As for kubectl, one that names another is then an
    /// error. Without this, they go to the client's [default](Client::default_namespace).
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Who owns the fields that are applied. The default is [the client's](crate::ClientBuilder::field_manager).
    pub fn field_manager(mut self, name: impl Into<String>) -> Self {
        self.field_manager = name.into();
        self
    }

    /// Takes over fields that another manager owns, where the apply would fail with a conflict.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    async fn run(self) -> Result<Vec<Value>> {
        let steps = self.plan().await?;
        let mut stored = vec![Value::Null; steps.len()];
        for (done, step) in steps.iter().enumerate() {
            stored[step.position] = self.take(step).await.map_err(|error| {
                let (manifest, all) = (step.manifest, steps.len());
                error
                    .context(format_args!("cannot apply {manifest}, after {done} of {all} objects"))
            })?;
        }
        Ok(stored)
    }

    async fn plan(&self) -> Result<Vec<Step<'_>>> {
        let (mut steps, mut kinds, mut seen) = (Vec::new(), HashMap::new(), HashMap::new());
        for (position, manifest) in self.manifests.iter().enumerate() {
            manifest.check()?;
            let blame = |error: Error| error.context(format_args!("cannot apply {manifest}"));
            let (kind, definition) = match kinds.entry((manifest.api_version(), manifest.kind())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.kind_of(manifest).await.map_err(blame)?),
            };
            let query = self.query_for(manifest, kind.clone());
            let path = query.collection().map_err(blame)?;
            // The second apply would silently remove the fields of the first.
            let identity = (kind.resource(), path.namespace, manifest.name());
            if let Some(first) = seen.insert(identity, manifest) {
                return Err(blame(invalid(format!("it is in {} too", first.place))));
            }
            steps.push(Step { position, manifest, query, definition: *definition });
        }
        steps.sort_by_key(|step| stage(step.manifest));
        Ok(steps)
    }

    async fn kind_of(&self, manifest: &Manifest) -> Result<(ApiKind, Option<&Manifest>)> {
        let mut definitions = self.manifests.iter().filter(|it| stage(it) == Stage::Definitions);
        match definitions.find_map(|it| Some((defined_kind(it, manifest)?, Some(it)))) {
            Some(defined) => Ok(defined),
            None => {
                Ok((self.client.resolve_kind(manifest.api_version(), manifest.kind()).await?, None))
            }
        }
    }

    fn query_for(&self, manifest: &Manifest, kind: ApiKind) -> Query<Value> {
        let mut query = self.client.dynamic(kind).field_manager(&self.field_manager);
        if query.api_kind().is_namespaced() {
            let chosen = self.namespace.as_deref();
            let theirs = manifest.namespace().or(chosen).unwrap_or(self.client.default_namespace());
            // The query refuses two namespaces that differ.
            query = query.in_namespace(chosen.unwrap_or(theirs)).in_namespace(theirs);
        }
        query.named(manifest.name())
    }

    async fn take(&self, step: &Step<'_>) -> Result<Value> {
        let mut object = step.manifest.object().clone();
        // An exported object has these, and they would tie it to one state of one cluster.
        strip_server_metadata(&mut object);
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.remove("selfLink");
        }
        let (started, mut attempts) = (Instant::now(), 0);
        loop {
            let apply = step.query.apply(&object).unchecked();
            let outcome = if self.force { apply.force() } else { apply }.await;
            let definition = match (&outcome, step.definition) {
                (Err(error), Some(definition)) if is_unserved(error) => definition,
                _ => return outcome,
            };
            if let Some(reason) = self.refusal_of(definition).await {
                return Err(unserved(definition, &reason));
            }
            if started.elapsed() >= DEFINITION_WAIT {
                return Err(unserved(definition, &format!("gave up after {DEFINITION_WAIT:?}")));
            }
            sleep(BACKOFF.delay(attempts.min(3))).await;
            attempts += 1;
        }
    }

    /// Why the server will not serve a CRD, if it has said so and we may read that.
    async fn refusal_of(&self, definition: &Manifest) -> Option<String> {
        let (api_version, kind) = (definition.api_version(), definition.kind());
        let kind = ApiKind::cluster_scoped(api_version, kind, "customresourcedefinitions");
        let stored = self.client.dynamic(kind).named(definition.name()).get().await.ok()?;
        let mut conditions = stored["status"]["conditions"].as_array()?.iter();
        let refusal =
            conditions.find(|it| it["type"] == "NamesAccepted" && it["status"] == "False");
        refusal.map(|condition| text(&condition["message"]).to_owned())
    }
}

/// The kind of `manifest`, if `definition` serves it.
fn defined_kind(definition: &Manifest, manifest: &Manifest) -> Option<ApiKind> {
    let spec = &definition.object()["spec"];
    let (_, version) = manifest.api_version().split_once('/')?;
    let mut versions = spec["versions"].as_array()?.iter();
    let is_defined = spec["group"] == manifest.group()
        && spec["names"]["kind"] == manifest.kind()
        && versions.any(|it| it["name"] == version && it["served"] == true);
    let new =
        if spec["scope"] == "Cluster" { ApiKind::cluster_scoped } else { ApiKind::namespaced };
    is_defined.then(|| new(manifest.api_version(), manifest.kind(), text(&spec["names"]["plural"])))
}

/// As against a 404 that names a missing namespace.
fn is_unserved(error: &Error) -> bool {
    error.is_not_found() && error.status().is_some_and(|it| !it.message.starts_with("namespaces "))
}

fn unserved(definition: &Manifest, reason: &str) -> Error {
    let name = definition.name();
    Error::new(
        ErrorKind::UnknownKind,
        format!("the server does not serve the CRD {name}: {reason}"),
    )
}

impl IntoFuture for ApplyManifests {
    type Output = Result<Vec<Value>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}
