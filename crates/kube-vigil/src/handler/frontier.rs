//! How far each watch behind a ledger has come, for the marks that a leader leaves to the next.
#![cfg_attr(not(feature = "reconcile"), expect(dead_code))]

use std::{collections::BTreeMap, sync::Arc};

use kube_vigil_proto::version::{later, precedes};

/// By namespace, which is empty for a query with one watch.
pub(super) struct Frontiers(BTreeMap<String, Frontier>);

#[derive(Default)]
pub(super) struct Frontier {
    /// What the watch has reached in this run.
    version: Option<Arc<str>>,
    /// The server's version at the last proof, which the stream need not have reached.
    proven: String,
    /// A change has come that the version does not cover, as in the middle of a list.
    is_passed: bool,
    /// During the first list: a version from before it, or empty if none was known.
    before_list: Option<String>,
}

impl Frontier {
    pub(super) fn note_change(&mut self) {
        self.is_passed = true;
    }

    /// Every event up to this version has been opened.
    pub(super) fn reached(&mut self, version: &str) {
        (self.version, self.is_passed, self.before_list) = (Some(version.into()), false, None);
    }

    /// Every event up to this version has been opened, though no watch could resume from it.
    pub(super) fn proved(&mut self, version: &str) {
        version.clone_into(&mut self.proven);
    }

    pub(super) fn streamed(&self) -> Option<Arc<str>> {
        self.version.clone()
    }

    pub(super) fn latest(&self) -> Option<&str> {
        Some(later(self.version.as_deref()?, &self.proven))
    }

    /// Whether its first list has brought nothing yet.
    pub(super) fn is_untouched(&self) -> bool {
        self.version.is_none() && !self.is_passed
    }

    /// Whether its version covers every change that has come.
    pub(super) fn is_at_a_version(&self) -> bool {
        !self.is_passed
    }
}

impl Default for Frontiers {
    fn default() -> Self {
        Self([Default::default()].into())
    }
}

impl Frontiers {
    /// That of the watch which has this namespace.
    pub(super) fn get(&self, namespace: &str) -> Option<&Frontier> {
        self.0.get("").or_else(|| self.0.get(namespace))
    }

    pub(super) fn edit(&mut self, namespace: &str, edit: impl FnOnce(&mut Frontier)) {
        let key = if self.0.contains_key("") { "" } else { namespace };
        self.0.get_mut(key).map(edit);
    }

    /// There is none until a namespace joins.
    pub(super) fn for_several_namespaces() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn join(&mut self, namespace: &str) {
        self.0.insert(namespace.into(), Frontier::default());
    }

    pub(super) fn leave(&mut self, namespace: &str) {
        self.0.remove(namespace);
    }

    pub(super) fn list_started(&mut self, namespace: &str) {
        if self.get(namespace).is_some_and(Frontier::is_untouched) {
            let latest = self.latest().unwrap_or_default().to_owned();
            self.edit(namespace, |it| it.before_list = Some(latest));
        }
    }

    /// The namespaces whose first list has ended.
    pub(super) fn listed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(namespace, it)| Some((&**namespace, it.latest()?)))
    }

    /// Whether a first list has brought objects, and has not ended.
    pub(super) fn is_amid_a_first_list(&self) -> bool {
        self.0.values().any(|it| it.version.is_none() && it.is_passed)
    }

    /// A version from before every first list that has not ended, those of the future included.
    pub(super) fn floor(&self) -> Option<&str> {
        let mut floor = self.latest()?;
        for before in self.0.values().filter_map(|it| it.before_list.as_deref()) {
            if before.is_empty() {
                return None;
            } else if precedes(before, floor) {
                floor = before;
            }
        }
        Some(floor)
    }

    fn latest(&self) -> Option<&str> {
        self.0.values().filter_map(Frontier::latest).reduce(later)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_floor_stays_before_a_first_list_until_it_ends_or_starts_over_with_nothing_delivered() {
        let mut all = Frontiers::for_several_namespaces();
        let reach = |all: &mut Frontiers, namespace, version| {
            all.edit(namespace, |it| it.reached(version));
            all.floor().map(str::to_owned).unwrap_or_default()
        };
        ["a", "b"].into_iter().for_each(|namespace| all.join(namespace));
        all.list_started("b");
        assert_eq!(reach(&mut all, "a", "5"), "");
        all.list_started("b");
        assert_eq!(reach(&mut all, "a", "7"), "5");
        all.edit("b", Frontier::note_change);
        all.list_started("b");
        assert_eq!(reach(&mut all, "a", "9"), "5");
        assert_eq!(reach(&mut all, "b", "8"), "9");
    }
}
