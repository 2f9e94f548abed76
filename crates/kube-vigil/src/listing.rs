//! One list, page by page, outside a watch.

use std::{collections::VecDeque, num::NonZeroU32};

use http::Method;
use kube_vigil_proto::{Format, ListFrame, ListFramer, Pager, Turn};

use crate::{
    Client, Object, Result,
    call::{BACKOFF, Call, Reply},
    error::bad_data,
    failure::is_link_fault,
    object::{Incoming, TypeFields},
    selection::Collection,
    wire::media::{self, Extent, format_of},
};

pub(crate) const PAGE_SIZE: NonZeroU32 = NonZeroU32::new(500).unwrap();
const LIST_RESTARTS: u32 = 2;

/// A list that is yet to be read.
pub(crate) struct Listing {
    /// It lacks the parameters that the pager gives.
    pub(crate) call: Call,
    pub(crate) page_size: NonZeroU32,
    types: TypeFields,
}

impl Listing {
    pub(crate) fn new(client: &Client, collection: &Collection, metadata_only: bool) -> Self {
        let extent = if metadata_only { Extent::MetadataList } else { Extent::Whole };
        let call = Call::new(client, Method::GET, &collection.path)
            .accept(&media::accept(extent, Format::Json))
            .compressible()
            .param("labelSelector", &collection.label_selector)
            .param("fieldSelector", &collection.field_selector);
        let types = TypeFields::new(collection.kind.api_version(), collection.kind.kind());
        Self { call, page_size: PAGE_SIZE, types }
    }

    pub(crate) fn pages<K>(&self) -> Pages<K> {
        Pages {
            call: self.call.clone(),
            types: self.types.clone(),
            pager: Pager::new(Some(self.page_size.get()), None, false),
            page: None,
            ready: VecDeque::new(),
            version: None,
        }
    }

    /// All objects, and the list's version. It starts again if it breaks off or its snapshot expires.
    pub(crate) async fn all<K>(&self) -> Result<(Vec<Object<K>>, String)> {
        let mut restarts = 0;
        loop {
            let (mut pages, mut objects) = (self.pages(), Vec::new());
            let error = loop {
                match pages.next().await {
                    Ok(Some(object)) => objects.push(object),
                    Ok(None) => return Ok((objects, pages.version.unwrap_or_default())),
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
}

pub(crate) struct Pages<K> {
    call: Call,
    types: TypeFields,
    pager: Pager,
    page: Option<(Reply, ListFramer)>,
    ready: VecDeque<Object<K>>,
    /// It is set after the last page.
    version: Option<String>,
}

impl<K> Pages<K> {
    pub(crate) async fn next(&mut self) -> Result<Option<Object<K>>> {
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
