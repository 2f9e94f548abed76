//! A kube-rs `Controller` on a kube-vigil watch. It prints each ConfigMap that it reconciles.
//!
//!     cargo run --example kube_controller --features kube-runtime-5

use std::sync::Arc;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    runtime::{Controller, controller::Action},
};
use kube_vigil::{Client, DurationExt, Monitor, State, interop::kube5::controller_source};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let k8s = Client::infer().await?;
    let maps = k8s.kind::<ConfigMap>().in_namespace(k8s.default_namespace());
    let (stream, store) = controller_source(&maps);
    let monitor = Arc::new(stream.monitor());
    let retry = |_, _: &kube::Error, _| Action::requeue(5.seconds());
    let outcomes = Controller::for_stream(stream, store).run(reconcile, retry, monitor.clone());
    outcomes.for_each(async |_| {}).await;
    // The controller ends only when the watch has given up.
    monitor.health().last_error.map_or(Ok(()), |error| Err(error.into()))
}

async fn reconcile(map: Arc<ConfigMap>, monitor: Arc<Monitor>) -> kube::Result<Action> {
    if monitor.health().state == State::Stale {
        return Ok(Action::requeue(5.seconds()));
    }
    println!("reconciling {}", map.name_any());
    Ok(Action::await_change())
}
