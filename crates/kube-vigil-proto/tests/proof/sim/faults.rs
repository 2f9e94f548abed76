//! What can go wrong, and how soon the guarantees say that it must be mended.

use std::time::Duration;

use kube_vigil_proto::{BadData, Failure, Protocol};

use super::{Reads, World, cluster::Message, millis, secs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Reset,
    /// Watches end cleanly before their time.
    Close,
    CutMidEvent,
    /// Each answer that is under way has something that the client cannot read in its format.
    Unreadable,
    /// Open connections carry nothing more.
    Blackhole,
    /// The same, but a proxy answers their PINGs.
    StallConnections,
    StallWatch,
    /// The server drops all its history.
    Compact,
    Restart {
        down: Duration,
    },
    Rollback {
        down: Duration,
        versions: u64,
    },
    /// A write that no watch hears of.
    Withhold,
    Lag {
        by: Duration,
        lasting: Duration,
    },
    Freeze {
        lasting: Duration,
        reads: Reads,
    },
    /// The consumer takes this long over each event.
    SlowConsumer {
        each: Duration,
        lasting: Duration,
    },
    For(Duration, Trouble),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Connections are reset and refused.
    Outage,
    /// All packets vanish.
    Partition,
    Refuse(Failure),
    RefuseSome(Failure),
    ForbidWatches,
    Flap {
        after: Duration,
        clean: bool,
    },
    Garbage,
    /// Each request waits this long for the server.
    Slow(Duration),
    SlowLists(Duration),
    /// What a watch sends arrives this much later.
    Delay(Duration),
    /// Each object takes this long over the link, and the rest queue behind it.
    Throttle(Duration),
    /// The server has just started, and forbids everything.
    Starting,
}

impl World {
    /// A fault on a healthy watch has its own bound. Faults that overlap share a wider one.
    pub fn inject(&mut self, fault: Fault) {
        self.note(format_args!("{fault:?}"));
        self.faults += 1;
        let is_alone = self.oracle.is_settled(self.now);
        let lasts = self.apply(fault, is_alone);
        let limit = self.setup.limit();
        let bound = match fault {
            _ if !is_alone => return self.excuse(lasts),
            Fault::SlowConsumer { .. } => return self.oracle.allow_lag(self.now + lasts),
            Fault::Reset | Fault::Close | Fault::CutMidEvent | Fault::Unreadable => secs(0),
            Fault::Compact | Fault::Withhold => secs(0),
            // Until then the view may well be stale, and the balancer may pick that replica again.
            Fault::Lag { .. } | Fault::Freeze { .. } => return self.excuse(lasts),
            Fault::Blackhole if self.setup.protocol == Protocol::Http2 => limit.min(secs(10)),
            Fault::Blackhole | Fault::StallConnections | Fault::StallWatch => limit,
            Fault::Restart { .. } | Fault::Rollback { .. } | Fault::For(_, Trouble::Outage) => {
                lasts + secs(10)
            }
            Fault::For(..) => return self.excuse(lasts),
        };
        let retry_delay = self.setup.settings.retry_delay.unwrap_or_default().min(secs(1 << 32));
        self.oracle.allow(self.now + bound + retry_delay * 3, self.now + lasts);
    }

    /// Anything may go wrong for this long. Then one silence and the longest backoff may follow.
    pub fn excuse(&mut self, lasting: Duration) {
        self.trouble_until = self.trouble_until.max(self.now + lasting);
        let recovery = self.setup.limit().max(secs(65)) + secs(65);
        self.oracle.allow(self.trouble_until + recovery, self.trouble_until);
    }

    /// Tells how long the fault lasts.
    fn apply(&mut self, fault: Fault, is_alone: bool) -> Duration {
        let now = self.now;
        let replica = self.network.exchanges.first().map_or(0, |open| open.replica);
        let watches = self.network.exchanges.iter_mut().filter(|exchange| exchange.is_watch());
        let cut_off = Message::Failed(Failure::BadData(BadData::CutOff));
        let mut lasts = Duration::ZERO;
        match fault {
            Fault::Reset => self.network.reset(now),
            Fault::Close => watches.for_each(|watch| watch.cut(now, Message::ClosedEarly)),
            Fault::CutMidEvent => watches.for_each(|watch| watch.cut(now, cut_off.clone())),
            Fault::Unreadable => {
                for exchange in &mut self.network.exchanges {
                    exchange.spoil_format(self.cluster.store.timeline, now);
                }
            }
            Fault::Blackhole => self.network.silence(false, now),
            Fault::StallConnections => self.network.silence(true, now),
            Fault::StallWatch => watches.for_each(|watch| watch.stall()),
            Fault::Compact => self.cluster.forget_history(),
            Fault::Restart { down } => {
                self.cluster.forget_history();
                self.network.troubles.push((now + down + millis(800), Trouble::Starting));
                lasts = self.apply(Fault::For(down, Trouble::Outage), is_alone) + millis(800);
            }
            Fault::Rollback { down, versions } => {
                self.cluster.store.restore(versions);
                // The margin is for the versions that are used up until the watcher is back.
                let overtaken_at = self.cluster.store.version + 30 * (down.as_secs() + 30);
                let is_lower = self.setup.numeric_versions
                    && self.version().is_some_and(|ours| overtaken_at < ours);
                self.oracle.rolled_back(is_alone && is_lower, &self.cluster.store, now);
                lasts = self.apply(Fault::Restart { down }, is_alone);
            }
            Fault::Withhold => self.write_any(true),
            Fault::Lag { by, lasting } => {
                let replica = &mut self.cluster.replicas[replica];
                (replica.lag, replica.lags_until) = (by, now + lasting);
                lasts = lasting + by;
            }
            Fault::Freeze { lasting, reads } => {
                let replica = &mut self.cluster.replicas[replica];
                (replica.frozen_until, replica.reads) = (now + lasting, reads);
                lasts = lasting;
            }
            Fault::SlowConsumer { each, lasting } => {
                self.slow_consumer = (each, now + lasting);
                lasts = lasting + each;
            }
            Fault::For(lasting, trouble) => {
                self.network.troubles.push((now + lasting, trouble));
                lasts = lasting;
                match trouble {
                    Trouble::Partition => self.network.silence(false, now),
                    Trouble::Slow(delay) | Trouble::SlowLists(delay) => lasts += delay,
                    Trouble::Delay(delay) => lasts += delay,
                    Trouble::RefuseSome(_) | Trouble::Throttle(_) => {}
                    _ => self.network.reset(now),
                }
            }
        }
        self.trouble_until = self.trouble_until.max(now + lasts);
        lasts
    }
}
