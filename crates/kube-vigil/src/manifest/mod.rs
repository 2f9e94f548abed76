//! Objects as people keep them in files.

mod apply;
mod order;
mod wait;

use std::{borrow::Cow, path::Path, sync::OnceLock};

use serde_json::Value;

pub use self::{apply::ApplyManifests, wait::WaitFiles};
use crate::{
    Error, Result,
    error::invalid,
    kind::group_of,
    object::decode_json,
    wait::status::text,
    yaml::{documents, files},
};

/// One object from a YAML or JSON file. It displays as its kind, its name and its place in the file.
///
/// ```no_run
/// # async fn example(k8s: kube_vigil::Client) -> kube_vigil::Result<()> {
/// let manifests = kube_vigil::Manifest::read("deploy/")?;
/// k8s.apply_manifests(&manifests).field_manager("my-ci").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, derive_more::Debug, derive_more::Display)]
// The object is left out, as it could hold a secret.
#[debug("Manifest({self})")]
#[display("{} {:?} in {}", self.kind().escape_debug(), self.name(), place.replace(char::is_control, " "))]
pub struct Manifest {
    /// The object, until someone asks for its tree, which takes ten times the memory.
    json: Box<str>,
    tree: OnceLock<Value>,
    /// It counts only while there is no tree, since the user may edit that.
    head: Head,
    /// Such as `app.yaml, document 2 (line 14)`.
    place: String,
}

#[derive(Clone, Default)]
struct Head {
    api_version: Box<str>,
    kind: Box<str>,
    name: Box<str>,
    namespace: Box<str>,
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
    ///
    /// Values and keys are typed as by kubectl, unless they are in quotes. `yes`, `on` and `y` are
    /// booleans, `0644` is octal, `2.0` and `1e3` are integers, and `2024-01-02` and `12:30` are
    /// text. The keys `on` and `1.10` become `"true"` and `"1.1"`. The keys of `<<` replace those
    /// above it.
    pub fn parse(source: &str, text: impl AsRef<[u8]>) -> Result<Vec<Self>> {
        let mut manifests = Vec::new();
        collect(source, text.as_ref(), &mut manifests)?;
        at_least_one(source, manifests)
    }

    /// Its `apiVersion`, such as `apps/v1`.
    pub fn api_version(&self) -> &str {
        self.in_tree("/apiVersion").unwrap_or(&self.head.api_version)
    }

    /// Its `kind`, such as `Deployment`.
    pub fn kind(&self) -> &str {
        self.in_tree("/kind").unwrap_or(&self.head.kind)
    }

    /// Its `metadata.name`.
    pub fn name(&self) -> &str {
        self.in_tree("/metadata/name").unwrap_or(&self.head.name)
    }

    /// Its `metadata.namespace`, if the file gives one.
    pub fn namespace(&self) -> Option<&str> {
        let namespace = self.in_tree("/metadata/namespace").unwrap_or(&self.head.namespace);
        (!namespace.is_empty()).then_some(namespace)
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

    fn to_json(&self) -> Box<str> {
        self.tree.get().map_or_else(|| self.json.clone(), |tree| tree.to_string().into())
    }

    fn new(object: Value, place: String) -> Self {
        Self { json: Box::default(), tree: object.into(), head: Head::default(), place }
    }

    fn packed(self) -> Self {
        let head = Head {
            api_version: self.api_version().into(),
            kind: self.kind().into(),
            name: self.name().into(),
            namespace: self.namespace().unwrap_or_default().into(),
        };
        Self { json: self.to_json(), tree: OnceLock::new(), head, place: self.place }
    }

    /// The text at this place, if there is a tree.
    fn in_tree(&self, pointer: &str) -> Option<&str> {
        Some(self.tree.get()?.pointer(pointer).map_or("", text))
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
        let problem = if !self.object().is_object() {
            "it is no Kubernetes object: expected `key: value` pairs"
        } else if self.kind() == "Kustomization" && self.group() == "kustomize.config.k8s.io" {
            "it is a kustomization: read the output of `kubectl kustomize` instead"
        } else if self.api_version().is_empty() {
            "it has no apiVersion"
        } else if self.kind().is_empty() {
            "it has no kind"
        } else if !is_text_or_unset(&metadata["name"]) {
            "metadata.name must be text: put it in quotes"
        } else if !is_text_or_unset(&metadata["namespace"]) {
            "metadata.namespace must be text: put it in quotes"
        } else if !self.name().is_empty() {
            return Ok(());
        } else if metadata["generateName"].is_string() {
            "it has no metadata.name, and only a create can use generateName"
        } else {
            "it has no metadata.name"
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
            if !item_kind.is_empty()
                && let Some(fields) = object.as_object_mut()
            {
                fields.entry("apiVersion").or_insert(self.api_version().into());
                fields.entry("kind").or_insert(item_kind.into());
            }
            Self::new(object, format!("{}, item {}", self.place, index + 1)).unpack(manifests)?;
        }
        Ok(())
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

fn is_text_or_unset(value: &Value) -> bool {
    value.is_string() || value.is_null()
}

#[cfg(test)]
mod tests;
