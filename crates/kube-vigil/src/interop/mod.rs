//! Working with `kube` 5 and its k8s-openapi.

use std::any::TypeId;

use kube::{Resource, core::ClusterResourceScope};

use crate::{ApiKind, Kind};

/// Covers every k8s-openapi kind and every `#[derive(CustomResource)]`.
impl<K: Resource<DynamicType = (), Scope: 'static>> Kind for K {
    fn api_kind() -> ApiKind {
        let (api_version, kind, plural) = (K::api_version(&()), K::kind(&()), K::plural(&()));
        if TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>() {
            ApiKind::cluster_scoped(&api_version, &kind, &plural)
        } else {
            ApiKind::namespaced(&api_version, &kind, &plural)
        }
    }
}
