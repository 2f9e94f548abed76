//! Feeds the judge from the watches, and keeps the time.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use kube_vigil_proto::{StreamingLists, Time};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::{Progress, Wait, judge::Judge};
use crate::{
    Error, ErrorKind, Event, Health, Monitor, Object, Result, State,
    engine::{Delivery, WatchSpec},
    error::invalid,
    queue::Queue,
};

const TICK: Duration = Duration::from_millis(200);
/// How long past its timeout a wait may take for its last list.
const LAST_LOOK: Duration = Duration::from_secs(2);
const NAMED_IN_PROGRESS: usize = 3;
const NAMED_AT_TIMEOUT: usize = 20;

enum Step<K> {
    Event(Event<K>),
    /// Whether the events so far add up to a state that the server had.
    Whole(bool),
    /// Until when the events so far are current enough, by the watch's clock.
    CurrentUntil(Option<Time>),
}

/// What a wait knows of one of its watches.
struct View {
    monitor: Monitor,
    /// The health is ahead of the events that still wait in the queue, so this comes with them.
    current_until: Option<Time>,
    last_list: LastList,
}

/// The list that a wait takes before it times out.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastList {
    NotAwaited,
    Asked,
    /// Its age comes next.
    Ended,
}

impl View {
    fn is_current(&self) -> bool {
        self.current_until.is_some_and(|until| self.monitor.now() < until)
    }
}

pub(super) async fn run<K: 'static>(wait: Wait<K>) -> Result<Vec<Object<K>>> {
    let Wait { mut specs, goal, timeout, started, mut on_progress, .. } = wait;
    let mut judge = Judge::new(
        goal,
        specs.iter().map(|spec| spec.selection.collection()).collect::<Result<_>>()?,
    )?;
    if specs.iter().any(|spec| spec.options.from_version.is_some()) {
        return Err(invalid("a wait judges the current state, and cannot start from a version"));
    }
    // One check needs only the right to list, and a streaming list is a watch.
    let once = timeout == Some(Duration::ZERO);
    for spec in specs.iter_mut().filter(|_| once) {
        spec.options.settings.streaming_lists = StreamingLists::Never;
    }
    let (monitors, watches): (Vec<_>, Vec<_>) = specs.iter().enumerate().map(watch::<K>).unzip();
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
        if once { specs.first().map(|spec| spec.client.request_timeout()) } else { timeout };
    let spent = started.as_ref().map_or(Duration::ZERO, Instant::elapsed);
    let mut deadline = std::pin::pin!(sleep(limit.unwrap_or_default().saturating_sub(spent)));
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reported = None;

    let view = |monitor: &Monitor| View {
        monitor: monitor.clone(),
        current_until: None,
        last_list: LastList::NotAwaited,
    };
    let mut views: Vec<_> = monitors.iter().map(view).collect();
    let mut has_timed_out = false;
    let is_met = |judge: &Judge<K>, views: &[View]| {
        judge.is_met() && (once || views.iter().all(View::is_current))
    };
    loop {
        tokio::select! {
            biased;
            () = &mut deadline, if limit.is_some() => {
                if std::mem::replace(&mut has_timed_out, true) || once {
                    break;
                }
                ask_for_last_lists(&mut views);
                deadline.as_mut().reset(Instant::now() + LAST_LOOK);
            }
            _ = ticks.tick(), if on_progress.is_some() => {
                if let Some(report) = &mut on_progress {
                    let progress = with_trouble(judge.progress(NAMED_IN_PROGRESS), &monitors);
                    if reported.as_ref() != Some(&progress) {
                        report(reported.insert(progress));
                    }
                }
            }
            step = steps.next() => {
                let (view, step) = step.unwrap_or_else(|| Err(closed()))?;
                match step {
                    Step::Whole(whole) => {
                        judge.set_whole(view, whole);
                        if whole && views[view].last_list == LastList::Asked {
                            views[view].last_list = LastList::Ended;
                        }
                    }
                    Step::CurrentUntil(until) => {
                        views[view].current_until = until;
                        if views[view].last_list == LastList::Ended {
                            views[view].last_list = LastList::NotAwaited;
                        }
                    }
                    Step::Event(event) => {
                        if let Some(object) = event.object() {
                            judge.observe(view, object.clone())?;
                        }
                        if let Event::Deleted { id, .. } = &event && !is_met(&judge, &views) {
                            judge.remove(view, id)?;
                        }
                    }
                }
            }
        }
        if is_met(&judge, &views) {
            return Ok(judge.into_met());
        }
        if once && judge.is_whole() {
            let unmet = judge.progress(NAMED_AT_TIMEOUT).summary;
            return Err(Error::new(ErrorKind::Timeout, format!("not met right now: {unmet}")));
        }
        if has_timed_out && views.iter().all(|view| view.last_list == LastList::NotAwaited) {
            break;
        }
    }
    Err(timed_out(&judge, &views, &monitors, limit.unwrap_or_default()))
}

/// An event may be held up on its way, so only a list can say that the condition is not met.
fn ask_for_last_lists(views: &mut [View]) {
    for view in
        views.iter_mut().filter(|view| matches!(view.monitor.state(), State::Live | State::Stale))
    {
        view.monitor.relist_now();
        view.last_list = LastList::Asked;
    }
}

fn timed_out<K>(judge: &Judge<K>, views: &[View], monitors: &[Monitor], limit: Duration) -> Error {
    let health = troubled(monitors).or(monitors.first()).map(Monitor::health);
    // The timeout was shorter than it takes for a 403 to be final.
    if let Some(Health { synced: false, last_error: Some(error), .. }) = &health
        && error.is_forbidden()
    {
        return error.clone();
    }
    let mut message = format!("timed out after {limit:?}: ");
    if judge.is_met() {
        message += "the condition holds, but only in a view that may be out of date";
    } else {
        message += &judge.progress(NAMED_AT_TIMEOUT).summary;
    }
    if let Some(health) = health {
        message += &format!("; the view was {health}");
    }
    if views.iter().any(|view| view.last_list != LastList::NotAwaited) {
        message += &format!("; a last list did not come in {LAST_LOOK:?}");
    }
    Error::new(ErrorKind::Timeout, message)
}

/// Starts one watch. Its end is an error, so that no other view goes on without it.
fn watch<K: 'static>(
    (view, spec): (usize, &WatchSpec),
) -> (Monitor, impl Stream<Item = Result<(usize, Step<K>)>> + Unpin + use<K>) {
    let queue = Queue::start(spec.engine(), |delivery| match delivery {
        Delivery::ListStarted => Some((Step::Whole(false), 0)),
        Delivery::ListEnded => Some((Step::Whole(true), 0)),
        Delivery::Claimed { current_until, .. } => Some((Step::CurrentUntil(current_until), 0)),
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
