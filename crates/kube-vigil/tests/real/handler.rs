//! `watch_with` and checkpoints, on the real server.

use std::{
    collections::{BTreeMap, HashSet},
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Checkpoint, ErrorKind, Event, FileCheckpoint, HandlerBuilder, Query, State};
use parking_lot::Mutex;
use testkit::{ControlPlane, Relay, Replay, Writer, configmap, eventually, soon};
use tokio::sync::{Barrier, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{
    fluent::{Bench, assert_fails, connect},
    stage::Stage,
};

type Done = Result<(), String>;

fn parts(event: &Event<ConfigMap>) -> (&'static str, String) {
    let word = match event {
        Event::Added { .. } => "ADDED",
        Event::Modified { .. } => "MODIFIED",
        Event::Deleted { .. } => "DELETED",
        _ => "SYNCED",
    };
    (word, event.id().map(|id| id.name().to_owned()).unwrap_or_default())
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn handler(&self, query: &Query<ConfigMap>) -> HandlerBuilder<ConfigMap> {
        let log = self.clone();
        query.watch_with(move |event| std::future::ready(log.note(&event)))
    }

    fn note(&self, event: &Event<ConfigMap>) -> Done {
        let (word, name) = parts(event);
        self.0.lock().push(format!("{word} {name}").trim().into());
        Ok(())
    }

    /// Waits for a line, and takes all so far, sorted.
    async fn take_at(&self, line: &str) -> Vec<String> {
        eventually(line, async || self.0.lock().iter().any(|seen| seen.contains(line))).await;
        let mut lines = std::mem::take(&mut *self.0.lock());
        lines.sort();
        lines
    }
}

/// A user's own checkpoint.
#[derive(Clone, Default)]
struct Memory {
    pairs: Arc<Mutex<BTreeMap<String, String>>>,
    sizes: Arc<Mutex<Vec<usize>>>,
    is_full: Arc<AtomicBool>,
}

impl Checkpoint for Memory {
    type Error = &'static str;

    async fn load(&self, _: &str) -> Result<Vec<(String, String)>, Self::Error> {
        Ok(self.pairs.lock().clone().into_iter().collect())
    }

    async fn save(
        &self,
        _: &str,
        changes: Vec<(String, Option<String>)>,
    ) -> Result<(), Self::Error> {
        if self.is_full.load(SeqCst) {
            return Err("no space left");
        }
        self.sizes.lock().push(changes.len());
        let mut pairs = self.pairs.lock();
        for (key, value) in changes {
            pairs.remove(&key);
            pairs.extend(value.map(|value| (key, value)));
        }
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_slow_and_failing_handler_converges_in_order() {
    let bench = Bench::new().await;
    let writer = Writer::configmaps(&bench.admin, &bench.namespace);
    let shared = Arc::new(Mutex::new((Replay::new(), HashSet::new(), fastrand::Rng::with_seed(1))));
    let state = shared.clone();
    let handler = bench.configmaps().watch_with(move |event| {
        let state = state.clone();
        async move {
            let (Some(id), (word, name)) = (event.id(), parts(&event)) else { return Ok(()) };
            assert!(state.lock().1.insert(name.clone()), "two calls for {name}");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            let (replay, busy, rng) = &mut *state.lock();
            busy.remove(&name);
            assert!(busy.len() < 3, "too many calls");
            if rng.u8(..8) == 0 {
                return Err("unlucky");
            }
            // The deletion of an object whose addition failed takes that addition's place.
            if word != "DELETED" || replay.state().contains_key(&name) {
                replay.apply(word, &name, id.uid(), id.resource_version());
            }
            Ok(())
        }
    });
    let causes = Arc::new(Mutex::new(HashSet::new()));
    let seen = causes.clone();
    let handler = handler
        .concurrency(3)
        .on_failure(move |failure| _ = seen.lock().insert(failure.cause.clone()));
    let _handling = handler.start().await.unwrap();
    writer.advance(150).await;
    writer.stop().await;
    let expected = bench.admin.state(&bench.path("configmaps")).await;
    eventually("the server's state", async || *shared.lock().0.state() == expected).await;
    assert_eq!(*causes.lock(), HashSet::from(["unlucky".into()]));
}

#[tokio::test]
async fn objects_are_handled_side_by_side() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    bench.add_configmap("b").await;
    let all_here = Arc::new(Barrier::new(3));
    let barrier = all_here.clone();
    let handler = bench.configmaps().watch_with(move |_| {
        let barrier = barrier.clone();
        async move { Done::Ok(_ = barrier.wait().await) }
    });
    let _handling = handler.concurrency(2).start().await.unwrap();
    soon("two calls at once", all_here.wait()).await;
}

#[tokio::test]
async fn errors_panics_and_timeouts_are_reported_and_retried() {
    let bench = Bench::new().await;
    for name in ["errs", "hangs", "panics", "works"] {
        bench.add_configmap(name).await;
    }
    let (log, is_mended) = (Log::default(), Arc::new(AtomicBool::new(false)));
    let shared = (log.clone(), is_mended.clone());
    let handler = bench.configmaps().watch_with(move |event| {
        let (log, is_mended) = shared.clone();
        async move {
            match &*parts(&event).1 {
                _ if is_mended.load(SeqCst) => log.note(&event),
                "errs" => Err("no\x1b".into()),
                "hangs" => pending().await,
                "panics" => panic!("on purpose"),
                _ => log.note(&event),
            }
        }
    });
    let failures = Log::default();
    let lines = failures.0.clone();
    let handler = handler.timeout(std::time::Duration::from_millis(50));
    let handling = handler
        .on_failure(move |failure| lines.lock().push(failure.to_string()))
        .start()
        .await
        .unwrap();
    assert_eq!(log.take_at("works").await, ["ADDED works"]);
    for words in ["/errs: no\\u{1b}; retry 2", "/hangs: timed out", "/panics: panicked: on purpose"]
    {
        eventually(words, async || failures.0.lock().iter().any(|line| line.contains(words))).await;
    }
    eventually("three objects and Synced to wait", async || handling.backlog() == 4).await;
    assert!(!handling.monitor().health().consumer_lag.is_zero());
    is_mended.store(true, SeqCst);
    assert_eq!(
        log.take_at("SYNCED").await,
        ["ADDED errs", "ADDED hangs", "ADDED panics", "SYNCED"]
    );
}

#[tokio::test]
async fn dropping_closing_and_cancelling_stop_a_running_call() {
    let bench = Bench::new().await;
    for way in ["drop", "close", "cancel"] {
        let (started, mut calls) = mpsc::unbounded_channel();
        let (cancel, cancelled) = oneshot::channel::<()>();
        let handler = bench.configmaps().cancel_on(cancelled).watch_with(move |_| {
            let (alive, gone) = oneshot::channel::<()>();
            started.send(gone).unwrap();
            async move { (pending::<Done>().await, alive).0 }
        });
        let handling = handler.start().await.unwrap();
        let gone = soon("a call", calls.recv()).await.unwrap();
        match way {
            "drop" => drop(handling),
            _ => {
                if way == "close" {
                    handling.monitor().close()
                } else {
                    drop(cancel)
                }
                soon("the end", handling.ended()).await.unwrap();
            }
        }
        soon("the call's end", gone).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_call_that_outlives_a_give_up_can_still_be_stopped() {
    let stage = Stage::shared().await;
    for by_token in [false, true] {
        let relay = Relay::start(stage.plane.addr());
        let (token, began) = (CancellationToken::new(), CancellationToken::new());
        let query =
            stage.via(relay.addr()).await.retry_limit(0).cancel_on(token.clone().cancelled_owned());
        let tell = began.clone();
        let hang = move |_| {
            tell.cancel();
            std::future::pending::<Done>()
        };
        let handling = query.watch_with(hang).start().await.unwrap();
        soon("the call", began.cancelled()).await;
        relay.refuse();
        let monitor = handling.monitor();
        soon("giving up", monitor.until(|health| health.state == State::Ended)).await.unwrap();
        if by_token {
            token.cancel()
        } else {
            monitor.close()
        }
        assert_eq!(soon("the end", handling.ended()).await.unwrap_err().kind(), ErrorKind::GaveUp);
    }
}

#[tokio::test]
async fn saves_follow_the_changes_and_a_failed_one_ends_the_handling() {
    let bench = Bench::new().await;
    for number in 0..20 {
        bench.add_configmap(&format!("n{number}")).await;
    }
    let (log, memory) = (Log::default(), Memory::default());
    let start = || log.handler(&bench.configmaps()).checkpoint(memory.clone()).start();
    let handling = start().await.unwrap();
    assert_eq!(log.take_at("SYNCED").await.len(), 21);
    handling.shutdown().await.unwrap();

    // All was done, so this run resumes, and lists nothing.
    memory.sizes.lock().clear();
    let changed = bench.admin.touch(&bench.path("configmaps"), "n7").await;
    let handling = start().await.unwrap();
    assert_eq!(log.take_at("SYNCED").await, ["MODIFIED n7", "SYNCED"]);
    assert_eq!(handling.monitor().health().counters.lists, 0);
    let version = changed["metadata"]["resourceVersion"].to_string();
    let is_saved = || {
        memory
            .pairs
            .lock()
            .iter()
            .any(|(key, value)| key.ends_with("n7") && value.contains(&version))
    };
    eventually("a save that nobody asked for", async || is_saved()).await;
    assert!(memory.sizes.lock().iter().all(|size| *size <= 2));

    memory.is_full.store(true, SeqCst);
    bench.add_configmap("unrecorded").await;
    assert_fails(soon("the end", handling.ended()).await, ErrorKind::Checkpoint, "no space left");
    assert_eq!(*log.0.lock(), [""; 0]);
}

#[tokio::test]
async fn with_the_history_gone_the_handler_gets_just_what_it_missed() {
    let plane = ControlPlane::private(&[]).await;
    let (admin, file) = (plane.admin(), plane.scratch().fresh("state"));
    let namespace = admin.namespace().await;
    let path = testkit::path("configmaps", &namespace);
    for name in ["changed", "gone", "kept", "reborn"] {
        admin.create(&path, &configmap(name, "1")).await;
    }
    let run = async || {
        let query = connect(&plane.kubeconfig()).await.kind().in_namespace(&namespace);
        let (log, checkpoint) = (Log::default(), FileCheckpoint::open(&file).await.unwrap());
        let handling = log.handler(&query).checkpoint(checkpoint).start().await.unwrap();
        let lines = log.take_at("SYNCED").await;
        handling.shutdown().await.unwrap();
        lines
    };
    assert_eq!(run().await.len(), 5);
    admin.touch(&path, "changed").await;
    admin.delete(&path, "gone").await;
    admin.delete(&path, "reborn").await;
    admin.create(&path, &configmap("reborn", "2")).await;
    plane.expire().await;
    assert_eq!(
        run().await,
        ["ADDED reborn", "DELETED gone", "DELETED reborn", "MODIFIED changed", "SYNCED"]
    );
}

/// It can be refused for its cluster only if the watch's id and the query's text still match.
#[tokio::test]
async fn a_file_of_format_1_is_recognised() {
    let bench = Bench::new().await;
    let fixture =
        zstd::decode_all(&include_bytes!("../../src/checkpoint/file/format-1.redb.zst")[..])
            .unwrap();
    let file = bench.plane.scratch().write("state", &fixture);
    let query = bench.client.kind().in_namespace("default");
    let handling = Log::default().handler(&query).checkpoint_file(&file).start().await.unwrap();
    assert_fails(soon("the end", handling.ended()).await, ErrorKind::Checkpoint, "another cluster");
    assert!(std::fs::read(&file).unwrap() == fixture);
}

#[tokio::test]
async fn a_second_handler_of_one_query_cannot_share_its_checkpoint() {
    let bench = Bench::new().await;
    let (log, file) = (Log::default(), bench.plane.scratch().fresh("state"));
    let checkpoint = FileCheckpoint::open(file).await.unwrap();
    let start = || log.handler(&bench.configmaps()).checkpoint(checkpoint.clone()).start();
    let first = start().await.unwrap();
    assert_fails(start().await, ErrorKind::Checkpoint, "another handler of the same query");
    drop(first);
    start().await.unwrap().shutdown().await.unwrap();
}

#[tokio::test]
async fn misuse_and_refusals_are_errors() {
    let bench = Bench::new().await;
    let (log, query) = (Log::default(), bench.configmaps());
    assert_fails(
        log.handler(&query).concurrency(0).start().await,
        ErrorKind::InvalidInput,
        "concurrency",
    );
    let both = log.handler(&query.clone().from_version("5")).checkpoint(Memory::default());
    assert_fails(both.start().await, ErrorKind::InvalidInput, "not both");

    let refused = log.handler(&query.with_field("spec.nope", "1"));
    let memory = Memory::default();
    let handling = refused.checkpoint(memory.clone()).start().await.unwrap();
    assert_fails(soon("the end", handling.ended()).await, ErrorKind::Api, "spec.nope");
    assert!(memory.pairs.lock().is_empty());
}

#[tokio::test]
async fn an_end_that_drops_events_is_an_error_unless_they_are_kept() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    for (is_kept, is_drained) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut handler = bench.configmaps().watch_with(async |_| Err("never"));
        if is_kept {
            handler = handler.checkpoint_file(bench.plane.scratch().fresh("state"));
        }
        let handling = handler.start().await.unwrap();
        eventually("the event", async || handling.backlog() == 2).await;
        if is_drained {
            handling.drain();
        }
        match (is_kept && !is_drained, handling.shutdown().await) {
            (true, outcome) => outcome.unwrap(),
            (false, outcome) => assert_fails(outcome, ErrorKind::Unfinished, "1 event(s)"),
        }
    }
}

#[tokio::test]
async fn several_queries_share_one_limit_on_calls() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    let (bench, other) = (Bench::new().await, Bench::new().await);
    for name in ["a", "b", "c"] {
        bench.add_configmap(name).await;
        other.add_configmap(name).await;
    }
    let (running, seen) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(Vec::new())));
    let (queries, noted) = ([bench.configmaps(), other.configmaps()], seen.clone());
    let handler = kube_vigil::HandlerBuilder::for_each(queries, move |query, event| {
        let (running, noted) = (running.clone(), noted.clone());
        async move {
            let others = running.fetch_add(1, SeqCst);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            let namespace = event.id().and_then(|id| id.namespace()).map(str::to_owned);
            noted.lock().push((query, namespace, others));
            running.fetch_sub(1, SeqCst);
            anyhow::Ok(())
        }
    });
    let handling = handler.concurrency(2).start().await.unwrap();
    eventually("six objects, and Synced twice", async || seen.lock().len() == 8).await;
    handling.shutdown().await.unwrap();
    let namespaces = [&bench.namespace, &other.namespace];
    for (query, namespace, others) in seen.lock().iter() {
        assert!(*others < 2 && namespace.as_ref().is_none_or(|it| it == namespaces[*query]));
    }
}
