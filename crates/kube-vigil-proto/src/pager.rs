//! The progress of a paged list. Everything that lists in pages uses this.

use crate::{BadData, Page, Request};

pub struct Pager {
    /// That of the first page, which later pages share. It is empty if the server gives none.
    version: Option<String>,
    exact: Option<String>,
    /// It is absent for the first page.
    token: Option<String>,
    limit: Option<u32>,
    metadata_only: bool,
}

pub enum Turn {
    Next,
    Last { version: String },
}

impl Pager {
    pub fn new(limit: Option<u32>, exact: Option<String>, metadata_only: bool) -> Self {
        Self { version: None, exact, token: None, limit, metadata_only }
    }

    /// For the page that is due.
    pub fn request(&self) -> Request {
        self.request_for(self.token.clone())
    }

    pub fn is_at_first_page(&self) -> bool {
        self.token.is_none()
    }

    /// For the page after the one that is arriving, if there is one.
    pub(crate) fn request_after(&self, page: &Page) -> Option<Request> {
        (page.next.is_some() && page.next != self.token)
            .then(|| self.request_for(page.next.clone()))
    }

    /// Takes the metadata of a page that has arrived whole.
    pub fn turn(&mut self, page: &Page) -> Result<Turn, BadData> {
        let version = self.version.get_or_insert_with(|| page.version.clone());
        if page.next.is_none() {
            return Ok(Turn::Last { version: version.clone() });
        }
        if page.next == self.token {
            return Err(BadData::PageRepeats);
        }
        self.token.clone_from(&page.next);
        Ok(Turn::Next)
    }

    /// A token has the version in it, and the server refuses both together.
    fn request_for(&self, page_token: Option<String>) -> Request {
        let exact = if page_token.is_none() { self.exact.clone() } else { None };
        Request::List { limit: self.limit, exact, page_token, metadata_only: self.metadata_only }
    }
}
