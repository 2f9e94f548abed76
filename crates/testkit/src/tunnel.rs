//! An HTTP proxy that stands in for a long link: it counts what comes back, and can be slow.

use crate::{ControlPlane, background, net};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Leads every CONNECT to the control plane.
pub struct Tunnel {
    addr: SocketAddr,
    downloaded: Arc<AtomicU64>,
    _stop: DropGuard,
}

impl Tunnel {
    /// The speed is for each connection.
    pub fn start(plane: &ControlPlane, bits_per_second: f64) -> Self {
        let listener = net::listen((Ipv4Addr::LOCALHOST, 0).into());
        let addr = listener.local_addr().expect("a listener has an address");
        let (downloaded, stop) = (Arc::<AtomicU64>::default(), CancellationToken::new());
        let (upstream, counter, stopped) = (plane.addr(), downloaded.clone(), stop.clone());
        background::spawn(async move {
            let listener = TcpListener::from_std(listener).expect("adopt the listener");
            while let Some(Ok((client, _))) = stopped.run_until_cancelled(listener.accept()).await {
                let carrying = carry(client, upstream, bits_per_second, counter.clone());
                tokio::spawn(stopped.clone().run_until_cancelled_owned(carrying));
            }
        });
        Self { addr, downloaded, _stop: stop.drop_guard() }
    }

    /// Writes a kubeconfig for the admin that goes through here.
    pub fn kubeconfig(&self, plane: &ControlPlane, disable_compression: bool) -> PathBuf {
        let mut config = plane.kubeconfig_json(plane.addr(), plane.token());
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["proxy-url"] = format!("http://{}", self.addr).into();
        cluster["disable-compression"] = disable_compression.into();
        plane.write_kubeconfig(&config)
    }

    /// The bytes from the server since this was last called.
    pub fn take_downloaded(&self) -> u64 {
        self.downloaded.swap(0, Relaxed)
    }
}

async fn carry(
    client: TcpStream,
    upstream: SocketAddr,
    bits_per_second: f64,
    downloaded: Arc<AtomicU64>,
) -> std::io::Result<()> {
    let server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.into_split(), server.into_split());
    let mut from_client = BufReader::new(from_client);
    while from_client.read_line(&mut String::new()).await? > 2 {}
    to_client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;

    let count = |length: usize| _ = downloaded.fetch_add(length as u64, Relaxed);
    let download =
        net::copy_paced(&mut from_server, &mut to_client, || bits_per_second / 8.0, count);
    tokio::select! {
        result = download => result,
        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
    }
}
