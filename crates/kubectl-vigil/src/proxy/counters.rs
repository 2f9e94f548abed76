//! The proxy's own metrics. Those of its watches come from the library.

use prometheus_client::{metrics::counter::Counter, registry::Registry};

use crate::admin::Admin;

#[derive(Default)]
pub struct Counters {
    pub requests: Counter,
    pub refused_connections: Counter,
    /// A watch ends with its first miss, and takes its own series with it.
    pub missed_events: Counter,
}

impl Counters {
    pub fn served_by(admin: &Admin) -> Self {
        let this = Self::default();
        let mut registry = Registry::with_prefix("kube_vigil_proxy");
        for (name, help, counter) in [
            ("requests", "Requests that bore the proxy's token", &this.requests),
            (
                "refused_connections",
                "Connections turned away for want of file descriptors",
                &this.refused_connections,
            ),
            (
                "missed_events",
                "Changes that the server withheld, as audits found",
                &this.missed_events,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        admin.serve_registry(registry);
        this
    }
}
