//! What a reconciler must not do in silence: make two children, drop a trigger, or leave a finalizer.

use std::time::Duration;

use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret},
    rbac::v1::ClusterRole,
};
use kube_vigil::{
    ApiKind, DurationExt, ErrorKind::InvalidInput, State, metrics::Metrics, reconcile::Next,
};
use serde_json::{Value, json};
use testkit::{Proxy, Relay, eventually, path, soon};
use tokio_util::sync::CancellationToken;

use super::{Log, start};
use crate::{fluent::assert_fails, stage::Stage};

/// Each piece of a watch of Secrets comes this late through it.
fn lagging(stage: &Stage<'_>, lag: Duration) -> Proxy {
    let proxy = Proxy::start(stage.plane);
    proxy.script(move |call| async move {
        let is_late = call.is_watch() && call.path.ends_with("/secrets");
        let reply = call.forward().await;
        if !is_late {
            return reply;
        }
        reply.map_body(move |body| {
            futures_util::StreamExt::then(body, move |chunk| async move {
                tokio::time::sleep(lag).await;
                chunk
            })
        })
    });
    proxy
}

#[tokio::test]
async fn a_read_after_a_write_in_one_call_shows_it_or_fails() {
    let stage = Stage::shared().await;
    let proxy = lagging(&stage, 1.seconds());
    for address in [stage.plane.addr(), proxy.addr()] {
        let (k8s, namespace) = (stage.client(address).await, stage.admin.namespace().await);
        let parents = k8s.kind::<ConfigMap>().in_namespace(&namespace);
        let secrets = k8s.kind::<Secret>().in_namespace(&namespace).with_label("app", "a");
        let (children, log) = (secrets.cache().await.unwrap(), Log::default());
        let noted = log.clone();
        let reconciler = parents.cache().await.unwrap().reconcile(move |parent, cx| {
            let (children, log) = (children.clone(), noted.clone());
            async move {
                let (namespace, name) = (parent.namespace().unwrap(), parent.name());
                let child = json!({"metadata": {"name": name, "labels": {"app": "a"}}});
                cx.client().kind::<Secret>().in_namespace(namespace).apply(&child).await?;
                log.note(format!("{name} {}", children.get(namespace, name)?.is_some()));
                Ok(Next::done())
            }
        });
        let running = start(reconciler);
        for name in (0..if address == proxy.addr() { 2 } else { 20 }).map(|it| format!("p{it}")) {
            parents.clone().named(&name).create(&ConfigMap::default()).await.unwrap();
            let seen = format!("{name} true");
            assert_eq!(log.take_at(&seen).await, [seen]);
        }
        running.stop().await;
    }
}

#[tokio::test]
async fn a_call_that_always_reads_after_a_write_with_no_event_of_its_own_gets_through() {
    let stage = Stage::shared().await;
    let k8s = stage.client(stage.plane.addr()).await;
    let secrets = k8s.kind::<Secret>().in_namespace(&stage.namespace);
    let (children, log) = (secrets.cache().await.unwrap(), Log::default());
    let parents = k8s.kind::<ConfigMap>().in_namespace(&stage.namespace).cache().await.unwrap();
    let noted = log.clone();
    let running = start(parents.reconcile(move |_, _| {
        let (children, secrets, log) = (children.clone(), secrets.clone(), noted.clone());
        async move {
            secrets.clone().named("a").create(&Secret::default()).await?;
            secrets.delete_all().await?;
            log.note(format!("{} left", children.len()?));
            Ok(Next::done())
        }
    }));
    stage.create("parent").await;
    assert_eq!(log.take_at("0 left").await, ["0 left"]);
    running.stop().await;
}

#[tokio::test]
async fn a_call_sees_its_writes_in_a_cache_that_the_reconciler_was_not_told_of() {
    let stage = Stage::shared().await;
    let proxy = lagging(&stage, 500.milliseconds());
    let k8s = stage.client(proxy.addr()).await;
    let parents = k8s.kind::<ConfigMap>().in_namespace(&stage.namespace).cache().await.unwrap();
    let secrets = k8s.kind::<Secret>().in_namespace(&stage.namespace);
    let (children, log) = (secrets.cache().await.unwrap(), Log::default());
    let noted = log.clone();
    let running = start(parents.reconcile(move |parent, cx| {
        let (children, secrets, log) = (children.clone(), secrets.clone(), noted.clone());
        async move {
            if children.list()?.iter().any(|child| child.is_owned_by(&parent)) {
                log.note("found");
                return Ok(Next::done());
            }
            let mut child = Secret::default();
            child.metadata.generate_name = Some("child-".into());
            cx.set_owner(&mut child)?;
            secrets.create(&child).await?;
            Ok(Next::after(1.milliseconds()))
        }
    }));
    stage.create("parent").await;
    log.take_at("found").await;
    assert_eq!(stage.admin.list(&path("secrets", &stage.namespace)).await.len(), 1);
    running.stop().await;
}

#[tokio::test]
async fn a_mapper_whose_read_is_refused_loses_no_trigger() {
    let stage = Stage::shared().await;
    stage.create("user").await;
    let relay = Relay::start(stage.plane.addr());
    let users = stage.via(relay.addr()).await.max_staleness(5.seconds()).cache();
    let users = users.index("secret", |_| ["key"]).await.unwrap();
    let k8s = stage.client(stage.plane.addr()).await;
    let secrets = k8s.kind::<Secret>().in_namespace(&stage.namespace).cache().await.unwrap();
    let (log, index, mapped) = (Log::default(), users.clone(), Log::default());
    let noted = mapped.clone();
    let running = start(log.reconciler(&users).watches(&secrets, move |secret| {
        let users = index.by_index("secret", secret.name()).unwrap_or_default();
        noted.note(users.len().to_string());
        users.into_iter().map(|user| user.key())
    }));
    log.take_at("user=1").await;

    relay.refuse();
    soon("staleness", users.monitors()[0].until(|it| it.state == State::Stale)).await.unwrap();
    let secret = json!({"metadata": {"name": "key"}});
    stage.admin.create(&path("secrets", &stage.namespace), &secret).await;
    mapped.take_at("0").await;
    relay.heal();
    log.take_at("user=1").await;
    running.stop().await;
}

#[tokio::test]
async fn an_object_that_leaves_the_selector_gets_no_cleanup_and_is_told_of() {
    let stage = Stage::shared().await;
    let label = async |name: &str, team: &str| {
        stage.admin.patch(&stage.path, name, &json!({"metadata": {"labels": {"team": team}}})).await
    };
    let metadata =
        async || stage.admin.get(&format!("{}/leaver", stage.path)).await["metadata"].take();
    let note = async || metadata().await["annotations"]["kube-vigil/left-selector"].take();
    let objects = stage.direct().await.with_label("team", "ours").cache().await.unwrap();
    let (log, metrics) = (Log::default(), Metrics::new());
    let cleaned = log.clone();
    let reconciler = log.reconciler(&objects).metrics(&metrics);
    let running = start(reconciler.finalizer("example.com/dns", move |object, _| {
        cleaned.note(format!("cleaned {}", object.name()));
        async { Ok(Next::done()) }
    }));
    for name in ["deleted", "leaver"] {
        stage.create(name).await;
        label(name, "ours").await;
        log.take_at(&format!("{name}=1")).await;
    }
    stage.delete("deleted").await;
    log.take_at("cleaned deleted").await;

    label("leaver", "theirs").await;
    eventually("the annotation", async || note().await.is_string()).await;
    assert_eq!(metadata().await["finalizers"], json!(["example.com/dns"]));
    let counted = "kube_vigil_reconcile_left_selector_total{controller=\"configmap\"} 1";
    eventually("the metric", async || metrics.render().contains(counted)).await;

    label("leaver", "ours").await;
    assert_eq!(log.take_at("leaver=1").await.iter().find(|it| it.starts_with("cleaned")), None);
    assert_eq!(note().await, Value::Null);
    running.stop().await;
}

#[tokio::test]
async fn a_departure_is_counted_at_a_stop_and_where_its_annotation_is_refused() {
    let stage = Stage::shared().await;
    stage.create("full").await;
    let filler = "x".repeat((256 << 10) - 100);
    let ours = json!({"metadata": {"labels": {"team": "ours"}, "annotations": {"a": filler}}});
    stage.admin.patch(&stage.path, "full", &ours).await;
    let objects = stage.direct().await.with_label("team", "ours").cache().await.unwrap();
    let (log, metrics, stop) = (Log::default(), Metrics::new(), CancellationToken::new());
    let (noted, stopping) = (log.clone(), stop.clone());
    let reconciler = objects.reconcile(move |_, _| {
        noted.note("called");
        let stopping = stopping.clone();
        async move {
            stopping.cancelled().await;
            tokio::time::sleep(200.milliseconds()).await;
            Ok(Next::done())
        }
    });
    let reconciler = reconciler.finalizer("example.com/dns", |_, _| async { Ok(Next::done()) });
    let running =
        tokio::spawn(reconciler.metrics(&metrics).run_until(stop.clone().cancelled_owned()));
    log.take_at("called").await;
    stage.admin.patch(&stage.path, "full", &json!({"metadata": {"labels": null}})).await;
    objects.catch_up(testkit::PATIENCE).await.unwrap();
    stop.cancel();
    soon("the stop", running).await.unwrap().unwrap();
    let counted = "kube_vigil_reconcile_left_selector_total{controller=\"configmap\"} 1";
    assert!(metrics.render().contains(counted));
}

/// A kind with this schema for `status`, and with no namespace unless `is_namespaced`.
async fn install(stage: &Stage<'_>, group: &str, status: Value, is_namespaced: bool) -> ApiKind {
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"status": status}}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let scope = if is_namespaced { "Namespaced" } else { "Cluster" };
    let spec = json!({"group": group, "scope": scope, "names": {"kind": "Toy", "plural": "toys"}, "versions": [version]});
    stage
        .admin
        .install_crd(&json!({"metadata": {"name": format!("toys.{group}")}, "spec": spec}))
        .await;
    let new = if is_namespaced { ApiKind::namespaced } else { ApiKind::cluster_scoped };
    new(&format!("{group}/v1"), "Toy", "toys")
}

/// The context of a call for a new object of this kind.
async fn context(stage: &Stage<'_>, kind: ApiKind) -> kube_vigil::reconcile::Context {
    let objects =
        stage.client(stage.plane.addr()).await.dynamic(kind).in_namespace(&stage.namespace);
    objects.clone().named("a").create(&json!({})).await.unwrap();
    let (sender, mut contexts) = tokio::sync::mpsc::unbounded_channel();
    let _running = start(objects.cache().await.unwrap().reconcile(move |_, cx| {
        let _ = sender.send(cx);
        async { Ok(Next::done()) }
    }));
    soon("a call", contexts.recv()).await.unwrap()
}

#[tokio::test]
async fn a_condition_is_stored_or_its_error_names_the_schema() {
    let stage = Stage::shared().await;
    let pruning = install(&stage, "pruning.example.com", json!({"type": "object"}), true).await;
    let refused = context(&stage, pruning).await.set_condition("Ready", true, "Fine", "").await;
    assert_fails(refused, kube_vigil::ErrorKind::Api, "schema");

    let text = json!({"type": "string"});
    let condition =
        json!({"type": "object", "properties": {"type": text, "status": text, "reason": text}});
    let status = json!({"type": "object", "properties": {"conditions": {"type": "array", "items": condition}}});
    let lean = install(&stage, "lean.example.com", status, true).await;
    let cx = context(&stage, lean.clone()).await;
    cx.set_condition("Ready", true, "Fine", "").await.unwrap();
    let refused = cx.set_condition("Ready", false, "Broken", "why").await;
    assert_fails(refused, kube_vigil::ErrorKind::Api, "message");
    let stored = cx.client().dynamic(lean).in_namespace(&stage.namespace).named("a").get().await;
    let expected = json!([{"type": "Ready", "status": "True", "reason": "Fine"}]);
    assert_eq!(stored.unwrap()["status"]["conditions"], expected);
}

#[tokio::test]
async fn an_owner_that_would_not_work_is_refused() {
    let stage = Stage::shared().await;
    let cx = context(&stage, ApiKind::namespaced("v1", "ConfigMap", "configmaps")).await;
    assert_fails(cx.set_owner(&mut ClusterRole::default()), InvalidInput, "cluster-scoped");

    let global = install(&stage, "global.example.com", json!({"type": "object"}), false).await;
    let (toy, mut child) = (cx.client().dynamic(global).named("a"), json!({}));
    cx.set_owner(&mut child).unwrap();
    assert_fails(toy.create(&child).await, InvalidInput, "cluster-scoped");
    assert_fails(toy.apply(&child).await, InvalidInput, "cluster-scoped");
    toy.create(&json!({})).await.unwrap();
    assert_fails(toy.update(|toy| cx.set_owner(toy)).await, InvalidInput, "cluster-scoped");

    let mut namesake =
        json!({"apiVersion": "example.com/v1", "kind": "ConfigMap", "name": "a", "uid": "1"});
    let mut child = json!({"metadata": {"ownerReferences": [namesake]}});
    cx.set_owner(&mut child).unwrap();
    assert_eq!(child["metadata"]["ownerReferences"][0], namesake);
    namesake["controller"] = true.into();
    let mut child = json!({"metadata": {"ownerReferences": [namesake]}});
    assert_fails(cx.set_owner(&mut child), InvalidInput, "example.com/v1");
}
