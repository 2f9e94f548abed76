//! Starting from a version, from a checkpoint, and as a relay.

use kube_vigil_proto::{Ending, Start};

use super::*;

/// Two changes follow the version that the old watcher had.
fn handed_over() -> (World, String) {
    let mut world = settled(&Setup::default(), 0);
    let version = world.machine.version().unwrap().to_owned();
    world.write(1, false, false);
    world.write(1, true, false);
    (world, version)
}

#[test]
fn a_start_at_a_version_delivers_only_what_follows_it() {
    let (mut world, version) = handed_over();
    world.start(Start::At { version, relist_if_expired: false });
    world.run(secs(1200));
    assert!(world.is_right());
    assert_eq!((world.journal.events.len(), world.misses()), (2, 0));
}

#[test]
fn an_expired_start_ends_or_relists_as_chosen() {
    for relist_if_expired in [false, true] {
        let (mut world, version) = handed_over();
        world.cluster.forget_history();
        world.start(Start::At { version, relist_if_expired });
        world.run(secs(5));
        let outcome = (world.journal.ending.map(|(_, ending)| ending), world.journal.events.len());
        let expected = if relist_if_expired { (None, 19) } else { (Some(Ending::VersionGone), 0) };
        assert_eq!(outcome, expected);
    }
}

#[test]
fn a_checkpoint_syncs_within_seconds_and_without_a_list() {
    for is_cut in [false, true] {
        let (mut world, _) = handed_over();
        world.start(world.checkpoint());
        if is_cut {
            world.run(millis(500));
            world.inject(Fault::Reset);
        }
        world.run_until(secs(2), World::is_synced).unwrap();
        assert_eq!((world.journal.events.len(), world.lists()), (2, 0));
    }
}

#[test]
fn an_expired_checkpoint_gives_the_difference_and_keeps_the_audit_interval() {
    let (mut world, _) = handed_over();
    world.cluster.forget_history();
    world.start(world.checkpoint());
    world.run(secs(5));
    assert_eq!((world.journal.events.len(), world.lists()), (1, 1));
    assert_eq!(world.machine.snapshot().audit_interval, Some(secs(600)));
}

fn relay() -> World {
    let start = Start::Relay { version: Some("9020".into()) };
    World::new(with(Settings { start, ..Settings::default() }), 0)
}

#[test]
fn a_relay_resumes_by_itself_and_leaves_relisting_to_its_client() {
    let mut world = relay();
    world.run(secs(1200));
    world.inject(Fault::StallConnections);
    assert!(world.time_to_see_a_write() <= secs(92));
    world.run(secs(200));
    world.inject(Fault::Restart { down: secs(1) });
    world.run(secs(10));
    assert_eq!(world.journal.ending.unwrap().1, Ending::VersionGone);
    assert_eq!(world.times_of(|request| matches!(request, Request::List { .. })), []);
}

#[test]
fn a_relay_that_may_not_list_asks_once() {
    let mut world = relay();
    world.script(secs(0), |request| (*request == Request::Check).then(|| refused(403)));
    world.run(secs(1200));
    assert_eq!((world.times_of(|it| *it == Request::Check).len(), world.failures()), (1, vec![]));
}

#[test]
fn a_relay_that_waited_long_for_its_server_does_not_start_out_stale() {
    let mut world = relay();
    world.inject(Fault::For(secs(200), Trouble::Outage));
    world.run(secs(400));
    assert!(world.is_synced());
    assert_eq!(world.count(|notice| *notice == Notice::Stale), 0);
}
