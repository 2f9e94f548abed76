//! The streams and stores that feed a kube-rs `Controller`.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    ResourceExt,
    runtime::{Controller, controller::Action, reflector::Store},
};
use kube_vigil::{
    DurationExt,
    interop::kube5::{controller_source, trigger_source},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use testkit::{ControlPlane, Relay, eventually, path, soon};
use tokio::sync::mpsc::unbounded_channel;

use crate::stage::Stage;

fn names<K: ResourceExt<DynamicType = ()> + Clone>(store: &Store<K>) -> Vec<String> {
    let mut names: Vec<_> = store.state().iter().map(|object| object.name_any()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn a_child_that_was_deleted_in_lost_history_reconciles_its_owner() {
    let plane = ControlPlane::private(&[]).await;
    let (stage, relay) = (Stage::on(&plane).await, Relay::start(plane.addr()));
    let (client, secrets) = (stage.client(relay.addr()).await, path("secrets", &stage.namespace));
    let uid = stage.create("owner").await["metadata"]["uid"].clone();
    stage.create("other").await;
    let (maps, store) =
        controller_source(&client.kind::<ConfigMap>().in_namespace(&stage.namespace));
    let (children, child_store) =
        trigger_source(&client.kind::<Secret>().in_namespace(&stage.namespace));

    let (calls, mut called) = unbounded_channel();
    let seen_children = child_store.clone();
    let reconcile = move |map: Arc<ConfigMap>, _| {
        calls.send(format!("{} {:?}", map.name_any(), names(&seen_children))).unwrap();
        async { Ok::<_, kube::Error>(Action::await_change()) }
    };
    let controller = Controller::for_stream(maps, store.clone()).owns_stream(children);
    let outcomes = controller.run(reconcile, |_, _, _| Action::await_change(), Arc::new(()));
    let running = tokio::spawn(outcomes.for_each(async |outcome| drop(outcome.unwrap())));
    let mut next_call = async || soon("a call", called.recv()).await.unwrap();
    let mut first = [next_call().await, next_call().await];
    first.sort();
    assert_eq!(first, ["other []", "owner []"]);

    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid});
    let child = json!({"metadata": {"name": "child", "ownerReferences": [owner]}});
    stage.admin.create(&secrets, &child).await;
    assert_eq!(next_call().await, "owner [\"child\"]");

    relay.refuse();
    stage.admin.delete(&secrets, "child").await;
    stage.delete("other").await;
    plane.expire().await;
    relay.heal();
    assert_eq!(next_call().await, "owner []");
    eventually("the deletion", async || names(&store) == ["owner"]).await;
    assert!(!running.is_finished());
    running.abort();
}

#[derive(kube::CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(
    group = "bridge.example.com",
    version = "v1",
    kind = "Gauge",
    namespaced,
    schema = "disabled"
)]
struct GaugeSpec {
    level: u8,
}

#[tokio::test]
async fn an_object_that_no_longer_fits_leaves_the_store() {
    let stage = Stage::shared().await;
    stage.admin.install_kind("bridge.example.com", "Gauge").await;
    let gauges =
        stage.client(stage.plane.addr()).await.kind::<Gauge>().in_namespace(&stage.namespace);
    let set = async |name: &str, level: u32| {
        // The answer does not fit the type either, but the write is made.
        let _ = gauges.clone().named(name).apply(&json!({"spec": {"level": level}})).await;
    };
    set("fits", 1).await;
    set("never", 1000).await;
    let (mut stream, store) = controller_source(&gauges);
    let monitor = stream.monitor();
    let mut caught_up = async || {
        monitor.catch_up(20.seconds()).await.unwrap();
        let waiting = std::iter::from_fn(|| stream.next().now_or_never().flatten());
        waiting.map(|gauge| gauge.unwrap().spec.level).collect::<Vec<_>>()
    };
    assert_eq!((caught_up().await, names(&store)), (vec![1], vec!["fits".into()]));
    set("fits", 1000).await;
    assert_eq!((caught_up().await, names(&store)), (vec![], vec![]));
    set("fits", 2).await;
    assert_eq!((caught_up().await, names(&store)), (vec![2], vec!["fits".into()]));
}

#[tokio::test]
async fn a_watch_that_cannot_fill_the_store_ends_with_its_cause() {
    let stage = Stage::shared().await;
    let (forbidden, resumed) =
        (stage.as_user(&stage.plane.user()).await, stage.direct().await.from_version("7"));
    for (query, cause) in [(forbidden, "403"), (resumed, "needs the whole state")] {
        let (stream, store) = controller_source(&query);
        let items: Vec<_> = soon("the end", stream.collect()).await;
        assert!(
            matches!(&items[..], [Err(error)] if error.to_string().contains(cause)),
            "{items:?}"
        );
        assert!(soon("the store's verdict", store.wait_until_ready()).await.is_err());
    }
}
