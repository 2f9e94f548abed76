//! Where events wait for their consumer, and keys for a worker.

mod attempt;
mod bounded;
mod filter;
mod merge;
mod work;

pub(crate) use self::{
    attempt::{Aborted, attempt},
    bounded::Queue,
    filter::ChangeFilter,
    merge::{Merge, MergingQueue, merge},
    work::{Policy, Priority, Started, Turn, WorkQueue},
};
