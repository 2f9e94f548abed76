//! Lists, and the ways back to one.

use kube_vigil_proto::{BadData, Event};

use super::*;
use crate::sim::Streaming::*;

#[test]
fn a_relist_after_410_gives_only_the_differences() {
    for (streaming, numeric_versions) in [(Works, true), (Rejected, true), (Works, false)] {
        let mut world = settled(&Setup { streaming, numeric_versions, ..Setup::default() }, 0);
        world.inject(Fault::For(secs(20), Trouble::Outage));
        for (name, delete) in [(1, false), (1, false), (2, true), (3, true), (3, false)] {
            world.write(name, delete, false);
        }
        world.cluster.forget_history();
        world.time_until_right();
        let describe = |event: &Event| match event {
            Event::Added(id) => format!("+{}", id.name()),
            Event::Modified(id) => format!("~{}", id.name()),
            Event::Deleted { id, inferred: true } => format!("-{}", id.name()),
            other => format!("{other:?}"),
        };
        let events: Vec<_> = world.journal.events.iter().map(describe).collect();
        assert_eq!(events, ["~1", "-3", "+3", "-2"]);
    }
}

#[test]
fn a_410_as_an_http_status_relists_at_once() {
    let mut world = settled(&Setup::default(), 0);
    let mut answer = Some(Failure::Expired);
    world.script(secs(90), move |request| answer.take_if(|_| is_watch(request)));
    world.run(secs(100));
    assert_eq!((world.lists(), world.delays()), (1, vec![]));
}

#[test]
fn empty_closes_back_off_and_lead_to_a_relist() {
    let mut world = settled(&Setup::default(), 0);
    world.inject(Fault::For(secs(600), Trouble::Flap { after: secs(0), clean: true }));
    assert!(world.time_to_see_a_write() < secs(10));
    world.run(secs(590));
    assert!(world.journal.requests.len() < 80, "{}", world.journal.requests.len());
}

#[test]
fn a_version_that_is_always_refused_is_dropped() {
    for failure in [Failure::TooNew, refused(500), refused(400)] {
        let mut world = settled(&Setup::default(), 0);
        let stuck = world.machine.version().map(str::to_owned);
        world.inject(Fault::Reset);
        world.script(secs(60), move |request| {
            matches!(request, Request::Watch { from, .. } if *from == stuck).then_some(failure)
        });
        assert!(world.time_to_see_a_write() < secs(10));
        world.run(secs(1));
        assert_eq!(world.lists(), 1);
    }
}

#[test]
fn lists_that_outlast_history_back_off_and_grow_their_pages() {
    let mut world = World::new(Setup::default(), 0);
    world.script(secs(300), |request| is_watch(request).then_some(Failure::Expired));
    world.run(secs(300));
    let limit = |(_, request, _): &(_, Request, _)| match request {
        Request::List { limit, .. } => Some(*limit),
        _ => None,
    };
    let limits: Vec<_> = world.journal.requests.iter().filter_map(limit).collect();
    assert_eq!(limits[..4], [Some(500), Some(2000), Some(8000), None]);
    assert!(limits.len() < 25, "{limits:?}");
    assert!(world.failures().contains(&(Step::Watch, Failure::Expired)));
}

#[test]
fn an_expired_page_token_restarts_the_list_and_infers_nothing() {
    let mut world = settled(&Setup { page_size: Some(5), ..Setup::default() }, 0);
    let mut answer = Some(Failure::Expired);
    world.inject(Fault::Restart { down: secs(1) });
    world.script(secs(30), move |request| answer.take_if(|_| is_further_page(request)));
    world.run(secs(30));
    assert!(world.failures().contains(&(Step::List, Failure::Expired)));
    assert_eq!((world.lists(), world.journal.events.len()), (1, 0));
}

#[test]
fn pages_may_have_any_size() {
    for (names, page_size, pages) in
        [(0, None, 1), (9, Some(1), 9), (1200, None, 3), (1200, Some(9999), 1)]
    {
        let mut world = World::new(Setup { names, page_size, ..Setup::default() }, 0);
        world.run_until(secs(1), World::is_synced).unwrap();
        assert_eq!(world.times_of(is_list).len(), pages);
        assert_eq!(world.journal.events.len(), names as usize);
    }
}

#[test]
fn the_next_page_is_on_its_way_while_one_is_read() {
    let mut world = World::new(Setup { page_size: Some(5), ..Setup::default() }, 0);
    world.run_until(secs(1), |world| world.journal.events.len() == 1).unwrap();
    assert_eq!(world.times_of(is_further_page).len(), 1);
    world.run_until(secs(1), World::is_synced).unwrap();
    assert_eq!((world.times_of(is_further_page).len(), world.journal.events.len()), (3, 20));
}

#[test]
fn an_empty_page_with_a_token_goes_on_unless_the_token_repeats() {
    let mut world = settled(&Setup::default(), 0);
    world.cluster.page_size = Some(0);
    world.inject(Fault::Restart { down: secs(1) });
    let repeats = (Step::List, Failure::BadData(BadData::PageRepeats));
    world.run_until(secs(10), |world| world.failures().contains(&repeats)).unwrap();
    assert_eq!((world.times_of(is_further_page).len(), world.journal.events.len()), (1, 0));
}

#[test]
fn broken_streaming_lists_fall_back_quietly_and_once() {
    for streaming in [Rejected, ErrorInStream, NoEndMarker] {
        let mut world = World::new(Setup { streaming, ..Setup::default() }, 0);
        world.run_until(secs(4), World::is_synced).unwrap();
        assert_eq!((world.failures(), world.journal.events.len()), (vec![], 20));
        world.run(secs(10));
        world.inject(Fault::Restart { down: secs(1) });
        world.run(secs(30));
        assert_eq!((world.lists(), world.times_of(is_streaming_list).len()), (2, 1));
        assert_eq!(world.count(|notice| *notice == Notice::StreamingListsUnsupported), 1);
    }
}

#[test]
fn a_streaming_list_with_no_byte_at_all_falls_back() {
    let setup =
        Setup { streaming: NoEndMarker, front: Front::HoldsHeaders, names: 0, ..Setup::default() };
    assert!(World::new(setup, 0).run_until(secs(4), World::is_synced).is_some());
}

#[test]
fn a_streaming_list_that_is_cut_starts_again_and_then_gives_way_to_pages() {
    let mut world = World::new(Setup { streaming: Works, ..Setup::default() }, 0);
    for _ in 0..2 {
        world.ambush = Some((10, Fault::Reset));
        world.run_until(secs(5), |world| world.ambush.is_none()).unwrap();
    }
    world.run_until(secs(5), World::is_synced).unwrap();
    assert_eq!((world.times_of(is_streaming_list).len(), world.journal.events.len()), (2, 20));
    assert_eq!(world.times_of(is_watch), [world.now]);
}

#[test]
fn a_page_that_is_cut_after_half_a_minute_is_asked_for_in_smaller_ones() {
    for (items_before_the_cut, next_limit) in [(10, 500), (60, 62)] {
        let mut world = World::new(Setup { names: 100, ..Setup::default() }, 0);
        world.inject(Fault::For(secs(300), Trouble::Throttle(millis(500))));
        world.ambush = Some((items_before_the_cut, Fault::Reset));
        world.run_until(secs(300), World::is_synced).unwrap();
        let last = world.journal.requests.iter().rfind(|sent| is_list(&sent.1)).unwrap();
        assert!(matches!(last.1, Request::List { limit, .. } if limit == Some(next_limit)));
    }
}

#[test]
fn a_change_of_format_at_any_point_loses_and_repeats_nothing_and_is_no_failure() {
    for (streaming, items) in [(Works, 0), (Works, 10), (Rejected, 2), (Rejected, 12)] {
        let settings = Settings { retry_limit: Some(0), ..Settings::default() };
        let mut world =
            World::new(Setup { settings, streaming, page_size: Some(5), ..Setup::default() }, 0);
        world.ambush = Some((items, Fault::Unreadable));
        world.run_until(secs(1), World::is_synced).unwrap();
        assert_eq!((world.faults, world.journal.events.len()), (1, 20));

        world.run(secs(10));
        let lists = world.lists();
        world.write(1, false, false);
        world.inject(Fault::Unreadable);
        assert!(world.time_until_right() < secs(1));

        world.run(secs(10));
        world.ask_for_audit();
        world.ambush = Some((3, Fault::Unreadable));
        world.run(secs(5));
        assert_eq!(world.count(|notice| *notice == Notice::Audited { misses: 0 }), 1);
        assert_eq!((world.faults, world.journal.events.len(), world.lists()), (3, 21, lists));
        assert_eq!((world.failures(), world.journal.ending), (vec![], None));
    }
}

#[test]
fn every_step_of_a_recovery_is_retried() {
    let mut world = settled(&Setup::default(), 0);
    let mut answers = vec![refused(503), refused(500), refused(429)];
    world.write(0, false, false);
    world.inject(Fault::Restart { down: secs(1) });
    world.script(secs(60), move |request| answers.pop_if(|_| is_list(request)));
    assert!(world.time_until_right() < secs(15));
    assert_eq!(world.failures().iter().filter(|(step, _)| *step == Step::List).count(), 3);
}
