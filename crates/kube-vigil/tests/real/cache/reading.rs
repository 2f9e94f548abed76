//! What a cache holds, and the ways to read it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Cache, Client, DurationExt, ErrorKind, Object};
use serde_json::{Value, json};
use testkit::{Proxy, Relay, Reply, configmap, eventually, soon};
use tokio::sync::Semaphore;

use crate::stage::{Stage, script_paged};

fn names(objects: Vec<Object<ConfigMap>>) -> Vec<String> {
    let mut names: Vec<_> = objects.iter().map(|object| object.name().to_owned()).collect();
    names.sort();
    names
}

async fn reach(cache: &Cache<ConfigMap>, written: &Value) {
    cache
        .reach(written["metadata"]["resourceVersion"].as_str().unwrap(), testkit::PATIENCE)
        .await
        .unwrap();
}

#[tokio::test]
async fn gets_selections_and_indexes_follow_the_server() {
    let stage = Stage::shared().await;
    let set = async |name, tier: &str, value: &str| {
        stage
            .admin
            .patch(
                &stage.path,
                name,
                &json!({"metadata": {"labels": {"tier": tier}}, "data": {"value": value}}),
            )
            .await
    };
    for (name, tier, value) in [("a", "web", "x y y"), ("b", "web", "y"), ("c", "db", "z")] {
        stage.create(name).await;
        set(name, tier, value).await;
    }
    let words = |object: &Object<ConfigMap>| -> Vec<String> {
        object.decode().unwrap().data.unwrap()["value"].split(' ').map(Into::into).collect()
    };
    let cache = stage.direct().await.cache().index("word", words).await.unwrap();
    assert_eq!(names(cache.list().unwrap()), ["a", "b", "c"]);
    assert_eq!(names(cache.select("tier in (web)").unwrap()), ["a", "b"]);
    assert_eq!(names(cache.by_index("word", "y").unwrap()), ["a", "b"]);
    assert_eq!(cache.get("elsewhere", "a").unwrap_err().kind(), ErrorKind::InvalidInput);

    stage.delete("b").await;
    reach(&cache, &set("a", "db", "z").await).await;
    assert_eq!(cache.get(&stage.namespace, "a").unwrap().unwrap().label("tier"), Some("db"));
    assert_eq!(names(cache.select("tier!=web").unwrap()), ["a", "c"]);
    assert_eq!(names(cache.by_index("word", "z").unwrap()), ["a", "c"]);
    assert!(cache.by_index("word", "y").unwrap().is_empty());
    assert_eq!(cache.by_index("wort", "z").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(cache.select("tier in (").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn compressed_objects_read_back_as_the_server_has_them() {
    let stage = Stage::shared().await;
    for n in 0..60 {
        stage
            .admin
            .create(
                &stage.path,
                &configmap(&format!("item-{n}"), &format!("línea {n}\n").repeat(1500)),
            )
            .await;
    }
    let cache = stage.direct().await.cache().await.unwrap();
    assert_eq!(cache.len().unwrap(), 60);
    for object in cache.list().unwrap() {
        assert_eq!(
            object.view::<Value>().unwrap(),
            stage.admin.get(&format!("{}/{}", stage.path, object.name())).await
        );
    }
}

#[tokio::test]
async fn transforms_run_at_ingest_and_decoded_objects_can_be_kept() {
    let stage = Stage::shared().await;
    stage.create("listed").await;
    let query = stage.direct().await;
    let plain = query.cache().await.unwrap();
    let lean = query.cache().drop_managed_fields().keep_decoded().await.unwrap();
    let edited = query.cache().transform(|map| map.data = None).await.unwrap();
    let written = stage.create("watched").await;
    for cache in [&plain, &lean, &edited] {
        reach(cache, &written).await;
    }
    for name in ["listed", "watched"] {
        let decode = |cache: &Cache<ConfigMap>| {
            cache.get(&stage.namespace, name).unwrap().unwrap().decode_shared().unwrap()
        };
        let whole = ConfigMap::clone(&decode(&plain));
        assert!(whole.metadata.managed_fields.is_some());
        let mut marked = ConfigMap { data: None, ..whole.clone() };
        marked.metadata.self_link = Some("kube-vigil: transformed by a cache".into());
        assert_eq!(*decode(&edited), marked);
        let mut without = whole;
        without.metadata.managed_fields = None;
        assert_eq!(*decode(&lean), without);
        assert!(Arc::ptr_eq(&decode(&lean), &decode(&lean)));
        assert!(!Arc::ptr_eq(&decode(&plain), &decode(&plain)));
    }
}

#[tokio::test]
async fn readers_never_see_half_a_relist() {
    let stage = Stage::shared().await;
    stage.create_many(4).await;
    let (proxy, gate) = (Proxy::start(stage.plane), Arc::new(Semaphore::new(0)));
    let in_script = gate.clone();
    script_paged(&proxy, move |mut call, watches| {
        let gate = in_script.clone();
        async move {
            if call.is_list() {
                call.request.set_param("limit", "2");
            }
            let is_first_watch = call.is_watch() && watches == 0;
            if is_first_watch || (watches == 1 && call.param("continue").is_some()) {
                gate.acquire().await.unwrap().forget();
            }
            if is_first_watch { Reply::status(410, "Expired") } else { call.forward().await }
        }
    });
    let cache = stage.via(proxy.addr()).await.cache().await.unwrap();
    let versions = || {
        let mut versions: Vec<_> = cache
            .list()
            .unwrap()
            .iter()
            .map(|object| object.resource_version().to_owned())
            .collect();
        versions.sort();
        versions
    };
    let before = versions();
    stage.touch("item-0000").await;
    stage.delete("item-0002").await;
    let last = stage.touch("item-0003").await;

    gate.add_permits(1);
    soon("the first page", cache.monitors()[0].until(|health| health.counters.events == 5))
        .await
        .unwrap();
    assert_eq!(versions(), before);
    gate.add_permits(10);
    reach(&cache, &last).await;
    assert_eq!(names(cache.list().unwrap()), ["item-0000", "item-0001", "item-0003"]);
}

#[tokio::test]
async fn one_cache_spans_namespaces_without_cluster_wide_rights() {
    let (one, two, forbidden) =
        (Stage::shared().await, Stage::shared().await, Stage::shared().await);
    let user = one.plane.user();
    for stage in [&one, &two] {
        stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
        stage.create("same-name").await;
    }
    let client = Client::builder()
        .kubeconfig(one.plane.kubeconfig_as(one.plane.addr(), &user))
        .build()
        .await
        .unwrap();
    let span = |stages: &[&Stage]| {
        client
            .kind::<ConfigMap>()
            .cache()
            .across_namespaces(stages.iter().map(|stage| stage.namespace.clone()))
    };
    let cache = span(&[&one, &two, &one]).await.unwrap();
    reach(&cache, &two.create("extra").await).await;
    assert_eq!(names(cache.fresh().unwrap().list().unwrap()), ["extra", "same-name", "same-name"]);

    let error = span(&[&forbidden]).await.unwrap_err();
    assert!(error.is_forbidden() && error.to_string().contains(&forbidden.namespace), "{error}");
    assert_eq!(span(&[]).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_first_sync_that_cannot_happen_fails_with_the_cause() {
    let stage = Stage::shared().await;
    let relay = Relay::start(stage.plane.addr());
    relay.refuse();
    let error =
        soon("the failure", stage.via(relay.addr()).await.cache().sync_timeout(2.seconds()))
            .await
            .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Network, "{error}");
    assert!(error.to_string().contains(&relay.addr().to_string()), "{error}");
}

#[tokio::test]
async fn the_watch_stops_with_the_last_clone() {
    let stage = Stage::shared().await;
    let relay = Relay::start(stage.plane.addr());
    let cache = stage.via(relay.addr()).await.cache().await.unwrap();
    let clone = cache.clone();
    drop(cache);
    reach(&clone, &stage.create("a").await).await;
    drop(clone);
    eventually("the socket to close", async || relay.open_connections() == 0).await;
}
