//! Loopback ports, HTTP/1.1 client connections, and slow links.

use crate::background;
use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::ClientConfig;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsConnector;

pub(crate) type Sender = http1::SendRequest<Full<Bytes>>;

/// A loopback address that nothing listens on.
///
/// The port lies below the range that the system gives to outgoing connections, so it stays free
/// while its server restarts.
pub fn free_addr() -> SocketAddr {
    static BLOCK: Mutex<Range<u16>> = Mutex::new(0..0);
    let mut block = BLOCK.lock();
    let ports = std::iter::repeat_with(|| {
        if block.start == block.end {
            *block = claim_ports();
        }
        block.next().expect("a block has ports")
    });
    let mut addrs = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    addrs.find(|addr| TcpListener::bind(addr).is_ok()).expect("the ports do not end")
}

/// Test programs run side by side, so each takes ports from blocks of its own. A UDP socket on a
/// block's first port claims it until the program ends.
fn claim_ports() -> Range<u16> {
    const SIZE: u16 = 50;
    let starts = (0..1000).map(|_| fastrand::u16(12_000 / SIZE..32_000 / SIZE) * SIZE);
    let mut claimed = starts.filter(|start| {
        UdpSocket::bind((Ipv4Addr::LOCALHOST, *start)).map(std::mem::forget).is_ok()
    });
    claimed.next().map(|start| start..start + SIZE).expect("find free loopback ports")
}

/// A listener that any runtime can adopt.
pub(crate) fn listen(addr: SocketAddr) -> TcpListener {
    assert!(addr.ip().is_loopback(), "{addr} is not a loopback address");
    let socket =
        socket2::Socket::new(socket2::Domain::for_address(addr), socket2::Type::STREAM, None)
            .and_then(|socket| {
                socket.bind(&addr.into())?;
                socket.listen(1024)?;
                socket.set_nonblocking(true)?;
                Ok(socket)
            });
    socket.unwrap_or_else(|error| panic!("listen on {addr}: {error}")).into()
}

pub(crate) async fn dial(addr: SocketAddr, tls: Option<Arc<ClientConfig>>) -> Result<Sender> {
    background::join(background::spawn(async move {
        let tcp = TcpStream::connect(addr).await?;
        tcp.set_nodelay(true)?;
        match tls {
            Some(tls) => {
                handshake(TlsConnector::from(tls).connect(addr.ip().into(), tcp).await?).await
            }
            None => handshake(tcp).await,
        }
    }))
    .await
}

async fn handshake(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Sender> {
    let (sender, connection) = http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Copies at the speed that `bytes_per_second` gives each time, and tells `count` of each piece.
pub(crate) async fn copy_paced(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    bytes_per_second: impl Fn() -> f64,
    count: impl Fn(usize),
) -> std::io::Result<()> {
    let (mut buffer, mut free_at) = (vec![0; 1 << 16], Instant::now());
    while let length @ 1.. = from.read(&mut buffer).await? {
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let speed = bytes_per_second();
            let piece;
            (piece, rest) = rest.split_at(rest.len().min((speed / 20.0).ceil() as usize));
            // The credit makes up for a timer that counts in milliseconds.
            free_at = free_at.max(Instant::now() - Duration::from_millis(5))
                + Duration::from_secs_f64(piece.len() as f64 / speed);
            if free_at > Instant::now() {
                sleep_until(free_at).await;
            }
            count(piece.len());
            to.write_all(piece).await?;
        }
    }
    to.shutdown().await
}
