//! What a log's reader needs to know of a pod.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};

use super::Origin;

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Which of a pod's containers to read.
#[derive(Clone, Debug, Default)]
pub(crate) enum Containers {
    #[default]
    Default,
    Named(String),
    All,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    pub(super) metadata: Metadata,
    spec: Spec,
    status: Status,
    /// The pod was deleted, and this is its last state.
    #[serde(skip)]
    pub(super) is_gone: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    namespace: String,
    name: String,
    pub(super) uid: String,
    annotations: BTreeMap<String, String>,
    deletion_timestamp: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Named>,
    containers: Vec<Named>,
    ephemeral_containers: Vec<Named>,
}

#[derive(Clone, Deserialize)]
struct Named {
    name: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    restart_count: u32,
    state: State,
    last_state: State,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<IgnoredAny>,
    terminated: Option<IgnoredAny>,
    waiting: Option<Waiting>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

/// The latest run of a container, whose log the kubelet gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// The first is 0.
    pub(super) number: u32,
    pub(super) is_running: bool,
    /// While a container waits for its restart, `previous` gives this same run.
    pub(super) has_previous: bool,
}

impl Pod {
    pub(crate) fn origins(&self, wanted: &Containers) -> Vec<Arc<Origin>> {
        let names = match wanted {
            Containers::Named(name) => vec![name],
            Containers::All => self.container_names().collect(),
            Containers::Default => {
                let preferred = self.metadata.annotations.get(DEFAULT_CONTAINER);
                let first = self.spec.containers.first().map(|container| &container.name);
                Vec::from_iter(preferred.filter(|name| self.has_container(name)).or(first))
            }
        };
        let Metadata { namespace, name: pod, .. } = &self.metadata;
        let origin = |name: &String| Origin {
            namespace: namespace.clone(),
            pod: pod.clone(),
            container: name.clone(),
        };
        names.into_iter().map(origin).map(Arc::new).collect()
    }

    pub(super) fn has_container(&self, name: &str) -> bool {
        self.container_names().any(|known| known == name)
    }

    /// There is none before the container's first start.
    pub(super) fn run_of(&self, container: &str) -> Option<Run> {
        let ContainerStatus { restart_count, state, last_state, .. } = self.status_of(container)?;
        let is_present = state.running.is_some() || state.terminated.is_some();
        (is_present || last_state.terminated.is_some()).then_some(Run {
            number: *restart_count,
            is_running: state.running.is_some(),
            has_previous: is_present,
        })
    }

    /// Such as `ImagePullBackOff`.
    pub(super) fn why_not_started(&self, container: &str) -> &str {
        let waiting = self.status_of(container).and_then(|status| status.state.waiting.as_ref());
        waiting.map_or(&self.status.phase, |waiting| &waiting.reason)
    }

    /// No container of it will run again.
    pub(super) fn is_over(&self) -> bool {
        self.is_gone || matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_gone || self.metadata.deletion_timestamp.is_some()
    }

    fn container_names(&self) -> impl Iterator<Item = &String> {
        let Spec { init_containers, containers, ephemeral_containers } = &self.spec;
        [init_containers, containers, ephemeral_containers].into_iter().flatten().map(|it| &it.name)
    }

    fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let Status {
            init_container_statuses,
            container_statuses,
            ephemeral_container_statuses,
            ..
        } = &self.status;
        let all = [init_container_statuses, container_statuses, ephemeral_container_statuses];
        all.into_iter().flatten().find(|status| status.name == container)
    }
}
