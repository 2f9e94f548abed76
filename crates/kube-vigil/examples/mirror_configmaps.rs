//! Keeps a directory in step with a namespace's ConfigMaps, one file each.
//!
//! Kill it, change or delete some ConfigMaps, and start it again: it does only what it missed.
//!
//! ```sh
//! cargo run --example mirror_configmaps -- NAMESPACE DIRECTORY
//! ```

use std::{io::ErrorKind, path::PathBuf};

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, Event, FileCheckpoint};
use tokio::fs;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (namespace, directory) =
        args.next().zip(args.next()).context("give NAMESPACE DIRECTORY")?;
    let directory = PathBuf::from(directory);
    fs::create_dir_all(&directory).await?;
    let checkpoint = FileCheckpoint::open(directory.join(".state")).await?;

    let k8s = Client::infer().await?;
    let handling = k8s
        .kind::<ConfigMap>()
        .in_namespace(namespace)
        .watch_with(move |event| mirror(directory.clone(), event))
        .concurrency(4)
        .checkpoint(checkpoint)
        .on_failure(|failure| eprintln!("{failure}"))
        .start()
        .await?;

    tokio::select! {
        ended = handling.ended() => ended?,
        _ = tokio::signal::ctrl_c() => handling.shutdown().await?,
    }
    Ok(())
}

/// An event may come twice, so doing it twice must do no harm.
async fn mirror(directory: PathBuf, event: Event<ConfigMap>) -> anyhow::Result<()> {
    let file = |name: &str| directory.join(format!("{name}.json"));
    match event {
        Event::Added { object, .. } | Event::Modified { object, .. } => {
            let data = object.decode()?.data.unwrap_or_default();
            fs::write(file(object.name()), serde_json::to_vec_pretty(&data)?).await?;
            println!("wrote {}", object.name());
        }
        Event::Deleted { id, .. } => match fs::remove_file(file(id.name())).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => println!("removed {}", id.name()),
        },
        _ => {}
    }
    Ok(())
}
