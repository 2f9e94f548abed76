//! Runs the wrapped command, and stands in for it towards whoever started us.

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    process::ExitStatus,
};

use anyhow::Context;
use tokio::process::{Child, Command};

use super::kubeconfig::Kubeconfig;
use crate::exit::{self, Failure, Outcome};

/// As in a shell.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Launcher {
    command: Command,
    #[cfg(unix)]
    signals: tokio::sync::mpsc::UnboundedReceiver<Caught>,
}

#[cfg(unix)]
struct Caught {
    signal: rustix::process::Signal,
    /// The terminal sent it, to our whole process group.
    was_typed: bool,
}

impl Launcher {
    /// From here on, signals are kept for the command.
    pub fn new((program, arguments): (&OsString, &[OsString])) -> Result<Self, Failure> {
        let mut command = Command::new(program);
        command.args(arguments).kill_on_drop(true);
        Ok(Self {
            command,
            #[cfg(unix)]
            signals: catch_signals().context("cannot catch signals")?,
        })
    }

    pub fn set_variable(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.command.env(name, value);
    }

    pub fn spawn(&mut self, kubeconfig: &Kubeconfig) -> Result<Child, Failure> {
        self.command.env("KUBECONFIG", kubeconfig.path());
        // kubectl caches discovery by port, and ours will lead to another cluster one day.
        if let Some(scratch) = kubeconfig.scratch() {
            self.command.env("KUBECACHEDIR", scratch.join("cache"));
        }
        // Not every client exempts loopback by itself.
        if ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"]
            .iter()
            .any(|name| variable(name).is_some())
        {
            for (name, twin) in [("NO_PROXY", "no_proxy"), ("no_proxy", "NO_PROXY")] {
                self.command.env(name, exempt_loopback(variable(name).or_else(|| variable(twin))));
            }
        }

        self.command.spawn().map_err(|error| {
            let code =
                if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
            Failure::new(
                code,
                format!("cannot run {}: {error}", self.command.as_std().get_program().display()),
            )
        })
    }

    pub async fn see_out(mut self, child: Child) -> Outcome {
        Ok(exit_code(self.wait(child).await.context("lost track of the command")?))
    }

    #[cfg(unix)]
    async fn wait(&mut self, mut child: Child) -> io::Result<ExitStatus> {
        use rustix::process::{Pid, getpgid, getpgrp, kill_process};
        loop {
            tokio::select! {
                status = child.wait() => return status,
                Some(Caught { signal, was_typed }) = self.signals.recv() => {
                    let process = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
                    // A second Ctrl-C often means "abort", so the command must not get one twice.
                    let has_it = |process| was_typed && getpgid(Some(process)) == Ok(getpgrp());
                    if let Some(process) = process.filter(|process| !has_it(*process)) {
                        let _ = kill_process(process, signal);
                    }
                }
            }
        }
    }

    /// The console gives Ctrl-C to the command itself.
    #[cfg(not(unix))]
    async fn wait(&mut self, mut child: Child) -> io::Result<ExitStatus> {
        child.wait().await
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn exempt_loopback(exempt: Option<String>) -> String {
    match exempt {
        Some(all) if all == "*" => all,
        Some(others) => format!("{others},127.0.0.1"),
        None => "127.0.0.1".into(),
    }
}

fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code();
    #[cfg(unix)]
    let code =
        code.or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(exit::ERROR)
}

#[cfg(unix)]
fn catch_signals() -> io::Result<tokio::sync::mpsc::UnboundedReceiver<Caught>> {
    use rustix::process::Signal;
    use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};

    let mut caught = SignalsInfo::<WithOrigin>::new(
        crate::signals::FORWARDED
            .into_iter()
            .filter(|it| !crate::signals::is_ignored(*it))
            .map(Signal::as_raw),
    )?;

    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for origin in &mut caught {
            let Some(signal) = Signal::from_named_raw(origin.signal) else { continue };
            let was_typed = crate::signals::was_typed(&origin);
            let _ = sender.send(Caught { signal, was_typed });
        }
    })?;
    Ok(receiver)
}
