//! Paths and bodies of common objects.

use serde_json::{Value, json};

/// The collection of a core resource. Append `/NAME` for one object.
pub fn path(resource: &str, namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{resource}")
}

/// A ConfigMap whose `data.value` is `value`.
pub fn configmap(name: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"value": value}})
}

/// A pod on no node, so that deleting it takes effect at once.
pub fn pod(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    })
}
