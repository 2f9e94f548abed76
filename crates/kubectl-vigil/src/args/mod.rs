//! Arguments that the subcommands share.

mod connection;
pub mod duration;
mod target;

pub use connection::ConnectionArgs;
pub use target::{Patience, Target, TargetArgs, none_of};

/// The type of objects whose kind is named at run time.
pub type Untyped = serde_json::Value;
