//! The address of a server or a proxy.

use std::net::IpAddr;

use http::{Uri, uri::Authority};
use percent_encoding::percent_decode_str;

use crate::{Error, ErrorKind, Result, error::misconfigured};

/// A parsed URL. It has no `Debug`, because a URL can hold a password.
#[derive(Clone, PartialEq)]
pub(super) struct Endpoint {
    /// In lower case.
    pub(super) scheme: String,
    /// Without brackets.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) login: Option<(String, String)>,
    /// Scheme, authority and path, without a login or a final slash.
    base: String,
}

impl Endpoint {
    /// Errors do not quote the URL.
    pub(super) fn parse(url: &str, default_scheme: &str) -> Result<Self> {
        let url = url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or((default_scheme, url));
        let scheme = scheme.to_ascii_lowercase();
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (login, authority) = match authority.rsplit_once('@') {
            Some((login, authority)) => {
                (Some(login.split_once(':').unwrap_or((login, ""))), authority)
            }
            None => (None, authority),
        };
        let authority = authority.strip_suffix(':').unwrap_or(authority);
        let malformed =
            || misconfigured("it is not a URL such as https://host:6443 or https://[::1]:6443");
        let parsed: Authority = authority.parse().map_err(|_| malformed())?;
        let default_port = match scheme.as_str() {
            "https" => 443,
            "http" => 80,
            "socks5" | "socks5h" => 1080,
            _ => return Err(misconfigured("its scheme is none of https, http and socks5")),
        };
        let port = match parsed.port_u16() {
            Some(port) => port,
            None if parsed.host() == authority => default_port,
            None => return Err(misconfigured("its port is not a number up to 65535")),
        };
        let host = parsed.host().trim_matches(['[', ']']).to_owned();
        let base =
            format!("{scheme}://{authority}{}", path.trim_end_matches('/').replace(' ', "%20"));
        if host.is_empty() || base.parse::<Uri>().is_err() {
            return Err(malformed());
        }
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = login.map(|(user, password)| (decode(user), decode(password)));
        Ok(Self { scheme, host, port, login, base })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.base
    }

    pub(super) fn is_tls(&self) -> bool {
        self.scheme == "https"
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.ip().is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    pub(super) fn host_and_port(&self) -> String {
        host_and_port(&self.host, self.port)
    }

    /// Appends a path and a query, keeping the server's own path prefix.
    pub(super) fn join(&self, relative: &Uri) -> Result<Uri> {
        let tail = relative.path_and_query().map_or("/", |tail| tail.as_str());
        let slash = if tail.starts_with('/') { "" } else { "/" };
        Uri::try_from(format!("{}{slash}{tail}", self.base))
            .map_err(|cause| Error::caused_by(ErrorKind::InvalidInput, "bad request path", &cause))
    }
}

/// Brackets an IPv6 address.
pub(super) fn host_and_port(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_normalised() {
        for (url, base, host, port) in [
            ("HTTPS://a.test/", "https://a.test", "a.test", 443),
            (" a.test:6443\n", "https://a.test:6443", "a.test", 6443),
            ("https://[::1]:6443/k8s/c-1/", "https://[::1]:6443/k8s/c-1", "::1", 6443),
            ("http://me:p%40ss@a.test:?x#y", "http://a.test", "a.test", 80),
        ] {
            let parsed = Endpoint::parse(url, "https").unwrap();
            assert_eq!((parsed.as_str(), &*parsed.host, parsed.port), (base, host, port));
        }
    }

    #[test]
    fn bad_urls_are_refused_unquoted() {
        for url in
            ["https://", "https://::1:6443", "ftp://a", "https://a:99999", "https://me:hunter2@a b"]
        {
            let error = Endpoint::parse(url, "https").err().expect(url);
            assert!(!error.to_string().contains("hunter2"));
        }
    }

    #[test]
    fn a_path_cannot_change_the_host() {
        let server = Endpoint::parse("https://a.test/prefix", "https").unwrap();
        for path in ["/api?x=1", "//b.test/api", "https://b.test/api", "*"] {
            let uri = server.join(&path.parse().unwrap()).unwrap();
            assert!(uri.to_string().starts_with("https://a.test/prefix/"), "{uri}");
        }
    }
}
