//! The queue on a simulated clock.

use std::collections::BTreeSet;

use super::{Priority::*, *};

const fn ms(millis: u64) -> Time {
    Duration::from_millis(millis)
}

const POLICY: Policy = Policy {
    backoff: Backoff { first: ms(100), longest: ms(60_000), jitter: 0.0 },
    rest_after_change: ms(1000),
    debounce: Duration::ZERO,
};

fn with_debounce(millis: u64) -> WorkQueue<u32> {
    WorkQueue::new(Policy { debounce: ms(millis), ..POLICY })
}

/// Runs all that is ready, with one worker that takes no time.
fn drain(queue: &mut WorkQueue<u32>, now: Time) -> Vec<u32> {
    let next = || queue.start(now).map(|it| (queue.done(it.key, None, now), it.key).1);
    std::iter::from_fn(next).collect()
}

/// Fails the only key as soon as it is due, and gives that time.
fn fail_next(queue: &mut WorkQueue<u32>) -> Time {
    let now = queue.deadline().unwrap_or_default();
    let key = queue.start(now).unwrap().key;
    queue.failed(key, now);
    now
}

#[test]
fn a_key_waits_once_and_runs_again_if_it_was_added_meanwhile() {
    let mut queue = with_debounce(0);
    for key in [1, 2, 1] {
        queue.add(key, Change, ms(0));
    }
    let started = queue.start(ms(7)).unwrap();
    assert_eq!((started.key, started.waited), (1, ms(7)));
    queue.add(1, Change, ms(8));
    assert_eq!(drain(&mut queue, ms(8)), [2]);
    queue.done(1, None, ms(9));
    assert_eq!(drain(&mut queue, ms(9)), [1]);
    assert!(queue.entries.is_empty());
}

#[test]
fn changes_go_first_and_routine_work_is_not_starved() {
    let mut queue = with_debounce(0);
    (0..3).for_each(|key| queue.add(key, Routine, ms(0)));
    (100..110).for_each(|key| queue.add(key, Change, ms(0)));
    queue.add(2, Change, ms(0));
    let expected = [100, 101, 102, 103, 104, 105, 106, 107, 108, 0, 109, 2, 1];
    assert_eq!(drain(&mut queue, ms(0)), expected);
}

#[test]
fn keys_that_hang_and_keep_changing_let_the_others_have_their_turn() {
    for priority in [Routine, Change] {
        let mut queue = with_debounce(0);
        let turns = [1, 2, 3].map(|key| (key, queue.draw_turn()));
        turns.iter().for_each(|&(key, turn)| queue.add_in_turn(key, priority, turn, ms(0)));
        let (mut order, mut now) = (Vec::new(), ms(0));
        for _ in 0..6 {
            let key = queue.start(now).unwrap().key;
            order.push(key);
            now += ms(300_000);
            queue.failed(key, now);
            queue.add_in_turn(key, priority, turns[key as usize - 1].1, now);
        }
        assert_eq!(order, [1, 2, 3, 1, 2, 3]);
    }
}

#[test]
fn rests_double_until_a_success() {
    let mut queue = with_debounce(0);
    queue.add(1, Change, ms(0));
    assert_eq!([(); 4].map(|()| fail_next(&mut queue)), [0, 100, 300, 700].map(ms));
    assert!(queue.start(ms(1499)).is_none());
    assert_eq!((queue.failing(), queue.start(ms(1500)).unwrap().failures), (1, 4));
    queue.done(1, None, ms(1500));
    queue.add(1, Change, ms(1500));
    assert_eq!((queue.failing(), queue.start(ms(1500)).unwrap().failures), (0, 0));
    assert_eq!(queue.failed(1, ms(1500)), (1, ms(100)));
}

#[test]
fn a_change_shortens_a_long_rest_and_a_resync_does_not() {
    let mut queue = with_debounce(0);
    queue.add(1, Change, ms(0));
    let failed_at = [(); 8].map(|()| fail_next(&mut queue))[7];
    queue.add(1, Routine, failed_at);
    assert_eq!(queue.deadline(), Some(failed_at + ms(12_800)));
    queue.add(1, Change, failed_at);
    assert_eq!(queue.deadline(), Some(failed_at + ms(1000)));
}

#[test]
fn all_retries_share_one_rate_and_changes_are_not_held_to_it() {
    let mut queue = with_debounce(0);
    (0..1000).for_each(|key| queue.add(key, Change, ms(0)));
    let mut calls = 0;
    for now in (0..=10_100).map(ms) {
        while let Some(Started { key, .. }) = queue.start(now) {
            calls += 1;
            queue.failed(key, now);
        }
    }
    assert_eq!(calls, 1000 + 100 + 10 * 10);
    queue.add(5000, Change, ms(10_100));
    assert_eq!(drain(&mut queue, ms(10_100)), [5000]);
}

#[test]
fn a_requeue_waits_unless_something_else_asks() {
    let mut queue = with_debounce(0);
    for key in [1, 2] {
        queue.add(key, Change, ms(0));
        queue.start(ms(0));
        queue.done(key, Some(ms(500)), ms(10));
    }
    queue.add(2, Change, ms(20));
    assert_eq!(drain(&mut queue, ms(509)), [2]);
    assert_eq!(drain(&mut queue, ms(510)), [1]);
    assert_eq!(queue.deadline(), None);
}

#[test]
fn a_debounce_waits_for_quiet_but_not_for_ever() {
    let mut queue = with_debounce(100);
    queue.add(0, Routine, ms(0));
    let mut starts = Vec::new();
    for now in (0..1200).map(ms) {
        if now <= ms(150) {
            queue.add(1, Change, now);
        }
        queue.add(2, Change, now);
        starts.extend(drain(&mut queue, now).into_iter().map(|key| (key, now)));
    }
    assert_eq!(starts, [(0, ms(0)), (1, ms(250)), (2, ms(1000))]);
}

#[test]
fn closing_gives_each_key_one_last_call() {
    let mut queue = with_debounce(5000);
    queue.add(1, Routine, ms(0));
    fail_next(&mut queue);
    queue.add(2, Change, ms(0));
    queue.close(ms(1));
    for expected in [2, 1] {
        assert_eq!(queue.start(ms(1)).unwrap().key, expected);
        queue.failed(expected, ms(1));
    }
    assert!(queue.deadline().is_none() && queue.start(ms(1_000_000)).is_none());
}

#[test]
fn no_key_overlaps_itself_or_is_lost() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut queue = with_debounce(rng.choice([0, 50]).unwrap());
        let (mut now, mut running, mut owed) = (ms(0), Vec::new(), BTreeSet::new());
        for _ in 0..300 {
            now += ms(rng.u64(..40));
            match rng.u8(..3) {
                0 => {
                    let key = rng.u32(..6);
                    owed.insert(key);
                    queue.add(key, if rng.bool() { Change } else { Routine }, now);
                }
                1 => {
                    let Some(Started { key, .. }) = queue.start(now) else { continue };
                    assert!(!running.contains(&key) && owed.remove(&key), "seed {seed}");
                    running.push(key);
                }
                _ if running.is_empty() => {}
                _ => {
                    let (key, outcome) =
                        (running.swap_remove(rng.usize(..running.len())), rng.u8(..3));
                    owed.extend((outcome > 0).then_some(key));
                    match outcome {
                        2 => drop(queue.failed(key, now)),
                        _ => queue.done(key, (outcome == 1).then_some(ms(200)), now),
                    }
                }
            }
        }
        running.into_iter().for_each(|key| queue.done(key, None, now));
        assert_eq!(BTreeSet::from_iter(drain(&mut queue, now + ms(100_000))), owed, "seed {seed}");
        assert_eq!((queue.entries.len(), queue.ready(), queue.failing()), (0, 0, 0));
    }
}
