//! Servers and fronts that bend the protocol.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use kube_vigil::{DurationExt, Notice, State};
use serde_json::{Value, json};
use testkit::{Nginx, Proxy, Reply, eventually, soon};

use crate::stage::{Consumer, Stage, follow, hear, is_probe, script_paged};

#[tokio::test]
async fn a_list_with_no_version_is_followed_by_a_watch_with_none() {
    let stage = Stage::shared().await;
    stage.create_many(2).await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, _| async move {
        let is_list = call.is_list();
        call.forward_as_json().await.map_json(move |mut body| {
            if is_list {
                body["metadata"] = json!({});
            }
            Some(body)
        })
    });
    let (mut consumer, mut notices) = follow(stage.via(proxy.addr()).await).await;
    hear(&mut notices, "connected").await;
    stage.touch("item-0000").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["MODIFIED item-0000"]);
    proxy.disconnect();
    stage.delete("item-0001").await;
    consumer.events.monitor().catch_up(30.seconds()).await.unwrap();
    assert_eq!(consumer.converge(&stage).await.take_log().len(), 1);
}

#[tokio::test]
async fn a_server_that_ignores_the_timeout_is_proven_by_audits() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |mut call, _| async move {
        call.remove_param("timeoutSeconds");
        call.remove_param("allowWatchBookmarks");
        call.forward().await
    });
    let other_kind = testkit::path("secrets", &stage.namespace);
    let _writer = testkit::Writer::start(
        &stage.admin,
        &other_kind,
        200.milliseconds(),
        |name| json!({"metadata": {"name": name}}),
    );
    let (mut consumer, mut notices) =
        follow(stage.via(proxy.addr()).await.max_staleness(5.seconds())).await;
    hear(&mut notices, "ignores timeoutSeconds").await;
    let monitor = consumer.events.monitor();
    monitor.catch_up(60.seconds()).await.unwrap();
    soon("a live view", monitor.until(|it| it.state == State::Live && it.unproven.is_none()))
        .await
        .unwrap();
    stage.create("a").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED a"]);
}

#[tokio::test]
async fn a_start_at_a_version_loses_nothing_where_the_server_ignores_exact() {
    let stage = Stage::shared().await;
    stage.create_many(2).await;
    let version = stage.admin.version(&stage.path).await;
    stage.touch("item-0000").await;
    stage.delete("item-0001").await;
    stage.create("new").await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |mut call, _| {
        if call.is_list() {
            call.remove_param("resourceVersion");
            call.remove_param("resourceVersionMatch");
        }
        call.forward()
    });
    let mut watch = stage.via(proxy.addr()).await.from_version(version).watch();
    for expected in ["Synced", "Modified", "Deleted", "Added"] {
        let event = soon("an event", watch.next()).await.unwrap().unwrap();
        assert!(format!("{event:?}").starts_with(expected), "{event:?}");
    }
}

#[tokio::test]
async fn a_version_that_is_too_large_is_dropped_even_with_no_cause() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, watches| async move {
        if !call.is_watch() || watches > 0 {
            return call.forward().await;
        }
        let message = "Timeout: Too large resource version: 9, current: 1";
        Reply::new(
            504,
            json!({"kind": "Status", "code": 504, "reason": "Timeout", "message": message})
                .to_string(),
        )
    });
    let (consumer, mut notices) = follow(stage.via(proxy.addr()).await).await;
    hear(&mut notices, "connected").await;
    assert_eq!((consumer.events.health().counters.lists, proxy.watches().len()), (2, 3));
}

#[tokio::test]
async fn a_kind_that_can_only_be_listed_gives_the_clear_error() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, _| async move {
        if call.is_watch() { Reply::status(405, "MethodNotAllowed") } else { call.forward().await }
    });
    let (mut consumer, _) = follow(stage.via(proxy.addr()).await).await;
    let error = soon("the end", consumer.events.next()).await.unwrap().unwrap_err();
    assert!(error.to_string().starts_with("cannot watch configmaps"), "{error}");
}

#[tokio::test]
async fn an_api_that_cannot_select_by_name_is_probed_with_one_object() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, _| async move {
        if is_probe(&call) { Reply::status(400, "BadRequest") } else { call.forward().await }
    });
    let (consumer, _) = follow(stage.via(proxy.addr()).await).await;
    for _ in 0..2 {
        consumer.events.monitor().catch_up(60.seconds()).await.unwrap();
    }
    assert_eq!(proxy.requests().into_iter().filter(is_probe).count(), 1);
}

#[tokio::test]
async fn a_front_that_cuts_quiet_streams_leads_to_shorter_watches() {
    let stage = Stage::shared().await;
    let directives = "proxy_buffering off; proxy_http_version 1.1; proxy_read_timeout 6s; proxy_pass_header Server;";
    let proxy = Proxy::start(stage.plane);
    let nginx = Nginx::start(stage.plane, proxy.addr(), true, directives).await;
    let (mut consumer, mut notices) = follow(stage.via(nginx.addr()).await).await;
    hear(&mut notices, "was cut at 6 s, twice").await;
    let before = proxy.watches().len();
    eventually("two more watches", async || proxy.watches().len() >= before + 2).await;
    let timeout: u64 =
        proxy.watches().last().unwrap().param("timeoutSeconds").unwrap().parse().unwrap();
    assert!(timeout < 6, "{timeout}");
    stage.create("a").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED a"]);
}

#[tokio::test]
async fn a_403_from_a_starting_server_passes() {
    let stage = Stage::shared().await;
    for is_dynamic in [false, true] {
        let proxy = Proxy::start(stage.plane);
        let first = std::sync::OnceLock::new();
        proxy.script(move |call| {
            let is_starting = first.get_or_init(Instant::now).elapsed() < 900.milliseconds();
            async move {
                if is_starting { Reply::status(403, "Forbidden") } else { call.forward().await }
            }
        });
        if is_dynamic {
            stage.client(proxy.addr()).await.resolve("configmaps").await.unwrap();
        } else {
            stage.via(proxy.addr()).await.cache().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_warning_on_a_watch_is_told_once() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    proxy.script(|call| async move {
        call.forward().await.with_header("warning", "299 - \"use \\\"v2\\\"\"")
    });
    let (consumer, mut notices) = follow(stage.via(proxy.addr()).await).await;
    hear(&mut notices, "the server warns: use \"v2\"").await;
    hear(&mut notices, "connected").await;
    proxy.disconnect();
    hear(&mut notices, "network error").await;
    while let Some(notice) = notices.next().await {
        assert!(!matches!(notice, Notice::Warning { .. }), "{notice}");
        if let Notice::Connected { .. } = notice {
            consumer.events.close();
        }
    }
}

#[tokio::test]
async fn streaming_lists_that_fail_for_one_resource_are_still_tried_for_another() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, _| call.forward());
    let client = stage.client(proxy.addr()).await;
    for name in ["configmaps", "secrets", "configmaps"] {
        follow(client.dynamic(client.resolve(name).await.unwrap()).in_namespace(&stage.namespace))
            .await;
    }
    assert_eq!(proxy.requests().iter().filter(|it| it.is_streaming_list()).count(), 2);
}

#[tokio::test]
async fn an_event_that_the_watch_cache_lost_is_found_at_an_exact_version() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    static HAS_LOST: AtomicBool = AtomicBool::new(false);
    // As on a current server, a consistent list is the cache's own.
    script_paged(&proxy, |call, _| async move {
        let is_from_etcd = call.param("resourceVersionMatch") == Some("Exact");
        call.forward_as_json().await.map_json(move |mut body| {
            if !is_from_etcd && body.to_string().contains("\"lost\"") {
                HAS_LOST.store(true, Relaxed);
                body.get_mut("items")?.as_array_mut()?.clear();
            }
            Some(body)
        })
    });
    let (mut consumer, _) = follow(stage.via(proxy.addr()).await).await;
    stage.create("lost").await;
    eventually("the loss", async || HAS_LOST.load(Relaxed)).await;
    consumer.events.monitor().audit_now();
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED lost"]);
}

#[tokio::test]
async fn a_kind_that_moves_to_another_version_is_followed_unless_it_is_pinned() {
    let stage = Stage::shared().await;
    let group = format!("{}.example.com", stage.namespace);
    let versions = |served: &str| -> Value {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        ["v1beta1", "v1"].map(|name| json!({"name": name, "served": name == served, "storage": name == "v1beta1", "schema": schema})).into()
    };
    let name = format!("movers.{group}");
    let names = json!({"kind": "Mover", "plural": "movers"});
    let spec = json!({"group": group, "scope": "Namespaced", "names": names, "versions": versions("v1beta1")});
    stage.admin.install_crd(&json!({"metadata": {"name": name}, "spec": spec})).await;
    let client = stage.client(stage.plane.addr()).await;
    let mut watches = Vec::new();
    for name in [name.clone(), format!("movers.v1beta1.{group}")] {
        let query =
            client.dynamic(client.resolve(&name).await.unwrap()).in_namespace(&stage.namespace);
        watches.push(follow(query).await);
    }

    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    stage.admin.patch(definitions, &name, &json!({"spec": {"versions": versions("v1")}})).await;
    hear(&mut watches[0].1, &format!("goes on with {group}/v1")).await;
    hear(&mut watches[1].1, "pins this watch to").await;
    let mover =
        json!({"apiVersion": format!("{group}/v1"), "kind": "Mover", "metadata": {"name": "a"}});
    stage
        .admin
        .create(&format!("/apis/{group}/v1/namespaces/{}/movers", stage.namespace), &mover)
        .await;
    let added: Value = Consumer::next(&mut watches[0].0).await.object().unwrap().view().unwrap();
    assert_eq!(added["apiVersion"], mover["apiVersion"]);
}
