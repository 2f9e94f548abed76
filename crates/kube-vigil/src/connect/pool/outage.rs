//! Notices the end of an outage by dialling, so that watches can back off and still return at once.
//!
//! A dial is no request, and one serves all of a client's watches.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{NewConnection, Pool};
use crate::{
    Result,
    connect::{single_flight::SingleFlight, tls::Tls},
    failure::is_link_fault,
};

const PAUSE_MILLIS: std::ops::Range<u64> = 400..800;
/// The kernel repeats an unanswered SYN ever more slowly, so a new dial gets through sooner.
const DIAL_DEADLINE: Duration = Duration::from_secs(2);
/// A connection that breaks sooner than this is the sign of a flapping link.
const YOUNG: Duration = Duration::from_secs(1);

pub(super) struct Outage {
    /// How long the last connection lasted, if it broke young. It is zero if none could be made.
    lifetime: Mutex<Option<Duration>>,
    dialling: SingleFlight<()>,
}

impl Outage {
    pub(super) fn new() -> Self {
        Self { lifetime: Mutex::default(), dialling: SingleFlight::new() }
    }

    pub(super) fn note_dial(&self, outcome: &Result<NewConnection>) {
        let is_down = outcome.as_ref().is_err_and(is_link_fault);
        *self.lifetime.lock() = is_down.then_some(Duration::ZERO);
    }

    pub(super) fn note_break(&self, age: Duration) {
        if age < YOUNG {
            *self.lifetime.lock() = Some(age);
        }
    }
}

impl Pool {
    /// Completes once a connection can be made that lasts, if the last one could not or did not.
    /// Otherwise dialling would show nothing, and this never completes.
    pub(in crate::connect) async fn until_restored(self: Arc<Self>, tls: Arc<Tls>) {
        let lifetime = *self.outage.lifetime.lock();
        match (self.outage.dialling.under_way(), lifetime) {
            (Some(dialling), _) => dialling.await,
            (None, Some(lifetime)) => {
                let dialling = Arc::clone(&self).dial_until_one_lasts(tls, lifetime);
                self.outage.dialling.join(dialling).await;
            }
            (None, None) => pending().await,
        }
    }

    async fn dial_until_one_lasts(self: Arc<Self>, tls: Arc<Tls>, lifetime: Duration) {
        loop {
            sleep(Duration::from_millis(fastrand::u64(PAUSE_MILLIS))).await;
            if let Ok(Ok(fresh)) = timeout(DIAL_DEADLINE, self.dial(&tls, !self.http1_only)).await {
                sleep(lifetime * 2).await;
                if !fresh.link().retired.load(Relaxed) {
                    return self.adopt(fresh);
                }
                self.outage.note_break(lifetime);
            }
        }
    }
}
