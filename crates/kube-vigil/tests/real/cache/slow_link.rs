//! A list over a slow link goes on in compressed pages, where it may.

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, Event};
use testkit::{Proxy, Relay, Seen, configmap};

use crate::stage::{Consumer, Stage};

const OBJECTS: usize = 40;
const BYTES_PER_SECOND: f64 = 1e6;

async fn with_two_megabytes() -> Stage<'static> {
    let stage = Stage::shared().await;
    for number in 0..OBJECTS {
        let object = configmap(&format!("map-{number}"), &"x".repeat(50_000));
        stage.admin.create(&stage.path, &object).await;
    }
    stage
}

#[tokio::test]
async fn a_tunnel_on_loopback_gets_gzip_and_each_object_once() {
    let stage = with_two_megabytes().await;
    let proxy = Proxy::start(stage.plane);
    let relay = Relay::start(proxy.addr());
    relay.throttle(BYTES_PER_SECOND);
    let query = stage.via(relay.addr()).await;
    let counters = query.cache().await.unwrap().health().counters;
    assert_eq!((counters.events, counters.errors), (OBJECTS as u64, 0));

    let has_gzip = |it: &&Seen| it.header("accept-encoding") == Some("gzip");
    let in_gzip = || proxy.lists().iter().filter(has_gzip).count();
    let so_far = usize::from(stage.has_streaming_lists().await);
    assert_eq!(in_gzip(), so_far);
    assert_eq!((query.list().await.unwrap().len(), in_gzip()), (OBJECTS, so_far + 1));
}

#[tokio::test]
async fn a_plain_watch_has_a_change_during_its_slow_list_after_the_initial_state() {
    let stage = with_two_megabytes().await;
    let relay = Relay::start(stage.plane.addr());
    relay.throttle(BYTES_PER_SECOND);
    let mut consumer = Consumer::new(stage.via(relay.addr()).await.watch());
    consumer.next().await;
    stage.create("new").await;
    while !matches!(consumer.next().await, Event::Synced) {}
    assert_eq!(consumer.take_log().len(), OBJECTS);
    assert_eq!(consumer.converge(&stage).await.take_log(), ["ADDED new"]);
}

#[tokio::test]
async fn a_role_that_may_only_watch_keeps_to_its_streaming_list() {
    let stage = with_two_megabytes().await;
    let (user, relay) = (stage.plane.user(), Relay::start(stage.plane.addr()));
    let verbs = if stage.has_streaming_lists().await { &["watch"][..] } else { &["list", "watch"] };
    stage.admin.grant(&user, &stage.namespace, "configmaps", verbs).await;
    relay.throttle(BYTES_PER_SECOND);
    let kubeconfig = stage.plane.kubeconfig_as(relay.addr(), &user);
    let k8s = Client::builder().kubeconfig(kubeconfig).build().await.unwrap();
    let query = k8s.kind::<ConfigMap>().in_namespace(&stage.namespace);
    let cache = query.retry_limit(0).cache().await.unwrap();
    assert_eq!((cache.len().unwrap(), cache.health().counters.errors), (OBJECTS, 0));
}
