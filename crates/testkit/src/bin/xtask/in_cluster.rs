//! `cargo xtask in-cluster`: each peer's in-cluster loader leads to the proxy.

use crate::observer::Observer;
use crate::peers::Peer;
use crate::shell;
use crate::sidecar::Sidecar;
use anyhow::{Context, Result, anyhow, ensure};
use std::path::Path;
use std::time::{Duration, Instant};
use testkit::{ControlPlane, PATIENCE, Relay, configmap, in_cluster, path};

/// No peer gets over a silent drop this soon by itself.
const RECOVERY: Duration = Duration::from_secs(20);

pub async fn run(peers: &[Peer]) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "mount namespaces need Linux");
    let (command, plane) = (shell::build_command(false)?, ControlPlane::private(&[]).await);
    for peer in if peers.is_empty() { &Peer::ALL } else { peers } {
        let took = try_peer(&plane, &command, *peer).await.context(peer.title())?;
        println!("{}: right again {:.1} s after a silent drop", peer.title(), took.as_secs_f64());
    }
    Ok(())
}

async fn try_peer(plane: &ControlPlane, command: &Path, peer: Peer) -> Result<Duration> {
    let (admin, relay, driver) = (plane.admin(), Relay::start(plane.addr()), peer.build()?);
    let namespace = admin.namespace().await;
    let sidecar = Sidecar::start(plane, command, &plane.kubeconfig_for(relay.addr())).await?;
    let mut client = in_cluster(plane, &sidecar.account, sidecar.addr.port(), &driver.program);
    client.args(&driver.script).args(["configmaps", &namespace]).env("PEER_IN_CLUSTER", "1");
    let observer = Observer::start(&mut client, false, |_| {})?;

    let collection = path("configmaps", &namespace);
    let sees = async |name: &str, patience: Duration| {
        admin.create(&collection, &configmap(name, "1")).await;
        let state = admin.state(&collection).await;
        let seen = observer.reaches(&state, Instant::now() + patience).await;
        seen.map_err(|miss| anyhow!("it missed the object {name}: {miss:?}"))
    };
    sees("listed", PATIENCE).await?;
    sees("watched", PATIENCE).await?;
    relay.freeze();
    let dropped_at = Instant::now();
    Ok(sees("after-the-drop", RECOVERY).await? - dropped_at)
}
