//! A small JSON client for setting up and inspecting a server.

use crate::net::{self, Sender};
use crate::{Authority, State, User, eventually, soon};
use anyhow::Result;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// A JSON client. Methods take API paths: see [`path`](crate::path).
#[derive(Clone)]
pub struct Admin {
    addr: SocketAddr,
    tls: Arc<rustls::ClientConfig>,
    token: String,
    idle: Arc<Mutex<Vec<Sender>>>,
}

/// A response. A body that is not JSON is held as a string.
#[derive(Debug)]
pub struct Answer {
    pub code: u16,
    pub body: Value,
}

impl Admin {
    pub fn new(addr: SocketAddr, authority: &Authority, token: &str) -> Self {
        Self { addr, tls: authority.client_config(), token: token.to_owned(), idle: Arc::default() }
    }

    /// With the `ca.crt` and the `token` of a service account's directory.
    pub fn of_account(addr: SocketAddr, account: &Path) -> Result<Self> {
        let tls = crate::pki::trusting(CertificateDer::from_pem_file(account.join("ca.crt"))?);
        let token = std::fs::read_to_string(account.join("token"))?;
        Ok(Self { addr, tls, token, idle: Arc::default() })
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Makes one request, whatever its outcome. A PATCH is a merge patch.
    pub async fn send(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Answer> {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = self
            .request(method, path)
            .header("content-type", content_type)
            .body(Full::from(body.map(Value::to_string).unwrap_or_default()))?;
        let mut sender = self.connection().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        self.idle.lock().push(sender);
        let body =
            serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
        Ok(Answer { code: head.status.as_u16(), body })
    }

    /// The body of a successful GET in this format, as it arrives.
    pub async fn download(&self, path: &str, media_type: &str) -> Result<hyper::body::Incoming> {
        let request =
            self.request("GET", path).header("accept", media_type).body(Full::default())?;
        let response = self.connection().await?.send_request(request).await?;
        anyhow::ensure!(response.status().is_success(), "GET {path}: {}", response.status());
        Ok(response.into_body())
    }

    fn request(&self, method: &str, path: &str) -> http::request::Builder {
        http::Request::builder()
            .method(method)
            .uri(path)
            .header("host", self.addr.to_string())
            .header("authorization", format!("Bearer {}", self.token))
            .header("user-agent", "testkit")
    }

    async fn connection(&self) -> Result<Sender> {
        loop {
            let Some(mut sender) = self.idle.lock().pop() else { break };
            if sender.ready().await.is_ok() {
                return Ok(sender);
            }
        }
        net::dial(self.addr, Some(self.tls.clone())).await
    }

    /// Makes a request that must succeed, waiting out a server that is still warming up.
    pub async fn must(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        soon(&format!("{method} {path}"), async {
            loop {
                match self.send(method, path, body).await {
                    Ok(Answer { code: 200..300, body }) => return body,
                    Ok(Answer { code: 429, .. }) => {
                        tokio::time::sleep(Duration::from_millis(100)).await
                    }
                    Ok(Answer { code, body }) => {
                        panic!("{method} {path}: {code} {}", body.get("message").unwrap_or(&body))
                    }
                    Err(error) => panic!("{method} {path}: {error:#}"),
                }
            }
        })
        .await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.must("GET", path, None).await
    }

    pub async fn create(&self, collection: &str, object: &Value) -> Value {
        self.must("POST", collection, Some(object)).await
    }

    /// Applies a merge patch.
    pub async fn patch(&self, collection: &str, name: &str, patch: &Value) -> Value {
        self.must("PATCH", &format!("{collection}/{name}"), Some(patch)).await
    }

    /// Merges `status` into the status subresource, as a kubelet or controller would.
    pub async fn set_status(&self, collection: &str, name: &str, status: &Value) -> Value {
        self.patch(collection, &format!("{name}/status"), &json!({"status": status})).await
    }

    /// Changes an annotation, so that the object gets a new version.
    pub async fn touch(&self, collection: &str, name: &str) -> Value {
        self.patch(collection, name, &touch()).await
    }

    pub async fn delete(&self, collection: &str, name: &str) -> Value {
        self.must("DELETE", &format!("{collection}/{name}"), None).await
    }

    /// The items of a consistent list. `collection` may carry a query.
    pub async fn list(&self, collection: &str) -> Vec<Value> {
        serde_json::from_value(self.get(collection).await["items"].take())
            .expect("a list has items")
    }

    /// The current resourceVersion of a collection.
    pub async fn version(&self, collection: &str) -> String {
        let list = self.get(&format!("{collection}?limit=1")).await;
        list["metadata"]["resourceVersion"].as_str().expect("a list has a version").to_owned()
    }

    /// What a [`Replay`](crate::Replay) of this collection must arrive at.
    pub async fn state(&self, collection: &str) -> State {
        let entry = |item: &Value| {
            let [name, uid, version] = crate::replay::identify(item).map(str::to_owned);
            (name, (uid, version))
        };
        self.list(collection).await.iter().map(entry).collect()
    }

    /// The server's minor version, such as 34.
    pub async fn minor_version(&self) -> u32 {
        let version = self.get("/version").await;
        let minor =
            version["gitVersion"].as_str().and_then(|text| text.split('.').nth(1)?.parse().ok());
        minor.expect("the server names its version")
    }

    /// Creates a namespace with a new name.
    pub async fn namespace(&self) -> String {
        let name = format!("test-{:08x}", fastrand::u32(..));
        self.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await;
        name
    }

    /// Installs a namespaced, schemaless `v1` kind with a status subresource, and waits until it
    /// is served. Its plural is the kind in lower case plus `s`.
    pub async fn install_kind(&self, group: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        self.install_crd(&json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
            },
        }))
        .await;
    }

    /// Creates a CustomResourceDefinition, and waits until it is served and discoverable.
    pub async fn install_crd(&self, definition: &Value) {
        let created = self
            .create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            .await;
        let spec = &created["spec"];
        let [group, version, plural] =
            [&spec["group"], &spec["versions"][0]["name"], &spec["names"]["plural"]]
                .map(|field| field.as_str().expect("the server checked the definition"));
        let mentions = async |path: &str, word: &str| {
            let answer = self.send("GET", path, None).await;
            answer.is_ok_and(|answer| {
                answer.code == 200 && answer.body.to_string().contains(&format!("\"{word}\""))
            })
        };
        eventually("the new kind to be served", async || {
            mentions("/apis", group).await
                && mentions(&format!("/apis/{group}/{version}"), plural).await
                && mentions(&format!("/apis/{group}/{version}/{plural}"), "items").await
        })
        .await;
    }

    /// Makes `verbs` the only ones that `user` has on `resource` (`pods`, `jobs.batch`) in
    /// `namespace`, and waits until that is in force. An empty list revokes them all.
    pub async fn grant(&self, user: &User, namespace: &str, resource: &str, verbs: &[&str]) {
        let name = format!("{}-{}", user.name, resource.replace('/', "-"));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
        let rule = json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        let role = json!({"metadata": {"name": name}, "rules": if verbs.is_empty() { vec![] } else { vec![rule] }});
        let binding = json!({
            "metadata": {"name": name}, "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "User", "name": user.name}],
        });
        // RBAC objects are created on update.
        self.must("PUT", &format!("{rbac}/roles/{name}"), Some(&role)).await;
        self.must("PUT", &format!("{rbac}/rolebindings/{name}"), Some(&binding)).await;
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        for verb in ["get", "list", "watch"].iter().chain(verbs) {
            let access = json!({"namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb});
            let review = json!({"spec": {"user": user.name, "resourceAttributes": access}});
            eventually("the role to be in force", async || {
                let answer = self
                    .create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)
                    .await;
                answer["status"]["allowed"] == (verbs.contains(verb) || verbs.contains(&"*"))
            })
            .await;
        }
    }
}

pub(crate) fn touch() -> Value {
    json!({"metadata": {"annotations": {"touched": fastrand::u64(..).to_string()}}})
}
