//! Loopback ports, and HTTP/1.1 client connections.

use crate::background;
use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::ClientConfig;
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub(crate) type Sender = http1::SendRequest<Full<Bytes>>;

/// A loopback address that nothing listens on.
///
/// The port lies below the range that the system gives to outgoing connections, so it stays free
/// while its server restarts.
pub fn free_addr() -> SocketAddr {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    (0..1000)
        .map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(12_000..32_000))))
        .find(|addr| TAKEN.lock().insert(addr.port()) && TcpListener::bind(addr).is_ok())
        .expect("find a free loopback port")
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
