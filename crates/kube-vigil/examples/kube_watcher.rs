//! The watcher of kube-rs, unchanged, on a kube-vigil connection. It prints each event of the
//! ConfigMaps as a line of JSON.
//!
//!     cargo run --example kube_watcher -- NAMESPACE

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde_json::json;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // This line takes the place of `kube::Client::try_default()`.
    let client = kube_vigil::Client::infer().await?.to_kube();

    let namespace = std::env::args().nth(1).unwrap_or(client.default_namespace().into());
    let maps = Api::<ConfigMap>::namespaced(client, &namespace);
    let mut events = watcher(maps, watcher::Config::default()).default_backoff().boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitApply(map)) => println!("{}", json!({"type": "ADDED", "object": map})),
            Ok(Event::Apply(map)) => println!("{}", json!({"type": "MODIFIED", "object": map})),
            Ok(Event::Delete(map)) => println!("{}", json!({"type": "DELETED", "object": map})),
            Ok(Event::Init | Event::InitDone) => {}
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(())
}
