//! One candidate's requests about Leases, and what their failures mean.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use http::Method;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::Instant};
use tokio_util::task::TaskTracker;

use super::{LeaseSettings, Timing, record::Record};
use crate::{
    ApiKind, Client, Error, Result, Watch,
    call::{Call, unless_missing},
    engine::WatchSpec,
    error::{bad_answer, invalid},
    object::decode_json,
    selection::{Selection, path},
    wire::media::JSON,
};

/// client-go compares renewals by whole seconds, so a term must end over a second before its Lease.
const SHORTEST: Duration = Duration::from_secs(5);
const LONGEST: Duration = Duration::from_secs(3600);
/// A server that is starting forbids everything for a moment.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(3);

/// Whether we hold each Lease, by its name.
pub(crate) type HeldLeases = Arc<Mutex<BTreeMap<String, bool>>>;

/// An annotation that each holder of a Lease keeps up to date for the next.
pub(crate) trait Handover: Send + Sync {
    fn key(&self) -> &'static str;

    /// What a look at the Lease has found.
    fn saw(&self, annotation: &str, holder: Option<&str>);

    /// What a write by this holder is to leave there.
    fn annotation(&self, holder: &str) -> String;

    /// The server has stored what `annotation` last gave.
    fn wrote(&self);

    /// Notified when work waits for the next write.
    fn demand(&self) -> &Notify;
}

pub(super) struct LeaseApi {
    client: Client,
    selection: Selection,
    pub(super) path: String,
    /// It ends in a random part, because two processes with one identity would both lead.
    pub(super) identity: String,
    pub(super) timing: Timing,
    /// Labels and annotations for each Lease that we write.
    pub(super) marks: Vec<(&'static str, &'static str, String)>,
    pub(super) handover: Option<Arc<dyn Handover>>,
    pub(super) held_leases: HeldLeases,
    /// The tasks that renew and release.
    pub(super) holders: TaskTracker,
    trouble: Mutex<Trouble>,
}

#[derive(Default)]
struct Trouble {
    has_worked: HashSet<Access>,
    refused_since: Option<Instant>,
    /// The last failure that was logged, until the next success.
    logged: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Read,
    Write,
}

impl LeaseApi {
    pub(super) fn new(client: &Client, settings: &LeaseSettings) -> Result<Self> {
        let LeaseSettings { name, namespace, duration } = settings;
        if !(SHORTEST..=LONGEST).contains(duration) || duration.subsec_nanos() > 0 {
            return Err(invalid(format!(
                "a Lease lasts whole seconds, from {SHORTEST:?} to {LONGEST:?}, not {duration:?}"
            )));
        }
        if !name.split('.').all(path::is_dns_label) {
            return Err(invalid(format!(
                "invalid name {name:?} for a Lease: use lower-case letters, digits, \"-\" and \".\""
            )));
        }
        let mut selection =
            Selection::new(ApiKind::namespaced("coordination.k8s.io/v1", "Lease", "leases"));
        selection.set_namespace(namespace.as_deref().unwrap_or(client.default_namespace()))?;
        let host = gethostname::gethostname();
        Ok(Self {
            client: client.clone(),
            path: selection.collection()?.path,
            selection,
            identity: format!("{}_{:016x}", host.display(), fastrand::u64(..)),
            timing: Timing(*duration),
            marks: Vec::new(),
            handover: None,
            held_leases: HeldLeases::default(),
            holders: TaskTracker::new(),
            trouble: Mutex::default(),
        })
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<Record>> {
        let answer = unless_missing(self.call(Method::GET, name).bytes().await)?;
        self.succeeded(Access::Read);
        let Some(answer) = answer else { return Ok(None) };
        let record = checked(decode_json(&answer)?)?;
        if let Some(handover) = &self.handover {
            let annotation = record.0["metadata"]["annotations"][handover.key()].as_str();
            handover.saw(annotation.unwrap_or_default(), record.holder());
        }
        Ok(Some(record))
    }

    pub(super) async fn list(&self, label_selector: &str) -> Result<Vec<Record>> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Record>>,
        }
        let answer =
            self.call(Method::GET, "").param("labelSelector", label_selector).bytes().await?;
        self.succeeded(Access::Read);
        decode_json::<List>(&answer)?.items.unwrap_or_default().into_iter().map(checked).collect()
    }

    /// Creates the Lease, or replaces the version that was read. There is none if another write won.
    pub(super) async fn write(&self, mut record: Record) -> Result<Option<Record>> {
        for (map, key, value) in &self.marks {
            record.0["metadata"][map][key] = value.clone().into();
        }
        if let Some(handover) = &self.handover {
            record.0["metadata"]["annotations"][handover.key()] =
                handover.annotation(&self.identity).into();
        }
        let (method, name) = if record.is_stored() {
            (Method::PUT, record.text("name"))
        } else {
            (Method::POST, "")
        };
        match self.call(method, name).body(JSON, record.0.to_string()).bytes().await {
            Ok(answer) => {
                self.succeeded(Access::Write);
                if let Some(handover) = &self.handover {
                    handover.wrote();
                }
                checked(decode_json(&answer)?).map(Some)
            }
            Err(error) if error.code() == Some(409) => Ok(None),
            Err(error) if error.is_not_found() && record.is_stored() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Completes when work waits for the next write.
    pub(super) async fn write_demanded(&self) {
        match &self.handover {
            Some(handover) => handover.demand().notified().await,
            None => std::future::pending().await,
        }
    }

    /// With a version, only if the Lease is still at it.
    pub(super) async fn delete(&self, name: &str, version: Option<&str>) {
        let options = json!({"preconditions": {"resourceVersion": version}});
        let call = self.call(Method::DELETE, name).body(JSON, options.to_string());
        match call.bytes().await {
            Err(error) if !matches!(error.code(), Some(404 | 409)) => self.warn(&error),
            _ => {}
        }
    }

    /// Tells of each change to a Lease at once.
    pub(super) fn watch(&self, name: &str) -> Watch<()> {
        let (client, selection) = (self.client.clone(), self.selection.clone());
        let mut spec = WatchSpec { client, selection, options: Default::default() };
        spec.selection.narrow(|selection| selection.set_name(name));
        spec.options.settings.audit_interval = None;
        Watch::start(&spec)
    }

    /// Logs a failure. Gives it back if it shows a mistake in the setup: such a request has never
    /// worked, and waiting will not help.
    pub(super) fn tolerate(&self, access: Access, error: Error) -> Result<()> {
        let mut trouble = self.trouble.lock();
        if trouble.has_worked.contains(&access) || error.is_transient() {
            trouble.refused_since = None;
            drop(trouble);
            self.warn(&error);
            return Ok(());
        }
        let since = *trouble.refused_since.get_or_insert_with(Instant::now);
        let may_be_starting = error.is_forbidden() && since.elapsed() < REFUSAL_PATIENCE;
        if may_be_starting { Ok(()) } else { Err(error.context("cannot use the Lease")) }
    }

    /// A failure is logged once, however often it repeats.
    pub(super) fn warn(&self, error: &Error) {
        let text = error.to_string();
        if self.trouble.lock().logged.replace(text.clone()).as_ref() != Some(&text) {
            tracing::warn!("cannot use the Lease: {text}; retrying");
        }
    }

    fn succeeded(&self, access: Access) {
        let mut trouble = self.trouble.lock();
        if trouble.has_worked.insert(access) {
            trouble.refused_since = None;
        }
        trouble.logged = None;
    }

    /// The callers have loops of their own. An empty name is the collection.
    fn call(&self, method: Method, name: &str) -> Call {
        let path =
            if name.is_empty() { self.path.clone() } else { format!("{}/{name}", self.path) };
        let mut call = Call::new(&self.client, method, path);
        (call.timeout, call.retries) = (self.timing.request(), false);
        call
    }
}

/// Only a record of this shape can be edited, and its name goes into paths.
fn checked(record: Record) -> Result<Record> {
    let is_map = |value: &Value| value.is_object() || value.is_null();
    let metadata = &record.0["metadata"];
    let maps = [&record.0["spec"], &metadata["labels"], &metadata["annotations"]];
    let is_lease = record.is_stored()
        && path::segment("name", record.text("name")).is_ok_and(|it| it == record.text("name"))
        && maps.into_iter().all(is_map);
    if is_lease { Ok(record) } else { Err(bad_answer("the server's answer is no Lease")) }
}
