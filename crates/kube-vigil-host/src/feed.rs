//! Events, which the host language pulls in batches, or one by one as calls that can fail.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::BoxStream};
use kube_vigil::ApiKind;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{Result, change::Item, delivered::Delivered, retries::Retries};

/// Parsing this many pods holds the host's thread for a few milliseconds.
const BATCH: usize = 32;
/// Keeps a callback that always fails from taking a whole core.
const LEAST_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A session's events. Waiting is per batch and taking is per event, so a program that stops in the
/// middle of a batch has been given exactly what it took.
pub struct Feed {
    kind: ApiKind,
    closed: CancellationToken,
    batches: tokio::sync::Mutex<BoxStream<'static, Vec<Result<Item>>>>,
    batch: Mutex<VecDeque<Result<Item>>>,
    /// When the batch came that the program is working through.
    busy_since: Mutex<Option<Instant>>,
    retries: Mutex<Retries>,
    pub(crate) retry_delay: Duration,
    pub(crate) delivered: Option<Delivered>,
}

impl Feed {
    pub(crate) fn new(
        kind: ApiKind,
        closed: CancellationToken,
        items: BoxStream<'static, Result<Item>>,
    ) -> Self {
        let (batches, retry_delay) =
            (items.ready_chunks(BATCH).boxed().into(), Duration::from_secs(5));
        let (batch, busy_since, retries, delivered) = Default::default();
        Self { kind, closed, batches, batch, busy_since, retries, retry_delay, delivered }
    }

    /// Waits until there are events to [take](Self::take). It is false after the end.
    pub async fn next_batch(&self) -> bool {
        *self.busy_since.lock() = None;
        let Some(batch) = self.batches.lock().await.next().await else { return false };
        *self.busy_since.lock() = Some(Instant::now());
        self.batch.lock().extend(batch);
        true
    }

    /// The JSON of the batch's next event, or the error that ended the watch. A close empties the batch.
    pub fn take(&self) -> Result<Option<String>> {
        Ok(self.take_item()?.map(|item| item.to_json(&self.kind)))
    }

    /// The JSON of the next event, or `None` after the end. Report each but `SYNCED` as
    /// [`done`](Self::done) or [`failed`](Self::failed) before asking again, from one caller at a time.
    pub async fn next_call(&self) -> Result<Option<String>> {
        while !self.closed.is_cancelled() {
            let rest = match self.retries.lock().next(self.retry_delay.max(LEAST_RETRY_DELAY)) {
                Ok(change) => return Ok(Some(change.to_json(&self.kind))),
                Err(rest) => rest,
            };
            match self.take_item()? {
                Some(Item::Change(change)) => self.retries.lock().push(change),
                Some(synced) => return Ok(Some(synced.to_json(&self.kind))),
                None if timeout(rest, self.next_batch()).await == Ok(false) => break,
                None => {}
            }
        }
        Ok(None)
    }

    /// The call succeeded.
    pub fn done(&self) {
        self.retries.lock().done();
    }

    /// The call comes again after the retry delay or with the object's next change, in its newest
    /// state. Later events of that name wait for it, and other objects do not.
    pub fn failed(&self) {
        self.retries.lock().failed();
    }

    pub(crate) fn lag(&self) -> Duration {
        let starts = [*self.busy_since.lock(), self.retries.lock().oldest_arrival()];
        starts.into_iter().flatten().min().map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn take_item(&self) -> Result<Option<Item>> {
        if self.closed.is_cancelled() {
            return Ok(None);
        }
        let item = self.batch.lock().pop_front().transpose()?;
        if let (Some(Item::Change(change)), Some(delivered)) = (&item, &self.delivered) {
            delivered.record(change);
        }
        Ok(item)
    }
}
