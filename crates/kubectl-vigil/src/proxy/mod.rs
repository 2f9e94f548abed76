//! `proxy`: serves the API on loopback, so that unmodified clients get watches that recover.

mod account;
mod answer;
mod child;
mod counters;
mod descriptors;
mod files;
mod forward;
mod identity;
mod kubeconfig;
mod logs;
mod parking;
mod server;
mod state;
mod status;
mod status_page;
mod upstream;
mod watch;

use std::{ffi::OsString, net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use kube_vigil::admin::serve_json;
use tokio::net::TcpListener;

use self::{
    account::ServiceAccount,
    identity::Identity,
    kubeconfig::Kubeconfig,
    upstream::{Settings, Upstream},
};
use crate::{
    admin::AdminArgs,
    args::{ConnectionArgs, duration},
    exit::{Failure, Outcome},
    signals::Signals,
    terminal,
};

const AFTER_HELP: &str = "\
Examples:
  kubectl vigil proxy -- node app.js
  kubectl vigil proxy --context staging -- kubectl get pods -w
  kubectl vigil proxy --write-kubeconfig /run/vigil/kubeconfig --admin-addr :9090
  kubectl vigil proxy --write-service-account /run/vigil --port 6444

The exit code is the command's.";

/// Give an unmodified program watches that recover
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
#[command(group = clap::ArgGroup::new("client").args(["command", "write_kubeconfig", "write_service_account"]).required(true).multiple(true))]
pub struct ProxyArgs {
    /// Write the proxy's kubeconfig here. With no command, keep serving, and keep the port,
    /// certificate and token in FILE.state for the next start
    #[arg(long, value_name = "FILE")]
    write_kubeconfig: Option<PathBuf>,

    /// Write token, ca.crt and namespace here, for a client that loads the in-cluster settings. It
    /// needs DIR at /var/run/secrets/kubernetes.io/serviceaccount. With no command, keep serving
    #[arg(long, value_name = "DIR")]
    write_service_account: Option<PathBuf>,

    /// Listen on this port of 127.0.0.1 [default: the last start's, or a free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,

    /// How old the view may be before it is stale (5s or more). A lower limit costs more requests
    /// [default: 90s; 30s on HTTP/1.1]
    #[arg(long, value_name = "D", value_parser = crate::watch::staleness)]
    max_staleness: Option<Duration>,

    /// Break off a watch or a followed log once it has been stale or lost for this long
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration::positive)]
    give_up_after: Duration,

    /// Compare each watch with the server this often (1s or more), and end it with a 410 if the
    /// server has withheld a change; 0 for never
    #[arg(long, value_name = "D", default_value = "10m", value_parser = audit_interval)]
    audit_interval: Duration,

    #[command(flatten)]
    admin: AdminArgs,

    /// The program to run, with KUBECONFIG pointing at the proxy
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

fn audit_interval(text: &str) -> Result<Duration, String> {
    let interval = duration::parse(text)?;
    let is_allowed = interval.is_zero() || interval.as_secs() > 0;
    if is_allowed { Ok(interval) } else { Err("must be 1s or more, or 0 for never".into()) }
}

pub async fn run(args: ProxyArgs, connection: &ConnectionArgs, signals: &mut Signals) -> Outcome {
    let admin = args.admin.serve().await?;
    let client = match signals.unless_signalled(connection.connect()).await {
        Ok(client) => client?,
        Err(signal) => return Ok(signal.exit_code()),
    };
    // Before any file exists that a signal would leave behind.
    let mut command = args.command.split_first().map(child::Launcher::new).transpose()?;

    let is_sidecar = command.is_none();
    let has_kubeconfig = !is_sidecar || args.write_kubeconfig.is_some();
    let claim_kubeconfig = || Kubeconfig::claim(args.write_kubeconfig.as_deref(), is_sidecar);
    let mut kubeconfig = has_kubeconfig.then(claim_kubeconfig).transpose()?;
    let claim_account = |directory| ServiceAccount::claim(directory, is_sidecar);
    let mut account = args.write_service_account.as_deref().map(claim_account).transpose()?;
    if account
        .as_ref()
        .zip(kubeconfig.as_ref())
        .is_some_and(|(account, it)| account.owns(it.path()))
    {
        return Err(Failure::usage("--write-kubeconfig names a file of --write-service-account"));
    }
    let mut state_files = Vec::new();
    if is_sidecar {
        state_files.extend(kubeconfig.as_ref().map(Kubeconfig::state_path));
        state_files.extend(account.as_ref().map(ServiceAccount::state_path));
    }
    let saved = state_files.iter().map(|path| state::load(path)).collect::<Result<Vec<_>, _>>()?;
    let saved = saved.into_iter().flatten().next();
    if saved.as_ref().is_some_and(|saved| client.server() == saved.url()) {
        return Err(Failure::error(
            "the cluster's kubeconfig is the proxy's own, so it would call itself",
        )
        .remedy(
            "set KUBECONFIG to that file only for the client, or give the proxy --kubeconfig",
        ));
    }
    let port = args.port.or(saved.as_ref().map(|saved| saved.port)).unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(|error| {
        Failure::error(format!("cannot listen on 127.0.0.1:{port}: {error}")).remedy(
            "stop what uses that port, which may be another proxy, or choose one with --port",
        )
    })?;
    let port = listener.local_addr().context("cannot listen")?.port();
    let identity = Identity { port, ..saved.map_or_else(Identity::generate, Ok)? };
    if client.server() == identity.url() {
        return Err(Failure::usage(
            "--port is the API server's own port, so the proxy would call itself",
        ));
    }
    let tls = identity.acceptor()?;
    for path in &state_files {
        state::save(path, &identity)?;
    }
    if let Some(kubeconfig) = &mut kubeconfig {
        kubeconfig.write(&identity, client.default_namespace())?;
    }
    if let Some(account) = &mut account {
        account.write(&identity, client.default_namespace())?;
    }

    admin.set_ready();
    let settings = Settings {
        max_staleness: args.max_staleness,
        give_up_after: args.give_up_after,
        audit_interval: Some(args.audit_interval).filter(|interval| !interval.is_zero()),
    };
    let upstream = Arc::new(Upstream::new(client, admin, settings));
    upstream.admin.serve_status(upstream.status_renderer());
    let mut child = None;
    if let Some((command, kubeconfig)) = command.as_mut().zip(kubeconfig.as_ref()) {
        command.set_variable("VIGIL_STATUS_URL", serve_status(&upstream).await?);
        if account.is_some() {
            command.set_variable("KUBERNETES_SERVICE_HOST", "127.0.0.1");
            command.set_variable("KUBERNETES_SERVICE_PORT", port.to_string());
        }
        child = Some(command.spawn(kubeconfig)?);
    }
    tokio::spawn(Arc::clone(&upstream).tell_if_unused());
    tokio::spawn(server::serve(
        listener,
        tls,
        identity.token.as_str().into(),
        Arc::clone(&upstream),
        descriptors::make_room(),
    ));
    if let Some((command, child)) = command.zip(child) {
        return command.see_out(child).await;
    }
    let by_kubeconfig =
        kubeconfig.as_ref().map(|it| format!("use KUBECONFIG={}", it.path().display()));
    let by_account = account.as_ref().map(|it| {
        format!(
            "mount {} as the service account, with KUBERNETES_SERVICE_HOST=127.0.0.1 and \
             KUBERNETES_SERVICE_PORT={port}",
            it.directory().display()
        )
    });
    let ways = Vec::from_iter(by_kubeconfig.into_iter().chain(by_account)).join(", or ");
    let server = upstream.client.server();
    terminal::say(format_args!("serving {server} on {}; {ways}", identity.url()));
    Ok(signals.next().await.exit_code())
}

/// Gives the page's URL. Its path is a secret, since selectors name what the client watches.
async fn serve_status(upstream: &Arc<Upstream>) -> anyhow::Result<String> {
    let path = format!("/{}/status", identity::secret()?);
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let address = serve_json(any_port, path.clone(), upstream.status_renderer()).await?;
    Ok(format!("http://{address}{path}"))
}
