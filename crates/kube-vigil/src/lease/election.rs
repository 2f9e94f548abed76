//! Competes for one Lease.

use std::{future::pending, sync::Arc};

use futures_util::FutureExt;
use tokio::sync::Mutex;

use super::{
    LeaseSettings, Term, Views,
    api::{Access, Handover, LeaseApi},
    lock::Lock,
};
use crate::{
    Client, Monitor, Result, Watch,
    clock::{Instant, sleep_until},
};

/// One candidate for a Lease. See the [module](super) for an example.
///
/// It needs the rights to get, create and update Leases. With those to list and watch them too, it
/// learns of a release at once, and not up to 3 s later.
#[derive(derive_more::Debug)]
#[debug("Election {{ .. }}")]
pub struct Election {
    /// Or the mistake in the settings.
    lock: Result<Arc<Mutex<Lock>>>,
    views: Views,
    #[cfg(feature = "metrics")]
    pub(crate) held_leases: super::HeldLeases,
}

impl Election {
    /// Nothing is sent yet, and a mistake in `lease` is returned by [`campaign`](Self::campaign).
    pub fn new(client: &Client, lease: impl Into<LeaseSettings>) -> Self {
        Self::with_handover(client, lease.into(), None)
    }

    pub(crate) fn with_handover(
        client: &Client,
        lease: LeaseSettings,
        handover: Option<Arc<dyn Handover>>,
    ) -> Self {
        let api = LeaseApi::new(client, &lease).map(|mut api| {
            api.handover = handover;
            Arc::new(api)
        });
        Self {
            #[cfg(feature = "metrics")]
            held_leases: api.as_ref().map(|api| api.held_leases.clone()).unwrap_or_default(),
            lock: api.map(|api| shared_lock(api, lease.name)),
            views: Views::default(),
        }
    }

    /// Ties leadership to these watches, such as a cache's [monitors](crate::Cache::monitors).
    ///
    /// The candidate then competes only while they are current, and has them
    /// [catch up](Monitor::catch_up) before it leads. Its term ends once one of them has been stale
    /// for two thirds of the Lease's duration.
    pub fn while_current(mut self, monitors: &[Monitor]) -> Self {
        self.views = Views::new(self.views.0.iter().chain(monitors));
        self
    }

    /// Waits until this candidate leads. Drop the last term first.
    ///
    /// It outlasts any outage. It fails if a watch that it is tied to has ended, or if the server
    /// refuses a request that has never worked, as for a lack of rights.
    pub async fn campaign(&self) -> Result<Term> {
        self.campaign_while(&self.views).await
    }

    pub(crate) async fn campaign_while(&self, views: &Views) -> Result<Term> {
        let lock = self.lock.clone()?;
        loop {
            let term = win(&lock, views, &self.views).await?;
            if let Some(passed) = term.run(self.views.catch_up()).await {
                return passed.map(|()| term);
            }
        }
    }
}

/// A term's task has the lock until it has finished.
pub(super) fn shared_lock(api: Arc<LeaseApi>, name: String) -> Arc<Mutex<Lock>> {
    api.held_leases.lock().insert(name.clone(), false);
    Arc::new(Mutex::new(Lock::new(api, name)))
}

/// Waits for the Lease, and takes it while `views` are current. The term ends if `ties` stay stale.
/// The caller must still have its views catch up before it acts.
pub(super) async fn win(lock: &Arc<Mutex<Lock>>, views: &Views, ties: &Views) -> Result<Term> {
    let mut lock = lock.clone().lock_owned().await;
    let (api, mut changes) = (lock.api.clone(), None);
    loop {
        views.current().await?;
        // Longer than the leader's period, so that a change normally comes first.
        let mut look_at =
            Instant::now() + api.timing.renewal().mul_f64(1.1 + 0.3 * fastrand::f64());
        if let Err(error) = lock.look().await {
            api.tolerate(Access::Read, error)?;
        } else {
            match lock.take().await {
                Ok(Some(sent_at)) => return Ok(Term::begin(lock, sent_at, ties.clone())),
                Ok(None) => {}
                Err(error) => api.tolerate(Access::Write, error)?,
            }
        }
        if let Some(expiry) = lock.observation.taken_until.filter(|at| *at > Instant::now()) {
            look_at = look_at.min(expiry);
        }
        tokio::select! {
            () = sleep_until(look_at) => {}
            () = next_change(changes.get_or_insert_with(|| api.watch(&lock.name))) => {}
        }
    }
}

/// The watch only shortens a wait, so the campaign can do without it.
async fn next_change(changes: &mut Watch<()>) {
    if let Some(Ok(_)) = changes.next().await {
        while let Some(Some(Ok(_))) = changes.next().now_or_never() {}
        return;
    }
    pending().await
}
