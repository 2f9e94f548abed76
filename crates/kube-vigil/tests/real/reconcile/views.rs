//! What a call may count on in its caches.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_vigil::{Cache, Client, DurationExt, Patch, State, reconcile::Next};
use serde_json::json;
use testkit::{ControlPlane, Proxy, Relay, configmap, eventually, path, soon};
use tokio_util::sync::CancellationToken;

use super::{Log, start};
use crate::stage::Stage;

#[cfg(feature = "admin")]
#[tokio::test]
async fn no_call_starts_while_one_source_is_stale_and_readiness_says_which() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let (relay, log) = (Relay::start(stage.plane.addr()), Log::default());
    let objects = stage.direct().await.cache().await.unwrap();
    let secrets = stage.client(relay.addr()).await.kind::<Secret>().in_namespace(&stage.namespace);
    let secrets = secrets.max_staleness(5.seconds()).cache().await.unwrap();
    let admin = kube_vigil::admin::Admin::new();
    let address = admin.listen(([127, 0, 0, 1], 0).into()).await.unwrap();
    let running = start(log.reconciler(&objects).owns(&secrets).admin(&admin));
    log.take_at("one=1").await;

    relay.refuse();
    soon("staleness", secrets.monitors()[0].until(|it| it.state == State::Stale)).await.unwrap();
    stage.admin.patch(&stage.path, "one", &configmap("one", "2")).await;
    let depth = r#"workqueue_depth{controller="configmap",name="configmap"} 1"#;
    eventually("the change to wait", async || admin.metrics().render().contains(depth)).await;
    let (code, reasons) = super::fetch(address, "/readyz").await;
    assert!(
        code == 503 && reasons.starts_with("secrets") && !reasons.contains("configmaps"),
        "{reasons}"
    );
    assert_eq!(log.lines(), [""; 0]);
    relay.heal();
    log.take_at("one=2").await;
    running.stop().await;
}

/// Each piece of a watch of Secrets comes late, as behind a busy server.
fn lagging(plane: &ControlPlane) -> Proxy {
    let proxy = Proxy::start(plane);
    proxy.script(async |call| {
        let lags = call.is_watch() && call.path.ends_with("secrets");
        let delay = if lags { 150 } else { 0 }.milliseconds();
        call.forward().await.map_body(move |body| {
            body.then(move |piece| async move { (tokio::time::sleep(delay).await, piece).1 })
        })
    });
    proxy
}

#[derive(Clone, Copy, Debug)]
enum Writer {
    Ours,
    Spawned,
    Kube,
    Elsewhere,
}

/// Each call creates or deletes a Secret, and asks for the next call at once. It notes whether the
/// cache shows what the call before it did.
fn flip_flop(
    objects: &Cache<ConfigMap>,
    secrets: &Cache<Secret>,
    (k8s, writer): (Client, Writer),
    (log, calls_left): (Log, Arc<AtomicUsize>),
) -> kube_vigil::reconcile::Reconciler<ConfigMap> {
    let cache = secrets.clone();
    let reconciler = objects.reconcile(move |object, cx| {
        let (k8s, cache, log, calls_left) =
            (k8s.clone(), cache.clone(), log.clone(), calls_left.clone());
        async move {
            let namespace = object.namespace().unwrap().to_owned();
            let exists = cache.get(&namespace, "flag").unwrap().is_some();
            log.note(if exists { "there" } else { "gone" });
            let flag: Secret = serde_json::from_value(json!({"metadata": {"name": "flag"}}))?;
            let (query, api) = (
                k8s.kind::<Secret>().in_namespace(&namespace),
                kube::Api::namespaced(k8s.to_kube(), &namespace),
            );
            let write = async move {
                match (writer, exists) {
                    (Writer::Kube, true) => drop(api.delete("flag", &Default::default()).await?),
                    (Writer::Kube, false) => drop(api.create(&Default::default(), &flag).await?),
                    (_, true) => drop(query.named("flag").delete().await?),
                    (_, false) => drop(query.create(&flag).await?),
                }
                anyhow::Ok(())
            };
            match writer {
                Writer::Spawned => tokio::spawn(write).await??,
                Writer::Elsewhere => {
                    cx.writes_elsewhere();
                    write.await?;
                }
                Writer::Ours | Writer::Kube => write.await?,
            }
            let is_last = calls_left.fetch_sub(1, SeqCst) == 1;
            Ok(if is_last { Next::done() } else { Next::after(0.seconds()) })
        }
    });
    reconciler.reads(secrets)
}

#[tokio::test]
async fn a_call_sees_the_last_ones_creations_and_deletions_on_a_lagging_watch() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let proxy = lagging(stage.plane);
    let (k8s, other) = (stage.client(proxy.addr()).await, stage.client(stage.plane.addr()).await);
    let objects = k8s.kind().in_namespace(&stage.namespace).cache().await.unwrap();
    let secrets = k8s.kind().in_namespace(&stage.namespace).cache().await.unwrap();
    for writer in [Writer::Ours, Writer::Spawned, Writer::Kube, Writer::Elsewhere] {
        let client = if let Writer::Elsewhere = writer { &other } else { &k8s };
        let (log, calls_left) = (Log::default(), Arc::new(AtomicUsize::new(4)));
        let running = start(flip_flop(
            &objects,
            &secrets,
            (client.clone(), writer),
            (log.clone(), calls_left.clone()),
        ));
        eventually("four writes", async || calls_left.load(SeqCst) == 0).await;
        running.stop().await;
        assert_eq!(log.lines(), ["gone", "there", "gone", "there"], "{writer:?}");
        secrets.catch_up(60.seconds()).await.unwrap();
    }
}

#[tokio::test]
async fn a_write_that_sends_the_cache_no_event_holds_nothing_up_for_long() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let k8s = stage.client(stage.plane.addr()).await;
    let objects = k8s.kind().in_namespace(&stage.namespace).cache().await.unwrap();
    // With no barrier, the next proof would come only after minutes.
    let secrets = k8s.kind::<Secret>().in_namespace(&stage.namespace).with_label("a", "b");
    let secrets = secrets.max_staleness(10.minutes()).cache().await.unwrap();
    let log = Log::default();
    let running = start(flip_flop(
        &objects,
        &secrets,
        (k8s, Writer::Ours),
        (log.clone(), Arc::new(2.into())),
    ));
    eventually("a second call", async || log.lines().len() > 1).await;
    running.stop().await;
}

#[tokio::test]
async fn after_a_restore_everything_is_reconciled_and_lost_writes_are_not_waited_for() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    stage.create("one").await;
    let backup = plane.backup();
    for _ in 0..100 {
        stage.admin.touch("/api/v1/namespaces", &stage.namespace).await;
    }
    let proxy = Proxy::start(&plane);
    // The flag comes and goes unseen, so only the restore itself can set the object off.
    proxy.script(async |call| {
        let is_watch = call.is_watch();
        let reply = call.forward().await;
        if is_watch { reply.without_events("flag") } else { reply }
    });
    let k8s = stage.client(proxy.addr()).await;
    let objects = k8s.kind().in_namespace(&stage.namespace).cache().await.unwrap();
    let secrets = k8s.kind().in_namespace(&stage.namespace).cache().await.unwrap();
    let (log, calls_left) = (Log::default(), Arc::new(AtomicUsize::new(1)));
    let running = start(flip_flop(
        &objects,
        &secrets,
        (k8s, Writer::Ours),
        (log.clone(), calls_left.clone()),
    ));
    eventually("the first write", async || calls_left.load(SeqCst) == 0).await;
    assert_eq!(log.take_at("gone").await, ["gone"]);

    // The new history's versions are all below the one that the cache has reached.
    calls_left.store(usize::MAX, SeqCst);
    plane.stop();
    proxy.pass();
    plane.restore(&backup).await;
    eventually("calls after the restore", async || log.lines().len() >= 6).await;
    running.stop().await;
    assert_eq!(log.lines()[..6], ["gone", "there"].repeat(3));
    let stored = stage.admin.list(&path("secrets", &stage.namespace)).await;
    assert_eq!(stored.len(), log.lines().len() % 2);
}

#[tokio::test]
async fn a_version_that_a_restore_gives_out_again_is_not_taken_for_a_write_that_was_seen() {
    let plane = ControlPlane::private(&[]).await;
    let (stage, proxy) = (Stage::on(&plane).await, Proxy::start(&plane));
    stage.create("counter").await;
    let backup = plane.backup();
    let objects = stage.via(proxy.addr()).await.cache().await.unwrap();
    for _ in 0..100 {
        stage.touch("counter").await;
    }
    objects.catch_up(60.seconds()).await.unwrap();
    let (log, restored) = (Log::default(), CancellationToken::new());
    let shared = (log.clone(), restored.clone());
    let running = start(objects.reconcile(move |object, cx| {
        let (log, restored) = shared.clone();
        async move {
            restored.cancelled().await;
            let value: u32 = super::value(&object).parse()?;
            let query = cx.client().kind::<ConfigMap>().in_namespace(object.namespace().unwrap());
            query
                .named("counter")
                .patch(Patch::merge(configmap("counter", &(value + 1).to_string())))
                .await?;
            log.note(value.to_string());
            Ok(Next::after(0.seconds()))
        }
    }));
    // The writes get through before the watch has found out.
    proxy.script(async |call| {
        tokio::time::sleep(if call.method == "GET" { 2 } else { 0 }.seconds()).await;
        call.forward().await
    });
    plane.restore(&backup).await;
    restored.cancel();
    eventually("three calls", async || log.lines().len() >= 3).await;
    running.stop().await;
    assert_eq!(log.lines()[..3], ["1", "2", "3"]);
}
