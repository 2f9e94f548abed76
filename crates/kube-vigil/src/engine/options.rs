//! What the user chooses about a watch.

use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use kube_vigil_proto::{Settings, Start, StreamingLists};

use crate::{Result, error::invalid};

pub(crate) type Cancellation = Shared<BoxFuture<'static, ()>>;

#[derive(Clone, Default, derive_more::Debug)]
#[debug("{settings:?}")]
pub(crate) struct Options {
    pub(crate) metadata_only: bool,
    /// Each object comes with its row of the server's Table.
    pub(crate) as_table: bool,
    pub(crate) from_version: Option<String>,
    pub(crate) relist_if_expired: bool,
    pub(crate) accepts_unproven: bool,
    pub(crate) settings: Settings,
    pub(crate) cancellation: Option<Cancellation>,
}

/// The least that [`Query::max_staleness`](crate::Query::max_staleness) takes.
pub const MIN_STALENESS: Duration = kube_vigil_proto::MIN_STALENESS;

impl Options {
    pub(super) fn to_settings(&self) -> Result<Settings> {
        let Settings { max_staleness, audit_interval, .. } = self.settings;
        for (option, given, least) in [
            ("max_staleness", max_staleness, MIN_STALENESS),
            ("audit_interval", audit_interval, Duration::from_secs(1)),
        ] {
            if let Some(given) = given.filter(|given| *given < least) {
                let problem = format!(" must be {least:?} or more, not {given:?}");
                return Err(invalid("").then_option(option, problem));
            }
        }
        // To Kubernetes these two mean "no particular version".
        let start =
            match self.from_version.clone().filter(|version| !matches!(&**version, "" | "0")) {
                Some(version) => Start::At { version, relist_if_expired: self.relist_if_expired },
                None => self.settings.start.clone(),
            };
        // As a Table, the bookmark that ends a streaming list loses its mark.
        let streaming_lists =
            if self.as_table { StreamingLists::Never } else { self.settings.streaming_lists };
        Ok(Settings { start, streaming_lists, ..self.settings.clone() })
    }
}
