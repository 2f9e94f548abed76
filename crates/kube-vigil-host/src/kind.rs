//! Which kind a program means.

use kube_vigil::{ApiKind, ErrorKind, Lookup};
use serde::Deserialize;

use crate::{Error, Result};

#[derive(Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
#[serde(expecting = "the kind must be a name, such as \"pods\"")]
pub(crate) enum Kind {
    /// Any name that kubectl takes.
    Named(String),
    /// A collection as its path has it. Without `kind`, the server is asked for that.
    Exact { api_version: String, plural: String, kind: Option<String> },
}

impl Kind {
    pub(crate) async fn resolve(
        &self,
        look_up: impl FnOnce(String) -> Lookup<ApiKind>,
    ) -> Result<ApiKind> {
        match self {
            Self::Named(name) => Ok(look_up(name.clone()).await?),
            // Across all namespaces, the two scopes have the same path.
            Self::Exact { api_version, plural, kind: Some(kind) } => {
                Ok(ApiKind::namespaced(api_version, kind, plural))
            }
            Self::Exact { api_version, plural, kind: None } => {
                let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
                let found = look_up(format!("{plural}.{version}.{group}")).await?;
                // A name may also match a short name, or the start of a group.
                if found.api_version() != api_version || found.plural() != plural {
                    let message = format!("the server has no {plural} in {api_version}");
                    return Err(Error::Host(ErrorKind::UnknownKind, message));
                }
                Ok(found)
            }
        }
    }
}
