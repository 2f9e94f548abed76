//! Objects as people keep them in files.

mod apply;
mod order;
mod wait;

use std::{borrow::Cow, fmt, path::Path, sync::OnceLock};

use serde_json::Value;

pub use self::{apply::ApplyManifests, wait::WaitFiles};
use crate::{
    Error, Result,
    error::invalid,
    kind::group_of,
    object::decode_json,
    yaml::{documents, files},
};

const HEAD: [&str; 4] = ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"];

/// One object from a YAML or JSON file. It displays as its kind, its name and its place in the file.
///
/// ```no_run
/// # async fn example(k8s: kube_vigil::Client) -> kube_vigil::Result<()> {
/// let manifests = kube_vigil::Manifest::read("deploy/")?;
/// k8s.apply_manifests(&manifests).field_manager("my-ci").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Manifest {
    /// The object, until someone asks for its tree, which takes ten times the memory.
    json: Box<str>,
    tree: OnceLock<Value>,
    /// Its `apiVersion`, kind, name and namespace, while there is no tree.
    head: [Box<str>; 4],
    /// Such as `app.yaml, document 2 (line 14)`.
    place: String,
}

impl Manifest {
    /// Reads a file, or the `.yaml`, `.yml` and `.json` files of a directory in the order of their
    /// names. Subdirectories and hidden files are left out. See [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::read_files(path.as_ref(), false)
    }

    /// Like [`read`](Self::read), with the files of all subdirectories.
    pub fn read_recursively(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::read_files(path.as_ref(), true)
    }

    fn read_files(path: &Path, is_recursive: bool) -> Result<Vec<Self>> {
        let mut manifests = Vec::new();
        for file in files::at(path, is_recursive)? {
            collect(&file.display().to_string(), &files::contents(&file)?, &mut manifests)?;
        }
        at_least_one(&path.display().to_string(), manifests)
    }

    /// Reads YAML or JSON with any number of documents. A `List` gives its items.
    ///
    /// Errors are [`InvalidInput`](crate::ErrorKind::InvalidInput). They name `source`, the
    /// document and the cause, and quote no value. A text with no object at all is an error too.
    pub fn parse(source: &str, text: impl AsRef<[u8]>) -> Result<Vec<Self>> {
        let mut manifests = Vec::new();
        collect(source, text.as_ref(), &mut manifests)?;
        at_least_one(source, manifests)
    }

    /// Its `apiVersion`, such as `apps/v1`.
    pub fn api_version(&self) -> &str {
        self.head(0)
    }

    /// Its `kind`, such as `Deployment`.
    pub fn kind(&self) -> &str {
        self.head(1)
    }

    /// Its `metadata.name`.
    pub fn name(&self) -> &str {
        self.head(2)
    }

    /// Its `metadata.namespace`, if the file gives one.
    pub fn namespace(&self) -> Option<&str> {
        Some(self.head(3)).filter(|namespace| !namespace.is_empty())
    }

    /// The whole object.
    pub fn object(&self) -> &Value {
        self.tree.get_or_init(|| self.peek().into_owned())
    }

    /// The whole object, to change before it is applied.
    pub fn object_mut(&mut self) -> &mut Value {
        self.object();
        self.tree.get_mut().expect("it has just been made")
    }

    /// The whole object, without keeping its tree.
    fn peek(&self) -> Cow<'_, Value> {
        let parse = || decode_json(self.json.as_bytes()).expect("we wrote that JSON");
        self.tree.get().map_or_else(|| Cow::Owned(parse()), Cow::Borrowed)
    }

    fn new(object: Value, place: String) -> Self {
        Self { json: Box::default(), tree: object.into(), head: Default::default(), place }
    }

    fn packed(self) -> Self {
        let (json, head) =
            (self.object().to_string().into(), [0, 1, 2, 3].map(|at| self.head(at).into()));
        Self { json, tree: OnceLock::new(), head, place: self.place }
    }

    fn head(&self, index: usize) -> &str {
        match self.tree.get() {
            Some(tree) => tree.pointer(HEAD[index]).map_or("", text),
            None => &self.head[index],
        }
    }

    fn group(&self) -> &str {
        group_of(self.api_version())
    }

    /// A custom kind may end in `List` too, but its objects have names.
    fn is_list(&self) -> bool {
        self.kind().ends_with("List")
            && self.object().get("items").is_some()
            && (self.kind() == "List" || self.name().is_empty())
    }

    fn check(&self) -> Result<()> {
        let metadata = &self.object()["metadata"];
        let problem = match self.object() {
            object if !object.is_object() => {
                "it is no Kubernetes object: expected `key: value` pairs"
            }
            _ if self.kind() == "Kustomization" && self.group() == "kustomize.config.k8s.io" => {
                "it is a kustomization: read the output of `kubectl kustomize` instead"
            }
            _ if self.api_version().is_empty() => "it has no apiVersion",
            _ if self.kind().is_empty() => "it has no kind",
            _ if !is_text_or_unset(&metadata["name"]) => {
                "metadata.name must be text: put it in quotes"
            }
            _ if !is_text_or_unset(&metadata["namespace"]) => {
                "metadata.namespace must be text: put it in quotes"
            }
            _ if self.name().is_empty() && metadata["generateName"].is_string() => {
                "it has no metadata.name, and only a create can use generateName"
            }
            _ if self.name().is_empty() => "it has no metadata.name",
            _ => return Ok(()),
        };
        Err(self.fault(problem))
    }

    fn fault(&self, problem: &str) -> Error {
        invalid(format!("{}: {problem}", self.place))
    }

    /// Adds the object, or the items if it is a list. `jq .items` prints those as a bare array.
    fn unpack(mut self, manifests: &mut Vec<Self>) -> Result<()> {
        let items = if self.object().is_array() {
            self.object_mut().take()
        } else if self.is_list() {
            self.object_mut()["items"].take()
        } else {
            // A wait leaves out a hook that has no name, and an apply checks again.
            if !(is_hook(self.object()) && self.object()["metadata"]["generateName"].is_string()) {
                self.check()?;
            }
            manifests.push(self.packed());
            return Ok(());
        };
        let items = match items {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            _ => return Err(self.fault("its items must be a list")),
        };
        let item_kind = self.kind().strip_suffix("List").unwrap_or_default();
        for (index, mut object) in items.into_iter().enumerate() {
            // The items of a typed list, such as a PodList, do not repeat their kind.
            if let Some(fields) = object.as_object_mut().filter(|_| !item_kind.is_empty()) {
                fields.entry("apiVersion").or_insert(self.api_version().into());
                fields.entry("kind").or_insert(item_kind.into());
            }
            Self::new(object, format!("{}, item {}", self.place, index + 1)).unpack(manifests)?;
        }
        Ok(())
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place.replace(char::is_control, " ");
        write!(f, "{} {:?} in {place}", self.kind().escape_debug(), self.name())
    }
}

/// Leaves out the object, which could hold a secret.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Manifest({self})")
    }
}

fn collect(source: &str, bytes: &[u8], manifests: &mut Vec<Manifest>) -> Result<()> {
    let unpack = |place, object| {
        let mut items = Vec::new();
        Manifest::new(object, place).unpack(&mut items).map(|()| items.into_boxed_slice())
    };
    for items in documents::parse(source, bytes, unpack)? {
        manifests.extend(items?);
    }
    Ok(())
}

/// Helm and Argo CD make a hook only at its step, and may delete it once it has succeeded.
fn is_hook(object: &Value) -> bool {
    let annotations = &object["metadata"]["annotations"];
    ["helm.sh/hook", "argocd.argoproj.io/hook"].iter().any(|name| annotations[name].is_string())
}

/// Applying nothing, or waiting for nothing, would look like success.
fn at_least_one(source: &str, manifests: Vec<Manifest>) -> Result<Vec<Manifest>> {
    if manifests.is_empty() {
        return Err(invalid(format!("{source} holds no Kubernetes object")));
    }
    Ok(manifests)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn is_text_or_unset(value: &Value) -> bool {
    value.is_string() || value.is_null()
}

#[cfg(test)]
mod tests;
