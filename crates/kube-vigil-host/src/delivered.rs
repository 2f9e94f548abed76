//! What an informer has delivered, so that after a restart it delivers only the differences.

use std::{collections::HashMap, sync::Arc};

use kube_vigil::{ObjectKey, Verb};
use parking_lot::Mutex;

use crate::{
    Object,
    change::{Change, Item},
};

/// The last state of each object that a program has taken. It outlives sessions, and clones share it.
#[derive(Clone, Default)]
pub(crate) struct Delivered(Arc<Mutex<HashMap<ObjectKey, Object>>>);

impl Delivered {
    pub(crate) fn record(&self, change: &Change) {
        match (change.verb, &change.object) {
            (Verb::Deleted { .. }, _) | (_, None) => self.0.lock().remove(&change.id.key()),
            (_, Some(object)) => self.0.lock().insert(change.id.key(), object.clone()),
        };
    }

    /// Turns a new cache's initial state into the changes that lead there. Later events pass as they are.
    pub(crate) fn differences(&self) -> impl FnMut(Item) -> Vec<Item> + use<> {
        let mut unconfirmed = self.0.lock().clone();
        move |item| match item {
            Item::Synced => {
                std::mem::take(&mut unconfirmed).into_values().map(gone).chain([item]).collect()
            }
            Item::Change(change) => match unconfirmed.remove(&change.id.key()) {
                None => vec![Item::Change(change)],
                Some(old) if old.uid() != change.id.uid() => vec![gone(old), Item::Change(change)],
                Some(old) if *old.id() == change.id => Vec::new(),
                Some(_) => vec![Item::Change(Change { verb: Verb::Modified, ..change })],
            },
        }
    }
}

fn gone(object: Object) -> Item {
    let (verb, id) = (Verb::Deleted { inferred: true }, object.id().clone());
    Item::Change(Change { verb, id, object: Some(object) })
}
