//! The files that lead a client's in-cluster loader to the proxy.

use std::{
    fs::{self, File, TryLockError},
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
/// In the order of their removal.
const FILES: [&str; 3] = [TOKEN, NAMESPACE, AUTHORITY];
const STATE: &str = "kube-vigil.state";

pub struct ServiceAccount {
    directory: PathBuf,
    is_sidecar: bool,
    written: bool,
    _lock: Option<File>,
}

impl ServiceAccount {
    /// Refuses a directory that holds another's account, such as the pod's real one.
    pub fn claim(directory: &Path, is_sidecar: bool) -> Result<Self, Failure> {
        let directory = std::path::absolute(directory).context("--write-service-account")?;
        let refuse = |problem: &str| {
            Failure::error(format!("{} {problem}", directory.display()))
                .remedy("give --write-service-account an empty or a new directory")
        };
        if directory.exists() && !directory.is_dir() {
            return Err(refuse("is not a directory"));
        }
        fs::create_dir_all(&directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        // Not every system can open a directory or lock one, and there the proxy does without.
        let lock = File::open(&directory).ok();
        if lock.as_ref().is_some_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock))) {
            return Err(refuse("is in use by another proxy"));
        }
        let holds = |name: &str| directory.join(name).symlink_metadata().is_ok();
        let read = |name: &str| fs::read(directory.join(name)).unwrap_or_default();
        let is_marked = identity::is_our_authority(&read(AUTHORITY));
        let is_ours =
            |name: &str| is_marked && (name != TOKEN || identity::is_secret(&read(TOKEN)));
        if let Some(name) = FILES.into_iter().find(|name| holds(name) && !is_ours(name)) {
            return Err(refuse(&format!("holds a file {name} that is not the proxy's")));
        }
        if !is_sidecar && holds(STATE) {
            return Err(refuse("belongs to a sidecar, and would be emptied when the command ends"));
        }
        Ok(Self { directory, is_sidecar, written: false, _lock: lock })
    }

    /// Whether this is one of the files that it writes.
    pub fn owns(&self, path: &Path) -> bool {
        FILES.into_iter().chain([STATE]).any(|name| self.directory.join(name) == path)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn state_path(&self) -> PathBuf {
        self.directory.join(STATE)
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
            for name in FILES {
                let _ = fs::remove_file(self.directory.join(name));
            }
        }
    }
}
