//! Feeds a kube-rs reflector from a kube-vigil watch: `cargo run --example kube_reflector`.
//!
//! The same stream and store can drive `Controller::for_stream`, with `k8s.to_kube()` as the
//! reconciler's client.

use std::{collections::HashMap, future::ready, pin::pin};

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::runtime::{reflector, watcher};
use kube_vigil::{Client, Event, ObjectId};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let k8s = Client::infer().await?;
    let watch = k8s.kind::<ConfigMap>().in_namespace(k8s.default_namespace()).watch();
    let monitor = watch.monitor();

    // An error is a watch's last item, and the monitor keeps it.
    let events = watch.filter_map(|event| ready(event.ok()));
    let mut initial = Some(HashMap::new());
    let events = events.flat_map(move |event| stream::iter(translate(event, &mut initial)));
    let (store, writer) = reflector::store();
    let mut events = pin!(reflector(writer, events.map(Ok)));
    while let Some(event) = events.try_next().await? {
        if !matches!(event, watcher::Event::Init | watcher::Event::InitApply(_)) {
            let mut names: Vec<_> =
                store.state().iter().filter_map(|map| map.metadata.name.clone()).collect();
            names.sort();
            println!("store: {}", names.join(" "));
        }
    }
    monitor.health().last_error.map_or(Ok(()), |error| Err(error.into()))
}

/// Gathers the `initial` state by UID, as kube's has no deletions. After that a relist arrives as
/// plain differences, so the store is initialised only once.
fn translate(
    event: Event<ConfigMap>,
    initial: &mut Option<HashMap<String, ConfigMap>>,
) -> Vec<watcher::Event<ConfigMap>> {
    let object = event
        .object()
        .and_then(|object| object.decode().inspect_err(|error| eprintln!("{error}")).ok());
    match (event, initial.as_mut()) {
        (Event::Synced, _) => {
            let objects = initial.take().into_iter().flat_map(HashMap::into_values);
            let mut events = vec![watcher::Event::Init];
            events.extend(objects.map(watcher::Event::InitApply).chain([watcher::Event::InitDone]));
            events
        }
        (Event::Deleted { id, .. }, Some(initial)) => {
            initial.remove(id.uid());
            Vec::new()
        }
        (event, Some(initial)) => {
            initial.extend(event.id().map(|id| id.uid().to_owned()).zip(object));
            Vec::new()
        }
        (Event::Deleted { id, .. }, None) => {
            vec![watcher::Event::Delete(object.unwrap_or_else(|| tombstone(&id)))]
        }
        (_, None) => Vec::from_iter(object.map(watcher::Event::Apply)),
    }
}

/// A deletion that a relist found comes without a body.
fn tombstone(id: &ObjectId) -> ConfigMap {
    let metadata = ObjectMeta {
        name: Some(id.name().into()),
        namespace: id.namespace().map(Into::into),
        uid: Some(id.uid().into()),
        ..ObjectMeta::default()
    };
    ConfigMap { metadata, ..ConfigMap::default() }
}
