//! What a cache costs with a watch in each of many namespaces.

use super::figures::{Table, rounded};
use super::meter::Metered;
use super::proxy::throttled;
use crate::shell;
use anyhow::Result;
use futures_util::{StreamExt, stream};
use serde_json::json;
use std::time::Duration;
use testkit::{Admin, ControlPlane, User, configmap, path};

const OBJECTS_EACH: usize = 10;
/// Long enough for each watch to be renewed and audited. A cache that turns stale exits, and its
/// memory then cannot be read.
const IDLE: Duration = Duration::from_secs(900);

/// The caches of both sizes idle side by side, each as a user whom the server may throttle.
pub async fn measure() -> Result<String> {
    let args = ["--package", "kube-vigil", "--example", "cache_pods"];
    let [program] = shell::build(true, &args, ["cache_pods"])?;
    let plane = ControlPlane::private(&[]).await;
    let admin = plane.admin();
    stream::iter(0..1000).for_each_concurrent(8, |number| add_namespace(&admin, number)).await;

    let mut caches = Vec::new();
    for (count, selector) in [(100, "size=few"), (1000, "size!=none,size")] {
        let user = plane.user();
        let_read(&admin, &user).await;
        let mut command = plane.command(&program, &plane.kubeconfig_as(plane.addr(), &user));
        command.args(["configmaps", selector]).env("PEER_QUIET", "1");
        let before = throttled(&admin).await?;
        let mut cache = Metered::start(command, plane.scratch())?;
        let sync = cache.synced(count * OBJECTS_EACH).await?;
        caches.push((count, user, cache, sync, throttled(&admin).await? - before));
    }
    let before: Vec<_> = caches.iter().map(|(_, user, ..)| plane.requests(user).len()).collect();
    let throttled_before = throttled(&admin).await?;
    tokio::time::sleep(IDLE).await;

    let columns = [
        "Namespaces",
        "Sync CPU, s",
        "Sync wall time, s",
        "429s in the sync",
        "Peak RSS, MiB",
        "Idle requests a minute, for each",
    ];
    let mut table = Table::new("Many namespaces", &columns);
    for ((count, user, cache, sync, refused), before) in caches.iter().zip(before) {
        let idle = (plane.requests(user).len() - before) as f64 / (IDLE.as_secs_f64() / 60.0);
        let [cpu, wall, rss, idle] =
            [sync.cpu, sync.wall, cache.peak_rss()?, idle / *count as f64].map(rounded);
        table.row(&[count, &cpu, &wall, refused, &rss, &idle]);
    }
    let refused = throttled(&admin).await? - throttled_before;
    Ok(format!("{}\n429s while they were idle: {refused}", table.finish()))
}

async fn add_namespace(admin: &Admin, number: usize) {
    let (name, size) = (format!("tenant-{number}"), if number < 100 { "few" } else { "many" });
    let metadata = json!({"name": name, "labels": {"size": size}});
    admin.create("/api/v1/namespaces", &json!({"metadata": metadata})).await;
    for object in 0..OBJECTS_EACH {
        let object = configmap(&format!("object-{object}"), &"x".repeat(1000));
        admin.create(&path("configmaps", &name), &object).await;
    }
}

async fn let_read(admin: &Admin, user: &User) {
    let (rbac, metadata) = ("/apis/rbac.authorization.k8s.io/v1", json!({"name": user.name}));
    let resources = ["configmaps", "namespaces"];
    let rule = json!({"apiGroups": [""], "resources": resources, "verbs": ["list", "watch"]});
    let role = json!({"metadata": metadata, "rules": [rule]});
    admin.create(&format!("{rbac}/clusterroles"), &role).await;
    let binding = json!({
        "metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": user.name},
        "subjects": [{"kind": "User", "name": user.name}],
    });
    admin.create(&format!("{rbac}/clusterrolebindings"), &binding).await;
}
