//! The decisions of a kube-vigil watch, with no I/O and no clock.
//!
//! This crate promises no stability. Depend on `kube-vigil`.

mod frame;
mod identity;
mod scan;
pub mod version;

pub use frame::{BadData, EventFramer, EventType, ListFrame, ListFramer, Page, WatchFrame};
pub use identity::Identity;
pub use scan::{MAX_DEPTH, MAX_OBJECT_BYTES, Scanned, scan_object};
