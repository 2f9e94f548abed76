//! Tests against a real API server.

mod cache;

mod connect;

mod fluent;

#[cfg(feature = "testing")]
mod in_memory;

mod namespaces;

mod protobuf;

mod reconcile;

mod stage;

mod takeovers;

mod wait;

mod watch;

mod handler;
