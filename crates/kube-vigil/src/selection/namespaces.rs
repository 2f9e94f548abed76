//! The ways to choose several namespaces.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{labels::LabelSelector, path::check_namespace};
use crate::{Result, error::invalid};

#[derive(Clone, Debug)]
pub(crate) enum Namespaces {
    Fixed(BTreeSet<String>),
    Changing(NamespaceSet),
    Matching(LabelSelector),
}

/// Two that are equal come to the same names, though not at the same moment.
impl PartialEq for Namespaces {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fixed(ours), Self::Fixed(theirs)) => ours == theirs,
            (Self::Changing(ours), Self::Changing(theirs)) => Arc::ptr_eq(&ours.0, &theirs.0),
            (Self::Matching(ours), Self::Matching(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

impl Namespaces {
    pub(crate) fn fixed(names: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let names = checked(names)?;
        if names.is_empty() {
            Err(invalid("no namespace was given"))
        } else {
            Ok(Self::Fixed(names))
        }
    }
}

/// Namespaces that the program changes while its watches run. Clones share them.
///
/// When a change returns, every cache that [follows the set](crate::Query::across_namespace_set)
/// has dropped the namespaces that left, and refuses to read those that joined until they have synced.
///
/// ```
/// # use kube_vigil::{DurationExt, NamespaceSet, Query};
/// # async fn example(secrets: Query<serde_json::Value>) -> kube_vigil::Result<()> {
/// let tenants = NamespaceSet::new();
/// let secrets = secrets.across_namespace_set(&tenants).cache().await?;
/// tenants.insert("team-a")?;
/// secrets.catch_up(10.seconds()).await?;
/// let token = secrets.get("team-a", "token")?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default, derive_more::Debug)]
#[debug("NamespaceSet {{ .. }}")]
pub struct NamespaceSet(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    names: BTreeSet<String>,
    followers: Vec<Weak<dyn Follower>>,
}

pub(crate) trait Follower: Send + Sync {
    /// These are all the namespaces from now on.
    fn follow(&self, names: &BTreeSet<String>);
}

impl NamespaceSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a namespace, which need not exist yet. It fails for a name that no namespace can have.
    pub fn insert(&self, namespace: impl Into<String>) -> Result<()> {
        let namespace = namespace.into();
        check_namespace(&namespace)?;
        self.change(|names| names.insert(namespace));
        Ok(())
    }

    /// Takes a namespace out, if it is there.
    pub fn remove(&self, namespace: &str) {
        self.change(|names| names.remove(namespace));
    }

    /// Makes these the only namespaces. Those that stay keep their watches. If one name is
    /// invalid, nothing changes.
    pub fn replace(&self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        let new = checked(namespaces)?;
        self.change(|names| std::mem::replace(names, new) != *names);
        Ok(())
    }

    pub(crate) fn add_follower(&self, follower: &Arc<impl Follower + 'static>) {
        let Shared { names, followers } = &mut *self.0.lock();
        follower.follow(names);
        followers.retain(|follower| follower.strong_count() > 0);
        followers.push(Arc::downgrade(follower) as _);
    }

    /// `edit` tells whether it changed anything. Followers are told under the lock, so that all hear
    /// of the changes in one order.
    fn change(&self, edit: impl FnOnce(&mut BTreeSet<String>) -> bool) {
        let Shared { names, followers } = &mut *self.0.lock();
        if edit(names) {
            followers.retain(|follower| follower.upgrade().map(|it| it.follow(names)).is_some());
        }
    }
}

fn checked(namespaces: impl IntoIterator<Item = impl Into<String>>) -> Result<BTreeSet<String>> {
    let names = namespaces.into_iter().map(Into::into);
    names.map(|name: String| check_namespace(&name).map(|()| name)).collect()
}
