//! Takes over a configuration that `kube` loaded or a program built.

use std::path::Path;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{Cluster, Material, Profile, User, document::Node};
use crate::{Result, error::misconfigured};

impl Profile {
    pub(in crate::connect) fn from_kube(config: kube::Config) -> Result<Self> {
        let origin = "the kube::Config".to_owned();
        let block = |der| {
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                BASE64_STANDARD.encode(der)
            )
        };
        let inline = config.root_cert.map(|roots| roots.into_iter().map(block).collect::<String>());
        let authority = config
            .root_cert_file
            .map(Material::File)
            .or(inline.map(|pem| Material::Inline(pem.into())));
        let cluster = Cluster {
            origin: origin.clone(),
            server: Some(config.cluster_url.to_string()),
            extra_authorities: None,
            authority: if config.accept_invalid_certs { None } else { authority },
            insecure: config.accept_invalid_certs,
            tls_server_name: config.tls_server_name,
            proxy_url: config.proxy_url.map(|url| url.to_string()),
            disable_compression: config.disable_compression,
            exec_extension: config
                .auth_info
                .exec
                .as_ref()
                .and_then(|exec| exec.cluster.as_ref()?.config.clone()),
        };
        // Its serialised form is a kubeconfig's user entry.
        let entry = serde_json::to_value(&config.auth_info)
            .map_err(|_| misconfigured("the kube::Config's auth_info cannot be read"))?;
        let user = User::read(&Node { value: &entry, file: Path::new(""), place: origin })?;
        let mut profile = Self::new(cluster, user, config.default_namespace)?;
        for (name, value) in config.headers {
            profile.headers.append(name, value);
        }
        Ok(profile)
    }
}
