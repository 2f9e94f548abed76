//! Names resolve as they do in kubectl.

use kube_vigil::{ApiKind, ErrorKind};
use serde_json::json;
use testkit::{ControlPlane, Proxy, Reply, eventually};

use super::{Bench, assert_fails, connect};

#[tokio::test]
async fn every_form_of_a_name() {
    let bench = Bench::new().await;
    bench.admin.install_kind("names.example.com", "Sprocket").await;
    let deployment = ApiKind::namespaced("apps/v1", "Deployment", "deployments");
    for (names, expected) in [
        ("pods pod po Pod PODS pods.v1.", ApiKind::namespaced("v1", "Pod", "pods")),
        ("events ev", ApiKind::namespaced("v1", "Event", "events")),
        ("events.events.k8s.io", ApiKind::namespaced("events.k8s.io/v1", "Event", "events")),
        ("deploy deploy.apps deployments.v1.apps Deployment.apps", deployment),
        (
            "hpa",
            ApiKind::namespaced(
                "autoscaling/v2",
                "HorizontalPodAutoscaler",
                "horizontalpodautoscalers",
            ),
        ),
        (
            "hpa.v1.autoscaling",
            ApiKind::namespaced(
                "autoscaling/v1",
                "HorizontalPodAutoscaler",
                "horizontalpodautoscalers",
            ),
        ),
        (
            "sc storageclass.storage",
            ApiKind::cluster_scoped("storage.k8s.io/v1", "StorageClass", "storageclasses"),
        ),
        (
            "sprocket sprockets.v1.names.example.com",
            ApiKind::namespaced("names.example.com/v1", "Sprocket", "sprockets"),
        ),
    ] {
        for name in names.split(' ') {
            assert_eq!(bench.client.resolve(name).await.unwrap(), expected, "{name}");
        }
    }
    assert_fails(
        bench.client.resolve("deploymnets").await,
        ErrorKind::UnknownKind,
        "deployments.apps?",
    );
    assert_fails(
        bench.client.resolve("pods.apps").await,
        ErrorKind::UnknownKind,
        "did you mean pods?",
    );
    assert_fails(bench.client.resolve("all").await, ErrorKind::InvalidInput, "category");
}

#[tokio::test]
async fn few_requests() {
    let bench = Bench::new().await;
    bench.client.resolve_all(["pod", "secrets", "Node"]).await.unwrap();
    assert_eq!(bench.proxy.requests().len(), 1);

    let kinds = bench.client.resolve_all(["jobs", "all", "po"]).await.unwrap();
    let plurals = Vec::from_iter(kinds.iter().map(ApiKind::plural));
    assert_eq!(plurals[..2], ["jobs", "pods"]);
    for once in ["jobs", "pods", "deployments", "horizontalpodautoscalers"] {
        assert_eq!(plurals.iter().filter(|plural| **plural == once).count(), 1, "{plurals:?}");
    }
    let aggregated = bench.admin.minor_version().await >= 27;
    let paths = Vec::from_iter(bench.proxy.requests().into_iter().map(|request| request.path));
    assert_eq!(paths.len() == 3, aggregated, "{paths:?}");
}

#[tokio::test]
async fn a_broken_aggregated_api_blocks_no_other_kind() {
    let plane = ControlPlane::private(&[]).await;
    let (admin, proxy) = (plane.admin(), Proxy::start(&plane));
    admin.install_kind("last.example.com", "Cog").await;
    // Its service does not exist, so the server has nothing to dial.
    let broken = json!({"metadata": {"name": "v1.broken.example.com"}, "spec": {
        "group": "broken.example.com", "version": "v1", "groupPriorityMinimum": 19000, "versionPriority": 1,
        "service": {"namespace": "default", "name": "none"}}});
    admin.create("/apis/apiregistration.k8s.io/v1/apiservices", &broken).await;
    let client = connect(&plane.kubeconfig_for(proxy.addr())).await;

    for aggregated in [true, false] {
        proxy.script(move |mut call| async move {
            if !aggregated {
                call.headers.remove("accept");
            }
            call.forward().await
        });
        eventually("the API to be listed as unavailable", async || {
            let error = client.resolve("things.broken.example.com").await.unwrap_err();
            error.status().is_some_and(|status| status.code == 503)
        })
        .await;
        assert_eq!(client.resolve_all(["cog", "deploy"]).await.unwrap().len(), 2);
        assert_fails(
            client.resolve("things").await,
            ErrorKind::UnknownKind,
            "broken.example.com/v1",
        );
    }
}

#[tokio::test]
async fn what_is_not_an_api_server_is_not_an_unknown_kind() {
    let bench = Bench::new().await;
    for body in ["<html>Sign in</html>", "{}"] {
        bench.proxy.script(move |_| async move { Reply::new(200, body) });
        assert_fails(bench.client.resolve("pods").await, ErrorKind::BadData, "discovery document");
    }
}
