//! Keeps a table of the shards that this replica may work on. A plain election has one shard.

use std::{
    collections::HashMap,
    convert::Infallible,
    future::pending,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    LeaseSettings, Term, Views,
    api::LeaseApi,
    election::{shared_lock, win},
    shards,
};
use crate::{Client, Result, error::invalid};

/// By shard. A call holds a clone of its term, and the last clone releases the Lease.
pub(crate) type Terms = Vec<Option<Arc<Term>>>;

pub(crate) struct Leadership {
    pub(super) api: Arc<LeaseApi>,
    pub(super) name: String,
    pub(super) views: Views,
    pub(super) terms: watch::Sender<Terms>,
    is_sharded: bool,
    /// It keeps this Lease's entry in the client's [`Purposes`] alive.
    _purpose: Arc<str>,
}

/// What each Lease is used for, among the running reconcilers of one client.
#[derive(Default)]
struct Purposes(Mutex<HashMap<String, Weak<str>>>);

impl Leadership {
    /// `purpose` names the work that is done under the Lease.
    pub(crate) fn new(
        client: &Client,
        lease: &LeaseSettings,
        shards: Option<usize>,
        views: Views,
        purpose: &str,
    ) -> Result<Self> {
        let (mut api, name) = (LeaseApi::new(client, lease)?, lease.name.clone());
        if let Some(count) = shards {
            api.marks = shards::marks(&name, count)?;
        }
        let purposes = client.extension::<Purposes>();
        let mut purposes = purposes.0.lock();
        let lease_path = format!("{}/{name}", api.path);
        if let Some(other) = purposes.get(&lease_path).and_then(Weak::upgrade) {
            return Err(invalid(format!(
                "the reconcilers of {other} and of {purpose} would compete for the Lease {name}, \
                 and one would never run: join them with `alongside`, or give each its own"
            )));
        }
        let purpose = Arc::from(purpose);
        purposes.insert(lease_path, Arc::downgrade(&purpose));
        let terms = watch::Sender::new(vec![None; shards.unwrap_or(1)]);
        let is_sharded = shards.is_some();
        Ok(Self { api: Arc::new(api), name, views, terms, is_sharded, _purpose: purpose })
    }

    pub(crate) fn terms(&self) -> watch::Receiver<Terms> {
        self.terms.subscribe()
    }

    pub(crate) fn held_leases(&self) -> super::HeldLeases {
        self.api.held_leases.clone()
    }

    /// Competes until it is dropped, or a mistake in the setup shows.
    pub(crate) async fn compete(&self) -> Result<Infallible> {
        if self.is_sharded {
            return shards::compete(self).await;
        }
        let lock = shared_lock(self.api.clone(), self.name.clone());
        loop {
            let term = win(&lock, &self.views, &self.views).await?;
            self.serve(0, term, CancellationToken::new()).await;
        }
    }

    /// Has the views catch up, and then offers the shard for work until its term ends or it is recalled.
    pub(super) fn serve(
        &self,
        shard: usize,
        term: Term,
        recall: CancellationToken,
    ) -> impl Future<Output = ()> + use<> {
        let offer = Offer { terms: self.terms.clone(), shard, term: Arc::new(term) };
        let views = self.views.clone();
        async move {
            let Offer { terms, term, .. } = &offer;
            let serve = async {
                // A watch that has ended ends the term too.
                if views.catch_up().await.is_ok() {
                    terms.send_modify(|terms| terms[shard] = Some(term.clone()));
                }
                pending::<()>().await
            };
            if recall.run_until_cancelled(term.run(serve)).await.is_none() {
                term.stop_renewing();
            }
            recall.cancel();
        }
    }

    /// Releases each Lease once its running calls have ended. Drop [`compete`](Self::compete) first.
    pub(crate) async fn leave(&self) {
        self.api.holders.close();
        let withdraw = async {
            if self.is_sharded {
                self.api.delete(&shards::member_name(self), None).await;
            }
        };
        tokio::join!(withdraw, self.api.holders.wait());
    }
}

/// Dropping it takes its term out of the table.
struct Offer {
    terms: watch::Sender<Terms>,
    shard: usize,
    term: Arc<Term>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        // The shard's next term may be there already.
        let is_ours = |offered: &mut Arc<Term>| Arc::ptr_eq(offered, &self.term);
        self.terms.send_modify(|terms| drop(terms[self.shard].take_if(is_ours)));
    }
}
