//! HTTP, HTTPS and SOCKS5 proxies, chosen as kubectl chooses them.

use std::{io, net::IpAddr};

use http::HeaderValue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    basic_auth::basic_authorization,
    config::Environment,
    endpoint::Endpoint,
    io::Io,
    tls::{self, Tls},
};
use crate::{Error, ErrorKind, Result, error::misconfigured};

const HEAD_LIMIT: usize = 16 * 1024;

pub(super) struct Proxy {
    pub(super) endpoint: Endpoint,
}

impl Proxy {
    /// `proxy-url` wins. The variables apply by the server's scheme, and never to loopback.
    pub(super) fn choose(
        server: &Endpoint,
        configured: Option<&str>,
        environment: &Environment,
    ) -> Result<Option<Self>> {
        let variable =
            |name: &str| environment.text(name).or_else(|| environment.text(&name.to_lowercase()));
        let name = if server.is_tls() { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let (source, url) = match (configured, variable(name)) {
            (Some(url), _) => ("proxy-url", url),
            (None, Some(url)) if !is_exempt(server, variable("NO_PROXY").unwrap_or_default()) => {
                (name, url)
            }
            _ => return Ok(None),
        };
        let endpoint = Endpoint::parse(url, "http").map_err(|error| error.context(source))?;
        Ok(Some(Self { endpoint }))
    }

    /// Plain HTTP is handed to an HTTP proxy request by request, with no tunnel.
    pub(super) fn forwards(&self, server: &Endpoint) -> bool {
        !server.is_tls() && !self.is_socks()
    }

    pub(super) fn authorization(&self) -> Option<HeaderValue> {
        self.endpoint.login.as_ref().map(|(user, password)| basic_authorization(user, password))
    }

    /// Turns a stream to the proxy into one to the server.
    pub(super) async fn tunnel(
        &self,
        mut io: Box<dyn Io>,
        server: &Endpoint,
        tls: &Tls,
    ) -> Result<Box<dyn Io>> {
        if self.endpoint.is_tls() {
            let tls = tls.for_proxy()?;
            let handshake = tls.handshake(io, tls::server_name(&self.endpoint.host)?, false);
            io = handshake.await.map_err(|error| error.context("at the proxy"))?.0;
        }
        let outcome = if self.is_socks() {
            self.socks5(&mut io, server).await
        } else if self.forwards(server) {
            Ok(())
        } else {
            self.connect(&mut io, server).await
        };
        outcome.map(|()| io).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                misconfigured("the proxy wants a valid login; put user:password@ in its URL")
            }
            _ => Error::caused_by(ErrorKind::Network, "the proxy made no tunnel", &cause),
        })
    }

    fn is_socks(&self) -> bool {
        self.endpoint.scheme.starts_with("socks")
    }

    async fn connect(&self, io: &mut Box<dyn Io>, server: &Endpoint) -> io::Result<()> {
        let target = server.host_and_port();
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
        if let Some(login) = self.authorization() {
            request.extend([b"Proxy-Authorization: ", login.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        send(io, &request).await?;

        // Byte by byte from a buffered stream, so that nothing of the tunnel is consumed.
        let mut head = Vec::new();
        while !(head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n")) {
            if head.len() == HEAD_LIMIT {
                return Err(io::Error::other("its answer has no end"));
            }
            head.push(io.read_u8().await?);
        }
        let head = String::from_utf8_lossy(&head);
        match head.split_whitespace().nth(1).and_then(|code| code.parse::<http::StatusCode>().ok())
        {
            Some(status) if status.is_success() => Ok(()),
            Some(http::StatusCode::PROXY_AUTHENTICATION_REQUIRED) => {
                Err(io::ErrorKind::PermissionDenied.into())
            }
            Some(status) => Err(io::Error::other(format!("it answered {status}"))),
            None => Err(io::Error::other("its answer is not HTTP")),
        }
    }

    /// RFC 1928 and RFC 1929. The proxy resolves the name, as it does for kubectl.
    async fn socks5(&self, io: &mut Box<dyn Io>, server: &Endpoint) -> io::Result<()> {
        const ANONYMOUS: u8 = 0;
        const PASSWORD: u8 = 2;
        let counted = |text: &str| match u8::try_from(text.len()) {
            Ok(length) => Ok([&[length], text.as_bytes()].concat()),
            Err(_) => {
                Err(io::Error::other("SOCKS5 allows names and passwords of 255 bytes at most"))
            }
        };

        let login = self.endpoint.login.as_ref();
        send(io, if login.is_some() { &[5, 2, ANONYMOUS, PASSWORD] } else { &[5, 1, ANONYMOUS] })
            .await?;
        match (io.read_u16().await?.to_be_bytes(), login) {
            ([5, ANONYMOUS], _) => {}
            ([5, PASSWORD], Some((user, password))) => {
                send(io, &[vec![1], counted(user)?, counted(password)?].concat()).await?;
                if io.read_u16().await?.to_be_bytes()[1] != 0 {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
            }
            ([5, _], _) => return Err(io::ErrorKind::PermissionDenied.into()),
            _ => return Err(io::Error::other("its answer is not SOCKS5")),
        }

        let (form, address) = match server.ip() {
            Some(IpAddr::V4(ip)) => (1, ip.octets().to_vec()),
            Some(IpAddr::V6(ip)) => (4, ip.octets().to_vec()),
            None => (3, counted(&server.host)?),
        };
        send(io, &[&[5, 1, 0, form], &address[..], &server.port.to_be_bytes()].concat()).await?;
        let bound_address = match io.read_u32().await?.to_be_bytes() {
            [_, 0, _, 1] => 4,
            [_, 0, _, 4] => 16,
            [_, 0, _, _] => usize::from(io.read_u8().await?),
            [_, 2, ..] => return Err(io::Error::other("its rules forbid this server")),
            [_, code, ..] => {
                return Err(io::Error::other(format!(
                    "it cannot reach the server (SOCKS5 reply {code})"
                )));
            }
        };
        io.read_exact(&mut vec![0; bound_address + 2]).await.map(drop)
    }
}

async fn send(io: &mut Box<dyn Io>, bytes: &[u8]) -> io::Result<()> {
    io.write_all(bytes).await?;
    io.flush().await
}

/// Go's reading of NO_PROXY: `*`, addresses, CIDR ranges and domains, with an optional port.
fn is_exempt(server: &Endpoint, no_proxy: &str) -> bool {
    let host = server.host.to_ascii_lowercase();
    let ip = server.ip().map(|ip| ip.to_canonical());
    if server.is_loopback() {
        return true;
    }
    no_proxy.to_ascii_lowercase().split(',').map(str::trim).any(|rule| {
        if let Ok(range) = rule.parse::<ipnet::IpNet>() {
            return ip.is_some_and(|ip| range.contains(&ip));
        }
        let name = match rule.rsplit_once(':') {
            _ if rule.parse::<IpAddr>().is_ok() => rule,
            Some((name, port)) if port.parse() == Ok(server.port) => name.trim_matches(['[', ']']),
            Some(_) => return false,
            None => rule,
        };
        match (ip, name.strip_prefix("*.").or(name.strip_prefix('.'))) {
            _ if rule == "*" => true,
            (Some(ip), _) => name.parse() == Ok(ip),
            (None, Some(parent)) => host.ends_with(&format!(".{parent}")),
            (None, None) => {
                !name.is_empty() && (host == name || host.ends_with(&format!(".{name}")))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(
        server: &str,
        configured: Option<&str>,
        variables: &[(&str, &str)],
    ) -> Option<String> {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        let environment = Environment::new(Some(variables.collect()), None);
        let server = Endpoint::parse(server, "https").unwrap();
        Proxy::choose(&server, configured, &environment).unwrap().map(|proxy| proxy.endpoint.host)
    }

    #[test]
    fn the_setting_wins_and_variables_go_by_scheme() {
        let both = [("https_proxy", "secure:1"), ("HTTP_PROXY", "http://plain:1")];
        assert_eq!(chosen("https://a.test", None, &both).unwrap(), "secure");
        assert_eq!(chosen("http://a.test", None, &both).unwrap(), "plain");
        assert_eq!(chosen("https://a.test", None, &both[1..]), None);
        assert_eq!(
            chosen("https://[::1]", Some("socks5://own"), &[("NO_PROXY", "*")]).unwrap(),
            "own"
        );
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, rules, exempt) in [
            ("localhost", "", true),
            ("127.0.0.9", "", true),
            ("[::1]", "", true),
            ("api.a.test", "", false),
            ("api.a.test", "*", true),
            ("API.a.test", "b.test, A.test", true),
            ("a.test", "a.test", true),
            ("a.test", ".a.test", false),
            ("api.a.test", "*.a.test", true),
            ("nota.test", "a.test", false),
            ("a.test:6443", "a.test:6443", true),
            ("a.test:6443", "a.test:443", false),
            ("192.0.2.7", "192.0.2.0/24", true),
            ("192.0.2.7", "198.51.100.0/24,2.7", false),
            ("192.0.2.7", "192.0.2.7:443", true),
            ("[2001:db8::1]", "2001:db8::1", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
        ] {
            let proxy = chosen(server, None, &[("HTTPS_PROXY", "proxy:1"), ("no_proxy", rules)]);
            assert_eq!(proxy.is_none(), exempt, "{server} with {rules:?}");
        }
    }
}
