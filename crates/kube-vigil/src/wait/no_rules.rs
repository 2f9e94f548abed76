//! Stands in for the rules in a build without their feature.

use serde_json::Value;

use super::verdict::Finding;

#[derive(Debug, Default)]
pub(super) struct Rules {}

impl Rules {
    pub(super) fn judge(&self, _: &Value, without_rule: impl Fn() -> Finding) -> Finding {
        without_rule()
    }
}
