//! Configuration, credentials, TLS and the connection pool.
//!
//! Each module uses only those that stand before it in `tests/layers.rs`.

mod basic_auth;
#[cfg(target_os = "linux")]
mod batching;
mod body;
mod builder;
mod client;
mod config;
mod credentials;
mod dial;
mod endpoint;
mod gzip;
mod io;
mod pool;
mod single_flight;
#[cfg(feature = "metrics")]
pub(crate) mod tally;
mod tls;
mod transport;
mod tunnel;
mod websocket;

#[cfg(feature = "kube-5")]
pub(crate) use self::pool::Http1Only;
#[cfg(feature = "testing")]
pub(crate) use self::{body::RequestBody, client::Responder};
pub use self::{
    body::ResponseBody,
    builder::ClientBuilder,
    client::Client,
    config::KubeconfigExport,
    transport::{Heartbeat, Transport},
};
pub(crate) use self::{
    gzip::{Compressible, Uncompressed},
    pool::{ConnectionHandle, Preference},
    transport::is_true,
    websocket::{Upgraded, has_just_gone_silent, send_watch},
};
