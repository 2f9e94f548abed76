//! Feeds the judge from the watches, and keeps the time.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::{Progress, Wait, judge::Judge};
use crate::{
    Error, ErrorKind, Event, Monitor, Object, Query, Result, State,
    fluent::invalid,
    watch::{Delivery, Queue},
};

const TICK: Duration = Duration::from_millis(200);
const NAMED_IN_PROGRESS: usize = 3;
const NAMED_AT_TIMEOUT: usize = 20;

enum Step<K> {
    Event(Event<K>),
    /// Whether the events so far add up to a state that the server had.
    Whole(bool),
}

pub(super) async fn run<K: 'static>(wait: Wait<K>) -> Result<Vec<Object<K>>> {
    let Wait { mut queries, goal, timeout, started, mut on_progress } = wait;
    let mut judge =
        Judge::new(goal, queries.iter().map(Query::collection).collect::<Result<_>>()?)?;
    if queries.iter().any(|query| query.watch_options.from_version.is_some()) {
        return Err(invalid("a wait judges the current state, and cannot start from a version"));
    }
    // One check needs only the right to list, and a streaming list is a watch.
    let once = timeout == Some(Duration::ZERO);
    queries.iter_mut().for_each(|query| query.watch_options.settings.streaming_lists &= !once);
    let (monitors, watches): (Vec<_>, Vec<_>) = queries.iter().enumerate().map(watch).unzip();
    // What follows a single check's list is of no account, not even a refused watch.
    let until_listed = |steps| {
        let mut is_listed = false;
        StreamExt::take_while(steps, move |step: &Result<(usize, Step<K>)>| {
            let is_wanted = !is_listed;
            is_listed = once && matches!(step, Ok((_, Step::Whole(true))));
            std::future::ready(is_wanted)
        })
    };
    let mut steps = stream::select_all(watches.into_iter().map(until_listed));

    let limit =
        if once { queries.first().map(|query| query.client.request_timeout()) } else { timeout };
    let spent = started.as_ref().map_or(Duration::ZERO, Instant::elapsed);
    let mut deadline = std::pin::pin!(sleep(limit.unwrap_or_default().saturating_sub(spent)));
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reported = None;

    // The view that has just delivered is current by that very fact. Another might not be.
    let is_met = |judge: &Judge<K>, heard: Option<usize>| {
        let is_current = |(view, monitor): (usize, &Monitor)| {
            Some(view) == heard || monitor.state() != State::Stale
        };
        judge.is_met() && monitors.iter().enumerate().all(is_current)
    };
    loop {
        let mut heard = None;
        tokio::select! {
            biased;
            () = &mut deadline, if limit.is_some() => break,
            _ = ticks.tick(), if on_progress.is_some() || monitors.len() > 1 => {
                if let Some(report) = &mut on_progress {
                    let progress = with_trouble(judge.progress(NAMED_IN_PROGRESS), &monitors);
                    if reported.as_ref() != Some(&progress) {
                        report(reported.insert(progress));
                    }
                }
            }
            step = steps.next() => {
                let (view, step) = step.unwrap_or_else(|| Err(closed()))?;
                heard = Some(view);
                match step {
                    Step::Whole(whole) => judge.set_whole(view, whole),
                    Step::Event(event) => {
                        if let Some(object) = event.object() {
                            judge.observe(view, object.clone())?;
                        }
                        if let Event::Deleted { id, .. } = &event && !is_met(&judge, heard) {
                            judge.remove(view, id)?;
                        }
                    }
                }
            }
        }
        if is_met(&judge, heard) {
            return Ok(judge.into_met());
        }
        if once && judge.is_whole() {
            let unmet = judge.progress(NAMED_AT_TIMEOUT).summary;
            return Err(Error::new(ErrorKind::Timeout, format!("not met right now: {unmet}")));
        }
    }

    let unmet = judge.progress(NAMED_AT_TIMEOUT).summary;
    let view = match troubled(&monitors).or(monitors.first()).map(Monitor::health) {
        Some(health) => format!("; the view was {health}"),
        None => String::new(),
    };
    Err(Error::new(
        ErrorKind::Timeout,
        format!("timed out after {:?}: {unmet}{view}", limit.unwrap_or_default()),
    ))
}

/// Starts one watch. Its end is an error, so that no other view goes on without it.
fn watch<K: 'static>(
    (view, query): (usize, &Query<K>),
) -> (Monitor, impl Stream<Item = Result<(usize, Step<K>)>> + Unpin + use<K>) {
    let queue = Queue::start(query.engine(), |delivery| match delivery {
        Delivery::ListStarted => Some((Step::Whole(false), 0)),
        Delivery::ListEnded => Some((Step::Whole(true), 0)),
        delivery => {
            let event = Event::from_delivery(delivery)?;
            let size = event.object().map_or(0, Object::size);
            Some((Step::Event(event), size))
        }
    });
    let monitor = queue.monitor().clone();
    let steps = stream::poll_fn(move |cx| {
        queue
            .poll_next(cx)
            .map(|step| Some(step.unwrap_or_else(|| Err(closed())).map(|step| (view, step))))
    });
    (monitor, steps)
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the wait was cancelled")
}

fn troubled(monitors: &[Monitor]) -> Option<&Monitor> {
    let in_state = |state| monitors.iter().find(|monitor| monitor.state() == state);
    [State::Stale, State::Syncing, State::Reconnecting].into_iter().find_map(in_state)
}

/// Trouble goes first, as a terminal cuts the line short. Ages would be news at every tick.
fn with_trouble(mut progress: Progress, monitors: &[Monitor]) -> Progress {
    if let Some(health) = troubled(monitors).map(Monitor::health) {
        let cause = health.last_error.map(|error| format!(" ({error})")).unwrap_or_default();
        progress.summary = match health.state {
            State::Syncing | State::Live => format!("{}{cause}", progress.summary),
            state => format!("the view is {state}{cause}; {}", progress.summary),
        };
    }
    progress
}
