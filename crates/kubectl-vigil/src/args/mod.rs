//! Arguments that the subcommands share.

mod connection;
pub mod duration;
pub mod flag;
mod lookup;
mod target;

pub use connection::ConnectionArgs;
pub use lookup::tell_of_retries;
pub use target::{KindsLookup, Target, TargetArgs, none_of};

/// The type of objects whose kind is named at run time.
pub type Untyped = serde_json::Value;
