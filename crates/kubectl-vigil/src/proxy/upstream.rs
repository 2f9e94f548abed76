//! The API server as all requests share it, and what the probes and stderr say about it.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Uri};
use kube_vigil::{Client, Error, ErrorKind, Monitor, Notice};
use tokio::time::{sleep, timeout};

use super::{counters::Counters, descriptors, parking::Parking, status_page::StatusPage};
use crate::{admin::Admin, terminal};

const FIRST_REQUEST: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_DEADLINE: Duration = Duration::from_secs(15);

pub struct Settings {
    pub max_staleness: Option<Duration>,
    pub give_up_after: Duration,
    pub audit_interval: Option<Duration>,
}

pub struct Upstream {
    pub client: Client,
    pub admin: Admin,
    pub counters: Counters,
    pub status_page: Arc<StatusPage>,
    pub parking: Arc<Parking>,
    pub settings: Settings,
    /// A fault has been told, and its end has not.
    is_troubled: AtomicBool,
    is_probed: AtomicBool,
    has_run_out_of_descriptors: AtomicBool,
}

impl Upstream {
    pub fn new(client: Client, admin: Admin, settings: Settings) -> Self {
        Self {
            counters: Counters::served_by(&admin),
            status_page: Arc::default(),
            client,
            admin,
            parking: Arc::default(),
            settings,
            is_troubled: false.into(),
            is_probed: false.into(),
            has_run_out_of_descriptors: false.into(),
        }
    }

    /// Renders the status page whenever it is called.
    pub fn status_renderer(self: &Arc<Self>) -> impl Fn() -> String + use<> {
        let this = Arc::clone(self);
        move || this.status_page.render(this.counters.requests.get())
    }

    /// A program that goes around the proxy works as well as before, so nothing else would show it.
    pub async fn tell_if_unused(self: Arc<Self>) {
        sleep(FIRST_REQUEST).await;
        if self.counters.requests.get() == 0 {
            terminal::say(format_args!(
                "proxy: no request has come in {FIRST_REQUEST:?}; a program that loads the \
                 in-cluster settings goes around the proxy unless it has --write-service-account"
            ));
        }
    }

    /// Tells of a watch's faults until it ends. One that hits many watches is told once.
    pub fn follow(self: &Arc<Self>, monitor: &Monitor, resource: String) {
        let (this, mut notices) = (Arc::clone(self), monitor.notices());
        tokio::spawn(async move {
            while let Some(notice) = notices.next().await {
                match notice {
                    Notice::NetworkError { error, .. } => {
                        this.tell_of_descriptors(&error);
                        this.tell_trouble(&error);
                    }
                    Notice::Connected { .. } => this.tell_recovery(),
                    Notice::Audited { misses: misses @ 1.., .. } => {
                        this.counters.missed_events.inc_by(misses as u64);
                        terminal::say(format_args!("proxy: {resource}: {notice}"));
                    }
                    Notice::RolledBack { .. } | Notice::Stale { .. } | Notice::Live { .. } => {
                        terminal::say(format_args!("proxy: {resource}: {notice}"));
                    }
                    _ => {}
                }
            }
        });
    }

    /// A client was given this error. If it is an outage, we are unready until the server answers:
    /// with no watch left open, nothing else would say so.
    pub fn failed(self: &Arc<Self>, error: &Error) {
        match (error.status(), error.kind()) {
            (Some(status), _) if status.code >= 500 && status.reason.is_empty() => {
                self.suspect(error)
            }
            (Some(_), _) | (_, ErrorKind::InvalidInput | ErrorKind::VersionExpired) => {}
            (None, _) => {
                self.tell_of_descriptors(error);
                self.declare_outage(error);
                self.suspect(error);
            }
        }
    }

    /// A client was told of trouble that may be one aggregated API's alone. The server is asked.
    pub fn suspect(self: &Arc<Self>, cause: impl Display) {
        if !self.is_probed.swap(true, Relaxed) {
            tokio::spawn(Arc::clone(self).probe(cause.to_string()));
        }
    }

    async fn probe(self: Arc<Self>, cause: String) {
        if !self.is_answering().await {
            self.declare_outage(&cause);
            sleep(PROBE_INTERVAL).await;
            while !self.is_answering().await {
                sleep(PROBE_INTERVAL).await;
            }
        }
        self.is_probed.store(false, Relaxed);
        self.admin.set_ready();
        self.status_page.end_outage();
        self.tell_recovery();
    }

    async fn is_answering(&self) -> bool {
        let mut request = Request::new(Bytes::new());
        *request.uri_mut() = Uri::from_static("/version");
        let answer = timeout(PROBE_DEADLINE, self.client.transport().send(request)).await;
        matches!(answer, Ok(Ok(response)) if !response.status().is_server_error())
    }

    fn declare_outage(&self, cause: &impl Display) {
        self.tell_trouble(cause);
        self.admin.set_unready(cause);
        self.status_page.begin_outage(cause);
    }

    fn tell_trouble(&self, error: &impl Display) {
        if !self.is_troubled.swap(true, Relaxed) {
            terminal::say(format_args!("proxy: {error}"));
        }
    }

    /// It can begin during an outage that has been told already, and then outlast it.
    fn tell_of_descriptors(&self, error: &Error) {
        if descriptors::ran_out(error) && !self.has_run_out_of_descriptors.swap(true, Relaxed) {
            terminal::say(
                "proxy: no file descriptor is left to reach the API server; raise the hard limit (ulimit -Hn)",
            );
        }
    }

    fn tell_recovery(&self) {
        if self.is_troubled.swap(false, Relaxed) {
            terminal::say("proxy: reconnected");
        }
    }
}
