//! Decides a wait from what its watches deliver. No I/O and no clock.

mod give_up;
mod report;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::Value;

use super::{
    Condition,
    condition::Reading,
    progress::Standing,
    revision::Revision,
    rules::Rules,
    status,
    verdict::{Finding, Question},
};
use crate::{
    Error, ErrorKind, Object, ObjectId, Result, error::invalid, object::decode_json,
    selection::Collection,
};

const ENTRIES: usize = 100;

#[derive(Debug)]
pub(crate) struct Goal {
    pub(crate) all_of: Vec<Condition>,
    pub(super) fail_on: Vec<Condition>,
    /// `None` for all objects.
    pub(super) at_least: Option<usize>,
    pub(super) check_generation: bool,
    pub(super) rules: Rules,
}

/// The objects that files name. If there are any, no others count.
pub(crate) type Names = BTreeMap<String, Expected>;

#[derive(Clone, Debug)]
pub(crate) struct Expected {
    /// It counts only while it exists.
    pub(crate) is_optional: bool,
    /// The cluster deletes it some time after it has ended.
    pub(crate) is_cleaned_up: bool,
    /// It counts only as this revision.
    pub(crate) revision: Option<Revision>,
}

/// A question, and the UID of the object unless one answer does for the whole kind.
pub(super) type Topic = (Question, Option<String>);

pub(super) struct Judge<K> {
    pub(super) goal: Goal,
    views: Vec<View<K>>,
    /// The object that has ended the wait.
    pub(super) culprit: Option<(Object<K>, Standing)>,
    /// It was ended by the first of the objects that do not exist.
    is_absence_to_blame: bool,
}

/// What one watch has shown.
struct View<K> {
    collection: Collection,
    expected: Names,
    answers: HashMap<Topic, Finding>,
    /// The names that must come to exist, and have not been seen.
    absent: BTreeSet<String>,
    /// False until the first list has ended, and during any later one.
    whole: bool,
    synced: bool,
    /// etcd has gone back, and the view has not been current since.
    is_suspect: bool,
    /// Those that count as met and are gone.
    departed: BTreeSet<ObjectRef>,
    /// The last of a selector's matches to go without having met the condition, and how it stood.
    last_lost: Option<(ObjectId, String)>,
    met: BTreeMap<ObjectRef, Object<K>>,
    unmet: BTreeMap<ObjectRef, Unmet<K>>,
}

struct Unmet<K> {
    object: Object<K>,
    finding: Finding,
    /// What the finding depends on.
    topic: Option<Topic>,
}

/// Namespace, name and UID.
type ObjectRef = (Option<String>, String, String);

impl Goal {
    pub(crate) fn is_deletion(&self) -> bool {
        self.all_of.iter().any(Condition::is_deleted)
    }

    pub(crate) fn is_readiness(&self) -> bool {
        self.all_of.iter().any(Condition::is_ready)
    }

    fn reading(&self, is_for_failure: bool) -> Reading<'_> {
        Reading { rules: &self.rules, check_generation: self.check_generation, is_for_failure }
    }
}

impl<K> Judge<K> {
    /// Each collection comes with the names that count in it, if not all do.
    pub(super) fn new(goal: Goal, collections: Vec<(Collection, Names)>) -> Result<Self> {
        goal.all_of.iter().chain(&goal.fail_on).try_for_each(Condition::check)?;
        if goal.is_deletion() && !goal.all_of.iter().all(Condition::is_deleted) {
            return Err(invalid("an object cannot both be deleted and meet another condition"));
        }
        let views: Vec<_> = collections.into_iter().map(View::new).collect();
        let is_countable = |view: &View<K>| {
            let Collection { namespace, kind, .. } = &view.collection;
            view.is_named() && namespace.is_some() == kind.is_namespaced()
        };
        let named = views.iter().map(|view| view.expected.len().max(view.absent.len())).sum();
        match goal.at_least {
            Some(0) => Err(invalid("the least number of objects must be 1 or more")),
            Some(least) if least > named && views.iter().all(is_countable) => Err(invalid(
                format!("{least} objects must meet the condition, but only {named} named"),
            )),
            _ => Ok(Self { goal, views, culprit: None, is_absence_to_blame: false }),
        }
    }

    pub(super) fn set_whole(&mut self, view: usize, whole: bool) {
        self.views[view].whole = whole;
        self.views[view].synced |= whole;
    }

    /// etcd has gone back, so what has happened to the view's objects may never have.
    pub(super) fn distrust(&mut self, view: usize) {
        let view = &mut self.views[view];
        (view.is_suspect, view.last_lost) = (true, None);
        for key in std::mem::take(&mut view.departed) {
            view.forget(&key);
        }
    }

    pub(super) fn trust(&mut self, view: usize) {
        self.views[view].is_suspect = false;
    }

    pub(super) fn is_whole(&self) -> bool {
        self.views.iter().all(|view| view.whole)
    }

    /// Takes in a state of an object. A failure needs no whole view: one object proves it.
    pub(super) fn observe(&mut self, view: usize, object: Object<K>) -> Result<()> {
        let (view, key) = (&mut self.views[view], key(object.id()));
        // Waiting for a deletion is about those that were there, not their successors.
        let is_successor = self.goal.is_deletion()
            && view.synced
            && !view.is_suspect
            && !view.unmet.contains_key(&key)
            && !view.departed.contains(&key);
        if is_successor || !view.counts(object.id()) {
            return Ok(());
        }
        view.departed.remove(&key);
        view.absent.remove(object.name());
        view.met.remove(&key);
        view.unmet.remove(&key);
        let (finding, topic) = view.judge(&self.goal, &object)?;
        match &finding {
            Finding::Holds => drop(view.met.insert(key, object)),
            Finding::OtherRevision(_) if view.is_optional(object.name()) => {}
            Finding::Failed(what) => {
                let error = view.failure(object.id(), what);
                self.culprit = Some((object.clone(), Standing::Failed));
                view.unmet.insert(key, Unmet { object, finding, topic });
                return Err(error);
            }
            _ => drop(view.unmet.insert(key, Unmet { object, finding, topic })),
        }
        Ok(())
    }

    /// The topics that unmet objects depend on, each with its view and its object.
    pub(super) fn topics(&self) -> impl Iterator<Item = (usize, &Topic, &Object<K>)> {
        self.views.iter().enumerate().flat_map(|(index, view)| {
            view.unmet.values().filter_map(move |it| Some((index, it.topic.as_ref()?, &it.object)))
        })
    }

    pub(super) fn take_answer(&mut self, view: usize, topic: Topic, answer: Finding) -> Result<()> {
        let concerned = self.topics().filter(|it| (it.0, it.1) == (view, &topic));
        let concerned: Vec<_> = concerned.map(|it| it.2.clone()).collect();
        self.views[view].answers.insert(topic, answer);
        concerned.into_iter().try_for_each(|object| self.observe(view, object))
    }

    /// Takes in that an object is gone. Its last state, if known, must have been observed.
    pub(super) fn remove(&mut self, view: usize, id: &ObjectId) -> Result<()> {
        let (view, key) = (&mut self.views[view], key(id));
        if !view.counts(id) {
            return Ok(());
        }
        let (is_named, is_met) = (view.is_named(), view.met.contains_key(&key));
        // A Job's work is done for good, and a Deployment that is gone serves nothing.
        let is_job = view.collection.kind.resource() == "jobs.batch";
        let must_stay = self.goal.is_readiness() && !is_job;
        let must_finish = self.goal.is_readiness() && is_job && self.goal.at_least.is_none();
        // An old Job must be deleted before the file's can be made.
        let is_other_revision =
            view.unmet.get(&key).is_some_and(|it| matches!(it.finding, Finding::OtherRevision(_)));
        let what = match view.unmet.get(&key) {
            _ if view.is_suspect || is_other_revision || is_met && view.is_optional(id.name()) => {
                view.forget(&key);
                return Ok(());
            }
            _ if self.goal.fail_on.iter().any(Condition::is_deleted) => "was deleted".into(),
            Some(_) if self.goal.is_deletion() => {
                view.departed.insert(key.clone());
                view.met.extend(view.unmet.remove(&key).map(|gone| (key, gone.object)));
                return Ok(());
            }
            Some(Unmet { object, finding, .. }) => {
                let why = status::explanation(&object.view()?, None);
                let how = format!("first ({}){}", finding.reason(), after_colon(why));
                if !is_named && !must_finish {
                    view.last_lost =
                        Some((id.clone(), format!("was deleted or left the selector {how}")));
                    view.forget(&key);
                    return Ok(());
                }
                format!("was deleted {how}")
            }
            None if is_named && is_met && must_stay => "was deleted after it was ready".into(),
            // A named object that had met the condition has done its part.
            _ if is_named => {
                view.departed.insert(key);
                return Ok(());
            }
            _ => {
                view.forget(&key);
                return Ok(());
            }
        };
        let error = view.failure(id, &what);
        if let Some(object) = view.met.remove(&key).or(view.unmet.remove(&key).map(|it| it.object))
        {
            self.culprit = Some((object.clone(), Standing::Failed));
            view.unmet.insert(key, Unmet { object, finding: Finding::Failed(what), topic: None });
        }
        Err(error)
    }

    pub(super) fn is_met(&self) -> bool {
        let (met, unmet, absent) = self.counts();
        self.is_whole()
            && match self.goal.at_least {
                _ if self.goal.is_deletion() && unmet == 0 => true,
                Some(least) => met + absent >= least && self.count_distinct() >= least,
                None => {
                    let is_all_named = self.views.iter().all(View::is_named);
                    (met > 0 || is_all_named) && unmet == 0 && absent == 0
                }
            }
    }

    /// Queries may overlap, and an object that several of them show counts once.
    fn count_distinct(&self) -> usize {
        let met: BTreeSet<_> = self.views.iter().flat_map(|view| view.met.keys()).collect();
        let absent = self.views.iter().flat_map(|View { collection: it, absent, .. }| {
            absent.iter().map(|name| (it.kind.resource(), &it.namespace, name))
        });
        met.len() + if self.goal.is_deletion() { BTreeSet::from_iter(absent).len() } else { 0 }
    }

    pub(super) fn into_met(self) -> Vec<Object<K>> {
        let (met, mut seen) = (self.views.into_iter().flat_map(|it| it.met), BTreeSet::new());
        met.filter(|(key, _)| key.2.is_empty() || seen.insert(key.clone())).map(|it| it.1).collect()
    }

    /// The first of the objects whose pods or events may say why they are not met.
    pub(super) fn unmet(&self) -> Vec<Object<K>> {
        let unmet = self.findings().filter(|(_, it)| !matches!(it, Finding::OtherRevision(_)));
        unmet.take(ENTRIES).map(|(object, _)| object.clone()).collect()
    }

    /// How many are met, unmet and absent.
    fn counts(&self) -> (usize, usize, usize) {
        let sum = |count: fn(&View<K>) -> usize| self.views.iter().map(count).sum();
        (sum(|view| view.met.len()), sum(|view| view.unmet.len()), sum(|view| view.absent.len()))
    }
}

impl<K> View<K> {
    fn new((collection, expected): (Collection, Names)) -> Self {
        let required = expected.iter().filter(|(_, it)| !it.is_optional).map(|(name, _)| name);
        let absent = if expected.is_empty() {
            collection.name.iter().cloned().collect()
        } else {
            required.cloned().collect()
        };
        Self {
            collection,
            expected,
            absent,
            answers: HashMap::new(),
            whole: false,
            synced: false,
            is_suspect: false,
            departed: BTreeSet::new(),
            last_lost: None,
            met: BTreeMap::new(),
            unmet: BTreeMap::new(),
        }
    }

    /// `Failed` ends the wait, and has all the words for that.
    fn judge(&self, goal: &Goal, object: &Object<K>) -> Result<(Finding, Option<Topic>)> {
        let json = object.json();
        let value: Value = decode_json(&json)?;
        let revision = self.expected.get(object.name()).and_then(|it| it.revision.as_ref());
        if let Some(path) = revision.and_then(|revision| revision.difference(&value)) {
            let reason = format!("it is not the one in the file: {path} differs");
            return Ok((Finding::OtherRevision(reason), None));
        }
        for condition in &goal.fail_on {
            if condition.judge(&json, &value, goal.reading(true))? == Finding::Holds {
                let why = status::explanation(&value, condition.entry(&value));
                let what = format!("failed ({condition}){}", after_colon(why));
                return Ok((Finding::Failed(what), None));
            }
        }
        let (mut unmet, mut topic) = (None, None);
        for condition in &goal.all_of {
            let mut finding = condition.judge(&json, &value, goal.reading(false))?;
            if let Finding::Open(question) = finding {
                let uid = (question != Question::Status).then(|| object.uid().to_owned());
                finding =
                    self.answers.get(topic.insert((question, uid))).cloned().unwrap_or(finding);
            }
            match finding {
                Finding::Holds => {}
                // Where some objects are enough, others may yet do.
                Finding::Failed(why) | Finding::Failing(why) if goal.at_least.is_some() => {
                    unmet.get_or_insert(Finding::Unmet(why));
                }
                Finding::Failed(why) => {
                    return Ok((Finding::Failed(format!("failed: {why}")), None));
                }
                // Only `ready` can tell that an object is stuck.
                finding if condition.is_ready() => unmet = Some(finding),
                finding => drop(unmet.get_or_insert(finding)),
            }
        }
        Ok((unmet.unwrap_or(Finding::Holds), topic))
    }

    /// As if the object had never been seen.
    fn forget(&mut self, key: &ObjectRef) {
        self.met.remove(key);
        self.unmet.remove(key);
        let name = &key.1;
        if self.is_named()
            && !self.is_optional(name)
            && !self.met.keys().chain(self.unmet.keys()).any(|it| it.1 == *name)
        {
            self.absent.insert(name.clone());
        }
    }

    fn is_named(&self) -> bool {
        !self.expected.is_empty() || self.collection.name.is_some()
    }

    fn is_optional(&self, name: &str) -> bool {
        self.expected.get(name).is_some_and(|it| it.is_optional)
    }

    fn counts(&self, id: &ObjectId) -> bool {
        self.expected.contains_key(id.name())
            || self.expected.is_empty()
                && self.collection.name.as_ref().is_none_or(|it| it == id.name())
    }

    fn label(&self, id: &ObjectId) -> String {
        format!("{} {id}", self.collection.kind.kind())
    }

    fn failure(&self, id: &ObjectId, what: &str) -> Error {
        Error::new(ErrorKind::WaitFailed, format!("{} {what}", self.label(id)))
    }
}

fn after_colon(why: Option<String>) -> String {
    why.map(|why| format!(": {why}")).unwrap_or_default()
}

fn key(id: &ObjectId) -> ObjectRef {
    (id.namespace().map(Into::into), id.name().into(), id.uid().into())
}
