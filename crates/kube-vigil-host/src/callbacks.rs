//! Which callback of a fluent watcher runs next.
//!
//! The library's handler does not serve here. It keeps no last state for an object that a list
//! lacks, merges the events of one whose call has failed, and holds `Synced` back while a call fails.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt};
use kube_vigil::{ApiKind, Notice, Notices, ObjectKey, Watch};
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep};

use crate::{Event, Mirror, Result, feed::Source, json};

/// With this many calls waiting or running, the watch is held up. Their objects are compressed.
const MOST_PENDING: usize = 4096;
/// A callback often sends requests, and those of a whole list at once would flood the server.
const MOST_AT_THE_START: usize = 8;
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// The least keeps a callback that always fails from taking a whole core.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(86_400)];
const LISTED: &str = r#"{"type":"LISTED"}"#;

pub(crate) struct Callbacks {
    watch: Watch<Value>,
    notices: Notices,
    mirror: Mirror,
    kind: ApiKind,
    stage: Stage,
    /// Each name's calls. By name, so that no successor overtakes a deletion. The first is in one
    /// of the three collections below.
    backlogs: HashMap<ObjectKey, VecDeque<Call>>,
    due: BTreeMap<u64, ObjectKey>,
    running: HashMap<u64, ObjectKey>,
    resting: BTreeMap<(Instant, u64), ObjectKey>,
    /// How many calls have been numbered, are not done, and are of the first list and untried.
    numbered: u64,
    pending: usize,
    untried: usize,
    retry_delay: Duration,
    timer: Pin<Box<Sleep>>,
}

#[derive(PartialEq)]
enum Stage {
    Listing,
    FirstCalls,
    Synced,
}

struct Call {
    number: u64,
    event: Event,
    came_at: Instant,
    is_untried_first: bool,
    /// No later state stands for a deletion, so that gets one more try before it is given up.
    is_owed_last_try: bool,
    rests_until: Option<Instant>,
}

impl Callbacks {
    pub(crate) fn new(
        watch: Watch<Value>,
        mirror: Mirror,
        kind: ApiKind,
        retry_delay: Option<Duration>,
    ) -> Self {
        let retry_delay =
            retry_delay.unwrap_or(RETRY_DELAY).clamp(RETRY_DELAYS[0], RETRY_DELAYS[1]);
        let (backlogs, due, running, resting, numbered, pending, untried) = Default::default();
        Self {
            notices: watch.notices(),
            stage: Stage::Listing,
            timer: Box::pin(sleep(Duration::ZERO)),
            watch,
            mirror,
            kind,
            backlogs,
            due,
            running,
            resting,
            numbered,
            pending,
            untried,
            retry_delay,
        }
    }

    /// Takes in what the watch has. Tells whether a list has become whole.
    fn take_in(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let mut is_listed = false;
        // The events of a list are queued before its notice is.
        while let Poll::Ready(Some(notice)) = self.notices.poll_next_unpin(cx) {
            is_listed |= matches!(notice, Notice::Listed { .. } | Notice::Audited { .. });
        }
        while (self.stage == Stage::Listing || self.pending < MOST_PENDING + self.resting.len())
            && let Poll::Ready(Some(event)) = self.watch.poll_next_unpin(cx)
        {
            let event = self.mirror.apply(event?);
            let Some(id) = event.id() else {
                self.stage = Stage::FirstCalls;
                return Ok(true);
            };
            self.push(id.key(), event);
        }
        Ok(is_listed && self.stage == Stage::Synced)
    }

    fn push(&mut self, key: ObjectKey, event: Event) {
        let (number, is_untried_first) = (self.numbered, self.stage == Stage::Listing);
        self.numbered += 1;
        self.pending += 1;
        self.untried += usize::from(is_untried_first);
        let backlog = self.backlogs.entry(key.clone()).or_default();
        backlog.push_back(Call {
            number,
            is_owed_last_try: matches!(event, Event::Deleted { .. }),
            event,
            came_at: Instant::now(),
            is_untried_first,
            rests_until: None,
        });
        if backlog.len() == 1 {
            self.due.insert(number, key);
        } else if let Some(until) = backlog[0].rests_until.take() {
            self.resting.remove(&(until, backlog[0].number));
            self.give_way(key);
        }
    }

    /// The first call of this name has failed, and a later event waits behind it.
    fn give_way(&mut self, key: ObjectKey) {
        let Some(backlog) = self.backlogs.get_mut(&key) else { return };
        if std::mem::take(&mut backlog[0].is_owed_last_try) {
            self.due.insert(backlog[0].number, key);
        } else {
            self.move_on(key);
        }
    }

    /// The first call of this name is done, or a later state takes its place.
    fn move_on(&mut self, key: ObjectKey) {
        let Some(mut backlog) = self.backlogs.remove(&key) else { return };
        backlog.pop_front();
        self.pending -= 1;
        if let Some(next) = backlog.front() {
            self.due.insert(next.number, key.clone());
            self.backlogs.insert(key, backlog);
        }
    }

    fn end_rests(&mut self, cx: &mut Context<'_>) {
        while let Some(first) = self.resting.first_entry() {
            let (until, number) = *first.key();
            self.timer.as_mut().reset(until);
            if self.timer.poll_unpin(cx).is_pending() && until > Instant::now() {
                return;
            }
            let key = first.remove();
            self.backlogs.entry(key.clone()).and_modify(|it| it[0].rests_until = None);
            self.due.insert(number, key);
        }
    }

    fn start_next(&mut self) -> Option<String> {
        let first = self.due.first_entry()?;
        let call = &self.backlogs[first.get()][0];
        if call.is_untried_first && self.running.len() >= MOST_AT_THE_START {
            return None;
        }
        self.running.insert(call.number, first.remove());
        Some(json::of_call(call.number, &call.event, &self.kind))
    }
}

impl Source for Callbacks {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<String>>> {
        let item = match self.take_in(cx)? {
            true => Some(LISTED.into()),
            false if self.stage == Stage::Listing => None,
            false if self.stage == Stage::FirstCalls && self.untried == 0 => {
                self.stage = Stage::Synced;
                Some(json::SYNCED.into())
            }
            false => {
                self.end_rests(cx);
                self.start_next()
            }
        };
        item.map_or(Poll::Pending, |item| Poll::Ready(Some(Ok(item))))
    }

    fn settle(&mut self, number: u64, failure: Option<String>) {
        let Some(key) = self.running.remove(&number) else { return };
        let Some(backlog) = self.backlogs.get_mut(&key) else { return };
        self.untried -= usize::from(std::mem::take(&mut backlog[0].is_untried_first));
        if failure.is_none() {
            return self.move_on(key);
        }
        if backlog.len() > 1 {
            return self.give_way(key);
        }
        let until = *backlog[0].rests_until.insert(Instant::now() + self.retry_delay);
        self.resting.insert((until, number), key);
    }

    fn lag(&self) -> Duration {
        let oldest = self.backlogs.values().map(|backlog| backlog[0].came_at).min();
        oldest.map_or(Duration::ZERO, |came_at| came_at.elapsed())
    }
}
