//! Applies the manifests of a file or a directory: `cargo run --example apply -- PATH`.
//!
//! With `--print` after the path, it prints each object as a line of JSON and needs no cluster.

use kube_vigil::{Client, Manifest};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [path] => {
            let manifests = Manifest::read(path)?;
            Client::infer().await?.apply_manifests(&manifests).await?;
            manifests.iter().for_each(|manifest| println!("applied {manifest}"));
        }
        [path, flag] if flag == "--print" => {
            Manifest::read(path)?.iter().for_each(|manifest| println!("{}", manifest.object()));
        }
        _ => anyhow::bail!("usage: apply PATH [--print]"),
    }
    Ok(())
}
