//! The pods that a workload or a Service selects.

use serde_json::Value;

use super::{
    Selection,
    labels::{self, Test},
};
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
        let exact = Some(&selector["matchLabels"]).filter(|it| it.is_object()).unwrap_or(selector);
        for (key, value) in exact.as_object().into_iter().flatten() {
            if let Some(value) = value.as_str() {
                selection.labels.add(key, Test::In(labels::set([value])))?;
            }
        }
        for term in selector["matchExpressions"].as_array().into_iter().flatten() {
            let values = labels::set(term["values"].as_array().into_iter().flatten().map(text));
            let test = match text(&term["operator"]).as_str() {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::Absent,
                other => {
                    return Err(invalid(format!(
                        "the selector has the unknown operator {other:?}"
                    )));
                }
            };
            selection.labels.add(&text(&term["key"]), test)?;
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
