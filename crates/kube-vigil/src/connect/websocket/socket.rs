//! An open WebSocket. Its messages become the body of a plain watch, so that one reader serves both.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use kube_vigil_proto::{BadData, Format, MAX_OBJECT_BYTES};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        self, Message,
        error::ProtocolError,
        protocol::{Role, WebSocketConfig, frame::coding::CloseCode},
    },
};
use tokio_util::io::InspectReader;

use super::Path;
use crate::{
    Error, ErrorKind, Reason, Result,
    connect::{body::ResponseBody, client::Client, io::Io, pool::PATIENCE},
    error::bad_data,
};

const READ_BUFFER: usize = 16 * 1024;

pub(super) struct Socket {
    stream: WebSocketStream<Box<dyn Io>>,
    client: Client,
    path: Arc<Path>,
    format: Format,
    /// Bytes have come since the last whole message. On a slow link a PONG queues behind them.
    has_read: Arc<AtomicBool>,
    /// The message that showed the socket to work.
    first: Option<Message>,
}

impl Socket {
    pub(super) async fn new(client: &Client, io: impl Io + 'static, format: Format) -> Self {
        let has_read = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_read);
        let io: Box<dyn Io> = Box::new(InspectReader::new(io, move |_| flag.store(true, Relaxed)));
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER)
            .max_frame_size(Some(MAX_OBJECT_BYTES))
            .max_message_size(Some(MAX_OBJECT_BYTES));
        let stream = WebSocketStream::from_raw_socket(io, Role::Client, Some(config)).await;
        Self {
            stream,
            client: client.clone(),
            path: client.extension(),
            format,
            has_read,
            first: None,
        }
    }

    pub(super) fn into_body(self: Box<Self>, place: Option<OwnedSemaphorePermit>) -> ResponseBody {
        ResponseBody::from_chunks(stream::try_unfold((self, place), |(mut socket, place)| async {
            Ok(socket.next_chunk().await?.map(|chunk| (chunk, (socket, place))))
        }))
    }

    /// Tells whether anything comes through. Some fronts pass the upgrade on, and nothing after it.
    pub(super) async fn establish(&mut self) -> bool {
        let _ = self.ping().await;
        match timeout(PATIENCE, self.stream.next()).await {
            Ok(Some(Ok(message))) => self.first = Some(message),
            Ok(_) => return false,
            Err(_) => {}
        }
        self.has_read.load(Relaxed)
    }

    pub(super) fn has_had_pong(&self) -> bool {
        self.first.as_ref().is_some_and(Message::is_pong)
    }

    /// One event. It is empty while a long one is on its way, and there is none after a clean end.
    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let interval = self.client.0.pool.ping_interval();
        let mut awaits_pong = false;
        loop {
            let wait = if awaits_pong { PATIENCE } else { interval };
            let next = match self.first.take() {
                Some(first) => Ok(Some(Ok(first))),
                None => timeout(wait, self.stream.next()).await,
            };
            let has_read = self.has_read.swap(false, Relaxed);
            let message = match next {
                Err(_) if has_read => return Ok(Some(Bytes::new())),
                Err(_) if awaits_pong => return Err(self.went_silent(interval + PATIENCE)),
                Err(_) => {
                    self.ping().await?;
                    awaits_pong = true;
                    continue;
                }
                Ok(None) => return Ok(None),
                Ok(Some(message)) => message.map_err(|cause| self.broke(&cause))?,
            };
            match (message, self.format) {
                (Message::Text(text), Format::Json) => {
                    return Ok(Some([text.as_bytes(), b"\n"].concat().into()));
                }
                (Message::Binary(bytes), Format::Protobuf) => {
                    let length = (bytes.len() as u32).to_be_bytes();
                    return Ok(Some([&length[..], &bytes].concat().into()));
                }
                // An upgrade does not say which format the server has chosen, and a plain watch does.
                (Message::Text(_) | Message::Binary(_), _) => {
                    self.path.rest();
                    return Err(bad_data(BadData::NotAnEvent));
                }
                (Message::Close(Some(close)), _) if close.code != CloseCode::Normal => {
                    let message = format!("the WebSocket was closed with code {}", close.code);
                    return Err(Error::new(ErrorKind::Network, message));
                }
                (Message::Close(_), _) => return Ok(None),
                (message, _) => {
                    self.path.has_had_pong.fetch_or(message.is_pong(), Relaxed);
                    awaits_pong = false;
                }
            }
        }
    }

    async fn ping(&mut self) -> Result<()> {
        let sent = timeout(PATIENCE, self.stream.send(Message::Ping(Bytes::new()))).await;
        sent.map_err(|_| self.went_silent(PATIENCE))?.map_err(|cause| self.broke(&cause))
    }

    fn went_silent(&self, silent_for: Duration) -> Error {
        // A front that answers the PINGs of our other connections hides the same fault from them.
        self.client.0.pool.retire_all();
        self.path.note_silence();
        let message = format!(
            "the path to the server is dead: silent for {silent_for:?}, with a PING unanswered"
        );
        Error::new(ErrorKind::Timeout, message).because(Reason::PingUnanswered)
    }

    fn broke(&self, cause: &tungstenite::Error) -> Error {
        use tungstenite::Error::{Capacity, Protocol, Utf8};
        let was_cut = matches!(cause, Protocol(ProtocolError::ResetWithoutClosingHandshake));
        // A plain watch can carry a byte that is not UTF-8, and names an object that is too large.
        if !was_cut && matches!(cause, Protocol(_) | Utf8(_) | Capacity(_)) {
            self.path.rest();
        }
        Error::new(ErrorKind::Network, format!("the WebSocket to {} broke", self.client.server()))
            .with_source(cause)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncWriteExt, DuplexStream, duplex},
        time::{Instant, sleep},
    };

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    async fn socket() -> (Socket, DuplexStream) {
        let client = Client::builder().server("http://127.0.0.1:1").build().await.unwrap();
        let (near, far) = duplex(1 << 16);
        (Socket::new(&client, near, Format::Json).await, far)
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_socket_lives_and_a_dead_one_fails_within_ten_seconds() {
        for tenths in (0..90).step_by(7) {
            let (mut socket, far) = socket().await;
            let mut server = WebSocketStream::from_raw_socket(far, Role::Server, None).await;
            let (began, lifetime) = (Instant::now(), SECOND * 600 + SECOND * tenths / 10);
            let answering = timeout(lifetime, async { while server.next().await.is_some() {} });
            let (_, outcome) = tokio::join!(answering, socket.next_chunk());
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
            assert!((lifetime..lifetime + SECOND * 10).contains(&began.elapsed()));
            assert!(!socket.path.is_resting());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_that_trickles_in_is_a_sign_of_life() {
        let (mut socket, mut far) = socket().await;
        let trickle = async {
            for byte in [0x81, 100].into_iter().chain([b'x'; 100]) {
                far.write_all(&[byte]).await.unwrap();
                sleep(SECOND).await;
            }
        };
        let read = async {
            loop {
                match socket.next_chunk().await.unwrap().unwrap() {
                    chunk if chunk.is_empty() => {}
                    chunk => break chunk,
                }
            }
        };
        assert_eq!(tokio::join!(trickle, read).1.len(), 101);
    }

    #[tokio::test(start_paused = true)]
    async fn a_path_that_swallows_pings_gets_plain_watches() {
        let (mut socket, _far) = socket().await;
        for is_resting in [false, true] {
            socket.next_chunk().await.unwrap_err();
            assert_eq!(socket.path.is_resting(), is_resting);
        }
    }
}
