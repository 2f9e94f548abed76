//! What can be waited for, and how one object measures up to it.

use std::{fmt, str::FromStr, sync::Arc};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    comparison::Comparison,
    jsonpath::JsonPath,
    readiness,
    rules::Rules,
    status::{self, scalar},
    verdict::Finding,
};
use crate::{Error, Result, error::invalid, object::decode_json};

/// A test on one object.
///
/// It parses from kubectl's `--for` forms, `condition=TYPE[=STATUS]`, `jsonpath=PATH[=VALUE]`,
/// `create` and `delete`, and from `ready`, `phase=PHASE`, `jsonpath=PATH!=VALUE` and
/// `jsonpath=PATH={OTHER_PATH}`.
#[derive(Clone, derive_more::Debug)]
#[debug("Condition({self})")]
pub struct Condition(Rule);

#[derive(Clone)]
enum Rule {
    Exists,
    Deleted,
    Condition {
        kind: String,
        status: String,
    },
    Phase(String),
    JsonPath(Comparison),
    /// A path that does not parse. The error is given when the wait starts.
    Invalid(Error),
    Ready,
    Closure(Arc<JsonTest>),
}

type JsonTest = dyn Fn(&[u8]) -> Result<bool> + Send + Sync;

/// The entry of `status.conditions` with this type is `True`. Case does not matter.
pub fn condition(kind: impl Into<String>) -> Condition {
    condition_is(kind, "True")
}

/// The entry of `status.conditions` with this type has this status, such as `False`.
pub fn condition_is(kind: impl Into<String>, status: impl Into<String>) -> Condition {
    Condition(Rule::Condition { kind: kind.into(), status: status.into() })
}

/// `status.phase` is this. Case does not matter.
pub fn phase(phase: impl Into<String>) -> Condition {
    Condition(Rule::Phase(phase.into()))
}

/// A path in kubectl's JSONPath, such as `{.status.loadBalancer.ingress}`, finds something.
pub fn jsonpath(path: &str) -> Condition {
    Condition(Comparison::finds(path).map_or_else(Rule::Invalid, Rule::JsonPath))
}

/// A path in kubectl's JSONPath finds this string, number or boolean. If it finds a list or a map,
/// the wait ends with an error. So it does for several values, except in `fail_on`, where any one
/// of them counts.
pub fn jsonpath_is(path: &str, value: impl fmt::Display) -> Condition {
    let comparison = Comparison::equals(path, value.to_string());
    Condition(comparison.map_or_else(Rule::Invalid, Rule::JsonPath))
}

/// The object is ready, in the way that is right for its kind: a workload's new revision is fully
/// rolled out, a Job is complete, a claim is bound, and so on. A custom resource needs a sign
/// in its status that it is ready, and none that it is not.
///
/// The wait fails at once on what is final, such as a failed Job, and [after a
/// while](super::Wait::stuck_after) on what might pass. It says why, from the workload's pods and
/// Warning events if it may list those.
pub fn ready() -> Condition {
    Condition(Rule::Ready)
}

/// The object exists.
pub fn exists() -> Condition {
    Condition(Rule::Exists)
}

/// The object is gone, or was not there when the wait began. A new one of the same name does not
/// bring it back. For `fail_on`: an object that was seen goes away.
pub fn deleted() -> Condition {
    Condition(Rule::Deleted)
}

/// A [`Condition`], or a closure `|object: &K| -> bool`.
pub trait IntoCondition<K>: sealed::Sealed<K> {}

impl<K, T: sealed::Sealed<K>> IntoCondition<K> for T {}

pub(super) mod sealed {
    pub trait Sealed<K> {
        fn into_condition(self) -> super::Condition;
    }
}

impl<K> sealed::Sealed<K> for Condition {
    fn into_condition(self) -> Condition {
        self
    }
}

impl<K: DeserializeOwned, F: Fn(&K) -> bool + Send + Sync + 'static> sealed::Sealed<K> for F {
    fn into_condition(self) -> Condition {
        Condition(Rule::Closure(Arc::new(move |json| Ok(self(&decode_json(json)?)))))
    }
}

/// How a wait reads a condition.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub(super) rules: &'a Rules,
    pub(super) check_generation: bool,
    /// Of several values that a path finds, any one may match.
    pub(super) is_for_failure: bool,
}

impl Condition {
    pub(super) fn is_deleted(&self) -> bool {
        matches!(self.0, Rule::Deleted)
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.0, Rule::Ready)
    }

    /// Whether it reads more than `metadata`. What a closure reads cannot be known.
    pub(super) fn needs_whole_objects(&self) -> bool {
        match &self.0 {
            Rule::Exists | Rule::Deleted | Rule::Closure(_) | Rule::Invalid(_) => false,
            Rule::JsonPath(comparison) => comparison.has_path(JsonPath::leaves_metadata),
            Rule::Condition { .. } | Rule::Phase(_) | Rule::Ready => true,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        match &self.0 {
            Rule::Invalid(error) => Err(error.clone()),
            Rule::Condition { kind, status } if kind.is_empty() || status.is_empty() => {
                Err(invalid("a condition's type and status may not be empty"))
            }
            Rule::Phase(phase) if phase.is_empty() => Err(invalid("the phase may not be empty")),
            _ => Ok(()),
        }
    }

    /// `json` and `object` are the same object. An `Err` is a mistake in the condition.
    pub(super) fn judge(&self, json: &[u8], object: &Value, reading: Reading) -> Result<Finding> {
        let finding = self.find(json, object, reading)?;
        let reads_status = match &self.0 {
            // The rules for readiness mind the generation themselves.
            Rule::Exists | Rule::Deleted | Rule::Ready | Rule::Invalid(_) => false,
            Rule::JsonPath(comparison) => comparison.has_path(JsonPath::is_in_status),
            Rule::Condition { .. } | Rule::Phase(_) | Rule::Closure(_) => true,
        };
        if let Finding::Holds = finding
            && reading.check_generation
            && reads_status
            && let Some((observed, generation)) = status::lag(object, self.entry(object))
        {
            return Ok(Finding::OldStatus(format!(
                "{self} holds, but in a status for generation {observed}, \
                 and the object is at generation {generation}"
            )));
        }
        Ok(finding)
    }

    /// The entry of `status.conditions` that this is about.
    pub(super) fn entry<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        match &self.0 {
            Rule::Condition { kind, .. } => {
                status::conditions(object).find(|entry| is(&entry["type"], kind))
            }
            Rule::JsonPath(comparison) => comparison.entry(object),
            _ => None,
        }
    }

    fn find(&self, json: &[u8], object: &Value, reading: Reading) -> Result<Finding> {
        let unmet = match &self.0 {
            Rule::Ready => {
                return Ok(readiness::of(object, reading.check_generation, reading.rules));
            }
            Rule::Exists => return Ok(Finding::Holds),
            Rule::Deleted => match object["metadata"]["finalizers"].as_array() {
                Some(finalizers) if object["metadata"]["deletionTimestamp"].is_string() => {
                    let names: Vec<_> = finalizers.iter().filter_map(Value::as_str).collect();
                    format!("still there, held by the finalizers {}", names.join(", "))
                }
                _ => "still there".into(),
            },
            Rule::Condition { kind, status } => match self.entry(object) {
                Some(entry) if is(&entry["status"], status) => return Ok(Finding::Holds),
                Some(entry) => {
                    let trouble = status::container_trouble(object).map(|it| format!(": {it}"));
                    status::describe(kind, entry) + &trouble.unwrap_or_default()
                }
                None => {
                    let types = status::conditions(object).filter_map(|it| it["type"].as_str());
                    match Vec::from_iter(types).join(", ").as_str() {
                        "" => format!("no {kind} condition yet"),
                        others => format!("no {kind} condition yet (it has {others})"),
                    }
                }
            },
            Rule::Phase(phase) => match &object["status"]["phase"] {
                found if is(found, phase) => return Ok(Finding::Holds),
                found => {
                    scalar(found).map_or("no phase yet".into(), |found| format!("phase is {found}"))
                }
            },
            Rule::JsonPath(comparison) => return comparison.judge(object, reading.is_for_failure),
            Rule::Invalid(error) => return Err(error.clone()),
            Rule::Closure(holds) => match holds(json) {
                Ok(true) => return Ok(Finding::Holds),
                Ok(false) => "the closure returns false".into(),
                Err(error) => error.to_string(),
            },
        };
        Ok(Finding::Unmet(unmet))
    }
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (form, argument) = split(text, '=');
        let parsed = match (form.to_ascii_lowercase().as_str(), argument) {
            ("ready", None) => ready(),
            ("create", None) => exists(),
            ("delete", None) => deleted(),
            ("phase", Some(name)) => phase(name),
            ("condition", Some(argument)) => {
                let (kind, status) = split(argument, '=');
                condition_is(kind, status.unwrap_or("True"))
            }
            ("jsonpath", Some(argument)) => Condition(Rule::JsonPath(Comparison::parse(argument)?)),
            _ => {
                return Err(invalid(format!(
                    "unknown condition {text:?}: expected ready, condition=TYPE[=STATUS], \
                     phase=PHASE, jsonpath={{PATH}}[=VALUE], create or delete"
                )));
            }
        };
        parsed.check().map(|()| parsed)
    }
}

/// In the form that it parses from.
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rule::Exists => write!(f, "create"),
            Rule::Deleted => write!(f, "delete"),
            Rule::Condition { kind, status } if status == "True" => write!(f, "condition={kind}"),
            Rule::Condition { kind, status } => write!(f, "condition={kind}={status}"),
            Rule::Phase(phase) => write!(f, "phase={phase}"),
            Rule::JsonPath(comparison) => write!(f, "jsonpath={comparison}"),
            Rule::Invalid(_) => write!(f, "an invalid jsonpath"),
            Rule::Ready => write!(f, "ready"),
            Rule::Closure(_) => write!(f, "the closure"),
        }
    }
}

pub(crate) fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn is(found: &Value, expected: &str) -> bool {
    scalar(found).is_some_and(|found| found.eq_ignore_ascii_case(expected))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn judge(condition: &str, object: &Value, is_for_failure: bool) -> Result<Finding> {
        let reading = Reading { rules: &Rules::default(), check_generation: true, is_for_failure };
        condition.parse::<Condition>()?.judge(b"", object, reading)
    }

    /// The reason why it is unmet, or nothing.
    fn unmet(condition: &str, object: &Value) -> Result<String> {
        Ok(judge(condition, object, false)?.reason())
    }

    #[test]
    fn kubectls_forms() {
        let object = json!({"data": {"key": "aHVudGVyMg=="}, "spec": {"n": 2, "m": 3, "text": r#"{"a":1}"#},
            "status": {"phase": "Running", "n": 2,
            "conditions": [{"type": "Ready", "status": "False", "reason": "Slow"}, {"type": "Up", "status": "True"}]}});
        for (condition, reason) in [
            ("condition=up", ""),
            ("condition=Ready=false", ""),
            ("condition=Ready", "Ready is False (Slow)"),
            ("condition=Done=False", "no Done condition yet (it has Ready, Up)"),
            ("phase=running", ""),
            ("jsonpath='{.status.n}'='2'", ""),
            ("jsonpath=status.n=3", "status.n is 2"),
            ("jsonpath={.status.conditions}", ""),
            (r#"jsonpath=.status.conditions[?(@.type!="Up")].status=False"#, ""),
            ("jsonpath={.data.key}=aHVudGVyMg==", ""),
            ("jsonpath={.data.key}=x", "{.data.key} has another value"),
            ("jsonpath={.status.phase}!=Pending", ""),
            ("jsonpath={.status.phase}!=Running", "{.status.phase} is Running"),
            ("jsonpath={.status.none}!=Pending", "{.status.none} finds nothing"),
            ("jsonpath={.status.n}={.spec.n}", ""),
            ("jsonpath={.status.n}={.spec.m}", "{.status.n} is 2, and {.spec.m} is 3"),
            ("jsonpath={.status.n}!={.spec.m}", ""),
            ("jsonpath={.status.n}={.spec.none}", "{.spec.none} finds nothing"),
            ("jsonpath={.status.n}={.data.key}", "{.status.n} is 2"),
            (r#"jsonpath={.spec.text}={"a":1}"#, ""),
        ] {
            assert_eq!(unmet(condition, &object).unwrap(), reason, "{condition}");
        }
        for condition in [
            "",
            "ready=x",
            "delete=x",
            "condition=",
            "condition=A=",
            "phase=",
            "jsonpath=",
            "jsonpath={.a}=",
            "jsonpath={.a}==1",
            "jsonpath={.status}=x",
            "jsonpath={.status.conditions[*].type}=Up",
        ] {
            assert!(unmet(condition, &object).is_err(), "{condition}");
        }
    }

    #[test]
    fn any_of_several_values_is_a_failure() {
        let object = json!({"status": {"list": [{"reason": "Fine"}, {"reason": "Bad"}]}});
        let holds = |text| judge(text, &object, true).unwrap() == Finding::Holds;
        assert!(
            holds("jsonpath={.status.list[*].reason}=Bad") && holds("jsonpath={..reason}!=Fine")
        );
        assert!(!holds("jsonpath={.status.list[*].reason}=Worse"));
    }

    #[test]
    fn a_path_into_a_condition_goes_by_that_conditions_generation() {
        let conditions = [("Old", 2), ("New", 3)]
            .map(|(kind, at)| json!({"type": kind, "status": "True", "observedGeneration": at}));
        let object = json!({"metadata": {"generation": 3}, "status": {"conditions": conditions}});
        let path =
            |kind| format!("jsonpath={{.status.conditions[?(@.type=='{kind}')].status}}=True");
        assert!(unmet(&path("Old"), &object).unwrap().contains("for generation 2"));
        assert_eq!(unmet(&path("New"), &object).unwrap(), "");
    }

    #[test]
    fn only_what_reads_the_status_minds_its_age() {
        let mut object = json!({"metadata": {"generation": 3}, "spec": {"a": 1}, "status": {
            "observedGeneration": 2, "phase": "Up", "conditions": [
                {"type": "Old", "status": "True"}, {"type": "New", "status": "True", "observedGeneration": 3}]}});
        for condition in ["condition=Old", "phase=Up", "jsonpath=status.phase"] {
            assert!(unmet(condition, &object).unwrap().contains("for generation 2"), "{condition}");
        }
        for condition in ["condition=New", "create", "jsonpath=spec.a=1"] {
            assert_eq!(unmet(condition, &object).unwrap(), "", "{condition}");
        }
        object["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
        assert_eq!(unmet("phase=Up", &object).unwrap(), "");
    }
}
