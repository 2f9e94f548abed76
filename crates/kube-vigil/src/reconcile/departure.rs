//! Objects that leave the cache's selector with our finalizer on them.
//!
//! Such an object may now be another installation's, so no cleanup runs. But if it is nobody's, its
//! deletion will hang, and so we say what happened. An installation that takes it over removes our
//! note again.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use serde_json::{Value, json};

use super::{Context, call::has_finalizer};
use crate::{
    Object, ObjectKey, Result,
    amend::{Metadata, Stored},
    clock::Instant,
};

const ANNOTATION: &str = "kube-vigil/left-selector";
/// A standby keeps a departure for this long, in case that it takes over before the leader has told.
const KEPT: Duration = Duration::from_secs(300);

/// The objects that have gone from the cache, and may or may not have been deleted.
#[derive(Default)]
pub(super) struct Departures {
    objects: HashMap<ObjectKey, (Object<()>, Instant)>,
    /// Old ones are looked for when there are this many.
    next_sweep: usize,
}

impl Departures {
    pub(super) fn insert(&mut self, object: Object<()>) {
        if self.objects.len() >= self.next_sweep {
            self.objects.retain(|_, (_, since)| since.elapsed() < KEPT);
            self.next_sweep = 2 * self.objects.len() + 64;
        }
        self.objects.insert(object.key(), (object, Instant::now()));
    }

    pub(super) fn get(&self, key: &ObjectKey) -> Option<&Object<()>> {
        self.objects.get(key).map(|(object, _)| object)
    }

    pub(super) fn remove(&mut self, key: &ObjectKey) {
        self.objects.remove(key);
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = ObjectKey> {
        self.objects.keys().cloned()
    }
}

/// Annotates the call's object if it still exists, has the finalizer and lacks the note. Tells
/// whether that was so.
pub(super) async fn tell(cx: &Context, finalizer: &str) -> Result<bool> {
    let note = format!(
        "{finalizer} stays on this object, and no cleanup has run, because the object has left the \
         selector of {}. Let it match again, or remove the finalizer.",
        cx.client().field_manager()
    );
    let is_news = AtomicBool::new(false);
    let patch_for = |stored: &Stored| {
        let Metadata { uid, annotations, .. } = &stored.metadata;
        let is_due = uid == cx.object().uid()
            && stored.finalizer_patch(finalizer, true).is_none()
            && annotations.as_ref().is_none_or(|all| all[ANNOTATION] != *note);
        is_news.store(is_due, Ordering::Relaxed);
        is_due.then(|| annotation_patch(json!(note)))
    };
    match cx.amend("", patch_for).await {
        // The log and the metric can tell of it, even where a webhook refuses the annotation.
        Err(error)
            if is_news.load(Ordering::Relaxed)
                && matches!(error.code(), Some(400 | 403 | 413 | 422)) =>
        {
            tracing::warn!("cannot put {ANNOTATION} on {}: {error}", cx.object().key());
            Ok(true)
        }
        // The rights in a namespace often go with it.
        Err(error) if error.is_forbidden() => {
            let was_told =
                !has_finalizer(cx.object(), finalizer) || is_told(cx.object(), finalizer);
            Ok(!was_told)
        }
        outcome => Ok(outcome?.is_some() && is_news.load(Ordering::Relaxed)),
    }
}

pub(super) fn is_told<K>(object: &Object<K>, finalizer: &str) -> bool {
    let annotations = object.annotations();
    annotations.get(ANNOTATION).is_some_and(|note| note.split(' ').next() == Some(finalizer))
}

/// The object is in the care of a reconciler again.
pub(super) async fn take_back(cx: &Context) -> Result<()> {
    cx.amend("", |_| Some(annotation_patch(Value::Null))).await.map(drop)
}

fn annotation_patch(value: Value) -> Value {
    json!({"metadata": {"annotations": {ANNOTATION: value}}})
}
