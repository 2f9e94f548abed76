//! What is watched, and the HTTP requests for it.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header::ACCEPT};
use kube_vigil_proto::Request;

use crate::{Error, ErrorKind, Result, fluent::Collection, object::TypeFields};

const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

pub(super) struct Target {
    pub(super) path: String,
    pub(super) label_selector: String,
    pub(super) field_selector: String,
    /// Parameters and headers of a relay's client.
    pub(super) parameters: Vec<(String, String)>,
    pub(super) headers: HeaderMap,
    pub(super) metadata_only: bool,
    /// A relay learns these from the list.
    pub(super) types: Option<TypeFields>,
    /// Such as `deployments.apps`.
    pub(super) resource: String,
    pub(super) namespace: Option<String>,
}

impl Target {
    pub(super) fn of(collection: Collection, metadata_only: bool) -> Self {
        let Collection { kind, path, namespace, label_selector, field_selector, .. } = collection;
        let resource = match kind.group() {
            "" => kind.plural().to_owned(),
            group => format!("{}.{group}", kind.plural()),
        };
        let types = Some(TypeFields::new(kind.api_version(), kind.kind()));
        let (parameters, headers) = Default::default();
        Self {
            path,
            label_selector,
            field_selector,
            parameters,
            headers,
            metadata_only,
            types,
            resource,
            namespace,
        }
    }

    /// FNV-1a of path and selectors. Checkpoints are filed under it, so it must never change.
    pub(super) fn id(&self) -> String {
        let text = [&*self.path, &self.label_selector, &self.field_selector].join("\n");
        let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        format!("{:012x}", (hash ^ (hash >> 48)) & 0xffff_ffff_ffff)
    }

    pub(super) fn describe(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{} in namespace {namespace}", self.resource),
            None => self.resource.clone(),
        }
    }

    pub(super) fn request(&self, request: &Request) -> Result<http::Request<Bytes>> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let mut add = |key: &str, value: &str| {
            if !value.is_empty() {
                query.append_pair(key, value);
            }
        };
        let accept = match request {
            Request::List { limit, exact, page_token, metadata_only } => {
                add("limit", &limit.map(|limit| limit.to_string()).unwrap_or_default());
                add("continue", page_token.as_deref().unwrap_or_default());
                if let Some(version) = exact {
                    add("resourceVersion", version);
                    add("resourceVersionMatch", "Exact");
                }
                (*metadata_only || self.metadata_only).then_some(METADATA_LIST)
            }
            Request::Check => {
                add("limit", "1");
                Some(METADATA_LIST)
            }
            Request::Watch { from, timeout_seconds } => {
                add("watch", "true");
                add("allowWatchBookmarks", "true");
                add("timeoutSeconds", &timeout_seconds.to_string());
                add("resourceVersion", from.as_deref().unwrap_or_default());
                if from.is_none() {
                    add("sendInitialEvents", "true");
                    add("resourceVersionMatch", "NotOlderThan");
                }
                self.metadata_only.then_some(METADATA)
            }
        };
        // A check needs no labels, and with them older servers read on until something matches.
        // It keeps the fields, since a role can be limited to a name or a node.
        if *request != Request::Check {
            add("labelSelector", &self.label_selector);
        }
        add("fieldSelector", &self.field_selector);
        self.parameters.iter().for_each(|(key, value)| add(key, value));

        let mut request = http::Request::get(format!("{}?{}", self.path, query.finish()))
            .body(Bytes::new())
            .map_err(|error| {
                Error::caused_by(ErrorKind::InvalidInput, "cannot build the request", &error)
            })?;
        *request.headers_mut() = self.headers.clone();
        let accept_header = request
            .headers_mut()
            .entry(ACCEPT)
            .or_insert(HeaderValue::from_static("application/json"));
        if let Some(accept) = accept {
            *accept_header = HeaderValue::from_static(accept);
        }
        Ok(request)
    }
}
