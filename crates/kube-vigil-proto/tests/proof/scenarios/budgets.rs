//! How many requests a watch makes.

use kube_vigil_proto::Protocol;

use super::*;
use crate::sim::{Bookmarks::*, Streaming::*};

fn most_requests(setup: &Setup, seeds: Range<u64>, idle: Duration) -> usize {
    let requests = |seed| {
        let mut world = World::new(setup.clone(), seed);
        world.run(idle);
        world.journal.requests.len()
    };
    seeds.map(requests).max().unwrap()
}

/// The command's discovery takes the other two of 18.
#[test]
fn fifteen_idle_minutes_take_16_requests_at_most() {
    for bookmarks in [Flowing, AfterWrites, AfterReads] {
        for streaming in [Works, Rejected, ErrorInStream, NoEndMarker] {
            let setup = Setup { bookmarks, streaming, ..Setup::default() };
            let most = most_requests(&setup, 0..100, secs(900));
            println!("15 minutes, {bookmarks:?}, {streaming:?}: {most}");
            assert!(most <= 16, "{bookmarks:?}, {streaming:?}: {most}");
        }
    }
}

#[test]
fn an_idle_day_takes_1500_requests_at_most_and_600_with_bookmarks() {
    for (bookmarks, budget) in
        [(Flowing, 600), (AfterWrites, 1500), (AfterReads, 1500), (Never, 1500)]
    {
        let most = most_requests(&Setup { bookmarks, ..Setup::default() }, 0..5, DAY);
        println!("a day, {bookmarks:?}: {most}");
        assert!(most <= budget, "{bookmarks:?}: {most}");
    }
}

#[test]
fn a_silence_limit_costs_about_one_request_each_time() {
    let http1 = Setup { protocol: Protocol::Http1, ..Setup::default() };
    let chosen = |limit| with(Settings { max_staleness: Some(secs(limit)), ..Settings::default() });
    for setup in [http1, chosen(5), chosen(15), chosen(30), chosen(60)] {
        let limit = setup.silence_limit().as_secs() as usize;
        let most = most_requests(&setup, 0..1, DAY);
        println!("a day, {:?}, limit {limit} s: {most}", setup.protocol);
        // Each close is asked for about two seconds early, and jittered.
        assert!(most <= 86_400 / (limit - 2) * 11 / 10 + 170, "{limit}: {most}");
    }
}

fn most_in_30_seconds(flap: Trouble, write_gap: Option<Duration>, seed: u64) -> usize {
    let mut world = World::new(Setup { write_gap, ..Setup::default() }, seed);
    world.run(secs(110));
    world.forget();
    world.inject(Fault::For(secs(120), flap));
    world.run(secs(120));
    let times = world.times_of(|_| true);
    let within = |first: usize| times[first..].partition_point(|at| *at < times[first] + secs(30));
    (0..times.len()).map(within).max().unwrap()
}

#[test]
fn thirty_seconds_of_flapping_take_20_requests_at_most() {
    let mut cases = Vec::new();
    for after in [0, 100, 900, 1900, 2100, 3000, 4900, 5100].map(millis) {
        for flap in [false, true].map(|clean| Trouble::Flap { after, clean }) {
            for gap in [None, Some(millis(200))] {
                let most = (0..5).map(|seed| most_in_30_seconds(flap, gap, seed)).max().unwrap();
                cases.push((most, flap, gap));
            }
        }
    }
    let worst = cases.iter().max_by_key(|case| case.0).unwrap();
    println!("30 s of flapping: {worst:?}");
    assert!(worst.0 <= 20);
}

#[test]
fn watchers_that_are_cut_together_come_back_apart() {
    let mut arrivals = [0; 11];
    let mut renewals = std::collections::BTreeSet::new();
    for seed in 0..500 {
        let mut world = World::new(Setup::default(), seed);
        world.run(secs(110));
        world.inject(Fault::For(secs(30), Trouble::Outage));
        world.run(secs(30));
        world.forget();
        world.run(secs(120));
        arrivals[world.journal.requests[0].0.as_secs() as usize - 140] += 1;
        renewals.insert(world.times_of(is_watch).last().unwrap().as_secs());
        assert_eq!(world.lists(), 0);
    }
    assert!(arrivals.iter().all(|each_second| *each_second <= 100), "{arrivals:?}");
    assert!(renewals.len() >= 10, "{renewals:?}");
}
