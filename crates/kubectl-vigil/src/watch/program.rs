//! Runs `-- HANDLER ARG...` for one event, or one batch.

use std::{
    ffi::OsString,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use kube_vigil::Client;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use super::{WatchArgs, kubeconfig::Kubeconfig};
use crate::{
    args::duration,
    exit::Failure,
    output::{Change, json},
    terminal,
};

const EXEC_FORMAT_ERROR: i32 = 8;
/// Linux starts no program with a variable of 128 KiB. The names of roles can be that long.
const LONGEST_NAME: usize = 131_000;

pub struct Program {
    path: OsString,
    args: Vec<OsString>,
    kubeconfig: Kubeconfig,
    timeout: Duration,
    is_batched: bool,
    /// Whether the events of a batch must say which resource they are of.
    names_resource: bool,
}

impl Program {
    /// None if there are no words. A program that does not exist would be retried for good.
    pub fn new(
        flags: &WatchArgs,
        client: &Client,
        names_resource: bool,
    ) -> Result<Option<Self>, Failure> {
        let Some((path, args)) = flags.handler.split_first() else { return Ok(None) };
        if !is_runnable(Path::new(path)) {
            let cause = format!("the handler {} is not an executable file", path.display());
            return Err(Failure::error(cause).remedy(
                "no shell is involved: give a path or a name on PATH, or write -- sh -c '...'",
            ));
        }
        let (timeout, is_batched) = (flags.handler_timeout, flags.batch);
        let names_resource = names_resource && is_batched;
        Ok(Some(Self {
            path: path.clone(),
            args: args.into(),
            kubeconfig: Kubeconfig::of(client)?,
            timeout,
            is_batched,
            names_resource,
        }))
    }

    pub async fn run(&self, changes: &[Change]) -> Result<(), String> {
        let mut command = Command::new(&self.path);
        command.args(&self.args).stdin(Stdio::piped()).kill_on_drop(true);
        let kubeconfig = self.kubeconfig.current()?;
        if let Some(file) = &kubeconfig {
            command.env("KUBECONFIG", &file.path);
        }
        if let ([change], false) = (changes, self.is_batched) {
            command.env("VIGIL_TYPE", change.verb.as_str());
            command.env("VIGIL_RESOURCE", change.kind.resource());
            command.env("VIGIL_NAMESPACE", change.id.namespace().unwrap_or_default());
            command.env("VIGIL_NAME", name_variable(change));
        } else {
            command.env("VIGIL_TYPE", "BATCH");
            for name in ["VIGIL_RESOURCE", "VIGIL_NAMESPACE", "VIGIL_NAME"] {
                command.env_remove(name);
            }
        }
        // In a group of its own, Ctrl-C lets it finish and a timeout reaches its children too.
        #[cfg(unix)]
        command.process_group(0);
        let cannot_run = |error| format!("cannot run {}: {error}", self.path.display());
        let mut running = Running(command.spawn().map_err(|error| {
            // The file was there at the start, so what is missing is most likely its interpreter.
            let is_script_fault = error.kind() == std::io::ErrorKind::NotFound
                || cfg!(unix) && error.raw_os_error() == Some(EXEC_FORMAT_ERROR);
            let hint = "; a script needs a valid #! line that does not end in CRLF";
            cannot_run(error) + if is_script_fault { hint } else { "" }
        })?);

        let lines = changes.iter().map(|change| {
            let mut line = Vec::new();
            json::change(&mut line, change, self.names_resource);
            line
        });
        match tokio::time::timeout(self.timeout, running.feed_and_wait(lines)).await {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(Ok(status)) => Err(status.to_string()),
            Ok(Err(error)) => Err(cannot_run(error)),
            Err(_) => Err(format!("killed after {}", duration::show(self.timeout))),
        }
    }
}

/// The object's name, as far as a variable can hold it. No name has a `%`, so what is changed
/// cannot be taken for another object's.
fn name_variable(change: &Change) -> String {
    let name = change.id.name();
    let mut variable = name.replace('\0', "%00");
    if variable.len() > LONGEST_NAME {
        variable.truncate(variable.floor_char_boundary(200));
        variable.push_str("%...");
    }
    if variable != name {
        terminal::say(format_args!("VIGIL_NAME cannot hold the name of {variable}; stdin has it"));
    }
    variable
}

/// Dropping it kills the handler's process group, unless the handler has exited.
struct Running(Child);

impl Running {
    /// A handler need not read its input.
    async fn feed_and_wait(
        &mut self,
        lines: impl Iterator<Item = Vec<u8>>,
    ) -> std::io::Result<ExitStatus> {
        let stdin = self.0.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                for line in lines {
                    if stdin.write_all(&line).await.is_err() {
                        break;
                    }
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            status = self.0.wait() => status,
            never = feed => never,
        }
    }
}

#[cfg(unix)]
impl Drop for Running {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is an id only until the child is reaped, so it cannot be another process's by now.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

#[cfg(unix)]
fn is_runnable(program: &Path) -> bool {
    use std::os::unix::{ffi::OsStrExt, fs::PermissionsExt};
    let is_executable = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.as_os_str().as_bytes().contains(&b'/') {
        return is_executable(program);
    }
    std::env::var_os("PATH").is_none_or(|paths| {
        std::env::split_paths(&paths).any(|directory| is_executable(&directory.join(program)))
    })
}

/// Windows has search rules of its own, so the first event finds out.
#[cfg(not(unix))]
fn is_runnable(_: &Path) -> bool {
    true
}
