//! The cluster in memory answers as a real server does: one script runs on both.

use kube_vigil::{ApiKind, Client, DurationExt, Event, Patch, Query, Result, testing::Cluster};
use serde_json::{Value, json};
use testkit::soon;

use crate::stage::Stage;

const GROUP: &str = "in-memory.example.com";

#[tokio::test]
async fn writes_and_their_events_are_those_of_a_real_server() {
    let stage = Stage::shared().await;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let scale =
        json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
    let subresources = json!({"status": {}, "scale": scale});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": subresources});
    let names = json!({"kind": "Toy", "plural": "toys"});
    let spec =
        json!({"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]});
    stage
        .admin
        .install_crd(&json!({"metadata": {"name": format!("toys.{GROUP}")}, "spec": spec}))
        .await;
    let real = script(stage.client(stage.plane.addr()).await, stage.namespace.clone()).await;

    let imitated = tokio::task::spawn_blocking(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            script(Cluster::start().await.unwrap().client(), stage.namespace).await
        })
    });
    let imitated = imitated.await.unwrap();
    for (imitated, real) in imitated.iter().zip(&real) {
        assert_eq!(imitated, real);
    }
    assert_eq!(imitated.len(), real.len());
}

/// What each step answered, and then what a watch with a selector saw.
async fn script(client: Client, namespace: String) -> Vec<String> {
    let kind = ApiKind::namespaced(&format!("{GROUP}/v1"), "Toy", "toys");
    let toys = client.dynamic(kind).in_namespace(&namespace);
    let mut watch = toys.clone().with_label("size", "big").watch();
    assert!(matches!(soon("the sync", watch.next()).await, Some(Ok(Event::Synced))));
    let (a, b) = (toys.clone().named("a"), toys.clone().named("b"));
    let mut log = Vec::new();
    let mut note = |step: &str, outcome: Result<Value>| {
        let outcome = outcome
            .map(essence)
            .map_err(|error| error.status().map(|it| (it.code, it.reason.clone())));
        log.push(format!("{step}: {outcome:?}"));
    };

    let toy = json!({"metadata": {"labels": {"size": "big"}}, "spec": {"replicas": 1}});
    note("create a status", a.create(&json!({"status": {"x": 1}})).await);
    note("dry create", a.clone().dry_run().create(&toy).await);
    note("get none", a.get().await);
    note("patch none", a.patch(Patch::merge(json!({}))).await);
    let created = a.create(&toy).await.unwrap();
    note("create", Ok(created.clone()));
    note("create again", a.create(&toy).await);
    note("patch both", a.patch(Patch::merge(json!({"spec": {"y": 2}, "status": {"x": 2}}))).await);
    note("patch", a.patch(Patch::merge(json!({"spec": {"y": [1]}}))).await);
    note("patch nothing", a.patch(Patch::merge(json!({"spec": {"y": [1]}}))).await);
    note("label", a.patch(Patch::merge(json!({"metadata": {"labels": {"k": "v"}}}))).await);
    note(
        "status and spec",
        a.patch_status(Patch::merge(json!({"spec": {"y": 0}, "status": {"x": 3}}))).await,
    );
    note("status", a.patch_status(Patch::merge(json!({"status": {"x": 3}}))).await);
    note("old replace", a.replace(&created).await);
    note("blind replace", a.replace(&toy).await);
    note("create a copy", b.create(&json!({"metadata": {"resourceVersion": "7"}})).await);
    note("apply to a gone one", b.apply(&json!({"metadata": {"uid": "gone"}})).await);
    note("strategic", a.patch(Patch::strategic(json!({"spec": {"y": 1}}))).await);
    note("update", a.update(|toy| toy["spec"]["z"] = true.into()).await);
    note("update status", a.update_status(|toy| toy["status"]["x"] = 4.into()).await);
    note("json patch", a.patch(Patch::json(json!([{"op": "remove", "path": "/spec/y"}]))).await);
    note(
        "bad json patch",
        a.patch(Patch::json(json!([{"op": "remove", "path": "/spec/y"}]))).await,
    );
    note("scale", a.scale(5).await.map(|()| Value::Null));
    note("metadata", a.clone().metadata_only().get().await);
    note("leave", a.patch(Patch::merge(json!({"metadata": {"labels": {"size": "small"}}}))).await);
    note("enter", a.patch(Patch::merge(json!({"metadata": {"labels": {"size": "big"}}}))).await);

    let (ours, theirs) = (b.clone().field_manager("ours"), b.clone().field_manager("theirs"));
    let labelled = |labels, spec| json!({"metadata": {"labels": labels}, "spec": spec});
    note("apply status to none", ours.apply(&json!({"status": {}})).on_status().await);
    note(
        "apply",
        ours.apply(&labelled(json!({"size": "big", "old": "1"}), json!({"p": 1, "q": 2}))).await,
    );
    note(
        "apply beside",
        theirs.apply(&labelled(json!({"theirs": "1"}), json!({"q": 2, "r": 3}))).await,
    );
    note("take over", b.patch(Patch::merge(json!({"metadata": {"labels": {"old": "2"}}}))).await);
    note("apply less", ours.apply(&labelled(json!({"size": "big"}), json!({"s": 4}))).await);
    note("apply status", ours.apply(&json!({"status": {"x": 1}})).on_status().await);
    note("by name", names(toys.clone().with_field_not("metadata.name", "a")).await);
    note("by label", names(toys.clone().without_label("theirs")).await);

    a.add_finalizer("example.com/hold").await.unwrap();
    let deleted = |outcome: Result<_>| outcome.map(|it| format!("{it:?}").into());
    note("delete another", deleted(a.delete().if_uid("another").await));
    note("delete", deleted(a.delete().await));
    note("held", a.get().await);
    note("late finalizer", a.add_finalizer("example.com/late").await.map(|_| Value::Null));
    note("delete again", deleted(a.delete().await));
    a.remove_finalizer("example.com/hold").await.unwrap();
    note("released", deleted(a.delete().await));
    toys.clone().with_label("size", "big").delete_collection().await.unwrap();
    note("left", names(toys).await);

    watch.monitor().catch_up(20.seconds()).await.unwrap();
    while let Some(event) = watch.next_ready() {
        let event = event.unwrap();
        let verb = format!("{event:?}");
        note(verb.split('(').next().unwrap(), event.object().unwrap().decode());
    }
    log
}

async fn names(query: Query<Value>) -> Result<Value> {
    Ok(query.list().await?.iter().map(|toy| toy.name()).collect())
}

/// Leaves out what differs from run to run, and the managed fields, which are not imitated.
fn essence(mut object: Value) -> Value {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("managedFields");
        metadata.remove("resourceVersion");
        for field in ["uid", "creationTimestamp", "deletionTimestamp"] {
            metadata.entry(field).and_modify(|value| *value = "set".into());
        }
    }
    object.sort_all_objects();
    object
}
