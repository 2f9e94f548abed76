//! When to diagnose each object that is not ready, by listing its pods and events, and when the
//! trouble that this finds has lasted too long. No I/O and no clock.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::causes::Cause;
use crate::Object;

/// A diagnosis takes up to five lists, so the server gets this pause after each.
const LEAST_GAP: Duration = Duration::from_millis(500);
/// An object is diagnosed again after a tenth of the time that it has been waited for, within these.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
const FIRST_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Diagnostics {
    stuck_after: Option<Duration>,
    /// By UID.
    by_uid: HashMap<String, Diagnosis>,
    not_before: Instant,
}

/// One generation of one object.
struct Diagnosis {
    version: String,
    generation: Option<i64>,
    opened_at: Instant,
    due: Instant,
    causes: Vec<Cause>,
    /// When each trouble was first and last seen.
    spells: HashMap<String, (Instant, Instant)>,
}

impl Diagnostics {
    pub(super) fn new(stuck_after: Option<Duration>, now: Instant) -> Self {
        Self { stuck_after, by_uid: HashMap::new(), not_before: now }
    }

    /// Forgets all objects but these, and gives one that is due for a diagnosis.
    pub(super) fn review<K>(&mut self, unready: &[Object<K>], now: Instant) -> Option<Object<K>> {
        self.by_uid.retain(|uid, _| unready.iter().any(|object| object.uid() == uid));
        for object in unready {
            let diagnosis = self
                .by_uid
                .entry(object.uid().into())
                .or_insert_with(|| Diagnosis::new(object, now));
            if diagnosis.version != object.resource_version() {
                if diagnosis.generation != object.generation() {
                    *diagnosis = Diagnosis::new(object, now);
                }
                diagnosis.version = object.resource_version().into();
                diagnosis.due = diagnosis.due.min(now + INTERVAL.0);
            }
        }
        if now < self.not_before {
            return None;
        }
        let due = |object: &&Object<K>| self.by_uid[object.uid()].due;
        unready.iter().min_by_key(due).filter(|it| due(it) <= now).cloned()
    }

    /// Takes in the causes that were found for this state of an object, unless the lists failed.
    /// Tells whether the object is stuck.
    pub(super) fn record<K>(
        &mut self,
        object: &Object<K>,
        causes: Option<Vec<Cause>>,
        now: Instant,
    ) -> bool {
        self.not_before = now + LEAST_GAP;
        let diagnosis =
            self.by_uid.entry(object.uid().into()).or_insert_with(|| Diagnosis::new(object, now));
        diagnosis.due = now + ((now - diagnosis.opened_at) / 10).clamp(INTERVAL.0, INTERVAL.1);
        match causes {
            Some(causes) if diagnosis.generation == object.generation() => {
                diagnosis.causes = causes
            }
            _ => return false,
        }
        let Some(limit) = self.stuck_after else { return false };
        for name in diagnosis.causes.iter().filter_map(|cause| cause.stuck_as.clone()) {
            diagnosis.spells.entry(name).or_insert((now, now)).1 = now;
        }
        // A container in a crash loop runs now and then, and that does not end its spell.
        diagnosis.spells.retain(|_, (_, last)| now - *last <= limit / 2);
        for (first, _) in diagnosis.spells.values() {
            let ends_at = (*first + limit).max(now + FIRST_DELAY);
            diagnosis.due = diagnosis.due.min(now + (limit / 4).max(FIRST_DELAY)).min(ends_at);
        }
        diagnosis.spells.values().any(|(first, last)| *last == now && *first + limit <= now)
    }

    pub(super) fn causes(&self, uid: &str) -> &[Cause] {
        self.by_uid.get(uid).map_or(&[], |diagnosis| &diagnosis.causes)
    }
}

impl Diagnosis {
    fn new<K>(object: &Object<K>, now: Instant) -> Self {
        Self {
            version: object.resource_version().into(),
            generation: object.generation(),
            opened_at: now,
            due: now + FIRST_DELAY,
            causes: Vec::new(),
            spells: HashMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use kube_vigil_proto::Identity;
    use serde_json::json;

    use super::*;
    use crate::ObjectId;

    /// The second at which it counts as stuck, and the looks until then or within an hour.
    fn run(
        generation_at: impl Fn(u64) -> u64,
        trouble_at: impl Fn(u64) -> Option<&'static str>,
    ) -> (Option<u64>, u32) {
        let start = Instant::now();
        let (mut diagnostics, mut looks) =
            (Diagnostics::new(Some(Duration::from_secs(60)), start), 0);
        for second in 0..3600 {
            let (now, generation) = (start + Duration::from_secs(second), generation_at(second));
            let id = ObjectId(Identity::new("", "web", "uid", &generation.to_string()));
            let json = json!({"metadata": {"generation": generation}}).to_string();
            let Some(object) = diagnostics.review(&[Object::<()>::from_json(id, json.into())], now)
            else {
                continue;
            };
            let causes = trouble_at(second)
                .map(|name| Cause { stuck_as: Some(name.into()), ..Cause::default() });
            looks += 1;
            if diagnostics.record(&object, Some(Vec::from_iter(causes)), now) {
                return (Some(second), looks);
            }
        }
        (None, looks)
    }

    #[test]
    fn trouble_that_lasts_is_stuck_also_with_brief_breaks() {
        assert_eq!(run(|_| 1, |_| Some("a")).0, Some(61));
        assert_eq!(run(|_| 1, |second| (second % 20 < 15).then_some("a")).0, Some(61));
    }

    #[test]
    fn trouble_that_passes_or_moves_on_is_not() {
        assert_eq!(run(|_| 1, |second| (second % 300 < 50).then_some("a")).0, None);
        assert_eq!(run(|_| 1, |second| ["a", "b", "c"].get(second as usize / 50).copied()).0, None);
    }

    #[test]
    fn a_new_spec_gets_its_own_time() {
        assert_eq!(run(|second| 1 + u64::from(second >= 50), |_| Some("a")).0, Some(111));
    }

    #[test]
    fn a_long_wait_looks_twice_a_minute() {
        assert!(run(|_| 1, |_| None).1 < 160);
    }
}
