//! Runs one watch: it takes a [`Source`], drives the state machine with tokio, and gives each
//! change to a [`Sink`].

mod driver;
mod exchange;
mod health;
mod memory;
mod monitor;
mod notice;
mod options;
mod probe;
mod report;
mod requests;
mod sink;
mod source;
mod start;
mod versions;

pub use self::{
    health::{Confirmation, Counters, Health, State, Unproven},
    monitor::Monitor,
    notice::{Notice, Notices},
};
pub(crate) use self::{
    options::Options,
    sink::{Delivery, Sink},
    source::{METADATA_LIST, NO_NAME, Source},
    start::{Engine, WatchSpec},
};
