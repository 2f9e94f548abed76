//! Where events wait for their consumer, and keys for a worker.

mod attempt;
mod bounded;
mod filter;
mod merge;
mod work;

#[cfg(feature = "cache")]
pub(crate) use self::merge::{MergingQueue, merged};
#[cfg(feature = "reconcile")]
pub(crate) use self::{attempt::Aborted, work::Started};
pub(crate) use self::{
    attempt::attempt,
    bounded::Queue,
    filter::ChangeFilter,
    merge::{Merge, merge},
    work::{Policy, Priority, Turn, WorkQueue},
};
