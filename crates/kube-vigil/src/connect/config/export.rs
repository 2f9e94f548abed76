//! A kubeconfig that leads another program to the cluster, user and namespace that we have.
//!
//! It is one whole file, because clients disagree on how several are merged. The user's other
//! contexts stay in it, so `kubectl --context` still works. It is always a copy, because a
//! `kubectl config use-context` elsewhere would move a program that is at work.

use serde_json::{Value, json};

use super::{Loader, Material, Overrides, document::Node, loader::Merged};

/// The name of the entries that we add.
const NAME: &str = "kube-vigil";
/// The fields of an entry that name a file, relative to their kubeconfig.
const PATHS: [&str; 6] = [
    "/certificate-authority",
    "/client-certificate",
    "/client-key",
    "/tokenFile",
    "/exec/command",
    "/auth-provider/config/idp-certificate-authority",
];

/// A kubeconfig for a child process, from [`Client::export_kubeconfig`](crate::Client::export_kubeconfig).
/// It follows changes of the credentials, while the server and the namespace stay the client's.
pub struct KubeconfigExport {
    /// There is none where another program finds the same by itself, as in a pod.
    loader: Option<Loader>,
    server: String,
    text: Option<String>,
}

impl KubeconfigExport {
    pub(in crate::connect) fn new(loader: Option<Loader>, server: &str, namespace: &str) -> Self {
        let mut loader = loader.filter(|loader| {
            let Overrides { disable_compression, .. } = loader.overrides;
            let plain = Overrides { disable_compression, ..Overrides::default() };
            !loader.merged.0.is_empty() || loader.overrides != plain
        });
        if let Some(loader) = &mut loader {
            loader.overrides.namespace = Some(namespace.into());
        }
        Self { text: loader.as_ref().map(Loader::export), loader, server: server.into() }
    }

    /// The file's text, which holds credentials. There is none if the child would find the same
    /// by itself, as in a pod.
    pub fn current(&mut self) -> Option<&str> {
        let loader = self.loader.as_mut()?;
        if let Some(Ok(profile)) = loader.reload(false)
            && profile.server.as_str() == self.server
        {
            self.text = Some(loader.export());
        }
        self.text.as_deref()
    }
}

impl Loader {
    fn export(&self) -> String {
        let Self { overrides, merged, .. } = self;
        let [mut clusters, mut users, mut contexts] =
            ["cluster", "user", "context"].map(|kind| entries(merged, kind));
        let name = overrides.context.as_deref().unwrap_or(NAME);
        let mut context = take(&mut contexts, name);
        let chosen = |given: &Option<String>, kind: &str, list: &[(String, Value)]| {
            let name = given.as_deref().or(context[kind].as_str());
            list.iter().find(|(it, _)| Some(&**it) == name).map_or(json!({}), |it| it.1.clone())
        };
        let mut cluster = chosen(&overrides.cluster, "cluster", &clusters);
        let mut user = chosen(&overrides.user, "user", &users);
        if cluster["server"].is_null() && overrides.server.is_none() {
            self.fill_in_service_account(&mut cluster, &mut user);
        }
        overrides.write_into(&mut cluster, &mut user);
        set(&mut context, "namespace", overrides.namespace.clone());
        (context["cluster"], context["user"]) = (NAME.into(), NAME.into());
        for (list, name, entry) in [
            (&mut clusters, NAME, cluster),
            (&mut users, NAME, user),
            (&mut contexts, name, context),
        ] {
            take(list, name);
            list.push((name.into(), entry));
        }
        let list = |kind: &str, entries: Vec<(String, Value)>| -> Vec<Value> {
            entries.into_iter().map(|(name, entry)| json!({"name": name, kind: entry})).collect()
        };
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": list("cluster", clusters),
            "users": list("user", users),
            "contexts": list("context", contexts),
        });
        format!("{config:#}\n")
    }

    fn fill_in_service_account(&self, cluster: &mut Value, user: &mut Value) {
        let Ok((own_cluster, account)) = self.environment.in_cluster() else { return };
        *cluster = json!({"server": own_cluster.server});
        if let Some(Material::File(path)) = own_cluster.authority {
            set(cluster, "certificate-authority", Some(text(&path)));
        }
        if user.as_object().is_none_or(|fields| fields.keys().all(|it| it.starts_with("as"))) {
            set(user, "tokenFile", account.token_file.as_deref().map(text));
        }
    }
}

impl Overrides {
    /// As [`Overrides::apply`] does, on entries as a file has them.
    fn write_into(&self, cluster: &mut Value, user: &mut Value) {
        if self.server.is_some() {
            remove(cluster, &["tls-server-name"]);
        }
        set(cluster, "server", self.server.clone());
        set(cluster, "tls-server-name", self.tls_server_name.clone());
        if self.insecure || self.certificate_authority.is_some() {
            remove(cluster, &["certificate-authority", "certificate-authority-data"]);
            cluster["insecure-skip-tls-verify"] = self.insecure.into();
            set(cluster, "certificate-authority", self.certificate_authority.as_deref().map(text));
        }
        if self.token.is_some() {
            remove(user, &["tokenFile", "username", "password"]);
            set(user, "token", self.token.clone());
        }
        for (field, path) in
            [("client-certificate", &self.client_certificate), ("client-key", &self.client_key)]
        {
            if let Some(path) = path {
                remove(user, &[&format!("{field}-data")]);
                user[field] = text(path).into();
            }
        }
        set(user, "as", self.impersonation.user.clone());
        set(user, "as-uid", self.impersonation.uid.clone());
        if !self.impersonation.groups.is_empty() {
            user["as-groups"] = json!(self.impersonation.groups);
        }
    }
}

/// Each name with the first entry that has it. Its files are named so that they are found from anywhere.
fn entries(merged: &Merged, kind: &str) -> Vec<(String, Value)> {
    let mut found: Vec<(String, Value)> = Vec::new();
    for (name, node) in merged.0.iter().flat_map(|it| it.entries(kind).unwrap_or_default()) {
        if !node.value.is_object() || found.iter().any(|(known, _)| *known == name) {
            continue;
        }
        let mut entry = node.value.clone();
        for pointer in PATHS {
            let Some(value) = node.value.pointer(pointer) else { continue };
            // A bare name is looked up in PATH.
            let is_bare = value.as_str().is_some_and(|it| !it.contains(std::path::is_separator));
            if let Ok(Some(path)) = (Node { value, ..node.clone() }).path()
                && !(is_bare && pointer == "/exec/command")
                && let Some(field) = entry.pointer_mut(pointer)
            {
                *field = text(&path).into();
            }
        }
        found.push((name, entry));
    }
    found
}

/// An empty entry if there is none of that name.
fn take(entries: &mut Vec<(String, Value)>, name: &str) -> Value {
    let taken = entries.extract_if(.., |(known, _)| known == name).next();
    taken.map_or(json!({}), |(_, entry)| entry)
}

fn set(entry: &mut Value, field: &str, value: Option<String>) {
    if let Some(value) = value {
        entry[field] = value.into();
    }
}

fn remove(entry: &mut Value, fields: &[&str]) {
    if let Value::Object(entry) = entry {
        entry.retain(|field, _| !fields.contains(&field.as_str()));
    }
}

fn text(path: &std::path::Path) -> String {
    path.to_string_lossy().into()
}
