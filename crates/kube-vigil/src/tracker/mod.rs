//! Follows a query for a wait or a log: by a watch, or by polling where the server allows none.

mod poller;

use std::{
    collections::HashMap,
    task::{Context, Poll, ready},
};

use self::poller::Poller;
use crate::clock::Instant;
use crate::{
    Error, ErrorKind, Event, Health, Object, ObjectId, ObjectKey, Result, State,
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
}

pub(crate) struct Tracker<K> {
    spec: WatchSpec,
    mode: Mode<K>,
    /// What was delivered, so that a poller can tell what is gone.
    known: HashMap<ObjectKey, ObjectId>,
}

enum Mode<K> {
    Watching(Queue<Step<K>>),
    Polling(Box<Poller<K>>),
}

impl<K: 'static> Tracker<K> {
    pub(crate) fn start(spec: WatchSpec) -> Self {
        let engine = spec.engine();
        let monitor = engine.as_ref().ok().map(|engine| engine.monitor().clone());
        let needs_proof = !spec.options.accepts_unproven;
        let queue = Queue::start(engine, move |delivery| match delivery {
            Delivery::ListStarted => Some((Step::Whole(false), 0)),
            Delivery::ListEnded => Some((Step::Whole(true), 0)),
            Delivery::Claimed { is_presumed: true, .. } if needs_proof => Some((Step::Unproven, 0)),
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
        Self { spec, mode: Mode::Watching(queue), known: HashMap::new() }
    }

    /// There is no end but an error, so that nobody goes on without this view.
    pub(crate) fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<Step<K>>> {
        let step = match &mut self.mode {
            Mode::Polling(poller) => ready!(poller.poll_step(cx, &self.known))?,
            Mode::Watching(queue) => match ready!(queue.poll_next(cx)).ok_or_else(cancelled)? {
                Err(refusal) if matches!(refusal.code(), Some(403 | 405)) => {
                    self.mode = Mode::Polling(Box::new(Poller::new(self.spec.clone(), refusal)));
                    return self.poll_step(cx);
                }
                step => step?,
            },
        };
        match &step {
            Step::Event(Event::Deleted { id, .. }) => drop(self.known.remove(&id.key())),
            Step::Event(event) => self.known.extend(event.id().map(|id| (id.key(), id.clone()))),
            Step::Whole(_) | Step::CurrentUntil(_) | Step::Unproven => {}
        }
        Poll::Ready(Ok(step))
    }
}

impl<K> Tracker<K> {
    /// Asks for a list at once. False if the watch is recovering or listing anyway.
    pub(crate) fn list_again(&mut self) -> bool {
        match &mut self.mode {
            Mode::Polling(poller) => poller.hurry(),
            Mode::Watching(queue)
                if matches!(queue.monitor().state(), State::Live | State::Stale) =>
            {
                queue.monitor().relist_now();
            }
            Mode::Watching(_) => return false,
        }
        true
    }

    pub(crate) fn state(&self) -> State {
        match &self.mode {
            Mode::Watching(queue) => queue.monitor().state(),
            Mode::Polling(poller) => poller.state(),
        }
    }

    pub(crate) fn last_error(&self) -> Option<Error> {
        match &self.mode {
            Mode::Watching(queue) => queue.monitor().health().last_error,
            Mode::Polling(poller) => poller.last_error.clone(),
        }
    }

    /// A poller has none.
    pub(crate) fn health(&self) -> Option<Health> {
        let Mode::Watching(queue) = &self.mode else { return None };
        Some(queue.monitor().health())
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Closed, "the wait was cancelled")
}
