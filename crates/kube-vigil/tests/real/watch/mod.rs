//! The watch engine, through the public API.

mod audit;
mod bad_input;
mod lists;
mod liveness;
mod options;
mod recovery;
mod stopping;
