//! The watch engine, through the public API.

mod audit;
mod bad_input;
mod bends;
mod lists;
mod liveness;
mod metrics;
mod options;
mod recovery;
mod stopping;
