//! `--admin-addr`: where the library's server gives readiness, liveness and metrics.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

pub use kube_vigil::admin::{Admin, Tracked};

use crate::{exit::Failure, terminal};

#[derive(clap::Args, Debug)]
pub struct AdminArgs {
    /// Serve /readyz, /livez and /metrics here. A bare port means loopback, :PORT every interface
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin_addr: Option<SocketAddr>,
}

impl AdminArgs {
    /// Starts serving, unready. Without `--admin-addr`, nothing listens.
    pub async fn serve(&self) -> Result<Admin, Failure> {
        let admin = Admin::new();
        if let Some(address) = self.admin_addr {
            let address = admin
                .listen(address)
                .await
                .map_err(|error| Failure::error(error).remedy("choose another --admin-addr"))?;
            terminal::say(format_args!("probes and metrics on http://{address}"));
        }
        Ok(admin)
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
        return Ok((Ipv4Addr::UNSPECIFIED, port).into());
    }
    let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or_else(|| "write PORT, :PORT or HOST:PORT".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_port_is_loopback() {
        let shown = |text| parse_address(text).map(|address| address.to_string());
        assert_eq!(shown("9090").unwrap(), "127.0.0.1:9090");
        assert_eq!(shown(":9090").unwrap(), "0.0.0.0:9090");
        assert_eq!(shown("[::1]:9090").unwrap(), "[::1]:9090");
        assert!(shown("99999").is_err());
    }
}
