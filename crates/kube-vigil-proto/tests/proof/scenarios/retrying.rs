//! Backoff, limits and giving up.

use kube_vigil_proto::{Ending, Protocol, StreamingLists};

use super::*;

#[test]
fn a_retry_waits_for_its_turn_once_and_not_until_the_view_is_stale() {
    for (limit, turn) in [(600, secs(4)), (10, secs(30))] {
        for seed in SEEDS {
            let mut world =
                World::new(limited(limit, Setup { wait_for_turn: turn, ..current() }), seed);
            world.run(secs(1));
            world.forget();
            world.excuse(turn);
            world.inject(Fault::Reset);
            let waited = world.time_to_see_a_write();
            assert!(waited >= secs(4) && waited < turn + secs(1), "{waited:?}");
            world.run(secs(30));
            assert_eq!(world.times_stale(), 0);
        }
    }
}

#[test]
fn an_outage_is_retried_at_once_and_then_up_to_every_ten_seconds() {
    let mut world = settled(&Setup::default(), 0);
    world.inject(Fault::For(secs(600), Trouble::Outage));
    world.run(secs(600));
    let delays = world.delays();
    assert!(delays[0].is_zero() && (millis(500)..=secs(1)).contains(&delays[1]));
    assert!(delays[5..].iter().all(|delay| (secs(5)..=secs(10)).contains(delay)), "{delays:?}");
}

#[test]
fn backoff_is_forgotten_after_a_healthy_period_and_not_before() {
    let mut world = settled(&Setup::default(), 0);
    for gap in [[8; 20].as_slice(), &[1; 7]].concat() {
        world.inject(Fault::Reset);
        world.run(millis(1));
        world.run_until(secs(11), |world| !world.machine.snapshot().recovering).unwrap();
        world.run(secs(gap));
    }
    let delays = world.delays();
    assert!(delays[..21].iter().all(Duration::is_zero), "{delays:?}");
    assert!(delays[26] >= secs(5), "{delays:?}");
}

#[test]
fn retry_after_is_honoured_at_each_step_and_the_version_is_kept() {
    let throttled = Failure::Refused { code: 429, retry_after: Some(secs(20)) };
    for is_target in [is_streaming_list, is_further_page, is_watch] {
        for seed in 0..4 {
            let mut world = World::new(Setup { page_size: Some(5), ..Setup::default() }, seed);
            let mut answer = Some(throttled);
            world.script(secs(30), move |request| answer.take_if(|_| is_target(request)));
            world.run(secs(30));
            assert!(matches!(world.delays()[..], [it] if it >= secs(20) && it <= secs(25)));
            assert!(world.is_right() && world.lists() == 1);
        }
    }
}

#[test]
fn a_wild_retry_after_does_not_park_the_watch() {
    let mut world = settled(&Setup::default(), 0);
    let mut answer = Some(Failure::Refused { code: 429, retry_after: Some(Duration::MAX) });
    world.inject(Fault::Reset);
    world.script(secs(720), move |_| answer.take());
    assert!(world.time_to_see_a_write() <= secs(721));
}

#[test]
fn a_denied_watch_is_retried_slowly_and_never_relists() {
    let mut world = settled(&Setup::default(), 0);
    world.inject(Fault::For(secs(3600), Trouble::ForbidWatches));
    world.run(secs(3600));
    assert!(world.journal.requests.len() < 200, "{}", world.journal.requests.len());
    assert_eq!((world.lists(), world.count(|notice| *notice == Notice::Stale)), (0, 1));
    assert_eq!(world.failures().last(), Some(&(Step::Watch, refused(403))));
    assert!(world.time_to_see_a_write() <= secs(61));
}

#[test]
fn before_the_first_sync_only_what_cannot_be_mended_ends_the_watch() {
    let permanent = [Failure::Setup, refused(400), refused(401), refused(403), refused(404)];
    let passing = [Failure::Network, refused(429), refused(500), refused(503)];
    for failure in permanent.into_iter().chain(passing) {
        let mut world = World::new(Setup::default(), 0);
        world.script(secs(600), move |_| Some(failure));
        world.run(secs(600));
        let cause = world.journal.ending.map(|(_, ending)| match ending {
            Ending::Fatal(_, cause) => cause,
            other => panic!("{other:?}"),
        });
        assert_eq!(cause, permanent.contains(&failure).then_some(failure));
    }
}

#[test]
fn the_right_to_list_alone_ends_the_watch_with_or_without_streaming_lists() {
    for streaming_lists in [StreamingLists::Try, StreamingLists::Never] {
        let mut world = World::new(with(Settings { streaming_lists, ..Settings::default() }), 0);
        world.script(secs(60), |request| {
            matches!(request, Request::Watch { .. }).then(|| refused(403))
        });
        world.run(secs(5));
        assert_eq!(world.journal.ending.unwrap().1, Ending::Fatal(Step::Watch, refused(403)));
    }
}

#[test]
fn the_right_to_watch_alone_is_enough_to_resume() {
    let setup = with(Settings { audit_interval: None, ..Settings::default() });
    let mut world = settled(&setup, 0);
    world.script(secs(60), |request| is_probe(request).then(|| refused(403)));
    for most in [secs(3), secs(1)] {
        world.inject(Fault::Reset);
        assert!(world.time_to_see_a_write() <= most);
        world.run(secs(20));
    }
}

#[test]
fn the_retry_limit_counts_failures_in_a_row() {
    for limit in [0, 3] {
        let setup = with(Settings { retry_limit: Some(limit), ..Settings::default() });
        let mut world = settled(&setup, 0);
        for _ in 0..limit * 5 {
            world.inject(Fault::For(millis(300), Trouble::Outage));
            world.run(secs(20));
        }
        world.run(secs(1000));
        assert_eq!(world.journal.ending, None);
        world.forget();
        world.inject(Fault::For(DAY, Trouble::Outage));
        world.run(secs(60));
        assert_eq!(world.journal.ending.unwrap().1, Ending::RetryLimit { failures: limit + 1 });
        world.run(secs(600));
        assert_eq!(world.journal.requests.len(), limit as usize);
    }
}

#[test]
fn the_retry_delay_is_a_floor_for_each_retry() {
    for least in [secs(2), secs(45)] {
        let setup = with(Settings { retry_delay: Some(least), ..Settings::default() });
        let mut world = settled(&setup, 0);
        world.inject(Fault::For(secs(300), Trouble::Outage));
        world.run(secs(300));
        let (delays, most) = (world.delays(), secs(10).max(least * 5 / 4));
        assert!(delays[0] <= least * 5 / 4, "{delays:?}");
        assert!(delays.iter().all(|delay| (least..=most).contains(delay)), "{delays:?}");
    }
}

fn giving_up_after(patience: Duration) -> Setup {
    with(Settings { give_up_after: Some(patience), ..Settings::default() })
}

#[test]
fn giving_up_counts_from_going_stale() {
    for patience in [secs(0), secs(40)] {
        let mut world = settled(&giving_up_after(patience), 0);
        world.run(secs(3600));
        let stale_at = world.machine.snapshot().stale_at;
        world.inject(Fault::For(DAY, Trouble::Partition));
        world.run(secs(600));
        assert_eq!(world.journal.ending, Some((stale_at + patience, Ending::StaleTooLong)));
    }
}

#[test]
fn giving_up_before_the_first_sync_is_not_put_off_by_the_same_first_page() {
    for fails in [(|_| true) as fn(&Request) -> bool, is_further_page] {
        let mut world = World::new(Setup { page_size: Some(5), ..giving_up_after(secs(60)) }, 0);
        world.script(DAY, move |request| fails(request).then(|| refused(503)));
        world.run(secs(61));
        assert!(matches!(world.journal.ending, Some((at, Ending::StaleTooLong)) if at >= secs(60)));
    }
}

#[test]
fn no_duration_is_too_long() {
    let (huge, usual) = (Some(Duration::MAX), Settings::default);
    for settings in [
        Settings { max_staleness: huge, ..usual() },
        Settings { audit_interval: huge, ..usual() },
        Settings { give_up_after: huge, retry_limit: Some(u32::MAX), ..usual() },
        Settings { retry_delay: huge, ..usual() },
    ] {
        for protocol in [Protocol::Http1, Protocol::Http2] {
            let setup = Setup { protocol, bookmarks: Bookmarks::Flowing, ..with(settings.clone()) };
            let mut world = settled(&setup, 0);
            world.inject(Fault::For(secs(100), Trouble::Outage));
            world.write(0, false, false);
            world.run(secs(3600));
            assert_eq!(world.journal.ending, None);
            assert_eq!(world.is_right(), settings.retry_delay != huge, "{settings:?}");
        }
    }
}
