//! SIGINT, SIGTERM and SIGHUP. Elsewhere than on Unix, Ctrl-C.

use futures_util::future::{BoxFuture, OptionFuture};

use crate::exit::{Failure, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Interrupt,
    #[cfg(unix)]
    Terminate,
    #[cfg(unix)]
    Hangup,
    /// The time given to the command is up, and it ends with this code.
    Deadline(u8),
}

impl Signal {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Deadline(code) => code,
            Self::Interrupt => 130,
            #[cfg(unix)]
            Self::Terminate => 143,
            #[cfg(unix)]
            Self::Hangup => 129,
        }
    }
}

/// From its creation on, signals queue here instead of ending the process.
pub struct Signals {
    last: Option<Signal>,
    deadline: Option<BoxFuture<'static, u8>>,
    system: System,
}

struct System {
    #[cfg(unix)]
    interrupt: tokio::signal::unix::Signal,
    #[cfg(unix)]
    terminate: tokio::signal::unix::Signal,
    #[cfg(unix)]
    hangup: Option<tokio::signal::unix::Signal>,
    #[cfg(windows)]
    interrupt: tokio::signal::windows::CtrlC,
}

impl Signals {
    pub fn listen() -> Result<Self, Failure> {
        Ok(Self { last: None, deadline: None, system: System::install().map_err(cannot_catch)? })
    }

    /// Handlers are in process groups of their own, and would outlive a terminal that is closed.
    pub fn catch_hangup(&mut self) -> Result<(), Failure> {
        #[cfg(unix)]
        if !is_ignored(rustix::process::Signal::HUP) {
            let hangup = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup());
            self.system.hangup = Some(hangup.map_err(cannot_catch)?);
        }
        Ok(())
    }

    /// The last signal that was taken from the queue.
    pub fn last(&self) -> Option<Signal> {
        self.last
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Signal {
        let signal = tokio::select! {
            signal = self.system.receive() => signal,
            Some(code) = OptionFuture::from(self.deadline.as_mut()) => Signal::Deadline(code),
        };
        self.deadline = None;
        *self.last.insert(signal)
    }

    /// When `deadline` gives an exit code, that counts as a first signal.
    pub fn set_deadline(&mut self, deadline: BoxFuture<'static, u8>) {
        self.deadline = Some(deadline);
    }

    /// The outcome of `work`, or the exit code of a signal that comes first.
    pub async fn outcome_of(&mut self, work: impl Future<Output = Outcome>) -> Outcome {
        self.unless_signalled(work).await.unwrap_or_else(|signal| Ok(signal.exit_code()))
    }

    /// Runs `work` to its end, unless a signal comes first.
    pub async fn unless_signalled<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Signal> {
        tokio::select! {
            biased;
            signal = self.next() => Err(signal),
            done = work => Ok(done),
        }
    }
}

#[cfg(unix)]
impl System {
    fn install() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: None,
        })
    }

    async fn receive(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Interrupt,
            _ = self.terminate.recv() => Signal::Terminate,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Signal::Hangup,
        }
    }
}

#[cfg(windows)]
impl System {
    fn install() -> std::io::Result<Self> {
        Ok(Self { interrupt: tokio::signal::windows::ctrl_c()? })
    }

    async fn receive(&mut self) -> Signal {
        self.interrupt.recv().await;
        Signal::Interrupt
    }
}

fn cannot_catch(error: std::io::Error) -> Failure {
    Failure::error(format!("cannot catch signals: {error}"))
}

/// As under nohup. A child inherits that only if we leave the signal alone.
#[cfg(unix)]
pub fn is_ignored(signal: rustix::process::Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// What a process passes on to the program that it stands in for.
#[cfg(unix)]
pub const FORWARDED: [rustix::process::Signal; 6] = {
    use rustix::process::Signal;
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2]
};

/// Whether the terminal sent it, and so to our whole process group.
#[cfg(unix)]
pub fn was_typed(origin: &signal_hook::low_level::siginfo::Origin) -> bool {
    use signal_hook::consts::{SIGINT, SIGQUIT};
    origin.process.is_none() && [SIGINT, SIGQUIT].contains(&origin.signal)
}
