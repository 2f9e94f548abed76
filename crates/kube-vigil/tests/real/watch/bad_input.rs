//! Whatever comes down the wire, the cause is named and no event is lost.

use kube_vigil::{ApiKind, DurationExt, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};
use testkit::{Proxy, Reply, configmap};

use crate::stage::{Consumer, Stage, follow, hear, script_paged};

type Spoil = fn(Reply) -> Reply;

#[tokio::test]
async fn a_spoiled_watch_names_the_cause_once_and_loses_no_event() {
    const STATUS: &str =
        "{\n  \"kind\": \"Status\",\n  \"message\": \"not today\",\n  \"code\": 403\n}\n";
    let cases: [(&str, Spoil); 9] = [
        ("watch refused: 502 Bad Gateway: Upstream down", |_| {
            Reply::text(502, "<html><h1>Upstream down</h1></html>")
        }),
        ("watch refused: 403 Forbidden: not today", |_| Reply::new(403, STATUS)),
        ("watch refused: 403 Forbidden: not today", |_| Reply::new(200, STATUS)),
        ("bad data: HTML in place of JSON", |_| Reply::new(200, "<html>\nPlease log in</html>")),
        ("bad data: malformed JSON", |reply| {
            reply.map_lines(|line| Some(line.replace("\"value\":", "\"value\"")))
        }),
        ("bad data: the response was cut off", |reply| {
            reply.map_lines(|line| Some(line[..line.len() - 2].into()))
        }),
        ("bad data: an event has no known type", |reply| {
            reply.prepend("{\"type\":\"NEW\",\"object\":{}}\n")
        }),
        ("network error", |reply| reply.cut_mid_line(1)),
        ("larger than the limit of 64 MiB", |reply| reply.prepend(vec![b'x'; 65 << 20])),
    ];
    for (cause, spoil) in cases {
        let stage = Stage::shared().await;
        let proxy = Proxy::start(stage.plane);
        script_paged(&proxy, move |call, watches| async move {
            if call.is_watch() && watches == 0 {
                spoil(call.forward_as_json().await)
            } else {
                call.forward().await
            }
        });
        let (mut consumer, mut notices) = follow(stage.via(proxy.addr()).await).await;
        stage.create("a").await;
        stage.touch("a").await;
        stage.touch("a").await;
        hear(&mut notices, cause).await;
        assert_eq!(
            consumer.converge(&stage).await.take_log(),
            ["ADDED a", "MODIFIED a", "MODIFIED a"],
            "{cause}"
        );
        let counters = consumer.events.health().counters;
        assert_eq!((counters.errors, counters.lists), (1, 1), "{cause}");
    }
}

#[tokio::test]
async fn a_spoiled_list_is_never_taken_for_an_empty_one() {
    let cases: [(&str, Spoil); 3] = [
        ("not a list", |_| Reply::new(200, r#"{"metadata":{"resourceVersion":"5"}}"#)),
        ("HTML", |_| Reply::new(200, "<html>Please log in</html>")),
        ("cut off", |reply| reply.map_lines(|line| Some(line[..line.len() - 2].into()))),
    ];
    let stage = Stage::shared().await;
    stage.create_many(2).await;
    for (cause, spoil) in cases {
        let proxy = Proxy::start(stage.plane);
        script_paged(&proxy, move |call, _| async move {
            if call.earlier_lists == 0 {
                spoil(call.forward_as_json().await)
            } else {
                call.forward().await
            }
        });
        let (consumer, mut notices) =
            follow(stage.via(proxy.addr()).await.retry_delay(10.milliseconds())).await;
        hear(&mut notices, cause).await;
        assert_eq!(consumer.replay.events(), 2, "{cause}");
    }
}

#[tokio::test]
async fn text_survives_chunks_that_split_its_characters() {
    for as_json in [true, false] {
        let stage = Stage::shared().await;
        let text = "監視は続く \u{1f440} \"\\\n".repeat(400);
        stage.admin.create(&stage.path, &configmap("listed", &text)).await;
        let proxy = Proxy::start(stage.plane);
        script_paged(&proxy, move |mut call, _| async move {
            if call.is_list() {
                call.request.set_param("pretty", "true");
            }
            let reply = if as_json { call.forward_as_json().await } else { call.forward().await };
            reply.rechunk(7)
        });
        let mut consumer = Consumer::new(stage.via(proxy.addr()).await.watch());
        let listed = consumer.next().await;
        consumer.next().await;
        stage.admin.create(&stage.path, &configmap("watched", &text)).await;
        for event in [listed, consumer.next().await] {
            let object = event.object().unwrap();
            assert_eq!(object.decode().unwrap().data.unwrap()["value"], text);
            assert!(!object.json().contains(&b'\n'));
        }
        assert_eq!(consumer.events.health().counters.errors, 0);
    }
}

#[tokio::test]
async fn an_object_that_does_not_fit_or_nests_deeply_blocks_nothing() {
    #[derive(Debug, Deserialize)]
    struct Dial {
        spec: Spec,
    }
    #[derive(Debug, Deserialize)]
    struct Spec {
        size: i32,
    }
    let stage = Stage::shared().await;
    stage.admin.install_kind("misfit.example.com", "Dial").await;
    let path = format!("/apis/misfit.example.com/v1/namespaces/{}/dials", stage.namespace);
    let dial = |name: &str, spec: Value| json!({"apiVersion": "misfit.example.com/v1", "kind": "Dial", "metadata": {"name": name}, "spec": spec});
    stage.admin.create(&path, &dial("a-misfit", json!({"size": "hunter2"}))).await;
    stage.admin.create(&path, &dial("b-fits", json!({"size": 3, "deep": "HERE"}))).await;

    // The server takes such depths, but the admin client's own parser does not.
    let proxy = Proxy::start(stage.plane);
    let deep = format!("{}{}", "[".repeat(1200), "]".repeat(1200));
    proxy.script(move |call| {
        let deep = deep.clone();
        async move {
            call.forward_as_json()
                .await
                .map_lines(move |line| Some(line.replace("\"HERE\"", &deep)))
        }
    });
    let kind = ApiKind::namespaced("misfit.example.com/v1", "Dial", "dials");
    let query = stage.client(proxy.addr()).await.dynamic(kind).in_namespace(&stage.namespace);
    let mut consumer = Consumer::new(query.watch());
    let mut objects =
        [consumer.next().await, consumer.next().await].map(|event| event.object().unwrap().clone());
    objects.sort_by_key(|object| object.name().to_owned());

    let error = objects[0].view::<Dial>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Decode);
    assert_eq!(
        error.to_string(),
        format!("cannot decode {}/a-misfit: spec.size: expected i32", stage.namespace)
    );
    assert_eq!(objects[1].view::<Dial>().unwrap().spec.size, 3);
    assert!(objects[1].decode().unwrap()["spec"]["deep"][0][0].is_array());
}
