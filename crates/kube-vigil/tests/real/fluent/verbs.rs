//! Every verb on a typed, a custom and a run-time kind.

use std::fmt::Debug;

use futures_util::{TryStreamExt, future};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Namespace, Secret},
};
use kube::{CustomResource, CustomResourceExt};
use kube_vigil::{ApiKind, Deletion, ErrorKind, Kind, Patch, Propagation, Query};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Bench, assert_fails};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "verbs.example.com",
    version = "v1",
    kind = "Pool",
    namespaced,
    status = "PoolStatus"
)]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"))]
struct PoolSpec {
    replicas: i32,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct PoolStatus {
    replicas: i32,
}

#[tokio::test]
async fn typed_kind() {
    let bench = Bench::new().await;
    let deployments = bench.client.kind::<Deployment>().in_namespace(&bench.namespace);
    every_verb(&bench, deployments.clone(), deployment_spec()).await;

    deployments.create(&object("s", &deployment_spec())).await.unwrap();
    let sidecar =
        json!({"spec": {"template": {"spec": {"containers": [{"name": "b", "image": "b"}]}}}});
    let patched = deployments.named("s").patch(Patch::strategic(sidecar)).await.unwrap();
    assert_eq!(json!(patched)["spec"]["template"]["spec"]["containers"][1]["name"], "a");
}

#[tokio::test]
async fn custom_kind() {
    let bench = Bench::new().await;
    bench.admin.install_crd(&json!(Pool::crd())).await;
    every_verb(
        &bench,
        bench.client.kind::<Pool>().in_namespace(&bench.namespace),
        json!({"replicas": 1}),
    )
    .await;
}

#[tokio::test]
async fn run_time_kind() {
    let bench = Bench::new().await;
    let kind = bench.client.resolve("rs").await.unwrap();
    every_verb(
        &bench,
        bench.client.dynamic(kind).in_namespace(&bench.namespace),
        deployment_spec(),
    )
    .await;
}

async fn every_verb<K>(bench: &Bench, all: Query<K>, spec: Value)
where
    K: Serialize + DeserializeOwned + Debug + 'static,
{
    let (kind, namespace) = (all.api_kind(), &bench.namespace);
    let path = format!("/apis/{}/namespaces/{namespace}/{}", kind.api_version(), kind.plural());
    let stored = async |pointer: &str| {
        bench.admin.get(&format!("{path}/a")).await.pointer(pointer).cloned().unwrap_or_default()
    };
    let a = all.clone().named("a");

    assert!(a.get().await.unwrap_err().is_not_found());
    assert!(a.get_optional().await.unwrap().is_none());
    let created = all.create(&object("a", &spec)).await.unwrap();
    assert!(all.create(&object("a", &spec)).await.unwrap_err().is_already_exists());
    assert_eq!(json!(a.get().await.unwrap())["metadata"]["uid"], stored("/metadata/uid").await);

    let replaced =
        a.replace(&edited(&created, |o| o["spec"]["replicas"] = json!(2))).await.unwrap();
    assert_eq!(stored("/spec/replicas").await, 2);
    assert!(a.replace(&created).await.unwrap_err().is_conflict());

    a.patch(Patch::merge(json!({"spec": {"replicas": 3}}))).await.unwrap();
    let operations = json!([
        {"op": "test", "path": "/spec/replicas", "value": 3},
        {"op": "replace", "path": "/spec/replicas", "value": 4},
    ]);
    a.patch(Patch::json(operations)).await.unwrap();
    assert_eq!(stored("/spec/replicas").await, 4);
    a.patch_status(Patch::merge(json!({"status": {"replicas": 4}}))).await.unwrap();
    assert_eq!(stored("/status/replicas").await, 4);

    let (other, six) = (a.clone().field_manager("other"), json!({"spec": {"replicas": 6}}));
    assert!(other.apply(&six).await.unwrap_err().is_conflict());
    other.apply(&six).force().await.unwrap();
    other.apply(&json!({"status": {"replicas": 6}})).on_status().force().await.unwrap();
    assert_eq!(
        (stored("/spec/replicas").await, stored("/status/replicas").await),
        (json!(6), json!(6))
    );
    let b = all.apply(&object::<K>("b", &spec)).await.unwrap();
    assert_eq!(json!(all.apply(&b).await.unwrap())["metadata"]["uid"], json!(b)["metadata"]["uid"]);

    a.scale(5).await.unwrap();
    assert_eq!(stored("/spec/replicas").await, 5);

    let grow = |object: &mut K| {
        *object = edited(object, |o| {
            o["spec"]["replicas"] = json!(o["spec"]["replicas"].as_i64().unwrap() + 1)
        });
    };
    let finalizers = ["example.com/x", "example.com/y", "example.com/z"];
    tokio::try_join!(
        future::try_join_all((0..5).map(|_| a.update(grow))),
        future::try_join_all(finalizers.map(|name| a.add_finalizer(name))),
    )
    .unwrap();
    a.add_finalizer(finalizers[0]).await.unwrap();
    assert_eq!(stored("/spec/replicas").await, 10);
    assert_eq!(stored("/metadata/finalizers").await.as_array().unwrap().len(), 3);

    let before = bench.admin.list(&path).await;
    let (dry, dry_a) = (all.clone().dry_run(), a.clone().dry_run());
    dry.create(&object("dry", &spec)).await.unwrap();
    dry.apply(&object::<K>("dry", &spec)).await.unwrap();
    dry.replace(&edited(&a.get().await.unwrap(), |o| o["spec"]["replicas"] = json!(0)))
        .await
        .unwrap();
    assert_eq!(json!(dry_a.update(grow).await.unwrap())["spec"]["replicas"], 11);
    dry_a.patch(Patch::merge(&six)).await.unwrap();
    dry_a.patch_status(Patch::merge(json!({"status": {"replicas": 9}}))).await.unwrap();
    dry_a.scale(0).await.unwrap();
    dry_a.add_finalizer("example.com/dry").await.unwrap();
    dry_a.remove_finalizer(finalizers[0]).await.unwrap();
    dry_a.delete().await.unwrap();
    dry.delete_all().await.unwrap();
    assert_eq!(bench.admin.list(&path).await, before);

    let list = all.clone().page_size(1).list().await.unwrap();
    let streamed: Vec<_> = all.clone().page_size(1).list_stream().try_collect().await.unwrap();
    for objects in [&list[..], &streamed[..]] {
        assert_eq!(Vec::from_iter(objects.iter().map(|object| object.name())), ["a", "b"]);
        let raw: Value = objects[1].view().unwrap();
        assert_eq!(
            (&raw["kind"], &raw["apiVersion"]),
            (&json!(kind.kind()), &json!(kind.api_version()))
        );
    }
    assert_eq!(json!(list.decode().unwrap())[0]["spec"]["replicas"], 10);

    let old_version = json!(replaced)["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    assert!(a.delete().if_version(old_version).await.unwrap_err().is_conflict());
    assert!(a.delete().if_uid(list[1].uid()).await.unwrap_err().is_conflict());
    let deletion = a.delete().if_uid(list[0].uid()).propagation(Propagation::Foreground).await;
    assert_eq!(deletion.unwrap(), Deletion::Pending);
    future::try_join_all(finalizers.map(|name| a.remove_finalizer(name))).await.unwrap();
    assert_eq!(stored("/metadata/finalizers").await, json!(["foregroundDeletion"]));
    a.remove_finalizer("foregroundDeletion").await.unwrap();
    assert_eq!(a.delete().await.unwrap(), Deletion::AlreadyGone);
    a.remove_finalizer(finalizers[0]).await.unwrap();

    for name in ["c", "d"] {
        all.create(&object(name, &spec)).await.unwrap();
    }
    assert_eq!(all.clone().named("b").delete().await.unwrap(), Deletion::Removed);
    all.clone().with_label("name", "c").delete_collection().await.unwrap();
    let left = bench.admin.list(&path).await;
    assert_eq!(Vec::from_iter(left.iter().map(|object| &object["metadata"]["name"])), ["d"]);
}

#[tokio::test]
async fn cluster_scoped_kind() {
    let bench = Bench::new().await;
    let namespaces = bench.client.kind::<Namespace>();
    let new = serde_json::from_value(json!({"metadata": {"generateName": "made-"}})).unwrap();
    let name = namespaces.create(&new).await.unwrap().metadata.name.unwrap();
    let templated = json!({"metadata": {"name": name, "namespace": "x", "labels": {"a": "b"}}});
    let applied = namespaces.apply(&templated).await.unwrap().metadata;
    assert_eq!((applied.namespace, applied.labels.unwrap()["a"].as_str()), (None, "b"));
    assert_eq!(namespaces.named(name).delete().await.unwrap(), Deletion::Pending);
}

#[derive(Debug, Deserialize, Serialize)]
struct Narrow {
    data: NarrowData,
}

#[derive(Debug, Deserialize, Serialize)]
struct NarrowData {
    value: String,
}

impl Kind for Narrow {
    fn api_kind() -> ApiKind {
        ApiKind::namespaced("v1", "ConfigMap", "configmaps")
    }
}

#[tokio::test]
async fn a_narrow_type_loses_no_field_and_a_misfit_blocks_nothing() {
    let bench = Bench::new().await;
    let path = bench.path("configmaps");
    bench
        .admin
        .create(&path, &json!({"metadata": {"name": "a"}, "data": {"other": "hunter2"}}))
        .await;
    bench
        .admin
        .create(&path, &json!({"metadata": {"name": "b"}, "data": {"value": "1", "other": "kept"}}))
        .await;
    let narrow = bench.client.kind::<Narrow>().in_namespace(&bench.namespace);

    narrow.clone().named("b").update(|map| map.data.value = "2".into()).await.unwrap();
    assert_eq!(
        bench.admin.get(&format!("{path}/b")).await["data"],
        json!({"value": "2", "other": "kept"})
    );
    narrow.clone().named("b").update(|_| {}).await.unwrap();
    assert_eq!(bench.proxy.requests().iter().filter(|seen| seen.method == "PUT").count(), 1);

    let list = narrow.list().await.unwrap();
    assert_fails(list[0].decode(), ErrorKind::Decode, "value");
    assert_eq!(list[1].decode().unwrap().data.value, "2");
}

#[tokio::test]
async fn applied_text_arrives_unchanged() {
    let bench = Bench::new().await;
    let text = "\0\t\n\u{7f} \u{85} \u{9b} \u{2028} \u{feff}\u{ffff} 🙂 \\/ \"#: yes";
    let applied = bench.configmaps().named("a").apply(&json!({"data": {"k": text}})).await.unwrap();
    assert_eq!(applied.data.unwrap()["k"], text);
}

#[tokio::test]
async fn a_refused_patch_does_not_quote_the_object() {
    let bench = Bench::new().await;
    let secret = bench.client.kind::<Secret>().in_namespace(&bench.namespace).named("s");
    secret.apply(&json!({"data": {"key": "aHVudGVyMg=="}})).await.unwrap();
    let error = secret.patch(Patch::merge(json!({"immutable": "yes"}))).await.unwrap_err();
    let told = format!("{error} {:?}", error.status());
    assert!(told.contains("immutable") && !told.contains("aHVudGVyMg"), "{told}");
}

#[tokio::test]
async fn only_a_missing_object_counts_as_already_gone() {
    let bench = Bench::new().await;
    for api_version in ["v9", "apps/v9", "apps/v1"] {
        let kind = ApiKind::namespaced(api_version, "Nothing", "nothings");
        let query = bench.client.dynamic(kind).in_namespace(&bench.namespace).named("a");
        assert!(query.delete().await.unwrap_err().is_not_found());
        assert!(query.get_optional().await.unwrap_err().is_not_found());
    }
}

fn deployment_spec() -> Value {
    json!({"replicas": 1, "selector": {"matchLabels": {"app": "a"}}, "template": {
        "metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}})
}

fn object<K: DeserializeOwned>(name: &str, spec: &Value) -> K {
    serde_json::from_value(
        json!({"metadata": {"name": name, "labels": {"name": name}}, "spec": spec}),
    )
    .unwrap()
}

fn edited<K: Serialize + DeserializeOwned>(object: &K, edit: impl FnOnce(&mut Value)) -> K {
    let mut object = json!(object);
    edit(&mut object);
    serde_json::from_value(object).unwrap()
}
