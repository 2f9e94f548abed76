//! Options from JSON. One that was dropped in silence would widen a filter or lift a limit, so
//! each is checked.

use std::time::Duration;

use kube_vigil::{ApiKind, Client, Query};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Result, Spelling, error::invalid};

/// What a session is for, which decides the options that it takes.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Purpose {
    Watch,
    /// It waits for a CRD that is not installed yet, but only up to its sync timeout.
    Cache,
    Wait,
    /// A stand-in for another library's watcher. The binding makes its options from that library's.
    DropIn,
}

impl Purpose {
    fn option_names(self) -> impl Iterator<Item = &'static str> {
        let common = "namespace all_namespaces name label_selector field_selector max_staleness \
                      audit_interval give_up_after kubeconfig context";
        let own = match self {
            Self::Watch => "metadata_only from_version",
            Self::Cache => "metadata_only accept_unproven_age sync_timeout",
            Self::Wait => "fail_on at_least timeout",
            Self::DropIn => "kubeconfig_text from_version retry_delay retry_limit timeout",
        };
        common.split(' ').chain(own.split(' '))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    pub(crate) kubeconfig: String,
    pub(crate) kubeconfig_text: Option<String>,
    pub(crate) context: String,
    namespace: Option<String>,
    all_namespaces: bool,
    name: Option<String>,
    label_selector: String,
    field_selector: String,
    metadata_only: bool,
    accept_unproven_age: bool,
    from_version: Option<String>,
    max_staleness: Option<Milliseconds>,
    audit_interval: Option<Milliseconds>,
    pub(crate) give_up_after: Option<Milliseconds>,
    pub(crate) retry_delay: Option<Milliseconds>,
    retry_limit: Option<u32>,
    pub(crate) sync_timeout: Option<Milliseconds>,
    pub(crate) timeout: Option<Milliseconds>,
    pub(crate) fail_on: Option<Value>,
    pub(crate) at_least: Option<usize>,
}

impl Options {
    pub(crate) fn parse(json: &str, purpose: Purpose, spelling: Spelling) -> Result<Self> {
        let mut renamed = Map::new();
        for (given, value) in parse::<Map<String, Value>>(json)? {
            if value.is_null() {
                return Err(invalid(format!(
                    "{given} cannot be null; leave it out for the default"
                )));
            }
            let Some(name) = purpose.option_names().find(|name| spelling(name) == given) else {
                let known = purpose.option_names().map(spelling).collect::<Vec<_>>().join(", ");
                return Err(invalid(format!("unknown option {given}; expected one of {known}")));
            };
            renamed.insert(name.into(), value);
        }
        let options: Self = serde_path_to_error::deserialize(renamed).map_err(|error| {
            invalid(format!("{}: {}", spelling(&error.path().to_string()), error.inner()))
        })?;
        if options.namespace.is_some() && options.all_namespaces {
            let all = spelling("all_namespaces");
            return Err(invalid(format!("give namespace or {all}, not both")));
        }
        if options.sync_timeout.is_some_and(|limit| limit.0 < Duration::from_millis(1)) {
            return Err(invalid(format!("{} must be 1 ms or more", spelling("sync_timeout"))));
        }
        Ok(options)
    }

    pub(crate) fn query(&self, client: &Client, kind: ApiKind) -> Query<Value> {
        let mut query = client.dynamic(kind);
        if let Some(namespace) = &self.namespace {
            query = query.in_namespace(namespace);
        } else if query.api_kind().is_namespaced() && !self.all_namespaces {
            query = query.in_namespace(client.default_namespace());
        }
        query = query.with_label_selector(&self.label_selector);
        query = query.with_field_selector(&self.field_selector);
        if let Some(name) = &self.name {
            query = query.named(name);
        }
        if self.metadata_only {
            query = query.metadata_only();
        }
        if self.accept_unproven_age {
            query = query.accept_unproven_age();
        }
        if let Some(version) = &self.from_version {
            query = query.from_version(version);
        }
        if let Some(Milliseconds(limit)) = self.max_staleness {
            query = query.max_staleness(limit);
        }
        query = match self.audit_interval {
            None => query,
            Some(Milliseconds(Duration::ZERO)) => query.without_audit(),
            Some(Milliseconds(interval)) => query.audit_interval(interval),
        };
        if let Some(Milliseconds(patience)) = self.give_up_after {
            query = query.give_up_after(patience);
        }
        if let Some(Milliseconds(delay)) = self.retry_delay {
            query = query.retry_delay(delay);
        }
        if let Some(retries) = self.retry_limit {
            query = query.retry_limit(retries);
        }
        query
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Milliseconds(pub(crate) Duration);

impl TryFrom<f64> for Milliseconds {
    type Error = String;

    fn try_from(number: f64) -> Result<Self, String> {
        let refusal = |_| format!("expected a number of milliseconds, 0 or more, and not {number}");
        Duration::try_from_secs_f64(number / 1000.0).map(Self).map_err(refusal)
    }
}

/// Reads an argument that is a number of milliseconds.
pub fn duration(milliseconds: f64) -> Result<Duration> {
    Ok(Milliseconds::try_from(milliseconds).map_err(invalid)?.0)
}

pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    // By way of a tree, so that the message names no line of a text that the user never saw.
    serde_json::from_str(json).and_then(serde_json::from_value).map_err(invalid)
}
