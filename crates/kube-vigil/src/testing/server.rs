//! Takes a client's requests, and routes them to the reads and the writes.

use std::collections::HashMap;

use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    api_error,
    collection::{Collection, Scope},
    reads,
    writes::{Write, Writer},
};
use crate::{
    Error, ErrorKind, ObjectKey, Result,
    connect::{RequestBody, ResponseBody},
    error::invalid,
    kind::resource_name,
    selection::{fields::FieldSelector, labels::LabelSelector, path::Address},
    wire::media::JSON,
};

#[derive(Default)]
pub(super) struct Server {
    /// By resource, such as `deployments.apps`.
    collections: HashMap<String, Collection>,
    pub(super) writer: Writer,
}

/// A request for a resource.
pub(super) struct Request<'a> {
    pub(super) head: &'a Parts,
    pub(super) address: Address<'a>,
    pub(super) resource: String,
}

impl Server {
    pub(super) fn collection(&mut self, resource: &str) -> &mut Collection {
        self.collections.entry(resource.into()).or_default()
    }

    pub(super) fn take_writes(&mut self) -> Vec<Write> {
        std::mem::take(&mut self.writer.log)
    }

    /// An error that a server could have stated becomes an answer. Any other is the link's.
    pub(super) fn respond(
        &mut self,
        request: http::Request<RequestBody>,
    ) -> Result<Response<ResponseBody>> {
        let (head, body) = request.into_parts();
        self.route(&head, body).or_else(|error| match error.kind() {
            ErrorKind::InvalidInput => refusal(&api_error(400, "BadRequest", error.to_string())),
            _ => refusal(&error),
        })
    }

    fn route(&mut self, head: &Parts, body: RequestBody) -> Result<Response<ResponseBody>> {
        let (Some(address), RequestBody::Whole(body)) = (Address::parse(head.uri.path()), body)
        else {
            return Err(unsupported("this request"));
        };
        let resource = resource_name(address.group, address.plural);
        let collection = self.collections.entry(resource.clone()).or_default();
        let request = Request { head, address, resource };
        match head.method {
            Method::GET => reads::answer(collection, &request),
            _ => self.writer.answer(collection, &request, &body),
        }
    }
}

impl Request<'_> {
    /// Empty if it was not given.
    pub(super) fn parameter(&self, name: &str) -> String {
        let query = self.head.uri.query().unwrap_or_default();
        let mut parameters = form_urlencoded::parse(query.as_bytes());
        parameters.find(|(key, _)| key == name).map(|(_, value)| value.into()).unwrap_or_default()
    }

    pub(super) fn header(&self, name: header::HeaderName) -> &str {
        self.head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub(super) fn key(&self) -> ObjectKey {
        let name = percent_decode_str(self.address.name).decode_utf8_lossy();
        ObjectKey::new(self.address.namespace, &name)
    }

    pub(super) fn scope(&self) -> Result<Scope> {
        let mut fields = FieldSelector::default();
        fields.add_parsed(&self.parameter("fieldSelector"))?;
        Ok(Scope {
            namespace: self.address.namespace.into(),
            labels: LabelSelector::parse(&self.parameter("labelSelector"))?,
            fields,
            metadata_only: self.header(header::ACCEPT).contains("as=PartialObjectMetadata"),
        })
    }

    pub(super) fn not_found(&self) -> Error {
        api_error(404, "NotFound", format!("{} {:?} not found", self.resource, self.key().name()))
    }
}

pub(super) fn unsupported(what: &str) -> Error {
    invalid(format!("the cluster in memory does not support {what}; test it on a real API server"))
}

pub(super) fn response(code: StatusCode, body: ResponseBody) -> Response<ResponseBody> {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.version_mut()) = (code, http::Version::HTTP_2);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    response
}

pub(super) fn json_response(code: StatusCode, body: &Value) -> Response<ResponseBody> {
    let body = Full::new(Bytes::from(body.to_string())).map_err(|never| match never {});
    response(code, ResponseBody::new(body))
}

fn refusal(error: &Error) -> Result<Response<ResponseBody>> {
    let status = error.status().ok_or_else(|| error.clone())?;
    let code = StatusCode::from_u16(status.code).ok().filter(|code| !code.is_success());
    let body = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": status.code,
        "reason": status.reason,
        "message": status.message,
    });
    Ok(json_response(code.ok_or_else(|| error.clone())?, &body))
}
