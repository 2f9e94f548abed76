//! The fluent client.

mod discovery;
mod exactness;
mod examples;
mod filters;
mod interop;
#[cfg(feature = "kube-runtime-5")]
mod kube_controller;
mod manifests;
mod metadata;
mod pods;
mod refusals;
mod requests;
mod updates;
mod upgrades;
mod verbs;

use std::{fmt::Debug, path::Path};

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, ErrorKind, Query, Result};
use testkit::{Admin, ControlPlane, Proxy};

/// A namespace of its own on the shared server, and a client whose requests a proxy sees.
pub struct Bench {
    pub plane: &'static ControlPlane,
    pub admin: Admin,
    pub proxy: Proxy,
    pub client: Client,
    pub namespace: String,
}

impl Bench {
    pub async fn new() -> Self {
        let plane = ControlPlane::shared().await;
        let (admin, proxy) = (plane.admin(), Proxy::start(plane));
        let client = connect(&plane.kubeconfig_for(proxy.addr())).await;
        Self { plane, namespace: admin.namespace().await, admin, proxy, client }
    }

    pub fn configmaps(&self) -> Query<ConfigMap> {
        self.client.kind().in_namespace(&self.namespace)
    }

    pub fn path(&self, resource: &str) -> String {
        testkit::path(resource, &self.namespace)
    }

    pub async fn add_configmap(&self, name: &str) {
        self.admin.create(&self.path("configmaps"), &testkit::configmap(name, "1")).await;
    }
}

pub async fn connect(kubeconfig: &Path) -> Client {
    Client::builder().kubeconfig(kubeconfig).build().await.unwrap()
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
