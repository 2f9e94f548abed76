//! Drives the state machine with tokio, and gives its events to a stream or another sink.

mod driver;
mod exchange;
mod health;
mod monitor;
mod notice;
mod options;
mod queue;
pub(crate) mod relay;
mod report;
mod sink;
mod stream;
mod target;

pub use self::{
    health::{Confirmation, Counters, Health, State},
    monitor::Monitor,
    notice::{Notice, Notices},
    stream::{Event, Watch},
};
pub(crate) use self::{
    options::Options,
    queue::Queue,
    sink::{Delivery, Engine, Sink},
};
