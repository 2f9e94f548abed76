//! What a wait tells of itself.

use std::fmt;

use serde::Serialize;

use super::{Cause, Hindrance};

/// How far a wait has come. It displays as what is still unmet, and any trouble with the view.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many objects meet the condition.
    pub met: usize,
    /// How many exist and do not.
    pub unmet: usize,
    /// How many were named and do not exist.
    pub missing: usize,
    /// What is wrong with a view, if anything is. The rest may then be out of date.
    pub trouble: Option<String>,
    /// The first hundred objects. One that has ended the wait is first, and those that are met last.
    pub entries: Vec<Entry>,
    pub(super) summary: String,
}

/// How one object stands. Its texts come from the cluster, so escape them for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// Such as `apps/v1`.
    pub api_version: String,
    /// Such as `Deployment`.
    pub kind: String,
    /// It has none if its kind has none.
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// Where it stands.
    #[serde(rename = "state")]
    pub standing: Standing,
    /// What sort of thing holds it up. There is none once it is met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hindrance: Option<Hindrance>,
    /// The same in words. It is empty once it is met.
    pub reason: String,
    /// What its pods and its events say.
    pub causes: Vec<Cause>,
}

/// Where an object stands in a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Standing {
    /// It meets the condition.
    Met,
    /// It does not yet.
    Waiting,
    /// It was named and does not exist yet, or it was the last match of a selector and is gone.
    Missing,
    /// It has ended the wait with something final.
    Failed,
    /// It has ended the wait with trouble that lasted.
    Stuck,
}

impl Progress {
    /// No watch has begun, because a kind has not been found.
    #[cfg(feature = "manifests")]
    pub(crate) fn of_lookup(summary: String, entries: Vec<Entry>) -> Self {
        Self { met: 0, unmet: 0, missing: entries.len(), trouble: None, entries, summary }
    }
}

impl Entry {
    pub(crate) fn new(
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
        name: &str,
        standing: Standing,
    ) -> Self {
        let (api_version, kind, name) = (api_version.into(), kind.into(), name.into());
        let (hindrance, reason, causes) = Default::default();
        let namespace = namespace.map(Into::into);
        Self { api_version, kind, namespace, name, standing, hindrance, reason, causes }
    }

    /// The reason, and the first of the causes.
    pub fn why(&self) -> String {
        match &self.causes[..] {
            [] => self.reason.clone(),
            [cause] => format!("{}; {cause}", self.reason),
            [cause, others @ ..] => format!("{}; {cause} (and {} more)", self.reason, others.len()),
        }
    }
}

impl fmt::Display for Progress {
    /// The cluster chooses part of the text, and it ends up in logs and terminals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Trouble goes first, as a terminal cuts the line short.
        let trouble =
            self.trouble.as_ref().map(|trouble| format!("{trouble}; ")).unwrap_or_default();
        f.write_str(&(trouble + &self.summary).replace(char::is_control, " "))
    }
}
