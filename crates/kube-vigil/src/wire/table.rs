//! Turns the server's Tables back into lists and events, so that the engine reads them as any other.
//!
//! Each object gets one more member, [`TABLE_MEMBER`], with the `columns` and its row's `cells`.

use bytes::{Bytes, BytesMut};
use futures_util::{TryStreamExt, stream};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Result, connect::ResponseBody, error::bad_answer};

/// The member in which [`with_table_rows`](crate::Query::with_table_rows) puts an object's row, as
/// `{"columns": [NAME, ...], "cells": [VALUE, ...]}`.
pub const TABLE_MEMBER: &str = "vigil.table";
/// A server that has no Tables answers with plain objects.
pub(crate) const ACCEPT: &str = "application/json;as=Table;g=meta.k8s.io;v=v1,application/json";
/// For a page or an event.
const SIZE_LIMIT: usize = 512 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table<'a> {
    kind: String,
    #[serde(borrow)]
    metadata: &'a RawValue,
    column_definitions: Option<Vec<Column>>,
    rows: Option<Vec<Row<'a>>>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

#[derive(Deserialize)]
struct Row<'a> {
    #[serde(borrow)]
    cells: &'a RawValue,
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: String,
    #[serde(borrow)]
    object: Table<'a>,
}

/// Only a watch's first event has the columns.
#[derive(Default)]
struct Converter {
    columns: String,
}

pub(crate) fn convert(body: ResponseBody, is_watch: bool) -> ResponseBody {
    let state = (body.into_data_stream(), BytesMut::new(), Converter::default());
    let pieces =
        stream::try_unfold(state, move |(mut body, mut unread, mut converter)| async move {
            let mut searched = 0;
            let length = loop {
                if is_watch && let Some(at) = memchr::memchr(b'\n', &unread[searched..]) {
                    break searched + at + 1;
                }
                searched = unread.len();
                match body.try_next().await? {
                    Some(_) if unread.len() > SIZE_LIMIT => {
                        return Err(bad_answer("a Table is larger than 512 MiB"));
                    }
                    Some(chunk) => unread.extend_from_slice(&chunk),
                    None if unread.is_empty() => return Ok(None),
                    None => break searched,
                }
            };
            let piece = unread.split_to(length).freeze();
            // What is no Table passes as it is, and the engine judges it.
            let json = String::from_utf8_lossy(&piece);
            let converted = if is_watch { converter.event(&json) } else { converter.list(&json) };
            Result::Ok(Some((converted.map_or(piece, Bytes::from), (body, unread, converter))))
        });
    ResponseBody::from_chunks(pieces)
}

impl Converter {
    fn list(&mut self, json: &str) -> Option<String> {
        let table: Table<'_> = serde_json::from_str(json).ok()?;
        let (metadata, items) = (table.metadata, self.objects(table)?.join(","));
        Some(format!(
            r#"{{"kind":"List","apiVersion":"v1","metadata":{metadata},"items":[{items}]}}"#
        ))
    }

    fn event(&mut self, json: &str) -> Option<String> {
        let Event { r#type: verb, object } = serde_json::from_str(json).ok()?;
        let (objects, "ADDED" | "MODIFIED" | "DELETED") = (self.objects(object)?, &*verb) else {
            return None;
        };
        let line = |object| format!("{{\"type\":\"{verb}\",\"object\":{object}}}\n");
        Some(objects.iter().map(line).collect())
    }

    fn objects(&mut self, table: Table<'_>) -> Option<Vec<String>> {
        if table.kind != "Table" {
            return None;
        }
        if let Some(columns) = table.column_definitions.filter(|columns| !columns.is_empty()) {
            self.columns =
                serde_json::to_string(&Vec::from_iter(columns.iter().map(|it| &it.name))).ok()?;
        }
        let columns = if self.columns.is_empty() { "[]" } else { &self.columns };
        let object = |Row { cells, object }: Row<'_>| {
            let members = object.get().strip_suffix('}')?;
            Some(format!(r#"{members},"{TABLE_MEMBER}":{{"columns":{columns},"cells":{cells}}}}}"#))
        };
        table.rows.into_iter().flatten().map(object).collect()
    }
}
