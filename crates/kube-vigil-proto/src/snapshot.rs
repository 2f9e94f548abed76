//! What a watch's health is made from.

use std::time::Duration;

use crate::{Claim, Time};

/// The machine at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// The initial state has been delivered.
    pub synced: bool,
    /// That state is of a version of unknown age, and nothing is proven yet.
    pub catching_up: bool,
    /// Something went wrong, and no watch has been accepted since.
    pub recovering: bool,
    /// A miss or a rollback showed that the view is wrong, and no list has mended it yet.
    pub disproved: bool,
    /// Probes have been refused for long enough that a server's start does not explain it.
    pub may_not_list: bool,
    /// The claim is presumed only until the server has had its rest from the last audit.
    pub is_proof_pending: bool,
    pub objects: usize,
    pub claim: Option<Claim>,
    /// The time of the last claim that was not only presumed, and when that one runs out.
    pub proof: Option<(Time, Time)>,
    /// When the view will be stale, or since when it is. It stands still while paused.
    pub stale_at: Time,
    pub limit: Duration,
    pub paused_at: Option<Time>,
    pub audit_interval: Option<Duration>,
    pub failures: u32,
}

/// Whether a view may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Syncing,
    Current,
    Stale,
}

impl Snapshot {
    /// Whether a proof, and not only a presumption, puts the age within the limit.
    pub fn is_proven(&self, now: Time) -> bool {
        self.proof.is_some_and(|(_, until)| self.paused_at.unwrap_or(now) < until)
    }

    /// This goes by the reader's clock, so that staleness shows even if the machine is not run.
    pub fn standing(&self, now: Time) -> Standing {
        if !self.synced {
            Standing::Syncing
        } else if self.disproved || self.paused_at.unwrap_or(now) >= self.stale_at {
            Standing::Stale
        } else if self.catching_up {
            Standing::Syncing
        } else {
            Standing::Current
        }
    }
}
