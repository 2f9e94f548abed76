//! The objects of the example operator, and what it must make of them.

use serde_json::{Value, json};
use std::collections::HashMap;
use testkit::{Admin, ControlPlane, path};

/// One namespace's Websites.
pub struct Websites {
    admin: Admin,
    pub namespace: String,
    collection: String,
}

impl Websites {
    pub async fn install_kind(plane: &ControlPlane) {
        plane.admin().install_kind("example.com", "Website").await;
    }

    pub async fn new(plane: &ControlPlane) -> Self {
        let admin = plane.admin();
        let namespace = admin.namespace().await;
        let collection = format!("/apis/example.com/v1/namespaces/{namespace}/websites");
        Self { admin, namespace, collection }
    }

    pub async fn create(&self, name: &str) {
        let spec = json!({"content": format!("<h1>Welcome to {name}</h1>"), "replicas": 2});
        let site = json!({"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": name}, "spec": spec});
        self.admin.create(&self.collection, &site).await;
    }

    /// Gives the new generation.
    pub async fn set_content(&self, name: &str, content: &str) -> u64 {
        let site =
            self.admin.patch(&self.collection, name, &json!({"spec": {"content": content}})).await;
        site["metadata"]["generation"].as_u64().unwrap_or_default()
    }

    /// Makes one change of each sort to `site-1` to `site-5` and their children, and adds a site.
    pub async fn disturb(&self) {
        self.set_content("site-1", "changed").await;
        self.admin.delete(&self.collection, "site-2").await;
        self.admin.delete(&self.collection, "site-3").await;
        self.create("site-3").await;
        self.admin.delete(&path("configmaps", &self.namespace), "site-4").await;
        self.admin.patch(&self.deployments(), "site-5", &json!({"spec": {"replicas": 7}})).await;
        self.create("new").await;
    }

    /// The names of the sites whose children or condition are not what they should be.
    pub async fn wrong(&self) -> Vec<String> {
        let by_name = async |collection: &str| -> HashMap<String, Value> {
            let items = self.admin.list(collection).await.into_iter();
            items
                .map(|it| (it["metadata"]["name"].as_str().unwrap_or_default().into(), it))
                .collect()
        };
        let mut sites = by_name(&self.collection).await;
        let pages = by_name(&path("configmaps", &self.namespace)).await;
        let servers = by_name(&self.deployments()).await;
        sites.retain(|name, site| {
            let is_owned = |child: &&Value| {
                let owners = child["metadata"]["ownerReferences"].as_array();
                owners.is_some_and(|it| it.len() == 1 && it[0]["uid"] == site["metadata"]["uid"])
            };
            let (page, servers) =
                (pages.get(name).filter(is_owned), servers.get(name).filter(is_owned));
            page.is_none_or(|it| it["data"]["index.html"] != site["spec"]["content"])
                || servers.is_none_or(|it| it["spec"]["replicas"] != site["spec"]["replicas"])
                || site["status"]["conditions"][0]["observedGeneration"]
                    != site["metadata"]["generation"]
        });
        sites.into_keys().collect()
    }

    fn deployments(&self) -> String {
        format!("/apis/apps/v1/namespaces/{}/deployments", self.namespace)
    }
}

pub fn leases(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
}
