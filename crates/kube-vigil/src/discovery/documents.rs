//! Discovery documents, in the aggregated form and the older one.

use serde::Deserialize;

/// The answer to `/apis`.
#[derive(Deserialize)]
#[serde(tag = "kind")]
pub(super) enum Groups {
    #[serde(rename = "APIGroupDiscoveryList")]
    Aggregated { items: Option<Vec<AggregatedGroup>> },
    #[serde(rename = "APIGroupList")]
    Plain { groups: Option<Vec<Group>> },
}

pub(super) enum Contents {
    Known(Vec<Resource>),
    /// The server cannot reach the aggregated API behind it.
    Stale,
    NotIncluded,
}

#[derive(Deserialize)]
pub(super) struct ResourceList {
    #[serde(deserialize_with = "null_as_default")]
    pub(super) resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Resource {
    pub(super) name: String,
    pub(super) singular_name: String,
    pub(super) kind: String,
    pub(super) namespaced: bool,
    pub(super) short_names: Vec<String>,
    pub(super) categories: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Group {
    #[serde(deserialize_with = "null_as_default")]
    versions: Vec<GroupVersion>,
    preferred_version: GroupVersion,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct GroupVersion {
    group_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AggregatedGroup {
    metadata: Metadata,
    versions: Vec<AggregatedVersion>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedVersion {
    version: String,
    freshness: String,
    resources: Vec<AggregatedResource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AggregatedResource {
    resource: String,
    singular_resource: String,
    #[serde(deserialize_with = "null_as_default")]
    response_kind: ResponseKind,
    scope: String,
    short_names: Vec<String>,
    categories: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

impl Groups {
    /// Every version of every group: groups by priority, and the preferred version first.
    pub(super) fn versions(self) -> Vec<(String, Contents)> {
        let mut all = Vec::new();
        match self {
            Self::Aggregated { items } => {
                for AggregatedGroup { metadata, versions } in items.into_iter().flatten() {
                    for AggregatedVersion { version, freshness, resources } in versions {
                        let contents = match freshness.as_str() {
                            "Stale" => Contents::Stale,
                            _ => Contents::Known(resources.into_iter().map(Into::into).collect()),
                        };
                        all.push((format!("{}/{version}", metadata.name), contents));
                    }
                }
            }
            Self::Plain { groups } => {
                for Group { mut versions, preferred_version } in groups.into_iter().flatten() {
                    versions.sort_by_key(|version| *version != preferred_version);
                    all.extend(
                        versions.into_iter().map(|v| (v.group_version, Contents::NotIncluded)),
                    );
                }
            }
        }
        all
    }
}

impl From<AggregatedResource> for Resource {
    fn from(resource: AggregatedResource) -> Self {
        Self {
            name: resource.resource,
            singular_name: resource.singular_resource,
            kind: resource.response_kind.kind,
            namespaced: resource.scope == "Namespaced",
            short_names: resource.short_names,
            categories: resource.categories,
        }
    }
}

/// Go writes an empty list as `null`.
fn null_as_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
