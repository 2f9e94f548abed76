//! Reads of a cache, and the checks that keep them from answering what they cannot know.

use std::{cell::Cell, time::Duration};

use parking_lot::RwLockReadGuard;

use super::{Cache, Store, contents::Contents};
use crate::{
    Error, ErrorKind, Monitor, Object, ObjectKey, Result, State, error::invalid,
    selection::labels::LabelSelector,
};

thread_local! {
    static WAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

/// Runs the user's code, and tells whether a cache refused it a read for not being current. Code
/// that cannot return an error takes such a refusal for an empty answer.
#[cfg(feature = "reconcile")]
pub(crate) fn noting_refusals<T>(code: impl FnOnce() -> T) -> (T, bool) {
    WAS_REFUSED.set(false);
    (code(), WAS_REFUSED.get())
}

impl<K> Cache<K> {
    /// One object, or `None` if the cache's selectors match none of that name.
    ///
    /// It fails with [`ErrorKind::InvalidInput`] for a namespace or a name that the cache leaves out.
    /// For a kind with no namespace, give `""`, or [`ObjectKey::cluster_scoped`] to
    /// [`find`](Self::find).
    pub fn get(&self, namespace: &str, name: &str) -> Result<Option<Object<K>>> {
        self.store().check_key(namespace, name)?;
        Ok(self.contents_of(namespace)?.get((namespace, name)).cloned())
    }

    /// The object with this key, as [`get`](Self::get) gives it.
    pub fn find(&self, key: &ObjectKey) -> Result<Option<Object<K>>> {
        self.get(key.namespace().unwrap_or_default(), key.name())
    }

    /// All objects, in no particular order.
    pub fn list(&self) -> Result<Vec<Object<K>>> {
        Ok(self.contents()?.objects().cloned().collect())
    }

    /// The cache's objects that match a label selector, such as `app=web,tier in (a,b)`. It fails
    /// for a selector that asks for a value that the cache's own rules out.
    pub fn select(&self, label_selector: &str) -> Result<Vec<Object<K>>> {
        let selector = self.store().check_selector(label_selector)?;
        let mut objects = self.list()?;
        objects.retain(|object| selector.matches(|key| object.label(key)));
        Ok(objects)
    }

    /// Like [`select`](Self::select), in one namespace. It fails for one that the cache leaves out.
    /// Like [`get`](Self::get), it needs no other namespace to be current.
    pub fn select_in(&self, namespace: &str, label_selector: &str) -> Result<Vec<Object<K>>> {
        let selector = self.store().check_selector(label_selector)?;
        self.store().check_namespace(namespace)?;
        let is_inside = |object: &&Object<K>| object.namespace().unwrap_or_default() == namespace;
        let mut objects: Vec<_> =
            self.contents_of(namespace)?.objects().filter(is_inside).cloned().collect();
        objects.retain(|object| selector.matches(|key| object.label(key)));
        Ok(objects)
    }

    /// The objects that an [index](super::CacheBuilder::index) files under `key`.
    pub fn by_index(&self, index: &str, key: &str) -> Result<Vec<Object<K>>> {
        let names = &self.store().index_names;
        let position = names.iter().position(|name| name == index).ok_or_else(|| {
            invalid(format!("the cache has no index {index:?}: it has {names:?}"))
        })?;
        Ok(self.contents()?.indexed(position, key).cloned().collect())
    }

    /// How many objects there are.
    pub fn len(&self) -> Result<usize> {
        Ok(self.contents()?.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// The same cache, with reads that give what is there, however old. What the cache leaves out is
    /// still an error.
    pub fn last_known(&self) -> Self {
        Self { running: self.running.clone(), is_checked: false }
    }

    /// The cache, if a read would pass now: its view is proven to be no older than `max_staleness`,
    /// and is not known to be wrong. Otherwise the error is [`ErrorKind::Stale`], or the one that
    /// ended the watch.
    pub fn fresh(&self) -> Result<&Self> {
        self.check_current(self.monitor()).map(|()| self)
    }

    fn check_current(&self, monitor: &Monitor) -> Result<()> {
        if monitor.is_current() {
            return Ok(());
        }
        WAS_REFUSED.set(true);
        monitor.wake();
        let (resource, health) = (monitor.describe(), monitor.health());
        let stale = format!("the cache of {resource} is {health}");
        Err(match health.state {
            _ if monitor.is_closing() => self.store().why_ended(),
            State::Ended => self.store().why_ended(),
            State::Live | State::Reconnecting if health.unproven.is_some() => {
                Error::new(ErrorKind::Stale, stale + "; to go by such an age, use ")
                    .then_option("accept_unproven_age", "")
            }
            _ => Error::new(ErrorKind::Stale, stale),
        })
    }

    /// Like [`fresh`](Self::fresh), with a stricter limit on the [age](crate::Health::age).
    ///
    /// It asks the server nothing, and a healthy cache's age swings up to nearly `max_staleness`.
    /// When it fails, [`catch_up`](Self::catch_up) renews the proof.
    ///
    /// ```
    /// # use kube_vigil::{Cache, DurationExt};
    /// # async fn example(tokens: Cache<serde_json::Value>) -> kube_vigil::Result<()> {
    /// if tokens.fresh_within(5.seconds()).is_err() {
    ///     tokens.catch_up(3.seconds()).await?;
    /// }
    /// let token = tokens.get("auth", "token")?;
    /// # Ok(()) }
    /// ```
    pub fn fresh_within(&self, limit: Duration) -> Result<&Self> {
        if self.fresh()?.monitor().current_as_of().is_some_and(|at| at.elapsed() <= limit) {
            return Ok(self);
        }
        WAS_REFUSED.set(true);
        let (resource, health) = (self.monitor().describe(), self.health());
        let message =
            format!("the cache of {resource} may be older than {limit:?}: it is {health}");
        Err(Error::new(ErrorKind::Stale, message))
    }

    /// A proof is published only after the changes that it covers are stored, so what is locked
    /// here has them. The lock also keeps namespaces from joining or leaving during the check.
    fn contents(&self) -> Result<RwLockReadGuard<'_, Contents<K>>> {
        let contents = self.store().contents.read();
        if self.is_checked {
            self.check_current(self.monitor())?;
            self.store().check_namespace_of_this_call(&contents)?;
            contents.parts.values().try_for_each(|part| part.check_for_this_call())?;
        }
        Ok(contents)
    }

    /// For a read of one namespace, which no other holds back.
    fn contents_of(&self, namespace: &str) -> Result<RwLockReadGuard<'_, Contents<K>>> {
        let contents = self.store().contents.read();
        if let Some(roster) = self.monitor().roster().filter(|_| self.is_checked) {
            self.check_current(&roster)?;
        }
        let Some(part) = contents.part(namespace) else {
            let ours: Vec<_> = contents.parts.keys().map(String::as_str).collect();
            let ours = if ours.is_empty() {
                "no namespace".into()
            } else {
                format!("the namespace {}", ours.join(" and "))
            };
            return Err(invalid(format!("this cache has {ours:.200}, and not {namespace:?}")));
        };
        if self.is_checked {
            self.check_current(&part.monitor)?;
            part.check_for_this_call()?;
        }
        Ok(contents)
    }
}

impl<K> Store<K> {
    fn check_selector(&self, label_selector: &str) -> Result<LabelSelector> {
        let (selector, ours) = (LabelSelector::parse(label_selector)?, &self.selection.labels);
        if selector.reaches_outside(ours) {
            return Err(invalid(format!(
                "the cache has only objects with {ours}, and so cannot give all with {selector}"
            )));
        }
        Ok(selector)
    }

    /// An empty answer for such a key would look like proof that there is no such object.
    fn check_key(&self, namespace: &str, name: &str) -> Result<()> {
        self.check_namespace(namespace)?;
        if self.selection.admits(namespace, name) {
            return Ok(());
        }
        let (key, selector) = (
            ObjectKey::new(namespace, name),
            self.selection.widened().collection()?.field_selector,
        );
        Err(invalid(format!(
            "the cache has only objects with {selector}, and so knows nothing of {key}"
        )))
    }

    fn check_namespace(&self, namespace: &str) -> Result<()> {
        let (kind, fields) = (&self.origin.kind, &self.selection.fields);
        let problem = if !kind.is_namespaced() && !namespace.is_empty() {
            format!("a {} has no namespace, so give \"\"", kind.kind())
        } else if kind.is_namespaced() && namespace.is_empty() {
            format!("a {} has a namespace, so give it", kind.kind())
        } else if !fields.may_match(|it| (it == "metadata.namespace").then_some(namespace)) {
            format!("the cache's field selector leaves out the namespace {namespace:?}")
        } else {
            return Ok(());
        };
        Err(invalid(problem))
    }
}
