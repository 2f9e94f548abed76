//! What has arrived on a connection's streams and is still to be read.
//!
//! `h2` hands out slices of the buffer that it read from the socket. An unread frame of a few
//! bytes therefore keeps alive all that came with it, the other streams' large frames included.
//! Copying the frames that wait makes the stream's window the limit of what a slow reader holds.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::RecvStream;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Rare enough that a reader who keeps up pays for next to no copies.
const COPY_INTERVAL: Duration = Duration::from_millis(250);

/// The streams of one connection.
pub(super) struct Inflows {
    streams: Mutex<Vec<Weak<Mutex<Unread>>>>,
    last_copy: Mutex<Instant>,
}

/// The receiving half of one stream.
pub(super) struct Inflow(Arc<Mutex<Unread>>);

struct Unread {
    /// These come before the stream's own, and still count against its window.
    copies: VecDeque<Bytes>,
    stream: RecvStream,
    /// `h2` wakes whoever polled last, and that must stay the reader.
    reader: Waker,
}

impl Inflows {
    pub(super) fn new() -> Self {
        Self { streams: Mutex::default(), last_copy: Instant::now().into() }
    }

    pub(super) fn add(&self, stream: RecvStream) -> Inflow {
        let unread = Unread { copies: VecDeque::new(), stream, reader: Waker::noop().clone() };
        let unread = Arc::new(Mutex::new(unread));
        self.streams.lock().push(Arc::downgrade(&unread));
        Inflow(unread)
    }

    /// Call it whenever the socket has been read.
    pub(super) fn copy_unread(&self) {
        let mut last_copy = self.last_copy.lock();
        if last_copy.elapsed() < COPY_INTERVAL {
            return;
        }
        *last_copy = Instant::now();
        let mut streams = self.streams.lock();
        streams.retain(|unread| unread.strong_count() > 0);
        for unread in streams.iter().filter_map(Weak::upgrade) {
            let Unread { copies, stream, reader } = &mut *unread.lock();
            // An error or the end is left for the reader, since `h2` gives it again.
            while let Poll::Ready(Some(Ok(frame))) =
                stream.poll_data(&mut Context::from_waker(reader))
            {
                copies.push_back(Bytes::copy_from_slice(&frame));
            }
        }
    }
}

impl Inflow {
    pub(super) fn poll_data(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, h2::Error>>> {
        let Unread { copies, stream, reader } = &mut *self.0.lock();
        reader.clone_from(cx.waker());
        let frame = match copies.pop_front() {
            Some(copy) => Some(Ok(copy)),
            None => ready!(stream.poll_data(cx)),
        };
        if let Some(Ok(frame)) = &frame {
            let _ = stream.flow_control().release_capacity(frame.len());
        }
        Poll::Ready(frame)
    }
}
