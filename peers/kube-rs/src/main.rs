//! kube-rs peer: watcher + default_backoff + reflector store, default settings.
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    core::NamespaceResourceScope,
    runtime::{WatchStreamExt, reflector, watcher, watcher::Event},
};
use std::{collections::HashMap, env, fmt::Debug, hint::black_box};

/// name -> (uid, resourceVersion)
type Keys = HashMap<String, (Option<String>, Option<String>)>;

// Rust's stdout is line-buffered, even into a pipe.
fn emit(kind: &str, name: &str, (uid, rv): &(Option<String>, Option<String>)) {
    let meta = serde_json::json!({"name": name, "uid": uid, "resourceVersion": rv});
    println!(r#"{{"type":"{kind}","object":{{"metadata":{meta}}}}}"#);
}

async fn run<K>(client: Client, ns: &str, phase: fn(&K) -> Option<&str>)
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Send
        + Sync
        + serde::de::DeserializeOwned
        + 'static,
{
    let quiet = env::var("PEER_QUIET").is_ok_and(|v| v == "1");
    let target: Option<u64> = env::var("PEER_EVENTS").ok().and_then(|v| v.parse().ok());
    let (store, writer) = reflector::store::<K>();
    let mut stream = watcher(Api::<K>::namespaced(client, ns), watcher::Config::default())
        .default_backoff()
        .reflect(writer)
        .boxed();
    let (mut count, mut synced, mut done) = (0u64, false, false);
    let mut known = Keys::new(); // stays empty in quiet mode

    while let Some(event) = stream.next().await {
        let event = match event {
            Ok(event) => event,
            Err(err) => {
                eprintln!("error: {err}");
                continue;
            }
        };
        if quiet {
            match &event {
                Event::InitApply(o) | Event::Apply(o) | Event::Delete(o) => {
                    black_box(phase(o).map(|p| p == "Running"));
                    count += 1;
                }
                Event::InitDone if !synced => {
                    synced = true;
                    println!("synced {}", store.len());
                }
                _ => {}
            }
            if synced && !done && target.is_some_and(|t| count >= t) {
                done = true;
                println!("done");
            }
            continue;
        }
        match &event {
            Event::Init => {}
            Event::InitApply(o) | Event::Apply(o) => {
                let (name, ids) = (o.name_any(), (o.uid(), o.resource_version()));
                let modified = matches!(event, Event::Apply(_)) && known.contains_key(&name);
                emit(if modified { "MODIFIED" } else { "ADDED" }, &name, &ids);
                known.insert(name, ids);
            }
            Event::Delete(o) => {
                known.remove(&o.name_any());
                emit("DELETED", &o.name_any(), &(o.uid(), o.resource_version()));
            }
            Event::InitDone => known.retain(|name, ids| {
                let kept = store.get(&reflector::ObjectRef::new(name).within(ns)).is_some();
                if !kept {
                    emit("DELETED", name, ids);
                }
                kept
            }),
        }
    }
    eprintln!("error: watcher stream ended");
    std::future::pending().await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let in_cluster = env::var("PEER_IN_CLUSTER").is_ok_and(|v| v == "1");
    let config = if in_cluster { Config::incluster()? } else { Config::infer().await? };
    let client = Client::try_from(config)?;
    match args[..] {
        ["pods", ns] => run::<Pod>(client, ns, |p| p.status.as_ref()?.phase.as_deref()).await,
        ["configmaps", ns] => run::<ConfigMap>(client, ns, |_| None).await,
        ["secrets", ns] => run::<Secret>(client, ns, |_| None).await,
        _ => return Err("usage: <configmaps|pods|secrets> <namespace>".into()),
    }
    Ok(())
}
