//! An operator. Each Website gets a ConfigMap with its page, and a Deployment that serves it.
//!
//! `website_operator [ADDRESS]` works in the kubeconfig's or the pod's own namespace, and serves
//! its probes at ADDRESS. deploy/ has its CRD, and a manifest with two replicas.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube_vigil::reconcile::{self, Context, Failure, Next, Reconciler};
use kube_vigil::{Cache, Client, Object, admin::Admin};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[cfg(all(test, feature = "testing"))]
mod tests;

const NAME: &str = "website-operator";

#[derive(kube::CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Website", namespaced, schema = "disabled")]
struct WebsiteSpec {
    content: String,
    replicas: i32,
}

/// The part of a Deployment that we read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Scale {
    spec: Counts,
    status: Counts,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Counts {
    replicas: Option<i32>,
    ready_replicas: i32,
}

#[derive(Clone)]
struct Children {
    pages: Cache<ConfigMap>,
    servers: Cache<Deployment>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let admin = Admin::new();
    if let Some(address) = std::env::args().nth(1) {
        admin.listen(address.parse()?).await?;
    }
    let operator = operator(&Client::infer().await?).await?.leader_elect(NAME).admin(&admin);
    Ok(operator.run_until(reconcile::stop_signal()).await?)
}

async fn operator(k8s: &Client) -> kube_vigil::Result<Reconciler<Website>> {
    let namespace = k8s.default_namespace();
    let (sites, pages, servers) = tokio::try_join!(
        k8s.kind::<Website>().in_namespace(namespace).cache(),
        k8s.kind::<ConfigMap>().in_namespace(namespace).cache(),
        k8s.kind::<Deployment>().in_namespace(namespace).cache(),
    )?;
    let children = Children { pages: pages.clone(), servers: servers.clone() };
    let operator = sites.reconcile(move |site, cx| reconcile(site, cx, children.clone()));
    Ok(operator.owns(&pages).owns(&servers))
}

async fn reconcile(
    site: Object<Website>,
    cx: Context,
    children: Children,
) -> Result<Next, Failure> {
    if site.is_being_deleted() {
        return Ok(Next::done());
    }
    let name = site.name();
    println!("reconciling {name} {}", site.generation().unwrap_or_default());
    let WebsiteSpec { content, replicas } = site.decode()?.spec;

    let page = child(&children.pages, &site)?;
    let data = page.map(|page| page.decode()).transpose()?.and_then(|page| page.data);
    if data.as_ref().and_then(|data| data.get("index.html")) != Some(&content) {
        let mut page = json!({"metadata": {"name": name}, "data": {"index.html": content}});
        cx.set_owner(&mut page)?;
        cx.client().kind::<ConfigMap>().field_manager(NAME).apply(&page).force().await?;
    }

    let servers = child(&children.servers, &site)?;
    let servers: Scale = servers.map(|servers| servers.view()).transpose()?.unwrap_or_default();
    if servers.spec.replicas != Some(replicas) {
        let mut wanted = deployment(name, replicas);
        cx.set_owner(&mut wanted)?;
        cx.client().kind::<Deployment>().field_manager(NAME).apply(&wanted).force().await?;
    }

    let is_ready = servers.status.ready_replicas >= replicas;
    cx.set_condition("Ready", is_ready, if is_ready { "Serving" } else { "Starting" }, "").await?;
    Ok(Next::done())
}

/// What an earlier Website of this name has left is taken over, and nobody else's object is.
fn child<K>(cache: &Cache<K>, site: &Object<Website>) -> Result<Option<Object<K>>, Failure> {
    let Some(child) = cache.find(&site.key())? else { return Ok(None) };
    if !child.owners().iter().any(|owner| owner.kind == "Website" && owner.name == site.name()) {
        return Err("an object of this name belongs to someone else".into());
    }
    Ok(child.is_owned_by(site).then_some(child))
}

fn deployment(name: &str, replicas: i32) -> Value {
    let mount = json!({"name": "page", "mountPath": "/usr/share/nginx/html"});
    let pod = json!({
        "containers": [{"name": "nginx", "image": "nginx:1.29", "volumeMounts": [mount]}],
        "volumes": [{"name": "page", "configMap": {"name": name}}],
    });
    let labels = json!({"website": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"metadata": {"name": name}, "spec": spec})
}
