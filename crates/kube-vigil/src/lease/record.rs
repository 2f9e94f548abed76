//! What a candidate makes of a Lease. No I/O and no clock.
//!
//! The times in a Lease are never compared with ours. A holder counts as gone once its record has
//! stood still for its duration, by our own clock.

use std::time::Duration;

use jiff::Timestamp;
use kube_vigil_proto::version::precedes;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::clock::Instant;

/// A Lease as the server gave it. What we do not know is kept for the next write.
#[derive(Clone, Deserialize)]
pub(super) struct Record(pub(super) Value);

impl Record {
    /// A Lease that is yet to be created.
    pub(super) fn new(name: &str) -> Self {
        Self(
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}}),
        )
    }

    pub(super) fn holder(&self) -> Option<&str> {
        self.0["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty())
    }

    /// A field of the metadata, or nothing.
    pub(super) fn text(&self, field: &str) -> &str {
        self.0["metadata"][field].as_str().unwrap_or_default()
    }

    pub(super) fn is_stored(&self) -> bool {
        !self.text("resourceVersion").is_empty()
    }

    /// Takes the Lease, or renews it. `now` is the wall clock.
    pub(super) fn claimed(mut self, identity: &str, duration: Duration, now: Timestamp) -> Self {
        let now = format!("{now:.6}");
        if self.holder() != Some(identity) {
            let transitions = self.transitions().saturating_add(self.is_stored().into());
            self.set("leaseTransitions", transitions);
            self.set("holderIdentity", identity);
            self.set("acquireTime", &*now);
        }
        self.set("leaseDurationSeconds", duration.as_secs());
        self.set("renewTime", now);
        self
    }

    pub(super) fn released(mut self, now: Timestamp) -> Self {
        self.set("holderIdentity", "");
        self.set("leaseDurationSeconds", 1);
        self.set("renewTime", format!("{now:.6}"));
        self
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.0["spec"][field] = value.into();
    }

    fn transitions(&self) -> i32 {
        let count = self.0["spec"]["leaseTransitions"].as_i64();
        count.and_then(|count| count.try_into().ok()).unwrap_or(0)
    }

    fn duration(&self) -> Duration {
        let seconds = self.0["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0);
        Duration::from_secs(seconds.min(u32::MAX.into()))
    }

    /// False after a deletion, or a restore of etcd.
    fn follows(&self, older: &Self) -> bool {
        self.text("uid") == older.text("uid")
            && self.transitions() >= older.transitions()
            && !precedes(self.text("resourceVersion"), older.text("resourceVersion"))
    }
}

/// The last look at a Lease.
#[derive(Default)]
pub(super) struct Observation {
    /// There is none if the Lease does not exist.
    pub(super) record: Option<Record>,
    /// Until then, another candidate may be in its term.
    pub(super) taken_until: Option<Instant>,
}

impl Observation {
    pub(super) fn see(&mut self, new: Option<Record>, identity: &str, now: Instant) {
        let old = std::mem::replace(&mut self.record, new);
        let (old, new) = (old.as_ref(), self.record.as_ref());
        let is_rivals = |record: &&Record| record.holder().is_some_and(|holder| holder != identity);
        if old.map(|it| &it.0["spec"]) == new.map(|it| &it.0["spec"]) {
            return;
        }
        if let Some(rivals) = new.filter(is_rivals) {
            self.taken_until = Some(now + rivals.duration());
        } else if let Some(rivals) = old.filter(is_rivals) {
            // The holder knows nothing of a deletion or a restore, and its term goes on.
            let has_let_go = new.is_some_and(|new| new.follows(rivals));
            self.taken_until = (!has_let_go).then(|| now + rivals.duration());
        }
    }

    pub(super) fn is_free(&self, now: Instant) -> bool {
        self.taken_until.is_none_or(|until| until <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DURATION: Duration = Duration::from_secs(15);

    fn record(holder: &str, version: u32, transitions: u32) -> Option<Record> {
        let spec = json!({
            "holderIdentity": holder, "leaseDurationSeconds": 15, "leaseTransitions": transitions,
            "renewTime": format!("long ago, {version}"),
        });
        let metadata = json!({"uid": "u", "resourceVersion": version.to_string()});
        Some(Record(json!({"metadata": metadata, "spec": spec})))
    }

    /// The second from which the Lease is free, after a look each second.
    fn free_at(looks: Vec<Option<Record>>) -> u64 {
        let (start, mut observation) = (Instant::now(), Observation::default());
        let at = |second| start + Duration::from_secs(second);
        for (second, look) in (0..).zip(looks) {
            observation.see(look, "us", at(second));
        }
        (0..).find(|second| observation.is_free(at(*second))).unwrap()
    }

    #[test]
    fn a_holder_is_gone_a_whole_duration_after_we_last_saw_a_change() {
        assert_eq!(free_at(vec![record("them", 5, 0)]), 15);
        assert_eq!(
            free_at(vec![record("them", 5, 0), record("them", 6, 0), record("them", 6, 0)]),
            16
        );
    }

    #[test]
    fn a_lease_that_is_missing_released_or_ours_is_free() {
        for look in [None, record("", 5, 0), record("us", 5, 0)] {
            assert_eq!(free_at(vec![look]), 0);
        }
        assert_eq!(free_at(vec![record("them", 5, 2), record("", 6, 2)]), 0);
        assert_eq!(free_at(vec![record("them", 5, 2), record("us", 6, 3)]), 0);
    }

    #[test]
    fn a_deletion_or_a_restore_does_not_end_a_rivals_term() {
        for look in [None, record("", 4, 2), record("", 9, 1), record("us", 9, 1)] {
            assert_eq!(free_at(vec![record("them", 5, 2), look.clone(), look]), 16);
        }
    }

    #[test]
    fn a_takeover_counts_and_a_renewal_does_not() {
        let [then, now] = [1, 2].map(|second| jiff::Timestamp::from_second(second).unwrap());
        let created = Record::new("a").claimed("us", DURATION, then);
        assert_eq!(created.transitions(), 0);
        let taken = record("them", 5, 2).unwrap().claimed("us", DURATION, then);
        let expected = json!({
            "holderIdentity": "us", "leaseDurationSeconds": 15, "leaseTransitions": 3,
            "acquireTime": "1970-01-01T00:00:01.000000Z", "renewTime": "1970-01-01T00:00:02.000000Z",
        });
        assert_eq!(taken.claimed("us", DURATION, now).0["spec"], expected);
    }
}
