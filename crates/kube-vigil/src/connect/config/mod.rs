//! Finds the configuration and settles it as kubectl does.

mod document;
mod entries;
mod environment;
mod export;
#[cfg(feature = "kube-5")]
mod from_kube;
pub(super) mod kuberc;
mod loader;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::export::KubeconfigExport;
pub(super) use self::{
    document::decode_text,
    entries::{Cluster, Exec, Interactive, Material, Oidc, User},
    environment::Environment,
    loader::Loader,
};
use super::endpoint::Endpoint;
use crate::{Error, Result, error::misconfigured};

/// One cluster and one user, with the overrides applied.
#[derive(Clone)]
pub(super) struct Profile {
    pub(super) server: Endpoint,
    pub(super) cluster: Cluster,
    pub(super) user: User,
    pub(super) namespace: String,
    pub(super) headers: HeaderMap,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Overrides {
    pub(super) kubeconfig: Option<PathBuf>,
    /// Stands in for every file.
    pub(super) kubeconfig_text: Option<KubeconfigText>,
    pub(super) context: Option<String>,
    pub(super) cluster: Option<String>,
    pub(super) user: Option<String>,
    pub(super) server: Option<String>,
    pub(super) token: Option<String>,
    pub(super) namespace: Option<String>,
    pub(super) certificate_authority: Option<PathBuf>,
    pub(super) extra_authorities: Option<String>,
    pub(super) client_certificate: Option<PathBuf>,
    pub(super) client_key: Option<PathBuf>,
    pub(super) tls_server_name: Option<String>,
    pub(super) insecure: bool,
    pub(super) disable_compression: bool,
    pub(super) impersonation: Impersonation,
}

#[derive(Clone)]
pub(super) struct KubeconfigText(pub(super) Arc<dyn Fn() -> String + Send + Sync>);

impl PartialEq for KubeconfigText {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Impersonation {
    pub(super) user: Option<String>,
    pub(super) uid: Option<String>,
    pub(super) groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

impl Profile {
    fn new(cluster: Cluster, mut user: User, namespace: String) -> Result<Self> {
        let in_cluster_entry = |error: Error| error.context(&cluster.origin);
        let url = cluster
            .server
            .as_deref()
            .ok_or_else(|| in_cluster_entry(misconfigured("it has no server")))?;
        let wants_tls = cluster.authority.is_some() || cluster.insecure || user.has_credentials();
        let server = Endpoint::parse(url, if wants_tls { "https" } else { "http" })
            .map_err(|error| in_cluster_entry(error.context("server")))?;
        if server.scheme.starts_with("socks") {
            return Err(in_cluster_entry(misconfigured(
                "a SOCKS address belongs in proxy-url, not in server",
            )));
        }
        if server.is_tls() && cluster.insecure && cluster.authority.is_some() {
            return Err(in_cluster_entry(misconfigured(
                "it has both a certificate authority and insecure-skip-tls-verify; remove one",
            )));
        }
        let headers = user.impersonation.headers().map_err(|error| error.context(&user.origin))?;
        if !server.is_tls() && user.has_credentials() {
            tracing::warn!(
                "credentials are not sent to {}, because it is not https",
                server.as_str()
            );
            user = User { origin: user.origin, ..User::default() };
        }
        if !user.has_credentials() {
            user.login.clone_from(&server.login);
        }
        Ok(Self { server, cluster, user, namespace, headers })
    }
}

impl Overrides {
    fn apply(&self, cluster: &mut Cluster, user: &mut User) {
        let this = self.clone();
        // A name for the configured server says nothing about another one.
        if this.server.is_some() || this.tls_server_name.is_some() {
            cluster.tls_server_name = this.tls_server_name;
        }
        cluster.disable_compression |= this.disable_compression;
        cluster.extra_authorities = this.extra_authorities;
        cluster.server = this.server.or(cluster.server.take());
        if this.insecure || this.certificate_authority.is_some() {
            cluster.insecure = this.insecure;
            cluster.authority = this.certificate_authority.map(Material::File);
        }
        if this.token.is_some() {
            (user.token, user.token_file, user.login) = (this.token, None, None);
        }
        user.certificate = this.client_certificate.map(Material::File).or(user.certificate.take());
        user.key = this.client_key.map(Material::File).or(user.key.take());

        let (ours, theirs) = (this.impersonation, &mut user.impersonation);
        theirs.user = ours.user.or(theirs.user.take());
        theirs.uid = ours.uid.or(theirs.uid.take());
        if !ours.groups.is_empty() {
            theirs.groups = ours.groups;
        }
    }
}

impl Impersonation {
    fn headers(&self) -> Result<HeaderMap> {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
        if self.user.is_none() && *self != Self::default() {
            return Err(misconfigured(
                "impersonating a group, a UID or extra fields needs a user too: `as` in the kubeconfig, or the option ",
            ).then_option("impersonate", ""));
        }
        let mut fields = vec![
            ("user".to_owned(), self.user.as_slice()),
            ("uid".to_owned(), self.uid.as_slice()),
            ("group".to_owned(), &self.groups),
        ];
        for (key, values) in &self.extra {
            fields.push((format!("extra-{}", utf8_percent_encode(key, ESCAPED)), values));
        }
        let mut headers = HeaderMap::new();
        for (field, values) in fields {
            let invalid =
                || misconfigured(format!("the impersonated {field} cannot be sent in a header"));
            let name =
                HeaderName::try_from(format!("impersonate-{field}")).map_err(|_| invalid())?;
            for value in values {
                let value = HeaderValue::from_bytes(value.trim_matches(' ').as_bytes())
                    .map_err(|_| invalid())?;
                headers.try_append(&name, value).map_err(|_| invalid())?;
            }
        }
        Ok(headers)
    }
}
