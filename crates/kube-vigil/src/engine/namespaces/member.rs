//! The watch of one namespace among several.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use kube_vigil_proto::Identity;
use parking_lot::Mutex;

use super::Supervisor;
use crate::{
    Error,
    engine::{Delivery, Engine, Monitor, Sink, Verb},
};

pub(super) struct Member {
    pub(super) monitor: Monitor,
    /// Until its turn to start has come.
    pub(super) engine: Option<Engine>,
    /// By name, the objects that the sink has, and must be told of when the namespace leaves.
    pub(super) known: HashMap<Box<str>, Identity>,
    pub(super) is_synced: bool,
}

impl Member {
    pub(super) fn new(mut engine: Engine, restored: Option<Vec<Identity>>) -> Self {
        let known = restored.iter().flatten().map(|id| (id.name().into(), id.clone())).collect();
        if let Some(restored) = restored {
            engine.restore(restored, None, None);
        }
        Self { monitor: engine.monitor.clone(), engine: Some(engine), known, is_synced: false }
    }
}

/// A watch that was never started has no task to tell of its end.
impl Drop for Member {
    fn drop(&mut self) {
        self.monitor.close();
        if self.engine.is_some() {
            self.monitor.finish(Default::default(), None);
        }
    }
}

/// A watch may deliver a little more after its namespace has left, and that is dropped.
pub(super) struct MemberSink {
    pub(super) supervisor: Arc<Supervisor>,
    pub(super) namespace: String,
    pub(super) monitor: Monitor,
}

impl MemberSink {
    fn member<'a>(&self, all: &'a mut BTreeMap<String, Member>) -> Option<&'a mut Member> {
        all.get_mut(&self.namespace).filter(|it| it.monitor.is(&self.monitor))
    }
}

impl Sink for MemberSink {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        let state = &mut *self.supervisor.state.lock();
        let Some(member) = self.member(&mut state.members) else { return };
        if !member.is_synced && matches!(delivery, Delivery::Change(_) | Delivery::Synced) {
            state.progressed_at = self.monitor.now();
        }
        match &delivery {
            Delivery::Change(change) if matches!(change.verb, Verb::Deleted { .. }) => {
                member.known.remove(change.id.name());
            }
            Delivery::Change(change) => {
                member.known.insert(change.id.name().into(), change.id.clone());
            }
            Delivery::Synced => {
                member.is_synced = true;
                self.monitor.tell_if_held_back(false);
                state.sink.deliver_from(&self.namespace, delivery);
                return self.supervisor.tell_of_sync(state);
            }
            _ => {}
        }
        state.sink.deliver_from(&self.namespace, delivery);
    }

    fn flush(&mut self) {
        self.supervisor.state.lock().sink.flush();
    }

    /// A sink keeps one waker, so it is given one that wakes all who may wait for it.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Supervisor { state, paused, .. } = &*self.supervisor;
        let (mut state, all) = (state.lock(), Waker::from(paused.clone()));
        paused.0.lock().entry(self.monitor.address()).or_insert_with(|| cx.waker().clone());
        state.sink.poll_ready(&mut Context::from_waker(&all))
    }

    fn end(&mut self, error: Option<Error>) {
        self.supervisor.paused.0.lock().remove(&self.monitor.address());
        let has_left = self.member(&mut self.supervisor.state.lock().members).is_none();
        if !has_left {
            let context = format!("in the namespace {}", self.namespace);
            self.supervisor.end(error.map(|error| error.context(context)));
        }
    }
}

/// By the address of its monitor, each watch that has asked the sink since that last woke them.
#[derive(Default)]
pub(super) struct PausedWatches(Mutex<HashMap<usize, Waker>>);

impl Wake for PausedWatches {
    fn wake(self: Arc<Self>) {
        std::mem::take(&mut *self.0.lock()).into_values().for_each(Waker::wake);
    }
}
