//! From what the user asked for to a running watch.

use std::time::Duration;

use futures_util::{
    FutureExt,
    future::{BoxFuture, select_all},
};
use kube_vigil_proto::{Identity, Settings, Start};

use super::{Monitor, Options, Sink, Source, driver, namespaces, options::Cancellation};
use crate::{Client, Result, selection::Selection};

/// What to watch and how, not yet checked.
#[derive(Clone, derive_more::Debug)]
#[debug("{selection:?}")]
pub(crate) struct WatchSpec {
    pub(crate) client: Client,
    pub(crate) selection: Selection,
    pub(crate) options: Options,
}

impl WatchSpec {
    pub(crate) fn engine(&self) -> Result<Engine> {
        let Self { client, selection, options } = self;
        let mut source = Source::of(selection.widened().collection()?, options.metadata_only);
        source.as_table = options.as_table;
        let mut engine = Engine::new(
            client.clone(),
            source,
            options.to_settings()?,
            options.cancellation.clone(),
        );
        if options.accepts_unproven {
            engine.monitor.accept_unproven();
        }
        if let Some(chosen) = &selection.namespaces {
            let spec = Self { selection: selection.widened(), ..self.clone() };
            namespaces::Plan::attach(spec, chosen.clone(), &mut engine)?;
        }
        Ok(engine)
    }
}

/// A watch that is ready to start.
pub(crate) struct Engine {
    pub(super) client: Client,
    pub(super) source: Source,
    pub(super) settings: Settings,
    pub(super) cancellation: Option<Cancellation>,
    pub(super) monitor: Monitor,
    /// With these, it starts a watch in each namespace, and none of its own.
    pub(super) namespaces: Option<Box<namespaces::Plan>>,
}

impl Engine {
    pub(crate) fn new(
        client: Client,
        source: Source,
        settings: Settings,
        cancellation: Option<Cancellation>,
    ) -> Self {
        let monitor = Monitor::new(source.id(), source.resource.clone(), source.namespace.clone());
        Self { client, source, settings, cancellation, monitor, namespaces: None }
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
        if let Some(kind) = &mut self.source.kind {
            kind.is_any_version = false;
        }
    }

    /// Runs until it fails, [`Monitor::close`] is called, or the query's cancellation fires.
    pub(crate) fn start(mut self, sink: impl Sink) {
        if let Some(namespaces) = self.namespaces.take() {
            return namespaces.start(self, Box::new(sink));
        }
        #[cfg(feature = "testing")]
        if self.client.is_in_memory() {
            self.client.extension::<Started>().0.lock().push(self.monitor.clone());
        }
        driver::spawn(self, Box::new(sink));
    }
}

/// The watches that were started on a client in memory.
#[cfg(feature = "testing")]
#[derive(Default)]
pub(crate) struct Started(pub(crate) parking_lot::Mutex<Vec<Monitor>>);
