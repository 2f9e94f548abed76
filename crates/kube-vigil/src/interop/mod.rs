//! Working with kube-rs. Each of its major versions has a module and features of its own.

#[cfg(feature = "kube-5")]
pub mod kube5;
