//! What proves a view's age, and what does not. The oracle checks each claim against the store.

use kube_vigil_proto::{Basis, Protocol, Unproven};

use super::*;

fn servers() -> [Setup; 2] {
    [current(), Setup::default()]
}

impl World {
    fn basis(&self) -> Basis {
        self.machine.snapshot().claim.unwrap().basis
    }

    /// How long the barrier takes.
    fn catch_up(&mut self) -> Duration {
        let asked_at = self.now;
        self.ask_to_catch_up(secs(60));
        let is_past =
            |world: &Self| world.machine.snapshot().claim.is_some_and(|it| it.at >= asked_at);
        self.run_until(secs(60), is_past).expect("the barrier is never passed")
    }
}

#[test]
fn a_healthy_watch_is_never_stale_quiet_or_busy_at_any_limit() {
    for server in servers() {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            for write_gap in [None, Some(millis(300)), Some(secs(4))] {
                for limit in [5, 6, 10, 30, 74, 90, 200] {
                    let setup = limited(limit, Setup { protocol, write_gap, ..server.clone() });
                    let mut world = World::new(setup, limit);
                    world.run(secs(1200));
                    assert_eq!(
                        (world.times_stale(), world.failures()),
                        (0, vec![]),
                        "{:?}",
                        world.setup
                    );
                    assert!(!matches!(world.basis(), Basis::Presumed(_)));
                }
            }
        }
    }
}

#[test]
fn a_current_server_gives_the_stronger_proof_and_an_old_one_the_weaker() {
    let settings = Settings { audit_interval: None, ..Settings::default() };
    for limit in [5, 30, 90] {
        let basis = servers().map(|server| {
            settled(&limited(limit, Setup { settings: settings.clone(), ..server }), 0).basis()
        });
        assert_eq!(basis, [Basis::Bookmark, Basis::DrainedClose]);
    }
}

#[test]
fn a_role_that_may_only_watch_is_never_stale_and_is_told_once_that_its_age_is_unproven() {
    for limit in [5, 90] {
        for write_gap in [None, Some(millis(300))] {
            let setup = Setup { bend: Bend::NoProbes, write_gap, ..current() };
            let mut world = World::new(limited(limit, setup), 0);
            world.run(secs(3600));
            assert_eq!((world.times_stale(), world.failures()), (0, vec![]));
            assert_eq!(world.basis(), Basis::Presumed(Unproven::MayNotList));
            assert_eq!(world.count(|notice| matches!(notice, Notice::Unproven(_))), 1);
        }
    }
}

#[test]
fn a_stream_that_falls_behind_is_stale_at_the_limit_however_lively() {
    for server in servers() {
        for trouble in [Trouble::Throttle(millis(800)), Trouble::Delay(secs(30))] {
            for seed in SEEDS {
                let setup = limited(10, Setup { write_gap: Some(millis(100)), ..server.clone() });
                let mut world = World::new(setup, seed);
                world.run(secs(20));
                world.inject(Fault::For(secs(60), trouble));
                assert!(world.run_until(secs(13), World::is_stale).is_some(), "{trouble:?}");
                world.run(secs(600));
                assert!(!world.is_stale());
            }
        }
    }
}

#[test]
fn after_an_outage_the_view_is_stale_until_it_has_caught_up() {
    for server in servers() {
        let mut world = settled(&limited(5, server), 0);
        world.inject(Fault::For(secs(10), Trouble::Outage));
        (0..19).for_each(|_| world.write(0, false, false));
        world.write(1, true, false);
        world.inject(Fault::For(secs(60), Trouble::Throttle(millis(900))));
        world.run(secs(10));
        world.run_until(secs(60), |world| !world.is_stale()).unwrap();
        assert!(world.is_right());
    }
}

#[test]
fn the_barrier_passes_soon_whatever_its_first_round_meets() {
    let uncached = Setup { bookmarks: Bookmarks::Never, ..current() };
    let settings = Settings { audit_interval: None, ..Settings::default() };
    for server in [current(), Setup::default(), uncached] {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            for seed in 0..40 {
                let setup = Setup { protocol, settings: settings.clone(), ..server.clone() };
                let mut world = settled(&setup, seed);
                world.run(millis(seed * 2300));
                world.inject(Fault::StallWatch);
                world.write(0, false, false);
                world.run(secs(1));
                let late = millis(100 * (seed % 20));
                let trouble =
                    if seed < 20 { Trouble::Throttle(late) } else { Trouble::Delay(late) };
                world.inject(Fault::For(secs(2), trouble));
                let took = world.catch_up();
                assert!(took < secs(10) && world.is_right(), "{took:?}, {seed}, {setup:?}");
            }
        }
    }
}

#[test]
fn a_barrier_waits_for_the_audit_that_a_slow_one_has_put_off() {
    let (bend, bookmarks) = (Bend::IgnoresTimeout, Bookmarks::Never);
    let setup = limited(30, Setup { bend, bookmarks, latency: millis(150), ..Setup::default() });
    let mut waits = 0;
    for seed in 0..10 {
        let mut world = settled(&setup, seed);
        world.run(secs(300));
        for _ in 0..3 {
            let asked_at = world.now;
            world.ask_to_catch_up(secs(60));
            let is_past = |world: &World| world.machine.snapshot().claim.unwrap().at >= asked_at;
            world.run_until(secs(60), is_past).expect("the barrier is never passed");
            if world.basis() == Basis::Presumed(Unproven::TimeoutIgnored) {
                assert!(world.machine.snapshot().is_proof_pending, "{seed}");
                waits += 1;
            }
            let is_proven = |world: &World| !matches!(world.basis(), Basis::Presumed(_));
            let took = world.run_until(secs(60), is_proven).expect("no audit follows");
            assert!(took < secs(15), "{took:?}, {seed}");
        }
    }
    assert!(waits > 0);
}

#[test]
fn rounds_that_have_grown_long_still_get_their_probe() {
    let settings = Settings { audit_interval: None, ..Settings::default() };
    let setup = limited(10, Setup { settings, numeric_versions: false, ..Setup::default() });
    for seed in 0..20 {
        let mut world = settled(&setup, seed);
        world.inject(Fault::For(secs(40), Trouble::Slow(millis(2600))));
        world.run(secs(40));
        world.inject(Fault::Reset);
        assert!(world.run_until(secs(20), |world| !world.is_stale()).is_some(), "{seed}");
    }
}

/// A real server drops what it has not sent when the watch's time is up.
#[test]
fn a_close_right_after_an_event_is_no_proof() {
    let time_to_catch_up = |event_takes| {
        let settings = Settings { audit_interval: None, ..Settings::default() };
        let mut world = settled(&Setup { settings, ..Setup::default() }, 0);
        world.inject(Fault::StallWatch);
        world.write(0, false, false);
        world.run(secs(2));
        world.inject(Fault::For(secs(1), Trouble::Throttle(event_takes)));
        let took = world.catch_up();
        assert_eq!(world.basis(), Basis::DrainedClose);
        took
    };
    assert!(time_to_catch_up(millis(100)) < millis(1500));
    assert!(time_to_catch_up(millis(800)) > millis(2000));
}

#[test]
fn a_replica_that_has_lost_etcd_is_left_for_the_one_that_has_not() {
    for server in servers() {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            for seed in SEEDS {
                let mut world = settled(&limited(10, Setup { protocol, ..server.clone() }), seed);
                world.inject(Fault::Freeze { lasting: DAY, reads: Reads::Hang });
                // The balancer picks the bad one half of the time.
                assert!(world.time_to_see_a_write() <= secs(300));
                assert_eq!(world.lists(), 0);
            }
        }
    }
}

#[test]
fn a_front_that_parts_probe_and_stream_fools_no_watch_of_a_current_server() {
    for seed in SEEDS {
        let mut world = settled(&limited(10, Setup { balances_requests: true, ..current() }), seed);
        world.inject(Fault::Freeze { lasting: secs(600), reads: Reads::Hang });
        for _ in 0..60 {
            world.write_any(false);
            world.run(secs(10));
            let claim = world.machine.snapshot().claim;
            assert!(claim.is_none_or(|claim| claim.basis != Basis::DrainedClose));
        }
    }
}

#[test]
fn a_probe_that_fails_ends_no_stream_that_is_flowing() {
    let mut world = settled(&Setup { write_gap: Some(millis(300)), ..current() }, 0);
    world.script(secs(200), |request| is_probe(request).then(|| refused(500)));
    world.run(secs(200));
    assert!(world.is_stale() && world.time_until_right() < secs(1));
    assert!(world.times_of(is_watch).len() <= 1 && world.times_of(is_probe).len() < 16);
    assert_eq!(world.delays(), [Duration::ZERO; 0]);
}

#[test]
fn the_barrier_takes_under_two_and_a_half_seconds_on_a_quiet_kind() {
    for server in servers() {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            let mut world = settled(&Setup { protocol, ..server.clone() }, 0);
            for _ in 0..200 {
                world.write_any(false);
                world.cluster.store.version += 1;
                assert!(world.catch_up() < millis(2500));
                assert!(world.is_right());
                let pause = between(&mut world.rng, secs(0), secs(4));
                world.run(pause);
            }
        }
    }
}

#[test]
fn the_barrier_takes_a_probe_and_the_next_event_on_a_busy_kind() {
    let mut world = settled(&Setup { write_gap: Some(millis(20)), ..current() }, 0);
    for _ in 0..200 {
        assert!(world.catch_up() < millis(100));
    }
    assert_eq!((world.times_of(is_probe).len(), world.times_of(is_watch).len()), (200, 0));
}

fn as_a_cache(mut setup: Setup) -> Setup {
    setup.settings.may_skip_backlog = true;
    setup
}

#[test]
fn a_cache_passes_the_barrier_in_a_tenth_of_a_second_on_a_quiet_kind() {
    for server in servers() {
        for protocol in [Protocol::Http2, Protocol::Http1] {
            let mut world = settled(&as_a_cache(Setup { protocol, ..server.clone() }), 0);
            for _ in 0..200 {
                world.write_any(false);
                world.cluster.store.version += 1;
                assert!(world.catch_up() < millis(100));
                assert!(world.is_right());
                let pause = between(&mut world.rng, millis(500), secs(4));
                world.run(pause);
            }
        }
    }
}

#[test]
fn a_busy_cache_needs_no_list_for_the_barrier() {
    let mut world = settled(&as_a_cache(Setup { write_gap: Some(millis(10)), ..current() }), 0);
    (0..200).for_each(|_| assert!(world.catch_up() < millis(100)));
    assert_eq!(world.times_of(is_audit).len(), 0);
}

#[test]
fn barriers_without_end_keep_their_lists_to_a_thirtieth_of_the_time_and_put_off_no_audit() {
    let mut world = settled(&as_a_cache(current()), 0);
    let (until, list_takes) = (world.now + secs(900), 2 * world.setup.latency);
    while world.now < until {
        world.cluster.store.version += 1;
        assert!(world.catch_up() < millis(2500));
    }
    let listing = list_takes * world.times_of(is_audit).len() as u32;
    assert!((secs(1)..secs(900) / 30 + secs(2)).contains(&listing), "{listing:?}");
    assert!(world.audits() > 0);
}

#[test]
fn a_barrier_that_cannot_be_passed_costs_nothing_after_its_deadline() {
    let mut world = settled(&Setup { bend: Bend::NoProbes, ..current() }, 0);
    world.ask_to_catch_up(secs(5));
    world.run(secs(10));
    world.forget();
    world.run(secs(900));
    assert!(world.journal.requests.len() < 16, "{}", world.journal.requests.len());
}
