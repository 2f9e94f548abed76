//! How an object measures up to a condition.

use serde::Serialize;
use serde_json::Value;

use super::{readiness, rules::Rules};

/// Whether an object is ready, as [`verdict`] gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is.
    Ready,
    /// It is not, but may become so. The text has the reason, mostly in the object's own words.
    Waiting(Hindrance, String),
    /// It will not be without a change, for this reason.
    Failed(String),
}

/// What sort of thing keeps an object from meeting a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Hindrance {
    /// The server does not have its kind.
    UnknownKind,
    /// It does not exist.
    Missing,
    /// It is not the one that its file describes.
    OtherRevision,
    /// It is a custom resource that has no status.
    NoStatus,
    /// Its status is about an earlier generation.
    OldStatus,
    /// Its status has no known sign of readiness, nor of the opposite.
    UnknownStatus,
    /// Its state is not the wanted one.
    State,
}

/// Judges one object as [`ready`](super::ready) does, from the object alone.
///
/// A wait also asks the server. So it passes two things that are waiting here: a custom resource
/// whose kind has no status at all, and a claim that no pod has needed yet.
///
/// ```
/// use kube_vigil::wait::{Verdict, verdict};
/// use serde_json::json;
///
/// let database = json!({"apiVersion": "example.com/v1", "kind": "Database", "status": {"phase": "Ready"}});
/// assert_eq!(verdict(&database), Verdict::Ready);
/// ```
pub fn verdict(object: &Value) -> Verdict {
    match readiness::of(object, true, &Rules::default()) {
        Finding::Holds => Verdict::Ready,
        Finding::Failed(reason) => Verdict::Failed(reason),
        finding => Verdict::Waiting(finding.hindrance(), finding.reason()),
    }
}

/// The texts give the reason.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Finding {
    Holds,
    /// Work goes on, or may for all that we know. Time alone never ends the wait.
    Unmet(String),
    /// Something is lacking, and nothing says whether it is on its way.
    Lacking(String),
    OldStatus(String),
    /// Someone must act, and there is no sign that anybody will.
    Unattended(String),
    OtherRevision(String),
    /// Something is wrong that may pass, and nothing says that it is being mended.
    Troubled(String),
    /// The text is an outline of what the status does have.
    UnknownStatus(String),
    /// It has failed, unless its controller is just about to say otherwise.
    Failing(String),
    /// It never will be ready.
    Failed(String),
    /// The object alone does not tell.
    Open(Question),
}

/// What a wait asks the server about an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Question {
    /// Does this kind of custom resource get a status at all?
    Status,
    /// Why is this claim not bound?
    Claim,
    /// Has a controller taken this Ingress or Service in hand?
    Address,
}

impl Finding {
    pub(super) fn reason(&self) -> String {
        let reason = match self {
            Self::Holds => "",
            Self::Unmet(reason)
            | Self::Lacking(reason)
            | Self::OldStatus(reason)
            | Self::Unattended(reason)
            | Self::OtherRevision(reason)
            | Self::Troubled(reason)
            | Self::Failing(reason)
            | Self::Failed(reason) => reason,
            Self::UnknownStatus(outline) => {
                &format!("its status has no known sign of readiness: {outline}")
            }
            Self::Open(Question::Status) => "it has no status yet",
            Self::Open(Question::Claim) => "phase is Pending",
            Self::Open(Question::Address) => "its load balancer has no address yet",
        };
        reason.into()
    }

    /// For an object that a rule holds back. What we find without the rule says only whether work goes on.
    #[cfg(feature = "rules")]
    pub(super) fn still_waiting(&self, reason: String) -> Self {
        match self {
            Self::Unmet(_) => Self::Unmet(reason),
            Self::Unattended(_) => Self::Unattended(reason),
            _ => Self::Lacking(reason),
        }
    }

    pub(super) fn hindrance(&self) -> Hindrance {
        match self {
            Self::OldStatus(_) => Hindrance::OldStatus,
            Self::OtherRevision(_) => Hindrance::OtherRevision,
            Self::UnknownStatus(_) => Hindrance::UnknownStatus,
            Self::Open(Question::Status) => Hindrance::NoStatus,
            _ => Hindrance::State,
        }
    }
}
