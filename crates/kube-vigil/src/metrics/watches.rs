//! The metrics of watches and their handlers.

use std::fmt;

use super::{Page, Reading, plain};
use crate::{Counters, Health, Monitor, State, engine::HandlerCounts};

const STATES: [State; 5] =
    [State::Syncing, State::Live, State::Reconnecting, State::Stale, State::Ended];

type Gauge = (&'static str, &'static str, fn(&Health) -> Option<f64>);
type Counter = (&'static str, &'static str, fn(&Counters) -> u64);

const GAUGES: [Gauge; 9] = [
    ("synced", "Whether the initial state is complete.", |h| Some(h.synced.into())),
    ("stale", "Whether the view is older than its limit, known to be wrong, or given up.", |h| {
        Some(matches!(h.state, State::Stale | State::Ended).into())
    }),
    ("age_seconds", "How old the view may be, at most.", |h| h.age().map(|age| age.as_secs_f64())),
    ("age_proven", "Whether the view has an age, and that is proven.", |h| {
        Some((h.age().is_some() && h.unproven.is_none()).into())
    }),
    ("silence_limit_seconds", "How old the view may be before it is stale.", |h| {
        Some(h.max_staleness.as_secs_f64())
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

type HandlerMetric = (&'static str, &'static str, fn(&HandlerCounts) -> Reading);

const HANDLER_METRICS: [HandlerMetric; 4] = [
    ("calls", "Calls of the handler that have ended.", |c| Reading::Counter(c.calls)),
    ("failures", "Calls that failed, panicked or timed out.", |c| Reading::Counter(c.failures)),
    ("failing", "Objects whose last call failed.", |c| Reading::Gauge(c.failing as f64)),
    ("backlog", "Events that are not done yet.", |c| Reading::Gauge(c.backlog as f64)),
];

/// Each of a query's several namespaces has its own series. The whole has only its handler's.
pub(super) fn is_told_by_namespace(monitor: &Monitor) -> bool {
    monitor.has_members() && monitor.state() != State::Ended
}

pub(super) fn encode(ids: Vec<String>, monitors: &[Monitor], page: &mut Page<'_>) -> fmt::Result {
    let row = |(id, monitor): (String, &Monitor)| {
        let (resource, namespace) = monitor.subject();
        let namespace = plain(namespace.unwrap_or_default());
        let labels =
            vec![("watch", id), ("resource", plain(resource)), ("watched_namespace", namespace)];
        (labels, monitor.clone())
    };
    let labelled: Vec<_> = ids.into_iter().zip(monitors).map(row).collect();
    let single = labelled.iter().filter(|(_, monitor)| !is_told_by_namespace(monitor));
    let rows: Vec<_> = single.map(|(labels, monitor)| (labels.clone(), monitor.health())).collect();

    let states = rows.iter().flat_map(|(labels, health)| {
        STATES.map(|state| {
            let labels = [&labels[..], &[("state", state.to_string())]].concat();
            (labels, Reading::Gauge((health.state == state).into()))
        })
    });
    page.add("kube_vigil_state", "1 for the state that the watch is in.", states)?;
    for (name, help, read) in GAUGES {
        let series = rows
            .iter()
            .filter_map(|(labels, health)| Some((labels.clone(), Reading::Gauge(read(health)?))));
        page.add(&format!("kube_vigil_{name}"), help, series)?;
    }
    for (name, help, read) in COUNTERS {
        let series = rows
            .iter()
            .map(|(labels, health)| (labels.clone(), Reading::Counter(read(&health.counters))));
        page.add(&format!("kube_vigil_{name}"), help, series)?;
    }
    for (name, help, read) in HANDLER_METRICS {
        let series = labelled
            .iter()
            .filter_map(|(labels, it)| Some((labels.clone(), read(&it.handler_counts()?))));
        page.add(&format!("kube_vigil_handler_{name}"), help, series)?;
    }
    Ok(())
}
