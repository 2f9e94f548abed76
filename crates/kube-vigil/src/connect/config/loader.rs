//! Merges kubeconfig files and picks a context. Only the entries in use have to be sound.

use std::{io, path::PathBuf, sync::Arc, time::SystemTime};

use super::{
    Cluster, Environment, Overrides, Profile, User,
    document::{Document, Node},
};
use crate::{Error, ErrorKind, Result, error::misconfigured};

#[derive(Clone)]
pub(in crate::connect) struct Loader {
    pub(super) overrides: Overrides,
    pub(super) environment: Environment,
    paths: Vec<PathBuf>,
    /// Each file's time and size when it was last read.
    stamps: Vec<Option<(SystemTime, u64)>>,
    /// The files as of the last load that worked. A pipe cannot be read again.
    pub(super) merged: Arc<Merged>,
}

#[derive(Default)]
pub(super) struct Merged(pub(super) Vec<Document>);

impl Loader {
    pub(in crate::connect) fn new(overrides: Overrides, environment: Environment) -> Self {
        let paths = match (&overrides.kubeconfig_text, &overrides.kubeconfig) {
            (Some(_), _) => Vec::new(),
            (None, Some(path)) => vec![path.clone()],
            (None, None) => environment.kubeconfigs(),
        };
        Self { overrides, environment, paths, stamps: Vec::new(), merged: Arc::default() }
    }

    /// The first load fixes the choice, so that `kubectl config use-context` moves no running client.
    pub(in crate::connect) fn load(&mut self) -> Result<Profile> {
        self.stamps = self.stamp();
        let merged = self.read()?;
        let mut chosen = self.overrides.clone();
        chosen.context = chosen.context.or(merged.current_context()?);
        let mut namespace = chosen.namespace.clone();
        if let Some(name) = &chosen.context {
            let context = merged.require("context", name)?;
            chosen.cluster = chosen.cluster.or(context.get("cluster")?.text()?);
            chosen.user = chosen.user.or(context.get("user")?.text()?);
            namespace = namespace.or(context.get("namespace")?.text()?);
        }

        let origin = "the connection settings".to_owned();
        let mut cluster = Cluster { origin: origin.clone(), ..Cluster::default() };
        let mut user = User { origin, ..User::default() };
        if let Some(name) = &chosen.cluster {
            match merged.find("cluster", name)? {
                Some(entry) => cluster = Cluster::read(&entry)?,
                None if self.overrides.cluster.is_some() => {
                    return Err(merged.missing("cluster", name));
                }
                None => {}
            }
        }
        if let Some(name) = &chosen.user {
            match merged.find("user", name)? {
                Some(entry) => user = User::read(&entry)?,
                None if self.overrides.user.is_some() => return Err(merged.missing("user", name)),
                // kubectl goes on without credentials, which suits a server behind `kubectl proxy`.
                None => tracing::warn!("{}", merged.missing("user", name)),
            }
        }
        let in_cluster = cluster.server.is_none() && chosen.server.is_none();
        if in_cluster {
            // A cluster that was named but is broken must not turn into the pod's own.
            match (&chosen.cluster, self.environment.in_cluster()) {
                (Some(name), _) => {
                    return Err(merged.require("cluster", name)?.error("it has no server"));
                }
                (None, Ok(account)) if !user.has_credentials() => (cluster, user) = account,
                (None, Ok(account)) => cluster = account.0,
                (None, Err(reason)) => {
                    return Err(self.nothing_found(&merged, chosen.context.as_deref(), &reason));
                }
            }
        }
        chosen.apply(&mut cluster, &mut user);
        let namespace = namespace.or_else(|| self.environment.pod_namespace());
        let profile = Profile::new(cluster, user, namespace.unwrap_or_else(|| "default".into()))?;

        if chosen.context.is_none() && chosen.cluster.is_none() && chosen.user.is_none() {
            self.paths.clear();
        }
        (self.overrides.context, self.merged) = (chosen.context, Arc::new(merged));
        Ok(profile)
    }

    /// Loads again if a file seems to have changed, or in any case if `thorough`.
    pub(in crate::connect) fn reload(&mut self, thorough: bool) -> Option<Result<Profile>> {
        let stamps = self.stamp();
        let readable = stamps.iter().any(Option::is_some) && !self.has_pipe();
        let may_differ = readable && (thorough || stamps != self.stamps);
        (may_differ || self.overrides.kubeconfig_text.is_some()).then(|| self.load())
    }

    /// A pipe, as from `--kubeconfig <(...)`, can be read only once.
    fn has_pipe(&self) -> bool {
        self.paths.iter().any(|path| path.metadata().is_ok_and(|about| !about.is_file()))
    }

    fn stamp(&self) -> Vec<Option<(SystemTime, u64)>> {
        let stamp = |path: &PathBuf| {
            path.metadata().and_then(|about| Ok((about.modified()?, about.len()))).ok()
        };
        self.paths.iter().map(stamp).collect()
    }

    fn read(&self) -> Result<Merged> {
        let mut documents = Vec::new();
        if let Some(text) = &self.overrides.kubeconfig_text {
            documents.push(Document::parse("(in memory)".into(), text.0().as_bytes())?);
        }
        for path in &self.paths {
            match std::fs::read(path) {
                Ok(bytes) => documents.push(Document::parse(path.clone(), &bytes)?),
                Err(cause)
                    if cause.kind() == io::ErrorKind::NotFound
                        && self.overrides.kubeconfig.is_none() => {}
                Err(_) if self.is_given_content() => {
                    return Err(misconfigured(
                        "the kubeconfig setting should be a file's path, not its content",
                    ));
                }
                Err(cause) => {
                    let what = format!("cannot read kubeconfig {}", path.display());
                    return Err(Error::caused_by(ErrorKind::Config, what, &cause));
                }
            }
        }
        Ok(Merged(documents))
    }

    /// People put a kubeconfig's content where its path belongs, and an error must not quote that.
    fn is_given_content(&self) -> bool {
        self.paths.iter().filter(|path| !path.exists()).any(|path| {
            let text = path.to_string_lossy();
            text.len() > 255
                || text.contains(['\n', '"'])
                || ["apiVersion", "current-context"].iter().any(|key| text.contains(key))
        })
    }

    fn nothing_found(&self, merged: &Merged, context: Option<&str>, not_in_pod: &str) -> Error {
        if let Some(name) = context {
            return merged
                .require("context", name)
                .map_or_else(|error| error, |it| it.error("it names no cluster"));
        }
        let contexts = merged.names("context");
        if !contexts.is_empty() {
            return misconfigured(format!(
                "{} sets no current-context; choose one of {} with the option ",
                merged.files(),
                contexts.join(", ")
            ))
            .then_option("context", " or `kubectl config use-context`");
        }
        if self.is_given_content() {
            return misconfigured("KUBECONFIG should be a file's path, not its content");
        }
        let describe = |path: &PathBuf| {
            let problem = if path.exists() { "no context in it" } else { "no such file" };
            format!("{} ({problem})", path.display())
        };
        let mut places: Vec<_> = self.paths.iter().map(describe).collect();
        if self.overrides.kubeconfig.is_none() && self.environment.text("KUBECONFIG").is_none() {
            places.insert(0, "KUBECONFIG (not set)".into());
        }
        misconfigured(format!(
            "no cluster is configured: looked at {}, and for a pod's service account ({not_in_pod}); set KUBECONFIG or the option ",
            places.join(", ")
        )).then_option("kubeconfig", "")
    }
}

impl Merged {
    fn current_context(&self) -> Result<Option<String>> {
        self.0
            .iter()
            .find_map(|it| it.root().get("current-context").and_then(|it| it.text()).transpose())
            .transpose()
    }

    /// The first file that has the name gives the whole entry.
    fn find(&self, kind: &str, name: &str) -> Result<Option<Node<'_>>> {
        for document in &self.0 {
            let mut matches = document.entries(kind)?.into_iter().filter(|entry| entry.0 == name);
            if let Some((_, entry)) = matches.next() {
                if matches.any(|other| other.1.value != entry.value) {
                    return Err(entry.error("two entries have this name; rename or remove one"));
                }
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn require(&self, kind: &str, name: &str) -> Result<Node<'_>> {
        self.find(kind, name)?.ok_or_else(|| self.missing(kind, name))
    }

    fn missing(&self, kind: &str, name: &str) -> Error {
        let names = self.names(kind);
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        if self.0.is_empty() {
            misconfigured(format!(
                "there is no {kind} {name:?}, as no kubeconfig was found; set KUBECONFIG"
            ))
        } else {
            misconfigured(format!("{} has no {kind} {name:?}; it has {known}", self.files()))
        }
    }

    fn names(&self, kind: &str) -> Vec<String> {
        let entries = self.0.iter().flat_map(|document| document.entries(kind).unwrap_or_default());
        entries.map(|(name, _)| format!("{name:?}")).take(20).collect()
    }

    fn files(&self) -> String {
        let paths: Vec<_> =
            self.0.iter().map(|document| document.path.display().to_string()).collect();
        format!("kubeconfig {}", paths.join(" + "))
    }
}
