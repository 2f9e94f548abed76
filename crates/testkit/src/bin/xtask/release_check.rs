//! `cargo xtask release-check`: what only a release needs, and what repeats the tests in another form.

use crate::{compat, demo, install_check, shell};
use anyhow::Result;
use testkit::go;

pub async fn run() -> Result<()> {
    lint_peers()?;
    demo::run(&demo::Options::default()).await?;
    compat::run().await?;
    install_check::run(&install_check::Options { packaged: true }).await?;
    println!("ok: all checks for a release have passed");
    Ok(())
}

/// These build other projects' clients, which takes minutes. `.ci/run` has the peers' quick lints.
fn lint_peers() -> Result<()> {
    let mut clippy = shell::cargo();
    clippy.args(["clippy", "--locked", "--manifest-path", "peers/kube-rs-operator/Cargo.toml"]);
    shell::run(clippy.args(["--target-dir", "target", "--", "-D", "warnings"]))?;
    for peer in ["peers/client-go", "peers/controller-runtime"] {
        shell::run(go()?.args(["vet", "./..."]).current_dir(shell::root().join(peer)))?;
    }
    println!("ok: the peers pass their linters");
    Ok(())
}
