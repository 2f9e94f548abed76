//! The ledger between a model watch, a model handler and a model checkpoint, with crashes.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use kube_vigil_proto::Identity;

use super::*;
use crate::{
    checkpoint::{Cluster, Header, Progress, Record, Saved},
    engine::Change,
    handler::progress::{Save, known},
};

type State = BTreeMap<String, Identity>;

fn job(verb: Verb, name: &str, uid: u64, version: u64) -> Job<usize> {
    let id = Identity::new("ns", name, &uid.to_string(), &version.to_string());
    Job::Change(Change { verb, id, body: None })
}

fn synced() -> Job<usize> {
    Job::Synced
}

const DELETED: Verb = Verb::Deleted { inferred: false };

const NOW: Time = Time::ZERO;
/// When every rest and debounce is over.
const LATER: Time = Time::from_secs(3600);
const BATCHED: Pacing = Pacing { is_lossless: false, is_batched: true, debounce: Time::ZERO };

/// A body is just its size.
impl Body for usize {
    fn bytes(&self) -> usize {
        *self
    }
}

fn sized(verb: Verb, name: &str, version: u64, bytes: usize) -> Job<usize> {
    let id = Identity::new("ns", name, "1", &version.to_string());
    Job::Change(Change { verb, id, body: Some(bytes) })
}

fn ledger(saved: Option<&Saved>, pacing: Pacing) -> Ledger<usize> {
    Ledger::new(ProgressTracker::new(saved, false), pacing)
}

impl Ledger<usize> {
    fn take(&mut self, job: Job<usize>) {
        self.push(job, true, NOW);
    }
}

fn calls(ledger: &mut Ledger<usize>, now: Time) -> Vec<Vec<Job<usize>>> {
    let next = || ledger.start(now).map(|(key, jobs)| (ledger.done(key, now), jobs).1);
    std::iter::from_fn(next).collect()
}

fn drain(ledger: &mut Ledger<usize>) -> Vec<Job<usize>> {
    calls(ledger, NOW).concat()
}

#[test]
fn a_handler_that_keeps_up_sees_everything_in_order() {
    let jobs = [
        job(Verb::Added, "a", 1, 1),
        synced(),
        job(Verb::Added, "b", 2, 2),
        job(Verb::Modified, "a", 1, 3),
        job(DELETED, "b", 2, 4),
    ];
    let mut ledger = ledger(None, Pacing::default());
    jobs.iter().for_each(|job| ledger.take(job.clone()));
    assert_eq!(drain(&mut ledger), jobs);
}

#[test]
fn a_failing_object_is_merged_and_holds_up_only_synced() {
    let mut ledger = ledger(None, Pacing::default());
    for job in [job(Verb::Added, "a", 1, 1), job(Verb::Added, "b", 2, 2), synced()] {
        ledger.take(job);
    }
    let (failing, _) = ledger.start(NOW).unwrap();
    ledger.failed(failing, NOW);
    assert_eq!(drain(&mut ledger), [job(Verb::Added, "b", 2, 2)]);
    ledger.take(job(DELETED, "a", 1, 3));
    for uid in 10..1000 {
        for verb in [Verb::Added, Verb::Modified, DELETED] {
            ledger.take(job(verb, "a", uid, uid));
        }
    }
    ledger.take(job(Verb::Added, "a", 5, 2000));
    ledger.take(job(Verb::Modified, "a", 5, 2001));
    assert_eq!(drain(&mut ledger), []);
    let expected = [job(DELETED, "a", 1, 3), synced(), job(Verb::Added, "a", 5, 2001)];
    assert_eq!(calls(&mut ledger, LATER).concat(), expected);
}

#[test]
fn a_stuck_handler_does_not_collect_short_lived_objects() {
    let mut ledger = ledger(Some(&Saved::default()), Pacing::default());
    for uid in 0..10_000 {
        for verb in [Verb::Added, DELETED] {
            ledger.take(job(verb, &format!("n{uid}"), uid, uid));
        }
    }
    assert!(
        ledger.tracker.outstanding() <= TOTAL_BACKLOG && ledger.backlogs.len() <= TOTAL_BACKLOG
    );
}

#[test]
fn a_change_overtakes_the_initial_state_unless_nothing_may_be_reordered() {
    let (a, b, c) =
        (job(Verb::Added, "a", 1, 1), job(Verb::Added, "b", 2, 2), job(Verb::Added, "c", 3, 3));
    let in_order = [a.clone(), b.clone(), synced(), c.clone()];
    for (is_lossless, expected) in [(false, [c, a, b, synced()]), (true, in_order.clone())] {
        let mut ledger = ledger(None, Pacing { is_lossless, ..Pacing::default() });
        in_order.iter().for_each(|job| ledger.take(job.clone()));
        assert_eq!(drain(&mut ledger), expected);
    }
}

#[test]
fn large_events_fill_a_lossless_ledger_and_are_merged_in_another() {
    for is_lossless in [true, false] {
        let mut ledger = ledger(None, Pacing { is_lossless, ..Pacing::default() });
        for version in 0..400 {
            if !ledger.is_full() {
                ledger.take(sized(Verb::Modified, &format!("n{}", version % 4), version, 900_000));
            }
            assert!(ledger.bytes <= TOTAL_BYTES + 4 * 900_000);
        }
        assert_eq!(ledger.is_full(), is_lossless);
        drain(&mut ledger);
        assert_eq!(ledger.bytes, 0);
    }
}

#[test]
fn a_failing_handler_keeps_few_bodies_of_what_is_gone_and_every_deletion() {
    let mut ledger = ledger(None, Pacing::default());
    for number in 0..500 {
        ledger.take(sized(Verb::Added, &format!("n{number}"), 1, 100_000));
        let (key, _) = ledger.start(NOW).unwrap();
        ledger.failed(key, NOW);
        ledger.take(sized(DELETED, &format!("n{number}"), 2, 100_000));
    }
    assert!(ledger.bytes <= BYTES_WHILE_FAILING);
    let jobs: Vec<_> =
        (1..10).flat_map(|hours| calls(&mut ledger, LATER * hours).concat()).collect();
    let kinds = jobs.iter().filter_map(Job::change).map(|it| (it.verb, it.body.is_some()));
    let (whole, bare): (Vec<_>, Vec<_>) = kinds.partition(|(_, has_body)| *has_body);
    assert_eq!(whole, [(DELETED, true); 20]);
    assert_eq!(bare, [(Verb::Deleted { inferred: true }, false); 480]);
}

#[test]
fn a_batch_has_the_whole_initial_state_and_then_all_that_waits() {
    let mut ledger = ledger(None, BATCHED);
    let initial = [job(Verb::Added, "a", 1, 1), job(Verb::Added, "b", 2, 2), synced()];
    for job in &initial {
        assert!(ledger.start(NOW).is_none());
        ledger.take(job.clone());
    }
    let (key, jobs) = ledger.start(NOW).unwrap();
    assert_eq!(jobs, initial);
    let later =
        [job(Verb::Modified, "b", 2, 3), job(DELETED, "a", 1, 4), job(Verb::Added, "a", 5, 5)];
    later.iter().for_each(|job| ledger.take(job.clone()));
    assert!(ledger.start(NOW).is_none());
    ledger.done(key, NOW);
    assert_eq!(calls(&mut ledger, NOW), [later]);
}

#[test]
fn a_debounce_leaves_the_latest_state_and_no_empty_batch() {
    for is_batched in [false, true] {
        let debounce = Time::from_secs(2);
        let mut ledger = ledger(None, Pacing { is_batched, debounce, ..Pacing::default() });
        ledger.take(synced());
        assert_eq!(drain(&mut ledger), [synced()]);
        ledger.take(job(Verb::Added, "brief", 1, 1));
        ledger.take(job(DELETED, "brief", 1, 2));
        assert!(calls(&mut ledger, debounce).is_empty());
        ledger.push(job(Verb::Modified, "a", 3, 4), true, debounce);
        ledger.push(job(Verb::Modified, "a", 3, 5), true, Time::from_secs(3));
        ledger.push(job(Verb::Modified, "a", 3, 6), false, Time::from_secs(4));
        assert!(calls(&mut ledger, Time::from_millis(4999)).is_empty());
        assert_eq!(calls(&mut ledger, Time::from_secs(5)), [[job(Verb::Modified, "a", 3, 6)]]);
    }
}

#[test]
fn an_unwanted_change_reaches_the_checkpoint_and_not_the_handler() {
    let mut ledger = ledger(Some(&Saved::default()), Pacing::default());
    ledger.take(job(Verb::Modified, "a", 1, 2));
    ledger.push(job(Verb::Modified, "a", 1, 3), false, NOW);
    assert_eq!(drain(&mut ledger), [job(Verb::Modified, "a", 1, 2)]);
    let record = ledger.tracker.begin_save().unwrap().records.into_values().next().flatten();
    assert_eq!(record.unwrap().identity.version(), "3");
}

/// What outlives a crash.
#[derive(Default)]
struct World {
    pacing: Pacing,
    now: Time,
    history: Vec<Job<usize>>,
    server: State,
    stored: BTreeMap<RecordKey, Record>,
    progress: Option<Progress>,
    /// UIDs that the handler has been shown, and whose deletion it has not finished.
    owed: BTreeSet<String>,
    handled: State,
}

/// What does not.
struct Run {
    ledger: Ledger<usize>,
    delivered: usize,
    running: Vec<(RecordKey, Vec<Job<usize>>)>,
    saving: Option<Save>,
}

impl World {
    fn write(&mut self, rng: &mut Rng) {
        let (name, version) = (format!("n{}", rng.u8(..4)), self.history.len() as u64 + 1);
        let event = match self.server.remove(&name).map(|old| old.uid().parse().unwrap()) {
            None => job(Verb::Added, &name, version, version),
            Some(uid) => {
                job(if rng.bool() { DELETED } else { Verb::Modified }, &name, uid, version)
            }
        };
        if let Some(change) = event.change().filter(|change| change.verb != DELETED) {
            self.server.insert(name, change.id.clone());
        }
        self.history.push(event);
    }

    fn restart(&self, history_is_gone: bool) -> Run {
        let header = |progress| Header::new(String::new(), Cluster::default(), progress);
        let records = self.stored.values().cloned().collect();
        let saved = Saved { header: self.progress.clone().map(header), records };
        let mut ledger = ledger(Some(&saved), self.pacing);
        let resume =
            saved.resume_version().filter(|_| !history_is_gone).map(|v| v.parse().unwrap());
        if resume.is_none() {
            let mut new = self.server.clone();
            for old in known(saved) {
                match new.remove(old.name()) {
                    Some(id) if id == old => {}
                    Some(id) if id.uid() == old.uid() => {
                        ledger.take(Job::Change(Change { verb: Verb::Modified, id, body: None }));
                    }
                    other => {
                        ledger.take(Job::Change(Change {
                            verb: Verb::Deleted { inferred: true },
                            id: old,
                            body: None,
                        }));
                        new.extend(other.map(|id| (id.name().into(), id)));
                    }
                }
            }
            new.into_values().for_each(|id| {
                ledger.take(Job::Change(Change { verb: Verb::Added, id, body: None }))
            });
        }
        let delivered = resume.unwrap_or(self.history.len());
        ledger.tracker.reached(&delivered.to_string());
        ledger.take(synced());
        Run { ledger, delivered, running: Vec::new(), saving: None }
    }

    fn step(&mut self, run: &mut Run, rng: &mut Rng, may_fail: bool) {
        match rng.u8(..6) {
            0 if run.delivered < self.history.len() => {
                run.ledger.push(self.history[run.delivered].clone(), true, self.now);
                run.delivered += 1;
                run.ledger.tracker.reached(&run.delivered.to_string());
            }
            1 => {
                let Some((key, jobs)) = run.ledger.start(self.now) else { return };
                assert!(run.running.iter().all(|(other, _)| *other != key), "two at once");
                assert!(jobs.len() == 1 || self.pacing.is_batched && !jobs.is_empty());
                let number = |id: &Identity| id.version().parse::<u64>().unwrap();
                for job in &jobs {
                    if let Job::Change(Change { verb: Verb::Added | Verb::Modified, id, .. }) = job
                    {
                        let stored =
                            self.stored.get(&super::key(id)).expect("shown before it was recorded");
                        assert_eq!(stored.identity.uid(), id.uid(), "shown before it was recorded");
                        assert!(number(&stored.identity) <= number(id), "went backwards");
                        self.owed.insert(id.uid().into());
                    }
                }
                run.running.push((key, jobs));
            }
            2 if !run.running.is_empty() => {
                let (key, jobs) = run.running.swap_remove(rng.usize(..run.running.len()));
                if may_fail && rng.u8(..4) == 0 {
                    run.ledger.failed(key, self.now);
                    return;
                }
                for job in jobs {
                    if let Job::Change(Change { verb: Verb::Deleted { .. }, id, .. }) = job {
                        self.owed.remove(id.uid());
                        self.handled.remove(id.name());
                    } else if let Job::Change(Change { id, .. }) = job {
                        self.handled.insert(id.name().into(), id);
                    }
                }
                run.ledger.done(key, self.now);
            }
            3 => self.now += Time::from_millis(300),
            4 if run.saving.is_none() => run.saving = run.ledger.tracker.begin_save(),
            5 => {
                let Some(batch) = run.saving.take() else { return };
                self.progress = Some(batch.progress);
                for (key, record) in batch.records {
                    self.stored.remove(&key);
                    self.stored.extend(record.map(|record| (key, record)));
                }
                run.ledger.tracker.saved();
            }
            _ => {}
        }
    }
}

#[test]
fn crashes_lose_no_state_and_no_deletion() {
    for seed in 0..2000 {
        println!("seed {seed}");
        let (mut rng, mut world) = (Rng::with_seed(seed), World::default());
        if seed >= 1000 {
            let debounce = Time::from_millis(rng.choice([0, 500]).unwrap());
            world.pacing = Pacing { is_batched: rng.bool(), debounce, ..Pacing::default() };
        }
        let mut run = world.restart(false);
        let write_rate = rng.u8(1..30);
        for _ in 0..rng.u32(..600) {
            match rng.u8(..100) {
                0 => run = world.restart(rng.bool()),
                roll if roll <= write_rate => world.write(&mut rng),
                _ => world.step(&mut run, &mut rng, true),
            }
        }
        for steps in 0.. {
            let is_idle = run.ledger.tracker.outstanding() == 0
                && !run.ledger.tracker.has_unsaved()
                && run.saving.is_none();
            if is_idle && run.delivered == world.history.len() {
                break;
            }
            assert!(steps < 20_000, "no end");
            world.step(&mut run, &mut rng, false);
        }
        assert_eq!(world.handled, world.server);
        assert_eq!(world.owed, world.server.values().map(|id| id.uid().into()).collect());
        let version = Some(world.history.len().to_string());
        assert_eq!(world.progress, Some(Progress { version, ahead: false, ..Progress::default() }));
        assert_eq!(drain(&mut world.restart(true).ledger), [synced()]);
        assert_eq!((run.ledger.bytes, run.ledger.backlogs.len()), (0, 0));
    }
}
