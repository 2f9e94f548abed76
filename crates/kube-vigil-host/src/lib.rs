//! All that a binding to another language needs, so that the binding only converts types.
//!
//! A [`Session`] is one query's life. Options come in as JSON, and objects go out as JSON when the
//! host language asks for them. Nothing is pushed, so a blocked program is backpressure.
#![warn(missing_docs)]

mod callbacks;
mod connection;
mod error;
mod expiry;
mod feed;
mod handler;
mod json;
mod kind;
mod logs;
mod mirror;
mod options;
mod request;
mod session;
mod status;
mod store;
mod wait;

use std::collections::BTreeMap;

pub use error::{Error, Result};
pub use feed::Feed;
pub use json::to_json;
pub use mirror::Mirror;
pub use options::duration;
pub use session::Session;
pub use store::{Found, Store};

/// One state of one object.
pub type Object = kube_vigil::Object<serde_json::Value>;

type Event = kube_vigil::Event<serde_json::Value>;

/// Gives an option's name in the host language for its name in Rust, such as `max_staleness`.
pub type Spelling = fn(&str) -> String;

/// What a session needs to know of the language that it serves.
pub struct Host {
    /// How its options are named.
    pub spelling: Spelling,
    /// The environment as it sees it, which in a worker thread is not the process's.
    pub variables: BTreeMap<String, String>,
    /// PEM certificates that its own TLS trusts beside the usual ones. It may be empty.
    pub extra_authorities: String,
}
