//! Processes and directories that cannot outlive the program that made them.
//!
//! Statics are never dropped and a killed program drops nothing. So on Unix each has a guard: a
//! shell that waits for the end of a pipe that only this program holds, and then cleans up.

use anyhow::{Context, Result};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Makes `command` see `kubeconfig` and no other cluster, proxy or home directory.
pub fn isolate<'c>(command: &'c mut Command, kubeconfig: &Path, home: &Path) -> &'c mut Command {
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    for name in [
        "KUBERNETES_SERVICE_HOST",
        "KUBERNETES_SERVICE_PORT",
        "KUBERNETES_MASTER",
        "KUBERC",
        "KUBECTL_KUBERC",
        "XDG_CACHE_HOME",
    ] {
        command.env_remove(name);
    }
    command.env("KUBECONFIG", kubeconfig).env("HOME", home).env("USERPROFILE", home)
}

/// A child process that is killed, with its descendants, on drop and when this program ends.
pub struct Process {
    /// For its pipes and its id.
    pub child: Child,
    guard: Option<Child>,
}

impl Process {
    /// Starts `command` in a process group of its own.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let guard = guard("kill -9 0", Path::new(""))?;
        #[cfg(unix)]
        if let Some(guard) = &guard {
            std::os::unix::process::CommandExt::process_group(command, guard.id().try_into()?);
        }
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, guard })
    }

    /// Starts `command`, appending its output to `log`.
    pub fn logged(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        Self::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))
    }

    /// How the process ended, if it has.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("ask for a child's status")
    }

    /// Runs `work` while the process stands still. Only Unix can stop a process.
    pub(crate) fn while_paused<T>(&self, work: impl FnOnce() -> T) -> T {
        self.pause();
        let result = work();
        self.resume();
        result
    }

    pub fn pause(&self) {
        #[cfg(unix)]
        self.signal(rustix::process::Signal::STOP);
    }

    pub fn resume(&self) {
        #[cfg(unix)]
        self.signal(rustix::process::Signal::CONT);
    }

    /// Asks it to end, as the kubelet does. Only Unix can.
    pub fn terminate(&self) {
        #[cfg(unix)]
        self.signal(rustix::process::Signal::TERM);
    }

    #[cfg(unix)]
    fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .expect("signal a child");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if let Some(guard) = &mut self.guard {
            // Waiting closes the pipe.
            let _ = guard.wait();
        }
    }
}

/// A temporary directory that is removed on drop and when this program ends.
pub struct Scratch {
    dir: tempfile::TempDir,
    guard: Option<Child>,
    files: AtomicUsize,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("kube-vigil-").tempdir()?;
        // The second try is for a server that was still writing during the first.
        let guard = guard(r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#, dir.path())?;
        Ok(Self { dir, guard, files: AtomicUsize::new(0) })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// A path inside the directory that no other call returns.
    pub fn fresh(&self, name: &str) -> PathBuf {
        self.path().join(format!("{}-{name}", self.files.fetch_add(1, Ordering::Relaxed)))
    }

    /// Writes a new file whose name ends in `name`.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.fresh(name);
        fs::write(&path, contents)
            .unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(guard) = &mut self.guard {
            let _ = guard.wait();
        }
    }
}

#[cfg(unix)]
fn guard(cleanup: &str, argument: &Path) -> Result<Option<Child>> {
    use std::os::unix::process::CommandExt;
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(format!("trap '' HUP INT TERM; read _; {cleanup}"))
        .arg("guard")
        .arg(argument);
    shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(Some(shell.spawn().context("cannot run /bin/sh")?))
}

#[cfg(not(unix))]
fn guard(_cleanup: &str, _argument: &Path) -> Result<Option<Child>> {
    Ok(None)
}

/// The last lines of a log, for a failure message.
pub(crate) fn tail(log: &Path) -> String {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(15)..].join("\n")
}
