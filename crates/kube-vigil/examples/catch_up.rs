//! Passes a cache's barrier for each line on stdin. The benchmark writes, and measures it.
//!
//!     cargo run --release --example catch_up -- NAMESPACE
//!
//! Each line is a ConfigMap's name. The answer is the seconds that `catch_up` took, and then the
//! object's version in the cache, or `gone`.

use std::{env, io, time::Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, DurationExt};

#[tokio::main]
async fn main() -> Result<()> {
    let namespace = env::args().nth(1).context("usage: catch_up NAMESPACE")?;
    let cache = Client::infer().await?.kind::<ConfigMap>().in_namespace(&namespace).cache().await?;
    println!("synced");
    for name in io::stdin().lines() {
        let (name, began) = (name?, Instant::now());
        cache.catch_up(30.seconds()).await?;
        let seen = cache.get(&namespace, &name)?;
        let version = seen.as_ref().map_or("gone", |object| object.resource_version());
        println!("{} {version}", began.elapsed().as_secs_f64());
    }
    Ok(())
}
