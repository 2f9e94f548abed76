//! Runs the engine for a client that keeps its own state: events pass through as they are.

use std::{future::poll_fn, time::Duration};

use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT, WARNING},
};
use kube_vigil_proto::{Settings, Start, StreamingLists};

use crate::{
    Client, Object, Result,
    engine::{Change, Delivery, Engine, Monitor, Source, Verb},
    queue::Queue,
};

/// A client's watch request.
#[derive(Clone, derive_more::Debug, Default)]
#[non_exhaustive]
pub struct RelayRequest {
    /// The collection's path, escaped.
    pub path: String,
    /// Not URL-encoded. Empty for none.
    pub label_selector: String,
    /// Likewise.
    pub field_selector: String,
    /// Other parameters to pass on, such as `includeObject`. Not those of a watch or a list.
    pub parameters: Vec<(String, String)>,
    /// Headers to pass on. Accept must ask for JSON, and may ask for a Table only with a version.
    #[debug(skip)]
    pub headers: HeaderMap,
    /// Without one, a list comes first.
    pub version: Option<String>,
    /// For logs and metrics.
    pub resource: String,
    /// Likewise.
    pub namespace: Option<String>,
    /// Replaces the limits on the view's age.
    pub max_staleness: Option<Duration>,
    /// Ends the relay with `ErrorKind::GaveUp` after this long stale.
    pub give_up_after: Option<Duration>,
    /// Ends the relay with `ErrorKind::VersionExpired` if an audit finds a miss.
    pub audit_interval: Option<Duration>,
}

/// What a relay yields.
#[derive(Debug)]
#[non_exhaustive]
pub enum Relayed {
    /// The object has its kind and apiVersion.
    Change(Verb, Object<()>),
    /// The JSON of a bookmark's object.
    Bookmark(Vec<u8>),
    /// Comes once: after the list, with its version, or when the server accepts the given version.
    Synced(String),
    /// The `Warning` headers of an answer.
    Warnings(Vec<HeaderValue>),
    /// A list has found a change for whose event there is no body, such as a deletion. The client
    /// must be told to list again.
    Lost,
}

/// A watch for a client that keeps its own state. It ends with `ErrorKind::VersionExpired` where it cannot resume. Dropping it closes it.
pub struct Relay(Queue<Relayed>);

impl Relay {
    /// Starts it, on the current tokio runtime.
    pub fn start(client: &Client, request: RelayRequest) -> Self {
        let accept = request.headers.get(ACCEPT).and_then(|value| value.to_str().ok());
        let source = Source {
            metadata_only: accept.is_some_and(|it| it.contains("as=PartialObjectMetadata")),
            path: request.path,
            label_selector: request.label_selector,
            field_selector: request.field_selector,
            parameters: request.parameters,
            headers: request.headers,
            resource: request.resource,
            namespace: request.namespace,
            ..Source::default()
        };
        let (is_table, mut is_listing) = (source.relays_tables(), false);
        let mut reached = request.version.clone().unwrap_or_default();
        let settings = Settings {
            start: Start::Relay { version: request.version },
            max_staleness: request.max_staleness,
            give_up_after: request.give_up_after,
            audit_interval: request.audit_interval,
            streaming_lists: if is_table { StreamingLists::Never } else { StreamingLists::Try },
            ..Settings::default()
        };
        Self(Queue::start(
            Ok(Engine::new(client.clone(), source, settings, None)),
            move |delivery| {
                let item = match delivery {
                    Delivery::ListStarted | Delivery::ListEnded => {
                        is_listing = matches!(delivery, Delivery::ListStarted);
                        return None;
                    }
                    Delivery::Change(_) if is_table && is_listing => Relayed::Lost,
                    Delivery::Change(Change { verb, body: Some(incoming), .. }) => {
                        Relayed::Change(verb, incoming.to_object())
                    }
                    Delivery::Change(Change { body: None, .. }) => Relayed::Lost,
                    Delivery::Bookmark(object) => {
                        Relayed::Bookmark(object.encoding.to_json(object.bytes.into()).into())
                    }
                    Delivery::Synced => Relayed::Synced(std::mem::take(&mut reached)),
                    Delivery::Reached(version) => {
                        version.clone_into(&mut reached);
                        return None;
                    }
                    Delivery::Warnings(headers) => {
                        Relayed::Warnings(headers.get_all(WARNING).iter().cloned().collect())
                    }
                    Delivery::Claimed { .. } | Delivery::Verified | Delivery::RolledBack => {
                        return None;
                    }
                };
                let size = match &item {
                    Relayed::Change(_, object) => object.size(),
                    Relayed::Bookmark(object) => object.len(),
                    _ => 0,
                };
                Some((item, size))
            },
        ))
    }

    /// The next item, or `None` after the end. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Relayed>> {
        poll_fn(|cx| self.0.poll_next(cx)).await
    }

    /// The next item, if one is waiting.
    pub fn next_ready(&mut self) -> Option<Result<Relayed>> {
        self.0.next_ready()
    }

    /// The relay's health and notices.
    pub fn monitor(&self) -> &Monitor {
        self.0.monitor()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::LogRequest;

    #[test]
    fn a_forwarded_header_is_never_shown() {
        let token = (http::header::AUTHORIZATION, HeaderValue::from_static("Bearer hunter2"));
        let watch = RelayRequest { headers: HeaderMap::from_iter([token]), ..Default::default() };
        let uri = "/api/v1/namespaces/a/pods/web/log?follow".parse().unwrap();
        let shown = format!("{watch:?} {:?}", LogRequest::parse(&uri, watch.headers.clone()));
        assert!(shown.contains("web") && !shown.contains("hunter2"), "{shown}");
    }
}
