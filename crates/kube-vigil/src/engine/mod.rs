//! Runs one watch: it takes a [`Source`], drives the state machine with tokio, and gives each
//! change to a [`Sink`].

mod change;
mod driver;
mod exchange;
mod health;
mod lookup;
mod memory;
mod monitor;
mod namespaces;
mod notice;
mod options;
mod probe;
mod report;
mod requests;
mod sink;
mod source;
mod start;
mod versions;

#[cfg(feature = "manifests")]
pub(crate) use self::lookup::{Search, Wanted};
#[cfg(feature = "reconcile")]
pub(crate) use self::source::fnv1a;
#[cfg(feature = "testing")]
pub(crate) use self::start::Started;
pub(crate) use self::{
    change::Change,
    monitor::HandlerCounts,
    options::{Cancellation, Options},
    sink::{Delivery, Sink},
    source::Source,
    start::{Engine, WatchSpec},
};
pub use self::{
    change::Verb,
    health::{Confirmation, Counters, Health, State, Unproven},
    lookup::Lookup,
    monitor::Monitor,
    notice::{Notice, Notices},
    options::MIN_STALENESS,
};
