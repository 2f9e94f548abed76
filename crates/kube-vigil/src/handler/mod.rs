//! Runs a handler for each event until it succeeds.
//!
//! Each watch fills a ledger of its own, and one dispatcher calls the handler for all of them. That
//! is a *session*. Under a Lease there is one for each term, and `replica` fills the time between.

mod backlog;
mod builder;
mod dispatch;
mod frontier;
mod handling;
mod intake;
mod ledger;
mod progress;
#[cfg(feature = "reconcile")]
mod replica;
mod session;
mod watch;

pub use self::{
    builder::HandlerBuilder,
    dispatch::HandlerFailure,
    handling::{Handling, Role},
};
