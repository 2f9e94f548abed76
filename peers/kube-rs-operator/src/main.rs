//! kube-rs peer: the operator of the example `website_operator`. kube-rs has no leader election.
use futures::StreamExt;
use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::ConfigMap},
    apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt,
        controller::{Action, Config},
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::{env, sync::Arc, time::Duration};

const NAME: &str = "website-operator";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced)]
#[kube(status = "WebsiteStatus", schema = "disabled")]
struct WebsiteSpec {
    content: String,
    replicas: i32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct WebsiteStatus {
    conditions: Vec<Condition>,
}

struct Context {
    client: Client,
    pages: Store<ConfigMap>,
    servers: Store<Deployment>,
}

async fn reconcile(site: Arc<Website>, cx: Arc<Context>) -> Result<Action, kube::Error> {
    if site.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let (name, namespace) = (site.name_any(), site.namespace().unwrap_or_default());
    println!("reconciling {name} {}", site.metadata.generation.unwrap_or_default());
    let WebsiteSpec { content, replicas } = &site.spec;
    let owners = Vec::from_iter(site.controller_owner_ref(&()));
    let metadata = json!({"name": name, "ownerReferences": owners});
    let is_ours = |theirs: &[OwnerReference]| {
        theirs.iter().any(|it| Some(&it.uid) == site.metadata.uid.as_ref())
    };
    let apply = PatchParams::apply(NAME).force();

    let page = cx.pages.get(&ObjectRef::new(&name).within(&namespace));
    let page = page.filter(|it| is_ours(it.owner_references()));
    if page.as_ref().and_then(|it| it.data.as_ref()?.get("index.html")) != Some(content) {
        let page = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"index.html": content}});
        let pages = Api::<ConfigMap>::namespaced(cx.client.clone(), &namespace);
        pages.patch(&name, &apply, &Patch::Apply(page)).await?;
    }

    let servers = cx.servers.get(&ObjectRef::new(&name).within(&namespace));
    let servers = servers.filter(|it| is_ours(it.owner_references()));
    if servers.as_ref().and_then(|it| it.spec.replicas) != Some(*replicas) {
        let labels = json!({"website": name});
        let mount = json!({"name": "page", "mountPath": "/usr/share/nginx/html"});
        let pod = json!({
            "containers": [{"name": "nginx", "image": "nginx:1.29", "volumeMounts": [mount]}],
            "volumes": [{"name": "page", "configMap": {"name": name}}],
        });
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        let wanted = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
        let deployments = Api::<Deployment>::namespaced(cx.client.clone(), &namespace);
        deployments.patch(&name, &apply, &Patch::Apply(wanted)).await?;
    }

    let ready = servers.and_then(|it| it.status.as_ref()?.ready_replicas).unwrap_or(0);
    let (status, reason) =
        if ready >= *replicas { ("True", "Serving") } else { ("False", "Starting") };
    let old = site.status.as_ref().and_then(|it| it.conditions.first());
    let since = old.filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
    let new = Condition {
        type_: "Ready".into(),
        status: status.into(),
        reason: reason.into(),
        message: String::new(),
        observed_generation: site.metadata.generation,
        last_transition_time: since.unwrap_or_else(|| Time(Timestamp::now())),
    };
    if old != Some(&new) {
        let patch = json!({"metadata": {"resourceVersion": site.resource_version()}, "status": {"conditions": [new]}});
        let params = PatchParams { field_manager: Some(NAME.into()), ..Default::default() };
        let sites = Api::<Website>::namespaced(cx.client.clone(), &namespace);
        sites.patch_status(&name, &params, &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let namespace = env::args().nth(1).ok_or("usage: <namespace>")?;
    let client = Client::try_default().await?;
    let config = watcher::Config::default;
    let ((pages, page_writer), (servers, server_writer)) = (reflector::store(), reflector::store());
    let page_changes = watcher(Api::<ConfigMap>::namespaced(client.clone(), &namespace), config());
    let server_changes =
        watcher(Api::<Deployment>::namespaced(client.clone(), &namespace), config());
    let controller =
        Controller::new(Api::<Website>::namespaced(client.clone(), &namespace), config())
            .owns_stream(page_changes.default_backoff().reflect(page_writer).touched_objects())
            .owns_stream(server_changes.default_backoff().reflect(server_writer).touched_objects())
            .with_config(Config::default().concurrency(8));
    let when_synced = |site, cx: Arc<Context>| async move {
        // The controller waits only for its own store.
        let _ = tokio::join!(cx.pages.wait_until_ready(), cx.servers.wait_until_ready());
        reconcile(site, cx).await
    };
    let retry = |_, _: &_, _| Action::requeue(Duration::from_secs(1));
    let calls = controller.run(when_synced, retry, Arc::new(Context { client, pages, servers }));
    calls.for_each(async |call| _ = call.inspect_err(|error| eprintln!("error: {error}"))).await;
    Ok(())
}
