//! The chainable API.

use std::marker::PhantomData;

use crate::{ApiKind, Client, Result};

/// A kind and filters. Verbs and watches start here.
pub struct Query<K> {
    pub(crate) client: Client,
    pub(crate) watch_options: crate::watch::Options,
    kind: PhantomData<fn() -> K>,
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

impl<K> Query<K> {
    /// The collection, or the first misuse in the chain.
    pub(crate) fn collection(&self) -> Result<Collection> {
        unimplemented!()
    }
}
