//! Sessions against a real API server, driven as a binding would.

mod calls;
mod feeds;
mod options;
mod starting;

use std::{collections::BTreeMap, future::poll_fn, path::PathBuf};

use kube_vigil_host::{Error, Feed, Host, Result, Session};
use serde_json::{Value, json};
use testkit::{Admin, ControlPlane, Relay, path, soon};

/// A host whose names differ from Rust's in every word.
fn spelling(name: &str) -> String {
    name.to_uppercase()
}

fn host(variables: BTreeMap<String, String>) -> Host {
    Host { spelling, variables, extra_authorities: String::new() }
}

fn details(error: Error) -> (String, String) {
    let details = error.details(spelling);
    ["kind", "message"].map(|field| details[field].as_str().unwrap().to_owned()).into()
}

/// A namespace of the test's own, and a link to the server that can break.
struct Stage {
    admin: Admin,
    relay: Relay,
    kubeconfig: PathBuf,
    configmaps: String,
}

impl Stage {
    async fn new() -> Self {
        let plane = ControlPlane::shared().await;
        let (admin, relay) = (plane.admin(), Relay::start(plane.addr()));
        let namespace = admin.namespace().await;
        let kubeconfig = plane.kubeconfig_in(relay.addr(), plane.token(), &namespace);
        Self { admin, relay, kubeconfig, configmaps: path("configmaps", &namespace) }
    }

    fn session(&self, purpose: &str, options: Value) -> Session {
        let variables =
            BTreeMap::from([("KUBECONFIG".into(), self.kubeconfig.display().to_string())]);
        Session::new(purpose, r#""cm""#, &options.to_string(), host(variables)).unwrap()
    }

    async fn create(&self, name: &str) {
        let object = json!({"metadata": {"name": name}, "data": {"value": "first"}});
        self.admin.create(&self.configmaps, &object).await;
    }

    async fn set(&self, name: &str, value: &str) {
        self.admin.patch(&self.configmaps, name, &json!({"data": {"value": value}})).await;
    }

    async fn delete(&self, name: &str) {
        self.admin.delete(&self.configmaps, name).await;
    }
}

/// Such as `ADDED a first`.
fn summary(event: &Value) -> String {
    let object = &event["object"];
    let words = [&event["type"], &object["metadata"]["name"], &object["data"]["value"]];
    words.iter().filter_map(|word| word.as_str()).collect::<Vec<_>>().join(" ")
}

async fn next_item(feed: &Feed) -> Option<Result<Value>> {
    let taken = poll_fn(|cx| {
        feed.wake_by(cx.waker().clone());
        feed.take()
    });
    soon("an item", taken).await.map(|item| Ok(item?.parse().unwrap()))
}

async fn next_event(feed: &Feed) -> String {
    summary(&next_item(feed).await.unwrap().unwrap())
}
