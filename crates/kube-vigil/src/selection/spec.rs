//! Label selectors in the form that objects' specs have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::labels::{self, LabelSelector, Test};
use crate::{Result, error::invalid};

/// A field that was passed over would widen the selector.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    match_labels: Option<BTreeMap<String, String>>,
    match_expressions: Option<Vec<Expression>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expression {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

/// The text of a `LabelSelector` from a spec, for [`with_label_selector`](crate::Query::with_label_selector),
/// [`with_namespace_selector`](crate::Query::with_namespace_selector) or a cache's `select`.
///
/// An empty selector matches everything. A missing one is an error, since kinds differ on what it means.
///
/// ```
/// let spec = serde_json::json!({
///     "matchLabels": {"app": "web"},
///     "matchExpressions": [{"key": "tier", "operator": "In", "values": ["a", "b"]}],
/// });
/// assert_eq!(kube_vigil::label_selector(&spec)?, "app=web,tier in (a,b)");
/// # Ok::<(), kube_vigil::Error>(())
/// ```
pub fn label_selector(selector: &impl Serialize) -> Result<String> {
    let tree = serde_json::to_value(selector).map_err(|error| invalid(error.to_string()))?;
    Ok(LabelSelector::from_spec(&tree)?.to_string())
}

impl LabelSelector {
    pub(super) fn from_spec(spec: &Value) -> Result<Self> {
        let not_one = |cause| invalid(format!("expected a LabelSelector: {cause}"));
        if !spec.is_object() {
            return Err(not_one(format!("it is {:.60}", spec.to_string())));
        }
        let spec = Spec::deserialize(spec).map_err(|error| not_one(error.to_string()))?;
        let mut selector = Self::default();
        for (key, value) in spec.match_labels.unwrap_or_default() {
            selector.add(&key, Test::In(labels::set([value])))?;
        }
        for Expression { key, operator, values } in spec.match_expressions.unwrap_or_default() {
            let values = labels::set(values.unwrap_or_default());
            let test = match operator.as_str() {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" | "DoesNotExist" if !values.is_empty() => {
                    return Err(invalid(format!("the selector's {operator} takes no values")));
                }
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::Absent,
                _ => {
                    return Err(invalid(format!(
                        "the selector has the unknown operator {operator:?}"
                    )));
                }
            };
            selector.add(&key, test)?;
        }
        Ok(selector)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_but_an_empty_selector_matches_everything() {
        assert_eq!(label_selector(&json!({})).unwrap(), "");
        let term = |operator, values| json!({"matchExpressions": [{"key": "a", "operator": operator, "values": values}]});
        assert_eq!(label_selector(&term("DoesNotExist", json!(null))).unwrap(), "!a");
        for wrong in [
            json!(null),
            json!([null, null]),
            json!({"app": "web"}),
            json!({"matchLabels": {"a": "b,c"}}),
            term("In", json!([])),
            term("Exists", json!(["x"])),
            term("Like", json!(["x"])),
        ] {
            assert!(label_selector(&wrong).is_err(), "{wrong}");
        }
    }
}
