//! Three replicas share 16 shards while they are killed, paused and cut off at random.

use super::Lab;
use super::replica::{Line, Replica, now, shares};
use anyhow::Result;
use fastrand::Rng;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;
use testkit::{Relay, configmap, eventually, path};
use tokio::time::sleep;

const REPLICAS: usize = 3;
/// So few, and calls so slow, that about half of all objects have a call at any moment.
const OBJECTS: usize = 48;
const CALL_MILLISECONDS: &str = "300";

/// One process, from its start to its end.
struct Life {
    replica: Replica,
    killed_at: Option<Duration>,
    paused_at: Vec<Duration>,
}

#[derive(Clone, Debug)]
struct Call {
    life: usize,
    time: Range<Duration>,
    /// It was running when its process was paused.
    was_paused: bool,
}

/// Prints the outcome, and gives the promises that were broken.
pub async fn run(lab: &Lab, seed: u64) -> Result<Vec<String>> {
    let (faults, lease) = if lab.quick { (12, 5) } else { (50, 15) };
    let admin = lab.plane.admin();
    let namespace = admin.namespace().await;
    let collection = path("configmaps", &namespace);
    for number in 0..OBJECTS {
        admin.create(&collection, &configmap(&format!("object-{number}"), "0")).await;
    }
    let write = async {
        for value in 1_u64.. {
            let name = format!("object-{}", fastrand::usize(..OBJECTS));
            admin.patch(&collection, &name, &json!({"data": {"value": value.to_string()}})).await;
            sleep(Duration::from_millis(20)).await;
        }
    };
    let (left, relays) =
        (Cell::new(faults), [(); REPLICAS].map(|()| Relay::start(lab.plane.addr())));
    let torments = relays.iter().zip(0..).map(|(relay, number)| {
        torment(lab, &namespace, relay, lease, &left, Rng::with_seed(seed * 10 + number))
    });
    eprintln!("{faults} faults, with the seed {seed}");
    let lives: Vec<Life> = tokio::select! {
        lives = try_join_all(torments) => lives?.into_iter().flatten().collect(),
        () = write => unreachable!("the writer never ends"),
    };

    let last_fault = now();
    let is_reconciled = |object: &Value| object["data"]["seen"] == object["data"]["value"];
    eventually("every object to be reconciled", async || {
        admin.list(&collection).await.iter().all(is_reconciled)
    })
    .await;
    let settled_in = (now() - last_fault).as_secs_f64();
    eventually("even shares", async || shares(&admin, &namespace).await == [5, 5, 6]).await;

    let mut by_key = HashMap::<String, Vec<Call>>::new();
    for (number, life) in lives.iter().enumerate() {
        let lines = life.replica.lines.lock();
        for (key, call) in
            calls_of(number, &lines, life.killed_at.unwrap_or_else(now), &life.paused_at)
        {
            by_key.entry(key).or_default().push(call);
        }
    }
    let (mut misses, mut calls, mut moves, mut excused) = (Vec::new(), 0, 0, 0);
    for (key, list) in &mut by_key {
        list.sort_by_key(|call| call.time.start);
        calls += list.len();
        moves += list.windows(2).filter(|pair| pair[0].life != pair[1].life).count();
        for (earlier, later) in overlaps(list) {
            if earlier.was_paused && earlier.life != later.life {
                excused += 1;
            } else {
                misses.push(format!("two calls for {key} overlapped: {earlier:?} and {later:?}"));
            }
        }
    }
    misses.extend((moves == 0).then(|| "no object ever moved, so nothing was shown".into()));
    println!(
        "## Shards\n\n{faults} faults with Leases of {lease} s: {calls} calls, and {moves} moves of an object \
         to another process.\n{} overlaps, and {excused} with a call that stood still in a paused process.\n\
         Every object was reconciled {settled_in:.1} s after the last fault.",
        misses.len(),
    );
    Ok(misses)
}

/// Runs one replica, and harms it for as long as faults are left. Its last life goes on.
async fn torment(
    lab: &Lab,
    namespace: &str,
    relay: &Relay,
    lease: u64,
    left: &Cell<u32>,
    mut rng: Rng,
) -> Result<Vec<Life>> {
    let kubeconfig = lab.plane.kubeconfig_in(relay.addr(), lab.plane.token(), namespace);
    let begin_life = || {
        let mut command = lab.plane.command(&lab.worker, &kubeconfig);
        let replica = Replica::start(command.args(["16", &lease.to_string(), CALL_MILLISECONDS]))?;
        anyhow::Ok(Life { replica, killed_at: None, paused_at: Vec::new() })
    };
    let (mut past, mut life) = (Vec::new(), begin_life()?);
    loop {
        life.replica.says("synced").await;
        sleep(Duration::from_secs(lease).mul_f64(0.5 + rng.f64())).await;
        anyhow::ensure!(life.replica.process.exited().is_none(), "a replica ended by itself");
        let Some(still_left) = left.get().checked_sub(1) else { break };
        left.set(still_left);
        // Some faults end within the term, some in the margin after it, and some after a takeover.
        let outage = sleep(Duration::from_secs(lease).mul_f64(0.2 + 1.4 * rng.f64()));
        match rng.u8(..3) {
            0 => {
                life.replica.process.child.kill()?;
                life.replica.process.child.wait()?;
                life.killed_at = Some(now());
                outage.await;
                past.push(std::mem::replace(&mut life, begin_life()?));
            }
            1 => {
                life.replica.process.pause();
                // The signal takes a moment to stop every thread.
                sleep(Duration::from_millis(50)).await;
                life.paused_at.push(now());
                outage.await;
                life.replica.process.resume();
            }
            _ => {
                relay.block();
                outage.await;
                relay.heal();
            }
        }
    }
    past.push(life);
    Ok(past)
}

/// A call that printed no end lasted until `last`.
fn calls_of(
    life: usize,
    lines: &[Line],
    last: Duration,
    pauses: &[Duration],
) -> Vec<(String, Call)> {
    let (mut running, mut times) = (Vec::<&Line>::new(), Vec::new());
    for line in lines {
        if line.word == "begin" {
            running.push(line);
        } else if let Some(at) = running.iter().position(|begun| begun.name == line.name) {
            times.push((&line.name, running.remove(at).at..line.at));
        }
    }
    times.extend(running.into_iter().map(|begun| (&begun.name, begun.at..last)));
    let call =
        |time: Range<_>| Call { life, was_paused: pauses.iter().any(|at| time.contains(at)), time };
    times.into_iter().map(|(key, time)| (key.clone(), call(time))).collect()
}

/// The calls are in the order of their starts.
fn overlaps(calls: &[Call]) -> impl Iterator<Item = (&Call, &Call)> {
    calls.iter().enumerate().flat_map(|(at, earlier)| {
        let during = calls[at + 1..].iter().take_while(|later| later.time.start < earlier.time.end);
        during.map(move |later| (earlier, later))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_with_no_end_overlaps_what_began_before_its_process_died() {
        let seconds = Duration::from_secs;
        let line = |word: &str, at| Line { word: word.into(), name: "a".into(), at: seconds(at) };
        let killed = calls_of(
            0,
            &[line("begin", 1), line("end", 2), line("begin", 3)],
            seconds(6),
            &[seconds(4)],
        );
        let other =
            calls_of(1, &[line("begin", 5), line("end", 7), line("begin", 7)], seconds(9), &[]);
        let calls: Vec<_> = killed.into_iter().chain(other).map(|(_, call)| call).collect();
        let found: Vec<_> = overlaps(&calls)
            .map(|(earlier, later)| (earlier.time.clone(), earlier.was_paused, later.life))
            .collect();
        assert_eq!(found, [(seconds(3)..seconds(6), true, 1)]);
    }
}
