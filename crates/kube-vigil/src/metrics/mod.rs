//! Prometheus metrics for watches.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};

use crate::{Counters, Health, Monitor, State, engine::HandlerCounts};

type Gauge = (&'static str, &'static str, fn(&Health) -> Option<f64>);
type Counter = (&'static str, &'static str, fn(&Counters) -> u64);

const GAUGES: [Gauge; 10] = [
    ("synced", "Whether the initial state is complete.", |h| Some(h.synced.into())),
    ("stale", "Whether the view is older than its limit, known to be wrong, or given up.", |h| {
        Some(matches!(h.state, State::Stale | State::Ended).into())
    }),
    ("age_seconds", "How old the view may be, at most.", |h| h.age().map(|age| age.as_secs_f64())),
    ("age_proven", "Whether the view has an age, and that is proven.", |h| {
        Some((h.age().is_some() && h.unproven.is_none()).into())
    }),
    ("confirmed_age_seconds", "The same as age_seconds.", |h| h.age().map(|age| age.as_secs_f64())),
    ("silence_limit_seconds", "How old the view may be before it is stale.", |h| {
        Some(h.silence_limit.as_secs_f64())
    }),
    ("consumer_lag_seconds", "How long the oldest event not taken has waited.", |h| {
        Some(h.consumer_lag.as_secs_f64())
    }),
    ("audit_interval_seconds", "The audit interval in force.", |h| {
        h.audit_interval.map(|every| every.as_secs_f64())
    }),
    ("objects", "Objects in the view.", |h| Some(h.objects as f64)),
    ("failures_in_a_row", "Failures since the watch was last healthy.", |h| {
        Some(h.failures_in_a_row.into())
    }),
];

const COUNTERS: [Counter; 9] = [
    ("events", "Objects added, modified or deleted.", |c| c.events),
    ("requests", "API requests.", |c| c.requests),
    ("lists", "Whole lists, the first included.", |c| c.lists),
    ("bookmarks", "Bookmarks received.", |c| c.bookmarks),
    ("errors", "Faults.", |c| c.errors),
    ("reconnects", "Retries after a fault.", |c| c.reconnects),
    ("audits", "Audits that finished.", |c| c.audits),
    ("cache_misses", "Objects that an audit had to repair.", |c| c.cache_misses),
    ("rollbacks", "Times that the server's version went backwards.", |c| c.rollbacks),
];

type HandlerMetric = (&'static str, &'static str, MetricType, fn(&HandlerCounts) -> u64);

const HANDLER_METRICS: [HandlerMetric; 4] = [
    ("calls", "Calls of the handler that have ended.", MetricType::Counter, |c| c.calls),
    ("failures", "Calls that failed, panicked or timed out.", MetricType::Counter, |c| c.failures),
    ("failing", "Objects whose last call failed.", MetricType::Gauge, |c| c.failing as u64),
    ("backlog", "Events that are not done yet.", MetricType::Gauge, |c| c.backlog as u64),
];

/// A set of watches to report on. Clones share the set. The values are read when it is rendered,
/// so the watches pay nothing for it.
#[derive(Clone, Debug, Default)]
pub struct Metrics(Arc<Mutex<Vec<Monitor>>>);

impl Metrics {
    /// The media type of what [`render`](Self::render) gives.
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reports on this watch until it is closed. One that gave up stays, so that alerts see it.
    pub fn add(&self, monitor: &Monitor) {
        self.current().push(monitor.clone());
    }

    /// The metrics as text for Prometheus. Their names start with `kube_vigil_`.
    pub fn render(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(Sample::of(&self.current())));
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode(&mut text, &registry);
        text
    }

    fn current(&self) -> parking_lot::MutexGuard<'_, Vec<Monitor>> {
        let mut monitors = self.0.lock();
        monitors.retain(|monitor| {
            let health = monitor.health();
            health.state != State::Ended || health.last_error.is_some()
        });
        monitors
    }
}

#[derive(Debug)]
struct Sample(Vec<(Vec<(&'static str, String)>, Health, Option<HandlerCounts>)>);

impl Sample {
    fn of(monitors: &[Monitor]) -> Self {
        let mut copies = std::collections::HashMap::new();
        let rows = monitors.iter().map(|monitor| {
            // Watches of one query share an id, and their series must differ.
            let copy = copies.entry(monitor.id()).and_modify(|copy| *copy += 1).or_insert(1);
            let id = if *copy == 1 {
                monitor.id().to_owned()
            } else {
                format!("{}-{copy}", monitor.id())
            };
            let (resource, namespace) = monitor.subject();
            let plain = |text: &str| {
                text.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_")
            };
            let labels = vec![
                ("watch", id),
                ("resource", plain(resource)),
                ("watched_namespace", plain(namespace.unwrap_or_default())),
            ];
            (labels, monitor.health(), monitor.handler_counts())
        });
        Self(rows.collect())
    }
}

impl Collector for Sample {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "1 for the state that the watch is in.";
        let mut family =
            encoder.encode_descriptor("kube_vigil_state", help, None, MetricType::Gauge)?;
        for (labels, health, _) in &self.0 {
            for state in
                [State::Syncing, State::Live, State::Reconnecting, State::Stale, State::Ended]
            {
                let labels = [&labels[..], &[("state", state.to_string())]].concat();
                family.encode_family(&labels)?.encode_gauge(&i64::from(health.state == state))?;
            }
        }
        for (name, help, read) in GAUGES {
            let name = format!("kube_vigil_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
            for (labels, health, _) in &self.0 {
                match read(health) {
                    Some(value) if value.fract() == 0.0 => {
                        family.encode_family(labels)?.encode_gauge(&(value as i64))?
                    }
                    Some(value) => family.encode_family(labels)?.encode_gauge(&value)?,
                    None => {}
                }
            }
        }
        for (name, help, read) in COUNTERS {
            let name = format!("kube_vigil_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
            for (labels, health, _) in &self.0 {
                family
                    .encode_family(labels)?
                    .encode_counter::<[(&str, &str); 0], _, u64>(&read(&health.counters), None)?;
            }
        }
        let handlers =
            || self.0.iter().filter_map(|(labels, _, counts)| Some((labels, (*counts)?)));
        for (name, help, kind, read) in
            HANDLER_METRICS.into_iter().filter(|_| handlers().count() > 0)
        {
            let name = format!("kube_vigil_handler_{name}");
            let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
            for (labels, counts) in handlers() {
                let (mut series, value) = (family.encode_family(labels)?, read(&counts));
                match kind {
                    MetricType::Counter => {
                        series.encode_counter::<[(&str, &str); 0], _, u64>(&value, None)?
                    }
                    _ => series.encode_gauge(&value)?,
                }
            }
        }
        Ok(())
    }
}
