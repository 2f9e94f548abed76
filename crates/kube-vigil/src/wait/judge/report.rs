//! Tells how the objects of a wait stand.

use super::{ENTRIES, Judge, Unmet, View, key};
use crate::{
    selection::Collection,
    wait::{
        Hindrance, Progress,
        diagnostics::Diagnostics,
        progress::{Entry, Standing},
    },
};

const CAUSES_PER_ENTRY: usize = 10;

impl<K> Judge<K> {
    /// Its summary names at most `most` of the things that are unmet.
    pub(in crate::wait) fn progress(&self, most: usize, diagnostics: &Diagnostics) -> Progress {
        let (met, unmet, absent) = self.counts();
        let total = met + unmet + if self.goal.is_deletion() { 0 } else { absent };
        let (mut entries, phrases): (Vec<_>, Vec<_>) =
            self.entries(diagnostics).take(ENTRIES).unzip();
        let mut parts = Vec::new();
        if !self.views.iter().all(|view| view.synced) {
            parts.push("the first list is not complete yet".into());
        } else if total == 0 {
            for view in &self.views {
                let Some((id, what)) = &view.last_lost else {
                    parts.push(format!("no {} yet", view.subject(None)));
                    continue;
                };
                parts.push(format!("no {} is left: {} {what}", view.subject(None), view.label(id)));
                entries.push(Entry {
                    hindrance: Some(Hindrance::Missing),
                    reason: format!("it {what}"),
                    ..view.entry(id.namespace(), id.name(), Standing::Missing)
                });
            }
        } else {
            match self.goal.at_least {
                Some(least) => parts.push(format!("{met} met, {least} needed")),
                None if total > 1 => parts.push(format!("{met} of {total} met")),
                None => {}
            }
            parts.extend(phrases.into_iter().flatten().take(most));
            if total - met > most {
                parts.push(format!("and {} more", total - met - most));
            }
        }
        let (missing, summary) = (total - met - unmet, parts.join("; "));
        Progress { met, unmet, missing, summary, trouble: None, entries }
    }

    /// The culprit, what is absent, what is unmet and what is met, the first three with a phrase.
    fn entries<'a>(
        &'a self,
        diagnostics: &'a Diagnostics,
    ) -> impl Iterator<Item = (Entry, Option<String>)> {
        let unmet_entry = move |view: &View<K>,
                                Unmet { object, finding, .. }: &Unmet<K>,
                                standing| {
            let causes =
                diagnostics.causes(object.uid()).iter().take(CAUSES_PER_ENTRY).cloned().collect();
            let entry = Entry {
                hindrance: Some(finding.hindrance()),
                reason: finding.reason(),
                causes,
                ..view.entry(object.namespace(), object.name(), standing)
            };
            let phrase = format!("{}: {}", view.label(object.id()), entry.why());
            (entry, Some(phrase))
        };
        let views = || self.views.iter();
        let culprit_key = self.culprit.as_ref().map(|(object, _)| key(object.id()));
        let culprit = self.culprit.as_ref().and_then(|(object, standing)| {
            views().find_map(|view| {
                Some(unmet_entry(view, view.unmet.get(&key(object.id()))?, *standing))
            })
        });
        let absent = views().filter(|view| view.synced && !self.goal.is_deletion());
        let absent = absent.flat_map(|view| view.absent.iter().map(move |name| (view, name)));
        let absent = absent.enumerate().map(|(place, (view, name))| {
            let is_to_blame = place == 0 && self.is_absence_to_blame;
            let standing = if is_to_blame { Standing::Stuck } else { Standing::Missing };
            let why = view.why_absent(name);
            let entry = Entry {
                hindrance: Some(Hindrance::Missing),
                reason: format!("it {why}"),
                ..view.entry(view.collection.namespace.as_deref(), name, standing)
            };
            (entry, Some(format!("{} {why}", view.subject(Some(name)))))
        });
        let unmet = views().flat_map(|view| view.unmet.iter().map(move |unmet| (view, unmet)));
        let unmet = unmet.filter(move |(_, (key, _))| Some(*key) != culprit_key.as_ref());
        let unmet =
            unmet.map(move |(view, (_, unmet))| unmet_entry(view, unmet, Standing::Waiting));
        let met = views().flat_map(|view| {
            view.met.values().map(|it| (view.entry(it.namespace(), it.name(), Standing::Met), None))
        });
        culprit.into_iter().chain(absent).chain(unmet).chain(met)
    }
}

impl<K> View<K> {
    fn entry(&self, namespace: Option<&str>, name: &str, standing: Standing) -> Entry {
        let kind = &self.collection.kind;
        Entry::new(kind.api_version(), kind.kind(), namespace, name, standing)
    }

    /// The words that follow the subject of the sentence.
    pub(super) fn why_absent(&self, name: &str) -> &'static str {
        if self.expected.get(name).is_some_and(|it| it.is_cleaned_up) {
            "does not exist; if its ttlSecondsAfterFinished has removed it, nothing tells how it ended"
        } else {
            "does not exist yet"
        }
    }

    /// Such as `Pod matching app=web in namespace shop`.
    pub(super) fn subject(&self, name: Option<&String>) -> String {
        let Collection { kind, namespace, label_selector, field_selector, .. } = &self.collection;
        let selectors = format!("{label_selector},{field_selector}");
        let name = name.or(self.collection.name.as_ref()).or(self.expected.keys().next());
        let which = match (name, selectors.trim_matches(',')) {
            (Some(name), _) => format!(" {name}"),
            (None, "") => String::new(),
            (None, selectors) => format!(" matching {selectors}"),
        };
        let place = namespace.as_ref().map(|namespace| format!(" in namespace {namespace}"));
        format!("{}{which}{}", kind.kind(), place.unwrap_or_default())
    }
}
