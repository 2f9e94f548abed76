//! One unbroken spell of holding a Lease, and the task that renews it.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
    time::Duration,
};

use tokio::{
    sync::{OwnedMutexGuard, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Timing, lock::Lock, views::Views};
use crate::{
    Error, State,
    clock::{Instant, sleep_until},
};

/// The right to lead, from [`Election::campaign`](super::Election::campaign). It is renewed in the
/// background, and once it has ended it never comes back.
///
/// Dropping it ends it and releases the Lease, as long as the runtime lives.
#[derive(derive_more::Debug)]
#[must_use = "dropping a term releases its Lease"]
#[debug("Term {{ is_held: {} }}", self.is_held())]
pub struct Term(Arc<Shared>);

/// Tells when a term is about to end, and does not keep it alive.
pub(crate) struct TermClock(Arc<Shared>);

struct Shared {
    began_at: Instant,
    ends_at: watch::Sender<Instant>,
    timing: Timing,
    /// Why it ended early, if it did.
    cause: OnceLock<String>,
    /// The term is given up on purpose.
    no_renewal: CancellationToken,
    /// The work has stopped, so another may have the Lease.
    let_go: CancellationToken,
    /// The task has done all that it can.
    finished: CancellationToken,
}

impl Term {
    /// `sent_at` is when the request that took the Lease was sent.
    pub(super) fn begin(lock: OwnedMutexGuard<Lock>, sent_at: Instant, views: Views) -> Self {
        let shared = Shared::new(lock.api.timing, sent_at);
        lock.api.clone().holders.spawn(hold(lock, shared.clone(), sent_at, views));
        Self(shared)
    }

    /// Whether it still lasts. It reads the clock, so it is right even after a pause of the process.
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Waits for its end. It is safe to cancel.
    pub async fn ended(&self) {
        self.0.ended().await;
    }

    /// Runs `work` while the term lasts. At the term's end `work` is dropped, and this gives `None`.
    /// Tasks that `work` has spawned are not stopped.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut ended) = (pin!(work), pin!(self.ended()));
        poll_fn(|cx| {
            // After a pause, the work may be woken before the timer is.
            if !self.is_held() || ended.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }

    /// Ends the term and frees the Lease, so that another candidate can take it at once. Call it
    /// when the work has stopped. If the server cannot be reached, the Lease expires instead.
    pub async fn release(&self) {
        self.0.let_go();
        self.0.finished.cancelled().await;
    }

    pub(crate) fn clock(&self) -> TermClock {
        TermClock(self.0.clone())
    }

    /// A view that is current as of this time has the writes of earlier leaders.
    pub(crate) fn began_at(&self) -> Instant {
        self.0.began_at
    }

    pub(crate) async fn end_when_stale(&self, views: &Views) {
        let stale = views.stay_stale(self.0.timing.staleness()).await;
        // The owner of a watch that has ended may need the term to finish its work.
        if views.0.iter().any(|monitor| monitor.state() == State::Ended) {
            return pending().await;
        }
        self.0.end_for(&stale);
    }

    /// The work that is running may go on for the rest of the term.
    pub(super) fn stop_renewing(&self) {
        self.0.no_renewal.cancel();
    }
}

impl TermClock {
    /// Whether it is given up, or has so little time left that renewals must have failed.
    pub(crate) fn is_ending(&self) -> bool {
        self.0.no_renewal.is_cancelled() || !self.0.lasts_beyond(self.notice())
    }

    pub(crate) async fn ending(&self) {
        self.0.no_renewal.run_until_cancelled(self.0.until_left(self.notice())).await;
    }

    fn notice(&self) -> Duration {
        self.0.timing.term() / 3
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.let_go();
    }
}

/// The clock is read under the channel's lock, so that no renewal revives a term that was seen to
/// have ended.
impl Shared {
    fn new(timing: Timing, sent_at: Instant) -> Arc<Self> {
        let (cause, no_renewal, let_go, finished) = Default::default();
        let ends_at = watch::Sender::new(sent_at + timing.term());
        Arc::new(Self {
            began_at: Instant::now(),
            ends_at,
            timing,
            cause,
            no_renewal,
            let_go,
            finished,
        })
    }

    fn is_held(&self) -> bool {
        self.lasts_beyond(Duration::ZERO)
    }

    fn lasts_beyond(&self, span: Duration) -> bool {
        let ends_at = self.ends_at.borrow();
        Instant::now() + span < *ends_at
    }

    fn extend(&self, until: Instant) {
        self.ends_at.send_modify(|ends_at| {
            if Instant::now() < *ends_at {
                *ends_at = until;
            }
        });
    }

    fn end(&self) {
        self.ends_at.send_modify(|ends_at| *ends_at = Instant::now().min(*ends_at));
    }

    fn let_go(&self) {
        if self.is_held() {
            self.no_renewal.cancel();
        }
        self.let_go.cancel();
        self.end();
    }

    fn end_for(&self, cause: &Error) {
        self.cause.get_or_init(|| cause.to_string());
        self.end();
    }

    async fn ended(&self) {
        self.until_left(Duration::ZERO).await;
    }

    /// Waits until no more than `span` of the term is left.
    async fn until_left(&self, span: Duration) {
        let mut changes = self.ends_at.subscribe();
        while self.lasts_beyond(span) {
            let (now, ends_at) = (Instant::now(), *changes.borrow_and_update());
            let nap = (ends_at - now).saturating_sub(span).min(self.timing.renewal());
            tokio::select! {
                // A timer stands still while the machine is suspended, so no nap is long.
                () = sleep_until(now + nap) => {}
                _ = changes.changed() => {}
            }
        }
    }
}

async fn hold(mut lock: OwnedMutexGuard<Lock>, term: Arc<Shared>, sent_at: Instant, views: Views) {
    let _finished = term.finished.clone().drop_guard();
    let (api, name) = (lock.api.clone(), lock.name.clone());
    api.held_leases.lock().insert(name.clone(), true);
    tracing::info!(identity = api.identity, "took the Lease {name}");
    tokio::select! {
        biased;
        () = term.ended() => {}
        stale = views.stay_stale(term.timing.staleness()) => term.end_for(&stale),
        () = renew_until_lost(&mut lock, &term, sent_at) => {
            term.cause.get_or_init(|| "it was taken, deleted or restored".into());
        }
    }
    term.end();
    api.held_leases.lock().insert(name.clone(), false);
    if term.no_renewal.is_cancelled() {
        tracing::info!("giving up the Lease {name}");
    } else {
        let cause = term.cause.get_or_init(|| "it could not be renewed in time".into());
        tracing::warn!("no longer holding the Lease {name}: {cause}");
    }
    // While the work may be running, the Lease is left to expire.
    if timeout(api.timing.0, term.let_go.cancelled()).await.is_ok()
        && !matches!(timeout(api.timing.request(), lock.release()).await, Ok(Ok(())))
    {
        tracing::debug!("the Lease {name} could not be released, and will expire");
    }
}

async fn renew_until_lost(lock: &mut Lock, term: &Shared, mut sent_at: Instant) {
    let timing = lock.api.timing;
    loop {
        sleep_until(sent_at + timing.renewal() / 20).await;
        tokio::select! {
            () = sleep_until(sent_at + timing.renewal()) => {}
            () = lock.api.write_demanded() => {}
        }
        if term.no_renewal.is_cancelled() {
            return pending().await;
        }
        match lock.renew().await {
            Ok(Some(renewal_sent_at)) => {
                sent_at = renewal_sent_at;
                term.extend(sent_at + timing.term());
            }
            Ok(None) => return,
            Err(error) => {
                lock.api.warn(&error);
                sleep(timing.renewal() / 4).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_stops_at_the_end_and_a_late_renewal_revives_nothing() {
        let start = Instant::now();
        let term = Term(Shared::new(Timing(Duration::from_secs(15)), start));
        let at = |second| start + Duration::from_secs(second);
        let last_step = Cell::new(0);
        let work = term.run(async {
            for second in 1.. {
                sleep_until(at(second)).await;
                last_step.set(second);
            }
        });
        let renewal = async {
            sleep_until(at(5)).await;
            term.0.extend(at(14));
        };
        assert_eq!(tokio::join!(work, renewal).0, None);
        assert_eq!((last_step.get(), Instant::now()), (13, at(14)));
        term.0.extend(at(30));
        assert!(!term.is_held());
        assert_eq!(term.run(async {}).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn notice_is_given_four_seconds_before_the_end_or_when_renewals_stop() {
        let start = Instant::now();
        let [late, recalled] =
            [(); 2].map(|()| Term(Shared::new(Timing(Duration::from_secs(15)), start)));
        assert!(!recalled.clock().is_ending());
        recalled.stop_renewing();
        recalled.clock().ending().await;
        assert!(recalled.clock().is_ending() && Instant::now() == start);
        late.clock().ending().await;
        assert!(late.clock().is_ending() && late.is_held());
        assert_eq!(Instant::now(), start + Duration::from_secs(8));
    }

    #[tokio::test(start_paused = true)]
    async fn a_term_counts_the_time_that_the_machine_is_suspended() {
        let term = Term(Shared::new(Timing(Duration::from_secs(15)), Instant::now()));
        let awake_since = tokio::time::Instant::now();
        let nap = async {
            sleep(Duration::from_secs(1)).await;
            crate::clock::suspend(Duration::from_secs(11));
            assert!(!term.is_held());
        };
        tokio::join!(term.ended(), nap);
        assert_eq!(awake_since.elapsed(), Duration::from_secs(2));
    }
}
