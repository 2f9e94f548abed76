//! The kubeconfig that leads a client to the proxy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{files::write_private, identity::Identity};
use crate::exit::Failure;

/// The name of the cluster, the user and the context. It marks a file as ours to replace.
const NAME: &str = "kube-vigil-proxy";

pub struct Kubeconfig {
    path: PathBuf,
    /// A wrapped command's private directory. A sidecar has none, and its files stay.
    scratch: Option<TempDir>,
    written: bool,
}

impl Kubeconfig {
    /// Refuses a path that holds anything but an earlier proxy's kubeconfig.
    pub fn claim(path: Option<&Path>, is_sidecar: bool) -> Result<Self, Failure> {
        let mut directory = tempfile::Builder::new();
        #[cfg(unix)]
        directory.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let scratch =
            (!is_sidecar).then(|| directory.prefix("kube-vigil-proxy-").tempdir()).transpose();
        let scratch = scratch.context("cannot make a temporary directory; check TMPDIR")?;
        let default = scratch.as_ref().map(|scratch| scratch.path().join("kubeconfig"));
        let path = path.map(Path::to_owned).or(default).unwrap_or_default();
        let this = Self {
            path: std::path::absolute(path).context("--write-kubeconfig")?,
            scratch,
            written: false,
        };

        let refuse = |problem| {
            Failure::error(format!("{} {problem}", this.path.display())).remedy(
                "give --write-kubeconfig a new file; the cluster's own goes to --kubeconfig",
            )
        };
        if !is_sidecar && this.state_path().exists() {
            return Err(refuse("belongs to a sidecar, and would be removed when the command ends"));
        }
        match fs::metadata(&this.path) {
            Ok(about) if !about.is_file() => Err(refuse("is not a regular file")),
            Ok(about) if about.len() > 0 && !is_ours(&this.path) => {
                Err(refuse("exists, and is not a kubeconfig of the proxy's"))
            }
            _ => Ok(this),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn scratch(&self) -> Option<&Path> {
        self.scratch.as_ref().map(TempDir::path)
    }

    pub fn write(&mut self, identity: &Identity, namespace: &str) -> anyhow::Result<()> {
        let authority = BASE64_STANDARD.encode(&identity.authority);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": NAME,
            "clusters": [{"name": NAME, "cluster": {"server": identity.url(), "certificate-authority-data": authority}}],
            "users": [{"name": NAME, "user": {"token": identity.token}}],
            "contexts": [{"name": NAME, "context": {"cluster": NAME, "user": NAME, "namespace": namespace}}],
        });
        write_private(&self.path, &format!("{config:#}\n"))?;
        self.written = true;
        Ok(())
    }

    pub fn state_path(&self) -> PathBuf {
        self.path.with_added_extension("state")
    }
}

impl Drop for Kubeconfig {
    fn drop(&mut self) {
        if self.written && self.scratch.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A client may have rewritten it as YAML. One with other entries merged in is no longer ours.
fn is_ours(path: &Path) -> bool {
    let config: Option<Value> =
        fs::read_to_string(path).ok().and_then(|text| serde_saphyr::from_str(&text).ok());
    let only_ours = |list: &Value| matches!(list.as_array().map(Vec::as_slice), Some([entry]) if entry["name"] == NAME);
    config.is_some_and(|config| only_ours(&config["clusters"]) && only_ours(&config["users"]))
}
