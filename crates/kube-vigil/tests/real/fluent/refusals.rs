//! Writes that the server would take, and do something else with than what was asked.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Secret, Service},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::PartialObjectMeta;
use kube_vigil::{ApiKind, Client, ErrorKind::InvalidInput, Kind, Patch};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use testkit::Reply;

use super::{Bench, assert_fails, connect};

#[tokio::test]
async fn two_programs_keep_each_others_fields() {
    let bench = Bench::new().await;
    let kubeconfig =
        bench.plane.kubeconfig_in(bench.plane.addr(), bench.plane.token(), &bench.namespace);
    for name in ["one", "other"] {
        let mut map = testkit::configmap("shared", "");
        map["data"] = json!({name: "1"});
        let file = bench.plane.scratch().write("map.json", map.to_string());
        let dir = bench.plane.scratch().fresh("programs");
        std::fs::create_dir(&dir).unwrap();
        let program = dir.join(name).with_extension(std::env::consts::EXE_EXTENSION);
        #[cfg(unix)]
        std::os::unix::fs::symlink(crate::stage::example("apply"), &program).unwrap();
        #[cfg(not(unix))]
        std::fs::copy(crate::stage::example("apply"), &program).unwrap();
        let output = bench.plane.command(program, &kubeconfig).arg(file).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let stored = bench.admin.get(&format!("{}/shared", bench.path("configmaps"))).await;
    assert_eq!(stored["data"], json!({"one": "1", "other": "1"}));
    assert_eq!(stored["metadata"]["managedFields"][0]["manager"], "one");
}

#[tokio::test]
async fn fields_of_the_old_default_manager_pass_to_the_new_one_by_either_upgrade_step() {
    let bench = Bench::new().await;
    let data =
        |keys: &[&str]| json!({"data": keys.iter().map(|key| (*key, "1")).collect::<Value>()});
    let builder = Client::builder().kubeconfig(bench.plane.kubeconfig());
    let old = builder.field_manager("kube-vigil").build().await.unwrap();
    let as_of_old = old.kind::<ConfigMap>().in_namespace(&bench.namespace).named("a");
    as_of_old.apply(&data(&["a", "b", "c"])).await.unwrap();
    assert_eq!(as_of_old.apply(&data(&["a", "b"])).await.unwrap().data.unwrap().len(), 2);

    let as_of_new = bench.configmaps().named("a");
    as_of_new.apply(&data(&["a", "b"])).force().await.unwrap();
    as_of_new.clone().field_manager("kube-vigil").apply(&json!({})).await.unwrap();
    assert_eq!(as_of_new.apply(&data(&["a"])).await.unwrap().data.unwrap().len(), 1);
}

#[tokio::test]
async fn a_secret_that_is_not_whole_is_refused_through_any_query() {
    let bench = Bench::new().await;
    let secret = bench.client.kind::<Secret>().in_namespace(&bench.namespace).named("a");
    secret
        .apply(&json!({"stringData": {"a": "1", "b": "2"}, "data": {"c": "Mw=="}}))
        .await
        .unwrap();
    let meta =
        bench.client.kind::<PartialObjectMeta<Secret>>().in_namespace(&bench.namespace).named("a");
    let bare = secret.clone().metadata_only().cache().await.unwrap().list().unwrap().remove(0);
    let shrunk = secret.cache().transform(|it| drop(it.data.as_mut().unwrap().remove("c")));
    let shrunk = shrunk.await.unwrap().list().unwrap().remove(0);
    let whole =
        |meta: PartialObjectMeta<Secret>| Secret { metadata: meta.metadata, ..Secret::default() };
    let partial: [Secret; 7] = [
        bare.decode().unwrap(),
        bare.view().unwrap(),
        shrunk.decode().unwrap(),
        serde_json::from_slice(&shrunk.json()).unwrap(),
        whole(meta.get().await.unwrap()),
        whole(meta.list().await.unwrap()[0].decode().unwrap()),
        whole(meta.patch(Patch::merge(json!({}))).await.unwrap()),
    ];
    let before = secret.get().await.unwrap();
    let other = connect(&bench.plane.kubeconfig()).await;
    for mut object in partial {
        object.metadata.labels = Some([("a".into(), "b".into())].into());
        (object.metadata.resource_version, object.metadata.managed_fields) = (None, None);
        assert_fails(other.kind().replace(&object).await, InvalidInput, "would erase");
        assert_fails(other.kind::<Secret>().apply(&object).await, InvalidInput, "would erase");
        let (untyped, json) = (other.dynamic(Secret::api_kind()), json!(object));
        assert_fails(untyped.replace(&json).await, InvalidInput, "would erase");
        assert_fails(secret.update(|it| *it = object.clone()).await, InvalidInput, "would erase");
    }
    assert_fails(meta.apply(&meta.get().await.unwrap()).await, InvalidInput, "/data/c");
    assert_fails(meta.replace(&meta.get().await.unwrap()).await, InvalidInput, "would erase");
    assert_fails(
        secret.patch(Patch::merge(shrunk.decode().unwrap())).await,
        InvalidInput,
        "transform",
    );
    assert_eq!(secret.get().await.unwrap(), before);

    let emptied = secret.replace(&Secret { data: None, ..before }).await.unwrap();
    assert_eq!((emptied.data, emptied.metadata.self_link), (None, None));
}

#[tokio::test]
async fn a_type_with_no_room_for_the_mark_replaces_only_until_it_is_read_in_part() {
    #[derive(Debug, Deserialize, Serialize)]
    struct Map {
        metadata: Name,
        data: Option<Value>,
    }
    #[derive(Debug, Deserialize, Serialize)]
    struct Name {
        name: String,
    }
    impl Kind for Map {
        fn api_kind() -> ApiKind {
            ConfigMap::api_kind()
        }
    }
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    bench.admin.touch(&bench.path("configmaps"), "a").await;
    let map = bench.client.kind::<Map>().in_namespace(&bench.namespace).named("a");
    map.replace(&Map { data: Some(json!({"new": "1"})), ..map.get().await.unwrap() })
        .await
        .unwrap();
    assert!(bench.configmaps().named("a").get().await.unwrap().metadata.annotations.is_some());
    let bare = map.clone().metadata_only().get().await.unwrap();
    assert_fails(map.replace(&bare).await, InvalidInput, "would erase");
}

#[tokio::test]
async fn a_view_of_bare_metadata_erases_nothing_by_any_write() {
    #[derive(Debug, Deserialize, Serialize)]
    struct Own {
        metadata: ObjectMeta,
        data: Option<Value>,
    }
    impl Kind for Own {
        fn api_kind() -> ApiKind {
            ConfigMap::api_kind()
        }
    }
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let mut own: Own = bench.configmaps().metadata_only().list().await.unwrap()[0].view().unwrap();
    let maps = bench.client.kind::<Own>().in_namespace(&bench.namespace);
    assert_fails(maps.replace(&own).await, InvalidInput, "would erase");
    let patched = maps.clone().named("a").patch(Patch::merge(&own)).await;
    assert_fails(patched, InvalidInput, "would erase");
    (own.metadata.name, own.metadata.resource_version) = (Some("copy".into()), None);
    assert_fails(maps.create(&own).await, InvalidInput, "empty copy");
}

#[tokio::test]
async fn zero_values_and_empty_maps_are_stored_kept_or_refused() {
    #[derive(Debug, Default, Deserialize, Serialize)]
    #[serde(default)]
    struct Lamp {
        metadata: ObjectMeta,
        spec: Switch,
        status: Option<Switch>,
    }
    #[derive(Debug, Default, Deserialize, Serialize)]
    #[serde(default)]
    struct Switch {
        on: bool,
    }
    impl Kind for Lamp {
        fn api_kind() -> ApiKind {
            ApiKind::namespaced("zeros.example.com/v1", "Lamp", "lamps")
        }
    }
    let bench = Bench::new().await;
    bench.admin.install_kind("zeros.example.com", "Lamp").await;
    let client = connect(&bench.plane.kubeconfig()).await;
    let typed = client.kind::<Lamp>().in_namespace(&bench.namespace).named("a");
    let whole = client.dynamic(Lamp::api_kind()).in_namespace(&bench.namespace).named("a");
    let part = async |name: &str| whole.get().await.unwrap()[name].take();
    whole.apply(&json!({"spec": {"dimmer": {}}})).await.unwrap();
    whole.patch_status(Patch::merge(json!({"status": {"theirs": 1}}))).await.unwrap();
    assert_fails(typed.apply(&typed.get().await.unwrap()).await, InvalidInput, "/spec/dimmer");

    typed.update_status(|it| it.status = Some(Switch { on: false })).await.unwrap();
    assert_eq!(part("status").await, json!({"on": false, "theirs": 1}));
    let mut read = typed.get().await.unwrap();
    read.status = Some(Switch { on: true });
    let mut read = typed.patch_status(Patch::merge(&read)).await.unwrap();
    read.status = Some(Switch { on: false });
    assert_fails(typed.replace(&read).await, InvalidInput, "update_status");

    let mut built = Lamp::default();
    built.metadata.labels = Some([("a".into(), "b".into())].into());
    typed.replace(&built).await.unwrap();
    assert_eq!(part("spec").await, json!({"on": false, "dimmer": {}}));
    assert_eq!(part("status").await, json!({"on": true, "theirs": 1}));
}

#[tokio::test]
async fn a_field_that_the_server_knows_and_still_drops_is_an_error() {
    let bench = Bench::new().await;
    let namespace = bench.client.dynamic(Namespace::api_kind()).named(&bench.namespace);
    let no_finalizers = json!({"finalizers": []});
    let patched = namespace.patch(Patch::merge(json!({"spec": no_finalizers}))).await;
    assert_fails(patched, InvalidInput, "ignore the spec");
    let updated = namespace.update(|it| it["spec"] = no_finalizers.clone()).await;
    assert_fails(updated, InvalidInput, "ignore the spec");
    namespace.update(|it| it["metadata"]["labels"]["a"] = "b".into()).await.unwrap();

    // The server drops a source of this kind, as it does a field behind a feature gate.
    let claims = bench.client.dynamic(PersistentVolumeClaim::api_kind());
    let (source, size) = (json!({"kind": "ConfigMap", "name": "a"}), json!({"storage": "1Gi"}));
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "dataSource": source});
    let created =
        claims.in_namespace(&bench.namespace).named("a").create(&json!({"spec": spec})).await;
    assert_fails(created, InvalidInput, "dropped .spec.dataSource");

    let service =
        bench.client.dynamic(Service::api_kind()).in_namespace(&bench.namespace).named("a");
    let affinity = json!({"clientIP": {"timeoutSeconds": 5}});
    let spec = json!({"type": "NodePort", "ports": [{"port": 80}], "sessionAffinity": "None", "sessionAffinityConfig": affinity});
    service.create(&json!({"spec": spec})).await.unwrap();
    let changed = service.update(|it| it["spec"]["type"] = "ClusterIP".into()).await.unwrap();
    assert_eq!(changed["spec"]["ports"][0]["nodePort"], Value::Null);
}

#[tokio::test]
async fn a_part_that_the_server_would_ignore_is_refused() {
    let bench = Bench::new().await;
    let pods = json!({"metadata": {"labels": {"a": "b"}}, "spec": testkit::pod("")["spec"]});
    let mut object = json!({"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": pods}});
    let web =
        bench.client.dynamic(Deployment::api_kind()).in_namespace(&bench.namespace).named("web");
    object["status"] = json!({"replicas": 3});
    assert_fails(web.create(&object).await, InvalidInput, "ignore the status");
    assert_fails(web.apply(&object).await, InvalidInput, "ignore the status");
    assert_eq!(web.get_optional().await.unwrap(), None);
    object["status"] = json!({"replicas": 0, "conditions": []});
    let created = web.create(&object).await.unwrap();

    let both = json!({"spec": {"paused": true}, "status": {"replicas": 3}});
    let operations = json!([
        {"op": "add", "path": "/spec/paused", "value": true},
        {"op": "add", "path": "/status/replicas", "value": 3},
    ]);
    for patch in [Patch::merge(&both), Patch::strategic(&both), Patch::json(&operations)] {
        assert_fails(web.patch(patch.clone()).await, InvalidInput, "update_status");
        assert_fails(web.patch_status(patch).await, InvalidInput, "only status");
    }
    let copy = json!([{"op": "copy", "from": "/spec/replicas", "path": "/status/replicas"}]);
    assert_fails(web.patch(Patch::json(copy)).await, InvalidInput, "update_status");
    assert_fails(web.apply(&both).on_status().await, InvalidInput, "only status");
    let set_status = |it: &mut Value| it["status"]["replicas"] = 3.into();
    assert_fails(web.update(set_status).await, InvalidInput, "update_status");
    let mut edited = created.clone();
    set_status(&mut edited);
    assert_fails(web.replace(&edited).await, InvalidInput, "update_status");
    let raised = web.update(|it| it["metadata"]["generation"] = 9.into()).await;
    assert_fails(raised, InvalidInput, "metadata.generation");
    assert_eq!(web.get().await.unwrap(), created);

    // The other part may come along, where it asks for no change.
    let mut written = web.patch_status(Patch::merge(&edited)).await.unwrap();
    assert_eq!(written["status"]["replicas"], 3);
    (written["spec"]["paused"], written["status"]) = (true.into(), Value::Null);
    assert_eq!(web.replace(&written).await.unwrap()["status"]["replicas"], 3);
}

#[tokio::test]
async fn a_status_is_written_with_the_rest_where_it_is_no_subresource() {
    let bench = Bench::new().await;
    let group = "whole.example.com";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({"metadata": {"name": format!("toys.{group}")}, "spec": {
        "group": group, "scope": "Namespaced", "names": {"kind": "Toy", "plural": "toys"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    }});
    bench.admin.install_crd(&definition).await;
    let kind = ApiKind::namespaced(&format!("{group}/v1"), "Toy", "toys");
    let toy = bench.client.dynamic(kind).in_namespace(&bench.namespace).named("a");
    toy.create(&json!({"status": {"a": 1, "list": [1, 2, 3]}})).await.unwrap();
    toy.update(|it| it["status"]["b"] = 2.into()).await.unwrap();
    toy.patch(Patch::merge(json!({"status": {"a": null}}))).await.unwrap();
    toy.patch(Patch::json(json!([{"op": "remove", "path": "/status/list/0"}]))).await.unwrap();
    let applied = toy.apply(&json!({"status": {"c": 3}})).await.unwrap();
    assert_eq!(applied["status"], json!({"b": 2, "c": 3, "list": [2, 3]}));
}

#[tokio::test]
async fn a_field_that_the_server_would_drop_is_an_error_that_quotes_no_value() {
    let bench = Bench::new().await;
    let secret = bench.client.dynamic(Secret::api_kind()).in_namespace(&bench.namespace).named("a");
    let mistaken = json!({"stringData": {"a": "hunter2"}, "dta": {"b": "hunter2"}});
    let refused_create = secret.create(&mistaken).await;
    let created = secret.create(&json!({"stringData": {"a": "hunter2"}})).await.unwrap();
    for outcome in [
        refused_create,
        secret.replace(&mistaken).await,
        secret.apply(&mistaken).await,
        secret.patch(Patch::merge(&mistaken)).await,
        secret.patch(Patch::strategic(&mistaken)).await,
        secret.patch(Patch::json(json!([{"op": "add", "path": "/dta", "value": "hunter2"}]))).await,
        secret.update(|it| it["dta"] = "hunter2".into()).await,
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("dta") && error.contains("schema"), "{error}");
        assert!(!error.contains("hunter2") && !error.contains("aHVudGVyMg"), "{error}");
    }
    assert_eq!(secret.get().await.unwrap(), created);
}

#[tokio::test]
async fn an_applications_refusal_behind_proxy_is_not_sent_again() {
    let bench = Bench::new().await;
    let service = bench.client.kind::<Service>().in_namespace(&bench.namespace).named("web");
    let raw = format!("{}/web/proxy/orders", bench.path("services"));
    for (method, is_status) in [("POST", false), ("POST", true), ("GET", false)] {
        bench.proxy.script(move |_| async move {
            if is_status { Reply::status(429, "TooManyRequests") } else { Reply::text(429, "slow") }
        });
        for request in [service.proxy("/orders"), bench.client.raw(&raw)] {
            let before = bench.proxy.requests().len();
            assert_eq!(request.method(method).await.unwrap_err().status().unwrap().code, 429);
            assert_eq!(bench.proxy.requests().len(), before + 1);
        }
    }
}
