//! The progress of a paged list.

use crate::{BadData, Page, Request};

pub(super) struct Pager {
    /// That of the first page, which later pages share. It is empty if the server gives none.
    version: Option<String>,
    token: Option<String>,
    limit: Option<u32>,
    metadata_only: bool,
}

pub(super) enum Turn {
    Next(Request),
    Last { version: String },
}

impl Pager {
    /// Gives the request for the first page too.
    pub(super) fn start(
        limit: Option<u32>,
        exact: Option<String>,
        metadata_only: bool,
    ) -> (Self, Request) {
        let pager = Self { version: None, token: None, limit, metadata_only };
        (pager, Request::List { limit, exact, page_token: None, metadata_only })
    }

    pub(super) fn turn(&mut self, page: &Page) -> Result<Turn, BadData> {
        let version = self.version.get_or_insert_with(|| page.version.clone());
        if page.next.is_none() {
            return Ok(Turn::Last { version: version.clone() });
        }
        if page.next == self.token {
            return Err(BadData::PageRepeats);
        }
        self.token.clone_from(&page.next);
        let Self { limit, metadata_only, .. } = *self;
        Ok(Turn::Next(Request::List {
            limit,
            exact: None,
            page_token: page.next.clone(),
            metadata_only,
        }))
    }
}
