//! Keeps clients from using up the file descriptors that the proxy needs to reach the server.

use std::{error::Error, io};

use tokio::sync::Semaphore;

/// For the standard streams, the listeners, the runtime, and files that are read now and then.
const OWN: u64 = 16;

/// Raises the soft limit as far as it goes, and gives the number of clients that then fit.
///
/// Call it after the command has started: a program that uses `select` breaks on a higher limit.
pub fn make_room() -> usize {
    let limit = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    let clients = limit.saturating_sub(OWN + limit / 8);
    usize::try_from(clients).unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS)
}

/// Whether the process had no descriptor left.
pub fn ran_out(error: &dyn Error) -> bool {
    #[cfg(unix)]
    const TOO_MANY_OPEN_FILES: i32 = rustix::io::Errno::MFILE.raw_os_error();
    /// `WSAEMFILE`.
    #[cfg(not(unix))]
    const TOO_MANY_OPEN_FILES: i32 = 10024;
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.and_then(io::Error::raw_os_error) == Some(TOO_MANY_OPEN_FILES)
}
