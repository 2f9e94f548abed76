//! An operator's loop: a function is called for each object whenever it, or something that it
//! depends on, has changed.
//!
//! ```no_run
//! use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
//! use kube_vigil::{Client, DurationExt, reconcile::{self, Next}};
//!
//! # async fn example(k8s: Client) -> kube_vigil::Result<()> {
//! let deployments = k8s.kind::<Deployment>().cache().await?;
//! let settings = k8s.kind::<ConfigMap>().cache().await?;
//! deployments
//!     .reconcile(|deployment, _| async move {
//!         println!("{} wants {:?}", deployment.key(), deployment.decode()?.spec.replicas);
//!         Ok(Next::after(5.minutes()))
//!     })
//!     .owns(&settings)
//!     .leader_elect("my-operator")
//!     .run_until(reconcile::stop_signal())
//!     .await
//! # }
//! ```
//!
//! - Calls for one object never overlap. After a failure it is tried again, with backoff.
//! - No call starts while one of the caches that it was given is stale.
//! - In every cache of the same client, a call sees the writes of the call before it.

mod builder;
mod call;
mod conditions;
mod context;
mod departure;
mod driver;
mod events;
mod held;
mod owner;
mod run;
mod stats;
mod triggers;

use std::{fmt, time::Duration};

#[cfg(feature = "metrics")]
pub(crate) use self::stats::{Histogram, Report, Stats};
pub use self::{
    builder::Reconciler,
    conditions::{Conditions, StatusCondition},
    context::Context,
    run::stop_signal,
};
use crate::Object;

/// What is to follow a call that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Next(Option<Duration>);

impl Next {
    /// Nothing, until there is a change.
    pub fn done() -> Self {
        Self(None)
    }

    /// Another call after this long, or sooner if there is a change.
    pub fn after(delay: Duration) -> Self {
        Self(Some(delay))
    }
}

/// Why a call failed. `?` makes one from any error, and the object is then tried again.
#[derive(Clone, Debug)]
pub struct Failure {
    cause: String,
    is_terminal: bool,
}

impl Failure {
    /// A failure that trying again cannot mend, such as an invalid spec. It is logged and counted,
    /// and the object waits for its next change.
    pub fn terminal(cause: impl fmt::Display) -> Self {
        Self { is_terminal: true, ..cause.into() }
    }
}

impl<E: fmt::Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { cause: format!("{error:#}"), is_terminal: false }
    }
}

/// For [`Reconciler::when`]: the spec has changed. It always holds for a kind with no generation.
pub fn generation_changed<K>(old: &Object<K>, new: &Object<K>) -> bool {
    new.generation().is_none_or(|generation| old.generation() != Some(generation))
}

/// For [`Reconciler::when`]: a label has changed.
pub fn labels_changed<K>(old: &Object<K>, new: &Object<K>) -> bool {
    old.labels().count() != new.labels().count()
        || old.labels().any(|(key, value)| new.label(key) != Some(value))
}

/// For [`Reconciler::when`]: an annotation has changed.
pub fn annotations_changed<K>(old: &Object<K>, new: &Object<K>) -> bool {
    old.annotations() != new.annotations()
}
