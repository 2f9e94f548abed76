//! Kubernetes' own controllers as clients: how to start them, and the work that they are given.

use super::client::Client;
use anyhow::Result;
use serde_json::{Value, json};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use testkit::{Admin, ControlPlane, controller_program, path, pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Manager,
    Scheduler,
}

/// One controller's objects. Its direct and its proxied copy share a server, and each sees the
/// whole cluster, so each has a Lease of its own and work that the other leaves alone.
pub struct Duty {
    controller: Controller,
    /// Of its Lease, its scheduler profile and its node.
    name: String,
    admin: Admin,
    pods: String,
    /// The manager's: ReplicaSets directly, and through the proxy ReplicationControllers, which the
    /// same code serves.
    sets: String,
    is_proxied: bool,
}

impl Controller {
    pub const ALL: [Self; 2] = [Self::Manager, Self::Scheduler];

    pub fn name(self) -> &'static str {
        match self {
            Self::Manager => "controller-manager",
            Self::Scheduler => "scheduler",
        }
    }

    pub fn program(self) -> Result<PathBuf> {
        controller_program(&format!("kube-{}", self.name()))
    }
}

impl Duty {
    pub async fn new(plane: &ControlPlane, controller: Controller, client: Client) -> Self {
        let (admin, is_proxied) = (plane.admin(), client.is_proxied());
        let namespace = admin.namespace().await;
        let sets = match is_proxied {
            true => path("replicationcontrollers", &namespace),
            false => format!("/apis/apps/v1/namespaces/{namespace}/replicasets"),
        };
        let (name, pods) = (client.to_string().replace('+', "-"), path("pods", &namespace));
        let duty = Self { controller, name, admin, pods, sets, is_proxied };
        match controller {
            Controller::Manager => duty.create_set().await,
            Controller::Scheduler => {
                duty.create_node().await;
                duty.create_pod("first").await;
            }
        }
        duty
    }

    /// It listens on no port, and elects itself with the default timing.
    pub fn arguments(&self, plane: &ControlPlane, kubeconfig: &Path) -> Vec<OsString> {
        let mut arguments = vec!["--secure-port=0".into()];
        if self.controller == Controller::Manager {
            let kind = if self.is_proxied { "replicationcontroller" } else { "replicaset" };
            arguments.extend([
                format!("--controllers={kind}").into(),
                format!("--leader-elect-resource-name={}", self.name).into(),
                "--kubeconfig".into(),
                kubeconfig.into(),
            ]);
        } else {
            let config = json!({
                "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
                "clientConnection": {"kubeconfig": kubeconfig},
                "leaderElection": {"resourceName": self.name},
                "profiles": [{"schedulerName": self.name}],
            });
            let file = plane.scratch().write("scheduler.json", config.to_string());
            arguments.extend(["--config".into(), file.into()]);
        }
        arguments
    }

    /// The manager must replace a pod and add two. The scheduler must place one.
    pub async fn disturb(&self) {
        if self.controller == Controller::Scheduler {
            return self.create_pod("new").await;
        }
        if let Some(name) = self.admin.state(&self.pods).await.keys().next() {
            self.admin.delete(&self.pods, name).await;
        }
        self.admin.patch(&self.sets, "first", &json!({"spec": {"replicas": 5}})).await;
    }

    /// Changes an object that the controller watches, without giving it work.
    pub async fn annotate(&self, text: &str) {
        let collection =
            if self.controller == Controller::Manager { &self.sets } else { &self.pods };
        let patch = json!({"metadata": {"annotations": {"text": text}}});
        self.admin.patch(collection, "first", &patch).await;
    }

    pub async fn is_done(&self) -> bool {
        let pods = self.admin.list(&self.pods).await;
        if self.controller == Controller::Scheduler {
            return pods.iter().all(|pod| pod["spec"]["nodeName"].is_string());
        }
        let set = self.admin.get(&format!("{}/first", self.sets)).await;
        set["spec"]["replicas"] == pods.len() && set["status"]["replicas"] == pods.len()
    }

    async fn create_set(&self) {
        let labels = json!({"app": "web"});
        let selector =
            if self.is_proxied { labels.clone() } else { json!({"matchLabels": labels}) };
        let template = json!({"metadata": {"labels": labels}, "spec": pod("web")["spec"]});
        let spec = json!({"replicas": 3, "selector": selector, "template": template});
        self.admin.create(&self.sets, &json!({"metadata": {"name": "first"}, "spec": spec})).await;
    }

    /// It has no address, so nothing can dial it.
    async fn create_node(&self) {
        let status = json!({"capacity": {"cpu": "4", "memory": "8Gi", "pods": "100"}});
        let node = json!({"metadata": {"name": self.name}, "status": status});
        self.admin.create("/api/v1/nodes", &node).await;
    }

    async fn create_pod(&self, name: &str) {
        let mut pod: Value = pod(name);
        pod["spec"]["schedulerName"] = self.name.as_str().into();
        // No kubelet ever makes the node ready.
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        self.admin.create(&self.pods, &pod).await;
    }
}
