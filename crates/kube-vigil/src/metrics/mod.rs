//! Prometheus metrics for watches, reconcilers and elections.

mod names;
#[cfg(all(feature = "admin", target_os = "linux"))]
pub(crate) mod process;
mod reconcilers;
mod watches;

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};

use self::names::SeriesNames;
use crate::{
    Handling, Monitor, State,
    connect::tally::requests_so_far,
    lease::{Election, HeldLeases},
    reconcile::{Reconciler, Report, Stats},
};

/// A set of things to report on. Clones share the set. The values are read when it is rendered,
/// so the watches pay nothing for it.
///
/// It is a `Collector` of `prometheus-client` 0.26, so it can join a registry of yours:
/// `registry.register_collector(Box::new(metrics.clone()))`.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Metrics({:?}, ..)", _0.lock().monitors)]
pub struct Metrics(pub(crate) Arc<Mutex<Subjects>>);

#[derive(Clone, Default)]
pub(crate) struct Subjects {
    pub(crate) monitors: Vec<Monitor>,
    pub(crate) reconcilers: Vec<Arc<Mutex<Stats>>>,
    held_leases: Vec<HeldLeases>,
    /// Copies share the names, as each rendering works on a copy.
    watch_names: Arc<Mutex<SeriesNames<Monitor>>>,
    reconciler_names: Arc<Mutex<SeriesNames<Arc<Mutex<Stats>>>>>,
}

impl Metrics {
    /// The media type of what [`render`](Self::render) gives.
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reports on this watch until it is closed. One that gave up stays, so that alerts see it.
    pub fn add(&self, monitor: &Monitor) {
        self.current().monitors.push(monitor.clone());
    }

    /// Reports whether this candidate leads.
    pub fn add_election(&self, election: &Election) {
        self.0.lock().held_leases.push(election.held_leases.clone());
    }

    /// Reports whether this handler leads, if it runs [under a Lease](crate::HandlerBuilder::leader_elect).
    /// Its watches change with its [role](Handling::roles), and are added on their own.
    pub fn add_handling(&self, handling: &Handling) {
        self.0.lock().held_leases.push(handling.held_leases.clone());
    }

    /// The metrics as text for Prometheus. Those of watches start with `kube_vigil_`.
    pub fn render(&self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode(&mut text, &registry);
        text
    }

    pub(crate) fn add_report(&self, report: Report) {
        let mut subjects = self.current();
        for monitor in report.views.0.iter() {
            if !subjects.monitors.iter().any(|known| known.is(monitor)) {
                subjects.monitors.push(monitor.clone());
            }
        }
        // A reconciler that is started again takes its predecessor's place.
        subjects.reconcilers.retain(|figures| !figures.lock().has_stopped);
        subjects.reconcilers.extend(report.reconcilers);
        subjects.held_leases.push(report.held_leases);
    }

    pub(crate) fn current(&self) -> parking_lot::MutexGuard<'_, Subjects> {
        let mut subjects = self.0.lock();
        subjects.monitors.retain(|monitor| {
            let health = monitor.health();
            health.state != State::Ended || health.last_error.is_some()
        });
        subjects
    }
}

impl<K> Reconciler<K> {
    /// Reports on the reconciler, its caches and its Leases once it runs.
    pub fn metrics(mut self, metrics: &Metrics) -> Self {
        let metrics = metrics.clone();
        self.group.observers.push(Box::new(move |report| metrics.add_report(report)));
        self
    }
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        let Subjects { monitors, reconcilers, held_leases, watch_names, reconciler_names } =
            self.current().clone();
        let spread = monitors.iter().filter(|it| watches::is_told_by_namespace(it));
        let monitors: Vec<_> =
            monitors.iter().cloned().chain(spread.flat_map(Monitor::watches)).collect();
        let ids =
            watch_names.lock().assign(&monitors, Monitor::is, |monitor| monitor.id().to_owned());
        watches::encode(ids, &monitors, &mut page)?;
        let names = reconciler_names
            .lock()
            .assign(&reconcilers, Arc::ptr_eq, |figures| plain(&figures.lock().name));
        let figures: Vec<_> = reconcilers.iter().map(|figures| figures.lock().clone()).collect();
        reconcilers::encode(&names, &figures, &mut page)?;
        let mut held = BTreeMap::new();
        for (name, is_held) in held_leases.iter().flat_map(|held_leases| held_leases.lock().clone())
        {
            *held.entry(name).or_default() |= is_held;
        }
        reconcilers::encode_seats(&held, &mut page)?;
        let requests = requests_so_far().into_iter().map(|((host, method, status), count)| {
            let code = status.map_or("<error>".into(), |status| status.as_str().to_owned());
            (
                vec![("code", code), ("host", host), ("method", method.into())],
                Reading::Counter(count),
            )
        });
        page.add("rest_client_requests", "API requests of the whole process.", requests)
    }
}

/// The value of one series.
enum Reading {
    Counter(u64),
    Gauge(f64),
    Histogram { sum: f64, buckets: Vec<(f64, u64)> },
}

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    /// Writes one metric, unless it has no series.
    fn add(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (impl EncodeLabelSet, Reading)>,
    ) -> fmt::Result {
        let mut series = series.peekable();
        let kind = match series.peek() {
            Some((_, Reading::Counter(_))) => MetricType::Counter,
            Some((_, Reading::Gauge(_))) => MetricType::Gauge,
            Some((_, Reading::Histogram { .. })) => MetricType::Histogram,
            None => return Ok(()),
        };
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, reading) in series {
            let mut series = family.encode_family(&labels)?;
            match reading {
                Reading::Counter(count) => {
                    series.encode_counter::<NoLabelSet, _, u64>(&count, None)?
                }
                Reading::Gauge(value) if value.fract() == 0.0 => {
                    series.encode_gauge(&(value as i64))?
                }
                Reading::Gauge(value) => series.encode_gauge(&value)?,
                Reading::Histogram { sum, buckets } => {
                    let count = buckets.iter().map(|(_, count)| count).sum();
                    series.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
                }
            }
        }
        Ok(())
    }
}

/// A label's value that needs no escaping.
fn plain(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_")
}
