//! Accept and Content-Type.

use http::{HeaderMap, header::CONTENT_TYPE};
use kube_vigil_proto::Format;

pub(crate) const JSON: &str = "application/json";
pub(crate) const MERGE_PATCH: &str = "application/merge-patch+json";
pub(crate) const JSON_PATCH: &str = "application/json-patch+json";
pub(crate) const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
pub(crate) const APPLY_PATCH: &str = "application/apply-patch+yaml";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// How much of each object to ask for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Whole,
    /// For a watch, or for one object.
    Metadata,
    MetadataList,
}

/// Each ends with whole objects as JSON, which every server has.
pub(crate) fn accept(extent: Extent, format: Format) -> String {
    let conversion = match extent {
        Extent::Whole => "",
        Extent::Metadata => ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        Extent::MetadataList => ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
    };
    let choices = [
        (format == Format::Protobuf).then(|| format!("{PROTOBUF}{conversion}")),
        (extent != Extent::Whole).then(|| format!("{JSON}{conversion}")),
        Some(JSON.to_owned()),
    ];
    Vec::from_iter(choices.into_iter().flatten()).join(",")
}

/// Whatever was asked for, an answer is read by what it says that it is.
pub(crate) fn format_of(headers: &HeaderMap) -> Format {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let name = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    if name.trim().eq_ignore_ascii_case(PROTOBUF) { Format::Protobuf } else { Format::Json }
}
