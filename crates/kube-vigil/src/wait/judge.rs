//! Decides a wait from what its watches deliver. No I/O and no clock.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Condition, Progress, condition::Finding, status};
use crate::{
    Error, ErrorKind, Object, ObjectId, Result, error::invalid, object::decode_json,
    selection::Collection,
};

#[derive(Debug)]
pub(super) struct Goal {
    pub(super) all_of: Vec<Condition>,
    pub(super) fail_on: Vec<Condition>,
    /// `None` for all objects.
    pub(super) at_least: Option<usize>,
    pub(super) check_generation: bool,
}

pub(super) struct Judge<K> {
    goal: Goal,
    views: Vec<View<K>>,
}

/// What one watch has shown.
struct View<K> {
    collection: Collection,
    /// False until the first list has ended, and during any later one.
    whole: bool,
    synced: bool,
    met: BTreeMap<Key, Object<K>>,
    /// With the reason in words.
    unmet: BTreeMap<Key, (Object<K>, String)>,
}

/// Namespace, name and UID.
type Key = (Option<String>, String, String);

impl Goal {
    fn is_deletion(&self) -> bool {
        self.all_of.iter().any(Condition::is_deleted)
    }
}

impl<K> Judge<K> {
    pub(super) fn new(goal: Goal, collections: Vec<Collection>) -> Result<Self> {
        goal.all_of.iter().chain(&goal.fail_on).try_for_each(Condition::check)?;
        if goal.is_deletion() && !goal.all_of.iter().all(Condition::is_deleted) {
            return Err(invalid("an object cannot both be deleted and meet another condition"));
        }
        let is_single =
            |c: &Collection| c.name.is_some() && c.namespace.is_some() == c.kind.is_namespaced();
        match goal.at_least {
            Some(0) => return Err(invalid("the least number of objects must be 1 or more")),
            Some(least) if least > collections.len() && collections.iter().all(is_single) => {
                let named = collections.len();
                return Err(invalid(format!(
                    "{least} objects must meet the condition, but only {named} named"
                )));
            }
            _ => {}
        }
        let view = |collection| View {
            collection,
            whole: false,
            synced: false,
            met: BTreeMap::new(),
            unmet: BTreeMap::new(),
        };
        Ok(Self { goal, views: collections.into_iter().map(view).collect() })
    }

    pub(super) fn set_whole(&mut self, view: usize, whole: bool) {
        self.views[view].whole = whole;
        self.views[view].synced |= whole;
    }

    pub(super) fn is_whole(&self) -> bool {
        self.views.iter().all(|view| view.whole)
    }

    /// Takes in a state of an object. A failure needs no whole view: one object proves it.
    pub(super) fn observe(&mut self, view: usize, object: Object<K>) -> Result<()> {
        let (view, key) = (&mut self.views[view], key(object.id()));
        // Waiting for a deletion is about those that were there, not their successors.
        if self.goal.is_deletion() && view.synced && !view.unmet.contains_key(&key) {
            return Ok(());
        }
        let json = object.json();
        let value: Value = decode_json(&json)?;
        let judge =
            |condition: &Condition| condition.judge(&json, &value, self.goal.check_generation);

        let mut unmet = None;
        for condition in &self.goal.fail_on {
            if let Finding::Holds = judge(condition)? {
                let why = status::explanation(&value, condition.entry(&value));
                return Err(view.failure(object.id(), &format!("failed ({condition})"), why));
            }
        }
        for condition in &self.goal.all_of {
            if let Finding::Unmet(reason) = judge(condition)? {
                unmet.get_or_insert(reason);
            }
        }
        view.met.remove(&key);
        view.unmet.remove(&key);
        match unmet {
            Some(reason) => drop(view.unmet.insert(key, (object, reason))),
            None => drop(view.met.insert(key, object)),
        }
        Ok(())
    }

    /// Takes in that an object is gone. Its last state, if known, must have been observed.
    pub(super) fn remove(&mut self, view: usize, id: &ObjectId) -> Result<()> {
        let (view, key) = (&mut self.views[view], key(id));
        if self.goal.fail_on.iter().any(Condition::is_deleted) {
            return Err(view.failure(id, "was deleted", None));
        }
        let named = view.collection.name.is_some();
        match view.unmet.remove(&key) {
            Some((object, _)) if self.goal.is_deletion() => drop(view.met.insert(key, object)),
            Some((object, reason)) if named => {
                let why = status::explanation(&object.view()?, None);
                return Err(view.failure(id, &format!("was deleted first ({reason})"), why));
            }
            // A named object that had met the condition has done its part.
            _ if named => {}
            _ => drop(view.met.remove(&key)),
        }
        Ok(())
    }

    pub(super) fn is_met(&self) -> bool {
        let (met, unmet) = self.counts();
        self.is_whole()
            && match self.goal.at_least {
                _ if self.goal.is_deletion() && unmet == 0 => true,
                Some(least) if self.goal.is_deletion() => met + self.absent().count() >= least,
                Some(least) => met >= least,
                None => met > 0 && unmet == 0 && self.absent().next().is_none(),
            }
    }

    pub(super) fn into_met(self) -> Vec<Object<K>> {
        self.views.into_iter().flat_map(|view| view.met.into_values()).collect()
    }

    /// Names at most `most` of the things that are unmet.
    pub(super) fn progress(&self, most: usize) -> Progress {
        let (met, unmet) = self.counts();
        let awaited = self.absent().filter(|_| !self.goal.is_deletion());
        let absent: Vec<_> =
            awaited.map(|view| format!("{} does not exist yet", view.subject())).collect();
        let total = met + unmet + absent.len();
        let blockers = self.views.iter().flat_map(|view| {
            view.unmet
                .values()
                .map(|(object, reason)| format!("{}: {reason}", view.label(object.id())))
        });

        let mut parts = Vec::new();
        if !self.views.iter().all(|view| view.synced) {
            parts.push("the first list is not complete yet".into());
        } else if total == 0 {
            parts.extend(self.views.iter().map(|view| format!("no {} yet", view.subject())));
        } else {
            match self.goal.at_least {
                Some(least) => parts.push(format!("{met} met, {least} needed")),
                None if total > 1 => parts.push(format!("{met} of {total} met")),
                None => {}
            }
            parts.extend(absent.into_iter().chain(blockers).take(most));
            parts.extend((total - met > most).then(|| format!("and {} more", total - met - most)));
        }
        Progress { met, unmet, summary: parts.join("; ") }
    }

    fn counts(&self) -> (usize, usize) {
        self.views
            .iter()
            .fold((0, 0), |(met, unmet), view| (met + view.met.len(), unmet + view.unmet.len()))
    }

    /// Named objects that have not been seen.
    fn absent(&self) -> impl Iterator<Item = &View<K>> {
        let named = self.views.iter().filter(|view| view.collection.name.is_some());
        named.filter(|view| view.met.is_empty() && view.unmet.is_empty())
    }
}

impl<K> View<K> {
    fn label(&self, id: &ObjectId) -> String {
        format!("{} {id}", self.collection.kind.kind())
    }

    /// Such as `Pod matching app=web in namespace shop`.
    fn subject(&self) -> String {
        let Collection { kind, namespace, name, label_selector, field_selector, .. } =
            &self.collection;
        let selectors = format!("{label_selector},{field_selector}");
        let which = match (name, selectors.trim_matches(',')) {
            (Some(name), _) => format!(" {name}"),
            (None, "") => String::new(),
            (None, selectors) => format!(" matching {selectors}"),
        };
        let place = namespace.as_ref().map(|namespace| format!(" in namespace {namespace}"));
        format!("{}{which}{}", kind.kind(), place.unwrap_or_default())
    }

    fn failure(&self, id: &ObjectId, what: &str, why: Option<String>) -> Error {
        let why = why.map(|why| format!(": {why}")).unwrap_or_default();
        Error::new(ErrorKind::WaitFailed, format!("{} {what}{why}", self.label(id)))
    }
}

fn key(id: &ObjectId) -> Key {
    (id.namespace().map(Into::into), id.name().into(), id.uid().into())
}
