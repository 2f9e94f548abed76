//! What the engine says of one object.

use kube_vigil_proto::Identity;

/// One change to one object. Whoever queues or merges it need not know what `B` is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Change<B> {
    pub(crate) verb: Verb,
    /// For an inferred deletion, this is the last state that was delivered.
    pub(crate) id: Identity,
    /// Only an inferred deletion may lack it.
    pub(crate) body: Option<B>,
}

/// What happened to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// It is new to the view.
    Added,
    /// It has a new state.
    Modified,
    /// It has left the view.
    Deleted {
        /// The server sent no such event. A list showed that the object is gone, or was replaced.
        inferred: bool,
    },
}

impl Verb {
    /// The `type` of its event in the Kubernetes API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted { .. } => "DELETED",
        }
    }
}

impl<B> Change<B> {
    pub(crate) fn map<C>(self, convert: impl FnOnce(B) -> C) -> Change<C> {
        Change { verb: self.verb, id: self.id, body: self.body.map(convert) }
    }
}
