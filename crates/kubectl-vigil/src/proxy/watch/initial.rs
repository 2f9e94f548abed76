//! What the engine does not give of a watch's initial events: the marker at their end.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use kube_vigil::{Client, Error, ErrorKind, relay};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::request::{Shape, WatchRequest};
use crate::proxy::status::event;

const DEADLINE: Duration = Duration::from_secs(65);
const DISCOVERY_LIMIT: usize = 1 << 30;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TypeMeta {
    pub api_version: String,
    pub kind: String,
}

pub enum Missing {
    ForNow(String),
    /// The server is busy or in trouble, and has said so.
    Refused(Error),
    /// The server refuses it, or has no such thing.
    ForGood,
}

impl From<Error> for Missing {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Api if error.is_transient() => Self::Refused(error),
            ErrorKind::Api | ErrorKind::Decode => Self::ForGood,
            _ => Self::for_now(error),
        }
    }
}

impl Missing {
    fn for_now(cause: impl ToString) -> Self {
        Self::ForNow(cause.to_string())
    }
}

impl TypeMeta {
    /// For an empty collection, which has no event to tell it.
    pub async fn discover(client: &Client, request: &WatchRequest) -> Result<Self, Missing> {
        if request.shape == Shape::Metadata {
            return Ok(Self {
                api_version: "meta.k8s.io/v1".into(),
                kind: "PartialObjectMetadata".into(),
            });
        }
        let group = in_time(discovery_document(client, request)).await?;
        let resource = group["resources"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["name"] == *request.plural);
        let types = group["groupVersion"].as_str().zip(resource.and_then(|it| it["kind"].as_str()));
        let (api_version, kind) = types.ok_or(Missing::ForGood)?;
        Ok(Self { api_version: api_version.into(), kind: kind.into() })
    }

    pub fn end_marker(&self, version: &str) -> Bytes {
        let metadata = json!({"resourceVersion": version, "annotations": {"k8s.io/initial-events-end": "true"}});
        let object =
            json!({"kind": self.kind, "apiVersion": self.api_version, "metadata": metadata});
        event("BOOKMARK", object.to_string().as_bytes())
    }
}

pub async fn in_time<T, E: Into<Missing>>(
    fetch: impl Future<Output = Result<T, E>>,
) -> Result<T, Missing> {
    timeout(DEADLINE, fetch).await.map_err(Missing::for_now)?.map_err(Into::into)
}

async fn discovery_document(client: &Client, watch: &WatchRequest) -> Result<Value, Missing> {
    let mut request =
        Request::get(&watch.group_path).body(Bytes::new()).map_err(|_| Missing::ForGood)?;
    *request.headers_mut() = watch.relay.headers.clone();
    request.headers_mut().remove(header::ACCEPT);
    let response = client.transport().forward(request).await?;
    if response.status() != StatusCode::OK {
        return Err(relay::refusal(response).await.into());
    }
    let body = Limited::new(response.into_body(), DISCOVERY_LIMIT).collect().await;
    serde_json::from_slice(&body.map_err(Missing::for_now)?.to_bytes())
        .map_err(|_| Missing::ForGood)
}
