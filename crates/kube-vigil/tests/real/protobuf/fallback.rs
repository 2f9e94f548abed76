//! Which requests ask for protobuf, and what happens when an answer cannot be read.

use kube_vigil::{ApiKind, Client, DurationExt, Notice};
use testkit::{
    Call, Proxy, Reply, Seen,
    protobuf::{field, map_field},
};

use crate::stage::{Consumer, Stage, follow, hear, is_probe, script_paged};

fn asks_for_protobuf(request: &Seen) -> bool {
    request
        .header("accept")
        .is_some_and(|accept| accept.starts_with("application/vnd.kubernetes.protobuf"))
}

/// As a newer server would, for each object with "newer" in it.
async fn with_new_field(call: Call) -> Reply {
    call.forward().await.map_protobuf(|object| {
        if !String::from_utf8_lossy(object).contains("newer") {
            return object.to_vec();
        }
        map_field(object, 1, &|metadata| [metadata, &field(90, "unheard of")].concat())
    })
}

#[tokio::test]
async fn built_in_kinds_and_all_metadata_ask_for_protobuf_unless_it_is_turned_off() {
    let stage = Stage::shared().await;
    stage.admin.install_kind("accept.example.com", "Dial").await;
    let custom = ApiKind::namespaced("accept.example.com/v1", "Dial", "dials");
    let built_in = ApiKind::namespaced("v1", "ConfigMap", "configmaps");
    for (kind, json_only) in [(&built_in, false), (&custom, false), (&built_in, true)] {
        let proxy = Proxy::start(stage.plane);
        let builder = Client::builder().kubeconfig(stage.plane.kubeconfig_for(proxy.addr()));
        let client = if json_only { builder.json_only() } else { builder }.build().await.unwrap();
        let query = client.dynamic(kind.clone()).in_namespace(&stage.namespace);
        let cache = query.cache().await.unwrap();
        cache.catch_up(30.seconds()).await.unwrap();
        cache.monitors()[0].audit_now();
        cache.monitors()[0].until(|health| health.counters.audits > 0).await.unwrap();
        assert_eq!(cache.health().counters.errors, 0);
        drop(cache);

        assert!(proxy.requests().iter().any(is_probe));
        for request in proxy.requests() {
            let is_metadata = request.header("accept").unwrap().contains("Metadata");
            let expected = !json_only && (is_metadata || *kind == built_in);
            assert_eq!(asks_for_protobuf(&request), expected, "{request:?}");
        }
    }
}

#[tokio::test]
async fn a_new_field_in_an_event_turns_the_resource_to_json_and_loses_nothing() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    proxy.script(with_new_field);
    let query = stage.via(proxy.addr()).await.retry_limit(0);
    let (mut consumer, mut notices) = follow(query.clone()).await;
    for name in ["before", "newer", "after"] {
        stage.create(name).await;
        stage.touch("before").await;
    }
    let told = hear(&mut notices, "ObjectMeta has a field that this release does not know").await;
    assert!(matches!(told, Notice::Warning { .. }), "{told}");
    let log = consumer.converge(&stage).await.take_log().join(", ");
    assert_eq!(
        log,
        "ADDED before, MODIFIED before, ADDED newer, MODIFIED before, ADDED after, MODIFIED before"
    );
    let counters = consumer.events.health().counters;
    assert_eq!((counters.errors, counters.lists), (0, 1));

    let earlier = proxy.requests().len();
    follow(query).await;
    assert!(!proxy.requests()[earlier..].iter().any(asks_for_protobuf));
}

#[tokio::test]
async fn a_new_field_amid_a_list_repeats_no_object() {
    let stage = Stage::shared().await;
    for name in ["a", "b", "newer", "z"] {
        stage.create(name).await;
    }
    for is_paged in [false, true] {
        let proxy = Proxy::start(stage.plane);
        if is_paged {
            script_paged(&proxy, |mut call, _| {
                call.set_param("limit", "2");
                with_new_field(call)
            });
        } else {
            proxy.script(with_new_field);
        }
        let (consumer, mut notices) = follow(stage.via(proxy.addr()).await.retry_limit(0)).await;
        hear(&mut notices, "goes on in JSON").await;
        assert_eq!(*consumer.replay.state(), stage.admin.state(&stage.path).await);
        assert_eq!((consumer.replay.events(), consumer.events.health().counters.errors), (4, 0));
    }
}

#[tokio::test]
async fn a_server_or_a_front_that_cannot_carry_protobuf_is_asked_for_json() {
    let stage = Stage::shared().await;
    stage.admin.install_kind("refusing.example.com", "Dial").await;
    stage.create("a").await;
    let custom = ApiKind::namespaced("refusing.example.com/v1", "Dial", "dials");
    let built_in = ApiKind::namespaced("v1", "ConfigMap", "configmaps");
    // A custom kind first meets protobuf in a probe.
    for (kind, objects, is_mangled) in
        [(&built_in, 1, false), (&built_in, 1, true), (&custom, 0, false), (&custom, 0, true)]
    {
        let proxy = Proxy::start(stage.plane);
        proxy.script(move |call| async move {
            match (asks_for_protobuf(&call), is_mangled) {
                (false, _) => call.forward().await,
                (true, false) => Reply::status(406, "NotAcceptable"),
                (true, true) => call.forward().await.prepend(&b"\0\0\0\x01?"[..]),
            }
        });
        let query = stage.client(proxy.addr()).await.dynamic(kind.clone());
        let cache = query.in_namespace(&stage.namespace).retry_limit(0).cache().await.unwrap();
        cache.catch_up(30.seconds()).await.unwrap();
        assert_eq!((cache.len().unwrap(), cache.health().counters.errors), (objects, 0));
        assert!(!asks_for_protobuf(&proxy.requests().pop().unwrap()));
    }
}

#[tokio::test]
async fn unreadable_protobuf_that_nobody_asked_for_is_an_error_and_no_loop() {
    let stage = Stage::shared().await;
    stage.create("newer").await;
    let proxy = Proxy::start(stage.plane);
    proxy.script(|mut call| {
        call.headers.insert("accept", testkit::protobuf::MEDIA_TYPE.parse().unwrap());
        with_new_field(call)
    });
    let mut watch = stage.via(proxy.addr()).await.retry_limit(1).watch();
    let error = testkit::soon("the end", watch.next()).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("number 90"), "{error}");
    assert!(proxy.requests().len() <= 4, "{:?}", proxy.requests());
}

#[tokio::test]
async fn an_event_that_is_cut_off_comes_again_in_protobuf() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    script_paged(&proxy, |call, watches| async move {
        let is_cut = call.is_watch() && watches == 0;
        let reply = call.forward().await;
        if is_cut { reply.cut_mid_line(1) } else { reply }
    });
    let mut consumer = Consumer::synced(stage.via(proxy.addr()).await.watch()).await;
    stage.create("a").await;
    stage.touch("a").await;
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED a", "MODIFIED a"]);
    assert!(proxy.requests().iter().all(asks_for_protobuf));
}

#[tokio::test]
async fn a_refusal_in_protobuf_keeps_its_words() {
    let stage = Stage::shared().await;
    let query = stage.direct().await.with_field("spec.nothing", "x");
    let (as_json, mut watch) = (query.list().await.unwrap_err(), query.watch());
    let as_protobuf = testkit::soon("the end", watch.next()).await.unwrap().unwrap_err();
    assert!(as_json.status().unwrap().message.contains("spec.nothing"), "{as_json}");
    assert_eq!(as_protobuf.status(), as_json.status());
}
