//! Names a kind of resource.

use std::hash::{Hash, Hasher};

/// A Rust type that stands for one kind of resource.
pub trait Kind {
    /// Where the API serves it.
    fn api_kind() -> ApiKind;

    /// Whether the type holds nothing but `metadata`, so that no more need be fetched.
    fn holds_only_metadata() -> bool {
        false
    }
}

/// A kind of resource and where the API serves it.
#[derive(Clone, Debug)]
pub struct ApiKind {
    api_version: String,
    kind: String,
    plural: String,
    namespaced: bool,
    /// Nobody asked for this version, so a watch may follow the server to another.
    pub(crate) is_any_version: bool,
}

impl ApiKind {
    /// A kind whose objects live in namespaces, such as `("apps/v1", "Deployment", "deployments")`.
    pub fn namespaced(api_version: &str, kind: &str, plural: &str) -> Self {
        let (api_version, kind, plural) = (api_version.into(), kind.into(), plural.into());
        Self { api_version, kind, plural, namespaced: true, is_any_version: false }
    }

    /// A kind whose objects have no namespace, such as `("v1", "Node", "nodes")`.
    pub fn cluster_scoped(api_version: &str, kind: &str, plural: &str) -> Self {
        Self { namespaced: false, ..Self::namespaced(api_version, kind, plural) }
    }

    /// The group and version, such as `apps/v1`.
    pub fn api_version(&self) -> &str {
        &self.api_version
    }

    /// The group, such as `apps`. The core group is empty.
    pub fn group(&self) -> &str {
        group_of(&self.api_version)
    }

    /// The kind, such as `Deployment`.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The name in paths, such as `deployments`.
    pub fn plural(&self) -> &str {
        &self.plural
    }

    /// Whether its objects live in namespaces.
    pub fn is_namespaced(&self) -> bool {
        self.namespaced
    }

    /// Whether Kubernetes itself defines it, and no CRD or aggregated API.
    pub fn is_built_in(&self) -> bool {
        kube_vigil_proto::Schema::of(&self.api_version, &self.kind).is_some()
    }

    /// The plural and the group, such as `deployments.apps`.
    pub fn resource(&self) -> String {
        resource_name(self.group(), &self.plural)
    }

    /// All but how it was found.
    fn key(&self) -> (&str, &str, &str, bool) {
        (&self.api_version, &self.kind, &self.plural, self.namespaced)
    }
}

/// The group in an `apiVersion`, which is empty for the core group.
pub(crate) fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

pub(crate) fn resource_name(group: &str, plural: &str) -> String {
    if group.is_empty() { plural.to_owned() } else { format!("{plural}.{group}") }
}

impl PartialEq for ApiKind {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for ApiKind {}

impl Hash for ApiKind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}
