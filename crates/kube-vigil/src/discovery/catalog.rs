//! Matches a typed name against what the server offers, by kubectl's rules.

use std::collections::BTreeSet;

use super::documents::Resource;
use crate::{ApiKind, Error, ErrorKind, Reason, Result, Status, error::invalid};

/// `resource`, `resource.group` or `resource.version.group`, in any case.
#[derive(derive_more::Display)]
#[display("{typed}")]
pub(super) struct Name {
    typed: String,
    resource: String,
    /// What follows the first dot.
    qualifier: Option<String>,
}

/// Resources in the server's order of priority.
#[derive(Default)]
pub(super) struct Catalog {
    entries: Vec<Entry>,
    unavailable: Vec<String>,
}

struct Entry {
    kind: ApiKind,
    /// The plural, the singular and then the kind, in lower case.
    full_names: [String; 3],
    short_names: Vec<String>,
    categories: Vec<String>,
}

/// How well a qualifier fits a group and version. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    /// As in `sc.storage` for `storage.k8s.io`.
    GroupPrefix,
}

/// Which of a kind's names was typed, in kubectl's order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    PluralOrSingular,
    Short,
    Kind,
}

impl Name {
    pub(super) fn parse(typed: &str) -> Result<Self> {
        let lower = typed.to_lowercase();
        let (resource, qualifier) = match lower.split_once('.') {
            Some((resource, qualifier)) => (resource.to_owned(), Some(qualifier.to_owned())),
            None => (lower, None),
        };
        if resource.is_empty() {
            return Err(invalid(format!("{typed:?} is not the name of a kind, such as \"pods\"")));
        }
        Ok(Self { typed: typed.into(), resource, qualifier })
    }

    /// `kind` as found by this name.
    pub(super) fn found(&self, kind: &ApiKind) -> ApiKind {
        let version = kind.api_version().rsplit('/').next();
        let names_version =
            self.qualifier.as_deref().and_then(|it| it.split('.').next()) == version;
        let mut kind = kind.clone();
        kind.is_any_version = !names_version;
        kind
    }

    fn fit(&self, api_version: &str) -> Option<Fit> {
        let Some(qualifier) = self.qualifier.as_deref() else { return Some(Fit::Exact) };
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let after_version = qualifier.strip_prefix(version).and_then(|rest| rest.strip_prefix('.'));
        let wanted = after_version.unwrap_or(qualifier);
        if wanted == group || qualifier == group {
            Some(Fit::Exact)
        } else {
            group.starts_with(wanted).then_some(Fit::GroupPrefix)
        }
    }
}

impl Catalog {
    pub(super) fn add(&mut self, api_version: &str, resources: Vec<Resource>) {
        for Resource { name, singular_name, kind, namespaced, short_names, categories } in resources
        {
            if name.contains('/') || kind.is_empty() {
                continue;
            }
            let new = if namespaced { ApiKind::namespaced } else { ApiKind::cluster_scoped };
            // Servers before 1.27 leave a built-in kind's singular empty.
            let singular_name =
                if singular_name.is_empty() { kind.to_lowercase() } else { singular_name };
            self.entries.push(Entry {
                kind: new(api_version, &kind, &name),
                full_names: [name, singular_name, kind.to_lowercase()],
                short_names,
                categories,
            });
        }
    }

    pub(super) fn add_unavailable(&mut self, api_version: String) {
        self.unavailable.push(api_version);
    }

    pub(super) fn find(&self, name: &Name) -> Option<&ApiKind> {
        self.best(name).map(|(_, _, kind)| kind)
    }

    /// Whether groups of lower priority can no longer change what `name` means.
    pub(super) fn settles(&self, name: &Name) -> bool {
        self.best(name).is_some_and(|(fit, form, _)| {
            fit == Fit::Exact && (form == Form::PluralOrSingular || name.qualifier.is_some())
        })
    }

    /// The resources that lose a short name to the one that [`find`](Self::find) gives.
    pub(super) fn rivals(&self, name: &Name) -> BTreeSet<String> {
        let Some((fit, Form::Short, chosen)) = self.best(name) else { return BTreeSet::new() };
        let equals = self.matches(name).filter(|other| (other.0, other.1) == (fit, Form::Short));
        equals.map(|(_, _, kind)| kind.resource()).filter(|it| *it != chosen.resource()).collect()
    }

    /// The members of the category `name`, each at its preferred version.
    pub(super) fn category(&self, name: &Name) -> Vec<&ApiKind> {
        let mut kinds: Vec<&ApiKind> = Vec::new();
        for Entry { kind, categories, .. } in &self.entries {
            let same = |k: &&ApiKind| k.group() == kind.group() && k.plural() == kind.plural();
            if categories.contains(&name.typed) && !kinds.iter().any(same) {
                kinds.push(kind);
            }
        }
        kinds
    }

    /// The kinds in the order in which they were added.
    pub(super) fn kinds(&self) -> impl Iterator<Item = &ApiKind> {
        self.entries.iter().map(|entry| &entry.kind)
    }

    /// Why `name` was not found.
    pub(super) fn unknown(&self, name: &Name) -> Error {
        let is_meant =
            |api: &&String| name.qualifier.is_some() && name.fit(api) == Some(Fit::Exact);
        if let Some(api) = self.unavailable.iter().find(is_meant) {
            let message = format!("the API {api}, which would serve \"{name}\", is unavailable");
            let reason = "ServiceUnavailable".into();
            return Error::from_status(Status { code: 503, reason, message, ..Status::default() });
        }
        let mut message = format!("the server has no kind of resource named \"{name}\"");
        if !self.unavailable.is_empty() {
            message += &format!(" (unavailable, so not searched: {})", self.unavailable.join(", "));
        }
        let suggestions = self.near(name);
        if suggestions.is_empty() {
            message += "; `kubectl api-resources` lists those it has";
            return Error::new(ErrorKind::UnknownKind, message);
        }
        message += &format!("; did you mean {}?", suggestions.join(", "));
        Error::new(ErrorKind::UnknownKind, message).because(Reason::MisspeltKind { suggestions })
    }

    /// Among equals, the first has the highest priority.
    fn best(&self, name: &Name) -> Option<(Fit, Form, &ApiKind)> {
        self.matches(name).min_by_key(|(fit, form, _)| (*fit, *form))
    }

    fn matches(&self, name: &Name) -> impl Iterator<Item = (Fit, Form, &ApiKind)> {
        self.entries.iter().filter_map(|Entry { kind, full_names, short_names, .. }| {
            let form = match full_names.iter().position(|full| *full == name.resource) {
                Some(0 | 1) => Form::PluralOrSingular,
                _ if short_names.contains(&name.resource) => Form::Short,
                position => position.map(|_| Form::Kind)?,
            };
            Some((name.fit(kind.api_version())?, form, kind))
        })
    }

    fn near(&self, name: &Name) -> Vec<String> {
        let distance = |entry: &Entry| {
            let names = entry.full_names.iter().chain(&entry.short_names).filter(|n| !n.is_empty());
            names.map(|known| strsim::osa_distance(known, &name.resource)).min()
        };
        let least = self.entries.iter().filter_map(distance).min();
        let least = least.filter(|least| *least <= (name.resource.len() / 3).clamp(1, 3));
        let mut near = Vec::new();
        for entry in self.entries.iter().filter(|entry| least.is_some() && distance(entry) == least)
        {
            let full = entry.kind.resource();
            if near.len() < 3 && !near.contains(&full) {
                near.push(full);
            }
        }
        near
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog() -> Catalog {
        let mut catalog = Catalog::default();
        for (api_version, kind, short) in [
            ("v1", "Pod", "po"),
            ("a.example.com/v2", "Widget", "gadget"),
            ("a.example.com/v1", "Widget", "gadget"),
            ("a.example/v1", "Widget", "w"),
            ("b.example.com/v1", "Gadget", "g"),
            ("b.example.com/v1", "Pod", "p"),
        ] {
            let resource = Resource {
                name: format!("{}s", kind.to_lowercase()),
                kind: kind.into(),
                short_names: vec![short.into()],
                ..Resource::default()
            };
            catalog.add(api_version, vec![resource]);
        }
        catalog.add_unavailable("down.example.com/v1".into());
        catalog
    }

    #[test]
    fn the_closest_fit_wins_and_then_priority() {
        let catalog = catalog();
        for (name, api_version) in [
            ("POD", "v1"),
            ("pods.v1.", "v1"),
            ("pods.b", "b.example.com/v1"),
            ("widgets", "a.example.com/v2"),
            ("Widget.v1.a.example.com", "a.example.com/v1"),
            ("widgets.a.example", "a.example/v1"),
            ("gadget", "b.example.com/v1"),
        ] {
            let found = catalog.find(&Name::parse(name).unwrap());
            assert_eq!(found.map(ApiKind::api_version), Some(api_version), "{name}");
        }
    }

    #[test]
    fn a_miss_says_why() {
        let miss = |name| catalog().unknown(&Name::parse(name).unwrap());
        assert!(miss("wigdets").to_string().contains("did you mean widgets.a.example.com, "));
        assert!(miss("zebras").to_string().contains("not searched: down.example.com/v1"));
        assert_eq!(miss("zebras").kind(), ErrorKind::UnknownKind);
        assert_eq!(miss("zebras.down.example.com").code(), Some(503));
    }
}
