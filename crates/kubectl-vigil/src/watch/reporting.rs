//! Tells how the watches are: on stderr, in the probes, and as status events.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures_util::{Stream, StreamExt, future, stream};
use kube_vigil::{Error, ErrorKind, Health, Monitor, Notice, Notices, State};
use tokio::task::JoinSet;

use super::{Invocation, WatchArgs, fields::Fields};
use crate::{
    admin::Tracked,
    args::{Target, none_of},
    exit::with_flags,
    output::{Status, StatusKind, stdout::Item},
    terminal,
};

const PROGRESS_DELAY: Duration = Duration::from_millis(400);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Reports until it is dropped.
pub struct Reporter {
    tasks: JoinSet<()>,
    _tracked: Vec<Tracked>,
}

impl Reporter {
    pub fn start(invocation: &Invocation, monitors: &[Monitor]) -> Self {
        let mut reporter = Self::of_standby(invocation, monitors);
        if let Some(fields) = invocation.fields.clone() {
            reporter.tasks.spawn(warn_of_unmatched_paths(fields, monitors.to_vec()));
        }
        reporter
    }

    /// For watches whose objects nobody reads.
    pub fn of_standby(invocation: &Invocation, monitors: &[Monitor]) -> Self {
        let Invocation { args, targets, admin, .. } = invocation;
        let tracked = monitors.iter().map(|monitor| admin.track(monitor.clone())).collect();
        admin.set_ready();
        invocation.monitors.send_replace(monitors.to_vec());

        let labels: Vec<String> = targets.iter().map(Target::label).collect();
        let mut tasks = JoinSet::new();
        let is_live = terminal::is_smart_terminal(&std::io::stderr());
        if is_live {
            tasks.spawn(show_progress(labels.clone(), monitors.to_vec()));
        }
        if is_live || args.format().is_for_people() {
            tasks.spawn(explain_silence(none_of(targets), monitors.to_vec()));
        }
        let numbered = |(watch, monitor): (usize, &Monitor)| {
            // The fault that ends a watch is told as the command's error, and not twice.
            let (notices, monitor) = (monitor.notices(), monitor.clone());
            let is_running =
                move |_: &Notice| future::ready(monitor.health().state != State::Ended);
            notices.filter(is_running).map(move |notice| (watch, notice))
        };
        let notices = stream::select_all(monitors.iter().enumerate().map(numbered));
        let mut faults = Faults::default();
        tasks.spawn(notices.for_each(move |(watch, notice)| {
            if let Some(line) = faults.line(watch, &labels[watch], &notice) {
                terminal::say(line);
            }
            future::ready(())
        }));
        Self { tasks, _tracked: tracked }
    }
}

/// Passes `events` on, with STALE at once and LIVE once no event is waiting. So LIVE follows the
/// events that made it true. The status is taken first, because both arrive from another thread.
pub fn interleave(
    mut events: impl Stream<Item = Item> + Unpin,
    statuses: impl Stream<Item = Status> + Unpin,
) -> impl Stream<Item = Item> + Unpin {
    let mut statuses = statuses.fuse();
    // By resource: what was last printed if that was STALE, and the LIVE that waits.
    let (mut stale, mut live) = (HashMap::new(), BTreeMap::new());
    let mut repeat = None;
    stream::poll_fn(move |cx| {
        if let Some(status) = repeat.take() {
            return Poll::Ready(Some(Item::Status(status)));
        }
        while let Poll::Ready(Some(status)) = statuses.poll_next_unpin(cx) {
            let resource = status.resource.clone();
            if status.kind == StatusKind::Live {
                live.insert(resource, status);
            } else if live.remove(&resource).is_none() {
                stale.insert(resource, status.clone());
                return Poll::Ready(Some(Item::Status(status)));
            }
        }
        let event = events.poll_next_unpin(cx);
        match &event {
            // A status that was overtaken must not pass for the latest news.
            Poll::Ready(Some(Item::Status(status))) => {
                let is_older = |it: &Status| it.made_at < status.made_at;
                if status.kind == StatusKind::Live
                    && stale.get(&status.resource).is_some_and(is_older)
                {
                    stale.remove(&status.resource);
                }
                repeat = stale.get(&status.resource).cloned();
            }
            Poll::Pending => {
                if let Some((resource, status)) = live.pop_first() {
                    stale.remove(&resource);
                    return Poll::Ready(Some(Item::Status(status)));
                }
            }
            Poll::Ready(_) => {}
        }
        event
    })
}

/// STALE and LIVE, if they were asked for. Where events are handled, LIVE waits until those that
/// came before it are done.
pub fn statuses(
    args: &WatchArgs,
    targets: &[Target],
    monitors: &[Monitor],
    is_handled: bool,
) -> impl Stream<Item = Status> + Unpin + use<> {
    let wanted = if args.status_events { targets } else { &[] };
    stream::select_all(wanted.iter().zip(monitors).map(|(target, monitor)| {
        let (notices, monitor) = (monitor.notices(), monitor.clone());
        let feed = StatusFeed { resource: target.label(), monitor, notices, is_handled };
        stream::unfold(feed, async |mut feed| Some((feed.next().await?, feed))).boxed()
    }))
}

struct StatusFeed {
    resource: String,
    monitor: Monitor,
    notices: Notices,
    is_handled: bool,
}

impl StatusFeed {
    async fn next(&mut self) -> Option<Status> {
        let mut live_since: Option<Instant> = None;
        loop {
            let is_due = |health: &Health| {
                live_since.is_some_and(|at| !self.is_handled || health.consumer_lag < at.elapsed())
            };
            tokio::select! {
                biased;
                Ok(health) = self.monitor.until(is_due), if live_since.is_some() => {
                    return Some(Status::new(StatusKind::Live, self.resource.clone(), &health));
                }
                notice = self.notices.next() => match notice? {
                    Notice::Live { .. } => live_since = Some(Instant::now()),
                    // If LIVE was never printed, the last STALE still holds.
                    notice @ Notice::Stale { .. } if live_since.take().is_none() => {
                        return Some(self.stale(&notice));
                    }
                    _ => {}
                },
            }
        }
    }

    fn stale(&self, notice: &Notice) -> Status {
        let health = self.monitor.health();
        let mut status = Status::new(StatusKind::Stale, self.resource.clone(), &health);
        let is_still_stale = health.state == State::Stale;
        status.reason = Some(if is_still_stale { health.to_string() } else { notice.to_string() });
        status
    }
}

/// A fault is told once, however many retries it takes and however many watches it hits.
#[derive(Default)]
struct Faults {
    by_watch: HashMap<usize, (ErrorKind, Option<u16>)>,
    connected: HashSet<usize>,
}

impl Faults {
    fn line(&mut self, watch: usize, label: &str, notice: &Notice) -> Option<String> {
        match notice {
            Notice::NetworkError { error, .. } => self
                .begins(watch, error)
                .then(|| format!("network error: {}; retrying", with_flags(error.clone()))),
            // This passes or ends the command within seconds.
            Notice::ListFailed { error, .. } | Notice::WatchRefused { error, .. }
                if error.is_forbidden() && !self.connected.contains(&watch) =>
            {
                None
            }
            Notice::ListFailed { error, .. }
            | Notice::WatchRefused { error, .. }
            | Notice::BadData { error, .. } => {
                self.begins(watch, error).then(|| format!("{label}: {notice}; retrying"))
            }
            Notice::Connected { .. } => {
                self.connected.insert(watch);
                let was_last = self.by_watch.remove(&watch).is_some() && self.by_watch.is_empty();
                was_last.then(|| "reconnected".into())
            }
            // A failed audit leaves the stream up, so no new connection marks its end.
            Notice::Audited { misses, .. } => {
                self.by_watch.remove(&watch);
                (*misses > 0).then(|| format!("{label}: {notice}"))
            }
            // Nor does one mark the end of a probe's failure.
            Notice::Live { .. } => {
                self.by_watch.remove(&watch);
                Some(format!("{label}: {notice}"))
            }
            Notice::VersionTooOld { .. }
            | Notice::RolledBack { .. }
            | Notice::Stale { .. }
            | Notice::HeldBack { .. } => Some(format!("{label}: {notice}")),
            _ => None,
        }
    }

    fn begins(&mut self, watch: usize, error: &Error) -> bool {
        let kind =
            if error.kind() == ErrorKind::Timeout { ErrorKind::Network } else { error.kind() };
        let cause = (kind, error.status().map(|status| status.code));
        let is_new = !self.by_watch.values().any(|known| *known == cause);
        self.by_watch.insert(watch, cause);
        is_new
    }
}

async fn show_progress(labels: Vec<String>, monitors: Vec<Monitor>) {
    tokio::time::sleep(PROGRESS_DELAY).await;
    loop {
        let healths = labels.iter().zip(monitors.iter().map(Monitor::health));
        let syncing = healths.filter(|(_, health)| health.state == State::Syncing);
        let counts: Vec<_> =
            syncing.map(|(label, health)| format!("{label} ({} so far)", health.objects)).collect();
        if counts.is_empty() {
            return terminal::clear_progress();
        }
        terminal::progress(format_args!("listing {}", counts.join(", ")));
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
}

/// A watch that matches nothing looks like a hang.
async fn explain_silence(nothing: String, monitors: Vec<Monitor>) {
    future::join_all(monitors.iter().map(|monitor| monitor.until(|health| health.synced))).await;
    tokio::time::sleep(PROGRESS_DELAY).await;
    let is_idle = |monitor: &Monitor| {
        let health = monitor.health();
        health.state == State::Live && health.objects == 0 && health.counters.events == 0
    };
    if monitors.iter().all(is_idle) {
        terminal::say(format_args!("{nothing} yet; watching"));
    }
}

/// A path with a mistake in it would hide every change.
async fn warn_of_unmatched_paths(fields: Arc<Fields>, monitors: Vec<Monitor>) {
    let synced = monitors.iter().map(|monitor| monitor.until(|health| health.synced));
    let filled =
        monitors.iter().map(|monitor| Box::pin(monitor.until(|health| health.objects > 0)));
    if future::try_join(future::try_join_all(synced), future::select_ok(filled)).await.is_err() {
        return;
    }
    tokio::time::sleep(PROGRESS_DELAY).await;
    for path in fields.never_found() {
        terminal::say(format_args!("--when-changed {path} finds nothing in any object so far"));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn kinds(events: Vec<Item>, statuses: &[StatusKind]) -> Vec<&'static str> {
        let statuses = statuses.iter().map(|kind| Status::bare(*kind, "pods".into()));
        let mut items =
            interleave(stream::iter(events).chain(stream::pending()), stream::iter(statuses));
        std::iter::from_fn(|| items.next().now_or_never()?)
            .map(|item| match item {
                Item::Status(status) => status.kind.word(),
                _ => "event",
            })
            .collect()
    }

    fn event() -> Item {
        Item::End(Ok(0))
    }

    #[test]
    fn stale_overtakes_waiting_events_and_live_follows_them() {
        use StatusKind::{Live, Stale, Synced};
        assert_eq!(kinds(vec![event()], &[Stale]), ["STALE", "event"]);
        assert_eq!(kinds(vec![event()], &[Stale, Live]), ["STALE", "event", "LIVE"]);
        assert_eq!(kinds(vec![event()], &[Stale, Live, Stale]), ["STALE", "event"]);
        let synced = Item::Status(Status::bare(Synced, "pods".into()));
        assert_eq!(kinds(vec![synced, event()], &[Stale]), ["STALE", "SYNCED", "STALE", "event"]);
    }
}
