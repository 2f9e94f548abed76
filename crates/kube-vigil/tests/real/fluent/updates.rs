//! Edits through a type that knows only some of an object's fields.

use kube_vigil::{ApiKind, ErrorKind, Kind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Bench, assert_fails};

#[derive(Debug, Deserialize, Serialize)]
struct Template {
    template: Pod,
}

#[derive(Debug, Deserialize, Serialize)]
struct Pod {
    spec: Spec,
}

#[derive(Debug, Deserialize, Serialize)]
struct Spec {
    containers: Vec<Container>,
    tolerations: Vec<Toleration>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    name: String,
    volume_mounts: Vec<Mount>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    name: String,
    mount_path: String,
}

#[derive(Debug, Deserialize, Serialize)]
struct Toleration {
    key: String,
}

impl Kind for Template {
    fn api_kind() -> ApiKind {
        ApiKind::namespaced("v1", "PodTemplate", "podtemplates")
    }
}

#[tokio::test]
async fn an_edit_in_a_list_loses_nothing_or_fails() {
    let bench = Bench::new().await;
    let path = format!("/api/v1/namespaces/{}/podtemplates", bench.namespace);
    let mount = |at, part| json!({"name": "v", "mountPath": at, "subPath": part, "readOnly": true});
    let spec = json!({
        "containers": [{"name": "c", "image": "i", "volumeMounts": [mount("/a", "a"), mount("/b", "b")]}],
        "volumes": [{"name": "v", "emptyDir": {}}],
        "tolerations": [{"key": "k", "operator": "Exists", "effect": "NoSchedule"}],
    });
    bench
        .admin
        .create(&path, &json!({"metadata": {"name": "a"}, "template": {"spec": spec}}))
        .await;
    let stored = async || -> Value { bench.admin.get(&format!("{path}/a")).await };
    let a = bench.client.kind::<Template>().in_namespace(&bench.namespace).named("a");

    let mut expected = stored().await["template"].clone();
    expected["spec"]["containers"][0]["volumeMounts"][1] = mount("/c", "b");
    a.update(|it| it.template.spec.containers[0].volume_mounts[1].mount_path = "/c".into())
        .await
        .unwrap();
    assert_eq!(stored().await["template"], expected);

    let renamed = a.update(|it| it.template.spec.containers[0].name = "d".into()).await;
    assert_fails(renamed, ErrorKind::InvalidInput, ".template.spec.containers");
    let unnamed = a.update(|it| it.template.spec.tolerations[0].key = "l".into()).await;
    assert_fails(unnamed, ErrorKind::InvalidInput, ".template.spec.tolerations");
    assert_eq!(stored().await["template"], expected);
}

#[tokio::test]
async fn a_change_that_fails_writes_nothing() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let a = bench.configmaps().named("a");
    let freeze = |may: bool| {
        a.update(move |map| {
            map.immutable = Some(true);
            if may { Ok(()) } else { Err(anyhow::anyhow!("not today")) }
        })
    };
    assert_eq!(freeze(false).await.unwrap_err().to_string(), "not today");
    assert_eq!(a.get().await.unwrap().immutable, None);
    assert_eq!(freeze(true).await.unwrap().immutable, Some(true));
}
