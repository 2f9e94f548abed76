//! Where events wait for their consumer.

mod bounded;
mod merge;

pub(crate) use self::{
    bounded::Queue,
    merge::{Merge, MergingQueue, merge},
};
