//! A real nginx in front of the API server, with its default buffering.

use crate::process::tail;
use crate::{ControlPlane, Process, conda_environment, eventually, find_program, free_addr};
use anyhow::{Context, Result};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

/// Terminates TLS, and passes bearer tokens on.
pub struct Nginx {
    addr: SocketAddr,
    _process: Process,
}

impl Nginx {
    /// From `PATH`, or else from conda-forge.
    pub fn program() -> Result<PathBuf> {
        match find_program("nginx") {
            Some(program) => Ok(program),
            None => {
                let programs =
                    conda_environment("nginx", &["nginx"]).context("nginx is not on PATH")?;
                // Its `bin/nginx` is a wrapper that adds flags of its own.
                Ok(programs.with_file_name("sbin").join("nginx"))
            }
        }
    }

    /// `directives`, such as `proxy_read_timeout 5s;`, are all that differs from the defaults.
    pub async fn start(
        plane: &ControlPlane,
        upstream: SocketAddr,
        http2: bool,
        directives: &str,
    ) -> Self {
        let (addr, scratch, identity) =
            (free_addr(), plane.scratch(), plane.authority().loopback());
        let home = scratch.fresh("nginx");
        std::fs::create_dir(&home).expect("create nginx's directory");
        let certificate = scratch.write("nginx.pem", identity.certificate + &identity.key);
        let (certificate, authority) = (certificate.display(), scratch.path().join("ca.crt"));
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {name};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr;
events {{}}
http {{
  access_log off; {temporary}
  server {{
    listen {addr} ssl {};
    ssl_certificate '{certificate}'; ssl_certificate_key '{certificate}';
    location / {{
      proxy_pass https://{upstream};
      proxy_ssl_verify on; proxy_ssl_name localhost; proxy_ssl_trusted_certificate '{}';
      {directives}
    }}
  }}
}}
",
            if http2 { "http2" } else { "" },
            authority.display(),
        );
        let (config, log) = (scratch.write("nginx.conf", config), scratch.fresh("nginx.log"));
        let mut nginx = Command::new(Self::program().unwrap_or_else(|error| panic!("{error:#}")));
        nginx.args(["-e", "stderr", "-p"]).arg(&home).arg("-c").arg(config);
        let mut process = Process::logged(&mut nginx, &log).expect("start nginx");
        eventually("nginx to start", async || {
            if let Some(status) = process.exited() {
                panic!("nginx ended with {status}:\n{}", tail(&log));
            }
            tokio::net::TcpStream::connect(addr).await.is_ok()
        })
        .await;
        Self { addr, _process: process }
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}
