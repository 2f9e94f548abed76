//! Leader election, on the Lease protocol of client-go.
//!
//! A [reconciler](crate::reconcile) does all of this by itself. Other work takes an [`Election`]:
//!
//! ```no_run
//! use kube_vigil::{Client, lease::Election};
//!
//! # async fn send_reports() {}
//! # async fn example(k8s: Client) -> kube_vigil::Result<()> {
//! let election = Election::new(&k8s, "reports");
//! loop {
//!     let term = election.campaign().await?;
//!     let finished = term.run(send_reports()).await;
//!     term.release().await;
//!     if finished.is_some() {
//!         return Ok(());
//!     }
//! }
//! # }
//! ```
//!
//! A term ends before another candidate may take the Lease, and its work is cancelled then. That
//! is no fencing: a request that is already on its way can still land.

mod api;
mod election;
mod leadership;
mod lock;
mod record;
mod shards;
mod term;
mod views;

use std::time::Duration;

pub(crate) use self::{
    api::{Handover, HeldLeases},
    leadership::{Leadership, Terms},
    shards::shard_of,
    term::TermClock,
    views::Views,
};
pub use self::{election::Election, term::Term};

/// Which Lease to compete for. A plain name converts to this.
#[derive(Clone, Debug)]
pub struct LeaseSettings {
    name: String,
    namespace: Option<String>,
    duration: Duration,
}

impl LeaseSettings {
    /// A Lease of 15 s, in the client's [default namespace](crate::Client::default_namespace).
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), namespace: None, duration: Duration::from_secs(15) }
    }

    /// Keeps the Lease in this namespace.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// How long the others wait for a leader that has vanished: whole seconds, from 5 s to an hour.
    /// A leader that cannot renew stops after four fifths of it.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = duration;
        self
    }
}

impl From<&str> for LeaseSettings {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl From<String> for LeaseSettings {
    fn from(name: String) -> Self {
        Self::named(name)
    }
}

/// All times follow from the Lease's duration. The figures are for 15 s.
#[derive(Clone, Copy)]
struct Timing(Duration);

impl Timing {
    /// 2 s, as in client-go.
    fn renewal(self) -> Duration {
        self.0 * 2 / 15
    }

    /// 12 s from when a renewal was sent. The last 3 s are for work to stop and clocks to drift.
    fn term(self) -> Duration {
        self.0 * 4 / 5
    }

    /// 4 s, so that a term outlasts two requests that hang.
    fn request(self) -> Duration {
        self.0 * 4 / 15
    }

    /// 10 s: how long a leader's view may stay stale.
    fn staleness(self) -> Duration {
        self.0 * 2 / 3
    }
}
