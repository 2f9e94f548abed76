//! Reads containers' logs, and follows them through faults, restarts and new pods.
//!
//! [`reader`] decides all about one container's log. [`container`] runs it for our own streams of
//! lines, and [`relay`] for another program's request.

mod container;
mod kubelet;
mod line;
mod ownership;
mod piece;
mod pod;
mod pods;
mod position;
mod reader;
mod relay;
mod source;

use std::time::Duration;

pub use self::{
    line::LogLine,
    relay::{LogRelay, LogRequest},
};
pub(crate) use self::{pod::Containers, pods::read, reader::LogOptions};

/// Which logs to read, and how.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) log: LogOptions,
    pub(crate) containers: Containers,
    pub(crate) start_timeout: Option<Duration>,
    pub(crate) most_requests: Option<usize>,
}
