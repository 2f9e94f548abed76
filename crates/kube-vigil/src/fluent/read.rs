//! `get` and `list`.

use std::{
    collections::VecDeque,
    fmt,
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;
use futures_util::{FutureExt, StreamExt, stream};
use http::Method;
use kube_vigil_proto::{Format, ListFrame, ListFramer, Pager, Turn};
use serde::de::DeserializeOwned;

use super::Query;
use crate::{
    Object, Result,
    call::{BACKOFF, Call, Reply, unless_missing},
    error::bad_data,
    failure::is_link_fault,
    object::{Incoming, TypeFields, decode_json},
    wire::media::{self, Extent, format_of},
};

const LIST_RESTARTS: u32 = 2;

impl<K> Query<K> {
    /// `metadata` is the form to ask for if the query wants no more than that.
    fn read_call(&self, path: String, metadata: Extent) -> Call {
        let extent = if self.watch_options.metadata_only { metadata } else { Extent::Whole };
        self.call(Method::GET, path).accept(&media::accept(extent, Format::Json))
    }
}

impl<K: DeserializeOwned> Query<K> {
    /// Reads the named object.
    pub fn get(&self) -> impl Future<Output = Result<K>> + use<K> {
        let call = self.object_path("get").map(|path| self.read_call(path, Extent::Metadata));
        async move {
            let call = call?;
            decode_json(&call.bytes().await?).map_err(|error| call.blame(error))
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
        self.clone().list_with_restarts()
    }

    async fn list_with_restarts(self) -> Result<List<K>> {
        let mut restarts = 0;
        loop {
            let mut pages = self.pages()?;
            let mut objects = Vec::new();
            let error = loop {
                match pages.next().await {
                    Ok(Some(object)) => objects.push(object),
                    Ok(None) => {
                        return Ok(List {
                            objects,
                            resource_version: pages.version.unwrap_or_default(),
                        });
                    }
                    Err(error) => break error,
                }
            };
            let is_in_time = pages.page.as_ref().is_some_and(|(reply, _)| reply.has_time_left());
            let broke_off = is_in_time && is_link_fault(&error);
            if restarts == LIST_RESTARTS || !(broke_off || error.code() == Some(410)) {
                return Err(error);
            }
            tokio::time::sleep(BACKOFF.delay(restarts)).await;
            restarts += 1;
        }
    }

    /// Yields the objects of [`list`](Self::list) as they arrive, in constant memory.
    ///
    /// An `Err` is the last item, and means that the list is incomplete. Servers keep a snapshot
    /// for about five minutes, and a page open for one.
    pub fn list_stream(&self) -> ListStream<K> {
        let objects = stream::try_unfold(self.pages(), |pages| async {
            let mut pages = pages?;
            Ok(pages.next().await?.map(|object| (object, Ok(pages))))
        });
        ListStream(objects.fuse().boxed())
    }

    fn pages(&self) -> Result<Pages<K>> {
        let collection = self.collection()?;
        let call = self
            .read_call(collection.path, Extent::MetadataList)
            .compressible()
            .param("labelSelector", &collection.label_selector)
            .param("fieldSelector", &collection.field_selector);
        Ok(Pages {
            call,
            types: TypeFields::new(collection.kind.api_version(), collection.kind.kind()),
            pager: Pager::new(Some(self.settings.page_size.get()), None, false),
            page: None,
            ready: VecDeque::new(),
            version: None,
        })
    }
}

/// The objects of a list. Each is decoded on its own, so one that does not fit `K` blocks nothing.
pub struct List<K> {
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

impl<K> IntoIterator for List<K> {
    type Item = Object<K>;
    type IntoIter = std::vec::IntoIter<Object<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.into_iter()
    }
}

impl<'a, K> IntoIterator for &'a List<K> {
    type Item = &'a Object<K>;
    type IntoIter = std::slice::Iter<'a, Object<K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.objects.iter()
    }
}

impl<K> fmt::Debug for List<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.objects).finish()
    }
}

/// The objects of [`Query::list_stream`].
#[must_use = "a stream does nothing until it is read"]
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

impl<K> fmt::Debug for ListStream<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListStream").finish_non_exhaustive()
    }
}

struct Pages<K> {
    /// It lacks the parameters that the pager gives.
    call: Call,
    types: TypeFields,
    pager: Pager,
    page: Option<(Reply, ListFramer)>,
    ready: VecDeque<Object<K>>,
    /// It is set after the last page.
    version: Option<String>,
}

impl<K> Pages<K> {
    async fn next(&mut self) -> Result<Option<Object<K>>> {
        while self.ready.is_empty() && self.version.is_none() {
            if self.page.is_none() {
                let mut call = self.call.clone();
                for (name, value) in self.pager.request().parameters() {
                    call = call.param(name, &value);
                }
                let reply = call.open().await?;
                let framer = ListFramer::new(format_of(&reply.head.headers));
                self.page = Some((reply, framer));
            }
            self.read_some().await.map_err(|error| self.call.blame(error))?;
        }
        Ok(self.ready.pop_front())
    }

    async fn read_some(&mut self) -> Result<()> {
        let Some((reply, framer)) = &mut self.page else { return Ok(()) };
        let chunk = reply.chunk().await?;
        let emit = |frame: ListFrame<'_>| {
            let ListFrame::Item(scanned) = &frame else { return };
            let id = &scanned.identity();
            self.ready.push_back(Incoming { id, scanned, types: &self.types }.to_object());
        };
        if let Some(chunk) = chunk {
            return framer.push(&chunk, emit).map_err(bad_data);
        }
        let page = framer.finish(emit).map_err(bad_data)?;
        if let Turn::Last { version } = self.pager.turn(&page).map_err(bad_data)? {
            self.version = Some(version);
        }
        self.page = None;
        Ok(())
    }
}
