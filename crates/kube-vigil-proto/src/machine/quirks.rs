//! What a watch has learned of its server and of the path to it.

use std::{
    mem::{Discriminant, discriminant},
    time::Duration,
};

use super::Machine;
use crate::{Notice, Quirk, Time};

/// With a brief watch after it, this keeps the delay behind a buffering front under 20 s.
pub(super) const BUFFERED_WATCH: Duration = Duration::from_secs(15);
/// Probes in a row that a bookmark must reach before we count on the next.
const RELIABLE: u32 = 3;
/// This much punctuality shows that the server keeps time: two long watches, or many brief ones.
const PUNCTUAL: u32 = 100;
/// Cuts may be chance, and balancers are reconfigured, so then we try a longer watch again.
const CUTOFF_LASTS: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub(super) struct Quirks {
    bookmarks: Bookmarks,
    /// Probes in a row that a bookmark reached.
    reached_by_bookmark: u32,
    buffering: Buffering,
    cutoff: Cutoff,
    /// Cuts in a row after about the same silence.
    cuts: u32,
    /// Accepted streams in a row that did not close.
    overdue_streams: u32,
    /// Grows with each close at the time that we asked for.
    punctuality: u32,
    /// Rollbacks in a row that the list after them did not bear out.
    pub(super) false_rollbacks: u32,
    /// The server cannot resume a watch from a version.
    pub(super) cannot_resume: bool,
    told: Vec<Discriminant<Quirk>>,
}

/// Whether a probe moves the watch cache on, so that the next bookmark reaches its version.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Bookmarks {
    /// Nothing says so.
    #[default]
    Unknown,
    /// A streaming list worked, which takes the same of etcd. But the kind may have no cache.
    Likely,
    /// A streaming list worked, and a bookmark that was due did not come.
    Missing,
    /// A streaming list worked, and the stream has had a bookmark.
    Certain,
}

/// Whether a front holds events back until its buffer is full or the watch ends.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Buffering {
    #[default]
    Unknown,
    /// The headers came late, or name such a front.
    Hinted,
    /// Something came late once. That is forgotten after this many more streams.
    Seen {
        streams_left: u32,
    },
    Confirmed,
    RuledOut,
}

/// After how much silence something on the path cuts a stream.
#[derive(Clone, Copy, Default)]
enum Cutoff {
    #[default]
    Unknown,
    /// The last early end came after this much.
    Noted(Duration),
    /// Two in a row came after this much, or one after a time that balancers have as a setting.
    Known { after: Duration, until: Time },
}

impl Quirks {
    pub(super) fn bookmarks(&self) -> Bookmarks {
        self.bookmarks
    }

    /// Whether the server answers consistent lists from its watch cache, and so cheaply.
    pub(super) fn has_cached_reads(&self) -> bool {
        matches!(self.bookmarks, Bookmarks::Likely | Bookmarks::Certain)
    }

    pub(super) fn has_reliable_bookmarks(&self) -> bool {
        self.reached_by_bookmark >= RELIABLE
    }

    pub(super) fn streaming_list_worked(&mut self) {
        if self.bookmarks == Bookmarks::Unknown {
            (self.bookmarks, self.reached_by_bookmark) = (Bookmarks::Likely, RELIABLE);
        }
    }

    pub(super) fn bookmark_came(&mut self, reached_a_probe: bool) {
        self.reached_by_bookmark = self.reached_by_bookmark.saturating_add(reached_a_probe.into());
        if self.bookmarks != Bookmarks::Unknown {
            self.bookmarks = Bookmarks::Certain;
        }
    }

    pub(super) fn bookmark_missed(&mut self) {
        self.reached_by_bookmark = 0;
        if self.bookmarks == Bookmarks::Likely {
            self.bookmarks = Bookmarks::Missing;
        }
    }

    pub(super) fn may_buffer(&self) -> bool {
        !matches!(self.buffering, Buffering::Unknown | Buffering::RuledOut)
    }

    /// Whether late headers would be a hint.
    pub(super) fn is_buffering_ruled_out(&self) -> bool {
        self.buffering == Buffering::RuledOut
    }

    pub(super) fn headers_came(&mut self, hint_at_buffering: bool) {
        self.buffering = match (self.buffering, hint_at_buffering) {
            (Buffering::Unknown, true) => Buffering::Hinted,
            (Buffering::Hinted, false) => Buffering::Unknown,
            (Buffering::Seen { streams_left: 0 }, _) => Buffering::Unknown,
            (Buffering::Seen { streams_left }, _) => {
                Buffering::Seen { streams_left: streams_left - 1 }
            }
            (other, _) => other,
        };
    }

    /// A buffer can happen to end where an event does, so this does not undo a certainty at once.
    pub(super) fn stream_flushed(&mut self) {
        self.buffering = match self.buffering {
            Buffering::Confirmed => Buffering::Seen { streams_left: 20 },
            _ => Buffering::RuledOut,
        };
    }

    /// Where the server has shown that it keeps time, stalls are far more likely the path's fault.
    pub(super) fn ignores_timeout(&self) -> bool {
        self.overdue_streams >= if self.punctuality < PUNCTUAL { 2 } else { 20 }
    }

    /// A stream was still open well after its time.
    pub(super) fn outlived_timeout(&mut self) {
        (self.overdue_streams, self.punctuality) = (2, 0);
    }

    /// A bookmark came that only the approach of the close explains.
    pub(super) fn last_bookmark_came(&mut self) {
        (self.overdue_streams, self.punctuality) = (0, PUNCTUAL);
    }

    pub(super) fn closed_on_time(&mut self, timeout: Duration, quiet_for: Duration) {
        // A flapping link can hit a brief watch at just its time, again and again.
        let weight = if timeout >= Duration::from_secs(10) { PUNCTUAL / 2 } else { 1 };
        self.punctuality = self.punctuality.saturating_add(weight);
        if self.punctuality >= PUNCTUAL || self.overdue_streams < 2 {
            self.overdue_streams = 0;
        }
        if matches!(self.cutoff, Cutoff::Noted(after) | Cutoff::Known { after, .. } if quiet_for > after)
        {
            self.cutoff = Cutoff::Unknown;
        }
    }

    /// The longest watch that the path carries well.
    pub(super) fn longest_watch(&self, now: Time) -> Duration {
        let before = |cutoff: Duration| cutoff - (cutoff / 15).max(Duration::from_secs(1));
        let by_cutoff = match self.cutoff {
            Cutoff::Known { after, until } if now < until => before(after),
            _ => Duration::MAX,
        };
        if self.may_buffer() { by_cutoff.min(BUFFERED_WATCH) } else { by_cutoff }
    }

    /// Whether a cut after this much silence is one that we have met before.
    pub(super) fn foresaw_cut(&self, quiet_for: Duration) -> bool {
        matches!(self.cutoff, Cutoff::Known { after, .. } if is_about(after, quiet_for))
    }
}

impl Machine {
    /// Something arrived only with the close of its stream. A congested link that clears does
    /// that too, once, so it takes a second time unless the front has named itself.
    pub(super) fn learn_of_held_data(&mut self, is_front_named: bool) {
        let is_repeated =
            matches!(self.quirks.buffering, Buffering::Seen { .. } | Buffering::Confirmed);
        if is_front_named || is_repeated {
            self.quirks.buffering = Buffering::Confirmed;
            self.tell_once(Quirk::Buffering { longest_watch: BUFFERED_WATCH });
        } else {
            self.quirks.buffering = Buffering::Seen { streams_left: 20 };
        }
    }

    /// A stream ended early, after this much silence.
    pub(super) fn learn_of_cut(&mut self, quiet_for: Duration, now: Time) {
        // Anything sooner is a flapping link, and would leave no room for a watch with a bookmark.
        if quiet_for < Duration::from_millis(4500) {
            return;
        }
        let half_minutes = Duration::from_secs((quiet_for.as_secs() + 15) / 30 * 30);
        let is_repeated = matches!(
            self.quirks.cutoff,
            Cutoff::Noted(after) | Cutoff::Known { after, .. } if is_about(after, quiet_for)
        );
        let times = if is_repeated { self.quirks.cuts.saturating_add(1) } else { 1 };
        self.quirks.cuts = times;
        if is_repeated || is_about(half_minutes, quiet_for) {
            self.quirks.cutoff = Cutoff::Known { after: quiet_for, until: now + CUTOFF_LASTS };
            self.notify(Notice::Quirk(Quirk::IdleCutoff { after: quiet_for, times }));
        } else if !matches!(self.quirks.cutoff, Cutoff::Known { until, .. } if now < until) {
            self.quirks.cutoff = Cutoff::Noted(quiet_for);
        }
    }

    /// An accepted stream did not close, though the server answers other requests.
    pub(super) fn learn_of_overdue_stream(&mut self) {
        self.quirks.overdue_streams = self.quirks.overdue_streams.saturating_add(1);
    }

    pub(super) fn tell_once(&mut self, quirk: Quirk) {
        if !self.quirks.told.contains(&discriminant(&quirk)) {
            self.quirks.told.push(discriminant(&quirk));
            self.notify(Notice::Quirk(quirk));
        }
    }
}

fn is_about(one: Duration, other: Duration) -> bool {
    one.abs_diff(other) <= Duration::from_millis(500)
}
