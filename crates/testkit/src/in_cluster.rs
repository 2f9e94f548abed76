//! A program that sees a service account where a pod has it.

use crate::ControlPlane;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// The tmpfs also hides the machine's own service account, if it has one.
const MOUNT_AND_RUN: &str = r#"set -e
account=/var/run/secrets/kubernetes.io/serviceaccount
mount -t tmpfs tmpfs /var/run
mkdir -p $account
mount --bind "$0" $account
exec "$@""#;

/// Runs `program` in a mount namespace, with `account` at the usual path, no kubeconfig, and the
/// in-cluster variables pointing at this port of loopback. It needs Linux.
pub fn in_cluster(
    plane: &ControlPlane,
    account: &Path,
    port: u16,
    program: impl AsRef<OsStr>,
) -> Command {
    let mut command = plane.command("unshare", Path::new(""));
    command
        .args(["--map-root-user", "--mount", "sh", "-c", MOUNT_AND_RUN])
        .arg(account)
        .arg(program);
    command.env_remove("KUBECONFIG").env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("KUBERNETES_SERVICE_PORT", port.to_string());
    command
}
