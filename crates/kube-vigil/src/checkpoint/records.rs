//! The keys and values of format 1.
//!
//! | Key | Value |
//! |---|---|
//! | `watch` | a [`Header`], as JSON |
//! | `object/NAMESPACE/NAME` | `["UID","VERSION",PENDING]` |

use std::time::{Duration, UNIX_EPOCH};

use kube_vigil_proto::Identity;
use serde::{Deserialize, Serialize};

use super::{Cluster, failure};
use crate::Result;

const FORMAT: u64 = 1;
pub(super) const HEADER_KEY: &str = "watch";
const OBJECT_PREFIX: &str = "object/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    format: u64,
    pub(crate) query: String,
    pub(crate) cluster: Cluster,
    pub(crate) progress: Progress,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Everything up to this version is done.
    pub(crate) version: Option<String>,
    /// So is something later. A replay from `version` would take that object backwards.
    pub(crate) ahead: bool,
    /// When a list or an audit last agreed with the records, in Unix seconds. The first release
    /// neither wrote nor reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) verified_at: Option<u64>,
    /// Under a Lease: the term that wrote this, once the records hold all that its handler may know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) term: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) identity: Identity,
    /// The handler may have seen this UID, and has not finished with it once.
    pub(crate) pending: bool,
}

#[derive(Default)]
pub(crate) struct Saved {
    pub(crate) header: Option<Header>,
    pub(crate) records: Vec<Record>,
}

impl Header {
    pub(crate) fn new(query: String, cluster: Cluster, progress: Progress) -> Self {
        Self { format: FORMAT, query, cluster, progress }
    }

    pub(crate) fn encode(&self) -> (String, Option<String>) {
        (HEADER_KEY.into(), Some(serde_json::json!(self).to_string()))
    }

    pub(super) fn decode(value: &str) -> Result<Self> {
        let header: serde_json::Value = serde_json::from_str(value).map_err(damaged)?;
        match header["format"].as_u64() {
            Some(format) if format > FORMAT => Err(failure(format!(
                "the checkpoint has format {format}, from a newer release; this one reads {FORMAT}"
            ))),
            _ => serde_json::from_value(header).map_err(damaged),
        }
    }
}

impl Record {
    pub(crate) fn key(identity: &Identity) -> String {
        format!("{OBJECT_PREFIX}{}/{}", identity.namespace(), identity.name())
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::json!([self.identity.uid(), self.identity.version(), self.pending]).to_string()
    }

    fn decode(key: &str, value: &str) -> Option<Self> {
        let (namespace, name) = key.strip_prefix(OBJECT_PREFIX)?.split_once('/')?;
        let (uid, version, pending): (String, String, bool) = serde_json::from_str(value).ok()?;
        Some(Self { identity: Identity::new(namespace, name, &uid, &version), pending })
    }
}

impl Saved {
    pub(crate) fn decode(pairs: Vec<(String, String)>, query: &str) -> Result<Self> {
        if pairs.is_empty() {
            return Ok(Self::default());
        }
        let header = pairs.iter().find(|(key, _)| key == HEADER_KEY);
        let header = Header::decode(&header.ok_or_else(|| damaged("it has no header"))?.1)?;
        if header.query != query {
            let theirs = header.query;
            return Err(failure(format!(
                "the checkpoint is for another query: {theirs}, not {query}"
            )));
        }
        let records = pairs.into_iter().filter(|(key, _)| key != HEADER_KEY).map(|(key, value)| {
            Record::decode(&key, &value).ok_or_else(|| damaged(format!("{key:?} is unreadable")))
        });
        Ok(Self { header: Some(header), records: records.collect::<Result<_>>()? })
    }

    /// How long ago the records were last compared with the server. A time in the future says nothing.
    pub(crate) fn verified_ago(&self) -> Option<Duration> {
        let at = self.header.as_ref()?.progress.verified_at?;
        UNIX_EPOCH.elapsed().ok()?.checked_sub(Duration::from_secs(at))
    }

    /// The version to resume from, if the records are exactly the state at that version.
    pub(crate) fn resume_version(&self) -> Option<&str> {
        let progress = &self.header.as_ref()?.progress;
        let exact = !progress.ahead && !self.records.iter().any(|record| record.pending);
        if exact { progress.version.as_deref() } else { None }
    }
}

fn damaged(cause: impl std::fmt::Display) -> crate::Error {
    failure(format!("the checkpoint is damaged: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(pairs: &[(&str, &str)]) -> String {
        let pairs = pairs.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        Saved::decode(pairs.collect(), "pods").err().unwrap().to_string()
    }

    #[test]
    fn foreign_records_are_refused_with_the_cause() {
        let header = |query: &str| {
            Header::new(query.into(), Cluster::default(), Progress::default()).encode().1.unwrap()
        };
        assert!(refusal(&[("watch", r#"{"format":2}"#)]).contains("newer release"));
        assert!(refusal(&[("watch", &header("nodes"))]).contains("another query: nodes"));
        assert!(refusal(&[("watch", &header("pods")), ("object/a/b", "7")]).contains("damaged"));
        assert!(refusal(&[("object/a/b", "7")]).contains("no header"));
    }
}
