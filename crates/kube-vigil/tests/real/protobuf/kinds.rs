//! Every built-in kind, in protobuf beside the server's own JSON.

use std::{collections::BTreeMap, sync::Arc};

use fastrand::Rng;
use kube_vigil::{ApiKind, Client, Event, Object, Watch};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::{Admin, ControlPlane, Proxy, configmap, soon};

use super::{
    difference,
    samples::{Filling, Sampler},
    without_older_nulls,
};
use crate::stage::{Stage, script_paged};

const FILLINGS: [Filling; 7] = {
    use Filling::*;
    [Full, Zero, Absent, Mixed, Mixed, Mixed, Mixed]
};
/// The server acts on these at once, so it gets no made-up ones. It makes some of each itself.
const THE_SERVERS_OWN: [&str; 2] = ["flowschemas", "prioritylevelconfigurations"];
/// They are not in k8s.io/api, and stay on JSON.
const OTHER_MODULES: [&str; 2] = ["apiextensions.k8s.io", "apiregistration.k8s.io"];

#[tokio::test]
async fn every_built_in_kind_gives_the_servers_json_with_full_zero_and_absent_values() {
    let plane = ControlPlane::private(&["--runtime-config=api/beta=true"]).await;
    let (stage, proxy) = (Stage::on(&plane).await, Proxy::start(&plane));
    let formats = Arc::new(Mutex::new(BTreeMap::new()));
    let seen = formats.clone();
    script_paged(&proxy, move |call, _| {
        let (seen, path) = (seen.clone(), call.path.clone());
        async move {
            let reply = call.forward().await;
            *seen.lock().entry(path).or_insert(true) &= reply.is_protobuf();
            reply
        }
    });
    let (paged, direct) = (stage.client(proxy.addr()).await, stage.client(plane.addr()).await);
    let (admin, minor) = (&stage.admin, stage.admin.minor_version().await);
    let definitions = &admin.get("/openapi/v2").await["definitions"];
    let kinds = built_in_kinds(admin).await;
    assert!(kinds.len() >= 45, "{}", kinds.len());

    let mut wrong = Vec::new();
    for (number, kind) in kinds.iter().enumerate() {
        let mut live = paged.dynamic(kind.clone()).watch();
        initial_state(&mut live).await;
        let mut streamed = Vec::new();
        if !THE_SERVERS_OWN.contains(&kind.plural()) {
            for (seed, filling) in FILLINGS.into_iter().enumerate() {
                let sampler = Sampler {
                    definitions,
                    filling,
                    rng: Rng::with_seed((number * 10 + seed) as u64),
                };
                let name = format!("sample-{number}-{seed}");
                store(&stage, kind, &name, sampler).await;
                streamed.push(event_about(&mut live, &name).await);
            }
        }
        let [in_pages, in_a_stream] =
            [&paged, &direct].map(|client| client.dynamic(kind.clone()).watch());
        let listed =
            [initial_state(&mut { in_pages }).await, initial_state(&mut { in_a_stream }).await]
                .concat();
        assert!(listed.len() >= 2 * streamed.len().max(1), "{kind:?}");

        let root = if kind.group().is_empty() { "api" } else { "apis" };
        let path = format!("/{root}/{}/{}", kind.api_version(), kind.plural());
        let theirs = admin.list(&path).await;
        for object in streamed.iter().chain(&listed) {
            let is_twin = |it: &&Value| {
                it["metadata"]["name"] == object.name()
                    && it["metadata"]["resourceVersion"] == object.resource_version()
            };
            let Some(mut twin) = theirs.iter().find(is_twin).cloned() else {
                assert!(
                    !object.name().starts_with("sample-") || kind.plural() == "ipaddresses",
                    "{path}: {object:?}"
                );
                continue;
            };
            (twin["kind"], twin["apiVersion"]) = (kind.kind().into(), kind.api_version().into());
            without_older_nulls(&mut twin, minor);
            wrong.extend(
                compare(object, &twin).map(|place| format!("{path} {}: {place}", object.name())),
            );
        }
        assert!(formats.lock()[&path], "{path} did not stay on protobuf");
    }
    wrong.dedup();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// The server turns some empty values into others as it stores them, so these are really written.
#[tokio::test]
async fn empty_values_and_metadata_give_what_json_gives() {
    let stage = Stage::shared().await;
    stage.admin.install_kind("formats.example.com", "Dial").await;
    let json_only = Client::builder().kubeconfig(stage.plane.kubeconfig()).json_only();
    let clients = [stage.client(stage.plane.addr()).await, json_only.build().await.unwrap()];
    let empty_pod = json!({"containers": [{
        "name": "a", "image": "a", "args": [""], "env": [], "resources": {"limits": {}},
        "securityContext": {}, "readinessProbe": {"grpc": {"port": 1}},
    }], "nodeSelector": {}, "terminationGracePeriodSeconds": 0, "volumes": [{"name": "v", "emptyDir": {}}]});
    for (api_version, kind, mut object) in [
        ("v1", "Pod", json!({"spec": empty_pod})),
        ("v1", "Secret", json!({"data": {"empty": ""}})),
        ("v1", "ConfigMap", configmap("a", "")),
        ("rbac.authorization.k8s.io/v1", "Role", json!({"rules": []})),
        (
            "discovery.k8s.io/v1",
            "EndpointSlice",
            json!({"addressType": "IPv4", "endpoints": [], "ports": []}),
        ),
        ("formats.example.com/v1", "Dial", json!({"spec": {"list": []}})),
    ] {
        let plural = format!("{}s", kind.to_lowercase());
        let root = if api_version == "v1" { "api" } else { "apis" };
        let path = format!("/{root}/{api_version}/namespaces/{}/{plural}", stage.namespace);
        (object["kind"], object["apiVersion"]) = (kind.into(), api_version.into());
        object["metadata"] =
            json!({"name": "a", "labels": {"empty": ""}, "annotations": {}, "finalizers": []});
        stage.admin.create(&path, &object).await;

        let kind = ApiKind::namespaced(api_version, kind, &plural);
        for metadata_only in [false, true] {
            let mut both = Vec::new();
            for client in &clients {
                let query = client.dynamic(kind.clone()).in_namespace(&stage.namespace);
                let query = if metadata_only { query.metadata_only() } else { query };
                both.push(initial_state(&mut query.watch()).await.remove(0));
            }
            let json = |it: &Object<Value>| serde_json::from_slice(&it.json()).unwrap();
            for form in [json, |it: &Object<Value>| it.decode().unwrap()] {
                assert_eq!(difference(&form(&both[0]), &form(&both[1])), None, "{path}");
            }
        }
    }
}

#[tokio::test]
async fn a_cache_edits_an_object_alike_in_both_formats() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let mut edited = Vec::new();
    for builder in [Client::builder(), Client::builder().json_only()] {
        let client = builder.kubeconfig(stage.plane.kubeconfig()).build().await.unwrap();
        let maps = client.dynamic(ApiKind::namespaced("v1", "ConfigMap", "configmaps"));
        let maps = maps.in_namespace(&stage.namespace);
        let lean = maps.cache().drop_managed_fields();
        let marked =
            maps.cache().drop_managed_fields().transform(|it| it["data"]["new"] = json!("1"));
        edited.push(
            [lean.await, marked.await]
                .map(|cache| cache.unwrap().list().unwrap()[0].decode().unwrap()),
        );
    }
    assert_eq!(edited[0], edited[1]);
    assert!(edited[0].iter().all(|it| it["metadata"].get("managedFields").is_none()));
    assert_eq!(edited[0][1]["data"], json!({"value": "1", "new": "1"}));
}

/// Both ways of reading it.
fn compare(object: &Object<Value>, theirs: &Value) -> Option<String> {
    let transcoded = serde_json::from_slice(&object.json()).unwrap();
    difference(&transcoded, theirs).or_else(|| difference(&object.decode().unwrap(), theirs))
}

async fn built_in_kinds(admin: &Admin) -> Vec<ApiKind> {
    let groups = admin.get("/apis").await;
    let versions = groups["groups"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|group| group["versions"].as_array().unwrap());
    let mut paths = vec!["/api/v1".to_owned()];
    paths.extend(
        versions.map(|version| format!("/apis/{}", version["groupVersion"].as_str().unwrap())),
    );
    let mut kinds = Vec::new();
    for path in paths.iter().filter(|path| !OTHER_MODULES.iter().any(|group| path.contains(group)))
    {
        let list = admin.get(path).await;
        for resource in list["resources"].as_array().unwrap() {
            if resource["verbs"].as_array().unwrap().contains(&json!("watch")) {
                let kind = if resource["namespaced"] == true {
                    ApiKind::namespaced
                } else {
                    ApiKind::cluster_scoped
                };
                let [version, name, plural] =
                    [&list["groupVersion"], &resource["kind"], &resource["name"]]
                        .map(|it| it.as_str().unwrap());
                kinds.push(kind(version, name, plural));
            }
        }
    }
    kinds
}

async fn store(stage: &Stage<'_>, kind: &ApiKind, name: &str, mut sampler: Sampler<'_>) {
    let version = kind.api_version().rsplit('/').next().unwrap();
    let wanted = json!([{"group": kind.group(), "kind": kind.kind(), "version": version}]);
    let mut definitions = sampler.definitions.as_object().unwrap().values();
    let schema = definitions.find(|it| it["x-kubernetes-group-version-kind"] == wanted).unwrap();
    let mut object = sampler.sample(schema, 0);
    (object["kind"], object["apiVersion"]) = (kind.kind().into(), kind.api_version().into());
    let namespace = if kind.is_namespaced() { &*stage.namespace } else { "" };
    let metadata = &mut object["metadata"];
    (metadata["name"], metadata["namespace"]) = (name.into(), namespace.into());
    let prefix = match kind.plural() {
        "replicationcontrollers" => "controllers",
        "endpoints" => "services/endpoints",
        "services" => "services/specs",
        "nodes" => "minions",
        "ingresses" => "ingress",
        plural => plural,
    };
    stage
        .plane
        .store(&format!("/registry/{prefix}/{namespace}/{name}").replace("//", "/"), &object)
        .await;
}

async fn initial_state(watch: &mut Watch<Value>) -> Vec<Object<Value>> {
    let mut objects = Vec::new();
    loop {
        match soon("the initial state", watch.next()).await.unwrap().unwrap() {
            Event::Synced => return objects,
            event => objects.extend(event.object().cloned()),
        }
    }
}

async fn event_about(watch: &mut Watch<Value>, name: &str) -> Object<Value> {
    loop {
        let event = soon(&format!("{name} from {watch:?}"), watch.next()).await.unwrap().unwrap();
        if let Some(object) = event.object().filter(|object| object.name() == name) {
            return object.clone();
        }
    }
}
