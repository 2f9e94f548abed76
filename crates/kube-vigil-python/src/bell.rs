//! How our threads wake Python: it waits on one end of a socket pair, and we write to the other.

#[cfg(windows)]
use std::net::TcpStream as Stream;
#[cfg(unix)]
use std::os::unix::net::UnixStream as Stream;
use std::{
    io::{self, Write},
    net::Shutdown,
    sync::Arc,
    task::Wake,
};

use parking_lot::Mutex;

pub(crate) struct Bell {
    ours: Stream,
    /// Until Python takes it.
    theirs: Mutex<Option<Stream>>,
}

impl Bell {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let (ours, theirs) = pair()?;
        ours.set_nonblocking(true)?;
        Ok(Arc::new(Self { ours, theirs: Some(theirs).into() }))
    }

    /// Gives Python its end, which it then owns.
    pub(crate) fn hand_over(&self) -> io::Result<i64> {
        Ok(into_number(self.theirs.lock().take().ok_or(io::ErrorKind::NotConnected)?))
    }

    /// If the socket is full, Python has yet to hear an earlier ring.
    pub(crate) fn ring(&self) {
        let _ = (&self.ours).write(&[0]);
    }

    /// Wakes all who wait, now or later. A close would not, while a forked child has a copy.
    pub(crate) fn ring_for_good(&self) {
        let _ = self.ours.shutdown(Shutdown::Write);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

#[cfg(unix)]
fn pair() -> io::Result<(Stream, Stream)> {
    Stream::pair()
}

#[cfg(unix)]
fn into_number(stream: Stream) -> i64 {
    std::os::fd::IntoRawFd::into_raw_fd(stream).into()
}

#[cfg(windows)]
fn pair() -> io::Result<(Stream, Stream)> {
    let listener = std::net::TcpListener::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
    let ours = Stream::connect(listener.local_addr()?)?;
    ours.set_nodelay(true)?;
    let (theirs, from) = listener.accept()?;
    if from == ours.local_addr()? {
        Ok((ours, theirs))
    } else {
        Err(io::ErrorKind::AddrInUse.into())
    }
}

#[cfg(windows)]
fn into_number(stream: Stream) -> i64 {
    std::os::windows::io::IntoRawSocket::into_raw_socket(stream) as i64
}
