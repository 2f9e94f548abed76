//! `wait --logs`: follows the logs of each pod or workload that the wait comes across.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, TryFutureExt, stream};
use kube_vigil::{ApiKind, Client, Logs};
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{exit::Outcome, logs::Printer, terminal};

/// Pods that have served for long would otherwise print all of their past.
const SERVER_TAIL: u32 = 10;
/// How long the last lines may take, once the wait is over.
const LAST_LINES: Duration = Duration::from_secs(60);

pub struct Followers {
    client: Client,
    followed: HashSet<(ApiKind, String, String)>,
    requests: mpsc::UnboundedSender<Logs>,
    wrap_up: CancellationToken,
    printing: JoinHandle<Outcome>,
}

impl Followers {
    pub fn start(client: Client, to_stderr: bool) -> Self {
        let (requests, mut receiver) = mpsc::unbounded_channel::<Logs>();
        let lines = stream::poll_fn(move |cx| receiver.poll_recv(cx))
            .flat_map_unordered(None, |logs| logs.into_future().try_flatten_stream())
            .boxed();
        // A log that cannot be read must not decide the wait.
        let printer =
            Printer { has_prefix: true, to_stderr, ignores_errors: true, ends_lines: true };
        let printing = tokio::spawn(printer.print(lines));
        let (followed, wrap_up) = Default::default();
        Self { client, followed, requests, wrap_up, printing }
    }

    pub fn follow(&mut self, api_version: &str, kind: &str, namespace: Option<&str>, name: &str) {
        let runs_to_its_end = match (api_version, kind) {
            ("v1", "Pod") | ("batch/v1", "Job") => true,
            ("apps/v1", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet") => false,
            _ => return,
        };
        let kind = ApiKind::namespaced(api_version, kind, &format!("{}s", kind.to_lowercase()));
        let namespace = namespace.unwrap_or_default();
        if self.followed.insert((kind.clone(), namespace.into(), name.into())) {
            let logs = self.client.dynamic(kind).in_namespace(namespace).named(name).logs();
            let logs = if runs_to_its_end { logs } else { logs.tail(SERVER_TAIL) };
            let logs =
                logs.all_containers().follow().finish_on(self.wrap_up.clone().cancelled_owned());
            let _ = self.requests.send(logs);
        }
    }

    /// Prints all that the containers have written so far.
    pub async fn finish(self) {
        self.wrap_up.cancel();
        drop(self.requests);
        if timeout(LAST_LINES, self.printing).await.is_err() {
            terminal::say_last(
                "warning",
                "the last lines of the logs did not come within a minute",
            );
        }
    }
}
