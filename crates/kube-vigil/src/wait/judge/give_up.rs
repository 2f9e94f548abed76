//! Ends a wait for what has lasted too long. The caller keeps the time.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use super::{Judge, key};
use crate::{
    Error, ErrorKind, Object, Result,
    wait::{Standing, limits::Limits, verdict::Finding},
};

impl<K> Judge<K> {
    pub(in crate::wait) fn findings(&self) -> impl Iterator<Item = (&Object<K>, &Finding)> {
        self.views.iter().flat_map(|view| view.unmet.values()).map(|it| (&it.object, &it.finding))
    }

    /// How long the wait may stay as it is, and a number that changes when it does not.
    pub(in crate::wait) fn standstill(&self, limits: &Limits) -> Option<(Duration, u64)> {
        let (mut state, mut longest) = (DefaultHasher::new(), None);
        self.counts().hash(&mut state);
        for (object, finding) in self.findings() {
            (object.uid(), object.generation(), finding).hash(&mut state);
            longest = longest.max(Some(limits.with_standstill(finding)?));
        }
        // An object that a file names should be there, and any other may come when it will.
        for view in self.views.iter().filter(|view| !view.absent.is_empty()) {
            if view.expected.is_empty() {
                return None;
            }
            longest = longest.max(Some(limits.neglect?));
        }
        if self.is_whole() { Some((longest?, state.finish())) } else { None }
    }

    /// It blames an object that needs someone to act, if there is one.
    pub(in crate::wait) fn give_up_at_standstill(&mut self, limit: Duration) -> Result<()> {
        if let Some((view, name)) = self.views.iter().find_map(|it| Some((it, it.absent.first()?)))
        {
            let (subject, why) = (view.subject(Some(name)), view.why_absent(name));
            self.is_absence_to_blame = true;
            let message = format!("{subject} has been missing for {limit:?}: it {why}");
            return Err(Error::new(ErrorKind::WaitFailed, message));
        }
        let is_neglected = |finding: &Finding| {
            matches!(finding, Finding::Unattended(_) | Finding::OtherRevision(_))
        };
        match self.findings().min_by_key(|(_, finding)| !is_neglected(finding)) {
            Some((object, _)) => self.give_up_as_stuck(&object.clone(), limit),
            None => Ok(()),
        }
    }

    pub(in crate::wait) fn give_up_as_stuck(
        &mut self,
        object: &Object<K>,
        limit: Duration,
    ) -> Result<()> {
        self.give_up_on(object, Standing::Stuck, &format!("has been stuck for {limit:?}"))
    }

    /// Ends the wait, unless the object has become ready meanwhile.
    pub(in crate::wait) fn give_up_on(
        &mut self,
        object: &Object<K>,
        standing: Standing,
        what: &str,
    ) -> Result<()> {
        let key = key(object.id());
        let Some((view, unmet)) = self.views.iter().find_map(|it| Some((it, it.unmet.get(&key)?)))
        else {
            return Ok(());
        };
        let error = view.failure(object.id(), &format!("{what}: {}", unmet.finding.reason()));
        self.culprit = Some((unmet.object.clone(), standing));
        Err(error)
    }
}
