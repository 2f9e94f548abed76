//! Tests against a real API server.

mod cache;

mod connect;

mod fluent;

mod protobuf;

mod reconcile;

mod stage;

mod wait;

mod watch;

mod handler;
