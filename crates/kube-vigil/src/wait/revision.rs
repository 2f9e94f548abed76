//! Whether a live object is the one that a file describes. It needs no right to write.
//!
//! The server and other programs add to what is applied, so the live object may have more than the
//! file. `managedFields` and kubectl's record of the last apply tell such additions from the
//! remains of another revision. No value is ever shown, since it may be a secret.

mod leftovers;
mod owners;
mod stored;

use base64::{Engine, prelude::BASE64_STANDARD};
use kube_vigil_proto::{Place, Schema};
use serde_json::{Value, json};

use self::owners::{LAST_APPLIED, Owners, Role};
use super::status::{group_and_kind, is_built_in, items, text};
use crate::object::decode_json;

/// Admission adds to these lists, at any place.
const INJECTED: [&str; 12] = [
    "containers",
    "env",
    "envFrom",
    "hostAliases",
    "imagePullSecrets",
    "initContainers",
    "readinessGates",
    "schedulingGates",
    "tolerations",
    "topologySpreadConstraints",
    "volumeMounts",
    "volumes",
];
/// In a built-in kind, the order of these matters, and the server keeps it.
const ORDERED: [&str; 3] = ["env", "envFrom", "initContainers"];
/// How the labels and annotations start that a tool or the server writes by itself.
const MARKS: [&str; 14] = [
    "app.kubernetes.io/instance",
    "app.kubernetes.io/managed-by",
    "applyset.kubernetes.io/",
    "argocd.argoproj.io/",
    "deployment.kubernetes.io/",
    "deprecated.daemonset.template.generation",
    "helm.toolkit.fluxcd.io/",
    "kapp.k14s.io/",
    "kubectl.kubernetes.io/",
    "kubernetes.io/change-cause",
    "kubernetes.io/metadata.name",
    "kustomize.toolkit.fluxcd.io/",
    "meta.helm.sh/",
    "skaffold.dev/",
];

/// One object of a file.
#[derive(Clone, Debug)]
pub(crate) struct Revision {
    /// Text takes far less memory than a tree.
    pub(crate) json: Box<str>,
    /// The same files have an autoscaler for it.
    pub(crate) is_autoscaled: bool,
}

/// One place in the object, as each source has it.
struct Field<'a> {
    /// For the message alone.
    path: String,
    /// Of the members that lead to it.
    names: Vec<&'a str>,
    /// It is an item of the list that the last of them names.
    is_item: bool,
    wanted: &'a Value,
    found: &'a Value,
    /// What the last client-side `kubectl apply` sent.
    applied: &'a Value,
    owners: Owners<'a>,
    /// There is none in a custom resource, or where our table of schemas ends.
    place: Option<Place>,
    /// The whole object of the file.
    file: &'a Value,
    is_built_in: bool,
}

impl Revision {
    /// The path of the first field that is not as in the file.
    pub(super) fn difference(&self, live: &Value) -> Option<String> {
        let parsed = |json: &str| decode_json::<Value>(json.as_bytes()).unwrap_or_default();
        let file = parsed(&self.json);
        let mut wanted = content(&file);
        let applied = content(&parsed(text(&live["metadata"]["annotations"][LAST_APPLIED])));
        let found = content(live);
        let is_autoscaled = self.is_autoscaled || owners::is_autoscaled(live);
        if let Some(spec) = wanted["spec"].as_object_mut()
            && is_autoscaled
        {
            spec.insert("replicas".into(), live["spec"]["replicas"].clone());
        }
        let root = Field {
            path: String::new(),
            names: Vec::new(),
            is_item: false,
            wanted: &wanted,
            found: &found,
            applied: &applied,
            owners: Owners::of(live, &wanted),
            place: Schema::of(text(&live["apiVersion"]), text(&live["kind"])).map(Schema::root),
            file: &file,
            is_built_in: is_built_in(live),
        };
        root.first_unlike().or_else(|| root.first_left_over())
    }
}

/// What a file can say of an object, with a Secret's text in the form that is stored.
fn content(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten();
    let fields = fields.filter(|(name, _)| {
        !matches!(name.as_str(), "apiVersion" | "kind" | "metadata" | "status" | "stringData")
    });
    let mut content: Value = fields.map(|(name, value)| (name, value.clone())).collect();
    let entries = |map: &Value| -> Vec<(String, Value)> {
        let entries = map.as_object().into_iter().flatten();
        entries.map(|(key, value)| (key.clone(), value.clone())).collect()
    };
    let [labels, annotations] = ["labels", "annotations"].map(|section| -> Value {
        let is_own = |(key, _): &(String, _)| !MARKS.iter().any(|mark| key.starts_with(mark));
        entries(&object["metadata"][section]).into_iter().filter(is_own).collect()
    });
    content["metadata"] = json!({"labels": labels, "annotations": annotations});
    let converted = |section: &str, convert: fn(&str) -> String| {
        entries(&object[section])
            .into_iter()
            .map(move |(key, value)| (key, value.as_str().map(convert)))
    };
    let unwrapped = |section| converted(section, |it| it.replace(['\r', '\n'], ""));
    match group_and_kind(object) {
        ("", "Secret") => {
            let given = converted("stringData", |it| BASE64_STANDARD.encode(it));
            content["data"] = unwrapped("data").chain(given).collect();
        }
        ("", "ConfigMap") => content["binaryData"] = unwrapped("binaryData").collect(),
        _ => {}
    }
    content
}

impl<'a> Field<'a> {
    fn name(&self) -> &'a str {
        self.names.last().unwrap_or(&"")
    }

    fn parent(&self) -> &'a str {
        self.names.iter().nth_back(1).unwrap_or(&"")
    }

    fn is_metadata(&self) -> bool {
        self.names.starts_with(&["metadata"])
    }

    /// Whether it lies inside a workload's template for pods.
    fn is_in_template(&self) -> bool {
        matches!(&self.names[..], [_, between @ .., _] if between.contains(&"template"))
    }
    fn member(&self, name: &'a str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            path: format!("{}{dot}{name:.100}", self.path),
            names: [&self.names[..], &[name]].concat(),
            is_item: false,
            wanted: &self.wanted[name],
            found: &self.found[name],
            applied: &self.applied[name],
            owners: self.owners.member(name),
            place: self.place.and_then(|it| it.member(name)),
            ..*self
        }
    }

    /// `index` is the item's place in the list that it is named after.
    fn item(&self, index: usize, wanted: &'a Value, found: &'a Value) -> Self {
        let known = if wanted.is_null() { found } else { wanted };
        Self {
            path: format!("{}[{index}]", self.path),
            names: self.names.clone(),
            is_item: true,
            wanted,
            found,
            applied: namesake(known, self.applied).unwrap_or(&self.applied[index]),
            owners: self.owners.item(found),
            place: self.place.map(Place::item),
            ..*self
        }
    }

    /// The path at which the live object first lacks what the file has.
    fn first_unlike(&self) -> Option<String> {
        if self.wanted == self.found || self.wanted.is_null() {
            return None;
        }
        match self.wanted {
            Value::Object(fields) => {
                let unlike = fields.keys().find_map(|name| self.member(name).first_unlike());
                // An empty selector or rule means something, and most often "all".
                let is_missing = self.found.is_null() && !stored::may_be_dropped(self);
                unlike.or_else(|| is_missing.then(|| self.path.clone()))
            }
            Value::Array(list) if list.iter().all(Value::is_object) => {
                self.pairs().into_iter().find_map(|(_, item)| item.first_unlike())
            }
            _ => (!self.is_changed_on_the_way()).then(|| self.path.clone()),
        }
    }

    /// Whether the live value is what has become of the file's.
    fn is_changed_on_the_way(&self) -> bool {
        if stored::is_same(self) || self.is_filled_in() {
            return true;
        }
        // If kubectl sent this very value and nobody has written it since, admission changed it.
        if self.owners.has(Role::Recorded) {
            return self.applied == self.wanted;
        }
        self.name() == "image" && stored::is_moved_image(text(self.wanted), text(self.found))
    }

    /// Whether a controller has filled in what the file leaves empty, or keeps its notes there.
    fn is_filled_in(&self) -> bool {
        (*self.wanted == "" || self.name() == "caBundle" || self.is_metadata())
            && self.owners.has(Role::Controller)
            && !self.owners.has_an_author()
    }

    /// Each item of the file's list beside the live item that stands for it, and that one's place.
    fn pairs(&self) -> Vec<(Option<usize>, Self)> {
        let found = self.found.as_array().map_or(&[][..], Vec::as_slice);
        let mut is_taken = vec![false; found.len()];
        // The order of any custom resource's items may mean something, as that of routes does.
        let keeps_order =
            ORDERED.contains(&self.name()) || !self.is_built_in && !INJECTED.contains(&self.name());
        let mut first = 0;
        let pair = |(index, wanted): (usize, &'a Value)| {
            let free = || (first..found.len()).filter(|at| !is_taken[*at]);
            let is_alike =
                |at: &usize| self.item(index, wanted, &found[*at]).first_unlike().is_none();
            let is_namesake = |at: &usize| found[*at].get("name") == wanted.get("name");
            let is_free = |at: &usize| *at >= first && is_taken.get(*at) == Some(&false);
            let place = (Some(index).filter(is_free).filter(is_namesake).filter(is_alike))
                .or_else(|| free().filter(is_namesake).find(is_alike))
                .or_else(|| free().find(is_namesake));
            if let Some(at) = place {
                is_taken[at] = true;
                first = if keeps_order { at + 1 } else { 0 };
            }
            (place, self.item(index, wanted, place.map_or(&Value::Null, |at| &found[at])))
        };
        items(self.wanted).enumerate().map(pair).collect()
    }
}

/// The item of the same name, which may be none. There is no answer for an item without a name.
fn namesake<'a>(item: &Value, list: &'a Value) -> Option<&'a Value> {
    let name = item.get("name")?;
    Some(items(list).find(|other| other.get("name") == Some(name)).unwrap_or(&Value::Null))
}

#[cfg(test)]
mod tests;
