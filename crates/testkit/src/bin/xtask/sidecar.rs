//! `kubectl-vigil proxy --write-service-account`, as it runs beside an application.

use anyhow::Result;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use testkit::{Admin, ControlPlane, Process, eventually, free_addr};

pub struct Sidecar {
    pub process: Process,
    pub addr: SocketAddr,
    pub account: PathBuf,
}

impl Sidecar {
    pub async fn start(plane: &ControlPlane, program: &Path, kubeconfig: &Path) -> Result<Self> {
        let (addr, account) = (free_addr(), plane.scratch().fresh("account"));
        let mut command = plane.command(program, kubeconfig);
        command.args(["proxy", "--port", &addr.port().to_string(), "--write-service-account"]);
        let process = Process::logged(command.arg(&account), &plane.scratch().fresh("proxy.log"))?;
        eventually("the proxy's token", async || account.join("token").exists()).await;
        Ok(Self { process, addr, account })
    }

    pub fn client(&self) -> Result<Admin> {
        Admin::of_account(self.addr, &self.account)
    }
}
