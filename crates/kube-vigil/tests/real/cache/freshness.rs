//! A cache knows its age.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use kube_vigil::{DurationExt, ErrorKind};
use serde_json::{Value, json};
use testkit::{ControlPlane, PATIENCE, Process, Proxy, Relay, eventually, path, soon};
use tokio_util::sync::CancellationToken;

use crate::stage::{Stage, script_paged};

fn version(written: &Value) -> &str {
    written["metadata"]["resourceVersion"].as_str().unwrap()
}

#[tokio::test]
async fn fresh_holds_on_a_quiet_cache_and_fails_while_stale_or_closed() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let relay = Relay::start(stage.plane.addr());
    let cache = stage.via(relay.addr()).await.max_staleness(8.seconds()).cache().await.unwrap();
    assert_eq!(cache.health().state, kube_vigil::State::Live);
    let requests = cache.health().counters.requests;
    eventually("two renewals", async || {
        cache.fresh().unwrap().health().counters.requests > requests + 2
    })
    .await;

    relay.refuse();
    eventually("staleness", async || cache.fresh().is_err()).await;
    let error = cache.fresh().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stale);
    assert!(error.to_string().contains("last error"), "{error}");
    assert_eq!(cache.last_known().len().unwrap(), 1);

    stage.delete("a").await;
    relay.heal();
    eventually("freshness", async || cache.fresh().is_ok()).await;
    assert!(cache.is_empty().unwrap());
    cache.close();
    assert_eq!(cache.fresh().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn fresh_fails_from_a_miss_until_its_repair() {
    let stage = Stage::shared().await;
    let (proxy, may_repair) = (Proxy::start(stage.plane), CancellationToken::new());
    let gate = may_repair.clone();
    script_paged(&proxy, move |call, _| {
        let gate = gate.clone();
        async move {
            let is_audit = call.header("accept").is_some_and(|accept| accept.contains("Metadata"));
            if call.param("resourceVersionMatch") == Some("Exact") && !is_audit {
                gate.cancelled().await;
            }
            let is_watch = call.is_watch();
            let reply = call.forward().await;
            if is_watch { reply.without_events("lost") } else { reply }
        }
    });
    let cache = stage.via(proxy.addr()).await.cache().await.unwrap();
    stage.create("lost").await;
    cache.monitors()[0].audit_now();
    eventually("the miss", async || cache.health().counters.cache_misses == 1).await;
    assert_eq!(cache.fresh().unwrap_err().kind(), ErrorKind::Stale);
    assert_eq!((cache.health().state, cache.health().age()), (kube_vigil::State::Stale, None));
    assert_eq!(cache.reach("1", 200.milliseconds()).await.unwrap_err().kind(), ErrorKind::Timeout);
    may_repair.cancel();
    eventually("the repair", async || cache.fresh().is_ok()).await;
    assert_eq!(cache.len().unwrap(), 1);
}

#[tokio::test]
async fn a_version_from_before_a_restore_counts_as_reached_no_more() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    let (cache, backup) = (stage.direct().await.cache().await.unwrap(), plane.backup());
    let mut last = stage.create("a").await;
    for _ in 0..300 {
        last = stage.touch("a").await;
    }
    cache.reach(version(&last), PATIENCE).await.unwrap();
    plane.restore(&backup).await;
    eventually("the relist", async || {
        // Reads are refused from when the restore is noticed until the relist has ended.
        let is_empty = cache.is_empty().inspect_err(|it| assert_eq!(it.kind(), ErrorKind::Stale));
        is_empty.unwrap_or(false)
    })
    .await;
    let error = cache.reach(version(&last), 1.seconds()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn a_write_is_read_back_and_one_outside_the_filter_does_not_hang() {
    let (stage, elsewhere) = (Stage::shared().await, Stage::shared().await);
    let cache = stage.direct().await.named("a").cache().await.unwrap();
    stage.create("a").await;
    for _ in 0..20 {
        let written = stage.touch("a").await;
        cache.reach(version(&written), PATIENCE).await.unwrap();
        assert_eq!(
            cache.get(&stage.namespace, "a").unwrap().unwrap().resource_version(),
            version(&written)
        );
    }
    // A bookmark would take a minute.
    for outside in [&stage, &elsewhere] {
        cache.reach(version(&outside.create("b").await), 30.seconds()).await.unwrap();
    }
    assert_eq!(
        cache.reach("999999999999", 1.seconds()).await.unwrap_err().kind(),
        ErrorKind::Timeout
    );
}

#[tokio::test]
async fn the_token_example_refuses_to_serve_during_a_silent_drop_and_then_serves_the_new_token() {
    let stage = Stage::shared().await;
    let secrets = path("secrets", &stage.namespace);
    let secret = json!({"metadata": {"name": "api"}, "stringData": {"token": "old"}});
    stage.admin.create(&secrets, &secret).await;

    let relay = Relay::start(stage.plane.addr());
    let mut command = stage
        .plane
        .command(crate::stage::example("token_cache"), &stage.plane.kubeconfig_for(relay.addr()));
    let mut example =
        Process::spawn(command.args([&stage.namespace, "api", "5"]).stdout(Stdio::piped()))
            .unwrap();
    let (sender, mut lines) = tokio::sync::mpsc::unbounded_channel();
    let stdout = BufReader::new(example.child.stdout.take().unwrap());
    std::thread::spawn(move || {
        stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut next = async || soon("a line", lines.recv()).await.unwrap();

    assert!(next().await.starts_with("serving a token of 3 bytes"));
    relay.block();
    let rotated =
        stage.admin.patch(&secrets, "api", &json!({"stringData": {"token": "rotated"}})).await;
    assert_eq!(next().await, "refusing to serve: Stale");
    relay.heal();
    assert_eq!(
        next().await,
        format!("serving a token of 7 bytes from version {}", version(&rotated))
    );
}
