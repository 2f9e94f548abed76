//! A real TLS-terminating balancer.

use crate::{ControlPlane, PATIENCE, Process, find_program, free_addr};
use anyhow::{Context, Result, ensure};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

pub struct Haproxy {
    pub addr: SocketAddr,
    _process: Process,
}

impl Haproxy {
    pub fn program() -> Result<PathBuf> {
        find_program("haproxy").context("haproxy is not on PATH: install it")
    }

    /// Offers the protocols in `alpn`, and speaks HTTP/1.1 to `upstream`.
    pub async fn start(plane: &ControlPlane, upstream: SocketAddr, alpn: &str) -> Result<Self> {
        let (addr, scratch, identity) =
            (free_addr(), plane.scratch(), plane.authority().loopback());
        let certificate = scratch.write("haproxy.pem", identity.certificate + &identity.key);
        let authority = scratch.path().join("ca.crt");
        // Watches are long, so a balancer in front of an API server has long timeouts.
        let config = format!(
            "global
  nbthread 1
  maxconn 200
defaults
  mode http
  timeout connect 5s
  timeout client 1h
  timeout server 1h
listen api
  bind {addr} ssl crt '{}' alpn {alpn}
  server api {upstream} ssl verify required ca-file '{}'
",
            certificate.display(),
            authority.display()
        );
        let (config, log) = (scratch.write("haproxy.cfg", config), scratch.fresh("haproxy.log"));
        let mut process =
            Process::logged(Command::new(Self::program()?).arg("-db").arg("-f").arg(config), &log)?;
        let deadline = Instant::now() + PATIENCE;
        while tokio::net::TcpStream::connect(addr).await.is_err() {
            let starting = process.exited().is_none() && Instant::now() < deadline;
            ensure!(starting, "haproxy did not start:\n{}", std::fs::read_to_string(&log)?);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(Self { addr, _process: process })
    }
}
