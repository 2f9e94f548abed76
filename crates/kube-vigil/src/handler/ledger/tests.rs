//! The ledger between a model watch, a model handler and a model checkpoint, with crashes.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::{
    checkpoint::{Cluster, Header},
    engine::Change,
};

type State = BTreeMap<String, Identity>;

fn job(verb: Verb, name: &str, uid: u64, version: u64) -> Job<()> {
    let id = Identity::new("ns", name, &uid.to_string(), &version.to_string());
    Job::Change(Change { verb, id, body: None })
}

fn synced() -> Job<()> {
    Job::Synced
}

const DELETED: Verb = Verb::Deleted { inferred: false };

impl Ledger<()> {
    fn take(&mut self, job: Job<()>) {
        self.push(job, Duration::ZERO);
    }
}

fn drain(ledger: &mut Ledger<()>) -> Vec<Job<()>> {
    let next = || ledger.start().map(|(key, job)| (ledger.done(key), job).1);
    std::iter::from_fn(next).collect()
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
    let mut ledger = Ledger::new(None, false);
    jobs.iter().for_each(|job| ledger.take(job.clone()));
    assert_eq!(drain(&mut ledger), jobs);
}

#[test]
fn a_failing_object_is_merged_and_holds_up_only_synced() {
    let mut ledger = Ledger::new(None, false);
    for job in [job(Verb::Added, "a", 1, 1), job(Verb::Added, "b", 2, 2), synced()] {
        ledger.take(job);
    }
    let (failing, _) = ledger.start().unwrap();
    ledger.failed(failing.clone());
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
    ledger.retry(failing);
    let expected = [job(DELETED, "a", 1, 3), synced(), job(Verb::Added, "a", 5, 2001)];
    assert_eq!(drain(&mut ledger), expected);
}

#[test]
fn a_stuck_handler_does_not_collect_short_lived_objects() {
    let mut ledger = Ledger::new(Some(&Saved::default()), false);
    for uid in 0..10_000 {
        for verb in [Verb::Added, DELETED] {
            ledger.take(job(verb, &format!("n{uid}"), uid, uid));
        }
    }
    assert!(ledger.backlog() <= TOTAL_BACKLOG && ledger.backlogs.len() <= TOTAL_BACKLOG);
}

/// What outlives a crash.
#[derive(Default)]
struct World {
    history: Vec<Job<()>>,
    server: State,
    stored: BTreeMap<Key, Record>,
    progress: Option<Progress>,
    /// UIDs that the handler has been shown, and whose deletion it has not finished.
    owed: BTreeSet<String>,
    handled: State,
}

/// What does not.
struct Run {
    ledger: Ledger<()>,
    delivered: usize,
    running: Vec<(Key, Job<()>)>,
    resting: Vec<Key>,
    saving: Option<Batch>,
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
        let mut ledger = Ledger::new(Some(&saved), false);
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
        ledger.reached(&delivered.to_string());
        ledger.take(synced());
        Run { ledger, delivered, running: Vec::new(), resting: Vec::new(), saving: None }
    }

    fn step(&mut self, run: &mut Run, rng: &mut Rng, may_fail: bool) {
        match rng.u8(..6) {
            0 if run.delivered < self.history.len() => {
                run.ledger.take(self.history[run.delivered].clone());
                run.delivered += 1;
                run.ledger.reached(&run.delivered.to_string());
            }
            1 => {
                let Some((key, job)) = run.ledger.start() else { return };
                assert!(run.running.iter().all(|(other, _)| *other != key), "two at once");
                let number = |id: &Identity| id.version().parse::<u64>().unwrap();
                if let Job::Change(Change { verb: Verb::Added | Verb::Modified, id, .. }) = &job {
                    let stored = self.stored.get(&key).expect("shown before it was recorded");
                    assert!(number(&stored.identity) <= number(id), "went backwards");
                    self.owed.insert(id.uid().into());
                }
                run.running.push((key, job));
            }
            2 if !run.running.is_empty() => {
                let (key, job) = run.running.swap_remove(rng.usize(..run.running.len()));
                if may_fail && rng.u8(..4) == 0 {
                    run.ledger.failed(key.clone());
                    return run.resting.push(key);
                }
                if let Job::Change(Change { verb: Verb::Deleted { .. }, id, .. }) = job {
                    self.owed.remove(id.uid());
                    self.handled.remove(id.name());
                } else if let Job::Change(Change { id, .. }) = job {
                    self.handled.insert(id.name().into(), id);
                }
                run.ledger.done(key);
            }
            3 => run.resting.pop().into_iter().for_each(|key| run.ledger.retry(key)),
            4 if run.saving.is_none() => run.saving = run.ledger.begin_save(),
            5 => {
                let Some(batch) = run.saving.take() else { return };
                self.progress = Some(batch.progress);
                for (key, record) in batch.records {
                    self.stored.remove(&key);
                    self.stored.extend(record.map(|record| (key, record)));
                }
                run.ledger.saved();
            }
            _ => {}
        }
    }
}

#[test]
fn crashes_lose_no_state_and_no_deletion() {
    for seed in 0..1000 {
        println!("seed {seed}");
        let (mut rng, mut world) = (Rng::with_seed(seed), World::default());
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
            let is_idle =
                run.ledger.backlog() == 0 && !run.ledger.has_unsaved() && run.saving.is_none();
            if is_idle && run.delivered == world.history.len() {
                break;
            }
            assert!(steps < 20_000, "no end");
            world.step(&mut run, &mut rng, false);
        }
        assert_eq!(world.handled, world.server);
        assert_eq!(world.owed, world.server.values().map(|id| id.uid().into()).collect());
        let version = Some(world.history.len().to_string());
        assert_eq!(world.progress, Some(Progress { version, ahead: false, verified_at: None }));
        assert_eq!(drain(&mut world.restart(true).ledger), [synced()]);
    }
}
