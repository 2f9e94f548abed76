//! Tells a dead HTTP/2 connection from a quiet or a slow one.
//!
//! Any byte from the socket counts as life. Waiting for the PING's own answer would kill a slow
//! link, where it queues behind data. Counting what consumers read would hide a dead one.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, sleep_until},
};

use crate::connect::dial::Io;

/// With [`PATIENCE`], this leaves one second of the promised ten for reconnecting.
const QUIET: Duration = Duration::from_secs(4);
const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const SILENCE_LIMIT: Duration = QUIET.saturating_add(PATIENCE);

/// A stream that notes when it last gave data.
pub(super) struct Monitored {
    io: Box<dyn Io>,
    last_read: Arc<Mutex<Instant>>,
}

pub(super) struct Heartbeat {
    last_read: Arc<Mutex<Instant>>,
}

pub(super) fn monitor(io: Box<dyn Io>) -> (Monitored, Heartbeat) {
    let last_read = Arc::new(Mutex::new(Instant::now()));
    (Monitored { io, last_read: Arc::clone(&last_read) }, Heartbeat { last_read })
}

impl Heartbeat {
    /// Returns when the connection is dead. Calls `tick` every few seconds until then.
    pub(super) async fn until_dead(self, mut pings: h2::PingPong, tick: impl Fn()) {
        let last_read = || *self.last_read.lock();
        loop {
            tick();
            let heard = last_read();
            sleep_until(heard + QUIET).await;
            if last_read() != heard {
                continue;
            }
            // Only one PING can be out. If the last is still unanswered, that one serves.
            let _ = std::future::poll_fn(|cx| pings.poll_pong(cx)).now_or_never();
            let _ = pings.send_ping(h2::Ping::opaque());
            // Counted from the PING, so that a process that was suspended does not blame the link.
            sleep(QUIET).await;
            if last_read() == heard {
                sleep(PATIENCE - QUIET).await;
                if last_read() == heard {
                    return;
                }
            }
        }
    }
}

impl AsyncRead for Monitored {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = std::task::ready!(Pin::new(&mut self.io).poll_read(cx, buffer));
        *self.last_read.lock() = Instant::now();
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for Monitored {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
