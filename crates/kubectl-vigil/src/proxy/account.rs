//! The files that lead a client's in-cluster loader to the proxy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;

use super::{
    files::write_for_pod,
    identity::{self, Identity},
};
use crate::exit::Failure;

/// It is written first and removed last, because it marks the others as ours.
const AUTHORITY: &str = "ca.crt";
const NAMESPACE: &str = "namespace";
/// It is written last, so that whoever waits for it finds the others.
const TOKEN: &str = "token";

pub struct ServiceAccount {
    directory: PathBuf,
    is_sidecar: bool,
    written: bool,
}

impl ServiceAccount {
    /// Refuses a directory that holds another's account, such as the pod's real one.
    pub fn claim(directory: &Path, is_sidecar: bool) -> Result<Self, Failure> {
        let directory = std::path::absolute(directory).context("--write-service-account")?;
        let this = Self { directory, is_sidecar, written: false };
        let refuse = |problem: &str| {
            Failure::error(format!("{} {problem}", this.directory.display()))
                .remedy("give --write-service-account an empty or a new directory")
        };
        let holds = |name: &str| this.directory.join(name).symlink_metadata().is_ok();
        let authority = fs::read(this.directory.join(AUTHORITY));
        let is_ours = authority.is_ok_and(|pem| identity::is_our_authority(&pem));
        if this.directory.exists() && !this.directory.is_dir() {
            return Err(refuse("is not a directory"));
        }
        if let Some(name) = [TOKEN, AUTHORITY, NAMESPACE].into_iter().find(|name| holds(name))
            && !is_ours
        {
            return Err(refuse(&format!("holds a file {name} that is not the proxy's")));
        }
        if !is_sidecar && this.state_path().exists() {
            return Err(refuse("belongs to a sidecar, and would be emptied when the command ends"));
        }
        Ok(this)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn state_path(&self) -> PathBuf {
        self.directory.join("kube-vigil.state")
    }

    /// No newline ends the namespace or the token, since not every loader trims one.
    pub fn write(&mut self, identity: &Identity, namespace: &str) -> anyhow::Result<()> {
        self.written = true;
        write_for_pod(&self.directory.join(AUTHORITY), &identity.authority)?;
        write_for_pod(&self.directory.join(NAMESPACE), namespace)?;
        write_for_pod(&self.directory.join(TOKEN), &identity.token)
    }
}

impl Drop for ServiceAccount {
    fn drop(&mut self) {
        if self.written && !self.is_sidecar {
            for name in [TOKEN, NAMESPACE, AUTHORITY] {
                let _ = fs::remove_file(self.directory.join(name));
            }
        }
    }
}
