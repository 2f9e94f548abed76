//! Runs a credential plugin.

use std::{
    io::{self, IsTerminal},
    process::Stdio,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use super::{Issued, bearer_authorization, renewal_time, unavailable};
use crate::{
    Result,
    connect::{
        config::{Exec, Interactive, Profile, decode_text},
        tls::Identity,
    },
};

const DEADLINE: Duration = Duration::from_secs(60);
/// Time for a person to log in.
const ATTENDED_DEADLINE: Duration = Duration::from_secs(300);
const OUTPUT_LIMIT: u64 = 1 << 20;
/// After the plugin exits, a helper that it left behind may hold its output open.
const LINGER: Duration = Duration::from_millis(200);

/// The plugin's stderr is ours, as under kubectl: it carries prompts and login links.
pub(super) async fn run(plugin: &Exec, profile: &Profile) -> Result<Issued> {
    let outcome = async { parse(&output(plugin, profile).await?, &plugin.api_version) }.await;
    outcome
        .map_err(|error| error.context(format!("credential plugin {}", plugin.command.display())))
}

async fn output(plugin: &Exec, profile: &Profile) -> Result<Vec<u8>> {
    let interactive = plugin.interactive != Interactive::Never && io::stdin().is_terminal();
    if plugin.interactive == Interactive::Always && !interactive {
        return Err(unavailable(
            "its interactiveMode is Always, but standard input is not a terminal",
        ));
    }
    let attended = interactive || io::stderr().is_terminal();
    let mut command = Command::new(program(plugin));
    command
        .args(&plugin.args)
        .envs(plugin.env.iter().cloned())
        .env("KUBERNETES_EXEC_INFO", request(plugin, profile, interactive)?.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    // Its own group lets us stop its children too, but would cost it the terminal.
    #[cfg(unix)]
    if !attended {
        command.process_group(0);
    }
    let child = command.spawn().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => unavailable(format!(
            "not found; {}",
            plugin.install_hint.as_deref().unwrap_or("install it, or check PATH")
        ))
        .with_source(&cause),
        _ => unavailable(format!("cannot be started: {cause}")).with_source(&cause),
    })?;

    let deadline = if attended { ATTENDED_DEADLINE } else { DEADLINE };
    let mut running = Running { child, leads_group: !attended };
    tokio::time::timeout(deadline, running.finish()).await.map_err(|_| {
        unavailable(format!(
            "it gave no answer in {deadline:?}; run it by hand to see what it waits for"
        ))
    })?
}

/// Windows finds only `.exe` files by itself, and cloud tools often come as `.cmd`.
fn program(plugin: &Exec) -> std::path::PathBuf {
    match which::which(&plugin.command) {
        Ok(found) if cfg!(windows) => found,
        _ => plugin.command.clone(),
    }
}

struct Running {
    child: Child,
    leads_group: bool,
}

impl Running {
    async fn finish(&mut self) -> Result<Vec<u8>> {
        let stdout = self.child.stdout.take().ok_or_else(|| unavailable("it has no output"))?;
        let (mut stdout, mut output) = (stdout.take(OUTPUT_LIMIT), Vec::new());
        let lingered = async {
            let _ = self.child.wait().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            biased;
            _ = stdout.read_to_end(&mut output) => {}
            () = lingered => {}
        }
        if stdout.limit() == 0 {
            return Err(unavailable("it printed more than 1 MiB"));
        }
        match self.child.wait().await {
            Ok(status) if status.success() => Ok(output),
            Ok(status) => Err(unavailable(format!(
                "it failed ({status}); see its own message, and log in again if it asks"
            ))),
            Err(cause) => Err(unavailable(cause.to_string())),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // There is an id only until the child is reaped, so the group is still ours.
        #[cfg(unix)]
        if self.leads_group
            && let Some(group) =
                self.child.id().and_then(|id| rustix::process::Pid::from_raw(id.cast_signed()))
        {
            let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        }
    }
}

fn request(
    plugin: &Exec,
    Profile { server, cluster, .. }: &Profile,
    interactive: bool,
) -> Result<Value> {
    let mut spec = json!({ "interactive": interactive });
    if plugin.provide_cluster_info {
        let authority = cluster.authority.as_ref().map(|it| it.read()).transpose()?;
        let fields = [
            ("server", json!(server.as_str())),
            ("tls-server-name", json!(cluster.tls_server_name)),
            ("insecure-skip-tls-verify", json!(cluster.insecure)),
            ("certificate-authority-data", json!(authority.map(|pem| BASE64_STANDARD.encode(pem)))),
            ("proxy-url", json!(cluster.proxy_url)),
            ("disable-compression", json!(cluster.disable_compression)),
        ];
        spec["cluster"] =
            fields.into_iter().filter(|(_, value)| !value.is_null() && *value != false).collect();
        spec["cluster"]["config"] = json!(cluster.exec_extension);
    }
    Ok(json!({ "kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec }))
}

/// Errors never quote the output.
fn parse(output: &[u8], api_version: &str) -> Result<Issued> {
    let text = decode_text(output);
    let answer =
        serde_json::from_str::<Value>(&text).ok().or_else(|| crate::yaml::parse(&text).ok());
    let answer = answer
        .filter(|answer| answer["status"].is_object())
        .ok_or_else(|| unavailable("its output is not an ExecCredential with a status"))?;
    if answer["apiVersion"].as_str().is_some_and(|version| version != api_version) {
        return Err(unavailable(format!(
            "it does not answer in {api_version}; update it, or the kubeconfig's apiVersion"
        )));
    }
    let field = |name| answer["status"][name].as_str().filter(|text: &&str| !text.is_empty());
    let identity = match (field("clientCertificateData"), field("clientKeyData"), field("token")) {
        (Some(chain), Some(key), _) => Some(Identity::from_pem(chain.as_bytes(), key.as_bytes())?),
        (None, None, Some(_)) => None,
        _ => return Err(unavailable("it gave neither a token nor a certificate with its key")),
    };
    let expiry = field("expirationTimestamp").map(str::parse::<jiff::Timestamp>).transpose();
    let expiry =
        expiry.map_err(|_| unavailable("its expirationTimestamp is not an RFC 3339 time"))?;
    // Go writes an unset time as the year 1, which not every platform can represent.
    let expiry = expiry.and_then(|at| u64::try_from(at.as_second()).ok());
    let expiry =
        expiry.and_then(|seconds| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    Ok(Issued {
        authorization: field("token").map(bearer_authorization).transpose()?,
        identity,
        refresh_token: None,
        renew_at: expiry.map(|expiry| renewal_time(expiry, SystemTime::now())),
    })
}
