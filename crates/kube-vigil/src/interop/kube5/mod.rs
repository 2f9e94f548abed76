//! Working with `kube` 5.
//!
//! The feature `kube-5` makes its resources [kinds](crate::Kind), and adds
//! [`Client::to_kube`](crate::Client::to_kube). The feature `kube-runtime-5` adds the functions of
//! this module, which feed its `Controller`.

mod client;
#[cfg(feature = "kube-runtime-5")]
mod reflector;

#[cfg(feature = "kube-runtime-5")]
pub use self::reflector::{Reflector, controller_source, trigger_source};
