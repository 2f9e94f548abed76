//! Serves `/readyz`, `/livez` and `/metrics` over plain HTTP.
//!
//! ```no_run
//! # use kube_vigil::{Cache, admin::Admin, reconcile::{self, Next}};
//! # async fn example(sites: Cache<serde_json::Value>) -> kube_vigil::Result<()> {
//! let admin = Admin::new();
//! admin.listen(([0, 0, 0, 0], 9090).into()).await?;
//! let reconciler = sites.reconcile(|_, _| async { Ok(Next::done()) });
//! reconciler.admin(&admin).run_until(reconcile::stop_signal()).await
//! # }
//! ```

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use prometheus_client::{encoding::text, registry::Registry};
use tokio::{net::TcpListener, task::JoinSet, time::timeout};

use crate::{Error, ErrorKind, Monitor, Result, State, metrics::Metrics, reconcile::Reconciler};

const CONNECTION_LIMIT: usize = 64;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(15);
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";

/// The watches that the probes and the metrics speak for. Clones share them.
///
/// `/readyz` fails while a view is not current, and says which. Of several namespaces, one that is
/// current is enough. `/livez` fails only if a watch's
/// own task is wedged, since a restart does not mend an outage.
#[derive(Clone, derive_more::Debug)]
#[debug("Admin {{ .. }}")]
pub struct Admin(Arc<Mutex<Subjects>>);

#[derive(Default)]
struct Subjects {
    /// With the time until which each may be catching up without failing a probe.
    monitors: BTreeMap<u64, (Monitor, Instant)>,
    next_key: u64,
    unready: Option<String>,
    /// Reconcilers with their watches, and elections.
    metrics: Metrics,
    registries: Vec<Arc<Registry>>,
    status: Option<JsonPage>,
}

/// Renders a page anew for each request.
type JsonPage = Arc<dyn Fn() -> String + Send + Sync>;

/// A status, a content type and a body.
type Answer = (StatusCode, &'static str, String);

/// Keeps a watch in the probes and the metrics until it is dropped.
#[must_use]
#[derive(Debug)]
pub struct Tracked(Admin, u64);

impl Drop for Tracked {
    fn drop(&mut self) {
        self.0.0.lock().monitors.remove(&self.1);
    }
}

impl Default for Admin {
    fn default() -> Self {
        Self::new()
    }
}

impl Admin {
    /// It is unready until a [reconciler](Reconciler::admin) runs, or [`set_ready`](Self::set_ready)
    /// is called.
    pub fn new() -> Self {
        let admin = Self(Arc::default());
        admin.set_unready("starting");
        admin
    }

    /// Serves for as long as the runtime lives. Gives the address, whose port the system chooses
    /// if it was 0.
    pub async fn listen(&self, address: SocketAddr) -> Result<SocketAddr> {
        let admin = self.clone();
        listen(address, move |path| admin.clone().answer(path)).await
    }

    /// Reports on this watch.
    pub fn track(&self, monitor: Monitor) -> Tracked {
        self.track_with_grace(monitor, Duration::ZERO)
    }

    /// Like [`track`](Self::track), but the watch has this long to sync before it fails a probe.
    pub fn track_with_grace(&self, monitor: Monitor, grace: Duration) -> Tracked {
        let mut subjects = self.0.lock();
        subjects.next_key += 1;
        let key = subjects.next_key;
        subjects.monitors.insert(key, (monitor, Instant::now() + grace));
        Tracked(self.clone(), key)
    }

    /// What it reports on beside the tracked watches. A watch that is added here counts in the
    /// probes too.
    pub fn metrics(&self) -> Metrics {
        self.0.lock().metrics.clone()
    }

    /// Serves a registry of `prometheus-client` 0.26 after our own metrics.
    pub fn serve_registry(&self, registry: Registry) {
        self.0.lock().registries.push(registry.into());
    }

    /// Serves the JSON that `page` renders at `/status`.
    pub fn serve_status(&self, page: impl Fn() -> String + Send + Sync + 'static) {
        self.0.lock().status = Some(Arc::new(page));
    }

    /// From now on the tracked watches decide readiness. With none, the answer is yes.
    pub fn set_ready(&self) {
        self.0.lock().unready = None;
    }

    /// Fails `/readyz` with this reason, whatever the watches say.
    pub fn set_unready(&self, reason: impl ToString) {
        self.0.lock().unready = Some(reason.to_string());
    }

    fn monitors(&self) -> Vec<Monitor> {
        let mut monitors = self.metrics().current().monitors.clone();
        monitors.extend(self.0.lock().monitors.values().map(|(monitor, _)| monitor.clone()));
        monitors
    }

    fn reasons_unready(&self) -> Vec<String> {
        let mut reasons = Vec::from_iter(self.0.lock().unready.clone());
        let added = self.metrics().current().clone();
        for figures in added.reconcilers.iter().map(|figures| figures.lock()) {
            if figures.has_stopped {
                reasons.push(format!("{}: stopping", figures.name));
            }
        }
        let tracked: Vec<_> = self.0.lock().monitors.values().cloned().collect();
        let tracked = tracked.into_iter().map(|(monitor, until)| (monitor, Instant::now() < until));
        for (monitor, is_new) in tracked.chain(added.monitors.into_iter().map(|it| (it, false))) {
            let health = monitor.at_best().health();
            let is_spared = is_new && health.state == State::Syncing;
            if !is_spared && !matches!(health.state, State::Live | State::Reconnecting) {
                reasons.push(format!("{}: {health}", label(&monitor)));
            }
        }
        reasons
    }

    async fn reasons_wedged(&self) -> Vec<String> {
        let checks = self.monitors().into_iter().map(|monitor| async move {
            let wedged = !monitor.is_responsive().await;
            wedged.then(|| format!("{}: the watcher does not respond", label(&monitor)))
        });
        join_all(checks).await.into_iter().flatten().collect()
    }

    fn render(&self) -> String {
        // A proxy that cannot reach the server has no watch left to speak for it.
        let mut page = format!(
            "# HELP kube_vigil_ready Whether /readyz passes.\n# TYPE kube_vigil_ready gauge\n\
             kube_vigil_ready {}\n",
            u8::from(self.reasons_unready().is_empty()),
        );
        let mut subjects = self.metrics().current().clone();
        subjects.monitors = self.monitors();
        let mut ours = Registry::default();
        ours.register_collector(Box::new(Metrics(Arc::new(subjects.into()))));
        let (registries, mut theirs) = (self.0.lock().registries.clone(), String::new());
        // Writing to a string cannot fail.
        let _ = text::encode_registry(&mut page, &ours);
        for registry in registries {
            let _ = text::encode_registry(&mut theirs, &registry);
        }
        // A metric that came twice would spoil the page.
        #[cfg(target_os = "linux")]
        if !theirs.contains("# TYPE process_") {
            let _ = text::encode_registry(&mut page, &crate::metrics::process::registry());
        }
        page += &theirs;
        let _ = text::encode_eof(&mut page);
        page
    }

    async fn answer(self, path: String) -> Answer {
        let status = self.0.lock().status.clone();
        match (path.as_str(), status) {
            ("/readyz", _) => verdict(self.reasons_unready()),
            ("/livez", _) => verdict(self.reasons_wedged().await),
            ("/metrics", _) => (StatusCode::OK, Metrics::CONTENT_TYPE, self.render()),
            ("/status", Some(page)) => (StatusCode::OK, JSON, page()),
            _ => (StatusCode::NOT_FOUND, TEXT, "try /readyz, /livez or /metrics\n".into()),
        }
    }
}

impl<K> Reconciler<K> {
    /// Has `admin` speak for the reconciler, its caches and its Leases once it runs. A standby is
    /// ready as long as its caches are current.
    pub fn admin(self, admin: &Admin) -> Self {
        let (mut reconciler, admin) = (self.metrics(&admin.metrics()), admin.clone());
        reconciler.group.observers.push(Box::new(move |_| admin.set_ready()));
        reconciler
    }
}

fn label(monitor: &Monitor) -> String {
    format!("{} (watch {})", monitor.subject().0, monitor.id())
}

fn verdict(reasons: Vec<String>) -> Answer {
    if reasons.is_empty() {
        return (StatusCode::OK, TEXT, "ok\n".into());
    }
    let lines = reasons.iter().map(|reason| escape(reason) + "\n");
    (StatusCode::SERVICE_UNAVAILABLE, TEXT, lines.collect())
}

/// Servers choose part of a reason, and it ends up in terminals.
fn escape(reason: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    reason.chars().map(escape).collect()
}

/// Like [`Admin::listen`], but it serves only the JSON that `page` renders, at this path.
pub async fn serve_json(
    address: SocketAddr,
    path: String,
    page: impl Fn() -> String + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let page = Arc::new(page);
    let answer = move |asked: String| {
        ready(if asked == path {
            (StatusCode::OK, JSON, page())
        } else {
            (StatusCode::NOT_FOUND, TEXT, "no such page\n".into())
        })
    };
    listen(address, answer).await
}

async fn listen<F: Future<Output = Answer> + Send + 'static>(
    address: SocketAddr,
    answer: impl Fn(String) -> F + Clone + Send + 'static,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Error::caused_by(ErrorKind::Network, format!("cannot listen on {address}"), &error)
    })?;
    let address = listener.local_addr().unwrap_or(address);
    tokio::spawn(accept(listener, answer));
    Ok(address)
}

async fn respond(
    method: Method,
    answer: impl Future<Output = Answer>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, content_type, body) = match method {
        Method::GET | Method::HEAD => answer.await,
        _ => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let content_type = header::HeaderValue::from_static(content_type);
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    Ok(response)
}

/// `answer` is given the path of each request.
async fn accept<F: Future<Output = Answer> + Send + 'static>(
    listener: TcpListener,
    answer: impl Fn(String) -> F + Clone + Send + 'static,
) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= CONNECTION_LIMIT {
            // Idle clients must not lock the kubelet's probes out.
            connections.shutdown().await;
        }
        let answer = answer.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            respond(request.method().clone(), answer(request.uri().path().to_owned()))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .keep_alive(false)
            .serve_connection(TokioIo::new(socket), service);
        connections.spawn(timeout(CONNECTION_LIFETIME, connection));
    }
}
