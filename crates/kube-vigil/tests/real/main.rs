//! Tests against a real API server.

mod fluent;

mod wait;

mod connect;
