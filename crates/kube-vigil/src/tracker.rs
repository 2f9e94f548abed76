//! Follows a query for a wait or a log: by a watch, or by polling where the server allows none.

use std::task::{Context, Poll};

use kube_vigil_proto::{Basis, Polling};

use crate::{
    Error, ErrorKind, Event, Monitor, Object, Result, State,
    clock::Instant,
    engine::{Delivery, WatchSpec},
    queue::Queue,
};

pub(crate) enum Step<K> {
    Event(Event<K>),
    /// Whether the events so far add up to a state that the server had.
    Whole(bool),
    /// Until when the events so far are current enough. The health is ahead of the events that
    /// still wait in the queue, so this comes with them.
    CurrentUntil(Option<Instant>),
    /// No proof can be had from the watch, so that time stands.
    Unproven,
    /// Until the view is current again, its states may be of a history that etcd has abandoned.
    RolledBack,
}

pub(crate) struct Tracker<K>(Queue<Step<K>>);

impl<K: 'static> Tracker<K> {
    pub(crate) fn start(mut spec: WatchSpec) -> Self {
        spec.options.settings.polling = Polling::Lists;
        let engine = spec.engine();
        let monitor = engine.as_ref().ok().map(|engine| engine.monitor().clone());
        let needs_proof = !spec.options.accepts_unproven;
        let queue = Queue::start(engine, move |delivery| match delivery {
            Delivery::ListStarted => Some((Step::Whole(false), 0)),
            Delivery::RolledBack => Some((Step::RolledBack, 0)),
            Delivery::ListEnded => Some((Step::Whole(true), 0)),
            Delivery::Claimed { basis: Some(Basis::Presumed(_)), .. } if needs_proof => {
                Some((Step::Unproven, 0))
            }
            Delivery::Claimed { current_until, .. } => {
                let until = monitor.as_ref().zip(current_until).map(|(it, time)| it.instant(time));
                Some((Step::CurrentUntil(until), 0))
            }
            delivery => {
                let event = Event::from_delivery(delivery)?;
                let size = event.object().map_or(0, Object::size);
                Some((Step::Event(event), size))
            }
        });
        Self(queue)
    }
}

impl<K> Tracker<K> {
    /// There is no end but an error, so that nobody goes on without this view.
    pub(crate) fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<Step<K>>> {
        let cancelled = || Err(Error::new(ErrorKind::Closed, "the wait was cancelled"));
        self.0.poll_next(cx).map(|step| step.unwrap_or_else(cancelled))
    }

    /// Asks for a list at once. False if the watch is recovering or listing anyway.
    pub(crate) fn list_again(&self) -> bool {
        let is_connected = matches!(self.monitor().state(), State::Live | State::Stale);
        if is_connected {
            self.monitor().relist_now();
        }
        is_connected
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        self.0.monitor()
    }
}
