//! Stands in for a checkpoint between the terms of one replica, so that an outage loses no deletion.

use std::{collections::HashMap, convert::Infallible};

use parking_lot::Mutex;

use super::Checkpoint;

/// Keys and values, by watch.
#[derive(Default)]
pub(crate) struct Memory(Mutex<HashMap<String, HashMap<String, String>>>);

impl Checkpoint for Memory {
    type Error = Infallible;

    async fn load(&self, watch: &str) -> Result<Vec<(String, String)>, Infallible> {
        Ok(self.0.lock().get(watch).cloned().into_iter().flatten().collect())
    }

    async fn save(
        &self,
        watch: &str,
        changes: Vec<(String, Option<String>)>,
    ) -> Result<(), Infallible> {
        let mut watches = self.0.lock();
        let pairs = watches.entry(watch.into()).or_default();
        for (key, value) in changes {
            match value {
                Some(value) => pairs.insert(key, value),
                None => pairs.remove(&key),
            };
        }
        Ok(())
    }
}
