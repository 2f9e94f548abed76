//! Where handlers keep their progress between runs.

mod cluster;
#[cfg(feature = "file-checkpoint")]
mod file;
mod journal;
#[cfg(feature = "reconcile")]
mod memory;
mod records;
#[cfg(feature = "file-checkpoint")]
mod storage;

pub(crate) use cluster::Cluster;
#[cfg(feature = "file-checkpoint")]
pub use file::FileCheckpoint;
use futures_util::{FutureExt, future::BoxFuture};
pub(crate) use journal::Journal;
#[cfg(feature = "file-checkpoint")]
pub(crate) use journal::describe;
#[cfg(feature = "reconcile")]
pub(crate) use memory::Memory;
pub(crate) use records::{Header, Progress, Record, Saved};

use crate::{Error, ErrorKind, Result};

/// A durable map of strings for each watch. [`FileCheckpoint`] is one; a database table or a
/// Redis hash would do as well.
///
/// Keys and values are opaque and short. They hold names, UIDs and versions, never a body. An
/// error from either method ends the handling with [`ErrorKind::Checkpoint`].
///
/// Keeping a second process or handler out is up to the implementation.
pub trait Checkpoint: Send + Sync + 'static {
    /// Why a call failed.
    type Error: std::fmt::Display;

    /// Every key and value saved under this watch's id, in any order. Empty on the first run.
    fn load(
        &self,
        watch: &str,
    ) -> impl Future<Output = Result<Vec<(String, String)>, Self::Error>> + Send;

    /// Sets each key, or removes it where the value is `None`. It must apply all of the changes or
    /// none, and return only once they would survive a crash. Calls for one watch never overlap.
    fn save(
        &self,
        watch: &str,
        changes: Vec<(String, Option<String>)>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

pub(crate) type Changes = Vec<(String, Option<String>)>;

/// One handling's hold on its part of a checkpoint. Only a file has anything to hold.
#[derive(Default)]
pub(crate) struct Claim {
    _guard: Option<tokio::sync::OwnedMutexGuard<()>>,
    /// The cluster of the watches that are there already. A new one must not bring in another.
    cluster: Option<Cluster>,
}

/// [`Checkpoint`] as a trait object.
pub(crate) trait Store: Send + Sync {
    fn claim<'a>(&'a self, watch: &'a str) -> BoxFuture<'a, Result<Claim>>;
    fn load<'a>(&'a self, watch: &'a str) -> BoxFuture<'a, Result<Vec<(String, String)>>>;
    fn save<'a>(&'a self, watch: &'a str, changes: Changes) -> BoxFuture<'a, Result<()>>;
}

impl<C: Checkpoint> Store for C {
    #[cfg_attr(not(feature = "file-checkpoint"), allow(unused_variables))]
    fn claim<'a>(&'a self, watch: &'a str) -> BoxFuture<'a, Result<Claim>> {
        #[cfg(feature = "file-checkpoint")]
        if let Some(file) = (self as &dyn std::any::Any).downcast_ref::<FileCheckpoint>() {
            return file.claim(watch).boxed();
        }
        std::future::ready(Ok(Claim::default())).boxed()
    }

    fn load<'a>(&'a self, watch: &'a str) -> BoxFuture<'a, Result<Vec<(String, String)>>> {
        Checkpoint::load(self, watch).map(|loaded| loaded.map_err(failure)).boxed()
    }

    fn save<'a>(&'a self, watch: &'a str, changes: Changes) -> BoxFuture<'a, Result<()>> {
        Checkpoint::save(self, watch, changes).map(|saved| saved.map_err(failure)).boxed()
    }
}

pub(crate) fn failure(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Checkpoint, cause.to_string())
}
