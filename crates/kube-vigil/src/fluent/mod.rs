//! The chainable API.

mod call;
mod delete;
mod fields;
mod labels;
mod logs;
pub(crate) mod path;
mod raw;
mod read;
mod target;
mod update;
mod write;

use std::{fmt, marker::PhantomData};

pub(crate) use self::call::Call;
#[cfg(feature = "kube-5")]
pub(crate) use self::call::log_warnings;
pub(crate) use self::labels::LabelSelector;
pub use self::{
    delete::{Delete, Deletion, Propagation},
    logs::{LogLine, LogLines, Logs},
    raw::{RawRequest, RawResponse},
    read::{List, ListStream},
    write::{Apply, Patch},
};
use self::{fields::FieldSelector, labels::Test};
use crate::{ApiKind, Client, Error, Kind, Result, error::invalid};

/// A kind and filters. Verbs and watches start here.
///
/// Filters add up. A mistake in the chain, such as a malformed label or a second namespace, is
/// returned by the call that ends it, as [`InvalidInput`](crate::ErrorKind::InvalidInput), and nothing is sent.
#[must_use = "a query does nothing until a verb is called on it"]
pub struct Query<K> {
    pub(crate) client: Client,
    pub(crate) watch_options: crate::watch::Options,
    filters: Filters,
    settings: target::Settings,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone, Debug)]
struct Filters {
    kind: ApiKind,
    namespace: Option<String>,
    name: Option<String>,
    labels: LabelSelector,
    fields: FieldSelector,
    misuse: Option<Error>,
}

pub(crate) type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send>>;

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

impl Client {
    /// Starts a query on the kind that the type `K` stands for.
    pub fn kind<K: Kind>(&self) -> Query<K> {
        Query::new(self.clone(), K::api_kind())
    }

    /// Starts a query on a kind that is named at run time. Its objects are plain JSON.
    pub fn dynamic(&self, kind: ApiKind) -> Query<serde_json::Value> {
        Query::new(self.clone(), kind)
    }
}

impl<K> Query<K> {
    fn new(client: Client, kind: ApiKind) -> Self {
        let filters = Filters {
            kind,
            namespace: None,
            name: None,
            labels: LabelSelector::default(),
            fields: FieldSelector::default(),
            misuse: None,
        };
        let settings = target::Settings::new(&client);
        Self { client, watch_options: Default::default(), filters, settings, kind: PhantomData }
    }

    /// The kind that this query is about.
    pub fn api_kind(&self) -> &ApiKind {
        &self.filters.kind
    }

    /// Keeps to one namespace. Without it, lists and watches span all namespaces.
    pub fn in_namespace(self, namespace: impl AsRef<str>) -> Self {
        self.filter(|filters| {
            if !filters.kind.is_namespaced() {
                let kind = filters.kind.kind();
                return Err(invalid(format!("{kind} is cluster-scoped and has no namespace")));
            }
            path::check_namespace(namespace.as_ref())?;
            set_once(&mut filters.namespace, "namespaces", namespace.as_ref())
        })
    }

    /// Keeps to the object of this name.
    pub fn named(self, name: impl AsRef<str>) -> Self {
        self.filter(|filters| {
            path::check_segment("name", name.as_ref())?;
            set_once(&mut filters.name, "names", name.as_ref())
        })
    }

    /// Keeps objects whose label has this value. An empty value is a value like any other.
    pub fn with_label(self, key: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.with_label_in(key, [value])
    }

    /// Keeps objects whose label has another value, or that lack it.
    pub fn with_label_not(self, key: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.with_label_not_in(key, [value])
    }

    /// Keeps objects that have this label, whatever its value.
    pub fn with_label_exists(self, key: impl AsRef<str>) -> Self {
        self.filter(|filters| filters.labels.add(key.as_ref(), Test::Exists))
    }

    /// Keeps objects that lack this label.
    pub fn without_label(self, key: impl AsRef<str>) -> Self {
        self.filter(|filters| filters.labels.add(key.as_ref(), Test::Absent))
    }

    /// Keeps objects whose label has one of these values. There must be at least one.
    pub fn with_label_in(
        self,
        key: impl AsRef<str>,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.filter(|filters| filters.labels.add(key.as_ref(), Test::In(labels::set(values))))
    }

    /// Keeps objects whose label has none of these values, or that lack it.
    pub fn with_label_not_in(
        self,
        key: impl AsRef<str>,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.filter(|filters| filters.labels.add(key.as_ref(), Test::NotIn(labels::set(values))))
    }

    /// Adds the terms of a selector as `kubectl -l` takes it, such as `app=web,tier in (a,b)`.
    pub fn with_label_selector(self, selector: impl AsRef<str>) -> Self {
        self.filter(|filters| {
            filters.labels.extend(LabelSelector::parse(selector.as_ref())?);
            Ok(())
        })
    }

    /// Keeps objects whose field, such as `status.phase`, has this value.
    /// The server decides which fields a kind can be selected by.
    pub fn with_field(self, field: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.filter(|filters| filters.fields.add(field.as_ref(), true, value.as_ref()))
    }

    /// Keeps objects whose field has another value.
    pub fn with_field_not(self, field: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.filter(|filters| filters.fields.add(field.as_ref(), false, value.as_ref()))
    }

    /// Adds the terms of a selector as `kubectl --field-selector` takes it.
    pub fn with_field_selector(self, selector: impl AsRef<str>) -> Self {
        self.filter(|filters| filters.fields.add_parsed(selector.as_ref()))
    }

    /// The collection, or the first misuse in the chain.
    pub(crate) fn collection(&self) -> Result<Collection> {
        let Filters { kind, namespace, name, labels, fields, misuse } = &self.filters;
        if let Some(misuse) = misuse {
            return Err(misuse.clone());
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

    /// Remembers a mistake for the call that ends the chain. The first one wins.
    pub(crate) fn misused(self, message: impl Into<String>) -> Self {
        self.filter(|_| Err(invalid(message)))
    }

    /// The same query, decoded as another type.
    pub(crate) fn cast<T>(self) -> Query<T> {
        let Self { client, watch_options, filters, settings, kind: _ } = self;
        Query { client, watch_options, filters, settings, kind: PhantomData }
    }

    fn filter(mut self, change: impl FnOnce(&mut Filters) -> Result<()>) -> Self {
        if let Err(error) = change(&mut self.filters) {
            self.filters.misuse.get_or_insert(error);
        }
        self
    }
}

impl<K> Clone for Query<K> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            watch_options: self.watch_options.clone(),
            filters: self.filters.clone(),
            settings: self.settings.clone(),
            kind: PhantomData,
        }
    }
}

impl<K> fmt::Debug for Query<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Query").field(&self.filters).finish_non_exhaustive()
    }
}

fn set_once(slot: &mut Option<String>, what: &str, value: &str) -> Result<()> {
    match slot.get_or_insert_with(|| value.into()) {
        first if first == value => Ok(()),
        first => Err(invalid(format!("the query has two {what}, {first:?} and {value:?}"))),
    }
}
