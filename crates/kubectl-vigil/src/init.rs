//! As a container's first process, runs the command again as a child, and reaps all orphans.
//!
//! What a handler leaves behind becomes a child of process 1. That process cannot both wait for
//! any child and let tokio wait for its own, so the two jobs get a process each.

use std::{env, io, process::Command};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithOrigin};

use crate::{exit, signals::was_typed};

/// Passes these signals on, and gives the child's exit code. Process 1 ignores all others.
pub fn supervise(forwarded: &[Signal]) -> io::Result<u8> {
    let wanted = forwarded.iter().copied().chain([Signal::CHILD]).map(Signal::as_raw);
    let mut signals = SignalsInfo::<WithOrigin>::new(wanted)?;
    let mut words = env::args_os();
    let name = words.next().unwrap_or_default();
    let child = Command::new(env::current_exe().unwrap_or(name.into())).args(words).spawn()?;
    let child = Pid::from_child(&child);
    for origin in &mut signals {
        let Some(signal) = Signal::from_named_raw(origin.signal) else { continue };
        if signal != Signal::CHILD && !was_typed(&origin) {
            let _ = kill_process(child, signal);
        }
        while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
            if process == child {
                let code = status.exit_status().or(status.terminating_signal().map(|it| 128 + it));
                return Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(exit::ERROR));
            }
        }
    }
    Ok(exit::ERROR)
}
