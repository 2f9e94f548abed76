//! Prints each change to the pods of a namespace, and the news of the connection beside them.
//!
//!     cargo run --example watch_pods -- default

use k8s_openapi::api::core::v1::Pod;
use kube_vigil::{Client, Event, Notice};

#[tokio::main]
async fn main() -> kube_vigil::Result<()> {
    let k8s = Client::infer().await?;
    let namespace = std::env::args().nth(1).unwrap_or_else(|| k8s.default_namespace().into());
    let mut watch = k8s.kind::<Pod>().in_namespace(namespace).watch();

    let mut notices = watch.notices();
    tokio::spawn(async move {
        while let Some(notice) = notices.next().await {
            if !matches!(notice, Notice::VersionAdvanced { .. }) {
                eprintln!("({notice})");
            }
        }
    });

    while let Some(event) = watch.next().await {
        match event? {
            Event::Added { object, .. } | Event::Modified { object, .. } => {
                let phase = object.decode()?.status.and_then(|status| status.phase);
                println!("{} is {}", object.id(), phase.unwrap_or_default().escape_debug());
            }
            Event::Deleted { id, .. } => println!("{id} is gone"),
            Event::Synced => println!("that is all for now"),
            _ => {}
        }
    }
    Ok(())
}
