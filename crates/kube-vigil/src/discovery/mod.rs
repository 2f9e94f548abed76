//! Turns the names that people type into kinds.

mod catalog;
mod documents;

use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::Method;
use kube_vigil_proto::FORBIDDEN_GRACE;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use self::catalog::{Catalog, Name};
use crate::{
    ApiKind, Client, Error, ErrorKind, Reason, Result, call::Call, error::invalid, selection::path,
};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,\
                          application/json";
const CONCURRENT_GROUPS: usize = 32;
/// How long a hanging aggregated API can hold up the search for another kind.
const GROUP_TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// Finds a kind by any name that kubectl takes: `pods`, `pod`, `po`, `Pod`, `deployments.apps`
    /// or `deployments.v1.apps`.
    ///
    /// Where groups share a name, the server's order of priority decides, and the version is the
    /// preferred one. Each call asks the server. A name that it does not know gives
    /// [`ErrorKind::UnknownKind`], with near names in the message.
    ///
    /// A core kind's full name costs one request, and any other two. A server before 1.27 takes one
    /// more for each group and version, and an aggregated API that hangs can cost 10 s there.
    pub async fn resolve(&self, name: &str) -> Result<ApiKind> {
        self.resolve_name(name, true).await
    }

    pub(crate) async fn resolve_name(&self, name: &str, retries: bool) -> Result<ApiKind> {
        let name = Name::parse(name)?;
        let catalog = self.discover(std::slice::from_ref(&name), retries).await?;
        match catalog.find(&name) {
            Some(kind) => Ok(name.found(kind)),
            None if catalog.category(&name).is_empty() => Err(catalog.unknown(&name)),
            None => Err(invalid(format!("\"{name}\" names a category of kinds, not one kind"))),
        }
    }

    /// Like [`resolve`](Self::resolve) for several names at the cost of one. Categories such as
    /// `all` are expanded. The kinds come in the order of the names, each once.
    pub async fn resolve_all(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<ApiKind>> {
        self.resolve_names(names, true).await
    }

    /// Finds the kind that an object names in its `apiVersion` and `kind`, such as `apps/v1` and
    /// `Deployment`. Each call asks the server.
    ///
    /// If the server does not serve that kind at that version, the error is
    /// [`ErrorKind::UnknownKind`], and it names the version that the server prefers, if any.
    pub async fn resolve_kind(&self, api_version: &str, kind: &str) -> Result<ApiKind> {
        self.resolve_type(api_version, kind, true).await
    }

    pub(crate) async fn resolve_type(
        &self,
        api_version: &str,
        kind: &str,
        retries: bool,
    ) -> Result<ApiKind> {
        let mut catalog = Catalog::default();
        catalog.add(api_version, self.resources_at(api_version, retries).await?);
        if let Some(found) = catalog.kinds().find(|found| found.kind() == kind) {
            return Ok(found.clone());
        }
        let mut message = format!("the server does not serve the kind {kind:?} at {api_version:?}");
        // Kinds that belong together can differ in two letters, as TCPRoute and UDPRoute do.
        let is_near = |other: &&ApiKind| {
            strsim::osa_distance(&other.kind().to_lowercase(), &kind.to_lowercase()) <= 1
        };
        if let Some(near) = catalog.kinds().find(is_near) {
            message +=
                &format!("; it serves {} at {api_version}, so did you mean that?", near.kind());
            let reason = Reason::MisspeltKind { suggestions: vec![near.kind().into()] };
            return Err(Error::new(ErrorKind::UnknownKind, message).because(reason));
        }
        if let Ok(other) = self.resolve(kind).await {
            message += &format!("; it serves {} at {}", other.kind(), other.api_version());
        }
        Err(Error::new(ErrorKind::UnknownKind, message))
    }

    async fn resources_at(
        &self,
        api_version: &str,
        retries: bool,
    ) -> Result<Vec<documents::Resource>> {
        let mut call = Call::new(self, Method::GET, path::api_version(api_version)?);
        call.retries = retries;
        match read::<documents::ResourceList>(call).await {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            list => Ok(list?.resources),
        }
    }

    /// Whether the kind declares that a controller reports on its objects.
    pub(crate) async fn has_status_subresource(&self, kind: &ApiKind) -> Result<bool> {
        let resources = self.resources_at(kind.api_version(), true).await?;
        let has = |name: &str| resources.iter().any(|resource| resource.name == name);
        if !has(kind.plural()) {
            return Err(Error::new(
                ErrorKind::UnknownKind,
                format!("the server lacks {}", kind.resource()),
            ));
        }
        Ok(has(&format!("{}/status", kind.plural())))
    }

    pub(crate) async fn resolve_names(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        retries: bool,
    ) -> Result<Vec<ApiKind>> {
        let names: Vec<Name> =
            names.into_iter().map(|name| Name::parse(name.as_ref())).collect::<Result<_>>()?;
        let catalog = self.discover(&names, retries).await?;
        let mut kinds = Vec::new();
        for name in &names {
            let found =
                catalog.find(name).map_or_else(|| catalog.category(name), |kind| vec![kind]);
            if found.is_empty() {
                return Err(catalog.unknown(name));
            }
            for kind in found {
                if !kinds.contains(kind) {
                    kinds.push(name.found(kind));
                }
            }
        }
        Ok(kinds)
    }

    /// Every kind that the server has, at each of its versions.
    pub async fn served_kinds(&self) -> Result<Vec<ApiKind>> {
        // No kind has this name, so nothing is settled early.
        let catalog = self.discover(&[Name::parse("*")?], false).await?;
        Ok(catalog.kinds().cloned().collect())
    }

    /// A server that is starting forbids everything for a moment.
    async fn discover(&self, names: &[Name], retries: bool) -> Result<Catalog> {
        let mut forbidden_since = None;
        loop {
            match self.read_catalog(names, retries).await {
                Err(error)
                    if error.is_forbidden()
                        && forbidden_since.get_or_insert_with(Instant::now).elapsed()
                            < FORBIDDEN_GRACE =>
                {
                    sleep(FORBIDDEN_GRACE / 4).await
                }
                outcome => return outcome.inspect(|catalog| warn_of_rivals(catalog, names)),
            }
        }
    }

    /// Reads, in order of priority, as much as it takes to settle these names.
    async fn read_catalog(&self, names: &[Name], retries: bool) -> Result<Catalog> {
        let get = |path| {
            let mut call = Call::new(self, Method::GET, path).compressible();
            call.retries = retries;
            call
        };
        let settled = |catalog: &Catalog| names.iter().all(|name| catalog.settles(name));
        let mut catalog = Catalog::default();
        let core: documents::ResourceList = read(get("/api/v1")).await?;
        catalog.add("v1", core.resources);
        if settled(&catalog) {
            return Ok(catalog);
        }

        let groups: documents::Groups = read(get("/apis").accept(AGGREGATED)).await?;
        let mut unread = Vec::new();
        for (api_version, contents) in groups.versions() {
            match contents {
                documents::Contents::Known(resources) => catalog.add(&api_version, resources),
                documents::Contents::Stale => catalog.add_unavailable(api_version),
                documents::Contents::NotIncluded => unread.push(api_version),
            }
        }

        // Servers before 1.27 describe one version of one group per request.
        let mut answers = stream::iter(unread)
            .map(|api_version| async { (self.resources_of(&api_version).await, api_version) })
            .buffered(CONCURRENT_GROUPS);
        while let Some((answer, api_version)) = answers.next().await {
            match answer {
                Ok(list) => catalog.add(&api_version, list.resources),
                Err(error) if is_the_groups_fault(&error) => {
                    tracing::debug!(%error, "skipping an API that is unavailable");
                    catalog.add_unavailable(api_version);
                }
                Err(error) => return Err(error),
            }
            if settled(&catalog) {
                break;
            }
        }
        Ok(catalog)
    }

    async fn resources_of(&self, api_version: &str) -> Result<documents::ResourceList> {
        let mut call = Call::new(self, Method::GET, path::api_version(api_version)?);
        // A broken aggregated API answers 503, and will again.
        call.repeatable = false;
        call.timeout = GROUP_TIMEOUT;
        read(call).await
    }
}

/// In kubectl's words.
fn warn_of_rivals(catalog: &Catalog, names: &[Name]) {
    for name in names {
        for rival in catalog.rivals(name) {
            tracing::warn!(
                "short name \"{name}\" could also match lower priority resource {rival}"
            );
        }
    }
}

/// As against our connection's or our credentials', which must not read as an unknown kind.
fn is_the_groups_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Api | ErrorKind::Timeout | ErrorKind::BadData)
}

async fn read<T: DeserializeOwned>(call: Call) -> Result<T> {
    serde_json::from_slice(&call.bytes().await?).map_err(|_| {
        call.blame(Error::new(
            ErrorKind::BadData,
            "the answer is not a Kubernetes discovery document",
        ))
    })
}
