//! Which of the pods that a workload's selector matches are its own.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::Value;

use super::pod::{Owner, Pod};
use crate::{ApiKind, Client, Result, call::get, selection::path};

/// The built-in kinds that can stand between a workload and its pods: API version, kind and plural.
const POD_OWNERS: [(&str, &str, &str); 8] = [
    ("apps/v1", "DaemonSet", "daemonsets"),
    ("apps/v1", "Deployment", "deployments"),
    ("apps/v1", "ReplicaSet", "replicasets"),
    ("apps/v1", "StatefulSet", "statefulsets"),
    ("batch/v1", "CronJob", "cronjobs"),
    ("batch/v1", "Job", "jobs"),
    ("v1", "Pod", "pods"),
    ("v1", "ReplicationController", "replicationcontrollers"),
];

/// The default includes every pod.
#[derive(Default)]
pub(super) struct Ownership {
    /// False for what only selects pods, as a Service does.
    makes_pods: bool,
    uid: String,
    name: String,
    /// By UID: whether what stands between it and a pod, such as a ReplicaSet, is its own.
    middles: Mutex<HashMap<String, bool>>,
}

impl Ownership {
    pub(super) fn of(workload: &Value) -> Self {
        let text =
            |field: &str| workload["metadata"][field].as_str().unwrap_or_default().to_owned();
        let makes_pods =
            ["template", "workloadRef"].iter().any(|it| workload["spec"][it].is_object());
        Self { makes_pods, uid: text("uid"), name: text("name"), middles: Mutex::default() }
    }

    pub(super) async fn includes(&self, client: &Client, pod: &Pod) -> Result<bool> {
        if !self.makes_pods {
            return Ok(true);
        }
        for owner in &pod.metadata.owner_references {
            let known = self.middles.lock().get(&owner.uid).copied();
            let is_own = match known {
                Some(is_own) => is_own,
                None => {
                    owner.uid == self.uid
                        || self.owns(client, &pod.metadata.namespace, owner).await?
                }
            };
            self.middles.lock().insert(owner.uid.clone(), is_own);
            if is_own {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn owns(&self, client: &Client, namespace: &str, middle: &Owner) -> Result<bool> {
        let known = POD_OWNERS.iter().find(|it| it.0 == middle.api_version && it.1 == middle.kind);
        let Some((api_version, kind, plural)) = known else { return Ok(false) };
        let kind = ApiKind::namespaced(api_version, kind, plural);
        let target = path::object(&path::collection(&kind, Some(namespace))?, &middle.name)?;
        let found = match get::<Value>(client, &target).await {
            Err(error) if error.is_forbidden() => None,
            found => found?,
        };
        Ok(match found.filter(|it| it["metadata"]["uid"] == middle.uid) {
            Some(found) => found["metadata"]["ownerReferences"]
                .as_array()
                .is_some_and(|it| it.iter().any(|it| it["uid"] == self.uid)),
            // A ReplicaSet has its Deployment's name and a hash.
            None => middle.name.rsplit_once('-').is_some_and(|(name, _)| name == self.name),
        })
    }
}
