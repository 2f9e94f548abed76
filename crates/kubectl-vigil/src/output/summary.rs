//! The table's STATUS column. Whether an object is ready is the library's verdict, as in `wait`.

use std::time::Duration;

use kube_vigil::ApiKind;
use kube_vigil::wait::{self, Hindrance, Verdict};

use super::node::{Fields, Node};
use crate::args::duration;

const NOT_SEEN: &str = "Changed, not yet seen";
const REASON_CHARS: usize = 120;

/// A few words on the object's state. Empty where it has none.
pub fn of(api_kind: &ApiKind, object: Node, deleted: bool) -> String {
    let (group, kind) = (api_kind.group(), api_kind.kind());
    let (json, object) = (object.0, object.fields());
    let verdict = || wait::verdict(&serde_json::from_str(json).unwrap_or_default());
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
            format!("{},SchedulingDisabled", built_in(&status, verdict()))
        }
        ("", "Service") => words([spec.get("type"), spec.get("clusterIP")]),
        ("", "ConfigMap" | "Secret") => keys(),
        ("", "Event") => event(&object, ["involvedObject", "message", "lastTimestamp"]),
        ("events.k8s.io", "Event") => {
            event(&object, ["regarding", "note", "deprecatedLastTimestamp"])
        }
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("", "ReplicationController") => rollout(kind, spec, &status, verdict()),
        ("batch", "Job") => job(spec, &status, verdict()),
        ("batch", "CronJob") if spec.get("suspend").0 == "true" => "Suspended".into(),
        ("batch", "CronJob") => format!("{} active", status.get("active").items().len()),
        ("coordination.k8s.io", "Lease") => words([spec.get("holderIdentity")]),
        _ if api_kind.is_built_in() => built_in(&status, verdict()),
        _ => in_words(verdict()),
    }
}

/// A kind that has no state says nothing, and a phase says more than that it is ready.
fn built_in(status: &Fields, verdict: Verdict) -> String {
    match status.get("phase").string() {
        Some(phase) => phase.into(),
        None if verdict == Verdict::Ready && status.get("conditions").is_null() => String::new(),
        None => in_words(verdict),
    }
}

fn in_words(verdict: Verdict) -> String {
    match verdict {
        Verdict::Ready => "Ready".into(),
        Verdict::Waiting(Hindrance::NoStatus, _) => "(no status)".into(),
        Verdict::Waiting(Hindrance::OldStatus, _) => NOT_SEEN.into(),
        Verdict::Waiting(Hindrance::UnknownStatus, why) => format!("Unknown: {why:.REASON_CHARS$}"),
        Verdict::Waiting(_, why) => format!("NotReady: {why:.REASON_CHARS$}"),
        Verdict::Failed(why) => format!("Failed: {why:.REASON_CHARS$}"),
    }
}

/// The ready pods may all be old ones, so they stand alone only once the rollout is over.
fn rollout(kind: &str, spec: Node, status: &Fields, verdict: Verdict) -> String {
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
    let updated = if kind.starts_with("Replica") { all } else { updated };
    let refusal = condition(status, "ReplicaFailure").filter(|it| it.get("status").is("True"));
    let state = match (verdict, refusal) {
        (Verdict::Ready, _) => return format!("{ready}/{wanted} ready"),
        (Verdict::Waiting(Hindrance::OldStatus, _), _) => {
            return format!("{NOT_SEEN}; {ready} ready");
        }
        (Verdict::Failed(why), _) => why.split(':').next().unwrap_or_default().into(),
        (_, Some(refusal)) => words([refusal.get("reason")]),
        _ if all > updated && spec.get("paused").0 == "true" => "Paused".into(),
        _ if all > updated => "Updating".into(),
        _ if ready < wanted => return format!("{ready}/{wanted} ready"),
        (verdict, _) => return in_words(verdict),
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

fn words<const N: usize>(nodes: [Node; N]) -> String {
    nodes.iter().filter_map(|node| node.string()).collect::<Vec<_>>().join(" ")
}

fn condition<'a>(status: &Fields<'a>, name: &str) -> Option<Fields<'a>> {
    let conditions = status.get("conditions").items();
    conditions.into_iter().map(Node::fields).find(|condition| condition.get("type").is(name))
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

fn job(spec: Node, status: &Fields, verdict: Verdict) -> String {
    let state = match verdict {
        Verdict::Ready => "Complete",
        Verdict::Failed(_) => "Failed",
        _ if spec.get("suspend").0 == "true" => "Suspended",
        _ if status.get("active").count() > 0 => "Running",
        _ => "Pending",
    };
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
        let stuck = r#"{"spec":{"replicas":3},"status":{"observedGeneration":1,"replicas":4,"updatedReplicas":1,"readyReplicas":3}}"#;
        let unavailable = r#"{"spec":{"replicas":1},"status":{"observedGeneration":1,"replicas":1,"updatedReplicas":1,"readyReplicas":1}}"#;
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
            ("example.com", "App", stalled, "Failed: Stalled is True"),
            ("example.com", "App", old, "Changed, not yet seen"),
            ("", "Pod", crashing, "CrashLoopBackOff 1/2, 3 restarts"),
            ("", "Pod", r#"{"metadata":{"deletionTimestamp":"x"}}"#, "Terminating"),
            ("apps", "Deployment", r#"{"spec":{"replicas":3}}"#, "0/3 ready"),
            ("apps", "Deployment", r#"{"kind":"PartialObjectMetadata"}"#, ""),
            ("batch", "Job", failed, "Failed 0/1"),
            ("example.com", "Pod", unready, "NotReady: Ready is False (X)"),
            ("example.com", "Odd", r#"{"status":{"conditions":7,"phase":[]}}"#, "(no status)"),
            ("example.com", "Odd", "{}", "(no status)"),
            (
                "example.com",
                "App",
                r#"{"status":{"health":{"status":"Degraded"},"size":3}}"#,
                "NotReady: status.health.status is Degraded",
            ),
            (
                "example.com",
                "Gate",
                r#"{"status":{"conditions":[{"type":"Accepted","status":"True"}]}}"#,
                "Ready",
            ),
            ("apps", "Deployment", unavailable, "NotReady: 0 of 1 replicas are available"),
            ("apps", "Deployment", stuck, "Updating: 1 of 3 new, 3 old, 3 ready"),
            (
                "",
                "Event",
                r#"{"type":"Warning","reason":"R","involvedObject":{"kind":"Pod","name":"a"},"message":"m"}"#,
                "Warning R pod/a: m",
            ),
        ] {
            let mut object: serde_json::Value = serde_json::from_str(json).unwrap();
            let fields = object.as_object_mut().unwrap();
            fields
                .insert("apiVersion".into(), format!("{group}/v1").trim_start_matches('/').into());
            fields.entry("kind").or_insert(kind.into());
            let kind = ApiKind::namespaced(format!("{group}/v1").trim_start_matches('/'), kind, "");
            assert_eq!(of(&kind, Node(&object.to_string()), false), expected);
        }
    }
}
