//! What a log's reader needs to know of a pod.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};

use super::line::Origin;
use crate::{Error, ErrorKind};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Which of a pod's containers to read.
#[derive(Clone, Debug, Default)]
pub(crate) enum Containers {
    #[default]
    Default,
    Named(String),
    All,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    pub(super) metadata: Metadata,
    spec: Spec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) namespace: String,
    name: String,
    pub(super) uid: String,
    annotations: BTreeMap<String, String>,
    deletion_timestamp: Option<String>,
    pub(super) owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Owner {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Named>,
    containers: Vec<Named>,
    ephemeral_containers: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    reason: String,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
    restart_count: u32,
    state: State,
    last_state: State,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<IgnoredAny>,
    terminated: Option<Detail>,
    waiting: Option<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Detail {
    reason: String,
    exit_code: i64,
    #[serde(rename = "containerID")]
    id: String,
}

/// How one container stands.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Status {
    /// It comes from the pod, and is no assumption.
    pub(super) is_known: bool,
    /// The last run that the pod has named. There is none before the container's first start.
    pub(super) latest: Option<Run>,
    /// The id of the run before it, while the kubelet has that.
    pub(super) previous: Option<String>,
    /// The kubelet has no log but that of the latest run.
    pub(super) is_first: bool,
    pub(super) is_running: bool,
    /// The pod names no run at present, and the latest may be found again.
    pub(super) is_lost: bool,
    /// No other run is to be read, and this one only as far as it has come.
    pub(super) is_last_turn: bool,
    has_pod_ended: bool,
    /// The pod was deleted.
    pub(super) is_gone: bool,
    /// Why it has not started, such as `ImagePullBackOff`.
    pub(super) hindrance: String,
    /// What the pod said when it first named the latest run.
    restart_count: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Run {
    pub(super) id: String,
    /// The first is 1. Unlike `restartCount`, it never falls.
    pub(super) number: u32,
}

impl Status {
    pub(super) fn unknown() -> Self {
        Self { latest: Some(Run::default()), is_running: true, ..Self::default() }
    }

    /// Why the container has no log and will get none, if so.
    pub(super) fn never_started(&self) -> Option<Error> {
        let has_failed = self.latest.is_none() && self.has_pod_ended && !self.is_gone;
        has_failed
            .then(|| Error::new(ErrorKind::Api, format!("it never started: {}", self.hindrance)))
    }

    /// Takes in a later state of the pod.
    pub(super) fn update(&mut self, pod: &Pod, container: &str) {
        (self.is_known, self.is_lost) = (true, self.latest.is_some() && !pod.is_over());
        self.is_running &= self.is_lost;
        self.is_last_turn |= pod.is_over();
        self.has_pod_ended = pod.is_over() && pod.metadata.deletion_timestamp.is_none();
        self.hindrance = pod.hindrance(container);
        let Some(status) = pod.status_of(container) else { return };
        let (state, count) = (&status.state, status.restart_count);
        // A container that the runtime has lost is shown as ended, and has no log.
        let ended = |state: &State| match &state.terminated {
            Some(end) if end.reason != "ContainerStatusUnknown" => Some(end.id.clone()),
            _ => None,
        };
        // Not every node gives ids.
        let or_count =
            |id: String, count: u32| if id.is_empty() { format!("#{count}") } else { id };
        let own = if state.running.is_some() { Some(status.id.clone()) } else { ended(state) };
        let own = own.map(|id| or_count(if id.is_empty() { status.id.clone() } else { id }, count));
        let last = ended(&status.last_state)
            .map(|id| or_count(id, count.saturating_sub(own.is_some().into())));
        let is_first = last.is_none();
        let previous = last.clone().filter(|last| own.as_ref().is_some_and(|own| own != last));
        let has_had_ids = self.latest.as_ref().is_some_and(|it| !it.id.starts_with('#'));
        let Some(id) = own.or(last).filter(|id| !(has_had_ids && id.starts_with('#'))) else {
            return;
        };
        (self.is_running, self.is_lost, self.is_first) = (state.running.is_some(), false, is_first);
        let known = self.latest.take().unwrap_or_default();
        let mut number = known.number;
        if id != known.id {
            let by_ids = 1 + u32::from(previous.as_ref().is_some_and(|it| *it != known.id));
            let by_count =
                self.restart_count.map_or(count.saturating_add(1), |it| count.saturating_sub(it));
            (number, self.restart_count) =
                (number.saturating_add(by_ids.max(by_count)), Some(count));
        }
        (self.latest, self.previous) = (Some(Run { id, number }), previous);
    }
}

impl Pod {
    pub(super) fn origins(&self, wanted: &Containers) -> Vec<Arc<Origin>> {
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

    /// No container of it will run again.
    pub(super) fn is_over(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    /// Why its node has ended it, such as `Evicted`. Such a pod lingers, mostly without its logs.
    pub(super) fn eviction(&self) -> Option<&str> {
        Some(&*self.status.reason).filter(|reason| self.is_over() && !reason.is_empty())
    }

    pub(super) fn hindrance(&self, container: &str) -> String {
        for init in self.status.init_container_statuses.iter().filter(|it| it.name != container) {
            // While it waits for its next try, its last state has the exit.
            let state = if init.state.waiting.is_some() && init.state.terminated.is_none() {
                &init.last_state
            } else {
                &init.state
            };
            if let Some(Detail { exit_code: code, .. }) = state.terminated
                && code != 0
            {
                return format!(
                    "the init container {} has failed with exit code {code}",
                    init.name
                );
            }
        }
        let waiting = self.status_of(container).and_then(|status| status.state.waiting.as_ref());
        self.eviction().or(waiting.map(|it| &*it.reason)).unwrap_or(&self.status.phase).into()
    }

    fn container_names(&self) -> impl Iterator<Item = &String> {
        let Spec { init_containers, containers, ephemeral_containers } = &self.spec;
        [init_containers, containers, ephemeral_containers].into_iter().flatten().map(|it| &it.name)
    }

    fn status_of(&self, container: &str) -> Option<&ContainerStatus> {
        let status = &self.status;
        let mut all = status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .chain(&status.ephemeral_container_statuses);
        all.find(|status| status.name == container)
    }
}
