//! A kubeconfig's cluster and user entries. None has `Debug`: they hold credentials.

use std::{collections::BTreeMap, path::PathBuf};

use serde_json::Value;

use super::{Impersonation, document::Node};
use crate::{Result, connect::tls::decode_base64, error::misconfigured};

#[derive(Clone, Default)]
pub(in crate::connect) struct Cluster {
    /// The file and the entry, for messages.
    pub(in crate::connect) origin: String,
    pub(super) server: Option<String>,
    pub(in crate::connect) authority: Option<Material>,
    /// PEM that counts beside the system's authorities, where `authority` is not given.
    pub(in crate::connect) extra_authorities: Option<String>,
    pub(in crate::connect) insecure: bool,
    pub(in crate::connect) tls_server_name: Option<String>,
    pub(in crate::connect) proxy_url: Option<String>,
    pub(in crate::connect) disable_compression: bool,
    /// What the entry has to tell credential plugins.
    pub(in crate::connect) exec_extension: Option<Value>,
}

#[derive(Clone, Default)]
pub(in crate::connect) struct User {
    /// The file and the entry, for messages.
    pub(in crate::connect) origin: String,
    pub(in crate::connect) token: Option<String>,
    pub(in crate::connect) token_file: Option<PathBuf>,
    pub(in crate::connect) login: Option<(String, String)>,
    pub(in crate::connect) certificate: Option<Material>,
    pub(in crate::connect) key: Option<Material>,
    pub(in crate::connect) exec: Option<Exec>,
    pub(in crate::connect) oidc: Option<Oidc>,
    pub(super) impersonation: Impersonation,
}

/// PEM, inline or in a file.
#[derive(Clone, PartialEq)]
pub(in crate::connect) enum Material {
    Inline(Vec<u8>),
    File(PathBuf),
}

#[derive(Clone, PartialEq)]
pub(in crate::connect) struct Exec {
    pub(in crate::connect) api_version: String,
    pub(in crate::connect) command: PathBuf,
    pub(in crate::connect) args: Vec<String>,
    pub(in crate::connect) env: Vec<(String, String)>,
    pub(in crate::connect) install_hint: Option<String>,
    pub(in crate::connect) provide_cluster_info: bool,
    pub(in crate::connect) interactive: Interactive,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::connect) enum Interactive {
    Never,
    IfAvailable,
    Always,
}

#[derive(Clone, PartialEq)]
pub(in crate::connect) struct Oidc {
    /// Where renewed tokens are saved.
    pub(in crate::connect) file: PathBuf,
    pub(in crate::connect) issuer: Option<String>,
    pub(in crate::connect) authority: Option<Material>,
    pub(in crate::connect) client_id: String,
    pub(in crate::connect) client_secret: Option<String>,
    pub(in crate::connect) id_token: Option<String>,
    pub(in crate::connect) refresh_token: Option<String>,
}

impl Cluster {
    pub(super) fn read(node: &Node<'_>) -> Result<Self> {
        let extensions = node.get("extensions")?.items()?;
        let for_exec =
            extensions.iter().find(|it| it.value["name"] == "client.authentication.k8s.io/exec");
        Ok(Self {
            origin: node.place.clone(),
            server: node.get("server")?.text()?,
            authority: Material::from_entry(node, "certificate-authority")?,
            extra_authorities: None,
            insecure: node.get("insecure-skip-tls-verify")?.flag()?,
            tls_server_name: node.get("tls-server-name")?.text()?,
            proxy_url: node.get("proxy-url")?.text()?,
            disable_compression: node.get("disable-compression")?.flag()?,
            exec_extension: for_exec.map(|it| it.value["extension"].clone()),
        })
    }
}

impl User {
    pub(super) fn read(node: &Node<'_>) -> Result<Self> {
        let (username, password) = (node.get("username")?.text()?, node.get("password")?.text()?);
        let extra = node.get("as-user-extra")?.fields()?;
        let extra = extra.into_iter().map(|(key, values)| Ok((key, values.texts()?)));
        Ok(Self {
            origin: node.place.clone(),
            token: node.get("token")?.text()?,
            token_file: node.get("tokenFile")?.path()?,
            login: username.map(|name| (name, password.unwrap_or_default())),
            certificate: Material::from_entry(node, "client-certificate")?,
            key: Material::from_entry(node, "client-key")?,
            exec: Exec::read(&node.get("exec")?)?,
            oidc: Oidc::read(&node.get("auth-provider")?)?,
            impersonation: Impersonation {
                user: node.get("as")?.text()?,
                uid: node.get("as-uid")?.text()?,
                groups: node.get("as-groups")?.texts()?,
                extra: extra.collect::<Result<BTreeMap<_, _>>>()?,
            },
        })
    }

    pub(in crate::connect) fn has_credentials(&self) -> bool {
        self.token.is_some()
            || self.token_file.is_some()
            || self.login.is_some()
            || self.certificate.is_some()
            || self.exec.is_some()
            || self.oidc.is_some()
    }
}

impl Material {
    pub(in crate::connect) fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::Inline(bytes) => Ok(bytes.clone()),
            Self::File(path) => match std::fs::read(path) {
                Ok(bytes) => Ok(super::decode_text(&bytes).into_bytes()),
                // A path that is this long, or has several lines, is likely the key itself.
                Err(_)
                    if path.to_str().is_some_and(|it| {
                        it.contains("-----BEGIN") || it.contains("LS0tLS1CRUdJTi")
                    }) =>
                {
                    Err(misconfigured(
                        "it holds PEM instead of a path; use the field that ends in -data",
                    ))
                }
                Err(cause) => {
                    Err(misconfigured(format!("cannot read {}: {cause}", path.display()))
                        .with_source(&cause))
                }
            },
        }
    }

    /// Reads `key` or `key-data`.
    fn from_entry(node: &Node<'_>, key: &str) -> Result<Option<Self>> {
        let inline = node.get(&format!("{key}-data"))?;
        let data = inline.text()?.filter(|data| !data.trim().is_empty());
        match (data, node.get(key)?.path()?) {
            (Some(_), Some(_)) => {
                Err(node.error(&format!("it has both {key} and {key}-data; remove one")))
            }
            (Some(data), None) if ["DATA+OMITTED", "REDACTED"].contains(&data.as_str()) => {
                Err(inline
                    .error("the value was left out; export it with `kubectl config view --raw`"))
            }
            (Some(data), None) => {
                match decode_base64(&data) {
                    Some(bytes) => Ok(Some(Self::Inline(bytes))),
                    None => Err(inline
                        .error("it is not base64; it should hold the whole PEM file, encoded")),
                }
            }
            (None, path) => Ok(path.map(Self::File)),
        }
    }
}

impl Exec {
    fn read(node: &Node<'_>) -> Result<Option<Self>> {
        if node.value.is_null() {
            return Ok(None);
        }
        let (command, version, mode) =
            (node.get("command")?, node.get("apiVersion")?, node.get("interactiveMode")?);
        let name = command.text()?.ok_or_else(|| node.error("it has no command"))?;
        let api_version = version.text()?.unwrap_or_default();
        if !matches!(
            api_version.strip_prefix("client.authentication.k8s.io/"),
            Some("v1" | "v1beta1")
        ) {
            return Err(version.error(
                "expected client.authentication.k8s.io/v1 or v1beta1; update the plugin and have it write the kubeconfig again",
            ));
        }
        let variable = |item: &Node<'_>| {
            let name = item.get("name")?.text()?.ok_or_else(|| item.error("it has no name"))?;
            Ok((name, item.get("value")?.text()?.unwrap_or_default()))
        };
        Ok(Some(Self {
            api_version,
            // A bare name is looked up in PATH.
            command: match command.path()? {
                Some(path) if name.contains(std::path::is_separator) => path,
                _ => name.into(),
            },
            args: node.get("args")?.texts()?,
            env: node.get("env")?.items()?.iter().map(variable).collect::<Result<_>>()?,
            install_hint: node.get("installHint")?.text()?,
            provide_cluster_info: node.get("provideClusterInfo")?.flag()?,
            interactive: match mode.text()?.as_deref() {
                Some("Never") => Interactive::Never,
                Some("IfAvailable") | None => Interactive::IfAvailable,
                Some("Always") => Interactive::Always,
                Some(_) => return Err(mode.error("expected Never, IfAvailable or Always")),
            },
        }))
    }
}

impl Oidc {
    fn read(node: &Node<'_>) -> Result<Option<Self>> {
        let removed = |plugin| {
            node.error(&format!("Kubernetes 1.26 removed this provider; use the {plugin} plugin"))
        };
        match node.get("name")?.text()?.as_deref() {
            None => return Ok(None),
            Some("oidc") => {}
            Some("gcp") => return Err(removed("gke-gcloud-auth-plugin")),
            Some("azure") => return Err(removed("kubelogin")),
            Some(_) => return Err(node.error("only the oidc provider exists; use an exec plugin")),
        }
        let config = node.get("config")?;
        Ok(Some(Self {
            file: node.file.to_owned(),
            issuer: config.get("idp-issuer-url")?.text()?,
            authority: match config.get("idp-certificate-authority-data")?.text()? {
                Some(data) => Some(Material::Inline(decode_base64(&data).unwrap_or_default())),
                None => config.get("idp-certificate-authority")?.path()?.map(Material::File),
            },
            client_id: config.get("client-id")?.text()?.unwrap_or_default(),
            client_secret: config.get("client-secret")?.text()?,
            id_token: config.get("id-token")?.text()?,
            refresh_token: config.get("refresh-token")?.text()?,
        }))
    }
}
