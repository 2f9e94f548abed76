//! Takes a ConfigMap through its life in the current namespace: `cargo run --example client`.

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, Patch};
use serde_json::json;

#[tokio::main]
async fn main() -> kube_vigil::Result<()> {
    let k8s = Client::infer().await?;
    let maps = k8s.kind::<ConfigMap>().in_namespace(k8s.default_namespace());
    let map = maps.clone().named("kube-vigil-example");

    map.apply(&json!({"data": {"greeting": "hello"}})).await?;
    map.patch(Patch::merge(json!({"metadata": {"labels": {"example": "client"}}}))).await?;
    // If someone else writes in between, the closure runs again on their version.
    map.update(|map| {
        map.data.get_or_insert_default().entry("greeting".into()).or_default().push('!');
    })
    .await?;

    for object in maps.with_label("example", "client").list().await? {
        println!("{}: {:?}", object.id(), object.decode()?.data.unwrap_or_default());
    }
    println!("deleted: {:?}", map.delete().await?);

    // A kind that is known only at run time has the same verbs.
    let kind = k8s.resolve("ns").await?;
    println!("{} namespaces", k8s.dynamic(kind).list().await?.len());
    Ok(())
}
