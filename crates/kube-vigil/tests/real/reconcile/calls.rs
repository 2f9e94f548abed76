//! What sets a call off, how it ends, and its helpers.

use std::future::pending;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_vigil::{
    ApiKind, DurationExt, ErrorKind, ObjectKey, Patch,
    reconcile::{self, Failure, Next},
};
use serde_json::{Value, json};
use testkit::{configmap, eventually, path, soon};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Log, start};
use crate::{fluent::assert_fails, stage::Stage};

#[tokio::test]
async fn children_mappers_and_outside_keys_set_off_just_their_objects() {
    let stage = Stage::shared().await;
    let (k8s, secrets_path) =
        (stage.client(stage.plane.addr()).await, path("secrets", &stage.namespace));
    let owner = stage.create("owner").await;
    stage.create("user").await;
    stage.create("other").await;
    let objects = k8s.kind::<ConfigMap>().in_namespace(&stage.namespace).cache().await.unwrap();
    let secrets = k8s.kind::<Secret>().in_namespace(&stage.namespace).cache().await.unwrap();
    let (log, (trigger, mut keys)) = (Log::default(), mpsc::unbounded_channel());
    let reconciler = log
        .reconciler(&objects)
        .concurrency(1)
        .owns(&secrets)
        .watches(&secrets, |secret| Some(ObjectKey::new(secret.namespace()?, secret.label("for")?)))
        .triggers(futures_util::stream::poll_fn(move |cx| keys.poll_recv(cx)));
    let running = start(reconciler);
    eventually("the first calls", async || log.lines().len() == 3).await;
    log.take_at("user=1").await;

    let reference = |api_version, name| json!({"apiVersion": api_version, "kind": "ConfigMap", "name": name, "uid": owner["metadata"]["uid"]});
    let stranger = json!({"metadata": {"name": "stranger", "ownerReferences": [reference("example.com/v1", "other")]}});
    stage.admin.create(&secrets_path, &stranger).await;
    let child =
        json!({"metadata": {"name": "child", "ownerReferences": [reference("v1", "owner")]}});
    stage.admin.create(&secrets_path, &child).await;
    assert_eq!(log.take_at("owner=1").await, ["owner=1"]);
    stage.admin.delete(&secrets_path, "child").await;
    assert_eq!(log.take_at("owner=1").await, ["owner=1"]);

    let label = |name| json!({"metadata": {"labels": {"for": name}}});
    stage.admin.patch(&secrets_path, "stranger", &label("user")).await;
    assert_eq!(log.take_at("user=1").await, ["user=1"]);
    // The object that no longer uses it must hear of that too.
    stage.admin.patch(&secrets_path, "stranger", &label("other")).await;
    assert_eq!(log.take_at("user=1").await, ["other=1", "user=1"]);

    for name in ["missing", "owner"] {
        trigger.send(ObjectKey::new(&stage.namespace, name)).unwrap();
    }
    assert_eq!(log.take_at("owner=1").await, ["owner=1"]);
    running.stop().await;
}

#[tokio::test]
async fn metadata_reads_alike_in_both_formats() {
    let stage = Stage::shared().await;
    let owner = stage.create("owner").await;
    let metadata = json!({
        "name": "child", "annotations": {"note": "a \"b\"\n"}, "finalizers": ["example.com/keep"],
        "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"], "controller": true}],
    });
    stage.admin.create(&stage.path, &json!({"metadata": metadata})).await;
    stage.delete("child").await;
    for builder in [kube_vigil::Client::builder(), kube_vigil::Client::builder().json_only()] {
        let k8s = builder.kubeconfig(stage.plane.kubeconfig()).build().await.unwrap();
        let query = k8s.kind::<ConfigMap>().in_namespace(&stage.namespace);
        for query in [query.clone(), query.metadata_only()] {
            let cache = query.cache().await.unwrap();
            let [owner, child] = ["owner", "child"]
                .map(|name| cache.find(&ObjectKey::new(&stage.namespace, name)).unwrap().unwrap());
            assert_eq!(child.key().to_string(), format!("{}/child", stage.namespace));
            assert_eq!(json!(child.annotations()), metadata["annotations"]);
            assert_eq!(child.finalizers(), ["example.com/keep"]);
            assert!(
                child.is_being_deleted()
                    && child.is_owned_by(&owner)
                    && child.owners()[0].controller
            );
            assert!(!owner.is_being_deleted() && !owner.is_owned_by(&child));
            assert!(owner.annotations().is_empty() && owner.generation().is_none());
            assert!(
                reconcile::generation_changed(&owner, &owner)
                    && reconcile::annotations_changed(&owner, &child)
            );
        }
    }
}

#[tokio::test]
async fn a_finalizer_and_a_condition_work_under_a_predicate() {
    let stage = Stage::shared().await;
    let group = format!("{}.example.com", stage.namespace);
    stage.admin.install_kind(&group, "Site").await;
    let sites_path = format!("/apis/{group}/v1/namespaces/{}/sites", stage.namespace);
    let k8s = stage.client(stage.plane.addr()).await;
    let query = k8s.dynamic(ApiKind::namespaced(&format!("{group}/v1"), "Site", "sites"));

    // A cache of metadata has no conditions to go by, and must not wipe out the others'.
    for query in [query.clone(), query.metadata_only()] {
        let metadata = json!({"name": "a", "finalizers": ["example.com/theirs"]});
        let site =
            json!({"apiVersion": format!("{group}/v1"), "kind": "Site", "metadata": metadata});
        stage.admin.create(&sites_path, &site).await;
        stage
            .admin
            .set_status(&sites_path, "a", &json!({"conditions": [{"type": "Theirs"}]}))
            .await;
        let (sites, log, may_finish) =
            (query.cache().await.unwrap(), Log::default(), CancellationToken::new());
        let (calls, cleanups, finish) = (log.clone(), log.clone(), may_finish.clone());
        let own = query.clone().in_namespace(&stage.namespace).named("a");
        let reconciler = sites
            .reconcile(move |site, cx| {
                let (log, own) = (calls.clone(), own.clone());
                async move {
                    cx.set_condition("Ready", None, "Working", "").await?;
                    cx.set_condition("Ready", true, "Done", "all is well").await?;
                    // After a write of its own, the call must not go by the state that it was given.
                    let wipe =
                        Patch::json(json!([{"op": "remove", "path": "/status/conditions/1"}]));
                    own.patch_status(wipe).await?;
                    cx.set_condition("Ready", true, "Done", "all is well").await?;
                    log.note(format!(
                        "{} with {}",
                        site.generation().unwrap(),
                        site.finalizers().len()
                    ));
                    Ok(Next::done())
                }
            })
            .when(reconcile::generation_changed)
            .when(reconcile::labels_changed)
            .finalizer("example.com/ours", move |_, _| {
                cleanups.note("cleanup");
                let next = if finish.is_cancelled() {
                    Next::done()
                } else {
                    Next::after(20.milliseconds())
                };
                async move { Ok(next) }
            });
        let running = start(reconciler);
        assert_eq!(log.take_at("1 with 2").await, ["1 with 2"]);
        stage.admin.touch(&sites_path, "a").await;
        stage.admin.patch(&sites_path, "a", &json!({"spec": {"size": 2}})).await;
        assert_eq!(log.take_at("2 with 2").await, ["2 with 2"]);
        let stored = async || stage.admin.get(&format!("{sites_path}/a")).await;
        let mut conditions = stored().await["status"]["conditions"].take();
        assert!(conditions[1]["lastTransitionTime"].take().is_string());
        let ready = json!({
            "type": "Ready", "status": "True", "reason": "Done", "message": "all is well",
            "observedGeneration": 2, "lastTransitionTime": null,
        });
        assert_eq!(conditions, json!([{"type": "Theirs"}, ready]));

        stage.admin.delete(&sites_path, "a").await;
        eventually("a second cleanup", async || log.lines().len() > 1).await;
        assert_eq!(stored().await["metadata"]["finalizers"].as_array().unwrap().len(), 2);
        may_finish.cancel();
        eventually("our finalizer to go", async || {
            stored().await["metadata"]["finalizers"] == metadata["finalizers"]
        })
        .await;
        running.stop().await;
        assert!(log.lines().iter().all(|line| line == "cleanup"));
        stage
            .admin
            .patch(&sites_path, "a", &json!({"metadata": {"finalizers": Value::Null}}))
            .await;
    }
}

#[cfg(feature = "admin")]
#[tokio::test]
async fn failures_are_retried_unless_terminal_and_all_are_counted() {
    use prometheus_client::{metrics::counter::Counter, registry::Registry};

    let stage = Stage::shared().await;
    for name in ["errs", "hangs", "panics", "invalid", "no-status"] {
        stage.create(name).await;
    }
    let (objects, log) = (stage.direct().await.cache().await.unwrap(), Log::default());
    let calls = log.clone();
    let reconciler = objects.reconcile(move |object, cx| {
        let log = calls.clone();
        async move {
            match (object.name(), cx.failures()) {
                ("invalid", _) if super::value(&object) == "1" => {
                    return Err(Failure::terminal("bad spec"));
                }
                ("errs", 0..2) => Err(std::io::Error::other("not yet"))?,
                ("hangs", 0) => pending().await,
                ("panics", 0) => panic!("on purpose"),
                ("no-status", _) => {
                    let refused = cx.set_condition("Ready", true, "Done", "").await;
                    assert_fails(refused, ErrorKind::InvalidInput, "has no status subresource");
                }
                _ => {}
            }
            log.note(format!("{} after {}", object.name(), cx.failures()));
            Ok(Next::done())
        }
    });
    let (admin, mut theirs) = (kube_vigil::admin::Admin::new(), Registry::default());
    theirs.register("pages_served", "Theirs.", Counter::<u64>::default());
    admin.serve_registry(theirs);
    let address = admin.listen(([127, 0, 0, 1], 0).into()).await.unwrap();
    assert_eq!(super::fetch(address, "/readyz").await, (503, "starting\n".into()));
    let running = start(reconciler.timeout(3.seconds()).admin(&admin));
    assert_eq!(
        log.take_at("hangs after 1").await,
        ["errs after 2", "hangs after 1", "no-status after 0", "panics after 1"]
    );
    stage.admin.patch(&stage.path, "invalid", &configmap("invalid", "2")).await;
    log.take_at("invalid after 0").await;
    assert_eq!(super::fetch(address, "/readyz").await.0, 200);
    running.stop().await;

    let (_, served) = super::fetch(address, "/metrics").await;
    let (mut joined, mut registry) = (String::new(), Registry::default());
    registry.register_collector(Box::new(admin.metrics()));
    prometheus_client::encoding::text::encode(&mut joined, &registry).unwrap();
    for line in [
        r#"controller_runtime_reconcile_total{controller="configmap",result="success"} 5"#,
        r#"controller_runtime_reconcile_errors_total{controller="configmap"} 5"#,
        r#"controller_runtime_terminal_reconcile_errors_total{controller="configmap"} 1"#,
        r#"controller_runtime_reconcile_panics_total{controller="configmap"} 1"#,
        r#"controller_runtime_reconcile_timeouts_total{controller="configmap"} 1"#,
        r#"controller_runtime_reconcile_time_seconds_bucket{le="+Inf",controller="configmap"} 10"#,
        r#"workqueue_retries_total{controller="configmap",name="configmap"} 4"#,
    ] {
        assert!(
            [&served, &joined].iter().all(|text| text.lines().any(|it| it == line)),
            "{line}\n{served}"
        );
    }
    let requests =
        format!("rest_client_requests_total{{code=\"200\",host=\"{}\",", stage.plane.addr());
    assert!(served.contains(&requests), "{served}");
    assert_eq!(served.contains("\nprocess_cpu_seconds_total "), cfg!(target_os = "linux"));
    assert!(
        served.contains("kube_vigil_stale{") && served.ends_with("pages_served_total 0\n# EOF\n")
    );
    assert_eq!(super::fetch(address, "/readyz").await, (503, "configmap: stopping\n".into()));
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn a_finalizer_that_the_cache_hides_is_a_failure() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let objects =
        stage.direct().await.cache().transform(|it| it.metadata.finalizers = None).await.unwrap();
    let (log, metrics) = (Log::default(), kube_vigil::metrics::Metrics::new());
    let reconciler =
        log.reconciler(&objects).finalizer("example.com/ours", async |_, _| Ok(Next::done()));
    let running = start(reconciler.metrics(&metrics));
    let failing = r#"kube_vigil_reconcile_failing{controller="configmap"} 1"#;
    eventually("a failure", async || metrics.render().contains(failing)).await;
    running.stop().await;
    assert!(metrics.render().contains("result=\"success\"} 1\n") && log.lines().is_empty());
}

#[tokio::test]
async fn a_stop_lets_calls_finish_and_dropping_does_not() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let objects = stage.direct().await.cache().await.unwrap();
    for is_dropped in [false, true] {
        let (log, finish, ended) =
            (Log::default(), CancellationToken::new(), CancellationToken::new());
        let shared = (log.clone(), finish.clone(), ended.clone());
        let running = start(objects.reconcile(move |_, _| {
            let (log, finish, ended) = shared.clone();
            async move {
                let _ends = ended.drop_guard();
                log.note("began");
                finish.cancelled().await;
                log.note("finished");
                Ok(Next::after(0.seconds()))
            }
        }));
        log.take_at("began").await;
        if is_dropped {
            running.task.abort();
        } else {
            running.stop.cancel();
            stage.touch("one").await;
            finish.cancel();
            running.ended().await.unwrap();
        }
        soon("the call's end", ended.cancelled()).await;
        assert_eq!(log.lines(), if is_dropped { vec![] } else { vec!["finished"] });
    }
}

#[tokio::test]
async fn misuse_and_a_closed_cache_are_errors() {
    let stage = Stage::shared().await;
    let (objects, log) = (stage.direct().await.cache().await.unwrap(), Log::default());
    let new = || log.reconciler(&objects);
    let short = kube_vigil::lease::LeaseSettings::named("a").duration(1.seconds());
    for (reconciler, cause) in [
        (new().concurrency(0), "concurrency"),
        (new().sharded("a", 0), "1 to 256 shards"),
        (new().leader_elect("../a"), "invalid name"),
        (new().leader_elect(short), "whole seconds"),
        (new().leader_elect("a").alongside(new().sharded("b", 2)), "one leader_elect"),
    ] {
        assert_fails(start(reconciler).ended().await, ErrorKind::InvalidInput, cause);
    }
    let read = stage.direct().await.cache().await.unwrap();
    let running = start(new().reads(&read));
    read.close();
    assert_fails(running.ended().await, ErrorKind::Closed, "closed");
}
