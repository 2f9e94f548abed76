//! What the leader writes into its Lease: how far the handler has come in each watch.
//!
//! It is JSON in one annotation, and goes with each renewal, so it costs no request:
//!
//! ```json
//! {"term": "3f..", "holder": "..", "marks": {"WATCH ID": {"version": "815", "undone": [["DELETED", "NAMESPACE", "NAME", "UID", "VERSION"]]}}}
//! ```

use std::collections::BTreeMap;

use kube_vigil_proto::Identity;
use serde::{Deserialize, Serialize};

use crate::{
    engine::Verb,
    handler::{backlog::Body, ledger::Ledger},
};

/// For the undone changes of all watches together. A Lease is written every two seconds.
pub(super) const BYTES_FOR_UNDONE: usize = 16 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Note {
    /// A random name for the term that wrote it.
    pub(super) term: String,
    /// The Lease's `holderIdentity` in that term.
    pub(super) holder: String,
    /// By the id of the watch.
    pub(super) marks: BTreeMap<String, Mark>,
}

/// Every change up to `version` is done, but for those in `undone`. With that list, an object whose
/// handler keeps failing does not hold the version back until the server has forgotten it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Mark {
    pub(super) version: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) undone: Vec<Undone>,
    /// The first leader began here, and may not have handled the objects that existed then.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) initial: bool,
}

/// The type of an event, and its object's namespace, name, UID and version.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Undone([String; 5]);

impl Mark {
    /// There is none while the changes that fit into `bytes` do not reach past the first list.
    pub(super) fn of<B: Body>(ledger: &Ledger<B>, mut bytes: usize) -> Option<Self> {
        let mut waiting: Vec<_> = ledger.waiting().collect();
        waiting.sort_unstable_by_key(|(number, _)| *number);
        let (mut undone, mut first_left_out) = (Vec::new(), None);
        for (number, change) in waiting {
            let id = &change.id;
            let parts = [change.verb.word(), id.namespace(), id.name(), id.uid(), id.version()];
            let Some(left) = bytes.checked_sub(parts.iter().map(|part| part.len() + 4).sum())
            else {
                first_left_out = Some(number);
                break;
            };
            bytes = left;
            undone.push(Undone(parts.map(Into::into)));
        }
        let version = ledger.books.version_before(first_left_out)?.into();
        Some(Self { version, undone, initial: false })
    }
}

impl Undone {
    pub(super) fn verb(&self) -> Verb {
        let verbs = [Verb::Added, Verb::Modified];
        let verb = verbs.into_iter().find(|verb| verb.word() == self.0[0]);
        verb.unwrap_or(Verb::Deleted { inferred: true })
    }

    pub(super) fn identity(&self) -> Identity {
        let [_, namespace, name, uid, version] = &self.0;
        Identity::new(namespace, name, uid, version)
    }
}
