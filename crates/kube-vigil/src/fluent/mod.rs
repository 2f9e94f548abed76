//! The chainable API.

mod apply;
mod carry_over;
mod delete;
mod dropped;
mod ignored;
mod logs;
mod patch;
mod raw;
mod read;
mod target;
mod update;
mod watching;
mod write;

use std::marker::PhantomData;

pub use self::{
    apply::Apply,
    delete::{Delete, Deletion, Propagation},
    logs::{LogLines, Logs},
    patch::Patch,
    raw::{RawRequest, RawResponse},
    read::{List, ListStream},
    update::EditOutcome,
};
use crate::{
    ApiKind, Client, Kind, NamespaceSet, Result,
    engine::Options,
    error::invalid,
    selection::{
        Collection, Selection,
        labels::{self, LabelSelector, Test},
        namespaces::Namespaces,
    },
};

/// A kind and filters. Verbs and watches start here.
///
/// Filters add up. A mistake in the chain, such as a malformed label or a second namespace, is
/// returned by the call that ends it, as [`InvalidInput`](crate::ErrorKind::InvalidInput), and nothing is sent.
///
/// Values are validated or escaped, so none can change a request's path or add to a selector. A
/// call does not borrow its query, so it can be spawned; end a builder such as [`Apply`] with
/// `.into_future()` for that.
#[derive(derive_more::Debug)]
#[must_use = "a query does nothing until a verb is called on it"]
#[debug("Query({selection:?}, ..)")]
pub struct Query<K> {
    client: Client,
    watch_options: Options,
    selection: Selection,
    settings: target::Settings,
    kind: PhantomData<fn() -> K>,
}

type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send>>;

impl Client {
    /// Starts a query on the kind that the type `K` stands for.
    pub fn kind<K: Kind>(&self) -> Query<K> {
        self.query(K::api_kind(), K::holds_only_metadata())
    }

    /// Like [`kind`](Self::kind), for a type that is no [`Kind`]. Nothing on a query needs that.
    pub(crate) fn query<K>(&self, kind: ApiKind, metadata_only: bool) -> Query<K> {
        let mut query = Query::new(self.clone(), kind);
        query.watch_options.metadata_only = metadata_only;
        query.settings.type_holds_only_metadata = metadata_only;
        query
    }

    /// Starts a query on a kind that is named at run time. Its objects are plain JSON.
    pub fn dynamic(&self, kind: ApiKind) -> Query<serde_json::Value> {
        Query::new(self.clone(), kind)
    }
}

impl<K> Query<K> {
    fn new(client: Client, kind: ApiKind) -> Self {
        let selection = Selection::new(kind);
        let settings = target::Settings::new(&client);
        Self { client, watch_options: Default::default(), selection, settings, kind: PhantomData }
    }

    /// The kind that this query is about.
    pub fn api_kind(&self) -> &ApiKind {
        &self.selection.kind
    }

    /// Keeps to one namespace. Without it, lists and watches span all namespaces.
    pub fn in_namespace(self, namespace: impl AsRef<str>) -> Self {
        self.filter(|selection| selection.set_namespace(namespace.as_ref()))
    }

    /// Spans these namespaces with one watch each, which needs no cluster-wide rights. Only a watch,
    /// a cache or a handler can start from such a query.
    ///
    /// A namespace that is refused or stale holds back only itself, and comes back by itself.
    /// [`Health::held_back`](crate::Health::held_back) names it. The start fails only if all are refused.
    pub fn across_namespaces(
        self,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.filter(|selection| selection.set_namespaces(Namespaces::fixed(namespaces)?))
    }

    /// Like [`across_namespaces`](Self::across_namespaces), for a set that the program changes.
    ///
    /// The objects of a namespace that joins are added. Those of one that leaves get an inferred
    /// deletion, though they still exist. No lack of rights fails the start.
    pub fn across_namespace_set(self, set: &NamespaceSet) -> Self {
        self.filter(|selection| selection.set_namespaces(Namespaces::Changing(set.clone())))
    }

    /// Like [`across_namespace_set`](Self::across_namespace_set), for the namespaces whose labels
    /// match a selector such as `tenant=true`. It needs the rights to list and watch namespaces.
    pub fn with_namespace_selector(self, selector: impl AsRef<str>) -> Self {
        let selector = LabelSelector::parse(selector.as_ref());
        self.filter(|selection| selection.set_namespaces(Namespaces::Matching(selector?)))
    }

    /// Keeps to the object of this name.
    pub fn named(self, name: impl AsRef<str>) -> Self {
        self.filter(|selection| selection.set_name(name.as_ref()))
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
        self.filter(|selection| selection.labels.add(key.as_ref(), Test::Exists))
    }

    /// Keeps objects that lack this label.
    pub fn without_label(self, key: impl AsRef<str>) -> Self {
        self.filter(|selection| selection.labels.add(key.as_ref(), Test::Absent))
    }

    /// Keeps objects whose label has one of these values. There must be at least one.
    pub fn with_label_in(
        self,
        key: impl AsRef<str>,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.filter(|selection| selection.labels.add(key.as_ref(), Test::In(labels::set(values))))
    }

    /// Keeps objects whose label has none of these values, or that lack it.
    pub fn with_label_not_in(
        self,
        key: impl AsRef<str>,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.filter(|selection| {
            selection.labels.add(key.as_ref(), Test::NotIn(labels::set(values)))
        })
    }

    /// Adds the terms of a selector as `kubectl -l` takes it, such as `app=web,tier in (a,b)`.
    pub fn with_label_selector(self, selector: impl AsRef<str>) -> Self {
        self.filter(|selection| {
            let terms = LabelSelector::parse(selector.as_ref())?;
            selection.has_blank_selector |= terms.is_empty();
            selection.labels.extend(terms);
            Ok(())
        })
    }

    /// Keeps objects whose field, such as `status.phase`, has this value.
    /// The server decides which fields a kind can be selected by.
    pub fn with_field(self, field: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.filter(|selection| selection.fields.add(field.as_ref(), true, value.as_ref()))
    }

    /// Keeps objects whose field has another value.
    pub fn with_field_not(self, field: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.filter(|selection| selection.fields.add(field.as_ref(), false, value.as_ref()))
    }

    /// Adds the terms of a selector as `kubectl --field-selector` takes it.
    pub fn with_field_selector(self, selector: impl AsRef<str>) -> Self {
        self.filter(|selection| {
            let mut terms = selector.as_ref().split(',');
            selection.has_blank_selector |= terms.all(|term| term.trim().is_empty());
            selection.fields.add_parsed(selector.as_ref())
        })
    }

    /// The escaped path of the collection, such as `/api/v1/namespaces/ci/pods`.
    pub fn collection_path(&self) -> Result<String> {
        Ok(self.collection()?.path)
    }

    /// The collection, or the first misuse in the chain.
    pub(crate) fn collection(&self) -> Result<Collection> {
        self.selection.collection()
    }

    /// Remembers a mistake for the call that ends the chain. The first one wins.
    pub(crate) fn misused(self, message: impl Into<String>) -> Self {
        self.filter(|_| Err(invalid(message)))
    }

    /// The same query, decoded as another type, which gets whole objects.
    pub(crate) fn cast<T>(self) -> Query<T> {
        let Self { client, mut watch_options, selection, settings, kind: _ } = self;
        watch_options.metadata_only = false;
        Query { client, watch_options, selection, settings, kind: PhantomData }
    }

    fn filter(mut self, change: impl FnOnce(&mut Selection) -> Result<()>) -> Self {
        self.selection.narrow(change);
        self
    }
}

impl<K> Clone for Query<K> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            watch_options: self.watch_options.clone(),
            selection: self.selection.clone(),
            settings: self.settings.clone(),
            kind: PhantomData,
        }
    }
}
