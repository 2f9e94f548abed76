//! Takes, renews and releases one Lease.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    api::LeaseApi,
    record::{Observation, Record},
};
use crate::{Result, clock::Instant};

pub(super) struct Lock {
    pub(super) api: Arc<LeaseApi>,
    pub(super) name: String,
    pub(super) observation: Observation,
    /// A write has failed, and may have landed all the same.
    is_unsure: bool,
}

impl Lock {
    pub(super) fn new(api: Arc<LeaseApi>, name: String) -> Self {
        Self { api, name, observation: Observation::default(), is_unsure: false }
    }

    pub(super) async fn look(&mut self) -> Result<()> {
        let record = self.api.get(&self.name).await?;
        self.see(record);
        Ok(())
    }

    pub(super) fn see(&mut self, record: Option<Record>) {
        self.observation.see(record, &self.api.identity, Instant::now());
        self.is_unsure = false;
    }

    /// Takes the Lease if it is free, and gives the time at which the request was sent.
    pub(super) async fn take(&mut self) -> Result<Option<Instant>> {
        let sent_at = Instant::now();
        if !self.observation.is_free(sent_at) {
            return Ok(None);
        }
        let record = self.observation.record.clone().unwrap_or_else(|| Record::new(&self.name));
        let claim = record.claimed(&self.api.identity, self.api.timing.0, Timestamp::now());
        Ok(self.write(claim).await?.then_some(sent_at))
    }

    /// Gives the time at which the renewal was sent, or none if the Lease is no longer ours.
    pub(super) async fn renew(&mut self) -> Result<Option<Instant>> {
        while self.still_ours().await?.is_some() {
            if let Some(sent_at) = self.take().await? {
                return Ok(Some(sent_at));
            }
            // Someone has edited the Lease, and may do so again.
            tokio::time::sleep(self.api.timing.renewal() / 20).await;
        }
        Ok(None)
    }

    pub(super) async fn release(&mut self) -> Result<()> {
        while let Some(record) = self.still_ours().await? {
            self.write(record.released(Timestamp::now())).await?;
        }
        Ok(())
    }

    async fn still_ours(&mut self) -> Result<Option<Record>> {
        if self.is_unsure {
            self.look().await?;
        }
        Ok(self.observation.record.clone().filter(|it| it.holder() == Some(&self.api.identity)))
    }

    /// False if another write came first.
    async fn write(&mut self, record: Record) -> Result<bool> {
        self.is_unsure = true;
        let Some(stored) = self.api.write(record).await? else { return Ok(false) };
        self.see(Some(stored));
        Ok(true)
    }
}
