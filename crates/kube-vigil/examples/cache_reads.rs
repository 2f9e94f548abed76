//! Reads a cache of pods in each of the ways that it offers. The benchmark measures it from outside.
//!
//!     cargo run --release --example cache_reads -- NAMESPACE
//!
//! It names each step, waits for Enter, does it, prints the number of reads, and waits again.

use std::{env, hint::black_box, io};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube_vigil::{Cache, Client, Object};
use serde::Deserialize;

#[derive(Deserialize)]
struct Phased {
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    phase: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let namespace = env::args().nth(1).context("usage: cache_reads NAMESPACE")?;
    let pods = Client::infer().await?.kind::<Pod>().in_namespace(&namespace);

    let cache = pods.cache().await?;
    read_all("`get`, version and one label", &cache, 50, |pod| {
        Ok(pod.resource_version().len() + pod.label("team").map_or(0, str::len))
    })?;
    read_all("`get`, `view` of `status.phase`", &cache, 2, |pod| {
        Ok(pod.view::<Phased>()?.status.phase)
    })?;
    read_all("`get`, `decode`", &cache, 1, |pod| Ok(pod.decode()?))?;

    pause("An audit")?;
    let monitor = &cache.monitors()[0];
    monitor.audit_now();
    monitor.until(|health| health.counters.audits > 0).await?;
    pause(cache.len()?)?;
    drop(cache);

    let json_only = Client::builder().json_only().build().await?;
    let cache = json_only.kind::<Pod>().in_namespace(&namespace).cache().await?;
    read_all("`json_only`: `get`, `decode`", &cache, 1, |pod| Ok(pod.decode()?))?;
    drop(cache);

    let cache = pods.cache().keep_decoded().await?;
    read_all("`keep_decoded`: first `decode_shared`", &cache, 1, |pod| Ok(pod.decode_shared()?))?;
    read_all("`keep_decoded`: each later one", &cache, 50, |pod| Ok(pod.decode_shared()?))?;
    println!("done");
    Ok(())
}

fn read_all<T>(
    step: &str,
    cache: &Cache<Pod>,
    rounds: usize,
    read: impl Fn(&Object<Pod>) -> Result<T>,
) -> Result<()> {
    let ids: Vec<_> = cache.list()?.iter().map(|pod| pod.id().clone()).collect();
    pause(step)?;
    for id in ids.iter().cycle().take(rounds * ids.len()) {
        let pod = cache.get(id.namespace().unwrap_or_default(), id.name())?;
        black_box(read(&pod.with_context(|| format!("{id} is gone"))?)?);
    }
    pause(rounds * ids.len())
}

fn pause(line: impl std::fmt::Display) -> Result<()> {
    println!("{line}");
    io::stdin().read_line(&mut String::new())?;
    Ok(())
}
