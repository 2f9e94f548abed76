//! Asks the server what an object alone does not tell. What we may not read counts as unknown.

use serde_json::Value;

use super::{
    fetch::{events_about, pending_pods_beside},
    status::{items, text},
    verdict::{Finding, Question},
};
use crate::{ApiKind, Client, Result, call::get, selection::path};

pub(super) async fn answer(
    client: &Client,
    question: Question,
    kind: &ApiKind,
    object: &Value,
) -> Result<Finding> {
    let open = Finding::Open(question);
    Ok(match question {
        Question::Status if !client.has_status_subresource(kind).await? => Finding::Holds,
        Question::Status if has_empty_status(client, kind).await => Finding::Holds,
        Question::Status => open,
        Question::Claim => claim(client, object).await?,
        Question::Address if events_about(client, object).await?.is_empty() => Finding::Unattended(
            "it has no address, and no sign of a controller that would give it one".into(),
        ),
        Question::Address => Finding::Lacking(open.reason()),
    })
}

/// Scaffolding gives each kind a status, and some leave it with no field. If we may not read the
/// CRD, the wait goes on.
async fn has_empty_status(client: &Client, kind: &ApiKind) -> bool {
    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let Ok(target) = path::object(definitions, &kind.resource()) else { return false };
    let Ok(Some(definition)) = get::<Value>(client, &target).await else { return false };
    let is_ours =
        |version: &&Value| kind.api_version().rsplit('/').next() == version["name"].as_str();
    items(&definition["spec"]["versions"]).find(is_ours).is_some_and(|version| {
        let status = version["schema"]["openAPIV3Schema"]["properties"]["status"].as_object();
        status.is_some_and(|it| {
            it.keys().all(|key| matches!(&**key, "description" | "type"))
                && it.get("type").is_some_and(|it| it == "object")
        })
    })
}

async fn claim(client: &Client, claim: &Value) -> Result<Finding> {
    let name = text(&claim["spec"]["storageClassName"]);
    if name.is_empty() {
        return Ok(Finding::Unattended("it has no StorageClass, and no volume fits it".into()));
    }
    let target = path::object("/apis/storage.k8s.io/v1/storageclasses", name)?;
    let awaits_pod = match get::<Value>(client, &target).await {
        Ok(Some(class)) => class["volumeBindingMode"] == "WaitForFirstConsumer",
        Ok(None) => {
            let why = format!("its StorageClass {name} does not exist, and no volume fits it");
            return Ok(Finding::Troubled(why));
        }
        // A role for one namespace cannot read the class, but the claim's events tell of it.
        Err(error) if error.is_forbidden() => {
            let events = events_about(client, claim).await?;
            events.iter().any(|event| event["reason"] == "WaitForFirstConsumer")
        }
        Err(error) => return Err(error),
    };
    let uses_it = |pod: &Value| {
        let mut claims = items(&pod["spec"]["volumes"]).map(|it| &it["persistentVolumeClaim"]);
        claims.any(|it| it["claimName"] == claim["metadata"]["name"])
    };
    // Nothing is wrong with a claim that waits for a pod which nobody has asked for.
    if awaits_pod && !pending_pods_beside(client, claim).await?.iter().any(uses_it) {
        return Ok(Finding::Holds);
    }
    Ok(Finding::Lacking(Finding::Open(Question::Claim).reason()))
}
