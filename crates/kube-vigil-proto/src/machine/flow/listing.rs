//! Gets the whole state, and delivers how it differs.

use std::time::Duration;

use super::LAGGING;
use crate::{
    BadData, Basis, Event, EventType, Failure, Identity, Input, Notice, Quirk, Request, Time, Via,
    freshness::Moment,
    machine::{
        FirstSync, Machine, Phase, Plan,
        download::Download,
        lists::{Pages, Priming},
        schedule::long_watch,
        strategy::{PollingCause, Strategy},
        stream::Stream,
        view::View,
    },
    version,
};

impl Machine {
    pub(super) fn start_list(&mut self, now: Time) {
        self.cancel_reads();
        if self.first_sync == FirstSync::EtcdCheck {
            // The state that the first sync was about to announce is being replaced.
            self.first_sync = FirstSync::List;
        }
        self.probes.list_started();
        self.retries.list_started();
        self.sync_progress.list_started();
        self.download = Download::default();
        if self.is_taking_baseline() {
            self.view = View::default();
        }
        self.view.start_list();
        self.out.emit(Event::ListStarted);
        let (asked, out) = (self.freshness.moment(now), &mut self.out);
        let pager = match &self.plan {
            _ if self.strategy == Strategy::Polling(PollingCause::ListsRefused) => {
                self.phase = Phase::Listing { pages: Pages::single(Request::Get, out, now), asked };
                return;
            }
            Plan::Current
                if self.strategy.resumes()
                    && self.lists.may_stream(self.probes.may_list(), now) =>
            {
                let stream = Stream::open(None, long_watch(&mut self.rng), out, now);
                self.phase = Phase::Priming { priming: Priming::new(stream, now), asked };
                self.watched_at = now;
                return;
            }
            Plan::Current | Plan::Paged => self.lists.pager(None, false),
            Plan::Repair { version, .. } => self.lists.pager(Some(version.clone()), false),
            Plan::Baseline(version) => self.lists.pager(Some(version.clone()), true),
        };
        self.phase = Phase::Listing { pages: Pages::start(pager, out, now), asked };
    }

    pub(in crate::machine) fn on_list_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Listing { pages, asked } = &mut self.phase else { return };
        pages.hear(now);
        if let Input::Item(id) = input {
            return self.on_item(id, now);
        }
        match (pages.turn(&input, &mut self.out), *asked) {
            (Ok(None), _) => {}
            (Ok(Some(version)), asked) => {
                if self.lists.pages_worked(now) {
                    self.out.notify(Notice::StreamingListsUnsupported);
                }
                self.phase = Phase::Checking { list_took: now.saturating_sub(asked.at) };
                self.finish_list(version, asked, true, now);
            }
            (Err(bad), _) => self.fail(Failure::BadData(bad), now),
        }
    }

    pub(in crate::machine) fn on_priming_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Priming { priming, asked } = &mut self.phase else { return };
        match input {
            Input::Accepted(route) => {
                priming.stream.accept(route, now);
                priming.start_burst(now);
                self.retries.watch_accepted();
            }
            Input::Change(EventType::Added, id) => {
                priming.count_item(now);
                self.on_item(id, now);
            }
            Input::Bookmark { version: "", .. } => {
                self.fail(Failure::BadData(BadData::NoVersion), now)
            }
            Input::Bookmark { version, ends_initial_events: true } => {
                let (stream, asked) = (priming.stream.clone(), *asked);
                self.lists.retry_streaming();
                self.note_streaming_works();
                // Through a front this stream has no heartbeat, which the next one may have.
                if stream.is_via(Via::Direct) {
                    self.phase = Phase::Watching(stream);
                } else {
                    self.cancel(false, now);
                    self.phase = Phase::Checking { list_took: now.saturating_sub(asked.at) };
                }
                self.finish_list(version.to_owned(), asked, false, now);
                if self.stream().is_some() {
                    self.on_connected(now);
                }
            }
            // The initial events are over, and the server did not say so.
            Input::Change(..) | Input::Bookmark { .. } => self.fall_back_to_pages(now),
            Input::Closed if !self.probes.may_list() => self.fail(Failure::ClosedAtOnce, now),
            Input::Closed => {
                self.lists.rest_streaming(now);
                self.cancel(false, now);
                self.attempt(now);
            }
            _ => {}
        }
    }

    fn note_streaming_works(&mut self) {
        self.quirks.streaming_list_worked();
        if self.quirks.has_cached_reads() {
            self.strategy.streaming_list_worked();
        }
    }

    pub(in crate::machine) fn on_downloaded(&mut self, bytes: usize, waited: Duration, now: Time) {
        if self.stream().is_some() || !self.download.proves_slow(bytes, waited) {
            return;
        }
        self.out.notify(Notice::CompressionPays);
        // A consumer that skips the initial state would miss what has changed since this list began.
        let may_start_over = self.settings.may_skip_backlog || self.freshness.is_synced();
        // A relay's client may have asked for a form that only a watch gives.
        let may_page = may_start_over && self.probes.may_list() && !self.is_relay();
        if matches!(self.phase, Phase::Priming { .. }) && may_page && self.lists.streaming_is_slow()
        {
            // A server that cannot stream a list says so before the first object.
            self.note_streaming_works();
            self.ask_again(now);
        }
    }

    pub(in crate::machine) fn fall_back_to_pages(&mut self, now: Time) {
        self.lists.suspect_streaming();
        self.cancel(false, now);
        self.attempt(now);
    }

    fn on_item(&mut self, id: Identity, now: Time) {
        if id.name().is_empty() {
            return self.fail(Failure::BadData(BadData::NoName), now);
        }
        if id.version().is_empty() && !self.strategy.is_polling() {
            return self.fail(Failure::BadData(BadData::NoVersion), now);
        }
        self.sync_progress.count_item(now);
        self.download.count_item();
        if self.is_taking_baseline() {
            self.view.adopt(id);
        } else {
            self.view.put_listed(id, &mut self.out);
        }
    }

    fn finish_list(&mut self, listed: String, asked: Moment, is_paged: bool, now: Time) {
        if listed.is_empty() && self.strategy.resumes() && !self.is_taking_baseline() {
            self.list_before_each_watch();
        }
        let plan = std::mem::replace(&mut self.plan, Plan::Current);
        let can_resume = self.strategy != Strategy::ListEachWatch && !listed.is_empty();
        self.view.end_list(can_resume.then(|| listed.clone()), &mut self.out, now);
        let as_of = match &plan {
            Plan::Current | Plan::Paged => Some(asked),
            Plan::Repair { version, .. } if *version != listed => {
                self.out.notify(Notice::HistoryMerged);
                Some(asked)
            }
            Plan::Repair { as_of, .. } => *as_of,
            // The server has listed a later state than the consumer's, which is of no use yet.
            Plan::Baseline(version) if *version != listed => {
                self.view = View::starting_at(version.clone());
                None
            }
            Plan::Baseline(_) => None,
        };
        self.retries.list_ended();
        if self.held_up >= LAGGING {
            // The list's version may have expired meanwhile, and the server may be another.
            self.retries.excuse_last_list();
            self.probes.owe(now);
        }
        self.probes.listed(&listed);
        if self.probes.has_low_versions() {
            self.quirks.tell_once(Quirk::LowProbeVersions, &mut self.out);
        }
        self.out.emit(Event::ListEnded);
        self.out.emit(Event::Reached);
        self.out.emit(Event::Verified);
        self.out.notify(Notice::Listed { objects: self.view.len() });
        self.schedule_audit(now, now);
        // The metadata is at most half of the work.
        self.shortcut.note_speed(self.size(), now.saturating_sub(asked.at) / 2);

        self.first_sync = FirstSync::EtcdCheck;
        let must_check = !matches!(plan, Plan::Baseline(_)) && self.must_check_list(&listed, now);
        if must_check {
            // Where watches are refused, the cache that would feed them is of no account.
            let feeds_watch = self.strategy != Strategy::Polling(PollingCause::WatchesRefused);
            self.etcd.listed(&listed, !is_paged || !feeds_watch);
        }
        if !self.etcd.is_abandoned() {
            self.freshness.mend();
        }
        if let Some(as_of) = as_of {
            self.record(as_of, Basis::List, &listed, now);
        }
        if must_check && now >= self.etcd.retry_at() {
            self.etcd.start(&listed, as_of, self.freshness.moment(now), &mut self.out);
        } else {
            self.go_on_after_list(now);
        }
    }

    /// Polls are so frequent that one check serves several.
    fn must_check_list(&self, listed: &str, now: Time) -> bool {
        let is_check_fresh = self.schedule().etcd_check_at() > now + self.freshness.limit() / 2;
        let can_do_without = self.strategy == Strategy::Polling(PollingCause::WatchesRefused)
            && is_check_fresh
            && self.barrier.is_none();
        version::is_ordered(listed) && self.can_check_etcd() && !can_do_without
    }

    /// The check that followed a list has ended, or there was none.
    pub(super) fn go_on_after_list(&mut self, now: Time) {
        self.stop_awaiting_check(now);
        let Phase::Checking { list_took } = self.phase else { return };
        match self.strategy {
            Strategy::Polling(cause) => {
                self.on_connected(now);
                self.retries.excuse_last_list();
                let until = now
                    + cause.pause(list_took.saturating_sub(self.held_up), self.freshness.limit());
                self.phase = Phase::Waiting { until: until.max(self.etcd.retry_at()) };
                if let Some(barrier) = self.barrier {
                    self.poll_now(barrier.asked_at.max(now + Duration::from_millis(500)));
                }
            }
            Strategy::ListEachWatch => {
                let watch = self.schedule().watch_between_lists(list_took, now);
                self.open_watch(watch, now);
            }
            _ => self.attempt(now),
        }
    }

    pub(super) fn stop_awaiting_check(&mut self, now: Time) {
        if self.first_sync == FirstSync::EtcdCheck {
            self.mark_synced(now);
        }
    }

    /// Brings the next poll forward to this time, unless it waits for a backoff.
    pub(in crate::machine) fn poll_now(&mut self, at: Time) {
        let is_between_polls = self.strategy.is_polling() && !self.retries.is_recovering();
        if is_between_polls && let Phase::Waiting { until } = &mut self.phase {
            *until = at.max(self.etcd.retry_at()).min(*until);
        }
    }

    pub(super) fn list_before_each_watch(&mut self) {
        self.strategy = Strategy::ListEachWatch;
        self.quirks.tell_once(Quirk::NoResume, &mut self.out);
    }
}
