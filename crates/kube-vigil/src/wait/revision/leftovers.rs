//! Finds what another revision has left in the live object, and the file no longer has.

use serde_json::Value;

use super::{Field, INJECTED, owners::Role, stored};
use crate::wait::status::{is_among, items, text};

impl Field<'_> {
    pub(super) fn first_left_over(&self) -> Option<String> {
        if self.wanted == self.found || self.found.is_null() {
            return None;
        }
        match self.found {
            // An empty selector means something. The server's own empty values have no such place.
            Value::Object(fields) if fields.is_empty() => {
                let is_a_value = self.name().ends_with("elector") || !self.is_built_in;
                let is_default = self.names == ["spec", "podSelector"] || self.is_metadata();
                (self.wanted.is_null() && is_a_value && !is_default && self.was_in_a_file())
                    .then(|| self.path.clone())
            }
            Value::Object(fields) => fields.keys().find_map(|name| {
                let member = self.member(name);
                // A template leaves a null where the server is to put its default.
                let is_blank = self.wanted.get(name) == Some(&Value::Null);
                let is_default = is_blank && member.found == ""
                    || is_blank
                        && !(member.found.is_object() || member.found.is_array())
                        && !member.owners.has(Role::Recorded)
                        && (!member.has_known_defaults() || stored::has_default(&member));
                if is_default { None } else { member.first_left_over() }
            }),
            Value::Array(list) if self.wanted.is_array() || self.owners.is_keyed() => {
                self.first_left_over_item(list)
            }
            // The server gives the zero of a field that JSON always has.
            _ if self.place.is_some()
                && (self.found == "" || self.found.as_array().is_some_and(Vec::is_empty))
                && !self.is_in_a_map() =>
            {
                None
            }
            _ => (self.wanted.is_null() && self.was_in_a_file()).then(|| self.path.clone()),
        }
    }

    fn first_left_over_item(&self, list: &[Value]) -> Option<String> {
        // A list of plain values has been compared as a whole.
        if items(self.wanted).any(|item| !item.is_object()) {
            return None;
        }
        let pairs = self.pairs();
        let mut is_extra = vec![true; list.len()];
        pairs.iter().filter_map(|(place, _)| *place).for_each(|at| is_extra[at] = false);
        let extras = (0..list.len()).filter(|at| is_extra[*at]);
        let mut extras = extras.map(|at| self.item(at, &Value::Null, &list[at]));
        (pairs.iter().find_map(|(_, item)| item.first_left_over()))
            .or_else(|| Some(extras.find(|item| self.has_from_a_file(item))?.path))
    }

    fn has_from_a_file(&self, item: &Self) -> bool {
        if self.owners.is_keyed() {
            // A CRD can give a whole list as a default.
            let is_no_default = self.is_built_in || self.wanted.is_array() || self.was_in_a_file();
            let takes_files = [Role::Recorded, Role::Applied, Role::Patched];
            is_no_default && takes_files.into_iter().any(|it| item.owners.has(it))
        } else if self.owners.has(Role::Recorded) {
            items(self.applied).count() > items(self.wanted).count()
        } else {
            // A list without keys has one owner for all its items, the injected ones included.
            (self.name() == "envFrom" || !INJECTED.contains(&self.name()))
                && self.owners.has_an_author()
                && !stored::has_default(self)
        }
    }

    /// Whether someone wrote the live value down, so that it is no default and no injection.
    fn was_in_a_file(&self) -> bool {
        if self.owners.has(Role::Recorded) {
            return !self.applied.is_null() && (self.applied != "" || self.found == "");
        }
        let is_no_default = self.has_known_defaults() && !stored::has_default(self);
        // Admission adds to a pod's template, where one owner may have a whole list or map.
        let is_beyond_admission = !self.is_in_template();
        // A patch cannot take a key of `stringData` out of `data`.
        let may_linger = self.file["stringData"].is_object();
        self.owners.has_by_name(Role::Applied)
            || is_no_default && !may_linger && self.owners.has_by_name(Role::Patched)
            || is_no_default
                && is_beyond_admission
                && !may_linger
                && [Role::Applied, Role::Patched].into_iter().any(|it| self.owners.has(it))
    }

    /// A create or a patch owns the defaults too. Those of a pod's template are known, since
    /// Kubernetes adds no new ones: that would restart every workload. Rights and rules for traffic
    /// have next to none.
    fn has_known_defaults(&self) -> bool {
        let policies = "ClusterRole ClusterRoleBinding Ingress NetworkPolicy Role RoleBinding";
        let is_policy = is_among(text(&self.file["kind"]), policies);
        let is_data = matches!(self.parent(), "data" | "binaryData");
        matches!(self.names[..], ["metadata", "annotations", _, ..])
            || self.is_built_in && (is_policy || is_data || self.is_in_template())
    }

    pub(super) fn is_in_a_map(&self) -> bool {
        ["annotations", "data", "labels", "matchLabels", "nodeSelector", "selector"]
            .contains(&self.parent())
    }
}
