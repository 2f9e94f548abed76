//! When to look behind each object that is not ready, and when its trouble has lasted too long.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::causes::Cause;
use crate::Object;

/// A look takes up to five lists, and this lies between any two.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// Between two looks at one object lies a tenth of the time that it has been waited for, within these.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
const FIRST_LOOK: Duration = Duration::from_secs(1);

pub(super) struct Inquiry {
    stuck_after: Option<Duration>,
    /// By UID.
    cases: HashMap<String, Case>,
    not_before: Instant,
}

/// One generation of one object.
struct Case {
    version: String,
    generation: Option<i64>,
    opened_at: Instant,
    due: Instant,
    causes: Vec<Cause>,
    /// When each trouble was first and last seen.
    spells: HashMap<String, (Instant, Instant)>,
}

impl Inquiry {
    pub(super) fn new(stuck_after: Option<Duration>, now: Instant) -> Self {
        Self { stuck_after, cases: HashMap::new(), not_before: now }
    }

    /// Keeps a case for each of these objects and no other, and gives one that is due for a look.
    pub(super) fn review<K>(&mut self, unready: &[Object<K>], now: Instant) -> Option<Object<K>> {
        self.cases.retain(|uid, _| unready.iter().any(|object| object.uid() == uid));
        for object in unready {
            let case =
                self.cases.entry(object.uid().into()).or_insert_with(|| Case::new(object, now));
            if case.version != object.resource_version() {
                if case.generation != object.generation() {
                    *case = Case::new(object, now);
                }
                case.version = object.resource_version().into();
                case.due = case.due.min(now + INTERVAL.0);
            }
        }
        if now < self.not_before {
            return None;
        }
        let due = |object: &&Object<K>| self.cases[object.uid()].due;
        unready.iter().min_by_key(due).filter(|it| due(it) <= now).cloned()
    }

    /// Takes in what a look at this state of an object found, which is `None` if the look failed.
    /// Tells whether the object is stuck.
    pub(super) fn record<K>(
        &mut self,
        object: &Object<K>,
        causes: Option<Vec<Cause>>,
        now: Instant,
    ) -> bool {
        self.not_before = now + BETWEEN_LOOKS;
        let case = self.cases.entry(object.uid().into()).or_insert_with(|| Case::new(object, now));
        case.due = now + ((now - case.opened_at) / 10).clamp(INTERVAL.0, INTERVAL.1);
        match causes {
            Some(causes) if case.generation == object.generation() => case.causes = causes,
            _ => return false,
        }
        let Some(limit) = self.stuck_after else { return false };
        for name in case.causes.iter().filter_map(|cause| cause.stuck_as.clone()) {
            case.spells.entry(name).or_insert((now, now)).1 = now;
        }
        // A container in a crash loop runs now and then, and that does not end its spell.
        case.spells.retain(|_, (_, last)| now - *last <= limit / 2);
        for (first, _) in case.spells.values() {
            let ends_at = (*first + limit).max(now + FIRST_LOOK);
            case.due = case.due.min(now + (limit / 4).max(FIRST_LOOK)).min(ends_at);
        }
        case.spells.values().any(|(first, last)| *last == now && *first + limit <= now)
    }

    pub(super) fn causes(&self, uid: &str) -> &[Cause] {
        self.cases.get(uid).map_or(&[], |case| &case.causes)
    }
}

impl Case {
    fn new<K>(object: &Object<K>, now: Instant) -> Self {
        Self {
            version: object.resource_version().into(),
            generation: object.generation(),
            opened_at: now,
            due: now + FIRST_LOOK,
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
        let (mut inquiry, mut looks) = (Inquiry::new(Some(Duration::from_secs(60)), start), 0);
        for second in 0..3600 {
            let (now, generation) = (start + Duration::from_secs(second), generation_at(second));
            let id = ObjectId(Identity::new("", "web", "uid", &generation.to_string()));
            let json = json!({"metadata": {"generation": generation}}).to_string();
            let Some(object) = inquiry.review(&[Object::<()>::from_json(id, json.into())], now)
            else {
                continue;
            };
            let causes = trouble_at(second)
                .map(|name| Cause { stuck_as: Some(name.into()), ..Cause::default() });
            looks += 1;
            if inquiry.record(&object, Some(Vec::from_iter(causes)), now) {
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
