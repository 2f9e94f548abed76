use anyhow::{Result, bail, ensure};
use serde_json::Value;
use std::collections::BTreeMap;

/// The UID and resourceVersion of each name.
pub type State = BTreeMap<String, (String, String)>;

/// Replays the events of one collection in one namespace, and checks that they are exact.
///
/// Compare [`Replay::state`] with [`Admin::state`](crate::Admin::state) to see that they converge.
#[derive(Clone, Debug, Default)]
pub struct Replay {
    state: State,
    /// The highest version of each name, deleted ones included.
    newest: BTreeMap<String, u128>,
    rollback: bool,
    events: usize,
}

impl Replay {
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets versions go backwards from now on, as they do after an etcd restore.
    pub fn allow_rollback(&mut self) {
        self.rollback = true;
    }

    /// Applies an `ADDED`, `MODIFIED` or `DELETED` event, and panics if it is not exact.
    #[track_caller]
    pub fn apply(&mut self, kind: &str, name: &str, uid: &str, version: &str) {
        self.try_apply(kind, name, uid, version).expect("an exact event");
    }

    /// Like [`Replay::apply`], for an event in the form that the API sends.
    #[track_caller]
    pub fn apply_json(&mut self, event: &Value) {
        self.try_apply_json(event).expect("an exact event");
    }

    pub fn try_apply_json(&mut self, event: &Value) -> Result<()> {
        let [name, uid, version] = identify(&event["object"]);
        self.try_apply(event["type"].as_str().unwrap_or_default(), name, uid, version)
    }

    /// Applies an event even if it is not exact, and then says what was wrong with it.
    pub fn try_apply(&mut self, kind: &str, name: &str, uid: &str, version: &str) -> Result<()> {
        ensure!(!name.is_empty() && !uid.is_empty(), "{kind} without a name or UID");
        let known = match kind {
            "ADDED" | "MODIFIED" => {
                self.state.insert(name.to_owned(), (uid.to_owned(), version.to_owned()))
            }
            // The late deletion of a predecessor is inexact, but leaves the object that replaced it.
            "DELETED" if self.state.get(name).is_some_and(|(known, _)| known != uid) => {
                self.state.get(name).cloned()
            }
            "DELETED" => self.state.remove(name),
            _ => bail!("unknown event type {kind:?}"),
        };
        self.events += 1;
        let Ok(number) = version.parse::<u128>() else {
            bail!("{kind} {name} has the version {version:?}")
        };
        let newest = self.newest.entry(name.to_owned()).or_default();
        // An inferred deletion carries the last version that was seen.
        let in_order = number > *newest || (kind == "DELETED" && number == *newest);
        *newest = number.max(*newest);
        match (kind, known) {
            ("ADDED", None) => {}
            ("ADDED", Some(_)) => bail!("ADDED {name} at {version}, which was known"),
            (_, None) => bail!("{kind} {name} at {version}, which was unknown"),
            (_, Some((old, _))) if old != uid => {
                bail!("{kind} {name} at {version} changed its UID without a deletion")
            }
            ("MODIFIED", Some((_, old))) if old == version => {
                bail!("MODIFIED {name} at {version} came twice")
            }
            _ => {}
        }
        ensure!(in_order || self.rollback, "{kind} {name} at {version} came after {newest}");
        Ok(())
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The number of events applied.
    pub fn events(&self) -> usize {
        self.events
    }
}

pub(crate) fn identify(object: &Value) -> [&str; 3] {
    ["name", "uid", "resourceVersion"]
        .map(|field| object["metadata"][field].as_str().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started() -> Replay {
        let mut replay = Replay::new();
        replay.apply("ADDED", "a", "u1", "9");
        replay.apply("MODIFIED", "a", "u1", "10");
        replay
    }

    #[test]
    fn a_recreation_is_exact() {
        let mut replay = started();
        replay.apply("DELETED", "a", "u1", "10");
        assert!(replay.clone().try_apply("ADDED", "a", "u1", "10").is_err());
        replay.apply("ADDED", "a", "u2", "12");
        assert_eq!(replay.state(), &State::from([("a".into(), ("u2".into(), "12".into()))]));
    }

    #[test]
    fn each_kind_of_inexact_event_is_named() {
        for ([kind, name, uid, version], complaint) in [
            (["ADDED", "a", "u1", "11"], "was known"),
            (["MODIFIED", "a", "u1", "10"], "twice"),
            (["MODIFIED", "a", "u1", "9"], "came after 10"),
            (["MODIFIED", "a", "u2", "11"], "UID"),
            (["DELETED", "a", "u2", "11"], "UID"),
            (["MODIFIED", "b", "u3", "11"], "unknown"),
            (["DELETED", "b", "u3", "11"], "unknown"),
        ] {
            let error = started().try_apply(kind, name, uid, version).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn deleting_another_uid_leaves_the_object() {
        let mut replay = started();
        assert!(replay.try_apply("DELETED", "a", "u0", "11").is_err());
        assert_eq!(replay.state(), started().state());
    }

    #[test]
    fn a_rollback_excuses_disorder_but_no_duplicate() {
        let mut replay = started();
        replay.allow_rollback();
        replay.apply("MODIFIED", "a", "u1", "9");
        assert!(replay.try_apply("MODIFIED", "a", "u1", "9").is_err());
    }
}
