//! kubectl's ways to name what is watched.

use kube_vigil::{ApiKind, Client, Lookup, Query};

use super::{Untyped, tell_of_retries};
use crate::exit::Failure;

#[derive(clap::Args, Debug)]
pub struct TargetArgs {
    /// pods, po, Pod, deployments.apps, pods,services, pod NAME or pod/NAME
    #[arg(id = "words", value_name = "RESOURCE", required = true)]
    pub words: Vec<String>,

    /// Every namespace, not only the current one
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,

    /// A label selector, such as 'app=web,tier in (a,b)'
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Vec<String>,

    /// A field selector, such as status.phase=Running
    #[arg(long, value_name = "SELECTOR")]
    field_selector: Vec<String>,

    /// In place of the current namespace. Only `watch` has the flags for it.
    #[arg(skip)]
    pub several_namespaces: Option<SeveralNamespaces>,
}

#[derive(Debug)]
pub enum SeveralNamespaces {
    Named(Vec<String>),
    Matching(String),
}

pub type KindsLookup = Lookup<Vec<ApiKind>>;

/// One thing to watch.
pub struct Target {
    pub query: Query<Untyped>,
    pub name: Option<String>,
    /// None for all or several, and for a cluster-scoped kind.
    pub namespace: Option<String>,
}

impl Target {
    /// Such as `pods` or `deployments.apps/web`.
    pub fn label(&self) -> String {
        let resource = self.query.api_kind().resource();
        self.name.as_ref().map_or(resource.clone(), |name| format!("{resource}/{name}"))
    }
}

/// Such as `no pods or services in namespace web`.
pub fn none_of(targets: &[Target]) -> String {
    let labels: Vec<_> = targets.iter().map(Target::label).collect();
    let namespace = targets.iter().find_map(|target| target.namespace.as_ref());
    let place = namespace.map(|namespace| format!(" in namespace {namespace}"));
    format!("no {}{}", labels.join(" or "), place.unwrap_or_default())
}

impl TargetArgs {
    /// Finds the mistakes that need no server.
    pub fn check(&self) -> Result<(), Failure> {
        let is_path = |word: &&String| ["./", "../", "/"].iter().any(|it| word.starts_with(it));
        if let Some(path) = self.words.iter().find(is_path) {
            let cause = format!("{path:?} is no resource");
            return Err(Failure::usage(cause).remedy("a program to run goes after --"));
        }
        let groups = split(&self.words).map_err(Failure::usage)?;
        if !self.selector.is_empty() && groups.iter().any(|group| group.names != [None]) {
            return Err(Failure::usage("give names or --selector, not both"));
        }
        Ok(())
    }

    /// Asks the server what the words mean. Each target comes once, in the order given.
    pub async fn resolve(
        &self,
        client: &Client,
        configure: impl Fn(KindsLookup) -> KindsLookup,
    ) -> Result<Vec<Target>, Failure> {
        let mut targets: Vec<Target> = Vec::new();
        for Group { resources, names } in split(&self.words).map_err(Failure::usage)? {
            let lookup = client.look_up_all(resources).on_retry(tell_of_retries());
            for kind in configure(lookup).await? {
                for &name in &names {
                    let is_repeat = |target: &Target| {
                        *target.query.api_kind() == kind && target.name.as_deref() == name
                    };
                    if !targets.iter().any(is_repeat) {
                        targets.push(self.target(client, kind.clone(), name));
                    }
                }
            }
        }
        Ok(targets)
    }

    fn target(&self, client: &Client, kind: ApiKind, name: Option<&str>) -> Target {
        let scoped = kind.is_namespaced() && !self.all_namespaces;
        let (mut query, mut namespace) = (client.dynamic(kind), None);
        if scoped {
            query = match &self.several_namespaces {
                Some(SeveralNamespaces::Named(names)) => query.across_namespaces(names),
                Some(SeveralNamespaces::Matching(labels)) => query.with_namespace_selector(labels),
                None => query.in_namespace(namespace.insert(client.default_namespace().to_owned())),
            };
        }
        if let Some(name) = name {
            query = query.named(name);
        }
        query = self.selector.iter().fold(query, Query::with_label_selector);
        query = self.field_selector.iter().fold(query, Query::with_field_selector);
        Target { query, name: name.map(Into::into), namespace }
    }
}

/// Each of the names in each of the resources. `None` stands for every object.
#[derive(Debug)]
struct Group<'a> {
    resources: Vec<&'a str>,
    names: Vec<Option<&'a str>>,
}

fn split(words: &[String]) -> Result<Vec<Group<'_>>, String> {
    let mut groups: Vec<Group> = Vec::new();
    if words.iter().any(|word| word.contains('/')) {
        for word in words {
            let mixed =
                || format!("{word:?}: write all as RESOURCE/NAME, or RESOURCE NAME NAME...");
            let (resource, name) = word.split_once('/').ok_or_else(mixed)?;
            if resource.contains(',') || name.contains('/') {
                return Err(format!("{word:?}: RESOURCE/NAME takes one resource and one name"));
            }
            match groups.iter_mut().find(|group| group.resources == [resource]) {
                Some(group) => group.names.push(Some(name)),
                None => groups.push(Group { resources: vec![resource], names: vec![Some(name)] }),
            }
        }
    } else if let Some((resources, names)) = words.split_first() {
        let mut names: Vec<_> = names.iter().map(|name| Some(name.as_str())).collect();
        if names.is_empty() {
            names.push(None);
        }
        groups.push(Group { resources: resources.split(',').collect(), names });
    }
    let has_blank =
        |group: &Group| group.resources.contains(&"") || group.names.contains(&Some(""));
    if groups.iter().any(has_blank) {
        return Err(format!("{:?} has an empty resource or name", words.join(" ")));
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(line: &str) -> Result<String, String> {
        let words: Vec<String> = line.split(' ').map(Into::into).collect();
        let shown = |group: &Group| {
            let names: Vec<_> = group.names.iter().map(|name| name.unwrap_or("*")).collect();
            format!("{}:{}", group.resources.join("+"), names.join("+"))
        };
        Ok(split(&words)?.iter().map(shown).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn reads_kubectls_forms() {
        assert_eq!(groups("pods,svc").unwrap(), "pods+svc:*");
        assert_eq!(groups("pods,svc a b").unwrap(), "pods+svc:a+b");
        assert_eq!(groups("pod/a deploy.apps/b pod/c").unwrap(), "pod:a+c deploy.apps:b");
        for wrong in ["pod/a b", "pod pod/a", "pods,", "pod/", "/a", "pod/a/b", "pod,svc/a", ""] {
            assert!(groups(wrong).is_err(), "{wrong}");
        }
    }
}
