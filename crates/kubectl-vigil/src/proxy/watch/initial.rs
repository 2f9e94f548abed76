//! What the engine does not give of a watch's initial events: table rows, and the end marker.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, Limited};
use kube_vigil::Client;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};

use super::{Shape, Wanted};
use crate::proxy::forward;

const DEADLINE: Duration = Duration::from_secs(65);
const PAGE_LIMIT: usize = 1 << 30;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TypeMeta {
    api_version: String,
    kind: String,
}

/// One page of a list of table rows, as ADDED events.
pub struct Rows {
    pub events: Bytes,
    pub types: TypeMeta,
    pub version: String,
    pub next_page: Option<String>,
}

impl TypeMeta {
    pub fn of_event(event: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Event {
            object: TypeMeta,
        }
        serde_json::from_slice::<Event>(event).ok().map(|event| event.object)
    }

    /// For an empty collection, which has no event to tell it.
    pub async fn discover(client: &Client, wanted: &Wanted) -> Option<Self> {
        if wanted.shape == Shape::Metadata {
            return Some(Self {
                api_version: "meta.k8s.io/v1".into(),
                kind: "PartialObjectMetadata".into(),
            });
        }
        let mut headers = wanted.relay.headers.clone();
        headers.remove(header::ACCEPT);
        let group: Value = fetch(client, &wanted.group_path, headers).await?;
        let resource =
            group["resources"].as_array()?.iter().find(|it| it["name"] == *wanted.plural)?;
        Some(Self {
            api_version: group["groupVersion"].as_str()?.into(),
            kind: resource["kind"].as_str()?.into(),
        })
    }

    pub fn end_marker(&self, version: &str) -> Bytes {
        let metadata = json!({"resourceVersion": version, "annotations": {"k8s.io/initial-events-end": "true"}});
        let object =
            json!({"kind": self.kind, "apiVersion": self.api_version, "metadata": metadata});
        format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n").into()
    }
}

impl Rows {
    /// None if it cannot be had, or the server has no tables of this kind.
    pub async fn fetch(
        client: &Client,
        Wanted { relay, .. }: &Wanted,
        page: Option<&str>,
    ) -> Option<Self> {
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

        let own = [
            ("labelSelector", &*relay.label_selector),
            ("fieldSelector", &relay.field_selector),
            ("limit", "500"),
        ];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(own.into_iter().chain(page.map(|token| ("continue", token))))
            .extend_pairs(&relay.parameters)
            .finish();
        let table: Table =
            fetch(client, &format!("{}?{query}", relay.path), relay.headers.clone()).await?;
        let version =
            table.metadata["resourceVersion"].as_str().filter(|_| table.kind == "Table")?;

        // As from the server, each event is a table of one row, and only the first has the columns.
        let mut columns = table.column_definitions.filter(|_| page.is_none());
        let mut events = String::new();
        for row in table.rows.unwrap_or_default() {
            let own = serde_json::from_str::<Row>(row.get()).ok();
            let own = own.as_ref().and_then(|row| row.object.metadata["resourceVersion"].as_str());
            let object = format!(
                r#"{{"kind":"Table","apiVersion":{},"metadata":{},"columnDefinitions":{},"rows":[{row}]}}"#,
                json!(table.api_version),
                json!({"resourceVersion": own.unwrap_or(version)}),
                columns.take().as_deref().map_or("null", RawValue::get),
            );
            // A server indents its lists for curl and for browsers.
            events.extend([r#"{"type":"ADDED","object":"#, &object.replace('\n', ""), "}\n"]);
        }
        Some(Self {
            events: events.into(),
            version: version.to_owned(),
            next_page: table.metadata["continue"]
                .as_str()
                .filter(|token| !token.is_empty())
                .map(str::to_owned),
            types: TypeMeta { api_version: table.api_version, kind: table.kind },
        })
    }
}

async fn fetch<T: DeserializeOwned>(
    client: &Client,
    target: &str,
    headers: HeaderMap,
) -> Option<T> {
    let (mut head, body) = Request::get(target).body(Bytes::new()).ok()?.into_parts();
    head.headers = headers;
    let read = async {
        let response =
            forward::send(client, head, body).await.ok().filter(|it| it.status().is_success())?;
        Limited::new(response.into_body(), PAGE_LIMIT).collect().await.ok()
    };
    serde_json::from_slice(&tokio::time::timeout(DEADLINE, read).await.ok()??.to_bytes()).ok()
}
