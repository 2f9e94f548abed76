//! The pods that a workload or a Service selects.

use serde_json::{Value, json};

use super::{Selection, labels::LabelSelector};
use crate::{ApiKind, Result, error::invalid};

pub(crate) fn pod_kind() -> ApiKind {
    ApiKind::namespaced("v1", "Pod", "pods")
}

impl Selection {
    /// The objects of `kind` that the workload's selector picks: a plain map for a Service, else a
    /// LabelSelector.
    pub(crate) fn by_workload(kind: ApiKind, workload: &Value) -> Result<Self> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (mut selection, selector) = (Self::new(kind), &workload["spec"]["selector"]);
        let is_map = selector.as_object().is_some_and(|it| it.values().all(Value::is_string));
        if is_map {
            selection.labels = LabelSelector::from_spec(&json!({"matchLabels": selector}))?;
        } else if !selector.is_null() {
            selection.labels = LabelSelector::from_spec(selector)?;
        }
        let metadata = &workload["metadata"];
        if selection.labels.is_empty() || !metadata["namespace"].is_string() {
            let (kind, name) = (text(&workload["kind"]), text(&metadata["name"]));
            return Err(invalid(format!("{kind} {name:?} selects no pods")));
        }
        selection.set_namespace(&text(&metadata["namespace"]))?;
        Ok(selection)
    }
}
