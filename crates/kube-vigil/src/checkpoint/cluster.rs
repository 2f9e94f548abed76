//! Tells one cluster from another.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use serde::{Deserialize, Serialize};

use crate::{Client, Error, ErrorKind, Result, wire::status};

const DEADLINE: Duration = Duration::from_secs(10);
const BODY_LIMIT: usize = 4 << 20;

/// What is known of a cluster, strongest evidence first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    /// The UID of the namespace `kube-system`, if this user may read it.
    uid: Option<String>,
    /// Fingerprints of the configured certificate authorities. They take no rights.
    authorities: Vec<String>,
    server: String,
}

impl Cluster {
    /// An error is one that may pass.
    pub(crate) async fn identify(client: &Client) -> Result<Self> {
        let late = |_| Error::new(ErrorKind::Timeout, "no answer about the namespace kube-system");
        let uid = tokio::time::timeout(DEADLINE, system_uid(client)).await.map_err(late)??;
        Ok(Self {
            uid,
            authorities: client.authority_fingerprints().await,
            server: client.server().into(),
        })
    }

    /// Judges by the strongest evidence that both sides have. The error says what differs.
    pub(crate) fn merge(self, saved: &Self) -> Result<Self, String> {
        let have_authorities = !self.authorities.is_empty() && !saved.authorities.is_empty();
        let (same, evidence) = match (&self.uid, &saved.uid) {
            (Some(ours), Some(theirs)) => (ours == theirs, "kube-system has another UID"),
            _ if have_authorities => (
                self.authorities.iter().any(|authority| saved.authorities.contains(authority)),
                "the certificate authority differs",
            ),
            _ => (self.server == saved.server, "the address differs"),
        };
        if same {
            Ok(Self { uid: self.uid.or_else(|| saved.uid.clone()), ..self })
        } else {
            Err(format!(
                "the checkpoint is from another cluster, which was at {}: {evidence}",
                saved.server
            ))
        }
    }
}

async fn system_uid(client: &Client) -> Result<Option<String>> {
    let mut request = http::Request::new(Bytes::new());
    *request.uri_mut() = http::Uri::from_static("/api/v1/namespaces/kube-system");
    let response = client.send(request).await?;
    if response.status() != http::StatusCode::OK {
        let error = status::from_response(response).await;
        // A 401 does not tell whether this user may read the namespace.
        return if error.is_transient() || error.is_unauthorized() { Err(error) } else { Ok(None) };
    }
    let broken = |cause: Box<dyn std::error::Error + Send + Sync>| {
        Error::caused_by(ErrorKind::Network, "reading the namespace kube-system", &*cause)
    };
    let body = Limited::new(response.into_body(), BODY_LIMIT).collect().await.map_err(broken)?;
    let namespace: serde_json::Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
    Ok(namespace["metadata"]["uid"].as_str().map(Into::into))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(uid: Option<&str>, authorities: &str, server: &str) -> Cluster {
        let authorities = authorities.chars().map(Into::into).collect();
        Cluster { uid: uid.map(Into::into), authorities, server: server.into() }
    }

    #[test]
    fn the_strongest_shared_evidence_decides() {
        let saved = cluster(Some("1"), "a", "here");
        for (now, same) in [
            (cluster(Some("1"), "b", "there"), true),
            (cluster(Some("2"), "a", "here"), false),
            (cluster(None, "ba", "there"), true),
            (cluster(None, "b", "here"), false),
            (cluster(None, "", "here"), true),
            (cluster(None, "", "there"), false),
        ] {
            let merged = now.clone().merge(&saved);
            assert_eq!(
                merged.ok().map(|merged| merged.uid),
                same.then(|| saved.uid.clone()),
                "{now:?}"
            );
        }
    }
}
