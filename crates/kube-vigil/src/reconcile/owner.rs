//! Makes an object the controller of a child.

use serde_json::Value;

use crate::{
    OwnerReference, Result, error::invalid, kind::group_of, object::to_json, wait::status::text,
};

pub(super) fn with_owner(
    mut child: Value,
    ours: &OwnerReference,
    namespace: Option<&str>,
) -> Result<Value> {
    if !child.is_object() || !(child["metadata"].is_object() || child["metadata"].is_null()) {
        return Err(invalid("a child and its metadata must each be a JSON object"));
    }
    let kind = text(&child["kind"]);
    if namespace.is_some() && is_cluster_scoped(group_of(text(&child["apiVersion"])), kind) {
        return Err(invalid(format!(
            "a {kind} is cluster-scoped, so an owner in a namespace would never take it along: \
             delete it in a finalizer instead"
        )));
    }
    let metadata = &mut child["metadata"];
    match (metadata["namespace"].as_str().filter(|it| !it.is_empty()), namespace) {
        (Some(theirs), Some(namespace)) if theirs != namespace => {
            return Err(invalid(format!(
                "an owner in {namespace:?} cannot have a child in {theirs:?}"
            )));
        }
        (None, Some(namespace)) => metadata["namespace"] = namespace.into(),
        _ => {}
    }
    let mut owners = metadata["ownerReferences"].as_array().cloned().unwrap_or_default();
    // A reference to an earlier object of our name is ours to replace.
    let us = (group_of(&ours.api_version), &*ours.kind, &*ours.name);
    owners.retain(|it| {
        (group_of(text(&it["apiVersion"])), text(&it["kind"]), text(&it["name"])) != us
    });
    if let Some(other) = owners.iter().find(|owner| owner["controller"] == true) {
        let (kind, name, version) = (&other["kind"], &other["name"], &other["apiVersion"]);
        return Err(invalid(format!(
            "the child is controlled by {kind} {name} of {version} already"
        )));
    }
    owners.push(to_json(ours)?);
    metadata["ownerReferences"] = owners.into();
    Ok(child)
}

/// For the built-in kinds that operators make. Any other is found out when it is written.
fn is_cluster_scoped(group: &str, kind: &str) -> bool {
    match group {
        "" => matches!(kind, "Namespace" | "Node" | "PersistentVolume"),
        "rbac.authorization.k8s.io" => kind.starts_with("Cluster"),
        "networking.k8s.io" => kind == "IngressClass",
        "storage.k8s.io" => kind != "CSIStorageCapacity",
        "scheduling.k8s.io" => kind == "PriorityClass",
        "admissionregistration.k8s.io"
        | "apiextensions.k8s.io"
        | "apiregistration.k8s.io"
        | "node.k8s.io" => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_child_has_one_controller_in_its_own_namespace() {
        let ours = OwnerReference {
            kind: "Site".into(),
            name: "a".into(),
            controller: true,
            ..Default::default()
        };
        let own = |metadata| with_owner(json!({"metadata": metadata}), &ours, Some("web"));
        let (other, earlier) = (
            json!({"kind": "Team", "name": "a"}),
            json!({"kind": "Site", "name": "a", "uid": "old"}),
        );
        let owned = own(json!({"ownerReferences": [other, earlier]})).unwrap();
        assert_eq!(
            owned["metadata"],
            json!({"namespace": "web", "ownerReferences": [other, ours]})
        );
        assert_eq!(own(Value::Null).unwrap()["metadata"]["ownerReferences"], json!([ours]));
        for (metadata, cause) in [
            (json!({"namespace": "ci"}), "cannot have a child in \"ci\""),
            (
                json!({"ownerReferences": [{"kind": "Site", "name": "b", "controller": true}]}),
                "already",
            ),
            (json!("text"), "JSON object"),
        ] {
            assert!(own(metadata).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
