//! `get` and `list`.

use std::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;
use futures_util::{FutureExt, StreamExt, stream};
use http::Method;
use kube_vigil_proto::Format;
use serde::de::DeserializeOwned;

use super::Query;
use crate::{
    Object, Result,
    call::unless_missing,
    listing::Listing,
    object::decode_marked,
    wire::media::{self, Extent},
};

impl<K: DeserializeOwned> Query<K> {
    /// Reads the named object.
    pub fn get(&self) -> impl Future<Output = Result<K>> + use<K> {
        let extent =
            if self.watch_options.metadata_only { Extent::Metadata } else { Extent::Whole };
        let accept = media::accept(extent, Format::Json);
        let call = self.object_path("get").map(|path| self.call(Method::GET, path).accept(&accept));
        async move {
            let call = call?;
            decode_marked(&call.bytes().await?).map_err(|error| call.blame(error))
        }
    }

    /// Reads the named object, or `None` if there is none.
    pub fn get_optional(&self) -> impl Future<Output = Result<Option<K>>> + use<K> {
        self.get().map(unless_missing)
    }
}

impl<K: 'static> Query<K> {
    /// Reads all matching objects, page by page, as of one moment.
    ///
    /// A list that breaks off, or whose snapshot expires, starts again, at most twice.
    pub fn list(&self) -> impl Future<Output = Result<List<K>>> + use<K> {
        let listing = self.listing();
        async move {
            let (objects, resource_version) = listing?.all().await?;
            Ok(List { objects, resource_version })
        }
    }

    /// Yields the objects of [`list`](Self::list) as they arrive, in constant memory.
    ///
    /// An `Err` is the last item, and means that the list is incomplete. Servers keep a snapshot
    /// for about five minutes, and a page open for one.
    pub fn list_stream(&self) -> ListStream<K> {
        let objects = stream::try_unfold(self.listing().map(|it| it.pages()), |pages| async {
            let mut pages = pages?;
            Ok(pages.next().await?.map(|object| (object, Ok(pages))))
        });
        ListStream(objects.fuse().boxed())
    }

    fn listing(&self) -> Result<Listing> {
        let metadata_only = self.watch_options.metadata_only;
        let mut listing = Listing::new(&self.client, &self.collection()?, metadata_only);
        (listing.call.timeout, listing.page_size) =
            (self.settings.timeout, self.settings.page_size);
        Ok(listing)
    }
}

/// The objects of a list. Each is decoded on its own, so one that does not fit `K` blocks nothing.
#[derive(derive_more::Debug, derive_more::IntoIterator)]
#[debug("{objects:?}")]
pub struct List<K> {
    #[into_iterator(owned, ref)]
    objects: Vec<Object<K>>,
    resource_version: String,
}

impl<K> List<K> {
    /// The moment that the list shows. A watch can start from it.
    pub fn resource_version(&self) -> &str {
        &self.resource_version
    }

    /// Decodes every object, and fails at the first that does not fit `K`.
    pub fn decode(&self) -> Result<Vec<K>>
    where
        K: DeserializeOwned,
    {
        self.objects.iter().map(Object::decode).collect()
    }
}

impl<K> Deref for List<K> {
    type Target = [Object<K>];

    fn deref(&self) -> &Self::Target {
        &self.objects
    }
}

/// The objects of [`Query::list_stream`].
#[derive(derive_more::Debug)]
#[must_use = "a stream does nothing until it is read"]
#[debug("ListStream {{ .. }}")]
pub struct ListStream<K>(stream::BoxStream<'static, Result<Object<K>>>);

impl<K> ListStream<K> {
    /// The next object, or `None` after the last.
    pub async fn next(&mut self) -> Option<Result<Object<K>>> {
        self.0.next().await
    }
}

impl<K> Stream for ListStream<K> {
    type Item = Result<Object<K>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}
