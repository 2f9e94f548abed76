//! A session's health and notices, also from before it has a watch.

use std::{future::ready, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream, stream::BoxStream};
use kube_vigil::{Error, Monitor, Notice, State};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::Spelling;

type Notices = BoxStream<'static, Value>;

pub(crate) struct Status {
    spelling: Spelling,
    monitor: Arc<Mutex<Option<Monitor>>>,
    lookup_fault: Mutex<Option<Error>>,
    /// Sends each fault of the lookup, and last the watch's own notices.
    sender: Mutex<Option<mpsc::UnboundedSender<Notices>>>,
    pub(crate) notices: tokio::sync::Mutex<Notices>,
}

impl Status {
    pub(crate) fn new(spelling: Spelling) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let notices = stream::poll_fn(move |cx| receiver.poll_recv(cx)).flatten().boxed().into();
        let (monitor, lookup_fault) = Default::default();
        Self { spelling, monitor, lookup_fault, sender: Some(sender).into(), notices }
    }

    pub(crate) fn report_lookup_fault(&self, error: &Error) {
        let error = error.clone().respell(self.spelling);
        let notice = json!({"type": "NetworkError", "error": error});
        *self.lookup_fault.lock() = Some(error);
        if let Some(sender) = &*self.sender.lock() {
            let _ = sender.send(stream::iter([notice]).boxed());
        }
    }

    pub(crate) fn follow(&self, monitor: Monitor) {
        let notices = notices_of(&monitor, self.spelling);
        self.pass_on(monitor, notices);
    }

    /// For a handler under a Lease, which has a new watch in each role. Each says `Live` once it is,
    /// because the one before it may have ended stale.
    pub(crate) fn follow_each(
        &self,
        first: Monitor,
        all: impl Stream<Item = Monitor> + Send + 'static,
    ) {
        let (present, spelling) = (self.monitor.clone(), self.spelling);
        let notices = all.flat_map(move |monitor| {
            let notices = notices_of(present.lock().insert(monitor.clone()), spelling);
            let live = async move { monitor.until(|health| health.state == State::Live).await };
            let live =
                stream::once(live).filter_map(|it| ready(it.ok().map(|_| json!({"type": "Live"}))));
            stream::select(notices, live)
        });
        self.pass_on(first, notices);
    }

    fn pass_on(&self, monitor: Monitor, notices: impl Stream<Item = Value> + Send + 'static) {
        *self.monitor.lock() = Some(monitor);
        if let Some(sender) = self.sender.lock().take() {
            let _ = sender.send(notices.boxed());
        }
    }

    /// From this moment, a cache's view no longer passes as current.
    pub(crate) fn close(&self) {
        self.sender.lock().take();
        if let Some(monitor) = &*self.monitor.lock() {
            monitor.close();
        }
    }

    /// `lag` is how long events have waited in places that the watch does not know of.
    pub(crate) fn health(&self, lag: Duration) -> Value {
        let Some(mut health) = self.monitor.lock().as_ref().map(Monitor::health) else {
            return json!({
                "state": State::Syncing, "synced": false, "objects": 0, "ageSeconds": null,
                "unproven": null, "lastError": *self.lookup_fault.lock(), "failuresInARow": 0,
                "consumerLagSeconds": 0,
            });
        };
        health.last_error = health.last_error.map(|error| error.respell(self.spelling));
        health.consumer_lag = health.consumer_lag.max(lag);
        json!(health)
    }
}

fn notices_of(monitor: &Monitor, spelling: Spelling) -> impl Stream<Item = Value> + use<> {
    monitor.notices().filter_map(move |notice| {
        ready(match notice {
            // These are routine, and would wake the program for nothing.
            Notice::VersionAdvanced { .. } | Notice::Bookmark { .. } => None,
            Notice::GaveUp { error, .. } => {
                Some(json!({"type": "GaveUp", "error": error.respell(spelling)}))
            }
            notice => Some(json!(notice)),
        })
    })
}
