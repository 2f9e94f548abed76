//! Options from JSON. One that was dropped in silence would widen a filter or lift a limit, so
//! each is checked.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use kube_vigil::{ApiKind, Client, NamespaceSet, Query};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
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
    #[serde(skip)]
    WaitForRelease,
    Logs,
    Handle,
    /// A stand-in for another library's watcher. The binding makes its options from that library's.
    DropIn,
}

impl Purpose {
    fn option_names(self) -> impl Iterator<Item = &'static str> {
        const ANY: &str = "namespace kubeconfig context max_staleness give_up_after";
        const QUERY: &str = "all_namespaces name label_selector field_selector audit_interval";
        const SEVERAL: &str = "namespaces namespace_selector";
        const WAIT: &str = "fail_on timeout stuck_after rules";
        let groups: &[&str] = match self {
            Self::Watch => &[ANY, QUERY, SEVERAL, "metadata_only from_version"],
            Self::Cache => {
                &[ANY, QUERY, SEVERAL, "metadata_only accept_unproven_age sync_timeout indexes"]
            }
            Self::Wait => &[ANY, QUERY, WAIT, "at_least"],
            Self::WaitForRelease => &[ANY, WAIT, "skip any_revision"],
            Self::Logs => {
                &[ANY, QUERY, "follow container all_containers tail since previous timestamps"]
            }
            Self::Handle => {
                &[ANY, QUERY, SEVERAL, "metadata_only concurrency checkpoint leader_elect"]
            }
            Self::DropIn => {
                &[ANY, QUERY, "kubeconfig_text from_version retry_delay retry_limit timeout"]
            }
        };
        groups.iter().flat_map(|group| group.split(' '))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    pub(crate) kubeconfig: String,
    pub(crate) kubeconfig_text: Option<String>,
    pub(crate) context: String,
    pub(crate) namespace: Option<String>,
    pub(crate) all_namespaces: bool,
    #[serde(deserialize_with = "namespace_set")]
    pub(crate) namespaces: Option<NamespaceSet>,
    namespace_selector: Option<String>,
    pub(crate) name: Option<String>,
    label_selector: String,
    field_selector: String,
    metadata_only: bool,
    accept_unproven_age: bool,
    from_version: Option<String>,
    pub(crate) max_staleness: Option<Milliseconds>,
    audit_interval: Option<Milliseconds>,
    pub(crate) give_up_after: Option<Milliseconds>,
    pub(crate) retry_delay: Option<Milliseconds>,
    retry_limit: Option<u32>,
    pub(crate) sync_timeout: Option<Milliseconds>,
    pub(crate) timeout: Option<Milliseconds>,
    pub(crate) fail_on: Option<Value>,
    pub(crate) at_least: Option<usize>,
    pub(crate) stuck_after: Option<Milliseconds>,
    pub(crate) rules: Option<PathBuf>,
    pub(crate) skip: Vec<String>,
    pub(crate) any_revision: bool,
    /// Each index's name and JSONPath.
    pub(crate) indexes: BTreeMap<String, String>,
    pub(crate) follow: bool,
    pub(crate) container: Option<String>,
    pub(crate) all_containers: bool,
    pub(crate) tail: Option<u32>,
    pub(crate) since: Option<Milliseconds>,
    pub(crate) previous: bool,
    pub(crate) timestamps: bool,
    pub(crate) concurrency: Option<usize>,
    pub(crate) checkpoint: Option<PathBuf>,
    pub(crate) leader_elect: Option<String>,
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
        let scopes = [
            ("namespace", options.namespace.is_some()),
            ("all_namespaces", options.all_namespaces),
            ("namespaces", options.namespaces.is_some()),
            ("namespace_selector", options.namespace_selector.is_some()),
        ];
        let mut given = scopes.iter().filter(|(_, is_given)| *is_given).map(|it| spelling(it.0));
        if let (Some(one), Some(other)) = (given.next(), given.next()) {
            return Err(invalid(format!("give {one} or {other}, not both")));
        }
        let is_outside =
            |path: &&String| !path.trim_start_matches(['{', '$', '.']).starts_with("metadata");
        if let Some(path) =
            options.indexes.values().find(is_outside).filter(|_| options.metadata_only)
        {
            let option = spelling("metadata_only");
            return Err(invalid(format!(
                "an index of {path} needs whole objects, so drop {option}"
            )));
        }
        if options.container.is_some() && options.all_containers {
            let all = spelling("all_containers");
            return Err(invalid(format!("give container or {all}, not both")));
        }
        if options.sync_timeout.is_some_and(|limit| limit.0 < Duration::from_millis(1)) {
            return Err(invalid(format!("{} must be 1 ms or more", spelling("sync_timeout"))));
        }
        Ok(options)
    }

    /// Reads `KIND/NAME`, or a pod's name where no option selects, and leaves the kind in `target`.
    pub(crate) fn take_name_from(&mut self, target: &mut String) -> Result<()> {
        let selects = self.name.is_some()
            || !self.label_selector.is_empty()
            || !self.field_selector.is_empty();
        let (kind, name) = match target.split_once('/') {
            Some(_) if selects => return Err(invalid("give KIND/NAME or a selection, not both")),
            Some(parts) => parts,
            None if selects => return Ok(()),
            None => ("pods", target.as_str()),
        };
        (self.name, *target) = (Some(name.into()), kind.into());
        Ok(())
    }

    pub(crate) fn query(&self, client: &Client, kind: ApiKind) -> Query<Value> {
        let mut query = client.dynamic(kind);
        if let Some(namespace) = &self.namespace {
            query = query.in_namespace(namespace);
        } else if let Some(set) = &self.namespaces {
            query = query.across_namespace_set(set);
        } else if let Some(selector) = &self.namespace_selector {
            query = query.with_namespace_selector(selector);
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

fn namespace_set<'de, D: Deserializer<'de>>(list: D) -> Result<Option<NamespaceSet>, D::Error> {
    let set = NamespaceSet::new();
    set.replace(Vec::<String>::deserialize(list)?).map_err(serde::de::Error::custom)?;
    Ok(Some(set))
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
