//! A Kubernetes watch that is either current or says that it is not.
#![warn(missing_docs)]

mod connect;

mod discovery;

mod error;

mod fluent;

#[cfg(feature = "kube-5")]
mod interop;

mod kind;

mod refusal;

mod watch;

pub use connect::{Client, ClientBuilder};

pub use error::{Error, ErrorKind, Result, Status, StatusCause};

pub use fluent::Query;

pub use kind::{ApiKind, Kind};
