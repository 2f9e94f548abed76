//! kubectl's connection flags. They may stand before or after the subcommand.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use clap::builder::{OsStringValueParser, TypedValueParser};
use kube_vigil::{Client, ClientBuilder};

use super::duration;
use crate::exit::Failure;

// No `Debug`: it holds a token.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// The namespace, instead of the context's; watch takes several
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Vec<String>,

    /// The kubeconfig, instead of KUBECONFIG or ~/.kube/config
    // Empty means unset, as for kubectl.
    #[arg(long, global = true, value_name = "FILE")]
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context, instead of the current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,

    /// The kubeconfig's cluster, instead of the context's
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,

    /// The kubeconfig's user, instead of the context's
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,

    /// The API server's address
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,

    /// A bearer token
    #[arg(long, global = true, allow_hyphen_values = true)]
    token: Option<String>,

    /// The certificates to trust
    #[arg(long, global = true, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,

    /// The client's certificate
    #[arg(long, global = true, value_name = "FILE")]
    client_certificate: Option<PathBuf>,

    /// The client's private key
    #[arg(long, global = true, value_name = "FILE")]
    client_key: Option<PathBuf>,

    /// The name to verify, where it differs from the server's address
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,

    /// Accept any certificate. Whoever is on the path can then take the credentials
    #[arg(long, global = true)]
    insecure_skip_tls_verify: bool,

    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,

    /// Act as a member of this group; may be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,

    /// Act with this UID
    #[arg(long, global = true, value_name = "UID")]
    as_uid: Option<String>,

    /// The deadline for a request that is not a watch or a list; 0 for none [default: 65s]
    #[arg(long, global = true, value_name = "D", value_parser = request_timeout)]
    request_timeout: Option<Duration>,

    /// Never ask the server for gzip
    #[arg(long, global = true)]
    disable_compression: bool,

    /// Never use HTTP/2
    #[arg(long, global = true)]
    pub http1: bool,

    /// Never ask the server for protobuf
    #[arg(long, global = true)]
    json_only: bool,

    /// How long an HTTP/2 connection may be silent before a PING tests it [default: 4s]
    #[arg(long, global = true, value_name = "D", value_parser = duration::positive)]
    ping_interval: Option<Duration>,

    /// Instead of kube-vigil/VERSION
    #[arg(long, global = true, value_name = "TEXT")]
    user_agent: Option<String>,

    /// Taken for kubectl's sake: nothing is cached.
    #[arg(long, global = true, hide = true)]
    cache_dir: Option<PathBuf>,
}

impl ConnectionArgs {
    /// Reads the configuration and gets the credentials. It dials nothing.
    pub async fn connect(&self) -> Result<Client, Failure> {
        Ok(self.builder().build().await?)
    }

    /// Those that `-n` names. An empty one means none, as for kubectl.
    pub fn namespaces(&self) -> BTreeSet<&str> {
        self.namespace.iter().map(String::as_str).filter(|name| !name.is_empty()).collect()
    }

    fn builder(&self) -> ClientBuilder {
        // The builder takes empty for unset.
        let text = |value: &Option<String>| value.clone().unwrap_or_default();
        let file = |value: &Option<PathBuf>| value.clone().unwrap_or_default();
        let builder = Client::builder()
            .obey_kuberc()
            .namespace(self.namespace.iter().find(|it| !it.is_empty()).cloned().unwrap_or_default())
            .kubeconfig(file(&self.kubeconfig))
            .context(text(&self.context))
            .cluster(text(&self.cluster))
            .user(text(&self.user))
            .server(text(&self.server))
            .token(text(&self.token))
            .certificate_authority(file(&self.certificate_authority))
            .client_certificate(file(&self.client_certificate))
            .client_key(file(&self.client_key))
            .tls_server_name(text(&self.tls_server_name))
            .insecure_skip_tls_verify(self.insecure_skip_tls_verify)
            .impersonate(text(&self.as_user))
            .impersonate_uid(text(&self.as_uid))
            .user_agent(text(&self.user_agent))
            .ping_interval(self.ping_interval.unwrap_or_default())
            .request_timeout(self.request_timeout.unwrap_or_default());
        let builder = self.as_group.iter().fold(builder, ClientBuilder::impersonate_group);
        let builder = if self.json_only { builder.json_only() } else { builder };
        let builder =
            if self.disable_compression { builder.disable_compression() } else { builder };
        if self.http1 { builder.http1_only() } else { builder }
    }
}

/// For this one flag, kubectl takes a bare number of seconds. Zero means no deadline.
fn request_timeout(text: &str) -> Result<Duration, String> {
    let seconds = text.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into()));
    let limit = seconds.or_else(|_| duration::parse(text))?;
    Ok(if limit.is_zero() { Duration::MAX } else { limit })
}
