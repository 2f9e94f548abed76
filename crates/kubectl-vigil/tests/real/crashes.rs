//! `kill -9` at random moments, under steady writes.
#![cfg(unix)]

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;
use testkit::{ControlPlane, State, Writer};

use crate::harness::Stage;

const KILLS: usize = 100;
const KILLS_BETWEEN_EXPIRIES: usize = 30;

/// What a handler that tolerates repeats would know.
#[derive(Default)]
struct Handled {
    state: State,
    /// Seen, and not yet seen deleted.
    uids: BTreeSet<String>,
    events: usize,
    inferred: usize,
}

impl Handled {
    fn apply(&mut self, run: &[Value]) {
        let mut versions = BTreeMap::new();
        for event in run {
            let field = |name| event["object"]["metadata"][name].as_str().unwrap().to_owned();
            let (name, uid, version) = (field("name"), field("uid"), field("resourceVersion"));
            let number: u64 = version.parse().unwrap();
            assert!(versions.insert(name.clone(), number) <= Some(number), "{name} went backwards");
            if event["type"] == "DELETED" {
                self.uids.remove(&uid);
                self.state.remove(&name);
            } else {
                self.uids.insert(uid.clone());
                self.state.insert(name, (uid, version));
            }
            self.events += 1;
            self.inferred += usize::from(event["inferred"] == true);
        }
    }
}

#[tokio::test]
async fn a_hundred_kills_lose_no_state_and_no_deletion() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    let state = stage.file("state");
    let printing = format!("watch cm -o json --state {}", state.display());
    let handling = format!("watch cm --state {} --concurrency 3 -- cat", state.display());
    let writer = Writer::configmaps(&stage.admin, &stage.namespace);
    let (mut rng, mut handled) = (fastrand::Rng::with_seed(1), Handled::default());

    for kill in 1..=KILLS {
        let mut run = stage.start(if rng.bool() { &printing } else { &handling });
        // Most die at work. The others die starting up, or repairing the file.
        if rng.u8(..5) > 0 {
            run.until("an event", async |run| !run.stdout().is_empty()).await;
        }
        tokio::time::sleep(Duration::from_millis(rng.u64(..400))).await;
        assert!(!run.is_over(), "{}", run.stderr());
        run.kill().await;
        handled.apply(&run.events());
        if kill % KILLS_BETWEEN_EXPIRIES == 0 {
            writer.advance(20).await;
            plane.expire().await;
        }
    }
    let writes = writer.stop().await;

    let mut run = stage.start(&printing);
    stage.create("the-end").await;
    let expected = stage.admin.state(&stage.configmaps).await;
    run.until_stdout("the-end").await;
    let uids: BTreeSet<_> = expected.values().map(|(uid, _)| uid.clone()).collect();
    let mut applied = 0;
    run.until("the server's state, and every deletion", async |run| {
        let events = run.events();
        handled.apply(&events[std::mem::replace(&mut applied, events.len())..]);
        handled.state == expected && handled.uids == uids
    })
    .await;
    let Handled { events, inferred, .. } = handled;
    println!("{writes} writes, {events} events, {inferred} inferred deletions");
    assert!(inferred > 0);
}
