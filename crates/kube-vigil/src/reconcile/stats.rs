//! What a reconciler counts. Only the metrics read it.
#![cfg_attr(not(feature = "metrics"), allow(dead_code))]

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Failure, Next, call::Outcome};
use crate::{
    ObjectKey,
    lease::{HeldLeases, Views},
    queue::Aborted,
};

/// All that probes and metrics need of the reconcilers that run together.
#[derive(Clone)]
pub(crate) struct Report {
    pub(crate) reconcilers: Vec<Arc<Mutex<Stats>>>,
    pub(crate) views: Views,
    pub(crate) held_leases: HeldLeases,
}

#[derive(Clone, Default)]
pub(crate) struct Stats {
    pub(crate) name: String,
    pub(crate) concurrency: usize,
    pub(crate) has_stopped: bool,
    pub(crate) successes: u64,
    pub(crate) requeues: u64,
    /// The next three are among these.
    pub(crate) errors: u64,
    pub(crate) terminal_errors: u64,
    pub(crate) panics: u64,
    pub(crate) timeouts: u64,
    /// Objects that left the selector with the finalizer on them.
    pub(crate) left_selector: u64,
    pub(crate) adds: u64,
    pub(crate) depth: usize,
    pub(crate) failing: usize,
    pub(crate) running_since: HashMap<ObjectKey, Instant>,
    pub(crate) waits: Histogram,
    pub(crate) calls: Histogram,
}

#[derive(Clone, Default)]
pub(crate) struct Histogram {
    pub(crate) seconds: f64,
    /// For each bound, the values above the one before it.
    pub(crate) counts: [u64; Histogram::BOUNDS.len()],
}

impl Histogram {
    /// In seconds.
    pub(crate) const BOUNDS: [f64; 16] = [
        0.001,
        0.005,
        0.01,
        0.025,
        0.05,
        0.1,
        0.25,
        0.5,
        1.0,
        2.5,
        5.0,
        10.0,
        30.0,
        60.0,
        300.0,
        f64::INFINITY,
    ];

    fn observe(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        self.seconds += seconds;
        self.counts[Self::BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
    }
}

impl Stats {
    pub(super) fn began(&mut self, key: ObjectKey, waited: Duration) {
        self.waits.observe(waited);
        self.running_since.insert(key, Instant::now());
    }

    pub(super) fn ended(&mut self, key: &ObjectKey, outcome: &Outcome) {
        if let Some(since) = self.running_since.remove(key) {
            self.calls.observe(since.elapsed());
        }
        match outcome {
            Outcome::Succeeded(Next(None)) => self.successes += 1,
            Outcome::Succeeded(Next(Some(_))) => self.requeues += 1,
            Outcome::Failed(_) | Outcome::Aborted(_) => self.errors += 1,
            Outcome::Departed { is_news } => self.left_selector += u64::from(*is_news),
            Outcome::Cancelled => {}
        }
        match outcome {
            Outcome::Failed(Failure { is_terminal: true, .. }) => self.terminal_errors += 1,
            Outcome::Aborted(Aborted::Panicked(_)) => self.panics += 1,
            Outcome::Aborted(Aborted::TimedOut(_)) => self.timeouts += 1,
            _ => {}
        }
    }
}
