//! The `testing` feature, as a user's unit tests would use it. tests/real/in_memory.rs compares its
//! answers with a real server's.

use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube_vigil::{
    DurationExt, ErrorKind, Event, Object, ObjectKey, Patch, Result, State, Watch,
    reconcile::Next,
    testing::{self, Cluster},
    wait::condition,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

fn describe<K>(event: &Event<K>) -> String {
    let verb = format!("{event:?}");
    let verb = verb.split('(').next().unwrap();
    event.id().map_or(verb.into(), |id| format!("{verb} {}", id.name()))
}

fn waiting<K>(watch: &mut Watch<K>) -> Vec<String> {
    std::iter::from_fn(|| watch.next_ready()).map(|event| describe(&event.unwrap())).collect()
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn push(&self, line: impl Into<String>) {
        self.0.lock().unwrap().push(line.into());
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[test]
fn objects_events_and_errors_are_made_without_a_runtime() {
    let fields = json!({"metadata": {"namespace": "ci", "name": "a", "labels": {"app": "web"}}, "data": {"k": "v"}});
    let map: Object<ConfigMap> = testing::object(fields).unwrap();
    assert_eq!((map.key().to_string(), map.label("app")), ("ci/a".into(), Some("web")));
    assert_eq!((map.uid(), map.resource_version()), ("uid-of-a", "1"));
    assert_eq!(map.decode().unwrap().data.unwrap()["k"], "v");

    assert!(matches!(testing::added(map.clone()), Event::Added { .. }));
    assert!(matches!(testing::resynced(map.clone()), Event::Resynced { .. }));
    let modified = testing::modified(map.clone(), Some(map.clone()));
    assert!(matches!(modified, Event::Modified { old: Some(_), .. }));
    let inferred = testing::inferred_deletion(&map);
    assert!(matches!(inferred, Event::Deleted { last: None, inferred: true, .. }));
    assert!(matches!(testing::deleted(map), Event::Deleted { last: Some(_), inferred: false, .. }));

    assert!(testing::api_error(409, "Conflict", "it has changed").is_conflict());
    assert_eq!(testing::error(ErrorKind::Stale, "old").kind(), ErrorKind::Stale);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_fixture_is_refused_with_its_cause() -> Result<()> {
    let maps = Cluster::start().await?.feed::<ConfigMap>();
    for fields in [json!(7), json!([]), json!({}), json!({"metadata": []}), named("")] {
        let errors =
            [testing::object::<Pod>(&fields).unwrap_err(), maps.put(&fields).await.unwrap_err()];
        assert!(errors.iter().all(|it| it.to_string().contains("metadata.name")), "{errors:?}");
    }
    let error = maps.put(json!({"kind": "Secret", "metadata": {"name": "a"}})).await.unwrap_err();
    assert!(error.to_string().contains("not a ConfigMap"), "{error}");
    let key = maps.put(named("a")).await?.key();
    for patch in [json!(7), json!({"metadata": 7}), named("b")] {
        assert_eq!(maps.patch(&key, patch).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let error = maps.delete(&ObjectKey::new("default", "b")).await.unwrap_err();
    assert!(error.to_string().contains("has no ConfigMap default/b"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_running_clock_is_refused() {
    let error = Cluster::start().await.unwrap_err();
    assert!(error.to_string().contains("start_paused"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_watch_gets_what_is_fed_and_what_it_missed_while_stale() -> Result<()> {
    let maps = Cluster::start().await?.feed::<ConfigMap>();
    let first = maps.put(named("first")).await?.key();
    let mut watch = maps.query().max_staleness(20.seconds()).watch();
    assert_eq!(describe(&watch.next().await.unwrap()?), "Added first");
    let second = maps.put(named("second")).await?.key();
    assert_eq!(waiting(&mut watch), ["Synced", "Added second"]);

    let started = Instant::now();
    maps.go_stale().await?;
    assert_eq!(watch.health().state, State::Stale);
    assert!(started.elapsed() <= 21.seconds());
    maps.delete(&first).await?;
    maps.patch(&second, json!({"data": {"k": "v"}})).await?;
    assert!(waiting(&mut watch).is_empty());

    maps.go_live().await?;
    assert_eq!(watch.health().state, State::Live);
    assert_eq!(waiting(&mut watch), ["Deleted first", "Modified second"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cache_stays_live_for_hours_while_others_change_and_go_stale() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (maps, nodes) = (cluster.feed::<ConfigMap>(), cluster.feed::<Node>());
    let ours = maps.query().in_namespace("ci").max_staleness(30.seconds()).cache().await?;
    let others = nodes.query().cache().await?;
    nodes.put(named("one")).await?;
    assert!(others.find(&ObjectKey::cluster_scoped("one"))?.is_some());
    nodes.go_stale().await?;
    for hour in 0..3 {
        maps.put(named(&format!("elsewhere-{hour}"))).await?;
        ours.catch_up(1.seconds()).await?;
        sleep(60.minutes()).await;
        assert!(ours.is_empty()?);
    }
    let health = ours.health();
    assert_eq!((health.counters.errors, health.counters.cache_misses), (0, 0));
    assert!(health.unproven.is_none() && health.counters.audits > 0, "{health:?}");
    assert_eq!(others.fresh().unwrap_err().kind(), ErrorKind::Stale);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_retried_on_the_paused_clock() -> Result<()> {
    let (maps, log) = (Cluster::start().await?.feed::<ConfigMap>(), Log::default());
    let (calls, fails_until) = (log.clone(), Instant::now() + 10.seconds());
    let handler = maps.query().watch_with(move |event| {
        let is_done = Instant::now() >= fails_until || event.id().is_none();
        calls.push(format!("{}: {is_done}", describe(&event)));
        async move { is_done.then_some(()).ok_or("not yet") }
    });
    let handling = handler.start().await?;
    sleep(1.seconds()).await;
    maps.put(named("a")).await?;
    assert_eq!(log.take(), ["Synced: true", "Added a: false"]);
    sleep(1.minutes()).await;
    assert_eq!(log.take().last().unwrap(), "Added a: true");
    handling.shutdown().await
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_leads_and_runs_its_finalizer() -> Result<()> {
    let (cluster, log) = (Cluster::start().await?, Log::default());
    let (maps, calls, cleanups) = (cluster.feed::<ConfigMap>(), log.clone(), log.clone());
    let reconciler = maps.query().cache().await?.reconcile(move |map, _| {
        calls.push(format!("reconcile {}", map.name()));
        async { Ok(Next::after(5.minutes())) }
    });
    let reconciler = reconciler.leader_elect("test").finalizer("example.com/x", move |map, _| {
        cleanups.push(format!("clean up {}", map.name()));
        async { Ok(Next::done()) }
    });
    tokio::spawn(reconciler.run_until(std::future::pending::<()>()));
    sleep(5.seconds()).await;

    let key = maps.put(named("a")).await?.key();
    assert_eq!(log.take(), ["reconcile a"]);
    sleep(11.minutes()).await;
    assert_eq!(log.take(), ["reconcile a", "reconcile a"]);
    maps.delete(&key).await?;
    assert_eq!(log.take(), ["clean up a"]);
    assert!(maps.get(&key).is_none());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_when_its_condition_is_fed() -> Result<()> {
    let pods = Cluster::start().await?.feed::<Pod>();
    let key = pods.put(named("web")).await?.key();
    let web = pods.query().in_namespace("default").named("web");
    let wait = tokio::spawn(web.wait_until(condition("Ready")).into_future());
    sleep(1.minutes()).await;
    assert!(!wait.is_finished());
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    pods.patch(&key, ready).await?;
    wait.await.unwrap().map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_is_logged_and_changes_nothing() -> Result<()> {
    let cluster = Cluster::start().await?;
    let maps = cluster.feed::<ConfigMap>();
    let key = maps.put(named("a")).await?.key();
    let query = maps.query().in_namespace("default").named("a");
    maps.fail_next_write(testing::api_error(403, "Forbidden", "no"));
    assert!(query.delete().await.unwrap_err().is_forbidden());
    maps.fail_next_write(testing::error(ErrorKind::Network, "reset"));
    assert_eq!(query.delete().await.unwrap_err().kind(), ErrorKind::Network);
    assert!(maps.get(&key).is_some());
    query.delete().await?;
    let writes: Vec<_> = cluster.take_writes().iter().map(ToString::to_string).collect();
    assert_eq!(writes, ["delete configmaps default/a"; 3]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_it_cannot_imitate_is_refused() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.feed::<Pod>().put(named("web")).await?;
    let web = cluster.client().kind::<Pod>().in_namespace("default").named("web");
    let by_key = Patch::strategic(json!({"spec": {"containers": [{"name": "a"}]}}));
    let errors =
        [web.patch(by_key).await.unwrap_err(), cluster.client().resolve("po").await.unwrap_err()];
    for error in errors {
        assert!(error.to_string().contains("in memory does not support"), "{error}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn health_and_notices_serialize() -> Result<()> {
    let maps = Cluster::start().await?.feed::<ConfigMap>();
    let map = maps.put(named("a")).await?;
    let cache = maps.query().max_staleness(20.seconds()).cache().await?;
    let mut notices = cache.monitors()[0].notices();
    maps.go_stale().await?;

    let (health, message) =
        (cache.health(), "the test has cut off lists and watches of configmaps");
    let error = json!({"kind": "Network", "message": message, "status": null});
    let mut written = json!(health);
    assert_eq!(written["counters"].take()["cacheMisses"], 0);
    let expected = json!({
        "state": "stale", "synced": true, "objects": 1,
        "ageSeconds": health.age().unwrap().as_secs_f64(), "confirmedBy": "list", "unproven": null,
        "maxStalenessSeconds": 20.0, "lastError": error, "failuresInARow": health.failures_in_a_row,
        "consumerLagSeconds": 0.0, "auditIntervalSeconds": 600.0, "counters": null,
    });
    assert_eq!(written, expected);

    cache.close();
    let mut all = Vec::new();
    while let Some(notice) = notices.next().await {
        all.push(json!(notice));
    }
    assert!(all.contains(&json!({"type": "NetworkError", "error": error})), "{all:?}");
    assert!(all.contains(&json!({"type": "Stale"})), "{all:?}");
    assert!(all.iter().any(|it| it["type"] == "ReconnectPending" && it["delaySeconds"].is_f64()));
    let id = json!({"namespace": "default", "name": "a", "uid": map.uid(), "resourceVersion": "2"});
    assert_eq!(json!(map.id()), id);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_that_triggers_itself_for_ever_fails_the_test() -> Result<()> {
    let maps = Cluster::start().await?.feed::<ConfigMap>();
    let ours = maps.query().in_namespace("default").named("a");
    let reconciler = ours.cache().await?.reconcile(move |map, _| {
        let write = ours.patch(Patch::merge(json!({"data": {"last": map.resource_version()}})));
        async { Ok(write.await.map(|_| Next::done())?) }
    });
    tokio::spawn(reconciler.run_until(std::future::pending::<()>()));
    let error = maps.put(named("a")).await.unwrap_err();
    assert!(
        error.to_string().contains("in a loop: it sent `patch configmaps default/a`"),
        "{error}"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_feed_can_set_the_servers_metadata() -> Result<()> {
    let pods = Cluster::start().await?.feed::<Pod>();
    let cache = pods.query().with_field("spec.hostNetwork", "false").cache().await?;
    let terminating =
        json!({"metadata": {"name": "a", "deletionTimestamp": "2026-01-01T00:00:00Z"}});
    let key = pods.put(terminating).await?.key();
    assert!(cache.find(&key).unwrap().unwrap().is_being_deleted());
    assert_eq!(
        pods.patch(&key, json!({"metadata": {"generation": 7}})).await?.generation(),
        Some(7)
    );
    let error = pods.put(json!({"metadata": {"name": "a", "uid": "new"}})).await.unwrap_err();
    assert!(error.to_string().contains("delete it first"), "{error}");
    pods.delete(&key).await?;
    assert!(cache.is_empty().unwrap());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_call_learns_of_the_stop_and_one_that_goes_on_is_cancelled_at_the_deadline() {
    let (maps, log) = (Cluster::start().await.unwrap().feed::<ConfigMap>(), Log::default());
    for name in ["heeds", "ignores"] {
        maps.put(named(name)).await.unwrap();
    }
    let (cache, calls) = (maps.query().cache().await.unwrap(), log.clone());
    let reconciler = cache.reconcile(move |map, cx| {
        let log = calls.clone();
        async move {
            let was_ending = cx.is_ending();
            cx.ending().await;
            if map.name() == "ignores" {
                sleep(8.seconds()).await;
            }
            log.push(format!("{} {was_ending} {}", map.name(), cx.is_ending()));
            Ok(Next::done())
        }
    });
    let started = Instant::now();
    let run = reconciler.shutdown_timeout(7.seconds()).run_until(sleep(60.seconds()));
    let error = run.await.unwrap_err();
    assert_eq!((error.kind(), started.elapsed().as_secs()), (ErrorKind::Timeout, 67));
    assert!(error.to_string().starts_with("1 call(s)"), "{error}");
    sleep(60.seconds()).await;
    assert_eq!(log.take(), ["heeds false true"]);
}

#[tokio::test(start_paused = true)]
async fn the_backoff_can_be_set() {
    let (maps, log) = (Cluster::start().await.unwrap().feed::<ConfigMap>(), Log::default());
    maps.put(named("a")).await.unwrap();
    let cache = maps.query().cache().await.unwrap();
    let failing = || {
        let log = log.clone();
        cache.reconcile(move |_, _| {
            log.push("call");
            async { Err("no".into()) }
        })
    };
    // The retries come after 75 to 100 s, and then after 113 to 150 s each.
    failing().backoff(100.seconds(), 150.seconds()).run_until(sleep(260.seconds())).await.unwrap();
    assert_eq!(log.take().len(), 3);
    let upside_down = failing().backoff(2.seconds(), 1.seconds()).run_until(async {}).await;
    assert_eq!(upside_down.unwrap_err().kind(), ErrorKind::InvalidInput);
}
