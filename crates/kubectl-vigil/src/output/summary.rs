//! The table's STATUS column.

use std::time::Duration;

use kube_vigil_proto::Schema;

use super::node::{Fields, Node};
use crate::args::duration;

/// A few words on the object's state. Empty where it has none.
pub fn of(group: &str, kind: &str, object: Node, deleted: bool) -> String {
    let object = object.fields();
    let (spec, status) = (object.get("spec"), object.get("status").fields());
    let terminating = !deleted && !object.get("metadata").get("deletionTimestamp").is_null();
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
        ("", "Event") => event(&object, ["involvedObject", "message", "lastTimestamp"]),
        ("events.k8s.io", "Event") => {
            event(&object, ["regarding", "note", "deprecatedLastTimestamp"])
        }
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet") => {
            rollout(kind, object.get("metadata"), spec, &status)
        }
        ("apps", "ReplicaSet") | ("", "ReplicationController") => {
            format!(
                "{}/{} ready",
                status.get("readyReplicas").count(),
                spec.get("replicas").count()
            )
        }
        ("batch", "Job") => job(spec, &status),
        ("batch", "CronJob") if spec.get("suspend").0 == "true" => "Suspended".into(),
        ("batch", "CronJob") => format!("{} active", status.get("active").items().len()),
        ("coordination.k8s.io", "Lease") => words([spec.get("holderIdentity")]),
        _ if let Some(doubt) = doubt(object.get("metadata"), &status) => doubt,
        _ => Some(general(&status)).filter(|words| !words.is_empty()).unwrap_or_else(|| {
            let is_custom = group.contains('.')
                && Schema::of(&words([object.get("apiVersion")]), kind).is_none();
            if is_custom { anything(&status) } else { String::new() }
        }),
    }
}

/// The ready pods may all be old ones, so they stand alone only once the rollout is over.
fn rollout(kind: &str, metadata: Node, spec: Node, status: &Fields) -> String {
    let count = |field| status.get(field).count();
    let (wanted, all, updated, ready) = match kind {
        "DaemonSet" => (
            count("desiredNumberScheduled"),
            count("currentNumberScheduled"),
            count("updatedNumberScheduled"),
            count("numberReady"),
        ),
        _ => (
            spec.get("replicas").count(),
            count("replicas"),
            count("updatedReplicas"),
            count("readyReplicas"),
        ),
    };
    let failing = |name, when| condition(status, name).filter(|it| it.get("status").is(when));
    let trouble = failing("Progressing", "False").or(failing("ReplicaFailure", "True"));
    let is_behind = (1..metadata.get("generation").count()).contains(&count("observedGeneration"));
    let state = match trouble {
        _ if is_behind => return format!("Changed, not yet seen; {ready} ready"),
        Some(trouble) => words([trouble.get("reason")]),
        None if all <= updated => return format!("{ready}/{wanted} ready"),
        None if spec.get("paused").0 == "true" => "Paused".into(),
        None => "Updating".into(),
    };
    format!(
        "{state}: {updated} of {wanted} new, {} old, {ready} ready",
        all.saturating_sub(updated)
    )
}

/// Such as `Warning BackOff pod/web-0, 5m ago: Back-off restarting`. The two APIs name some fields differently.
fn event(event: &Fields, [subject, message, last_seen]: [&str; 3]) -> String {
    let subject = event.get(subject).fields();
    let subject =
        format!("{}/{}", words([subject.get("kind")]).to_lowercase(), words([subject.get("name")]));
    let times = [
        event.get("series").get("lastObservedTime"),
        event.get(last_seen),
        event.get("eventTime"),
        event.get("metadata").get("creationTimestamp"),
    ];
    let time = times.iter().find_map(|time| time.string()?.parse::<jiff::Timestamp>().ok());
    let age = time
        .map(|time| jiff::Timestamp::now().duration_since(time).as_secs().max(1).unsigned_abs());
    let age = age
        .map(|age| format!(", {} ago", duration::show(Duration::from_secs(age))))
        .unwrap_or_default();
    let (what, message) =
        (words(["type", "reason"].map(|key| event.get(key))), words([event.get(message)]));
    format!("{what} {subject}{age}: {message}").trim().trim_end_matches(':').into()
}

/// For a custom resource that follows no convention: its conditions, or else its first plain values.
fn anything(status: &Fields) -> String {
    let conditions = status.get("conditions").items();
    let conditions = conditions
        .iter()
        .map(|it| format!("{}={}", words([it.get("type")]), words([it.get("status")])));
    let nested = status.0.iter().flat_map(|(key, value)| match value.is_object() {
        true => value
            .fields()
            .0
            .into_iter()
            .filter(|(key, _)| key.is("status") || key.is("phase"))
            .map(|(_, it)| (*key, it))
            .collect(),
        false => vec![(*key, *value)],
    });
    let plain = nested.filter(|(key, value)| {
        !value.is_array()
            && !value.is_object()
            && !key.is("observedGeneration")
            && !key.is("conditions")
    });
    let plain = plain.map(|(key, value)| {
        format!("{}={:.40}", words([key]), value.string().unwrap_or(value.0.into()))
    });
    let parts: Vec<_> = conditions.chain(plain).take(3).collect();
    match (parts.is_empty(), status.0.is_empty()) {
        (false, _) => parts.join(" "),
        (true, false) => "(see -o yaml)".into(),
        (true, true) => "(no status)".into(),
    }
}

fn words<const N: usize>(nodes: [Node; N]) -> String {
    nodes.iter().filter_map(|node| node.string()).collect::<Vec<_>>().join(" ")
}

fn condition<'a>(status: &Fields<'a>, name: &str) -> Option<Fields<'a>> {
    let conditions = status.get("conditions").items();
    conditions.into_iter().map(Node::fields).find(|condition| condition.get("type").is(name))
}

/// What outweighs a phase or a Ready condition.
fn doubt(metadata: Node, status: &Fields) -> Option<String> {
    let ready = condition(status, "Ready").map(|it| it.get("observedGeneration").count());
    let observed = ready.filter(|it| *it > 0).unwrap_or(status.get("observedGeneration").count());
    let holding = |name| {
        let found = condition(status, name).filter(|it| it.get("status").is("True"))?;
        Some(words([found.get("type"), found.get("reason")]))
    };
    let is_behind = (1..metadata.get("generation").count()).contains(&observed);
    let behind = is_behind.then(|| "Changed, not yet seen".into());
    holding("Stalled").or(behind).or_else(|| holding("Reconciling"))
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
    let is_sidecar = |it: &Node| it.get("restartPolicy").is("Always");
    let sidecars: Vec<_> =
        spec.get("initContainers").items().into_iter().filter(is_sidecar).collect();
    let (sidecar_statuses, init): (Vec<_>, Vec<_>) = (statuses("initContainerStatuses")
        .into_iter())
    .partition(|status| sidecars.iter().any(|it| it.get("name") == status.get("name")));
    let mut containers = statuses("containerStatuses");
    // A sidecar is stopped by a signal when the others have ended, which is no trouble.
    let has_ended = ["Succeeded", "Failed"].iter().any(|it| status.get("phase").is(it));
    let suspects = containers.len() + if has_ended { 0 } else { sidecar_statuses.len() };
    containers.extend(sidecar_statuses);
    let trouble = |container: &Fields| {
        let state = container.get("state").fields();
        let reason =
            words([state.get("waiting").get("reason"), state.get("terminated").get("reason")]);
        (!matches!(&*reason, "" | "Completed" | "PodInitializing")).then_some(reason)
    };
    let state = (status.get("reason").string().map(String::from))
        .or_else(|| Some(format!("Init:{}", init.iter().find_map(trouble)?)))
        .or_else(|| containers[..suspects].iter().find_map(trouble))
        .unwrap_or_else(|| words([status.get("phase")]));
    if containers.is_empty() {
        return state;
    }
    let ready = containers.iter().filter(|container| container.get("ready").0 == "true").count();
    let summary =
        format!("{state} {ready}/{}", spec.get("containers").items().len() + sidecars.len());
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
        let stuck = r#"{"spec":{"replicas":3},"status":{"replicas":4,"updatedReplicas":1,"readyReplicas":3}}"#;
        let unready =
            r#"{"status":{"conditions":[{"type":"Ready","status":"False","reason":"X"}]}}"#;
        let with_sidecar = |phase, main, side| {
            format!(
                r#"{{"spec":{{"containers":[{{}}],"initContainers":[{{"name":"s","restartPolicy":"Always"}}]}},
            "status":{{"phase":"{phase}","containerStatuses":[{{{main}}}],"initContainerStatuses":[{{"name":"s",{side}}}]}}}}"#
            )
        };
        let error = r#""state":{"terminated":{"reason":"Error"}}"#;
        let restarting = with_sidecar("Running", r#""ready":true"#, r#""restartCount":4"#);
        let (lost, done) =
            (with_sidecar("Failed", error, error), with_sidecar("Succeeded", "", error));
        let stalled = r#"{"status":{"conditions":[{"type":"Ready","status":"True"},{"type":"Stalled","status":"True"}]}}"#;
        let old = r#"{"metadata":{"generation":2},"status":{"conditions":[{"type":"Ready","status":"True","observedGeneration":1}]}}"#;
        for (group, kind, json, expected) in [
            ("", "Pod", &*restarting, "Running 1/2, 4 restarts"),
            ("", "Pod", &lost, "Error 0/2"),
            ("", "Pod", &done, "Succeeded 0/2"),
            ("example.com", "App", stalled, "Stalled"),
            ("example.com", "App", old, "Changed, not yet seen"),
            ("", "Pod", crashing, "CrashLoopBackOff 1/2, 3 restarts"),
            ("", "Pod", r#"{"metadata":{"deletionTimestamp":"x"}}"#, "Terminating"),
            ("apps", "Deployment", r#"{"spec":{"replicas":3}}"#, "0/3 ready"),
            ("apps", "Deployment", r#"{"kind":"PartialObjectMetadata"}"#, ""),
            ("batch", "Job", failed, "Failed 0/1"),
            ("example.com", "Pod", unready, "NotReady X"),
            ("example.com", "Odd", r#"{"status":{"conditions":7,"phase":[]}}"#, "(see -o yaml)"),
            ("example.com", "Odd", "{}", "(no status)"),
            (
                "example.com",
                "App",
                r#"{"status":{"health":{"status":"Degraded"},"size":3}}"#,
                "health=Degraded size=3",
            ),
            (
                "example.com",
                "Gate",
                r#"{"status":{"conditions":[{"type":"Accepted","status":"True"}]}}"#,
                "Accepted=True",
            ),
            ("apps", "Deployment", stuck, "Updating: 1 of 3 new, 3 old, 3 ready"),
            (
                "",
                "Event",
                r#"{"type":"Warning","reason":"R","involvedObject":{"kind":"Pod","name":"a"},"message":"m"}"#,
                "Warning R pod/a: m",
            ),
        ] {
            assert_eq!(of(group, kind, Node(json), false), expected);
        }
    }
}
