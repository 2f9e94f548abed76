//! Why an object is not ready, from its pods and its Warning events. No I/O and no clock.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::status::{self, MESSAGE_CHARS, count, group_and_kind, text};

/// A container that waits for one of these will not start until someone mends something.
const BLOCKED: [&str; 8] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
    "CrashLoopBackOff",
];

/// One thing that keeps an object from being ready.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cause {
    /// The name of the pod that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The name of that pod's container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// Kubernetes' word for it, such as `ImagePullBackOff`.
    pub reason: String,
    /// That of the container's last run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i64>,
    /// The details, which may be empty.
    pub message: String,
    /// Set if it fails the wait when it lasts. It is equal for the same trouble in a later diagnosis.
    #[serde(skip)]
    pub(super) stuck_as: Option<String>,
}

impl Cause {
    pub(super) fn is_about(&self, pod: &str) -> bool {
        self.pod.as_deref() == Some(pod)
    }

    pub(super) fn is_exit(&self) -> bool {
        self.exit_code.is_some()
    }

    pub(super) fn lacks_node(&self) -> bool {
        self.reason == "Unschedulable"
    }

    pub(super) fn of_old_pod(self) -> Self {
        let advice = "it is of an earlier revision and holds the StatefulSet up, so delete it";
        Self { message: advice.into(), ..self }
    }

    /// From the `reason` and `message` of a condition, an event or a container's state.
    fn from_words(holder: &Value) -> Self {
        let message = format!("{:.MESSAGE_CHARS$}", text(&holder["message"]).trim());
        Self { reason: format!("{:.100}", text(&holder["reason"])), message, ..Self::default() }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pod, &self.container) {
            (Some(pod), Some(container)) => write!(f, "pod {pod}, container {container}: ")?,
            (Some(pod), None) => write!(f, "pod {pod}: ")?,
            (None, _) => {}
        }
        write!(f, "{}", self.reason)?;
        if let Some(code) = self.exit_code {
            write!(f, ", exit code {code}")?;
        }
        if self.message.is_empty() { Ok(()) } else { write!(f, " ({})", self.message) }
    }
}

/// What the pod's own status says. There is nothing for a pod that is fine or merely starting.
pub(super) fn of_pod(pod: &Value) -> Option<Cause> {
    let (status, uid) = (&pod["status"], text(&pod["metadata"]["uid"]));
    let has_failed = status["phase"] == "Failed";
    if status::is_terminating(pod) && !has_failed || status["phase"] == "Succeeded" {
        return None;
    }
    let unplaced = status::entry(pod, "PodScheduled").filter(|entry| entry["status"] == "False");
    let cause = match unplaced {
        _ if has_failed && status["reason"].is_string() => Cause::from_words(status),
        Some(entry) => Cause {
            stuck_as: (entry["reason"] == "Unschedulable").then(|| format!("{uid} has no node")),
            ..Cause::from_words(entry)
        },
        None => {
            let mut cause = status::containers(pod).find_map(of_container)?;
            // Whether a failed pod is replaced is up to its workload.
            cause.stuck_as =
                if has_failed { None } else { cause.stuck_as.map(|name| format!("{uid} {name}")) };
            cause
        }
    };
    Some(Cause { pod: Some(text(&pod["metadata"]["name"]).into()), ..cause })
}

fn of_container(status: &Value) -> Option<Cause> {
    let (name, waiting) = (text(&status["name"]), &status["state"]["waiting"]);
    let exit = |state: &Value| {
        let code = state["terminated"]["exitCode"].as_i64()?;
        let mut cause = Cause { exit_code: Some(code), ..Cause::from_words(&state["terminated"]) };
        if cause.reason.is_empty() {
            cause.reason = "Terminated".into();
        }
        Some(cause)
    };
    let cause = match (text(&waiting["reason"]), exit(&status["lastState"])) {
        // The kubelet's own message only tells of its pause, and the last exit tells why.
        ("CrashLoopBackOff", Some(last)) => {
            let message =
                format!("{}: {}", last.reason, last.message).trim_end_matches([':', ' ']).into();
            Cause { reason: "CrashLoopBackOff".into(), message, ..last }
        }
        (reason, _) if BLOCKED.contains(&reason) => Cause::from_words(waiting),
        _ => exit(&status["state"]).filter(|exit| exit.exit_code != Some(0))?,
    };
    Some(Cause { container: Some(name.into()), stuck_as: Some(name.into()), ..cause })
}

/// The latest Warning event about the object.
pub(super) fn by_event(object: &Value, events: &[Value]) -> Option<Cause> {
    let is_placed = status::holding(object, "PodScheduled").is_some();
    let is_past = |event: &Value| is_placed && event["reason"] == "FailedScheduling";
    let cause = Cause::from_words(latest_event(object, events).filter(|event| !is_past(event))?);
    let pod = (object["kind"] == "Pod").then(|| text(&object["metadata"]["name"]).into());
    Some(Cause { pod, ..cause })
}

/// Why a workload cannot make the pods that it lacks, as for a quota. `pods` are all of its own,
/// unless those may not be listed.
pub(super) fn of_missing_pods(
    workload: &Value,
    pods: Option<&[Value]>,
    events: &[Value],
) -> Option<Cause> {
    let refusal = status::holding(workload, "ReplicaFailure").or_else(|| {
        // An event outlives its cause, so it must be newer than the last pod that was made.
        let last_made = pods?.iter().map(status::created_at).max();
        latest_event(workload, events).filter(|event| {
            lacks_pods(workload)
                && event["reason"] == "FailedCreate"
                && Some(time_of(event)) >= last_made
        })
    })?;
    // Each new pod starts the time again. The status tells of it even where pods may not be listed.
    let counts = ["replicas", "updatedReplicas"].map(|field| count(&workload["status"][field]));
    let stuck_as = Some(format!("{:?} pods, counted as {counts:?}", pods.map(<[Value]>::len)));
    Some(Cause { stuck_as, ..Cause::from_words(refusal) })
}

/// For the kinds that tell of a refused pod only in an event.
pub(super) fn lacks_pods(workload: &Value) -> bool {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    match group_and_kind(workload) {
        ("apps", "StatefulSet") => count(&status["replicas"]) < count(&spec["replicas"]),
        ("apps", "DaemonSet") => {
            count(&status["currentNumberScheduled"]) < count(&status["desiredNumberScheduled"])
        }
        ("batch", "Job") => count(&status["active"]) == 0 && spec["suspend"] != true,
        _ => false,
    }
}

fn latest_event<'a>(object: &Value, events: &'a [Value]) -> Option<&'a Value> {
    let uid = &object["metadata"]["uid"];
    events
        .iter()
        .filter(|event| event["involvedObject"]["uid"] == *uid)
        .max_by_key(|event| time_of(event))
}

/// In RFC 3339 and UTC, which sorts as text.
fn time_of(event: &Value) -> &str {
    let times =
        [&event["series"]["lastObservedTime"], &event["lastTimestamp"], &event["eventTime"]];
    times.into_iter().find_map(Value::as_str).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cause(status: Value) -> Option<(String, bool)> {
        let cause = of_pod(&json!({"metadata": {"name": "p", "uid": "u"}, "status": status}))?;
        Some((cause.to_string(), cause.stuck_as.is_some()))
    }

    #[test]
    fn a_pod_tells_what_holds_it_up() {
        let container = |state| json!({"name": "c", "state": state, "lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}});
        let waiting = |reason| json!({"containerStatuses": [container(json!({"waiting": {"reason": reason, "message": "m"}}))]});
        let exited = [container(json!({"terminated": {"exitCode": 7, "reason": "Error"}}))];
        let unplaced = |reason| json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]});
        for (status, expected, is_stuck) in [
            (waiting("ImagePullBackOff"), "pod p, container c: ImagePullBackOff (m)", true),
            (
                waiting("CrashLoopBackOff"),
                "pod p, container c: CrashLoopBackOff, exit code 137 (OOMKilled)",
                true,
            ),
            (
                json!({"initContainerStatuses": exited}),
                "pod p, container c: Error, exit code 7",
                true,
            ),
            (
                json!({"phase": "Failed", "containerStatuses": exited}),
                "pod p, container c: Error, exit code 7",
                false,
            ),
            (json!({"phase": "Failed", "reason": "Evicted"}), "pod p: Evicted", false),
            (unplaced("Unschedulable"), "pod p: Unschedulable", true),
            (unplaced("SchedulingGated"), "pod p: SchedulingGated", false),
        ] {
            assert_eq!(cause(status), Some((expected.into(), is_stuck)));
        }
        assert_eq!(cause(waiting("ContainerCreating")), None);
        assert_eq!(cause(json!({"containerStatuses": [container(json!({"running": {}}))]})), None);
    }

    #[test]
    fn a_refusal_counts_only_until_the_next_pod_is_made() {
        let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"uid": "s"}, "spec": {"replicas": 2}});
        let events = [
            json!({"involvedObject": {"uid": "s"}, "reason": "FailedCreate", "lastTimestamp": "2026-01-01T00:00:05Z"}),
        ];
        let made_at = |second| {
            [json!({"metadata": {"creationTimestamp": format!("2026-01-01T00:00:0{second}Z")}})]
        };
        assert!(of_missing_pods(&set, Some(&[]), &events).is_some());
        assert!(of_missing_pods(&set, None, &events).is_none());
        assert!(of_missing_pods(&set, Some(&made_at(4)), &events).is_some());
        assert!(of_missing_pods(&set, Some(&made_at(6)), &events).is_none());
    }

    #[test]
    fn a_rollout_that_gains_pods_is_not_stuck_though_they_cannot_be_listed() {
        let stuck_as = |updated| {
            let conditions = json!([{"type": "ReplicaFailure", "status": "True"}]);
            let deployment =
                json!({"status": {"updatedReplicas": updated, "conditions": conditions}});
            of_missing_pods(&deployment, None, &[]).unwrap().stuck_as
        };
        assert_eq!(stuck_as(3), stuck_as(3));
        assert_ne!(stuck_as(3), stuck_as(4));
    }

    #[test]
    fn a_stopped_sidecar_is_not_blamed() {
        let exited =
            |name, code| json!([{"name": name, "state": {"terminated": {"exitCode": code}}}]);
        let pod = json!({
            "spec": {"initContainers": [{"name": "proxy", "restartPolicy": "Always"}]},
            "status": {"phase": "Failed", "initContainerStatuses": exited("proxy", 143), "containerStatuses": exited("main", 7)},
        });
        assert_eq!(of_pod(&pod).unwrap().exit_code, Some(7));
        assert_eq!(status::container_trouble(&pod).unwrap(), "container main exited with 7");
    }

    #[test]
    fn a_pod_that_has_a_node_is_not_blamed_for_having_lacked_one() {
        let events = [json!({"involvedObject": {"uid": "u"}, "reason": "FailedScheduling"})];
        let pod = |placed| json!({"metadata": {"uid": "u"}, "status": {"conditions": [{"type": "PodScheduled", "status": placed}]}});
        assert!(by_event(&pod("False"), &events).is_some());
        assert!(by_event(&pod("True"), &events).is_none());
    }
}
