//! Reads the conventions of `status` that most kinds share.

use kube_vigil_proto::Schema;
use serde_json::Value;

use crate::kind::group_of;

pub(super) const MESSAGE_CHARS: usize = 500;
/// How many maps and lists may lie between a status and conditions that tell its generation.
const GENERATION_DEPTH: usize = 8;

pub(super) fn conditions(object: &Value) -> impl Iterator<Item = &Value> {
    items(&object["status"]["conditions"])
}

pub(super) fn entry<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    conditions(object).find(|entry| entry["type"] == kind)
}

/// The condition of this type, if it is true.
pub(super) fn holding<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    entry(object, kind).filter(|entry| entry["status"] == "True")
}

/// Such as `Ready is False (Slow: it takes a while)`.
pub(super) fn describe(kind: &str, entry: &Value) -> String {
    let found = scalar(&entry["status"]).unwrap_or("unset".into());
    let why = words(entry).map(|why| format!(" ({why})"));
    format!("{kind} is {found}{}", why.unwrap_or_default())
}

pub(super) fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// In RFC 3339 and UTC, which sorts as text.
pub(super) fn created_at(object: &Value) -> &str {
    text(&object["metadata"]["creationTimestamp"])
}

pub(super) fn group_and_kind(object: &Value) -> (&str, &str) {
    let group = group_of(text(&object["apiVersion"]));
    (group, text(&object["kind"]))
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The API leaves zeros out.
pub(super) fn count(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

/// The observed and the current generation, if the status is older than the object. A condition's
/// own `observedGeneration` comes before that of the whole status, and that before other conditions'.
pub(super) fn lag(object: &Value, condition: Option<&Value>) -> Option<(i64, i64)> {
    let status = &object["status"];
    let observed = condition.and_then(observed).or_else(|| observed(status));
    // A route's former parent may have left its report behind.
    let is_former = |part: &Value| {
        let (name, parents) = (&part["parentRef"]["name"], &object["spec"]["parentRefs"]);
        name.is_string() && parents.is_array() && !items(parents).any(|it| it["name"] == *name)
    };
    let observed =
        observed.or_else(|| observed_by_conditions(status, GENERATION_DEPTH, &is_former))?;
    let generation = object["metadata"]["generation"].as_i64()?;
    // Marking an object for deletion adds a generation without changing its spec.
    let marked = i64::from(is_terminating(object));
    (observed.saturating_add(marked) < generation).then_some((observed, generation))
}

fn observed(holder: &Value) -> Option<i64> {
    let observed = &holder["observedGeneration"];
    observed.as_i64().or_else(|| observed.as_str()?.parse().ok())
}

/// Each list of conditions has one writer, as a route has one for each parent. The slowest counts.
fn observed_by_conditions(
    holder: &Value,
    depth: usize,
    is_left_out: &dyn Fn(&Value) -> bool,
) -> Option<i64> {
    let own = items(&holder["conditions"]).filter_map(observed).max();
    let parts = holder.as_object().into_iter().flat_map(|it| it.values()).chain(items(holder));
    let nested = parts
        .filter(|part| !is_left_out(part))
        .filter_map(|part| observed_by_conditions(part, depth.checked_sub(1)?, is_left_out));
    nested.chain(own).min()
}

/// The `reason` and `message` of a condition, a status or a container's state.
pub(super) fn words(holder: &Value) -> Option<String> {
    let text = |field| holder[field].as_str().map(str::trim).filter(|text| !text.is_empty());
    match (text("reason"), text("message")) {
        (Some(reason), Some(message)) => Some(format!("{reason:.100}: {message:.MESSAGE_CHARS$}")),
        (reason, message) => reason.or(message).map(|text| format!("{text:.MESSAGE_CHARS$}")),
    }
}

/// The object's own account of what went wrong, from the most specific place that has one.
pub(super) fn explanation(object: &Value, condition: Option<&Value>) -> Option<String> {
    let status = &object["status"];
    let troubled = |entry: &&Value| (entry["status"] == "True") == (entry["type"] == "Failed");
    condition
        .and_then(words)
        .or_else(|| words(status))
        .or_else(|| container_trouble(object))
        .or_else(|| conditions(object).filter(troubled).find_map(words))
}

/// The statuses of a pod's containers, with the likeliest to be at fault first. A sidecar is
/// stopped by a signal when the others have ended, so its exit comes last.
pub(super) fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    let is_stopped_sidecar = |container: &&Value| {
        container["state"]["terminated"].is_object()
            && items(&pod["spec"]["initContainers"])
                .any(|spec| spec["name"] == container["name"] && spec["restartPolicy"] == "Always")
    };
    let (sidecars, init): (Vec<_>, Vec<_>) =
        items(&pod["status"]["initContainerStatuses"]).partition(is_stopped_sidecar);
    init.into_iter().chain(items(&pod["status"]["containerStatuses"])).chain(sidecars)
}

/// A failed pod mostly has no reason of its own.
pub(super) fn container_trouble(pod: &Value) -> Option<String> {
    containers(pod).find_map(|container| {
        let (name, state) = (container["name"].as_str()?, &container["state"]);
        match state["terminated"]["exitCode"].as_i64() {
            Some(0) => None,
            Some(code) => {
                let why = words(&state["terminated"]).map(|why| format!(" ({why})"));
                Some(format!("container {name} exited with {code}{}", why.unwrap_or_default()))
            }
            None => Some(format!("container {name}: {}", words(&state["waiting"])?)),
        }
    })
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// `list` has its words between spaces.
pub(super) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

pub(super) fn is_built_in(object: &Value) -> bool {
    let (group, kind) = group_and_kind(object);
    // The table of schemas lacks the kinds that extend the API, and versions that are long gone.
    !group.contains('.')
        || matches!(group, "apiextensions.k8s.io" | "apiregistration.k8s.io")
        || Schema::of(text(&object["apiVersion"]), kind).is_some()
}

/// A number, or a quantity such as `500m` or `1Gi`.
pub(super) fn amount(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64() };
    let (digits, base) =
        text.strip_suffix('i').map_or((text, 1000.0_f64), |digits| (digits, 1024.0));
    let prefixes = "num kMGTPE".chars().zip(-3..).chain([('K', 1)]);
    let mut scaled =
        prefixes.filter_map(|(prefix, power)| Some((digits.strip_suffix(prefix)?, power)));
    let (digits, power) = scaled.next().unwrap_or((text, 0));
    Some(digits.parse::<f64>().ok()? * base.powi(power))
}
