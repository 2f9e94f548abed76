//! Filters select what they say, and misuse sends nothing.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Node},
    rbac::v1::Role,
};
use kube_vigil::{Deletion, ErrorKind, Patch};
use serde_json::json;

use super::{Bench, assert_fails};

#[tokio::test]
async fn labels_and_fields_select_on_the_server() {
    let bench = Bench::new().await;
    for (name, labels) in [
        ("a", json!({"x.io/k": "1"})),
        ("b", json!({"x.io/k": "2"})),
        ("c", json!({"x.io/k": ""})),
        ("d", json!({})),
    ] {
        let object = json!({"metadata": {"name": name, "labels": labels}});
        bench.admin.create(&bench.path("configmaps"), &object).await;
    }
    let all = || bench.configmaps();
    let key = "x.io/k";
    for (query, expected) in [
        (all().with_label(key, "1"), "a"),
        (all().with_label(key, ""), "c"),
        (all().with_label_not(key, "1"), "bcd"),
        (all().with_label_exists(key), "abc"),
        (all().without_label(key), "d"),
        (all().with_label_in(key, ["", "2"]), "bc"),
        (all().with_label_not_in(key, ["1", "2"]), "cd"),
        (all().with_label_selector("x.io/k, x.io/k notin (1,)"), "b"),
        (all().with_label_selector("x.io/k>1"), "b"),
        (all().with_field("metadata.name", "b"), "b"),
        (all().with_field_not("metadata.name", r"a,metadata.name=b\"), "abcd"),
        (all().with_field_selector("metadata.name!=a,metadata.name!=b"), "cd"),
        (all().named("a").with_label(key, "2"), ""),
        (bench.client.kind().with_field("metadata.namespace", &bench.namespace), "abcd"),
    ] {
        let names: String =
            query.list().await.unwrap().iter().map(|object| object.name()).collect();
        assert_eq!(names, expected, "{query:?}");
    }
}

#[tokio::test]
async fn an_odd_name_stays_a_name() {
    let bench = Bench::new().await;
    let name = "a b?dryRun=All&c#d,e=f:é";
    let role = bench.client.kind::<Role>().in_namespace(&bench.namespace).named(name);
    role.create(&Role::default()).await.unwrap();
    assert_eq!(role.get().await.unwrap().metadata.name.unwrap(), name);
    assert_eq!(role.list().await.unwrap()[0].name(), name);
    assert_eq!(role.delete().await.unwrap(), Deletion::Removed);
}

#[tokio::test]
async fn misuse_is_named_and_nothing_is_sent() {
    let bench = Bench::new().await;
    let (all, anywhere) = (|| bench.configmaps(), || bench.client.kind::<ConfigMap>());
    let elsewhere = json!({"metadata": {"name": "a", "namespace": "elsewhere"}});
    for (result, words) in [
        (all().in_namespace("other").list().await.map(drop), "two namespaces"),
        (all().named("a").named("b").get().await.map(drop), "two names"),
        (bench.client.kind::<Node>().in_namespace("a").list().await.map(drop), "cluster-scoped"),
        (anywhere().in_namespace("").list().await.map(drop), "invalid namespace"),
        (all().named("../secrets/a").get().await.map(drop), "invalid name"),
        (all().named("").delete_collection().await, "invalid name"),
        (all().with_label("a", "b,c").delete_collection().await, "invalid value"),
        (all().delete().await.map(drop), "needs a name"),
        (anywhere().named("a").get().await.map(drop), "in_namespace"),
        (anywhere().delete_collection().await, "in_namespace"),
        (all().named("a").with_label("a", "b").delete().await.map(drop), "takes no selector"),
        (all().apply(&elsewhere).await.map(drop), "\"elsewhere\""),
        (all().named("a").apply(&json!({"kind": "Secret"})).await.map(drop), "\"Secret\""),
        (all().named("a").apply(&json!([1])).await.map(drop), "JSON object"),
        (all().named("a").apply(&json!({"metadata": 1})).await.map(drop), "JSON object"),
        (all().named("a").patch(Patch::json(json!({}))).await.map(drop), "list of operations"),
        (all().named("a").evict().await, "only pods"),
        (all().named("a").proxy("/").await.map(drop), "pod, service or node"),
        (all().page_size(0).list_stream().next().await.unwrap().map(drop), "page size"),
        (bench.client.raw("https://127.0.0.1:1/").await.map(drop), "no host"),
        (bench.client.raw("/version").header("a", "b\r\nc: d").await.map(drop), "header a"),
    ] {
        assert_fails(result, ErrorKind::InvalidInput, words);
    }
    assert_eq!(bench.proxy.requests().len(), 0);
}
