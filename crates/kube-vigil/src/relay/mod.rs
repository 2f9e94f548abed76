//! For a proxy: serves another program's watches and followed logs through faults, and passes its
//! other requests on. It has the types of `http` 1, `http-body` 1 and `bytes` 1.
//!
//! ```no_run
//! use kube_vigil::relay::{Relay, RelayRequest, Relayed};
//!
//! # async fn example(k8s: kube_vigil::Client) -> kube_vigil::Result<()> {
//! let mut request = RelayRequest::default();
//! request.path = "/api/v1/namespaces/ci/pods".into();
//! let mut relay = Relay::start(&k8s, request);
//! while let Some(item) = relay.next().await {
//!     if let Relayed::Change(verb, object) = item? {
//!         println!("{} {}", verb.as_str(), object.name());
//!     }
//! }
//! # Ok(()) }
//! ```

mod table;
mod watch;

pub use self::{
    table::{TablePage, TablePages},
    watch::{Relay, RelayRequest, Relayed},
};
pub use crate::{
    connect::{Heartbeat, ResponseBody, Transport},
    logs::{LogRelay, LogRequest},
    wire::status::from_response as refusal,
};
