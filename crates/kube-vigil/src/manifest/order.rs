//! The order in which objects can be applied to an empty cluster.

use super::Manifest;

const ADMISSION: &str = "admissionregistration.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";

/// Objects of one stage keep the order of their files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Namespaces,
    Definitions,
    /// What admission checks a pod or a claim against.
    Policies,
    /// What a pod needs in order to start. The server refuses a binding to a role that is missing.
    Prerequisites,
    Bindings,
    Workloads,
    /// A webhook or an aggregated API whose pods do not run yet would fail later requests.
    Extensions,
}

pub(super) fn stage(manifest: &Manifest) -> Stage {
    match (manifest.group(), manifest.kind()) {
        ("", "Namespace") => Stage::Namespaces,
        ("apiextensions.k8s.io", "CustomResourceDefinition") => Stage::Definitions,
        ("", "ResourceQuota" | "LimitRange" | "ServiceAccount")
        | ("networking.k8s.io", "NetworkPolicy" | "IngressClass")
        | ("scheduling.k8s.io", "PriorityClass")
        | ("node.k8s.io", "RuntimeClass")
        | ("storage.k8s.io", "StorageClass") => Stage::Policies,
        ("", "Secret" | "ConfigMap" | "PersistentVolume" | "PersistentVolumeClaim" | "Service")
        | (RBAC, "Role" | "ClusterRole") => Stage::Prerequisites,
        (RBAC, _) => Stage::Bindings,
        (ADMISSION | "apiregistration.k8s.io", _) => Stage::Extensions,
        _ => Stage::Workloads,
    }
}
