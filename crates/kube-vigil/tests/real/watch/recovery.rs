//! After each kind of break, the events add up to the server's state, and none comes twice.

use kube_vigil::{DurationExt, ErrorKind, Notice, State};
use testkit::{ControlPlane, Proxy, Relay, Reply, eventually, soon};

use crate::stage::{Stage, follow, hear, script_paged};

#[tokio::test]
async fn resets_under_writes_lose_nothing_and_need_no_relist() {
    for start_proxy in [Proxy::start, Proxy::http1] {
        let stage = Stage::shared().await;
        let proxy = start_proxy(stage.plane);
        let relay = Relay::start(proxy.addr());
        let (mut consumer, mut notices) = follow(stage.via(relay.addr()).await).await;
        let writer = stage.writer();
        for _ in 0..3 {
            hear(&mut notices, "connected").await;
            writer.advance(15).await;
            relay.reset();
            hear(&mut notices, "network error").await;
        }
        writer.stop().await;
        stage.create("last").await;
        let log = consumer.converge(&stage).await.take_log();
        assert!(log.len() > 45 && !log.iter().any(|line| line.ends_with("inferred")), "{log:?}");
        let counters = consumer.events.health().counters;
        assert_eq!((counters.lists, counters.errors), (1, 3));
    }
}

#[tokio::test]
async fn the_servers_own_timeouts_are_routine() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    // The server ends each watch before the time that we asked for.
    script_paged(&proxy, |mut call, _| async move {
        if call.is_watch() {
            call.request.set_param("timeoutSeconds", "3");
        }
        call.forward().await
    });
    let (mut consumer, _) = follow(stage.via(proxy.addr()).await).await;
    let writer = stage.writer();
    eventually("two renewals", async || {
        consumer.next().await;
        proxy.watches().len() >= 4
    })
    .await;
    writer.stop().await;
    let counters = consumer.converge(&stage).await.events.health().counters;
    assert_eq!((counters.lists, counters.errors), (1, 0));
}

#[tokio::test]
async fn restart_expiry_and_restore_of_a_real_server() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    let relay = Relay::start(plane.addr());
    for name in ["changed", "deleted", "recreated", "same-1", "same-2"] {
        stage.create(name).await;
    }
    let (mut consumer, mut notices) =
        follow(stage.via(relay.addr()).await.retry_delay(100.milliseconds())).await;

    relay.refuse();
    stage.touch("changed").await;
    stage.touch("changed").await;
    stage.delete("deleted").await;
    stage.delete("recreated").await;
    stage.create("recreated").await;
    stage.create("new").await;
    plane.expire().await;
    relay.heal();
    assert!(matches!(hear(&mut notices, "version too old").await, Notice::VersionTooOld { .. }));
    let mut log = consumer.converge(&stage).await.take_log();
    log.sort_by_key(|line| line.split(' ').nth(1).unwrap().to_owned());
    let expected = [
        "MODIFIED changed",
        "DELETED deleted inferred",
        "ADDED new",
        "DELETED recreated inferred",
        "ADDED recreated",
    ];
    assert_eq!(log, expected);

    let backup = plane.backup();
    let writer = stage.writer();
    writer.advance(150).await;
    plane.restart().await;
    writer.advance(150).await;
    writer.stop().await;
    consumer.converge(&stage).await;

    consumer.replay.allow_rollback();
    plane.restore(&backup).await;
    assert!(matches!(hear(&mut notices, "went back").await, Notice::RolledBack { .. }));
    stage.touch("changed").await;
    assert_eq!(consumer.converge(&stage).await.replay.state().len(), 5);
}

#[tokio::test]
async fn every_step_of_a_recovery_is_retried() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, watches| async move {
        match (call.is_watch(), watches, call.earlier_lists) {
            (true, 0, _) => Reply::status(410, "Expired"),
            (false, _, 1) => Reply::status(429, "TooManyRequests").with_header("retry-after", "1"),
            (false, _, 2) => Reply::status(500, "InternalError"),
            (false, _, 3) => Reply::text(503, "no upstream"),
            _ => call.forward().await,
        }
    });
    let (mut consumer, mut notices) = follow(stage.via(proxy.addr()).await).await;
    for text in
        ["version too old: 410", "list failed: 429", "list failed: 500", "no upstream", "connected"]
    {
        hear(&mut notices, text).await;
    }
    stage.touch("a").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["MODIFIED a"]);
}

#[tokio::test]
async fn repeated_empty_closes_lead_to_a_relist() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, watches| async move {
        if call.is_watch() && watches < 3 { Reply::new(200, "") } else { call.forward().await }
    });
    let (mut consumer, mut notices) =
        follow(stage.via(proxy.addr()).await.retry_delay(50.milliseconds())).await;
    stage.create("a").await;
    hear(&mut notices, "as soon as it began").await;
    hear(&mut notices, "listed").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED a"]);
}

#[tokio::test]
async fn a_revoked_role_is_retried_without_a_relist_and_shows_in_the_health() {
    let stage = Stage::shared().await;
    let (user, relay) = (stage.plane.user(), Relay::start(stage.plane.addr()));
    let grant = async |verbs| stage.admin.grant(&user, &stage.namespace, "configmaps", verbs).await;
    let kubeconfig = stage.plane.kubeconfig_as(relay.addr(), &user);
    let client = kube_vigil::Client::builder().kubeconfig(kubeconfig).build().await.unwrap();
    let query =
        client.kind::<k8s_openapi::api::core::v1::ConfigMap>().in_namespace(&stage.namespace);

    let mut refused = query.watch();
    let error = soon("the refusal", refused.next()).await.unwrap().unwrap_err();
    assert!(error.is_forbidden() && error.to_string().contains(&user.name), "{error}");
    assert_eq!(error.kind(), ErrorKind::Api);
    assert!(refused.next().await.is_none());

    grant(&["list", "watch"]).await;
    let (mut consumer, mut notices) = follow(query).await;
    hear(&mut notices, "connected").await;
    grant(&["list"]).await;
    relay.reset();
    hear(&mut notices, "watch refused: 403").await;
    let monitor = consumer.events.monitor();
    let is_forbidden =
        |health: &kube_vigil::Health| health.last_error.as_ref().is_some_and(|e| e.is_forbidden());
    assert_eq!(
        soon("the cause", monitor.until(is_forbidden)).await.unwrap().state,
        State::Reconnecting
    );

    grant(&["list", "watch"]).await;
    stage.create("a").await;
    assert_eq!(consumer.converge(&stage).await.events.health().counters.lists, 1);
}
