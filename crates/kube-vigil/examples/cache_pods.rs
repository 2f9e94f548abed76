//! Caches a namespace's objects with default settings. It is our driver in the benchmarks.
//!
//!     cargo run --release --example cache_pods -- pods|configmaps|secrets NAMESPACE
//!
//! A NAMESPACE with `=` in it is a label selector for namespaces. It then exits once it is stale.
//!
//! By default it prints a line of JSON for each event. With `PEER_QUIET=1` it reads each object's
//! `status.phase` instead, prints `synced COUNT` once, and `done` after `PEER_EVENTS` events. With
//! `PEER_DECODE=1` as well, it decodes each object in full.

use std::{env, hint::black_box};

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube_vigil::{Client, Event, Kind, Notice, Notices};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;

#[derive(Deserialize)]
struct Phased {
    status: Option<Status>,
}

#[derive(Deserialize)]
struct Status {
    phase: Option<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    match &args[..] {
        [resource, namespace] if resource == "pods" => run::<Pod>(namespace).await,
        [resource, namespace] if resource == "configmaps" => run::<ConfigMap>(namespace).await,
        [resource, namespace] if resource == "secrets" => run::<Secret>(namespace).await,
        _ => anyhow::bail!("usage: cache_pods pods|configmaps|secrets NAMESPACE"),
    }
}

async fn run<K: Kind + DeserializeOwned + 'static>(namespace: &str) -> anyhow::Result<()> {
    let is_set = |name| env::var(name).is_ok_and(|value| value == "1");
    let (quiet, decode) = (is_set("PEER_QUIET"), is_set("PEER_DECODE"));
    let mut target: Option<u64> = env::var("PEER_EVENTS").ok().and_then(|count| count.parse().ok());

    let all = Client::infer().await?.kind::<K>();
    let query = if namespace.contains('=') {
        all.with_namespace_selector(namespace)
    } else {
        all.in_namespace(namespace)
    };
    let cache = query.cache().await?;
    if namespace.contains('=') {
        tokio::spawn(exit_when_stale(cache.monitors()[0].notices()));
    }
    let mut events = cache.subscribe();
    let (mut seen, mut synced) = (0, false);
    while let Some(event) = events.next().await {
        let event = event?;
        match event.object() {
            None => synced = true,
            Some(_) if !quiet => print(&event),
            Some(object) if decode => drop(black_box(object.decode()?)),
            Some(object) => {
                drop(black_box(object.view::<Phased>()?.status.and_then(|status| status.phase)))
            }
        }
        seen += u64::from(event.object().is_some());
        if quiet && matches!(event, Event::Synced) {
            println!("synced {}", cache.len()?);
        }
        if quiet && synced && target.take_if(|target| seen >= *target).is_some() {
            println!("done");
        }
    }
    Ok(())
}

/// A count of idle requests is worth nothing from a cache that has not stayed current.
async fn exit_when_stale(mut notices: Notices) {
    while let Some(notice) = notices.next().await {
        if let Notice::Stale { .. } = notice {
            eprintln!("{notice}");
            std::process::exit(1);
        }
    }
}

fn print<K>(event: &Event<K>) {
    let Some(id) = event.id() else { return };
    let event_type = match event {
        Event::Added { .. } => "ADDED",
        Event::Deleted { .. } => "DELETED",
        _ => "MODIFIED",
    };
    let metadata =
        json!({"name": id.name(), "uid": id.uid(), "resourceVersion": id.resource_version()});
    println!("{}", json!({"type": event_type, "object": {"metadata": metadata}}));
}
