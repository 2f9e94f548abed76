//! Which objects a query is about: a kind, a namespace, a name and selectors.

pub(crate) mod fields;
pub(crate) mod labels;
pub(crate) mod namespaces;
pub(crate) mod path;
pub(crate) mod spec;
pub(crate) mod workload;

use self::{fields::FieldSelector, labels::LabelSelector, namespaces::Namespaces};
use crate::{ApiKind, Error, Result, error::invalid};

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub(crate) kind: ApiKind,
    namespace: Option<String>,
    /// In place of `namespace`. Each of them is a collection of its own.
    pub(crate) namespaces: Option<Namespaces>,
    pub(crate) name: Option<String>,
    pub(crate) labels: LabelSelector,
    pub(crate) fields: FieldSelector,
    /// A selector's text had no terms, as when it came from a variable that was not set.
    pub(crate) has_blank_selector: bool,
    /// The first mistake in the chain of calls, which the call that ends the chain returns.
    misuse: Option<Error>,
}

/// One collection on the server, validated and ready for a URL.
#[derive(Clone, Debug)]
pub(crate) struct Collection {
    pub(crate) kind: ApiKind,
    /// Escaped, such as `/api/v1/namespaces/ci/pods`.
    pub(crate) path: String,
    pub(crate) namespace: Option<String>,
    pub(crate) name: Option<String>,
    /// Terms in a fixed order, not URL-encoded. Empty for none.
    pub(crate) label_selector: String,
    /// Likewise, with the `metadata.name` term of a named query.
    pub(crate) field_selector: String,
}

impl Collection {
    /// The name of the one object that it holds, if a GET would give the same.
    pub(crate) fn sole_name(&self) -> Option<&str> {
        let is_one_object = self.label_selector.is_empty()
            && !self.field_selector.contains(',')
            && self.namespace.is_some() == self.kind.is_namespaced();
        if is_one_object { self.name.as_deref() } else { None }
    }
}

impl Selection {
    pub(crate) fn new(kind: ApiKind) -> Self {
        let (labels, fields) = Default::default();
        Self {
            kind,
            namespace: None,
            namespaces: None,
            name: None,
            labels,
            fields,
            has_blank_selector: false,
            misuse: None,
        }
    }

    /// Makes a change, and remembers its error for [`Self::collection`].
    pub(crate) fn narrow(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = change(self) {
            self.misuse.get_or_insert(error);
        }
    }

    pub(crate) fn set_namespace(&mut self, namespace: &str) -> Result<()> {
        self.check_scope(self.namespaces.is_some())?;
        path::check_namespace(namespace)?;
        set_once(&mut self.namespace, "namespaces", namespace)
    }

    pub(crate) fn set_namespaces(&mut self, namespaces: Namespaces) -> Result<()> {
        self.check_scope(self.namespace.is_some() || self.namespaces.is_some())?;
        self.namespaces = Some(namespaces);
        Ok(())
    }

    fn check_scope(&self, is_chosen_otherwise: bool) -> Result<()> {
        if !self.kind.is_namespaced() {
            let kind = self.kind.kind();
            return Err(invalid(format!("{kind} is cluster-scoped and has no namespace")));
        }
        if is_chosen_otherwise {
            return Err(invalid("the query chooses its namespaces twice"));
        }
        Ok(())
    }

    /// The same selection, in all namespaces if it has several.
    pub(crate) fn widened(&self) -> Self {
        Self { namespaces: None, ..self.clone() }
    }

    pub(crate) fn set_name(&mut self, name: &str) -> Result<()> {
        path::check_segment("name", name)?;
        set_once(&mut self.name, "names", name)
    }

    /// Whether the name and the field selector leave room for an object of this name.
    #[cfg(feature = "cache")]
    pub(crate) fn admits(&self, namespace: &str, name: &str) -> bool {
        self.name.as_deref().is_none_or(|ours| ours == name)
            && self.fields.may_match(|field| match field {
                "metadata.name" => Some(name),
                "metadata.namespace" => Some(namespace),
                _ => None,
            })
    }

    /// The collection, or the first misuse in the chain.
    pub(crate) fn collection(&self) -> Result<Collection> {
        let Self { kind, namespace, name, labels, fields, misuse, .. } = self;
        if let Some(misuse) = misuse {
            return Err(misuse.clone());
        }
        if self.namespaces.is_some() {
            return Err(invalid(
                "only a watch, a cache or a handler takes several namespaces; ask each on its own",
            ));
        }
        let mut fields = fields.clone();
        if let Some(name) = name {
            fields.add("metadata.name", true, name)?;
        }
        Ok(Collection {
            kind: kind.clone(),
            path: path::collection(kind, namespace.as_deref())?,
            namespace: namespace.clone(),
            name: name.clone(),
            label_selector: labels.to_string(),
            field_selector: fields.to_string(),
        })
    }
}

fn set_once(slot: &mut Option<String>, what: &str, value: &str) -> Result<()> {
    match slot.get_or_insert_with(|| value.into()) {
        first if first == value => Ok(()),
        first => Err(invalid(format!("the query has two {what}, {first:?} and {value:?}"))),
    }
}
