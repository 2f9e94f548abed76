//! What "ready" means for each kind, from the object alone.

mod general;
mod sentiment;

use serde_json::Value;

use super::{
    rules::Rules,
    status::{self, count, group_and_kind, text},
    verdict::{
        Finding::{
            self, Failed, Failing, Holds, Lacking, OldStatus, Open, Troubled, Unattended, Unmet,
        },
        Question,
    },
};

/// The user's rule decides, then that of a built-in kind, then one that we ship, and last the
/// general judge.
pub(super) fn of(object: &Value, check_generation: bool, rules: &Rules) -> Finding {
    let kind = group_and_kind(object);
    // A Job that has ended has done its work, even if it is being cleaned up.
    let has_ended = kind == ("batch", "Job") && matches!(job(object), Holds | Failed(_));
    if status::is_terminating(object) && !has_ended {
        return Lacking("it is being deleted".into());
    }
    let is_built_in = status::is_built_in(object);
    let without_rule =
        || if is_built_in { built_in(object, check_generation) } else { general::judge(object) };
    if check_generation && let Some(reason) = behind(object) {
        // Some operators take note of a generation only when they are done with it.
        return match without_rule() {
            Unmet(work) if !is_built_in => Unmet(format!("{reason}; {work}")),
            _ => OldStatus(reason),
        };
    }
    rules.judge(object, without_rule)
}

fn built_in(object: &Value, check_generation: bool) -> Finding {
    let (kind, status) = (group_and_kind(object), &object["status"]);
    match kind {
        ("apps", "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet")
        | ("", "ReplicationController")
            if check_generation && count(&status["observedGeneration"]) == 0 =>
        {
            Lacking("no controller has seen it yet".into())
        }
        ("apps", "Deployment") => deployment(object),
        ("apps", "StatefulSet") => stateful_set(object),
        ("apps", "DaemonSet") => daemon_set(object),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => replica_set(object),
        ("batch", "Job") => job(object),
        ("", "Pod") => pod(object),
        ("", "PersistentVolumeClaim") => claim(object),
        ("", "PersistentVolume") => by_phase(status, &["Available", "Bound"], "Failed"),
        ("", "Service") if object["spec"]["type"] != "LoadBalancer" => Holds,
        ("", "Service") | ("networking.k8s.io", "Ingress") => load_balancer(object),
        ("", "Node") => by_condition(object, "Ready"),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => definition(object),
        ("apiregistration.k8s.io", "APIService") => by_condition(object, "Available"),
        ("autoscaling", "HorizontalPodAutoscaler") => autoscaler(object),
        _ if status::entry(object, "Ready").is_some() => by_condition(object, "Ready"),
        _ => Holds,
    }
}

/// Why the status is not about the present spec, if it is not.
fn behind(object: &Value) -> Option<String> {
    let summary = general::SUMMARIES.iter().find_map(|kind| status::entry(object, kind));
    // A controller that has stalled on this generation may have left Ready as it was.
    let verdict = status::holding(object, "Stalled");
    let is_current = |entry: &&Value| status::lag(object, Some(entry)).is_none();
    let verdict = verdict.filter(is_current).or(summary);
    let (observed, generation) = status::lag(object, verdict)?;
    Some(format!("its status is for generation {observed}, and it is at generation {generation}"))
}

fn deployment(object: &Value) -> Finding {
    let (status, wanted) = (&object["status"], count(&object["spec"]["replicas"]));
    let (all, updated) = (count(&status["replicas"]), count(&status["updatedReplicas"]));
    let unmet = rollout(wanted, updated, all, count(&status["availableReplicas"]));
    let progressing = status::entry(object, "Progressing");
    if let Some(condition) = progressing.filter(|it| it["reason"] == "ProgressDeadlineExceeded") {
        let why = status::words(condition).unwrap_or_default();
        // The controller raises `observedGeneration` one write before it clears the condition.
        return if may_predate_spec(condition, object) { Failing(why) } else { Failed(why) };
    }
    match unmet {
        Some(reason) if object["spec"]["paused"] == true && (updated < wanted || updated < all) => {
            Troubled(format!("it is paused, and `kubectl rollout resume` would go on: {reason}"))
        }
        // Its own deadline runs only until the rollout has been complete once.
        Some(reason) if progressing.is_some_and(|it| it["reason"] != "NewReplicaSetAvailable") => {
            Unmet(reason)
        }
        unmet => unmet.map_or(Holds, Lacking),
    }
}

/// Times are in RFC 3339 and UTC, which sorts as text.
fn may_predate_spec(condition: &Value, object: &Value) -> bool {
    let Some(set_at) = condition["lastUpdateTime"].as_str() else { return false };
    let writes = status::items(&object["metadata"]["managedFields"])
        .filter(|it| it["subresource"] != "status");
    writes.map(|write| text(&write["time"])).max().is_none_or(|written_at| written_at >= set_at)
}

/// Only once no old replica is left do the available ones count for the new revision.
fn rollout(wanted: i64, updated: i64, all: i64, available: i64) -> Option<String> {
    if updated < wanted {
        Some(format!("{updated} of {wanted} replicas are updated"))
    } else if all > updated {
        Some(format!("{} of {all} replicas are still old", all.saturating_sub(updated)))
    } else if all > wanted {
        Some(format!("{all} replicas are yet to be scaled down to {wanted}"))
    } else {
        (available < wanted).then(|| format!("{available} of {wanted} replicas are available"))
    }
}

fn stateful_set(object: &Value) -> Finding {
    let (status, wanted) = (&object["status"], count(&object["spec"]["replicas"]));
    let strategy = &object["spec"]["updateStrategy"];
    let held_back = count(&strategy["rollingUpdate"]["partition"]).clamp(0, wanted.max(0));
    let (all, updated) = (count(&status["replicas"]), count(&status["updatedReplicas"]));
    let available = count(&status["readyReplicas"]).min(count(&status["availableReplicas"]));
    // The replicas below the partition stay on the current revision. If that is the wanted one, as
    // after a canary's rollback, they count as updated already.
    let is_one_revision = status["currentRevision"] == status["updateRevision"];
    let done = updated.saturating_add(if is_one_revision { 0 } else { held_back }).min(all);
    let is_last_step_pending =
        strategy["type"] != "OnDelete" && held_back == 0 && wanted > 0 && !is_one_revision;
    match rollout(wanted, done, all, available) {
        Some(reason) => with_strategy(reason, strategy, done < all),
        None if is_last_step_pending => {
            Lacking("the new revision is not the current one yet".into())
        }
        None => Holds,
    }
}

fn daemon_set(object: &Value) -> Finding {
    let [wanted, placed, updated, available] = [
        "desiredNumberScheduled",
        "currentNumberScheduled",
        "updatedNumberScheduled",
        "numberAvailable",
    ]
    .map(|field| count(&object["status"][field]));
    if updated < wanted {
        let reason = format!("{updated} of {wanted} pods are updated");
        with_strategy(reason, &object["spec"]["updateStrategy"], updated < placed)
    } else if available < wanted {
        Lacking(format!("{available} of {wanted} pods are available"))
    } else {
        Holds
    }
}

fn with_strategy(reason: String, strategy: &Value, has_old: bool) -> Finding {
    if strategy["type"] == "OnDelete" && has_old {
        Unattended(format!(
            "{reason}, and with the strategy OnDelete you have to delete the old ones"
        ))
    } else {
        Lacking(reason)
    }
}

fn replica_set(object: &Value) -> Finding {
    let (status, wanted) = (&object["status"], count(&object["spec"]["replicas"]));
    let all = count(&status["replicas"]);
    rollout(wanted, all.max(wanted), all, count(&status["availableReplicas"]))
        .map_or(Holds, Lacking)
}

fn job(object: &Value) -> Finding {
    // The first of these comes as soon as the Job is lost, and the second when its pods have ended.
    if let Some(failure) =
        ["FailureTarget", "Failed"].into_iter().find_map(|it| status::holding(object, it))
    {
        return Failed(status::words(failure).unwrap_or_else(|| "Failed".into()));
    }
    if status::holding(object, "Complete").is_some() {
        return Holds;
    }
    if object["spec"]["suspend"] == true {
        return Lacking("it is suspended".into());
    }
    let [active, succeeded, failed] =
        ["active", "succeeded", "failed"].map(|it| count(&object["status"][it]));
    Unmet(format!("not complete: {active} active, {succeeded} succeeded, {failed} failed"))
}

fn pod(object: &Value) -> Finding {
    match text(&object["status"]["phase"]) {
        "Succeeded" => Holds,
        "Failed" => Failed(status::explanation(object, None).unwrap_or_else(|| "Failed".into())),
        "Running" => by_condition(object, "Ready"),
        phase => Lacking(format!("phase is {phase}")),
    }
}

fn by_phase(status: &Value, ready: &[&str], failed: &str) -> Finding {
    match text(&status["phase"]) {
        phase if ready.contains(&phase) => Holds,
        phase if phase == failed => {
            Failed(status::words(status).unwrap_or(format!("phase is {phase}")))
        }
        phase => Lacking(format!("phase is {phase}")),
    }
}

fn claim(object: &Value) -> Finding {
    let has_node =
        object["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].is_string();
    let has_volume = !text(&object["spec"]["volumeName"]).is_empty();
    match by_phase(&object["status"], &["Bound"], "Lost") {
        Lacking(_) if !has_node && !has_volume => Open(Question::Claim),
        Holds => resize(object),
        finding => finding,
    }
}

fn resize(claim: &Value) -> Finding {
    let sizes = [&claim["spec"]["resources"]["requests"], &claim["status"]["capacity"]]
        .map(|it| &it["storage"]);
    let is_short = matches!(sizes.map(status::amount), [Some(asked), Some(has)] if has < asked);
    let failure = ["ControllerResizeError", "NodeResizeError"]
        .into_iter()
        .find_map(|it| Some((it, status::holding(claim, it)?)));
    match failure {
        _ if !is_short => Holds,
        Some((kind, entry)) => Troubled(status::describe(kind, entry)),
        // The volume has grown, and its file system will when a pod next mounts it.
        None if status::holding(claim, "FileSystemResizePending").is_some() => Holds,
        None => Lacking(format!("it has {} of {}", text(sizes[1]), text(sizes[0]))),
    }
}

fn load_balancer(object: &Value) -> Finding {
    let mut points = status::items(&object["status"]["loadBalancer"]["ingress"]);
    let open = Open(Question::Address);
    if points.any(|point| !text(&point["ip"]).is_empty() || !text(&point["hostname"]).is_empty()) {
        Holds
    } else if status::items(&object["metadata"]["finalizers"]).next().is_some() {
        // A cloud's controller puts one there before it builds the balancer.
        Lacking(open.reason())
    } else {
        open
    }
}

fn definition(object: &Value) -> Finding {
    let refusal = status::entry(object, "NamesAccepted").filter(|it| it["status"] == "False");
    match refusal {
        Some(refusal) => Failed(status::words(refusal).unwrap_or_default()),
        None => by_condition(object, "Established"),
    }
}

fn by_condition(object: &Value, kind: &str) -> Finding {
    match status::entry(object, kind) {
        Some(entry) if entry["status"] == "True" => Holds,
        Some(entry) => Lacking(status::describe(kind, entry)),
        None => Lacking(format!("no {kind} condition yet")),
    }
}

/// Whether it can reach its target. Metrics take minutes to come, and it does no harm meanwhile.
fn autoscaler(object: &Value) -> Finding {
    // Version 1 of the API has its conditions in an annotation.
    let annotation =
        &object["metadata"]["annotations"]["autoscaling.alpha.kubernetes.io/conditions"];
    let annotated: Value = serde_json::from_str(text(annotation)).unwrap_or_default();
    match status::conditions(object)
        .chain(status::items(&annotated))
        .find(|it| it["type"] == "AbleToScale")
    {
        Some(entry) if entry["status"] == "True" => Holds,
        Some(entry) => Troubled(status::describe("AbleToScale", entry)),
        None => Lacking("no AbleToScale condition yet".into()),
    }
}

#[cfg(test)]
mod tests;
