//! What there is to print.

use std::{borrow::Cow, sync::Arc, time::Instant};

use anstyle::AnsiColor;
use kube_vigil::{ApiKind, Event, Health, Object, ObjectId, Unproven, Verb};
use serde_json::Value;

use super::write_event;
use crate::args::Untyped;

/// An event about one object.
pub struct Change {
    pub kind: Arc<ApiKind>,
    pub verb: Verb,
    pub id: ObjectId,
    /// Nobody has the last body of an object that was deleted unseen.
    object: Option<Object<Untyped>>,
}

impl Change {
    /// None for events that are about no object.
    pub fn new(kind: &Arc<ApiKind>, event: Event<Untyped>) -> Option<Self> {
        let (verb, id, object) = (event.verb()?, event.id()?.clone(), event.object().cloned());
        Some(Self { kind: kind.clone(), verb, id, object })
    }

    /// An object that is nested too deeply to be decoded gives its name alone.
    pub fn value(&self) -> Value {
        let whole = self.object.as_ref().and_then(|object| object.view().ok());
        whole.unwrap_or_else(|| self.id.to_object(&self.kind))
    }

    pub fn json(&self) -> Cow<'_, [u8]> {
        match &self.object {
            Some(object) => object.json(),
            None => self.value().to_string().into_bytes().into(),
        }
    }
}

pub fn colour(verb: Verb) -> AnsiColor {
    match verb {
        Verb::Added => AnsiColor::Green,
        Verb::Modified => AnsiColor::Yellow,
        Verb::Deleted { .. } => AnsiColor::Red,
    }
}

/// An event about a whole watch, for `--status-events`.
#[derive(Clone)]
pub struct Status {
    pub kind: StatusKind,
    pub resource: String,
    pub reason: Option<String>,
    pub made_at: Instant,
    /// The age goes on growing while the status waits to be printed.
    as_of: Option<Instant>,
    unproven: Option<Unproven>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatusKind {
    Synced,
    Stale,
    Live,
}

impl Status {
    pub fn new(kind: StatusKind, resource: String, health: &Health) -> Self {
        let as_of = health.age().and_then(|age| Instant::now().checked_sub(age));
        Self { as_of, unproven: health.unproven, ..Self::bare(kind, resource) }
    }

    pub fn bare(kind: StatusKind, resource: String) -> Self {
        Self { kind, resource, reason: None, made_at: Instant::now(), as_of: None, unproven: None }
    }

    /// While later events wait, the health's age speaks of those too. The initial state is only
    /// known to be no older than the watch.
    pub fn synced(resource: String, health: &Health, started_at: Instant) -> Self {
        let mut status = Self::new(StatusKind::Synced, resource, health);
        if !health.consumer_lag.is_zero() {
            status.as_of = status.as_of.map(|as_of| as_of.min(started_at));
        }
        status
    }

    pub fn json(&self) -> String {
        // Rounded up, because it is an upper bound.
        let age =
            self.as_of.map(|as_of| as_of.elapsed().as_micros().div_ceil(1000) as f64 / 1000.0);
        let members = [
            ("resource", Some(Value::from(&*self.resource))),
            ("reason", self.reason.as_deref().map(Value::from)),
            ("ageSeconds", age.map(Value::from)),
            ("unproven", self.unproven.map(|why| why.to_string().into())),
        ];
        let members = members.map(|(key, value)| Some((key, value?.to_string())));
        let members = members.iter().flatten().map(|(key, value)| (*key, value.as_bytes()));
        let mut line = Vec::new();
        write_event(&mut line, self.kind.word(), &Vec::from_iter(members));
        String::from_utf8_lossy(line.trim_ascii_end()).into_owned()
    }
}

impl StatusKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Synced => "SYNCED",
            Self::Stale => "STALE",
            Self::Live => "LIVE",
        }
    }

    pub fn colour(self) -> AnsiColor {
        if self == Self::Stale { AnsiColor::BrightRed } else { AnsiColor::Cyan }
    }
}

/// As `kubectl -o name` has it, such as `deployment.apps/web`.
pub fn object_name(change: &Change) -> String {
    let (kind, name) = (change.kind.kind().to_lowercase(), change.id.name());
    match change.kind.group() {
        "" => format!("{kind}/{name}"),
        group => format!("{kind}.{group}/{name}"),
    }
}
