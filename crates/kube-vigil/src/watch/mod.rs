//! Drives the state machine with tokio, and gives its events to a stream or another sink.

mod driver;
mod exchange;
mod health;
mod memory;
mod monitor;
mod notice;
mod options;
mod probe;
mod queue;
pub(crate) mod relay;
mod report;
mod requests;
mod sink;
mod stream;
mod target;
mod versions;

pub use self::{
    health::{Confirmation, Counters, Health, State, Unproven},
    monitor::Monitor,
    notice::{Notice, Notices},
    stream::{Event, Watch},
};
pub(crate) use self::{
    options::Options,
    queue::Queue,
    sink::{Delivery, Engine, Sink},
    target::{METADATA_LIST, NO_NAME},
};
