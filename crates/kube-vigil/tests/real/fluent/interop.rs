//! Code written for `kube` runs on our client.

use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    config::Kubeconfig,
    runtime::{WatchStreamExt, watcher},
};
use kube_vigil::Client;
use testkit::{configmap, soon};

use super::Bench;

#[tokio::test]
async fn kubes_api_shares_our_connection() {
    let bench = Bench::new().await;
    let api = Api::<ConfigMap>::namespaced(bench.client.to_kube(), &bench.namespace);
    let mut events = watcher(api.clone(), Default::default()).boxed();
    while !matches!(
        soon("the list", events.try_next()).await.unwrap(),
        Some(watcher::Event::InitDone)
    ) {}

    let object = serde_json::from_value(configmap("a", "1")).unwrap();
    let created = api.create(&Default::default(), &object).await.unwrap();
    let event = soon("the event", events.try_next()).await.unwrap();
    assert!(matches!(event, Some(watcher::Event::Apply(seen)) if seen == created));
    assert_eq!(bench.configmaps().named("a").get().await.unwrap(), created);
    assert!(api.get_opt("b").await.unwrap().is_none());
    assert!(bench.proxy.requests().iter().all(|seen| seen.connection == 0));
}

#[tokio::test]
async fn kubes_config_makes_a_client() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let kubeconfig = Kubeconfig::read_from(bench.plane.kubeconfig()).unwrap();
    let mut config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    config.proxy_url = None;
    let client = Client::builder().build_with_kube_config(config).await.unwrap();
    assert_eq!(
        client.kind::<ConfigMap>().in_namespace(&bench.namespace).list().await.unwrap().len(),
        1
    );
}

#[tokio::test]
async fn kubes_watcher_recovers_from_a_silent_drop() {
    let bench = Bench::new().await;
    let relay = testkit::Relay::start(bench.plane.addr());
    let client = super::connect(&bench.plane.kubeconfig_for(relay.addr())).await;
    let api = Api::<ConfigMap>::namespaced(client.to_kube(), &bench.namespace);
    let events = watcher(api, Default::default()).default_backoff().applied_objects();
    let mut objects = events.filter_map(async |object| object.ok()?.metadata.name).boxed();
    for name in ["listed", "watched"] {
        bench.add_configmap(name).await;
        assert_eq!(soon(name, objects.next()).await.unwrap(), name);
    }

    relay.freeze();
    bench.add_configmap("missed").await;
    assert_eq!(soon("the missed object", objects.next()).await.unwrap(), "missed");
    assert_eq!(relay.total_connections(), 2);
}
