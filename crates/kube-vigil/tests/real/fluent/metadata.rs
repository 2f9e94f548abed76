//! Queries for metadata alone.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;
use kube_vigil::{ErrorKind, Object};
use serde_json::Value;
use testkit::soon;

use super::{Bench, assert_fails};

#[track_caller]
fn assert_bare<K>(object: &Object<K>) {
    let json: Value = object.view().unwrap();
    assert!(json["metadata"]["name"] == "a" && json["data"].is_null(), "{json}");
}

#[tokio::test]
async fn a_type_for_metadata_fetches_no_more() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let all = bench.client.kind::<PartialObjectMeta<ConfigMap>>().in_namespace(&bench.namespace);
    assert_bare(&all.list().await.unwrap()[0]);
    assert_bare(&all.cache().await.unwrap().list().unwrap()[0]);

    let a = all.named("a");
    let mut read = a.get().await.unwrap();
    assert_eq!(read.types.as_ref().unwrap().kind, "PartialObjectMetadata");
    read.metadata.labels = Some([("applied".into(), "yes".into())].into());
    a.apply(&read).await.unwrap();
    a.update(|map| map.metadata.annotations = Some([("a".into(), "b".into())].into()))
        .await
        .unwrap();
    let whole = bench.configmaps().named("a").get().await.unwrap();
    assert!(whole.data.is_some() && whole.metadata.annotations.is_some());
    assert_eq!(whole.metadata.labels, read.metadata.labels);
}

#[tokio::test]
async fn metadata_decodes_as_the_kinds_own_type() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let a = bench.configmaps().named("a").metadata_only();
    let read = a.get().await.unwrap();
    assert_eq!((read.metadata.name.as_deref(), &read.data), (Some("a"), &None));
    assert_eq!(a.list().await.unwrap().decode().unwrap()[0], read);
    assert_eq!(
        a.cache().await.unwrap().list().unwrap()[0].decode().unwrap().metadata.uid,
        read.metadata.uid
    );

    let marked = a.cache().transform(|map| map.immutable = Some(true)).await.unwrap();
    assert_eq!(marked.list().unwrap()[0].decode().unwrap().immutable, Some(true));
    soon("the wait", a.wait_until(|map: &ConfigMap| map.metadata.uid.is_some())).await.unwrap();

    let edited = ConfigMap { data: Some([("new".into(), "1".into())].into()), ..read };
    assert_fails(a.replace(&edited).await, ErrorKind::InvalidInput, "would erase");
    assert_fails(a.apply(&edited).await, ErrorKind::InvalidInput, "would erase");
}
