//! Watches, caches and handlers across several namespaces. Reconcilers are in `reconcile/tenants.rs`.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube_vigil::{
    Client, DurationExt, ErrorKind, Event, NamespaceSet, Notice, Query, State, wait::deleted,
};
use parking_lot::Mutex;
use serde_json::json;
use testkit::{PATIENCE, Relay, configmap, eventually, soon};

use crate::stage::{Consumer, Stage, follow, hear};

/// Each has a ConfigMap of that name.
async fn tenants<const N: usize>(names: [&str; N]) -> [Stage<'static>; N] {
    let mut stages = Vec::new();
    for name in names {
        let stage = Stage::shared().await;
        stage.create(name).await;
        stages.push(stage);
    }
    stages.try_into().ok().unwrap()
}

async fn take<K, S>(consumer: &mut Consumer<S>, count: usize) -> Vec<String>
where
    S: futures_util::Stream<Item = kube_vigil::Result<Event<K>>> + Unpin,
{
    let mut log = Vec::new();
    while log.len() < count {
        consumer.next().await;
        log.extend(consumer.take_log());
    }
    log.sort();
    log
}

/// A user who may read the ConfigMaps of the first stage only.
async fn with_one_role(stage: &Stage<'_>) -> (testkit::User, Query<ConfigMap>) {
    let user = stage.plane.user();
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
    let kubeconfig = stage.plane.kubeconfig_as(stage.plane.addr(), &user);
    (user, Client::builder().kubeconfig(kubeconfig).build().await.unwrap().kind())
}

#[tokio::test]
async fn a_watch_and_a_cache_follow_a_set() {
    let [a, b] = tenants(["a", "b"]).await;
    let set = NamespaceSet::new();
    let query = a.client(a.plane.addr()).await.kind::<ConfigMap>().across_namespace_set(&set);
    let (mut watch, _) = follow(query.clone()).await;
    let cache = query.cache().await.unwrap();
    let mut subscriber = Consumer::synced(cache.subscribe()).await;
    assert_eq!((cache.len().unwrap(), cache.health().state), (0, State::Live));

    set.replace([&a.namespace, &b.namespace]).unwrap();
    assert_eq!(cache.get(&a.namespace, "a").unwrap_err().kind(), ErrorKind::Stale);
    assert_eq!(cache.list().unwrap_err().kind(), ErrorKind::Stale);
    cache.catch_up(PATIENCE).await.unwrap();
    assert_eq!(cache.len().unwrap(), 2);
    assert_eq!(take(&mut watch, 2).await, ["ADDED a", "ADDED b"]);
    assert_eq!(take(&mut subscriber, 2).await, ["ADDED a", "ADDED b"]);

    set.remove(&a.namespace);
    assert_eq!(cache.get(&a.namespace, "a").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(cache.len().unwrap(), 1);
    a.touch("a").await;
    b.touch("b").await;
    assert_eq!(take(&mut watch, 2).await, ["DELETED a inferred", "MODIFIED b"]);
    assert_eq!(take(&mut subscriber, 2).await, ["DELETED a inferred", "MODIFIED b"]);
    assert!(set.replace([a.namespace.as_str(), "No Name"]).is_err());
    assert_eq!(cache.len().unwrap(), 1);

    cache.close();
    assert_eq!(cache.get(&b.namespace, "b").unwrap_err().kind(), ErrorKind::Closed);
    watch.events.close();
    assert!(soon("the end", watch.events.next()).await.is_none());
}

#[tokio::test]
async fn a_selector_follows_labels_and_namespaces_that_are_made_again_in_an_outage() {
    let [stays, leaves, joins, remade] = tenants(["stays", "leaves", "joins", "old"]).await;
    let (key, admin, all) = (stays.namespace.clone(), &stays.admin, "/api/v1/namespaces");
    let label = async |stage: &Stage<'_>, value: Option<&str>| {
        admin.patch(all, &stage.namespace, &json!({"metadata": {"labels": {&key: value}}})).await
    };
    for stage in [&stays, &leaves, &remade] {
        label(stage, Some("yes")).await;
    }
    let relay = Relay::start(stays.plane.addr());
    let query = stays.client(relay.addr()).await.kind::<ConfigMap>().with_namespace_selector(&key);
    let cache = query.cache().await.unwrap();
    let (mut watch, _) = follow(query).await;

    relay.refuse();
    label(&leaves, None).await;
    label(&joins, Some("yes")).await;
    remade.delete("old").await;
    let delete_remade = async || {
        admin.delete(all, &remade.namespace).await;
        let mut doomed = admin.get(&format!("{all}/{}", remade.namespace)).await;
        doomed["spec"]["finalizers"] = json!([]);
        admin.must("PUT", &format!("{all}/{}/finalize", remade.namespace), Some(&doomed)).await;
    };
    delete_remade().await;
    let metadata = json!({"name": remade.namespace, "labels": {&key: "yes"}});
    admin.create(all, &json!({"metadata": metadata})).await;
    eventually("the namespace to take objects", async || {
        admin.send("POST", &remade.path, Some(&configmap("new", "1"))).await.unwrap().code == 201
    })
    .await;
    relay.heal();

    cache.catch_up(PATIENCE).await.unwrap();
    let mut names: Vec<_> = cache.list().unwrap().iter().map(|it| it.name().to_owned()).collect();
    names.sort();
    assert_eq!(names, ["joins", "new", "stays"]);
    watch.events.monitor().catch_up(PATIENCE).await.unwrap();
    stays.touch("stays").await;
    while !watch.take_log().contains(&"MODIFIED stays".into()) {
        watch.next().await;
    }
    assert_eq!(Vec::from_iter(watch.replay.state().keys()), ["joins", "new", "stays"]);

    delete_remade().await;
    cache.catch_up(PATIENCE).await.unwrap();
    assert_eq!(cache.get(&remade.namespace, "new").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_refused_namespace_holds_back_only_itself_and_comes_back() {
    let [open, shut] = tenants(["open", "shut"]).await;
    let (user, all) = with_one_role(&open).await;
    let query = all.clone().across_namespaces([&open.namespace, &shut.namespace]);
    let mut watch = Consumer::new(query.watch());
    let (mut notices, cache) = (watch.events.notices(), query.cache().await.unwrap());
    let mut subscriber = cache.subscribe();

    assert!(cache.get(&open.namespace, "open").unwrap().is_some());
    assert_eq!(cache.select_in(&open.namespace, "").unwrap().len(), 1);
    for error in [cache.get(&shut.namespace, "shut").unwrap_err(), cache.list().unwrap_err()] {
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::Stale && text.contains(&shut.namespace), "{text}");
    }
    let health = cache.health();
    assert_eq!((health.state, health.held_back), (State::Stale, vec![shut.namespace.clone()]));
    hear(&mut notices, &format!("the namespace {} is held back", shut.namespace)).await;

    // `Synced` would say that the other namespace is empty.
    open.touch("open").await;
    assert!(matches!(watch.next().await, Event::Added { .. }));
    assert!(matches!(watch.next().await, Event::Modified { .. }));
    for _ in 0..2 {
        assert!(soon("an event", subscriber.next()).await.unwrap().unwrap().id().is_some());
    }

    shut.admin.grant(&user, &shut.namespace, "configmaps", &["list", "watch"]).await;
    assert_eq!(watch.next().await.id().unwrap().name(), "shut");
    assert!(matches!(watch.next().await, Event::Synced));
    assert!(matches!(hear(&mut notices, "current again").await, Notice::Live { .. }));
    assert_eq!(subscriber.next().await.unwrap().unwrap().id().unwrap().name(), "shut");
    assert!(matches!(soon("the sync", subscriber.next()).await, Some(Ok(Event::Synced))));
    cache.catch_up(PATIENCE).await.unwrap();
    assert_eq!((cache.len().unwrap(), cache.health().held_back), (2, vec![]));
}

#[tokio::test]
async fn a_start_fails_only_for_what_no_namespace_could_mend() {
    let [open, shut] = tenants(["open", "shut"]).await;
    let (_, all) = with_one_role(&open).await;
    let refused = all.clone().across_namespaces([&shut.namespace, "default"]).cache().await;
    assert!(refused.unwrap_err().is_forbidden());
    let unlisted = all.clone().with_namespace_selector("a=b").cache().await.unwrap_err();
    assert!(unlisted.is_forbidden() && unlisted.to_string().contains("namespaces"), "{unlisted}");

    let set = NamespaceSet::new();
    set.insert(&shut.namespace).unwrap();
    let waiting = all.clone().across_namespace_set(&set).cache().await.unwrap();
    assert_eq!(waiting.health().held_back, [shut.namespace.as_str()]);
    set.replace([&open.namespace]).unwrap();
    let mistaken = all.across_namespace_set(&set).with_field("no.such", "field").cache().await;
    assert_eq!(mistaken.unwrap_err().status().unwrap().code, 400);
}

#[tokio::test]
async fn what_cannot_keep_to_several_namespaces_refuses_them() {
    let stage = Stage::shared().await;
    let k8s = stage.client(stage.plane.addr()).await;
    let several = k8s.kind::<ConfigMap>().across_namespaces([&stage.namespace, "default"]);
    for outcome in [
        several.list().await.map(drop),
        several.clone().named("a").delete().await.map(drop),
        several.wait_until(deleted()).await.map(drop),
        several.clone().from_version("7").watch().next().await.unwrap().map(drop),
        several.clone().in_namespace("default").cache().await.map(drop),
        k8s.kind::<Node>().with_namespace_selector("a=b").cache().await.map(drop),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn a_checkpoint_outlasts_a_change_of_the_namespaces() {
    let [stays, leaves, joins] = tenants(["stays", "leaves", "joins"]).await;
    stays.create("doomed").await;
    let all = stays.client(stays.plane.addr()).await.kind::<ConfigMap>();
    let file = stays.plane.scratch().fresh("state");
    let run = async |namespaces: [&Stage<'_>; 2]| {
        let log = Arc::new(Mutex::new(Vec::new()));
        let (query, lines) = (all.clone(), log.clone());
        let query = query.across_namespaces(namespaces.map(|it| &it.namespace));
        let handler = query.watch_with(move |event| {
            let change = event.verb().zip(event.id());
            lines
                .lock()
                .extend(change.map(|(verb, id)| format!("{} {}", verb.as_str(), id.name())));
            async { Ok::<_, String>(()) }
        });
        let checkpoint = kube_vigil::FileCheckpoint::open(&file).await.unwrap();
        let handling = handler.checkpoint(checkpoint).start().await.unwrap();
        soon("the sync", handling.monitor().until(|it| it.synced)).await.unwrap();
        eventually("all to be handled", async || handling.backlog() == 0).await;
        handling.shutdown().await.unwrap();
        let mut lines = log.lock().clone();
        lines.sort();
        lines
    };
    assert_eq!(run([&stays, &leaves]).await, ["ADDED doomed", "ADDED leaves", "ADDED stays"]);
    stays.delete("doomed").await;
    assert_eq!(run([&stays, &joins]).await, ["ADDED joins", "DELETED doomed", "DELETED leaves"]);
    assert_eq!(run([&stays, &joins]).await, [""; 0]);
}

#[tokio::test]
async fn a_batch_does_not_wait_for_a_refused_namespace() {
    let [open, shut] = tenants(["open", "shut"]).await;
    let (_, all) = with_one_role(&open).await;
    let (sender, mut batches) = tokio::sync::mpsc::unbounded_channel();
    let query = all.across_namespaces([&open.namespace, &shut.namespace]);
    let handler = query.watch_in_batches(move |events| std::future::ready(sender.send(events)));
    let _handling = handler.debounce(10.milliseconds()).start().await.unwrap();
    let first = soon("a batch", batches.recv()).await.unwrap();
    assert!(matches!(&first[..], [Event::Added { object, .. }] if object.name() == "open"));
}

#[tokio::test]
async fn a_slow_consumer_loses_nothing_of_any_namespace() {
    let stages = tenants(["a", "b", "c"]).await;
    for (stage, n) in stages.iter().flat_map(|stage| (0..12).map(move |n| (stage, n))) {
        let name = format!("{}-{n}", stage.namespace);
        stage.admin.create(&stage.path, &configmap(&name, &"x".repeat(500_000))).await;
    }
    let all = stages[0].client(stages[0].plane.addr()).await.kind::<ConfigMap>();
    let watch = all.across_namespaces(stages.iter().map(|it| &it.namespace)).watch();
    let held_up = |health: &kube_vigil::Health| health.consumer_lag > 2.seconds();
    assert!(!soon("a full queue", watch.monitor().until(held_up)).await.unwrap().synced);
    assert_eq!(Consumer::synced(watch).await.replay.state().len(), 39);
}

#[tokio::test]
async fn the_start_leaves_behind_a_namespace_that_hangs_and_skips_no_change_of_the_others() {
    let [quick, hung] = tenants(["old", "hidden"]).await;
    let (proxy, slow) = (testkit::Proxy::start(quick.plane), hung.namespace.clone());
    proxy.script(move |call| {
        let hangs = call.request.path.contains(&slow);
        async move { if hangs { std::future::pending().await } else { call.forward().await } }
    });
    let all = quick.client(proxy.addr()).await.kind::<ConfigMap>();
    let query = all.across_namespaces([&quick.namespace, &hung.namespace]);
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    let handler = query.watch_with(move |event| std::future::ready(sender.send(event)));
    let handling = handler.changes_only().start().await.unwrap();
    let change_soon = async {
        soon("a list", handling.monitor().until(|it| it.counters.lists > 0)).await.unwrap();
        quick.delete("old").await;
    };
    let (cache, ()) = tokio::join!(query.cache().into_future(), change_soon);
    assert_eq!(cache.unwrap().health().held_back, [hung.namespace.as_str()]);
    let first = soon("the change", events.recv()).await.unwrap();
    assert!(matches!(&first, Event::Deleted { id, .. } if id.name() == "old"), "{first:?}");
}

#[tokio::test]
async fn an_outage_at_the_start_leaves_no_namespace_behind() {
    let stages = tenants(["a", "b", "c", "d"]).await;
    let relay = Relay::start(stages[0].plane.addr());
    let all = stages[0].client(relay.addr()).await.kind::<ConfigMap>();
    relay.refuse();
    let cache =
        all.across_namespaces(stages.iter().map(|it| &it.namespace)).cache().start().unwrap();
    let has_failed = |health: &kube_vigil::Health| health.held_back.len() == 4;
    soon("failures", cache.monitors()[0].until(has_failed)).await.unwrap();
    let mut subscriber = Consumer::new(cache.subscribe());
    relay.heal();
    cache.synced(PATIENCE).await.unwrap();
    assert_eq!(cache.last_known().len().unwrap(), 4);

    // The subscriber's backlog is never empty.
    let (mut added, version) =
        (0, |it: serde_json::Value| it["metadata"]["resourceVersion"].clone());
    for _ in 0..20 {
        let written = version(stages[0].touch("a").await);
        cache.reach(written.as_str().unwrap(), PATIENCE).await.unwrap();
        match subscriber.next().await {
            Event::Synced => return assert_eq!(added, 4),
            event => added += usize::from(matches!(event, Event::Added { .. })),
        }
    }
    panic!("Synced has not come");
}
