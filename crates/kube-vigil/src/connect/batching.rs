//! Reads a fast download in large pieces.
//!
//! An API server sends a list in thousands of small writes. Waking for each costs more than
//! decrypting it, so during a burst the kernel is told to wake us only when a batch has gathered.
//! That saves a fifth of the CPU that a sync takes.

use std::{
    io::{self, Read},
    os::fd::AsRawFd,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, Join, ReadBuf},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    time::{Instant, Sleep, sleep_until},
};

const BATCH: usize = 128 * 1024;
/// A burst is a batch within this time. Its last bytes wait at most this long.
const PATIENCE: Duration = Duration::from_millis(8);

pub(super) struct Batching {
    socket: OwnedReadHalf,
    /// What has been read since this moment.
    tally: (usize, Instant),
    /// Present during a burst.
    burst_end: Option<Pin<Box<Sleep>>>,
    /// A burst has ended, and its last bytes may still wait.
    is_draining: bool,
}

pub(super) fn batch_reads(socket: TcpStream) -> Join<Batching, OwnedWriteHalf> {
    let (socket, writer) = socket.into_split();
    let tally = (0, Instant::now());
    tokio::io::join(Batching { socket, tally, burst_end: None, is_draining: false }, writer)
}

impl Batching {
    fn count(&mut self, bytes: usize) {
        self.tally.0 += bytes;
        if self.tally.0 < BATCH {
            return;
        }
        let now = Instant::now();
        let (_, since) = std::mem::replace(&mut self.tally, (0, now));
        if let Some(end) = &mut self.burst_end {
            end.as_mut().reset(now + PATIENCE);
        } else if now - since < PATIENCE && self.wake_at(BATCH).is_ok() {
            self.burst_end = Some(Box::pin(sleep_until(now + PATIENCE)));
        }
    }

    /// No crate that we use wraps `SO_RCVLOWAT`.
    #[allow(unsafe_code)]
    fn wake_at(&self, bytes: usize) -> io::Result<()> {
        let (socket, bytes) = (self.socket.as_ref().as_raw_fd(), bytes as libc::c_int);
        let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
        // SAFETY: the socket is open, and `value` points to `len` bytes that outlive the call.
        match unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl AsyncRead for Batching {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if Pin::new(&mut self.socket).poll_read(cx, buffer)?.is_ready() {
            self.count(buffer.filled().len() - before);
            return Poll::Ready(Ok(()));
        }
        if self.burst_end.take_if(|end| end.as_mut().poll(cx).is_ready()).is_some() {
            self.wake_at(1)?;
            self.is_draining = true;
        }
        // Linux wakes us if bytes wait, but what only imitates it may not.
        if self.is_draining {
            match (&*socket2::SockRef::from(self.socket.as_ref()))
                .read(buffer.initialize_unfilled())
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_draining = false,
                result => return Poll::Ready(result.map(|len| buffer.advance(len))),
            }
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        time::timeout,
    };

    use super::*;

    #[tokio::test]
    async fn the_end_of_a_burst_arrives_and_so_does_a_lone_byte_after_it() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut server, mut client) = (listener.accept().await.unwrap().0, batch_reads(socket));
        let mut bursts = 0;
        let exchange = async {
            while bursts < 3 {
                for len in [8 * BATCH + 17, 1, 1] {
                    let (sent, mut received) = (vec![len as u8; len], vec![0; len]);
                    tokio::try_join!(server.write_all(&sent), client.read_exact(&mut received))
                        .unwrap();
                    assert_eq!(sent, received);
                    bursts += usize::from(client.reader().burst_end.is_some());
                }
            }
        };
        timeout(Duration::from_secs(60), exchange).await.unwrap();
    }
}
