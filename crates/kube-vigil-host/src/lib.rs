//! All that a binding to another language needs, so that the binding only converts types.
//!
//! A [`Session`] is one query's life. Options come in as JSON, and objects go out as JSON when the
//! host language asks for them. Nothing is pushed, so a blocked program is backpressure.
#![warn(missing_docs)]

mod change;
mod connection;
mod delivered;
mod error;
mod expiry;
mod feed;
mod kind;
mod options;
mod retries;
mod session;
mod status;

pub use change::to_json;
pub use error::{Error, Result};
pub use feed::Feed;
pub use options::duration;
pub use session::Session;

/// A cache. Its objects stay here, compressed, until the host language reads them.
pub type Store = kube_vigil::Cache<serde_json::Value>;

/// One state of one object.
pub type Object = kube_vigil::Object<serde_json::Value>;

/// Gives an option's name in the host language for its name in Rust, such as `max_staleness`.
pub type Spelling = fn(&str) -> String;
