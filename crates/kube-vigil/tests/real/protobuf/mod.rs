//! Protobuf gives what JSON would have given.

mod fallback;
mod fixtures;
mod kinds;
mod samples;

use serde_json::Value;

/// Removes the nulls that only older releases write, which docs/reference/formats.md lists. The wire does
/// not tell the release.
fn without_older_nulls(value: &mut Value, minor: u32) {
    const LAST_RELEASE_WITH_NULL: [(&str, u32); 8] = [
        ("variables", 28),
        ("onExitCodes", 29),
        ("onPodConditions", 29),
        ("containerName", 29),
        ("creationTimestamp", 33),
        ("adminAccess", 33),
        ("devices", 34),
        ("resources", 36),
    ];
    if value["apiVersion"] == "certificates.k8s.io/v1beta1"
        && value["spec"]["stubPKCS10Request"].is_null()
    {
        value["spec"].as_object_mut().unwrap().remove("stubPKCS10Request");
    }
    match value {
        Value::Object(members) => {
            for (name, _) in LAST_RELEASE_WITH_NULL.iter().filter(|(_, last)| minor <= *last) {
                if members.get(*name).is_some_and(Value::is_null) {
                    members.remove(*name);
                }
            }
            members.values_mut().for_each(|member| without_older_nulls(member, minor));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| without_older_nulls(item, minor)),
        _ => {}
    }
}

/// The path of the first place where they differ, with both values.
fn difference(ours: &Value, theirs: &Value) -> Option<String> {
    let within = |key: &dyn std::fmt::Display, ours: Option<&Value>, theirs: Option<&Value>| {
        let rest = match (ours, theirs) {
            (Some(ours), Some(theirs)) => difference(ours, theirs)?,
            _ => format!(": we have {ours:?}, and JSON has {theirs:?}"),
        };
        Some(format!(".{key}{rest}"))
    };
    match (ours, theirs) {
        (Value::Object(a), Value::Object(b)) => {
            a.keys().chain(b.keys()).find_map(|key| within(key, a.get(key), b.get(key)))
        }
        (Value::Array(a), Value::Array(b)) => {
            (0..a.len().max(b.len())).find_map(|at| within(&at, a.get(at), b.get(at)))
        }
        _ => (ours != theirs).then(|| format!(": we have {ours}, and JSON has {theirs}")),
    }
}
