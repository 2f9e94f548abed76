//! What is watched, and the HTTP requests for it.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT, USER_AGENT},
};
use kube_vigil_proto::{Format, Request};

use super::probe::Form;
use crate::{
    ApiKind, Error, ErrorKind, Result,
    clock::Instant,
    error::invalid,
    object::TypeFields,
    selection::{Collection, path},
    wire::{
        media::{self, Extent},
        table,
    },
};

/// No object of most kinds could have this name, and it does no harm if one has.
const NO_NAME: &str = "metadata.name=kube-vigil-probe-";
/// A role that may only watch can gain the right to list, and with it the audit.
const LIST_REST: Duration = Duration::from_secs(600);
/// A server that ignores the request for a streaming list ends it after this long.
const STREAMED_PROBE_SECONDS: u64 = 2;

/// In the extensions of a request whose answer is a Table.
#[derive(Clone, Copy)]
pub(super) struct AsTable;

#[derive(Default)]
pub(crate) struct Source {
    /// A relay does not know it.
    pub(crate) kind: Option<ApiKind>,
    /// How many forms of the probe the server cannot take.
    pub(crate) probe_forms_refused: usize,
    /// When the server last refused a probe as a list, and took it as a watch.
    pub(crate) list_refused_at: Option<Instant>,
    pub(crate) path: String,
    pub(crate) label_selector: String,
    pub(crate) field_selector: String,
    /// Parameters and headers of a relay's client.
    pub(crate) parameters: Vec<(String, String)>,
    pub(crate) headers: HeaderMap,
    pub(crate) metadata_only: bool,
    pub(crate) as_table: bool,
    /// The client asks for no protobuf, or this resource has shown that it needs JSON.
    pub(crate) is_json_only: bool,
    /// A relay learns these from the list.
    pub(crate) types: Option<TypeFields>,
    /// Such as `deployments.apps`.
    pub(crate) resource: String,
    pub(crate) namespace: Option<String>,
    /// That of the one object which the query asks for, with no other selector.
    pub(crate) sole_name: Option<String>,
    /// A relay learns this when its kind is not found in a namespace.
    pub(crate) is_cluster_scoped: bool,
}

impl Source {
    pub(super) fn of(collection: Collection, metadata_only: bool) -> Self {
        let sole_name = collection.sole_name().map(str::to_owned);
        let Collection { kind, path, namespace, label_selector, field_selector, .. } = collection;
        Self {
            is_cluster_scoped: !kind.is_namespaced(),
            resource: kind.resource(),
            types: Some(TypeFields::new(kind.api_version(), kind.kind())),
            kind: Some(kind),
            path,
            label_selector,
            field_selector,
            metadata_only,
            namespace,
            sole_name,
            ..Self::default()
        }
    }

    fn best_format(&self) -> Format {
        if self.is_json_only { Format::Json } else { Format::Protobuf }
    }

    /// FNV-1a of path and selectors. Checkpoints are filed under it, so it must never change.
    pub(super) fn id(&self) -> String {
        id_of(&[&*self.path, &self.label_selector, &self.field_selector].join("\n"))
    }

    pub(super) fn describe(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{} in namespace {namespace}", self.resource),
            None => self.resource.clone(),
        }
    }

    /// Carries on with the same kind at another API version.
    pub(super) fn move_to(&mut self, kind: ApiKind) -> Result<()> {
        self.path = path::collection(&kind, self.namespace.as_deref())?;
        self.types = Some(TypeFields::new(kind.api_version(), kind.kind()));
        self.kind = Some(kind);
        Ok(())
    }

    /// Whether the server may have to scan objects that it does not return.
    pub(super) fn is_selective(&self) -> bool {
        let is_one_key = self.is_named() && !self.may_span_namespaces();
        !(is_one_key || self.label_selector.is_empty() && self.field_selector.is_empty())
    }

    fn is_named(&self) -> bool {
        self.field_selector.split(',').any(|term| term.starts_with("metadata.name="))
    }

    fn may_span_namespaces(&self) -> bool {
        self.namespace.is_none() && !self.is_cluster_scoped
    }

    /// Takes a 404 for a single key. Tells whether that was asked for in the wrong place.
    pub(super) fn learn_scope(&mut self) -> bool {
        let was_guessed = self.kind.is_none() && self.may_span_namespaces();
        self.is_cluster_scoped |= was_guessed;
        was_guessed
    }

    /// The path and the field selector of a read of one key, for which the server reads no other
    /// object. Roles can be limited to a name or a node, so the query's own selectors stay.
    fn single_key(&self) -> (String, String) {
        let fields = match &*self.field_selector {
            fields if self.is_named() => fields.to_owned(),
            "" => NO_NAME.to_owned(),
            fields => format!("{fields},{NO_NAME}"),
        };
        let path = match self.path.rsplit_once('/') {
            Some((group, plural)) if self.may_span_namespaces() => {
                format!("{group}/namespaces/default/{plural}")
            }
            _ => self.path.clone(),
        };
        (path, fields)
    }

    /// A relay's client asks for Tables, which only a watch gives in a form that we read.
    pub(crate) fn relays_tables(&self) -> bool {
        let accept = self.headers.get(ACCEPT).and_then(|value| value.to_str().ok());
        accept.is_some_and(|accept| accept.contains("as=Table"))
    }

    /// The resource and who asks. Versions count across namespaces and selectors.
    pub(super) fn probe_subject(&self) -> String {
        let identity = self.headers.iter().filter(|(name, _)| ![ACCEPT, USER_AGENT].contains(name));
        let identity: Vec<_> = identity.map(|(name, value)| (name, value.as_bytes())).collect();
        format!("{} {identity:?}", self.resource)
    }

    /// The cheapest consistent reads there are, best first.
    ///
    /// Not every aggregated API selects by name, and then it is a list of one object.
    pub(super) fn probe_forms(&self) -> Result<Vec<Form>> {
        let (path, fields) = self.single_key();
        let by_name =
            [("limit", "1"), ("labelSelector", &self.label_selector), ("fieldSelector", &fields)];
        let of_one = [("limit", "1"), ("fieldSelector", &self.field_selector)];
        // A relay's kind may have no namespaces, and with no selector one object is cheap enough.
        let skips_name =
            self.kind.is_none() && self.namespace.is_none() && self.field_selector.is_empty();
        let streaming = Request::Watch { from: None, timeout_seconds: STREAMED_PROBE_SECONDS };
        let streaming = streaming.parameters();
        let streaming = streaming.iter().map(|(name, value)| (*name, &**value));
        let parameters: Vec<_> = streaming.chain(by_name.into_iter().skip(1)).collect();
        let accept = media::accept(Extent::Metadata, self.best_format());
        let streamed_from = if skips_name { &self.path } else { &path };
        let stream = Some(self.get(streamed_from, &parameters, Some(accept))?);

        let list = self.get_metadata(&self.path, &of_one)?;
        Ok(if skips_name {
            vec![Form { list, stream }]
        } else if self.probe_forms_refused == 0 {
            let first = Form { list: self.get_metadata(&path, &by_name)?, stream };
            vec![first, Form { list, stream: None }]
        } else {
            vec![Form { list, stream: None }]
        })
    }

    pub(super) fn is_watch_only(&self) -> bool {
        self.list_refused_at.is_some_and(|at| at.elapsed() < LIST_REST)
    }

    pub(super) fn note_probe(&mut self, may_list: bool) {
        if may_list {
            self.list_refused_at = None;
        } else if !self.is_watch_only() {
            self.list_refused_at = Some(Instant::now());
        }
    }

    /// The format to ask for. Metadata has the same schema for every kind.
    pub(super) fn format_for(&self, request: &Request) -> Format {
        let has_schema = match (request, &self.kind) {
            (Request::Get | Request::Kind, _) => false,
            (
                Request::List { metadata_only: true, .. }
                | Request::Probe { .. }
                | Request::Count
                | Request::AtVersion(_)
                | Request::CacheVersion,
                _,
            ) => true,
            _ if self.as_table => false,
            (_, Some(kind)) => self.metadata_only || kind.is_built_in(),
            // A relay's objects go on as JSON.
            (_, None) => false,
        };
        if has_schema { self.best_format() } else { Format::Json }
    }

    fn get_metadata(
        &self,
        path: &str,
        parameters: &[(&str, &str)],
    ) -> Result<http::Request<Bytes>> {
        self.get(path, parameters, Some(media::accept(Extent::MetadataList, self.best_format())))
    }

    pub(super) fn request(&self, request: &Request) -> Result<http::Request<Bytes>> {
        let own = request.parameters();
        let mut parameters: Vec<_> = own.iter().map(|(name, value)| (*name, &**value)).collect();
        let extent = match request {
            Request::AtVersion(_) | Request::CacheVersion => {
                let (path, fields) = self.single_key();
                parameters.push(("fieldSelector", &fields));
                return self.get_metadata(&path, &parameters);
            }
            Request::Kind => return Err(invalid("a watch starts from a kind that is known")),
            Request::Get => {
                let path = path::object(&self.path, self.sole_name.as_deref().unwrap_or_default())?;
                let extent = if self.metadata_only { Extent::Metadata } else { Extent::Whole };
                return self.get(&path, &[], Some(media::accept(extent, Format::Json)));
            }
            Request::Count if self.is_selective() => {
                return self.get_metadata(&self.path, &[("limit", "1")]);
            }
            Request::Count | Request::Probe { .. } => {
                return Ok(self.probe_forms()?.remove(0).list);
            }
            Request::List { metadata_only, .. }
                if *metadata_only || self.metadata_only || self.relays_tables() =>
            {
                Extent::MetadataList
            }
            Request::Watch { .. } if self.metadata_only => Extent::Metadata,
            Request::List { .. } | Request::Watch { .. } => Extent::Whole,
        };
        // A relay's client chooses, as long as it wants whole objects or a table.
        let is_ours = self.kind.is_some() || extent != Extent::Whole;
        let accept = is_ours.then(|| media::accept(extent, self.format_for(request)));
        parameters.push(("labelSelector", &self.label_selector));
        parameters.push(("fieldSelector", &self.field_selector));
        if self.as_table && !matches!(request, Request::List { metadata_only: true, .. }) {
            parameters
                .push(("includeObject", if self.metadata_only { "Metadata" } else { "Object" }));
            let mut request = self.get(&self.path, &parameters, Some(table::ACCEPT.into()))?;
            request.extensions_mut().insert(AsTable);
            return Ok(request);
        }
        self.get(&self.path, &parameters, accept)
    }

    /// Parameters with no value are left out.
    fn get(
        &self,
        path: &str,
        parameters: &[(&str, &str)],
        accept: Option<String>,
    ) -> Result<http::Request<Bytes>> {
        let relayed = self.parameters.iter().map(|(key, value)| (&**key, &**value));
        let given =
            parameters.iter().copied().chain(relayed).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let mut request =
            http::Request::get(format!("{path}?{query}")).body(Bytes::new()).map_err(|error| {
                Error::caused_by(ErrorKind::InvalidInput, "cannot build the request", &error)
            })?;
        *request.headers_mut() = self.headers.clone();
        let accept_header =
            request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static(media::JSON));
        if let Some(accept) = accept.and_then(|accept| accept.parse().ok()) {
            *accept_header = accept;
        }
        Ok(request)
    }
}

pub(super) fn id_of(text: &str) -> String {
    let hash = fnv1a(text);
    format!("{:012x}", (hash ^ (hash >> 48)) & 0xffff_ffff_ffff)
}

/// A hash that is the same in every run and release.
pub(crate) fn fnv1a(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
