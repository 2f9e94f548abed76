//! The status page: each of the client's watches, and whether it is current.

use std::{collections::BTreeMap, fmt::Display, sync::Arc, time::Duration};

use kube_vigil::{Health, Monitor, State, Unproven, relay::RelayRequest};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

/// A healthy watch has its first proof well within this time.
pub const NEW_FOR: Duration = Duration::from_secs(7);
/// How long a watch that ended badly stays on the page once the server answers. A client that
/// still wants it has asked again by then.
const KEPT_FOR: Duration = Duration::from_secs(120);
const MOST_KEPT: usize = 1000;
/// Once events have waited this long, the client is behind what the watch has proven.
const TELLING_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct StatusPage(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    watches: BTreeMap<u64, Entry>,
    next_key: u64,
    outage: Option<String>,
    outage_ended_at: Option<Instant>,
}

struct Entry {
    subject: Subject,
    stage: Stage,
    /// Until then, it is no problem that it is still syncing.
    new_until: Instant,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Subject {
    resource: String,
    namespace: Option<String>,
    label_selector: String,
    field_selector: String,
}

enum Stage {
    Starting,
    Relayed(Monitor),
    PassedThrough,
    /// It stays on the page, or a client with no watch left would look healthy.
    Ended {
        cause: String,
        at: Instant,
    },
}

/// One watch as the page shows it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    #[serde(flatten)]
    subject: &'a Subject,
    /// None if it is not known.
    state: Option<State>,
    age_seconds: Option<f64>,
    unproven: Option<Unproven>,
    problem: Option<String>,
}

/// Keeps a watch on the page until it is dropped.
pub struct PageEntry {
    status_page: Arc<StatusPage>,
    key: u64,
}

impl StatusPage {
    pub fn add(self: &Arc<Self>, request: &RelayRequest) -> PageEntry {
        let subject = Subject {
            resource: request.resource.clone(),
            namespace: request.namespace.clone(),
            label_selector: request.label_selector.clone(),
            field_selector: request.field_selector.clone(),
        };
        let mut entries = self.0.lock();
        entries.forget_old_endings();
        let is_predecessor =
            |_: &u64, it: &mut Entry| it.ended_at().is_some() && it.subject == subject;
        let predecessor = entries.watches.extract_if(.., is_predecessor).next();
        // The problem of the watch that it replaces lasts until this one has its proof.
        let grace = if predecessor.is_some() { Duration::ZERO } else { NEW_FOR };
        entries.next_key += 1;
        let key = entries.next_key;
        let entry = Entry { subject, stage: Stage::Starting, new_until: Instant::now() + grace };
        entries.watches.insert(key, entry);
        PageEntry { status_page: Arc::clone(self), key }
    }

    pub fn begin_outage(&self, cause: &impl Display) {
        self.0.lock().outage = Some(cause.to_string());
    }

    pub fn end_outage(&self) {
        let mut entries = self.0.lock();
        if entries.outage.take().is_some() {
            entries.outage_ended_at = Some(Instant::now());
        }
    }

    pub fn render(&self, requests: u64) -> String {
        let mut entries = self.0.lock();
        entries.forget_old_endings();
        let rows: Vec<_> = entries.watches.values().map(Entry::row).collect();
        let unused = (requests == 0).then(|| "no request has come to the proxy".to_owned());
        let of_watches = rows.iter().filter_map(|row| {
            row.problem.as_ref().map(|problem| format!("{}: {problem}", row.subject.resource))
        });
        let problems: Vec<_> =
            unused.into_iter().chain(entries.outage.clone()).chain(of_watches).collect();
        format!(
            "{}\n",
            json!({"healthy": problems.is_empty(), "problems": problems, "watches": rows})
        )
    }
}

impl Entries {
    fn forget_old_endings(&mut self) {
        let ended = self.watches.values().filter_map(Entry::ended_at).count();
        let mut surplus = ended.saturating_sub(MOST_KEPT);
        self.watches.retain(|_, entry| {
            let Some(ended_at) = entry.ended_at() else { return true };
            if surplus > 0 {
                surplus -= 1;
                return false;
            }
            let since = self.outage_ended_at.map_or(ended_at, |at| at.max(ended_at));
            self.outage.is_some() || since.elapsed() < KEPT_FOR
        });
    }
}

impl Entry {
    fn ended_at(&self) -> Option<Instant> {
        match self.stage {
            Stage::Ended { at, .. } => Some(at),
            _ => None,
        }
    }

    fn row(&self) -> Row<'_> {
        let is_new = Instant::now() < self.new_until;
        let row = |state, problem| Row {
            subject: &self.subject,
            state,
            age_seconds: None,
            unproven: None,
            problem,
        };
        match &self.stage {
            Stage::Starting => row(Some(State::Syncing), (!is_new).then(|| "syncing".into())),
            Stage::PassedThrough => {
                row(None, Some("it is passed through, so its age is not known".into()))
            }
            Stage::Ended { cause, .. } => row(Some(State::Ended), Some(cause.clone())),
            Stage::Relayed(monitor) => {
                let health = monitor.health();
                let is_proven = health.unproven.is_none() && health.consumer_lag < TELLING_LAG;
                Row {
                    age_seconds: if is_proven {
                        health.age().map(|age| age.as_secs_f64())
                    } else {
                        None
                    },
                    unproven: health.unproven,
                    ..row(Some(health.state), problem(&health, is_new))
                }
            }
        }
    }
}

fn problem(health: &Health, is_new: bool) -> Option<String> {
    match health.state {
        State::Syncing if is_new && health.failures_in_a_row == 0 => None,
        _ if health.consumer_lag >= TELLING_LAG => {
            Some(format!("events have waited {}s for the client", health.consumer_lag.as_secs()))
        }
        State::Live if health.unproven.is_none() => None,
        State::Live => Some("its age cannot be proven".into()),
        _ => Some(health.to_string()),
    }
}

impl PageEntry {
    pub fn follow(&self, monitor: &Monitor) {
        self.enter(Stage::Relayed(monitor.clone()));
    }

    pub fn pass_through(&self) {
        self.enter(Stage::PassedThrough);
    }

    pub fn fail(&self, cause: impl Display) {
        self.enter(Stage::Ended { cause: cause.to_string(), at: Instant::now() });
    }

    fn enter(&self, stage: Stage) {
        if let Some(entry) = self.status_page.0.lock().watches.get_mut(&self.key) {
            entry.stage = stage;
        }
    }
}

impl Drop for PageEntry {
    fn drop(&mut self) {
        let watches = &mut self.status_page.0.lock().watches;
        let Some(entry) = watches.remove(&self.key) else { return };
        // A client may open its next watch before it leaves the last.
        let was_left = entry.ended_at().is_none();
        let is_replaced = watches.iter().any(|(key, other)| {
            let takes_over =
                was_left && *key > self.key || matches!(other.stage, Stage::PassedThrough);
            takes_over && other.subject == entry.subject
        });
        if !is_replaced && let Some(cause) = entry.row().problem {
            let stage = Stage::Ended { cause, at: Instant::now() };
            watches.insert(self.key, Entry { stage, ..entry });
        }
    }
}
