//! Lists the rows of a Table, which a relay cannot do for a watch that has no version.

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube_vigil_proto::{Page, Pager, Turn};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::RelayRequest;
use crate::{
    Client, Error, ErrorKind, Result,
    error::{bad_answer, bad_data, invalid},
    wire::status::from_response,
};

const ROWS_PER_PAGE: u32 = 500;
const PAGE_LIMIT: usize = 1 << 30;

/// The first rows of a watch that asks for a Table. A [`Relay`](super::Relay) goes on from the last
/// page's version.
pub struct TablePages(Pager);

/// One page of rows.
#[derive(derive_more::Debug)]
#[non_exhaustive]
pub struct TablePage {
    /// The Table's own `apiVersion`.
    pub api_version: String,
    /// As in a watch's events: each is a Table of one row, and only the very first has the columns.
    #[debug(skip)]
    pub rows: Vec<String>,
    /// Only the last page has the list's version.
    pub version: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    api_version: String,
    kind: String,
    metadata: Value,
    column_definitions: Option<Box<RawValue>>,
    rows: Option<Vec<Box<RawValue>>>,
}

#[derive(Deserialize)]
struct Row {
    object: Described,
}

#[derive(Deserialize)]
struct Described {
    metadata: Value,
}

impl Default for TablePages {
    fn default() -> Self {
        Self(Pager::new(Some(ROWS_PER_PAGE), None, false))
    }
}

impl TablePages {
    /// Whether a page has been given.
    pub fn has_begun(&self) -> bool {
        !self.0.is_at_first_page()
    }

    /// Fetches the page that is due. It fails with [`ErrorKind::Decode`] if the server has no Tables.
    pub async fn next(&mut self, client: &Client, request: &RelayRequest) -> Result<TablePage> {
        let body = self.fetch(client, request).await?;
        let no_table = || Error::new(ErrorKind::Decode, "the answer is no Table");
        let table: Table =
            serde_json::from_str(&String::from_utf8_lossy(&body)).map_err(|_| no_table())?;
        let ("Table", Some(version)) = (&*table.kind, table.metadata["resourceVersion"].as_str())
        else {
            return Err(no_table());
        };
        let mut columns = if self.has_begun() { None } else { table.column_definitions };
        let rows = table.rows.into_iter().flatten().map(|row| {
            let own = serde_json::from_str::<Row>(row.get()).ok();
            let own = own.as_ref().and_then(|row| row.object.metadata["resourceVersion"].as_str());
            let object = format!(
                r#"{{"kind":"Table","apiVersion":{},"metadata":{},"columnDefinitions":{},"rows":[{row}]}}"#,
                json!(table.api_version),
                json!({"resourceVersion": own.unwrap_or(version)}),
                columns.take().as_deref().map_or("null", RawValue::get),
            );
            // A server indents its lists for curl and for browsers.
            object.replace('\n', "")
        });
        let rows = rows.collect();
        let next = table.metadata["continue"].as_str().filter(|token| !token.is_empty());
        let page = Page { version: version.into(), next: next.map(Into::into), ..Page::default() };
        let version = match self.0.turn(&page).map_err(bad_data)? {
            Turn::Last { version } => Some(version),
            _ => None,
        };
        Ok(TablePage { api_version: table.api_version, rows, version })
    }

    async fn fetch(&self, client: &Client, relay: &RelayRequest) -> Result<Bytes> {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("labelSelector", &relay.label_selector)
            .append_pair("fieldSelector", &relay.field_selector)
            .extend_pairs(self.0.request().parameters())
            .extend_pairs(&relay.parameters)
            .finish();
        let request = Request::get(format!("{}?{query}", relay.path)).body(Bytes::new());
        let mut request = request.map_err(|error| invalid(error.to_string()))?;
        *request.headers_mut() = relay.headers.clone();
        let response = client.transport().forward(request).await?;
        if response.status() != StatusCode::OK {
            return Err(from_response(response).await);
        }
        let body = Limited::new(response.into_body(), PAGE_LIMIT).collect().await;
        Ok(body.map_err(|error| bad_answer(error.to_string()))?.to_bytes())
    }
}
