//! Answers gets, lists and watches.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;

use super::{
    api_error,
    collection::{Collection, Stream},
    server::{Request, json_response, response, unsupported},
};
use crate::{Error, ErrorKind, Result, connect::ResponseBody, error::invalid};

/// For a watch that names none. A real server's is between 30 and 60 minutes.
const WATCH_TIMEOUT_SECONDS: usize = 1800;

pub(super) fn answer(
    collection: &mut Collection,
    request: &Request<'_>,
) -> Result<Response<ResponseBody>> {
    let body = match (request.address.name, request.address.subresource) {
        ("", _) if collection.is_cut_off => return Err(cut_off(&request.resource)),
        ("", _) if matches!(&*request.parameter("watch"), "true" | "1") => {
            return watch(collection, request);
        }
        ("", _) => list(collection, request)?,
        (_, "" | "status") => {
            let object = collection.get(&request.key()).ok_or_else(|| request.not_found())?;
            request.scope()?.render(object)
        }
        (_, other) => return Err(unsupported(&format!("reading the subresource {other}"))),
    };
    Ok(json_response(StatusCode::OK, &body))
}

pub(super) fn cut_off(resource: &str) -> Error {
    Error::new(ErrorKind::Network, format!("the test has cut off lists and watches of {resource}"))
}

/// All comes in one page, as the API allows.
fn list(collection: &Collection, request: &Request<'_>) -> Result<Value> {
    let is_exact = request.parameter("resourceVersionMatch") == "Exact";
    let version = version_asked_for(collection, request)?;
    let version = if is_exact { version } else { None };
    let (scope, version) = (request.scope()?, version.unwrap_or(collection.version()));
    let objects = collection.objects_at(version).into_values();
    let items: Vec<_> =
        objects.filter(|object| scope.contains(object)).map(|it| scope.render(it)).collect();
    let metadata = json!({"resourceVersion": version.to_string()});
    Ok(json!({"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": items}))
}

fn watch(collection: &mut Collection, request: &Request<'_>) -> Result<Response<ResponseBody>> {
    let (events, mut receiver) = unbounded_channel();
    let wants_bookmarks = request.parameter("allowWatchBookmarks") == "true";
    let stream = Stream { scope: request.scope()?, wants_bookmarks, events };
    let is_streaming_list = request.parameter("sendInitialEvents") == "true";
    let from = version_asked_for(collection, request)?;
    let from = if is_streaming_list { None } else { from };
    let version = from.unwrap_or(collection.version());
    if from.is_none() {
        let objects = collection.objects_at(version).into_values();
        for object in objects.filter(|object| stream.scope.contains(object)) {
            stream.send("ADDED", stream.scope.render(object));
        }
    }
    if is_streaming_list {
        stream.send_bookmark(version, json!({"k8s.io/initial-events-end": "true"}));
    }
    collection.follow(stream, version);

    let seconds = number(request, "timeoutSeconds")?.unwrap_or(WATCH_TIMEOUT_SECONDS);
    let lines = stream::poll_fn(move |cx| receiver.poll_recv(cx))
        .map_ok(|event| Bytes::from(format!("{event}\n")))
        .take_until(tokio::time::sleep(Duration::from_secs(seconds as u64)));
    Ok(response(StatusCode::OK, ResponseBody::from_chunks(lines)))
}

fn version_asked_for(collection: &Collection, request: &Request<'_>) -> Result<Option<usize>> {
    match number(request, "resourceVersion")? {
        Some(version) if version > collection.version() => {
            Err(api_error(504, "Timeout", format!("Too large resource version: {version}")))
        }
        version => Ok(version),
    }
}

/// Zero stands for no value.
fn number(request: &Request<'_>, parameter: &str) -> Result<Option<usize>> {
    match &*request.parameter(parameter) {
        "" | "0" => Ok(None),
        text => {
            text.parse().map(Some).map_err(|_| invalid(format!("invalid {parameter} {text:?}")))
        }
    }
}
