//! How a consumer stands on the engine.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select_all},
};
use kube_vigil_proto::{Identity, Settings, Start, Time};

use super::{Monitor, driver, options::Cancellation, target::Target};
use crate::{Client, Error, Query, Result, object::Incoming};

/// What the engine hands to a sink, in order.
pub(crate) enum Delivery<'a> {
    Added(Incoming<'a>),
    Modified(Incoming<'a>),
    /// Without `last` the deletion is inferred, and `id` is the last state that was delivered.
    Deleted {
        id: &'a Identity,
        last: Option<Incoming<'a>>,
    },
    /// Until `ListEnded`, the events so far add up to no state that the server ever had. It comes
    /// again if the list has to start over.
    ListStarted,
    ListEnded,
    /// The initial state is complete. It comes once.
    Synced,
    /// Everything up to this version has been delivered, and a watch could resume from it.
    Reached(&'a str),
    /// The view's age has changed. This speaks of the deliveries before it.
    Claimed {
        /// The server's version at the time that the view is current as of, or empty.
        version: &'a str,
        /// By [`Monitor::now`]. `None` if the view is not current now.
        current_until: Option<Time>,
    },
    /// A list or an audit has compared all that was delivered with the server's state.
    Verified,
    /// The JSON of a bookmark's object.
    Bookmark(&'a [u8]),
    /// Headers, some of which are warnings.
    Warnings(&'a http::HeaderMap),
}

/// Its methods run on the engine's task, and must not block.
pub(crate) trait Sink: Send + 'static {
    fn deliver(&mut self, delivery: Delivery<'_>);

    /// Nothing more is waiting to be delivered right now.
    fn flush(&mut self) {}

    /// While this is pending the engine reads nothing, and counts the time as consumer lag. It is
    /// asked between chunks, so a full sink still gets the rest of one.
    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Called once, last. There is no error if the watch was closed.
    fn end(&mut self, error: Option<Error>);
}

/// A watch that is ready to start.
pub(crate) struct Engine {
    pub(super) client: Client,
    pub(super) target: Target,
    pub(super) settings: Settings,
    pub(super) cancellation: Option<Cancellation>,
    pub(super) monitor: Monitor,
}

impl<K> Query<K> {
    pub(crate) fn engine(&self) -> Result<Engine> {
        let options = &self.watch_options;
        let target = Target::of(self.collection()?, options.metadata_only);
        Ok(Engine::new(
            self.client.clone(),
            target,
            options.to_settings()?,
            options.cancellation.clone(),
        ))
    }
}

impl Engine {
    pub(super) fn new(
        client: Client,
        target: Target,
        settings: Settings,
        cancellation: Option<Cancellation>,
    ) -> Self {
        let monitor = Monitor::new(target.id(), target.resource.clone(), target.namespace.clone());
        Self { client, target, settings, cancellation, monitor }
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// Completes on [`Monitor::close`] or the query's cancellation, also after the watch has ended.
    pub(crate) fn closed(&self) -> BoxFuture<'static, ()> {
        let cancelled = self.cancellation.clone().map(FutureExt::boxed);
        select_all(cancelled.into_iter().chain([self.monitor.clone().closing().boxed()]))
            .map(drop)
            .boxed()
    }

    /// Carries on from an earlier run, which delivered `known` and all events up to `version`.
    /// Without a version, or if it has expired, a list finds the differences.
    pub(crate) fn restore(
        &mut self,
        known: Vec<Identity>,
        version: Option<String>,
        verified_ago: Option<Duration>,
    ) {
        self.settings.start = Start::Restored { known, version, verified_ago };
    }

    /// Keeps the watch from following its kind to another API version.
    pub(crate) fn pin_api_version(&mut self) {
        if let Some(kind) = &mut self.target.kind {
            kind.is_any_version = false;
        }
    }

    /// Runs until it fails, [`Monitor::close`] is called, or the query's cancellation fires.
    pub(crate) fn start(self, sink: impl Sink) {
        driver::spawn(self, Box::new(sink));
    }
}
