//! Reads what may explain an object that is not ready: its current pods and its Warning events.

use serde_json::Value;

use super::{
    causes::{self, Cause},
    status::{self, created_at, group_and_kind, items, text},
};
use crate::{
    ApiKind, Client, Result,
    listing::Listing,
    selection::{Selection, workload::pod_kind},
};

const REVISION: &str = "deployment.kubernetes.io/revision";

/// What may not be listed is left out. An error means that nothing is known.
pub(super) async fn causes_of(client: &Client, object: &Value) -> Result<Vec<Cause>> {
    let is_pod = group_and_kind(object) == ("", "Pod");
    // An old status would lead to the pods of an old revision.
    if status::is_terminating(object) || status::lag(object, None).is_some() {
        return Ok(Vec::new());
    }
    let pods = if is_pod { Some(vec![object.clone()]) } else { own_pods(client, object).await? };
    let (may_list_pods, mut pods) = (pods.is_some(), pods.unwrap_or_default());
    pods.sort_by(|a, b| created_at(b).cmp(created_at(a)));
    let (current, old): (Vec<_>, Vec<_>) =
        pods.iter().partition(|pod| is_of_current_revision(pod, object));
    let is_starting = |pod: &&Value| {
        status::holding(pod, "Ready").is_none()
            && matches!(text(&pod["status"]["phase"]), "Pending" | "Running")
    };
    let starting: Vec<_> = current.iter().copied().filter(is_starting).collect();
    // An evicted pod lingers after it was replaced. Only a Job counts its failed pods.
    let is_replaced = |pod: &Value| {
        pod["status"]["phase"] == "Failed" && object["kind"] != "Job" && !starting.is_empty()
    };
    let suspects = current.iter().filter(|pod| !is_replaced(pod));
    let mut found: Vec<_> = suspects.filter_map(|pod| causes::of_pod(pod)).collect();
    // A StatefulSet that goes in order replaces no pod until all are ready, the old ones too.
    if object["kind"] == "StatefulSet" && object["spec"]["podManagementPolicy"] != "Parallel" {
        found.extend(old.into_iter().filter_map(causes::of_pod).map(Cause::of_old_pod));
    }
    // A Job's `backoffLimit` says how often its containers may fail.
    if object["kind"] == "Job" {
        found.iter_mut().filter(|cause| cause.is_exit()).for_each(|cause| cause.stuck_as = None);
    }
    if found.iter().any(Cause::lacks_node) {
        let awaited = pods_that_get_a_node(client, object).await?;
        let gets_one = |cause: &&mut Cause| {
            cause.lacks_node() && awaited.iter().any(|pod| cause.is_about(pod))
        };
        found.iter_mut().filter(gets_one).for_each(|cause| cause.stuck_as = None);
    }

    let has_pods = is_pod || makes_pods(object);
    let needs_events =
        causes::lacks_pods(object) || found.is_empty() && (!has_pods || !starting.is_empty());
    let events = if needs_events { warnings(client, object).await? } else { Vec::new() };
    found.extend(causes::of_missing_pods(object, may_list_pods.then_some(&pods), &events));
    if found.is_empty() {
        let subjects = if has_pods { starting } else { vec![object] };
        found.extend(subjects.into_iter().filter_map(|subject| causes::by_event(subject, &events)));
    }
    found.sort_by_key(|cause| cause.stuck_as.is_none());
    Ok(found)
}

fn makes_pods(object: &Value) -> bool {
    matches!(
        group_and_kind(object),
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
            | ("batch", "Job")
            | ("", "ReplicationController")
    )
}

/// A selector may match another workload's pods too. A Deployment's are those of its newest ReplicaSet.
async fn own_pods(client: &Client, workload: &Value) -> Result<Option<Vec<Value>>> {
    if !makes_pods(workload) {
        return Ok(Some(Vec::new()));
    }
    let mut owner = workload["metadata"]["uid"].clone();
    if workload["kind"] == "Deployment" {
        let kind = ApiKind::namespaced("apps/v1", "ReplicaSet", "replicasets");
        let sets = list(client, Selection::by_workload(kind, workload)?, true).await?;
        let revision = &workload["metadata"]["annotations"][REVISION];
        let is_newest = |set: &&Value| {
            is_owned_by(set, &owner) && set["metadata"]["annotations"][REVISION] == *revision
        };
        let Some(newest) = sets.iter().flatten().find(is_newest) else { return Ok(None) };
        owner = newest["metadata"]["uid"].clone();
    }
    let pods = list(client, Selection::by_workload(pod_kind(), workload)?, false).await?;
    Ok(pods.map(|pods| pods.into_iter().filter(|pod| is_owned_by(pod, &owner)).collect()))
}

fn is_of_current_revision(pod: &Value, workload: &Value) -> bool {
    let labels = &pod["metadata"]["labels"];
    match text(&workload["kind"]) {
        "StatefulSet" => labels["controller-revision-hash"] == workload["status"]["updateRevision"],
        "DaemonSet" => {
            let annotations = &workload["metadata"]["annotations"];
            labels["pod-template-generation"]
                == annotations["deprecated.daemonset.template.generation"]
        }
        _ => true,
    }
}

fn is_owned_by(object: &Value, uid: &Value) -> bool {
    items(&object["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == *uid)
}

/// The events in the object's namespace whose fields have these values.
async fn events_beside(
    client: &Client,
    object: &Value,
    fields: &[(&str, &str)],
) -> Result<Vec<Value>> {
    let mut events = Selection::new(ApiKind::namespaced("v1", "Event", "events"));
    // Events about a cluster-scoped object go to this namespace.
    events.set_namespace(object["metadata"]["namespace"].as_str().unwrap_or("default"))?;
    for (field, value) in fields {
        events.fields.add(field, true, value)?;
    }
    Ok(list(client, events, false).await?.unwrap_or_default())
}

pub(super) async fn events_about(client: &Client, object: &Value) -> Result<Vec<Value>> {
    events_beside(client, object, &[("involvedObject.uid", text(&object["metadata"]["uid"]))]).await
}

pub(super) async fn pending_pods_beside(client: &Client, object: &Value) -> Result<Vec<Value>> {
    let mut pods = Selection::new(pod_kind());
    pods.set_namespace(text(&object["metadata"]["namespace"]))?;
    pods.fields.add("status.phase", true, "Pending")?;
    Ok(list(client, pods, false).await?.unwrap_or_default())
}

async fn warnings(client: &Client, object: &Value) -> Result<Vec<Value>> {
    let mut fields = vec![("type", "Warning")];
    if !makes_pods(object) {
        fields.push(("involvedObject.uid", text(&object["metadata"]["uid"])));
    }
    events_beside(client, object, &fields).await
}

/// The names of those for which the cluster autoscaler or Karpenter is adding one.
async fn pods_that_get_a_node(client: &Client, object: &Value) -> Result<Vec<String>> {
    let mut pods = Vec::new();
    for reason in ["TriggeredScaleUp", "Nominated"] {
        let events = events_beside(client, object, &[("reason", reason)]).await?;
        pods.extend(events.iter().map(|event| text(&event["involvedObject"]["name"]).to_owned()));
    }
    Ok(pods)
}

/// There is no list without the right to it.
async fn list(
    client: &Client,
    selection: Selection,
    metadata_only: bool,
) -> Result<Option<Vec<Value>>> {
    match Listing::new(client, &selection.collection()?, metadata_only).all::<Value>().await {
        Err(error) if error.is_forbidden() => Ok(None),
        listed => listed?.0.iter().map(|object| object.decode()).collect::<Result<_>>().map(Some),
    }
}
