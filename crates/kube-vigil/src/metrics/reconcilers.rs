//! The metrics of reconcilers and Leases, under the names that controller-runtime gives them.

use std::{collections::BTreeMap, fmt};

use super::{Page, Reading};
use crate::reconcile::{Histogram, Stats};

type Metric = (&'static str, &'static str, fn(&Stats) -> Reading);

const CONTROLLER: [Metric; 7] = [
    ("reconcile_errors", "Calls that failed.", |f| Reading::Counter(f.errors)),
    ("terminal_reconcile_errors", "Calls that failed for good.", |f| {
        Reading::Counter(f.terminal_errors)
    }),
    ("reconcile_panics", "Calls that panicked.", |f| Reading::Counter(f.panics)),
    ("reconcile_timeouts", "Calls that timed out.", |f| Reading::Counter(f.timeouts)),
    ("reconcile_time_seconds", "How long calls took.", |f| histogram(&f.calls)),
    ("active_workers", "Calls that are running.", |f| Reading::Gauge(f.running_since.len() as f64)),
    ("max_concurrent_reconciles", "Calls that may run at once.", |f| {
        Reading::Gauge(f.concurrency as f64)
    }),
];

const QUEUE: [Metric; 7] = [
    ("depth", "Objects that are due for a call.", |f| Reading::Gauge(f.depth as f64)),
    ("adds", "Times that a call was asked for.", |f| Reading::Counter(f.adds)),
    ("retries", "Calls that another was to follow after a delay.", |f| {
        Reading::Counter(f.errors - f.terminal_errors + f.requeues)
    }),
    ("queue_duration_seconds", "How long objects were due before their call.", |f| {
        histogram(&f.waits)
    }),
    ("work_duration_seconds", "How long calls took.", |f| histogram(&f.calls)),
    ("unfinished_work_seconds", "The running calls' ages, added up.", |f| {
        Reading::Gauge(ages(f).fold(0.0, |sum, age| sum + age))
    }),
    ("longest_running_processor_seconds", "The age of the oldest running call.", |f| {
        Reading::Gauge(ages(f).fold(0.0, f64::max))
    }),
];

pub(super) fn encode(names: &[String], reconcilers: &[Stats], page: &mut Page<'_>) -> fmt::Result {
    let each = || names.iter().map(String::as_str).zip(reconcilers);

    let results = each().flat_map(|(name, figures)| {
        let counts = [
            ("success", figures.successes),
            ("error", figures.errors),
            ("requeue_after", figures.requeues),
        ];
        counts.map(|(result, count)| {
            (vec![("controller", name), ("result", result)], Reading::Counter(count))
        })
    });
    page.add("controller_runtime_reconcile", "Calls that have ended.", results)?;
    for (metric, help, read) in CONTROLLER {
        let series = each().map(|(name, figures)| (vec![("controller", name)], read(figures)));
        page.add(&format!("controller_runtime_{metric}"), help, series)?;
    }
    for (metric, help, read) in QUEUE {
        let series = each()
            .map(|(name, figures)| (vec![("controller", name), ("name", name)], read(figures)));
        page.add(&format!("workqueue_{metric}"), help, series)?;
    }
    let left =
        each().map(|(name, it)| (vec![("controller", name)], Reading::Counter(it.left_selector)));
    page.add(
        "kube_vigil_reconcile_left_selector",
        "Objects that left the selector with the finalizer on them, and got no cleanup.",
        left,
    )?;
    let failing =
        each().map(|(name, it)| (vec![("controller", name)], Reading::Gauge(it.failing as f64)));
    page.add("kube_vigil_reconcile_failing", "Objects whose last call failed.", failing)
}

pub(super) fn encode_seats(
    held_leases: &BTreeMap<String, bool>,
    page: &mut Page<'_>,
) -> fmt::Result {
    let series = held_leases
        .iter()
        .map(|(name, is_held)| (vec![("name", &**name)], Reading::Gauge((*is_held).into())));
    page.add("leader_election_master_status", "Whether we hold the Lease.", series)
}

fn ages(figures: &Stats) -> impl Iterator<Item = f64> {
    figures.running_since.values().map(|since| since.elapsed().as_secs_f64())
}

fn histogram(histogram: &Histogram) -> Reading {
    let buckets = Histogram::BOUNDS.into_iter().zip(histogram.counts).collect();
    Reading::Histogram { sum: histogram.seconds, buckets }
}
