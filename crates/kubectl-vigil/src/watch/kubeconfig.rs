//! Leads a handler's kubectl to the cluster that is watched, as the same user and in the same namespace.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
};

use kube_vigil::{Client, KubeconfigExport};
use parking_lot::Mutex;

use crate::exit::Failure;

pub struct Kubeconfig(Mutex<(KubeconfigExport, Option<Arc<File>>)>);

/// It lasts for as long as a handler may read it.
pub struct File {
    pub path: PathBuf,
    text: String,
    _keeper: Keeper,
}

#[cfg(target_os = "linux")]
type Keeper = std::fs::File;
#[cfg(not(target_os = "linux"))]
type Keeper = tempfile::NamedTempFile;

impl Kubeconfig {
    pub fn of(client: &Client) -> Result<Self, Failure> {
        let kubeconfig = Self(Mutex::new((client.export_kubeconfig(), None)));
        kubeconfig.current().map_err(Failure::error)?;
        Ok(kubeconfig)
    }

    /// There is none while the handler would find the same by itself.
    pub fn current(&self) -> Result<Option<Arc<File>>, String> {
        let (exporter, file) = &mut *self.0.lock();
        if let Some(text) = exporter.current()
            && file.as_ref().is_none_or(|file| file.text != text)
        {
            let unwritten = |error| format!("cannot write the handler's kubeconfig: {error}");
            *file = Some(Arc::new(write(text).map_err(unwritten)?));
        }
        Ok(file.clone())
    }
}

/// In memory, so that credentials reach no disk and a read-only container needs no directory.
#[cfg(target_os = "linux")]
fn write(text: &str) -> io::Result<File> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    let mut file =
        Keeper::from(memfd_create("kubeconfig", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(text.as_bytes())?;
    // All handlers share it, so none may change it.
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    // `/proc` may be of another PID namespace than ours, and then knows us by another number.
    let process = std::fs::canonicalize("/proc/self")?;
    Ok(File {
        path: process.join(format!("fd/{}", file.as_raw_fd())),
        text: text.into(),
        _keeper: file,
    })
}

#[cfg(not(target_os = "linux"))]
fn write(text: &str) -> io::Result<File> {
    let mut file = Keeper::with_prefix("kube-vigil-")?;
    file.write_all(text.as_bytes())?;
    Ok(File { path: file.path().into(), text: text.into(), _keeper: file })
}
