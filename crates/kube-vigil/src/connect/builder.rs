//! Settings that override the kubeconfig, named after kubectl's flags.

use std::{ffi::OsString, path::PathBuf, sync::Arc, time::Duration};

use http::{HeaderValue, header};

use super::{
    client::{Client, Shared},
    config::{Environment, KubeconfigText, Loader, Overrides, Profile},
    credentials::CredentialStore,
    dial::Dialer,
    pool::Pool,
    tunnel::Proxy,
};
use crate::{Result, duration::LONGEST_TIMEOUT, error::misconfigured};

const USER_AGENT: &str = concat!("kube-vigil/", env!("CARGO_PKG_VERSION"));
/// A little over the 60 s after which the server gives up, so that its own answer arrives.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(65);

/// Builds a [`Client`]. Each setting acts like kubectl's flag of that name; empty means unset.
///
/// ```no_run
/// # async fn connect() -> kube_vigil::Result<()> {
/// let k8s = kube_vigil::Client::builder().context("staging").namespace("ci").build().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default, derive_more::Debug)]
#[must_use]
#[debug("ClientBuilder({:?}, context: {:?}, ..)", overrides.kubeconfig, overrides.context)]
pub struct ClientBuilder {
    overrides: Overrides,
    variables: Option<Vec<(String, OsString)>>,
    service_account: Option<PathBuf>,
    http1_only: bool,
    json_only: bool,
    obeys_kuberc: bool,
    user_agent: Option<String>,
    field_manager: Option<String>,
    request_timeout: Option<Duration>,
    ping_interval: Option<Duration>,
}

impl Client {
    /// Finds the cluster as kubectl does: in the files that `KUBECONFIG` names, else in
    /// `~/.kube/config`, else through the pod's service account.
    ///
    /// This runs the credential plugin, if there is one. The first request makes the connection.
    pub async fn infer() -> Result<Self> {
        Self::builder().build().await
    }

    /// Like [`infer`](Self::infer), with settings that override what it finds.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }
}

impl ClientBuilder {
    /// Reads this file alone, instead of `KUBECONFIG` or `~/.kube/config`.
    pub fn kubeconfig(mut self, path: impl Into<PathBuf>) -> Self {
        self.overrides.kubeconfig = file(path);
        self
    }

    /// Reads the kubeconfig that `text` gives, and no file of one. It is asked again every few
    /// seconds and after a 401, so it can renew the credentials.
    pub fn kubeconfig_text(mut self, text: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.overrides.kubeconfig_text = Some(KubeconfigText(Arc::new(text)));
        self
    }

    /// Reads `KUBECONFIG`, `HOME`, the proxy's variables and a pod's from these, and not from the
    /// process's own.
    pub fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>,
    ) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        self.variables = Some(variables.collect());
        self
    }

    /// In a pod, reads the service account from this directory, and not from its usual one.
    pub fn service_account(mut self, directory: impl Into<PathBuf>) -> Self {
        self.service_account = file(directory);
        self
    }

    /// Uses this context instead of the current one.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.overrides.context = text(name);
        self
    }

    /// Uses this cluster entry instead of the context's.
    pub fn cluster(mut self, name: impl Into<String>) -> Self {
        self.overrides.cluster = text(name);
        self
    }

    /// Uses this user entry instead of the context's.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.overrides.user = text(name);
        self
    }

    /// The server's address, such as `https://10.0.0.1:6443`.
    pub fn server(mut self, url: impl Into<String>) -> Self {
        self.overrides.server = text(url);
        self
    }

    /// A bearer token.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.overrides.token = text(token);
        self
    }

    /// Sets [`Client::default_namespace`].
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.overrides.namespace = text(name);
        self
    }

    /// A PEM file with the certificates to trust.
    pub fn certificate_authority(mut self, path: impl Into<PathBuf>) -> Self {
        self.overrides.certificate_authority = file(path);
        self
    }

    /// Where the kubeconfig names no authority, trusts these PEM certificates beside the system's.
    pub fn extra_authorities(mut self, pem: impl Into<String>) -> Self {
        self.overrides.extra_authorities = text(pem);
        self
    }

    /// A PEM file with the client's certificate, followed by any intermediates.
    pub fn client_certificate(mut self, path: impl Into<PathBuf>) -> Self {
        self.overrides.client_certificate = file(path);
        self
    }

    /// A PEM file with the client's private key.
    pub fn client_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.overrides.client_key = file(path);
        self
    }

    /// The name to ask for and to verify, where it differs from the server's address.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.overrides.tls_server_name = text(name);
        self
    }

    /// With `true`, accepts any certificate: whoever is on the path can take the credentials.
    pub fn insecure_skip_tls_verify(mut self, skip: bool) -> Self {
        self.overrides.insecure = skip;
        self
    }

    /// Acts as this user, like `--as`.
    pub fn impersonate(mut self, user: impl Into<String>) -> Self {
        self.overrides.impersonation.user = text(user);
        self
    }

    /// Adds a group to the impersonated user, like `--as-group`.
    pub fn impersonate_group(mut self, group: impl Into<String>) -> Self {
        self.overrides.impersonation.groups.extend(text(group));
        self
    }

    /// The impersonated user's UID, like `--as-uid`.
    pub fn impersonate_uid(mut self, uid: impl Into<String>) -> Self {
        self.overrides.impersonation.uid = text(uid);
        self
    }

    /// Runs a credential plugin only if `credentialPluginPolicy` in kubectl's preferences allows it.
    /// They are in the file that `KUBERC` names, else in `~/.kube/kuberc`.
    pub fn obey_kuberc(mut self) -> Self {
        self.obeys_kuberc = true;
        self
    }

    /// Never uses HTTP/2. Each watch then has its own connection, and no PING guards it.
    pub fn http1_only(mut self) -> Self {
        self.http1_only = true;
        self
    }

    /// Never asks for gzip.
    pub fn disable_compression(mut self) -> Self {
        self.overrides.disable_compression = true;
        self
    }

    /// Never asks for protobuf. Watches give the same values, and cost the server more.
    pub fn json_only(mut self) -> Self {
        self.json_only = true;
        self
    }

    /// How long an HTTP/2 connection may be silent before a PING tests it. A dead one is noticed
    /// 5 s after that. The default, and zero, mean 4 s; the least is 1 s.
    pub fn ping_interval(mut self, interval: Duration) -> Self {
        self.ping_interval =
            (!interval.is_zero()).then(|| interval.clamp(Duration::from_secs(1), LONGEST_TIMEOUT));
        self
    }

    /// Replaces the User-Agent, `kube-vigil/VERSION`.
    pub fn user_agent(mut self, agent: impl Into<String>) -> Self {
        self.user_agent = text(agent);
        self
    }

    /// Who owns the fields that this client's writes set. The default is the program's file name, so
    /// that two programs that apply to one object keep each other's fields.
    pub fn field_manager(mut self, name: impl Into<String>) -> Self {
        self.field_manager = text(name);
        self
    }

    /// The deadline for each request that is not a stream. The default, and zero, mean 65 s.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = (!timeout.is_zero()).then_some(timeout.min(LONGEST_TIMEOUT));
        self
    }

    /// Reads the configuration and gets the credentials. The first request makes the connection.
    pub async fn build(mut self) -> Result<Client> {
        let environment = Environment::new(self.variables.take(), self.service_account.take());
        let mut loader = Loader::new(self.overrides.clone(), environment.clone());
        let profile = loader.load()?;
        self.assemble(profile, Some(loader), environment).await
    }

    /// Builds from a configuration of `kube`'s. Settings that override a kubeconfig do not apply.
    #[cfg(feature = "kube-5")]
    pub(crate) async fn build_from_kube(self, config: kube::Config) -> Result<Client> {
        self.assemble(Profile::from_kube(config)?, None, Environment::new(None, None)).await
    }

    /// A client that reads no configuration and opens no connection.
    #[cfg(feature = "testing")]
    pub(crate) async fn build_in_memory(responder: super::Responder) -> Result<Client> {
        let builder = Self { variables: Some(Vec::new()), ..Self::default() };
        let client = builder.server("http://in-memory.invalid").json_only().build().await?;
        client.0.responder.get_or_init(|| responder);
        Ok(client)
    }

    async fn assemble(
        self,
        profile: Profile,
        loader: Option<Loader>,
        mut environment: Environment,
    ) -> Result<Client> {
        environment.obeys_kuberc = self.obeys_kuberc;
        let mut headers = profile.headers.clone();
        let agent =
            HeaderValue::from_bytes(self.user_agent.as_deref().unwrap_or(USER_AGENT).as_bytes())
                .map_err(|_| misconfigured("the user agent holds a control character"))?;
        headers.entry(header::USER_AGENT).or_insert(agent);

        let server = profile.server.clone();
        let proxy = Proxy::choose(&server, profile.cluster.proxy_url.as_deref(), &environment)
            .map_err(|error| error.context(&profile.cluster.origin))?;
        let gzip = super::gzip::Gzip::new(&profile, &environment, proxy.is_some());
        let dialer = Dialer::new(server.clone(), profile.cluster.tls_server_name.as_deref(), proxy)
            .map_err(|error| error.context(&profile.cluster.origin))?;
        Ok(Client(Arc::new(Shared {
            server,
            default_namespace: profile.namespace.clone(),
            loader: loader.clone(),
            headers,
            field_manager: self.field_manager.unwrap_or_else(program_name),
            request_timeout: self.request_timeout.unwrap_or(REQUEST_TIMEOUT),
            gzip,
            json_only: self.json_only,
            credential_store: CredentialStore::start(profile, loader, environment).await?,
            pool: Pool::new(dialer, self.http1_only, self.ping_interval),
            extensions: Default::default(),
            #[cfg(feature = "testing")]
            responder: Default::default(),
        })))
    }
}

/// The name that the program was started by, as far as the server takes it for a field manager.
fn program_name() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let name = file.strip_suffix(".exe").unwrap_or(&file);
    let mut name = name.replace(|c: char| !c.is_alphanumeric() && !c.is_ascii_graphic(), "_");
    name.truncate(name.floor_char_boundary(128));
    text(name).unwrap_or_else(|| "unnamed".into())
}

fn text(value: impl Into<String>) -> Option<String> {
    Some(value.into()).filter(|value| !value.is_empty())
}

/// Absolute, so that a reload finds the file after a change of directory.
fn file(path: impl Into<PathBuf>) -> Option<PathBuf> {
    let path = Some(path.into()).filter(|path| !path.as_os_str().is_empty())?;
    Some(std::path::absolute(&path).unwrap_or(path))
}
