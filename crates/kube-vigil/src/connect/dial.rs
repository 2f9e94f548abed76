//! From a name to a byte stream: DNS, TCP, proxy and TLS.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::{
    io::BufReader,
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    endpoint::Endpoint,
    io::Io,
    tls::{self, Tls},
    tunnel::Proxy,
};
use crate::{Error, ErrorKind, Result};

/// For the name lookup, and again for each address.
const DEADLINE: Duration = Duration::from_secs(10);
/// How long an address has to itself before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
/// rustls reads 4 KiB at a time, which would cost a large list a system call for each.
const READ_BUFFER: usize = 64 * 1024;
const KEEPALIVE: Duration = Duration::from_secs(15);
const SUSPECTS_KEPT: usize = 16;

pub(super) struct Dialed {
    pub(super) io: Box<dyn Io>,
    pub(super) address: SocketAddr,
    pub(super) is_http2: bool,
}

pub(super) struct Dialer {
    pub(super) server: Endpoint,
    pub(super) proxy: Option<Proxy>,
    tls_name: Option<ServerName<'static>>,
    /// Addresses whose connections failed us, the latest last.
    suspects: Mutex<Vec<SocketAddr>>,
}

impl Dialer {
    pub(super) fn new(
        server: Endpoint,
        tls_name: Option<&str>,
        proxy: Option<Proxy>,
    ) -> Result<Self> {
        let name = tls_name.unwrap_or(&server.host);
        let tls_name = server.is_tls().then(|| tls::server_name(name)).transpose()?;
        Ok(Self { server, proxy, tls_name, suspects: Mutex::default() })
    }

    /// Sends this address to the back of the queue.
    pub(super) fn suspect(&self, address: SocketAddr) {
        let mut suspects = self.suspects.lock();
        suspects.retain(|other| *other != address);
        suspects.push(address);
        if suspects.len() > SUSPECTS_KEPT {
            suspects.remove(0);
        }
    }

    /// Looks the name up afresh. The first address to get through `greet` wins.
    pub(super) async fn dial<T, F: Future<Output = Result<T>>>(
        &self,
        tls: &Tls,
        offer_http2: bool,
        greet: impl Fn(Dialed) -> F,
    ) -> Result<T> {
        let attempt = |address| {
            let greet = &greet;
            async move { greet(self.open(address, tls, offer_http2).await?).await }
        };
        let outcome = async { self.race(self.resolve().await?, attempt).await }.await;
        let via = self.proxy.as_ref().map(|proxy| format!(" through {}", proxy.endpoint.as_str()));
        let (server, via) = (self.server.as_str(), via.unwrap_or_default());
        outcome.map_err(|error| error.context(format!("cannot connect to {server}{via}")))
    }

    async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let Endpoint { host, port, .. } =
            self.proxy.as_ref().map_or(&self.server, |proxy| &proxy.endpoint);
        match timeout(DEADLINE, tokio::net::lookup_host((host.as_str(), *port))).await {
            Ok(Ok(addresses)) => Ok(addresses.collect()),
            Ok(Err(cause)) => {
                Err(Error::caused_by(ErrorKind::Network, format!("cannot resolve {host}"), &cause))
            }
            Err(_) => Err(Error::new(
                ErrorKind::Timeout,
                format!("DNS did not answer for {host} in {DEADLINE:?}"),
            )),
        }
    }

    async fn race<T, F: Future<Output = Result<T>>>(
        &self,
        mut addresses: Vec<SocketAddr>,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T> {
        let suspects = self.suspects.lock().clone();
        addresses.sort_by_key(|address| suspects.iter().position(|suspect| suspect == address));
        let mut untried = addresses.into_iter();
        let mut running = FuturesUnordered::new();
        let mut failure = Error::new(ErrorKind::Network, "the name has no address");
        loop {
            running.extend(untried.next().map(|address| timeout(DEADLINE, attempt(address))));
            let outcome = tokio::select! {
                outcome = running.next() => outcome,
                () = sleep(HEAD_START), if untried.len() > 0 => continue,
            };
            let error = match outcome {
                None => return Err(failure),
                Some(Ok(Ok(connection))) => return Ok(connection),
                Some(Ok(Err(error))) => error,
                Some(Err(_)) => Error::new(
                    ErrorKind::Timeout,
                    format!(
                        "no answer in {DEADLINE:?}; check the address, and any VPN or firewall"
                    ),
                ),
            };
            // An address that got as far as TLS has more to tell than one that was unreachable.
            if matches!(failure.kind(), ErrorKind::Network | ErrorKind::Timeout) {
                failure = error;
            }
        }
    }

    async fn open(&self, address: SocketAddr, tls: &Tls, offer_http2: bool) -> Result<Dialed> {
        let socket = TcpStream::connect(address).await.map_err(|cause| {
            let message = match cause.kind() {
                io::ErrorKind::ConnectionRefused => {
                    "connection refused; check that the server runs, and its host and port".into()
                }
                _ => cause.to_string(),
            };
            Error::new(ErrorKind::Network, message).with_source(&cause)
        })?;
        // Neither option is worth failing for.
        let _ = socket.set_nodelay(true);
        let keepalive =
            socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3);
        let _ = socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive);

        #[cfg(target_os = "linux")]
        let socket = super::batching::batch_reads(socket);
        let mut io: Box<dyn Io> = Box::new(BufReader::with_capacity(READ_BUFFER, socket));
        if let Some(proxy) = &self.proxy {
            io = proxy.tunnel(io, &self.server, tls).await?;
        }
        let Some(name) = &self.tls_name else {
            return Ok(Dialed { io, address, is_http2: false });
        };
        let (io, is_http2) = tls.handshake(io, name.clone(), offer_http2).await?;
        Ok(Dialed { io, address, is_http2 })
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn dialer() -> (Dialer, Vec<SocketAddr>) {
        let server = Endpoint::parse("https://a.test", "https").unwrap();
        let addresses = (1..=3).map(|port| SocketAddr::from(([127, 0, 0, 1], port))).collect();
        (Dialer::new(server, None, None).unwrap(), addresses)
    }

    #[tokio::test(start_paused = true)]
    async fn silent_and_refusing_addresses_are_passed_over() {
        let (dialer, addresses) = dialer();
        let start = Instant::now();
        let winner = dialer.race(addresses, |address| async move {
            match address.port() {
                1 => std::future::pending().await,
                2 => Err(Error::new(ErrorKind::Network, "refused")),
                port => Ok(port),
            }
        });
        assert_eq!((winner.await.unwrap(), start.elapsed()), (3, HEAD_START));
    }

    #[tokio::test(start_paused = true)]
    async fn silence_everywhere_is_a_timeout() {
        let (dialer, addresses) = dialer();
        let start = Instant::now();
        let error =
            dialer.race(addresses, |_| std::future::pending::<Result<()>>()).await.unwrap_err();
        assert_eq!(
            (error.kind(), start.elapsed()),
            (ErrorKind::Timeout, DEADLINE + 2 * HEAD_START)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn evictions_rotate_through_the_addresses() {
        let (dialer, addresses) = dialer();
        for expected in [1, 2, 3, 1, 2] {
            let winner =
                dialer.race(addresses.clone(), |address| async move { Ok(address) }).await.unwrap();
            assert_eq!(winner.port(), expected);
            dialer.suspect(winner);
        }
    }
}
