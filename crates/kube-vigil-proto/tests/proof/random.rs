//! Random servers, settings and faults. `SIM_SEED`, `SIM_WATCHERS` and `SIM_HOURS` choose the run.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use kube_vigil_proto::{Failure, Notice, Protocol, Settings, Start, StreamingLists};

use crate::sim::{
    Bend, Bookmarks, Fault, Front, Reads, Setup, Streaming, Trouble, World, between, millis, secs,
};

type Tally = BTreeMap<&'static str, u64>;

#[test]
fn the_guarantees_hold_under_random_faults() {
    let first = variable("SIM_SEED", 0);
    let (watchers, hours) = (variable("SIM_WATCHERS", 60), variable("SIM_HOURS", 1));
    let mut tally = Tally::new();
    let mut failed = Vec::new();
    for seed in first..first + watchers {
        match std::panic::catch_unwind(|| Run::new(seed).live(secs(hours * 3600))) {
            Ok(one) => one.into_iter().for_each(|(key, n)| *tally.entry(key).or_default() += n),
            Err(_) => {
                println!(
                    "repeat with SIM_SEED={seed} SIM_WATCHERS=1 SIM_HOURS={hours} SIM_TRACE=1"
                );
                failed.push(seed);
            }
        }
    }
    println!("{watchers} watchers for {hours} hours: {tally:#?}");
    assert!(failed.is_empty(), "{} of {watchers} seeds failed: {failed:?}", failed.len());
    if watchers * hours >= 60 {
        for path in [
            "cache misses",
            "rollbacks found",
            "times stale",
            "times unproven",
            "quirks met",
            "endings",
            "lone faults",
        ] {
            assert!(tally.get(path) > Some(&0), "the run had no {path}");
        }
    }
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn random_setup(rng: &mut Rng) -> Setup {
    use {Bookmarks::*, Streaming::*};
    let settings = Settings {
        start: if rng.u8(..8) == 0 { Start::Relay { version: None } } else { Start::Fresh },
        max_staleness: rng.bool().then(|| secs(pick(rng, &[5, 8, 20, 60, 200]))),
        audit_interval: pick(rng, &[Some(600), Some(600), Some(600), Some(45), None]).map(secs),
        retry_delay: (rng.u8(..8) == 0).then(|| between(rng, secs(1), secs(4))),
        streaming_lists: if rng.u8(..8) == 0 { StreamingLists::Never } else { StreamingLists::Try },
        is_selective: rng.u8(..4) == 0,
        ..Settings::default()
    };
    let mut setup = Setup {
        settings,
        protocol: pick(rng, &[Protocol::Http1, Protocol::Http2, Protocol::Http2]),
        bookmarks: pick(rng, &[Flowing, AfterWrites, AfterReads, Never]),
        streaming: pick(rng, &[Works, Works, Rejected, ErrorInStream, NoEndMarker]),
        latency: millis(pick(rng, &[1, 5, 20, 80])),
        cache_lag: millis(pick(rng, &[1, 50, 900])),
        names: pick(rng, &[1, 4, 12, 30]),
        write_gap: pick(rng, &[None, None, Some(200_000), Some(20_000), Some(3000), Some(400)])
            .map(millis),
        page_size: pick(rng, &[None, Some(5), Some(11)]),
        numeric_versions: rng.u8(..8) != 0,
        front: match rng.u8(..12) {
            0 | 1 => Front::HoldsHeaders,
            2 | 3 => Front::Buffers { holds_headers: rng.bool() },
            _ => Front::Nothing,
        },
        balances_requests: rng.u8(..8) == 0,
        bend: match rng.u8(..16) {
            0 => Bend::IgnoresTimeout,
            1 => Bend::IgnoresExact,
            2 => Bend::NoListVersion,
            3 => Bend::WatchOnly,
            _ => Bend::Nothing,
        },
        unselected: pick(rng, &[0, 0, 5000]),
        ..Setup::default()
    };
    // Streaming lists take the same of etcd as moving the cache on does.
    if (setup.streaming, setup.bookmarks) == (Works, AfterWrites) {
        setup.bookmarks = AfterReads;
    }
    // Servers that bend the protocol are aggregated ones, with no watch cache and no front.
    match setup.bend {
        Bend::Nothing => {}
        Bend::WatchOnly => {
            (setup.streaming, setup.front) = (Works, Front::Nothing);
            setup.settings.streaming_lists = StreamingLists::Try;
        }
        _ => {
            (setup.streaming, setup.bookmarks, setup.front) = (Rejected, Never, Front::Nothing);
            if setup.cannot_resume() {
                setup.settings.start = Start::Fresh;
            }
        }
    }
    // A limit under 10 s is promised only where the first attempt at a proof works.
    let is_far = setup.latency > millis(50);
    let redials_slowly = setup.protocol == Protocol::Http1 && is_far;
    let is_buffered = matches!(setup.front, Front::Buffers { .. }) && !setup.numeric_versions;
    if setup.balances_requests
        || is_buffered
        || setup.bend == Bend::IgnoresTimeout
        || redials_slowly
        || is_far && setup.front != Front::Nothing
    {
        setup.settings.max_staleness =
            setup.settings.max_staleness.map(|limit| limit.max(secs(10)));
    }
    // There each proof is an audit over a new connection, which can take longer than the margin.
    if redials_slowly && setup.bend == Bend::IgnoresTimeout {
        setup.latency = millis(20);
    }
    setup
}

fn random_fault(rng: &mut Rng, setup: &Setup) -> Fault {
    let longest = pick(rng, &[2, 10, 10, 40, 150]);
    let lasting = between(rng, secs(1), secs(longest));
    let retry_after = rng.bool().then(|| secs(rng.u64(1..=32)));
    let refusal = match rng.u8(..8) {
        0 => Failure::Gateway { retry_after },
        1 => Failure::Refused { code: pick(rng, &[401, 403, 404]), retry_after: None },
        2 => pick(rng, &[Failure::Setup, Failure::Network]),
        _ => Failure::Refused { code: pick(rng, &[429, 429, 500, 503, 504]), retry_after },
    };
    let flap =
        Trouble::Flap { after: millis(pick(rng, &[0, 0, 900, 2500, 6000])), clean: rng.bool() };
    // Only an audit finds the last of these, and only a watch cache has the very last.
    let sorts = match (setup.has_audit(), setup.bend) {
        (false, _) => 23,
        (true, Bend::Nothing) => 27,
        (true, _) => 25,
    };
    match rng.u8(..sorts) {
        0 => Fault::Reset,
        1 => pick(rng, &[Fault::Reset, Fault::Unreadable]),
        2 => Fault::Close,
        3 => Fault::CutMidEvent,
        4 => Fault::Blackhole,
        5 => Fault::StallConnections,
        6 => Fault::StallWatch,
        7 => Fault::Compact,
        8 => Fault::Restart { down: lasting },
        9 => Fault::Rollback { down: lasting, versions: pick(rng, &[2, 20, 300, 5000, 9000]) },
        10 | 11 => {
            Fault::SlowConsumer { each: millis(pick(rng, &[50, 700, 5000, 100_000])), lasting }
        }
        12 => Fault::For(lasting, pick(rng, &[Trouble::Outage, Trouble::Partition])),
        13 => Fault::For(lasting, Trouble::Refuse(refusal)),
        14 | 15 => Fault::For(lasting, Trouble::RefuseSome(refusal)),
        16 | 17 => Fault::For(lasting, flap),
        18 => Fault::For(lasting, pick(rng, &[Trouble::Garbage, Trouble::ForbidWatches])),
        19 => Fault::For(lasting, Trouble::Slow(between(rng, millis(500), secs(12)))),
        20 => Fault::For(lasting, Trouble::Delay(between(rng, millis(300), secs(40)))),
        21 => Fault::For(lasting, Trouble::Throttle(millis(pick(rng, &[100, 800, 3000])))),
        22 => Fault::Freeze { lasting, reads: Reads::Hang },
        23 | 24 => Fault::Withhold,
        25 => Fault::Lag { by: between(rng, secs(1), secs(20)), lasting },
        _ => Fault::Freeze { lasting: lasting * 6, reads: pick(rng, &[Reads::Work, Reads::Fail]) },
    }
}

struct Run {
    world: World,
    tally: Tally,
    next_audit: Duration,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let setup = random_setup(&mut rng);
        if std::env::var_os("SIM_TRACE").is_some() {
            println!("{setup:?}");
        }
        Self { world: World::new(setup, rng.u64(..)), tally: Tally::new(), next_audit: secs(0) }
    }

    /// Lone faults show the exact bounds, storms the overlaps, and the calm after each convergence.
    fn live(mut self, lifetime: Duration) -> Tally {
        while self.world.now < lifetime {
            let is_long = self.world.rng.u8(..4) == 0;
            let calm =
                between(&mut self.world.rng, secs(1), secs(if is_long { 1300 } else { 100 }));
            self.run(self.world.oracle.settles_at().saturating_sub(self.world.now) + calm);
            if self.world.oracle.is_beyond_help() {
                self.restart();
            } else if self.world.rng.u8(..3) == 0 {
                self.storm();
            } else {
                self.count("lone faults", self.world.oracle.is_settled(self.world.now).into());
                self.strike();
                self.world.write_any(false);
            }
        }
        self.run(secs(0));
        self.count("faults", self.world.faults);
        self.tally
    }

    fn storm(&mut self) {
        let gap = secs(pick(&mut self.world.rng, &[2, 6, 20]));
        for _ in 0..self.world.rng.u32(2..250) {
            self.strike();
            match self.world.rng.u8(..8) {
                0 | 1 => {
                    let fault = self.next_fault();
                    self.world.ambush = Some((self.world.rng.u32(..12), fault));
                }
                2 => self.world.machine.audit_now(),
                3 => (0..self.world.rng.u8(..40)).for_each(|_| self.world.write_any(false)),
                4 => self.world.ask_to_catch_up(secs(5)),
                _ => {}
            }
            let wait = between(&mut self.world.rng, secs(0), gap);
            self.run(wait);
        }
        self.world.ambush = None;
    }

    fn strike(&mut self) {
        if self.world.rng.u8(..30) == 0 {
            self.count("faults", 1);
            return self.restart();
        }
        let fault = self.next_fault();
        self.world.inject(fault);
    }

    /// Limit: with no baseline at its version, a watch cannot see a loss before its first proof.
    fn next_fault(&mut self) -> Fault {
        let (health, setup) = (self.world.machine.snapshot(), &self.world.setup);
        let is_blind = setup.bend == Bend::IgnoresExact && health.claim.is_none();
        match random_fault(&mut self.world.rng, setup) {
            Fault::Withhold if is_blind => Fault::Reset,
            Fault::Rollback { .. } if is_blind && !setup.numeric_versions => Fault::Reset,
            fault => fault,
        }
    }

    fn restart(&mut self) {
        let world = &mut self.world;
        let back = pick(&mut world.rng, &[0, 10, 200, 3000]);
        let version = world.setup.format(world.cluster.store.version - back);
        let has_lost = world
            .cluster
            .store
            .after(world.cluster.store.version - back)
            .iter()
            .any(|it| it.withheld);
        let (name, start) = match (world.setup.is_relay(), world.rng.u8(..4)) {
            (true, n) => {
                ("starts as a relay", Start::Relay { version: (n > 1).then_some(version) })
            }
            _ if world.setup.cannot_resume() => ("fresh starts", Start::Fresh),
            // Limit: without a baseline nothing shows an event that was lost since the version.
            (_, 1) if world.setup.bend == Bend::IgnoresExact && has_lost => {
                ("fresh starts", Start::Fresh)
            }
            (_, 1) if world.setup.bend == Bend::WatchOnly => ("fresh starts", Start::Fresh),
            (_, 0) => ("fresh starts", Start::Fresh),
            (_, 1) => {
                ("starts at a version", Start::At { version, relist_if_expired: world.rng.bool() })
            }
            // One that ended before its first sync has saved nothing.
            _ if !world.machine.snapshot().synced => ("fresh starts", Start::Fresh),
            _ => ("starts from a checkpoint", world.checkpoint()),
        };
        world.start(start);
        self.count(name, 1);
    }

    fn run(&mut self, duration: Duration) {
        let end = self.world.now + duration;
        while self.world.now < end {
            if self.world.now >= self.next_audit {
                self.next_audit = self.world.now + secs(540);
                if self.world.setup.settings.audit_interval.is_none() {
                    self.world.machine.audit_now();
                }
            }
            self.world.run(end.min(self.next_audit) - self.world.now);
            if self.world.journal.ending.is_some() {
                self.count("endings", 1);
                self.world.run(secs(10));
                self.restart();
            }
        }
        let journal = std::mem::take(&mut self.world.journal);
        self.count("events", journal.events.len() as u64);
        self.count("requests", journal.requests.len() as u64);
        for (_, notice) in journal.notices {
            let name = match notice {
                Notice::Listed { .. } => "lists",
                Notice::Failed(..) => "failures reported",
                Notice::RolledBack { .. } => "rollbacks found",
                Notice::CacheMiss(_) => "cache misses",
                Notice::Audited { .. } => "audits",
                Notice::Stale => "times stale",
                Notice::Unproven(_) => "times unproven",
                Notice::Quirk(_) => "quirks met",
                _ => continue,
            };
            self.count(name, 1);
        }
    }

    fn count(&mut self, name: &'static str, more: u64) {
        *self.tally.entry(name).or_default() += more;
    }
}
