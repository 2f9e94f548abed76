//! The decisions of a kube-vigil watch, with no I/O and no clock.
//!
//! This crate promises no stability. Depend on `kube-vigil`.

mod backoff;
mod frame;
mod identity;
mod known;
mod liveness;
mod machine;
mod message;
mod scan;
mod settings;
pub mod version;

pub use frame::{BadData, EventFramer, EventType, ListFrame, ListFramer, Page, WatchFrame};
pub use identity::Identity;
pub use liveness::Proof;
pub use machine::{Machine, Snapshot};
pub use message::{
    Ending, Event, Failure, Input, Notice, Output, Protocol, Request, RequestId, Step,
};
pub use scan::{MAX_DEPTH, MAX_OBJECT_BYTES, Outline, Scanned, scan_object};
pub use settings::{MIN_STALENESS, Settings, Start};

/// A moment, as the time since any origin that the caller likes.
pub type Time = std::time::Duration;
