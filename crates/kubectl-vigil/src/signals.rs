//! SIGINT and SIGTERM. Elsewhere than on Unix, Ctrl-C.

use crate::exit::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Interrupt,
    #[cfg(unix)]
    Terminate,
}

impl Signal {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Interrupt => 130,
            #[cfg(unix)]
            Self::Terminate => 143,
        }
    }
}

/// From its creation on, signals queue here instead of ending the process.
pub struct Signals {
    last: Option<Signal>,
    #[cfg(unix)]
    interrupt: tokio::signal::unix::Signal,
    #[cfg(unix)]
    terminate: tokio::signal::unix::Signal,
    #[cfg(windows)]
    interrupt: tokio::signal::windows::CtrlC,
}

impl Signals {
    pub fn listen() -> Result<Self, Failure> {
        Self::install().map_err(|error| Failure::error(format!("cannot catch signals: {error}")))
    }

    /// The last signal that was taken from the queue.
    pub fn last(&self) -> Option<Signal> {
        self.last
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Signal {
        let signal = self.receive().await;
        *self.last.insert(signal)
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
impl Signals {
    fn install() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self {
            last: None,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    async fn receive(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::Interrupt,
            _ = self.terminate.recv() => Signal::Terminate,
        }
    }
}

#[cfg(windows)]
impl Signals {
    fn install() -> std::io::Result<Self> {
        Ok(Self { last: None, interrupt: tokio::signal::windows::ctrl_c()? })
    }

    async fn receive(&mut self) -> Signal {
        self.interrupt.recv().await;
        Signal::Interrupt
    }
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
