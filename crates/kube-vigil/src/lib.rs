//! A Kubernetes watch that is either current or says that it is not.
//!
//! A [`Client`] finds its cluster as kubectl does. [`Client::kind`] gives a [`Query`], which reads
//! and writes, and starts all that watches:
//!
//! | Call | Gives |
//! |---|---|
//! | [`Query::watch`] | Events that add up to the server's state after any fault |
//! | [`Query::cache`] | A small store that knows its age |
//! | [`Query::watch_with`] | A handler that is retried, and can survive a crash |
//! | [`Cache::reconcile`] | An [operator's loop](reconcile) that never acts on a stale view |
//! | [`Query::wait_until`] | The moment at which a [condition](wait) holds |
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::Secret;
//! use kube_vigil::{Client, DurationExt};
//!
//! # async fn example() -> kube_vigil::Result<()> {
//! let secrets = Client::infer().await?.kind::<Secret>().in_namespace("auth");
//! let tokens = secrets.max_staleness(30.seconds()).cache().await?;
//! // While the view is stale this is an error, and not old data.
//! let token = tokens.get("auth", "token")?;
//! # Ok(()) }
//! ```
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `kube-5` | yes | The types of k8s-openapi and `kube` 5 as kinds, and a `kube::Client` from ours |
//! | `aws-lc-rs` | yes | TLS by aws-lc. Without it, turn on `ring`. |
//! | `cache` | yes | [`Cache`] |
//! | `file-checkpoint` | yes | [`FileCheckpoint`] |
//! | `reconcile` | yes | [Reconcilers](reconcile), and [leader election](lease) |
//! | `manifests` | yes | Reading and applying [files](Manifest) |
//! | `rules` | yes | Rules in CEL for when a kind is [ready](wait::ready) |
//! | `kube-runtime-5` | no | [Streams and stores](interop) for the `Controller` of `kube` 5 |
//! | `metrics` | no | Prometheus metrics |
//! | `admin` | no | A server for those metrics, and for probes |
//! | `testing` | no | A cluster in memory, for unit tests |
//!
//! News goes to `tracing`. A watch's [notices](Notice) have the target `kube_vigil::watch`. A
//! handler's failures are under `kube_vigil::handler`, and the news of logs under `kube_vigil::logs`.
#![warn(missing_docs)]

#[cfg(not(any(feature = "aws-lc-rs", feature = "ring")))]
compile_error!("kube-vigil needs a TLS provider: turn on its feature `aws-lc-rs` or `ring`");

#[cfg(feature = "admin")]
pub mod admin;
mod amend;
#[cfg(feature = "cache")]
mod cache;
mod call;
mod checkpoint;
mod clock;
mod connect;
mod discovery;
mod duration;
mod engine;
mod error;
mod failure;
mod fluent;
mod handler;
pub mod interop;
mod kind;
#[cfg(feature = "reconcile")]
pub mod lease;
mod listing;
mod logs;
#[cfg(feature = "manifests")]
mod manifest;
#[cfg(feature = "metrics")]
pub mod metrics;
mod object;
mod queue;
#[cfg(feature = "reconcile")]
pub mod reconcile;
pub mod relay;
mod selection;
#[cfg(feature = "testing")]
pub mod testing;
mod tracker;
pub mod wait;
mod watch;
mod wire;
mod writes;
mod yaml;

#[cfg(feature = "cache")]
pub use cache::{Cache, CacheBuilder, Mirror, Subscription};
pub use checkpoint::Checkpoint;
#[cfg(feature = "file-checkpoint")]
pub use checkpoint::FileCheckpoint;
pub use connect::{Client, ClientBuilder, KubeconfigExport};
pub use duration::DurationExt;
pub use engine::{
    Confirmation, Counters, Health, Lookup, MIN_STALENESS, Monitor, Notice, Notices, State,
    Unproven, Verb,
};
pub use error::{Error, ErrorKind, Reason, Result, Status, StatusCause};
pub use fluent::{
    Apply, Delete, Deletion, EditOutcome, List, ListStream, LogLines, Logs, Patch, Propagation,
    Query, RawRequest, RawResponse,
};
pub use handler::{HandlerBuilder, HandlerFailure, Handling, Role};
pub use kind::{ApiKind, Kind};
pub use logs::LogLine;
#[cfg(feature = "manifests")]
pub use manifest::{ApplyManifests, Manifest, WaitFiles};
pub use object::{Object, ObjectId, ObjectKey, OwnerReference};
pub use selection::{namespaces::NamespaceSet, spec::label_selector};
pub use wait::jsonpath::JsonPath;
pub use watch::{Event, Watch};
pub use wire::table::TABLE_MEMBER;

/// The manual's first operator is compiled with the other examples.
#[cfg(all(doctest, feature = "admin", feature = "kube-5"))]
#[doc = include_str!("../../../docs/guides/operators.md")]
struct OperatorsPage;
