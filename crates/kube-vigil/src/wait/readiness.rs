//! What "ready" means for each kind, from the object alone.

use kube_vigil_proto::Schema;
use serde_json::Value;

use super::{
    condition::Finding::{self, Failed, Holds, Unmet, Unreported},
    status::{self, count, group_and_kind, text},
};

pub(super) fn of(object: &Value, check_generation: bool) -> Finding {
    let (kind, status) = (group_and_kind(object), &object["status"]);
    // A Job that has ended has done its work, even if it is being cleaned up.
    let has_ended = kind == ("batch", "Job") && !matches!(job(object), Unmet(_));
    if status::is_terminating(object) && !has_ended {
        return Unmet("it is being deleted".into());
    }
    if let Some(reason) = behind(object).filter(|_| check_generation) {
        return Unmet(reason);
    }
    match kind {
        ("apps", "Deployment") => deployment(object),
        ("apps", "StatefulSet") => stateful_set(object),
        ("apps", "DaemonSet") => daemon_set(status),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => replica_set(object),
        ("batch", "Job") => job(object),
        ("", "Pod") => pod(object),
        ("", "PersistentVolumeClaim") => by_phase(status, &["Bound"], "Lost"),
        ("", "PersistentVolume") => by_phase(status, &["Available", "Bound"], "Failed"),
        ("", "Service") if object["spec"]["type"] != "LoadBalancer" => Holds,
        ("", "Service") | ("networking.k8s.io", "Ingress") => load_balancer(status),
        ("", "Node") => by_condition(object, "Ready"),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => definition(object),
        ("apiregistration.k8s.io", "APIService") => by_condition(object, "Available"),
        _ => by_convention(object),
    }
}

/// Why the status is not about the present spec, if it is not.
fn behind(object: &Value) -> Option<String> {
    let is_workload = match group_and_kind(object) {
        ("apps", kind) => kind != "ControllerRevision",
        kind => kind == ("", "ReplicationController"),
    };
    if is_workload && count(&object["status"]["observedGeneration"]) == 0 {
        return Some("no controller has seen it yet".into());
    }
    // A controller that has stalled on this generation may have left Ready as it was.
    let verdict = status::holding(object, "Stalled");
    let is_current = |entry: &&Value| status::lag(object, Some(entry)).is_none();
    let verdict = verdict.filter(is_current).or(status::entry(object, "Ready"));
    // Some kinds tell their generation only in conditions with names of their own.
    let newest = status::conditions(object).max_by_key(|it| it["observedGeneration"].as_i64());
    let verdict = verdict.or(newest.filter(|_| object["status"]["observedGeneration"].is_null()));
    let (observed, generation) = status::lag(object, verdict)?;
    Some(format!("its status is for generation {observed}, and it is at generation {generation}"))
}

fn deployment(object: &Value) -> Finding {
    let (status, wanted) = (&object["status"], count(&object["spec"]["replicas"]));
    let updated = count(&status["updatedReplicas"]);
    let unmet =
        rollout(wanted, updated, count(&status["replicas"]), count(&status["availableReplicas"]));
    let progressing = status::entry(object, "Progressing");
    match unmet {
        _ if progressing.is_some_and(|it| it["reason"] == "ProgressDeadlineExceeded") => {
            Failed(progressing.and_then(status::words).unwrap_or_default())
        }
        Some(reason) if object["spec"]["paused"] == true => {
            Unmet(format!("it is paused: {reason}"))
        }
        unmet => unmet.map_or(Holds, Unmet),
    }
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
        Some(reason) => Unmet(with_strategy(reason, strategy, done < all)),
        None if is_last_step_pending => Unmet("the new revision is not the current one yet".into()),
        None => Holds,
    }
}

fn daemon_set(status: &Value) -> Finding {
    let [wanted, updated, available] =
        ["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"]
            .map(|field| count(&status[field]));
    if updated < wanted {
        Unmet(format!("{updated} of {wanted} pods are updated"))
    } else if available < wanted {
        Unmet(format!("{available} of {wanted} pods are available"))
    } else {
        Holds
    }
}

fn with_strategy(reason: String, strategy: &Value, has_old: bool) -> String {
    match strategy["type"] == "OnDelete" && has_old {
        true => format!("{reason}, and with the strategy OnDelete you have to delete the old ones"),
        false => reason,
    }
}

fn replica_set(object: &Value) -> Finding {
    let (status, wanted) = (&object["status"], count(&object["spec"]["replicas"]));
    let all = count(&status["replicas"]);
    rollout(wanted, all.max(wanted), all, count(&status["availableReplicas"])).map_or(Holds, Unmet)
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
        return Unmet("it is suspended".into());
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
        phase => Unmet(format!("phase is {phase}")),
    }
}

fn by_phase(status: &Value, ready: &[&str], failed: &str) -> Finding {
    match text(&status["phase"]) {
        phase if ready.contains(&phase) => Holds,
        phase if phase == failed => {
            Failed(status::words(status).unwrap_or(format!("phase is {phase}")))
        }
        phase => Unmet(format!("phase is {phase}")),
    }
}

fn load_balancer(status: &Value) -> Finding {
    let mut points = status::items(&status["loadBalancer"]["ingress"]);
    match points.any(|point| !text(&point["ip"]).is_empty() || !text(&point["hostname"]).is_empty())
    {
        true => Holds,
        false => Unmet("its load balancer has no address yet".into()),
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
        Some(entry) => Unmet(status::describe(kind, entry)),
        None => Unmet(format!("no {kind} condition yet")),
    }
}

/// The conventions of kstatus.
fn by_convention(object: &Value) -> Finding {
    let is_current = |entry: &&Value| status::lag(object, Some(entry)).is_none();
    if let Some(stalled) = status::holding(object, "Stalled").filter(is_current) {
        return Failed(status::describe("Stalled", stalled));
    }
    if status::holding(object, "Stalled").is_some() {
        return Unmet("it is Stalled, but on an earlier generation".into());
    }
    if let Some(reconciling) = status::holding(object, "Reconciling") {
        return Unmet(status::describe("Reconciling", reconciling));
    }
    if status::entry(object, "Ready").is_some() {
        return by_condition(object, "Ready");
    }
    let is_custom = Schema::of(text(&object["apiVersion"]), text(&object["kind"])).is_none();
    let is_blank = object["status"].as_object().is_none_or(|status| status.is_empty());
    if is_custom && is_blank { Unreported } else { Holds }
}

#[cfg(test)]
mod tests;
