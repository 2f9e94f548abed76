//! Kinds by their apiVersion, and applying manifests.

use kube_vigil::{ApiKind, ErrorKind, Manifest};
use serde_json::{Value, json};
use testkit::Reply;

use super::{Bench, assert_fails};

fn definition(group: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = [json!({"name": "v1", "served": true, "storage": true, "schema": schema})];
    let names = json!({"kind": kind, "plural": plural});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
    })
}

fn object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

fn manifests(objects: &[Value]) -> Vec<Manifest> {
    Manifest::parse("app.yaml", String::from_iter(objects.iter().map(|it| format!("---\n{it}\n"))))
        .unwrap()
}

#[tokio::test]
async fn a_kind_is_found_by_its_api_version() {
    let bench = Bench::new().await;
    let k8s = &bench.client;
    let found = k8s.resolve_kind("apps/v1", "Deployment").await.unwrap();
    assert_eq!(found, ApiKind::namespaced("apps/v1", "Deployment", "deployments"));
    assert_eq!(
        k8s.resolve_kind("v1", "Node").await.unwrap(),
        ApiKind::cluster_scoped("v1", "Node", "nodes")
    );
    for (api_version, kind, words) in [
        ("extensions/v1beta1", "Ingress", "it serves Ingress at networking.k8s.io/v1"),
        ("apps/v1", "deployment", "it serves Deployment at apps/v1"),
        ("apps/v1", "Scale", "does not serve the kind \"Scale\""),
    ] {
        assert_fails(k8s.resolve_kind(api_version, kind).await, ErrorKind::UnknownKind, words);
    }
    assert_fails(k8s.resolve_kind("a/../b", "X").await, ErrorKind::InvalidInput, "API version");
}

#[tokio::test]
async fn objects_in_the_worst_order_are_applied_and_a_new_kind_is_waited_for() {
    let bench = Bench::new().await;
    let (group, namespace) = ("order.example.com", format!("{}-new", bench.namespace));
    let mut pod = testkit::pod("web");
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    pod["spec"]["priorityClassName"] = json!(namespace);
    let mut class = object("scheduling.k8s.io/v1", "PriorityClass", &namespace);
    class["value"] = 7.into();
    let all = manifests(&[
        object(&format!("{group}/v1"), "Gear", "first"),
        pod,
        class,
        definition(group, "Gear", "gears"),
        object("v1", "Namespace", &namespace),
    ]);
    // A single server serves a new kind so soon that the wait would hardly be tested.
    let refusals = std::sync::atomic::AtomicUsize::new(0);
    bench.proxy.script(move |call| {
        let is_early = call.path.ends_with("/gears/first")
            && refusals.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < 2;
        async move {
            if is_early { Reply::text(404, "404 page not found") } else { call.forward().await }
        }
    });

    let apply = || bench.client.apply_manifests(&all).in_namespace(&namespace);
    let stored = apply().await.unwrap();
    let kinds = Vec::from_iter(stored.iter().map(|object| &object["kind"]));
    assert_eq!(kinds, ["Gear", "Pod", "PriorityClass", "CustomResourceDefinition", "Namespace"]);
    assert_eq!(stored[0]["metadata"]["namespace"], namespace);
    assert_eq!(stored[1]["spec"]["priority"], 7);
    assert_eq!(apply().await.unwrap()[0], stored[0]);
}

#[tokio::test]
async fn a_mistake_in_any_manifest_is_found_before_the_first_write() {
    let bench = Bench::new().await;
    let (first, mut elsewhere) = (object("v1", "ConfigMap", "a"), object("v1", "Secret", "s"));
    elsewhere["metadata"]["namespace"] = "elsewhere".into();
    let mut again = first.clone();
    again["metadata"]["namespace"] = json!(bench.namespace);
    for (second, kind, words) in [
        (
            object("none.example.com/v1", "Gear", "g"),
            ErrorKind::UnknownKind,
            "Gear \"g\" in app.yaml, document 2 (line 4)",
        ),
        (again, ErrorKind::InvalidInput, "it is in app.yaml, document 1 (line 2) too"),
        (elsewhere, ErrorKind::InvalidInput, "elsewhere"),
        (object("v1", "Secret", "a/b"), ErrorKind::InvalidInput, "invalid name"),
    ] {
        let apply = bench.client.apply_manifests(&manifests(&[first.clone(), second]));
        assert_fails(apply.in_namespace(&bench.namespace).await, kind, words);
    }
    assert!(bench.configmaps().list().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_refusal_names_the_manifest_and_how_far_the_apply_came() {
    let bench = Bench::new().await;
    let apply = |objects: &[Value]| {
        bench.client.apply_manifests(&manifests(objects)).in_namespace(&bench.namespace)
    };
    let mut misspelt = object("v1", "ConfigMap", "b");
    misspelt["dtaa"] = json!({"k": "v"});
    let outcome = apply(&[object("v1", "ConfigMap", "a"), misspelt]).await;
    assert_fails(outcome.clone(), ErrorKind::Api, "document 2 (line 4), after 1 of 2 objects");
    assert_fails(outcome, ErrorKind::Api, "dtaa");

    let mut secret = object("v1", "Secret", "s");
    secret["stringData"] = json!({"pin": 31415926});
    let refusal = apply(&[secret]).await.unwrap_err().to_string();
    assert!(refusal.contains("pin: expected string") && !refusal.contains("31415926"), "{refusal}");

    let group = "clash.example.com";
    bench.admin.install_crd(&definition(group, "Gear", "gears")).await;
    let clash = [definition(group, "Gear", "cogs"), object(&format!("{group}/v1"), "Gear", "g")];
    assert_fails(apply(&clash).await, ErrorKind::UnknownKind, "already in use");

    let homeless = manifests(&[definition(group, "Gear", "gears"), clash[1].clone()]);
    let outcome = bench.client.apply_manifests(&homeless).in_namespace("missing").force().await;
    assert_fails(outcome, ErrorKind::Api, "namespaces \"missing\" not found");
}

#[tokio::test]
async fn an_exported_object_is_applied_again_after_its_deletion() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let mut exported = manifests(&[bench.admin.get(&bench.path("configmaps")).await]);
    exported[0].object_mut()["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    bench.admin.touch(&bench.path("configmaps"), "a").await;
    bench.admin.delete(&bench.path("configmaps"), "a").await;
    let stored = bench.client.apply_manifests(&exported).await.unwrap();
    assert!(stored[0]["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(stored[0]["data"], exported[0].object()["data"]);
    assert_eq!(stored[0]["metadata"]["namespace"], bench.namespace);
}
