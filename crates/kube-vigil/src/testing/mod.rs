//! Unit tests that need no cluster, no socket and no real time.
//!
//! A [`Cluster`] lives in memory, and a [`Feed`] puts objects into it by hand. Its
//! [client](Cluster::client) is an ordinary one, so the watches, caches, handlers and reconcilers
//! that a test runs are the real ones.
//!
//! ```
//! use k8s_openapi::api::core::v1::Secret;
//! use kube_vigil::{ErrorKind, testing::Cluster};
//! use serde_json::json;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> kube_vigil::Result<()> {
//! // In a function with #[tokio::test(start_paused = true)]:
//! let secrets = Cluster::start().await?.feed::<Secret>();
//! let tokens = secrets.query().cache().await?;
//!
//! secrets.put(json!({"metadata": {"name": "token"}})).await?;
//! assert!(tokens.get("default", "token")?.is_some());
//!
//! secrets.go_stale().await?;
//! assert_eq!(tokens.get("default", "token").unwrap_err().kind(), ErrorKind::Stale);
//! secrets.go_live().await?;
//! assert!(tokens.fresh().is_ok());
//! # Ok(()) }
//! ```
//!
//! For a function that only takes an [`Object`](crate::Object), an [`Event`](crate::Event) or an
//! [`Error`](crate::Error), there are [`object`], [`added`] and its siblings, and [`error`].

mod cluster;
mod collection;
mod edits;
mod feed;
mod reads;
mod server;
mod values;
mod writes;

pub use self::{
    cluster::Cluster,
    feed::Feed,
    values::{added, api_error, deleted, error, inferred_deletion, modified, object, resynced},
    writes::Write,
};
