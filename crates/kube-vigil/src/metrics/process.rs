//! The metrics of the process, under the names that Prometheus' own clients give them.

use prometheus_client::{
    metrics::{counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

/// Their values right now.
pub(crate) fn registry() -> Registry {
    let (mut registry, process) =
        (Registry::with_prefix("process"), metrics_process::collector::collect());
    if let Some(seconds) = process.cpu_seconds_total {
        registry.register("cpu_seconds", "User and system CPU time", ConstCounter::new(seconds));
    }
    for (name, help, value) in [
        ("resident_memory_bytes", "Resident memory", process.resident_memory_bytes),
        ("virtual_memory_bytes", "Virtual memory", process.virtual_memory_bytes),
        ("open_fds", "Open file descriptors", process.open_fds),
        ("max_fds", "The limit on open file descriptors", process.max_fds),
        ("start_time_seconds", "When it started, in Unix time", process.start_time_seconds),
    ] {
        if let Some(value) = value.and_then(|value| i64::try_from(value).ok()) {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
    registry
}
