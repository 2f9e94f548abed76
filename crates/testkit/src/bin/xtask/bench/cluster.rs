//! The real server, and what is written to it.

use super::client::Job;
use super::pods::{self, Pod};
use super::recording::Recording;
use anyhow::Result;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use std::path::PathBuf;
use std::sync::Arc;
use testkit::{Admin, ControlPlane, path, protobuf};

const WRITERS: usize = 8;

pub struct Cluster {
    pub plane: ControlPlane,
    pub kubeconfig: PathBuf,
    pub namespace: String,
    /// The pods as the server first listed them.
    pub recording: Arc<Recording>,
    pods: Vec<Pod>,
}

impl Cluster {
    /// Each pod is written twice, so that the server itself adds the managedFields of a
    /// controller and of a kubelet.
    pub async fn with_pods(count: usize) -> Result<Self> {
        eprintln!("Starting an API server, and writing {count} pods");
        let plane = ControlPlane::private(&[]).await;
        let (admin, kubeconfig) = (plane.admin(), plane.kubeconfig());
        let (namespace, pods) = (admin.namespace().await, pods::generate(count));
        let collection = path("pods", &namespace);
        let as_controller = format!("{collection}?fieldManager=kube-controller-manager");
        let create = async |pod: &Pod| {
            admin.create(&as_controller, &pod.manifest()).await;
            report_status(&admin, &collection, pod).await;
        };
        stream::iter(&pods).for_each_concurrent(WRITERS, create).await;

        let json = admin.download(&collection, "application/json").await?.collect().await?;
        let protobuf = admin.download(&collection, protobuf::MEDIA_TYPE).await?.collect().await?;
        let recording = Arc::new(Recording::of(&json.to_bytes(), &protobuf.to_bytes())?);
        Ok(Self { plane, kubeconfig, namespace, recording, pods })
    }

    pub fn workloads(&self) -> usize {
        self.pods.chunk_by(|a, b| Arc::ptr_eq(&a.template, &b.template)).count()
    }

    /// Caching all pods.
    pub fn job(&self) -> Job<'_> {
        let Self { kubeconfig, namespace, pods, .. } = self;
        Job { kubeconfig, resource: "pods", namespace, objects: pods.len(), events: 0 }
    }

    /// Gives this many pods, chosen at random, a new status.
    pub async fn update_pods(&self, count: usize) {
        let (admin, collection) = (self.plane.admin(), path("pods", &self.namespace));
        let mut chosen: Vec<_> = self.pods.iter().collect();
        fastrand::shuffle(&mut chosen);
        let chosen = stream::iter(chosen).take(count);
        chosen.for_each_concurrent(WRITERS, |pod| report_status(&admin, &collection, pod)).await;
    }

    pub async fn create_secrets(&self, count: usize) {
        let (admin, collection) = (self.plane.admin(), path("secrets", &self.namespace));
        let create = async |number| drop(admin.create(&collection, &pods::secret(number)).await);
        stream::iter(0..count).for_each_concurrent(WRITERS, create).await;
    }
}

async fn report_status(admin: &Admin, collection: &str, pod: &Pod) {
    let status = format!("{}/status?fieldManager=kubelet", pod.name);
    admin.patch(collection, &status, &pod.status()).await;
}
