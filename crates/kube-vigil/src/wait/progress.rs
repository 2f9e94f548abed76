//! What a wait tells of itself.

use std::fmt;

use serde::Serialize;

use super::causes::Cause;
use crate::ApiKind;

/// How far a wait has come. It displays as what is still unmet, and any trouble with the view.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many objects meet the condition.
    pub met: usize,
    /// How many do not.
    pub unmet: usize,
    pub(super) summary: String,
    /// What is wrong with a view, if anything is.
    pub(crate) trouble: Option<String>,
    /// The first hundred objects, with those that are not met before the others.
    pub(crate) entries: Vec<Entry>,
}

/// How one object stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "only the command sees it")]
pub struct Entry {
    pub kind: ApiKind,
    pub namespace: Option<String>,
    pub name: String,
    pub standing: Standing,
    /// Empty once it is met.
    pub reason: String,
    pub causes: Vec<Cause>,
}

/// Where an object stands in a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Standing {
    /// It meets the condition.
    Met,
    /// It does not yet.
    Waiting,
    /// It was named, and does not exist yet.
    Missing,
    /// It has ended the wait with something final.
    Failed,
    /// It has ended the wait with trouble that lasted.
    Stuck,
}

impl Entry {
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
