//! The table's STATUS column.

use super::node::{Fields, Node};

/// A few words on the object's state. Empty where it has none.
pub fn of(group: &str, kind: &str, object: Node, deleted: bool) -> String {
    let object = object.fields();
    let (spec, status) = (object.get("spec"), object.get("status").fields());
    let terminating = !deleted && !object.get("metadata").get("deletionTimestamp").is_null();
    let ready =
        |have: &str, want: Node| format!("{}/{} ready", status.get(have).count(), want.count());
    let keys =
        || match ["data", "binaryData"].map(|key| object.get(key).fields().0.len()).iter().sum() {
            1usize => "1 key".to_owned(),
            count => format!("{count} keys"),
        };
    let is_metadata_only = object.get("kind").is("PartialObjectMetadata");
    match (group, kind) {
        _ if terminating => "Terminating".into(),
        _ if is_metadata_only => String::new(),
        ("", "Pod") => pod(spec, &status),
        ("", "Node") if spec.get("unschedulable").0 == "true" => {
            format!("{},SchedulingDisabled", general(&status))
        }
        ("", "Service") => words([spec.get("type"), spec.get("clusterIP")]),
        ("", "ConfigMap" | "Secret") => keys(),
        ("", "Event") => words(["type", "reason", "message"].map(|key| object.get(key))),
        ("events.k8s.io", "Event") => words(["type", "reason", "note"].map(|key| object.get(key))),
        ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") | ("", "ReplicationController") => {
            ready("readyReplicas", spec.get("replicas"))
        }
        ("apps", "DaemonSet") => ready("numberReady", status.get("desiredNumberScheduled")),
        ("batch", "Job") => job(spec, &status),
        ("batch", "CronJob") if spec.get("suspend").0 == "true" => "Suspended".into(),
        ("batch", "CronJob") => format!("{} active", status.get("active").items().len()),
        ("coordination.k8s.io", "Lease") => words([spec.get("holderIdentity")]),
        _ => general(&status),
    }
}

fn words<const N: usize>(nodes: [Node; N]) -> String {
    nodes.iter().filter_map(|node| node.string()).collect::<Vec<_>>().join(" ")
}

fn condition<'a>(status: &Fields<'a>, name: &str) -> Option<Fields<'a>> {
    let conditions = status.get("conditions").items();
    conditions.into_iter().map(Node::fields).find(|condition| condition.get("type").is(name))
}

/// Most kinds, custom ones too, have a phase or one of a few conditions.
fn general(status: &Fields) -> String {
    if let Some(phase) = status.get("phase").string() {
        return phase.into();
    }
    for name in ["Ready", "Available", "Established", "Succeeded"] {
        match condition(status, name) {
            Some(found) if found.get("status").is("True") => return name.into(),
            Some(found) => {
                return format!("Not{name} {}", words([found.get("reason")])).trim_end().into();
            }
            None => {}
        }
    }
    words([status.get("state")])
}

fn pod(spec: Node, status: &Fields) -> String {
    let statuses = |key| status.get(key).items().into_iter().map(Node::fields).collect::<Vec<_>>();
    let containers = statuses("containerStatuses");
    let trouble = |container: &Fields| {
        let state = container.get("state").fields();
        let reason =
            words([state.get("waiting").get("reason"), state.get("terminated").get("reason")]);
        (!matches!(&*reason, "" | "Completed" | "PodInitializing")).then_some(reason)
    };
    let state = (status.get("reason").string().map(String::from))
        .or_else(|| {
            Some(format!("Init:{}", statuses("initContainerStatuses").iter().find_map(trouble)?))
        })
        .or_else(|| containers.iter().find_map(trouble))
        .unwrap_or_else(|| words([status.get("phase")]));
    if containers.is_empty() {
        return state;
    }
    let ready = containers.iter().filter(|container| container.get("ready").0 == "true").count();
    let summary = format!("{state} {ready}/{}", spec.get("containers").items().len());
    let restarts = containers.iter().map(|container| container.get("restartCount").count());
    match restarts.fold(0, u64::saturating_add) {
        0 => summary,
        1 => format!("{summary}, 1 restart"),
        restarts => format!("{summary}, {restarts} restarts"),
    }
}

fn job(spec: Node, status: &Fields) -> String {
    let holds = |name: &&str| condition(status, name).is_some_and(|c| c.get("status").is("True"));
    let unfinished = if status.get("active").count() > 0 { "Running" } else { "Pending" };
    let state = ["Failed", "Complete", "Suspended"].into_iter().find(holds).unwrap_or(unfinished);
    let wanted = spec.get("completions").count().max(1);
    format!("{state} {}/{wanted}", status.get("succeeded").count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_kinds() {
        let crashing = r#"{"spec":{"containers":[{},{}]},"status":{"phase":"Running",
            "containerStatuses":[{"ready":true},
            {"restartCount":3,"state":{"waiting":{"reason":"CrashLoopBackOff"}}}]}}"#;
        let failed = r#"{"status":{"conditions":[{"type":"Failed","status":"True"}]}}"#;
        let unready =
            r#"{"status":{"conditions":[{"type":"Ready","status":"False","reason":"X"}]}}"#;
        for (group, kind, json, expected) in [
            ("", "Pod", crashing, "CrashLoopBackOff 1/2, 3 restarts"),
            ("", "Pod", r#"{"metadata":{"deletionTimestamp":"x"}}"#, "Terminating"),
            ("apps", "Deployment", r#"{"spec":{"replicas":3}}"#, "0/3 ready"),
            ("apps", "Deployment", r#"{"kind":"PartialObjectMetadata"}"#, ""),
            ("batch", "Job", failed, "Failed 0/1"),
            ("example.com", "Pod", unready, "NotReady X"),
            ("example.com", "Odd", r#"{"status":{"conditions":7,"phase":[]}}"#, ""),
        ] {
            assert_eq!(of(group, kind, Node(json), false), expected);
        }
    }
}
