//! What the process's surroundings say: variables, and a pod's service account.

use std::{
    collections::HashMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use super::{Cluster, Material, User};
use crate::connect::endpoint::host_and_port;

/// Where a pod has its service account.
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const VARIABLES: &str = "KUBECONFIG KUBERC KUBECTL_KUBERC HOME HOMEDRIVE HOMEPATH USERPROFILE \
    KUBERNETES_SERVICE_HOST KUBERNETES_SERVICE_PORT POD_NAMESPACE \
    HTTPS_PROXY https_proxy HTTP_PROXY http_proxy NO_PROXY no_proxy";

#[derive(Clone)]
pub(in crate::connect) struct Environment {
    variables: HashMap<String, OsString>,
    service_account: PathBuf,
    pub(in crate::connect) obeys_kuberc: bool,
}

impl Environment {
    /// What is not given is the process's own.
    pub(in crate::connect) fn new(
        variables: Option<Vec<(String, OsString)>>,
        service_account: Option<PathBuf>,
    ) -> Self {
        let own = || {
            let named = |name: &str| Some((name.to_owned(), std::env::var_os(name)?));
            VARIABLES.split_whitespace().filter_map(named).collect()
        };
        let variables = variables.unwrap_or_else(own).into_iter();
        Self {
            variables: variables.filter(|(_, value)| !value.is_empty()).collect(),
            service_account: service_account.unwrap_or_else(|| SERVICE_ACCOUNT.into()),
            obeys_kuberc: false,
        }
    }

    pub(in crate::connect) fn text(&self, name: &str) -> Option<&str> {
        self.variables.get(name)?.to_str()
    }

    /// The file of kubectl's preferences, unless they are turned off.
    pub(super) fn kuberc(&self) -> Option<PathBuf> {
        let is_disabled = self.text("KUBERC") == Some("off")
            || self.text("KUBECTL_KUBERC").is_some_and(|it| it.eq_ignore_ascii_case("false"));
        if !self.obeys_kuberc || is_disabled {
            return None;
        }
        let home = self.variables.get(if cfg!(windows) { "USERPROFILE" } else { "HOME" });
        let default = home.map(|home| Path::new(home).join(".kube").join("kuberc"));
        self.variables.get("KUBERC").map(PathBuf::from).or(default)
    }

    /// The files to merge, the one that wins first.
    pub(super) fn kubeconfigs(&self) -> Vec<PathBuf> {
        if let Some(list) = self.variables.get("KUBECONFIG") {
            return std::env::split_paths(list)
                .filter_map(|path| std::path::absolute(path).ok())
                .collect();
        }
        let mut homes: Vec<PathBuf> =
            self.variables.get("HOME").map(Into::into).into_iter().collect();
        if cfg!(windows) {
            let drive = self.text("HOMEDRIVE").zip(self.text("HOMEPATH"));
            homes.extend(drive.map(|(drive, path)| format!("{drive}{path}").into()));
            homes.extend(self.variables.get("USERPROFILE").map(Into::into));
        }
        let files: Vec<_> = homes.iter().map(|home| home.join(".kube").join("config")).collect();
        files.iter().find(|file| file.exists()).or(files.first()).cloned().into_iter().collect()
    }

    /// The pod's own cluster and user, or else why there are none.
    pub(super) fn in_cluster(&self) -> Result<(Cluster, User), String> {
        let (host, port) = (self.text("KUBERNETES_SERVICE_HOST"))
            .zip(self.text("KUBERNETES_SERVICE_PORT"))
            .ok_or("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set")?;
        let token = self.service_account.join("token");
        if !token.is_file() {
            return Err(format!(
                "{} is missing; see automountServiceAccountToken",
                token.display()
            ));
        }
        let origin = "the pod's service account".to_owned();
        let cluster = Cluster {
            origin: origin.clone(),
            server: Some(format!("https://{}", host_and_port(host.trim_matches(['[', ']']), port))),
            authority: Some(self.service_account.join("ca.crt"))
                .filter(|it| it.exists())
                .map(Material::File),
            ..Cluster::default()
        };
        Ok((cluster, User { origin, token_file: Some(token), ..User::default() }))
    }

    pub(super) fn pod_namespace(&self) -> Option<String> {
        self.in_cluster().ok()?;
        let from_file = |path: &Path| Some(std::fs::read_to_string(path).ok()?.trim().to_owned());
        let name = self.text("POD_NAMESPACE").map(str::to_owned);
        name.or_else(|| from_file(&self.service_account.join("namespace")))
            .filter(|name| !name.is_empty())
    }
}
