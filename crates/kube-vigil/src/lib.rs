//! A Kubernetes watch that is either current or says that it is not.
#![warn(missing_docs)]

mod cache;

mod checkpoint;

mod connect;

mod discovery;

mod duration;

mod error;

mod fluent;

mod handler;

#[cfg(feature = "kube-5")]
mod interop;

#[doc(hidden)]
pub mod internal;

mod kind;

#[cfg(feature = "metrics")]
pub mod metrics;

mod object;

mod refusal;

pub mod wait;

mod watch;

pub use cache::{Cache, CacheBuilder, Subscription};

pub use checkpoint::{Checkpoint, FileCheckpoint};

pub use connect::{Client, ClientBuilder};

pub use duration::DurationExt;

pub use error::{Error, ErrorKind, Result, Status, StatusCause};

pub use fluent::{
    Apply, Delete, Deletion, List, ListStream, LogLine, LogLines, Logs, Patch, Propagation, Query,
    RawRequest, RawResponse,
};

pub use handler::{HandlerBuilder, HandlerFailure, Handling};

pub use kind::{ApiKind, Kind};

pub use object::{Object, ObjectId};

pub use watch::{Confirmation, Counters, Event, Health, Monitor, Notice, Notices, State, Watch};
