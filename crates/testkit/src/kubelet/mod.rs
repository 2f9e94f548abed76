//! A stand-in for the scheduler and the kubelet of one namespace, on loopback.

mod logs;
mod status;

use crate::{Admin, ControlPlane, Proxy, background, path};
use logs::{Fault, Logs};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Gives each pod a node, a status and a log. The real API server fetches the logs from it.
///
/// A container's image says what it does:
///
/// | Image | Does |
/// |---|---|
/// | `missing` | Cannot be pulled. |
/// | `huge` | Fits no node. |
/// | `crash` | Prints a line and exits with 3, again and again. |
/// | `exit-N` | Prints a line and exits with N after a moment. |
/// | `unready` | Runs, and never becomes ready. |
/// | any other | Runs, and is ready after a moment. |
pub struct Kubelet {
    shared: Arc<Shared>,
    _proxy: Proxy,
    _stop: DropGuard,
}

struct Shared {
    admin: Admin,
    namespace: String,
    logs: Arc<Logs>,
    /// By pod: how often it was restarted, and its exit code once a test has ended it.
    orders: Mutex<HashMap<String, (u32, Option<i32>)>>,
}

impl Kubelet {
    /// Its node is named like the namespace, and has that name as the label `node`.
    pub async fn start(plane: &ControlPlane, namespace: &str) -> Self {
        let (proxy, admin, logs) = (Proxy::http1(plane), plane.admin(), Arc::<Logs>::default());
        let served = logs.clone();
        proxy.script(move |call| std::future::ready(served.serve(&call)));
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": proxy.addr().port()}},
        });
        let metadata = json!({"name": namespace, "labels": {"node": namespace}});
        admin.create("/api/v1/nodes", &json!({"metadata": metadata, "status": status})).await;
        admin.patch("/api/v1/nodes", namespace, &json!({"spec": {"taints": null}})).await;

        let shared =
            Arc::new(Shared { admin, namespace: namespace.into(), logs, orders: Mutex::default() });
        let stop = CancellationToken::new();
        background::spawn(stop.clone().run_until_cancelled_owned(shared.clone().run()));
        Self { shared, _proxy: proxy, _stop: stop.drop_guard() }
    }

    /// Adds to the log of the pod's present run, at the same time as the last line unless `later`.
    pub fn print(&self, pod: &str, text: &str, later: Duration) {
        self.shared.logs.append(pod, text, later);
    }

    /// The lines so far can no longer be had, but by a stream that is open.
    pub fn rotate(&self, pod: &str) {
        self.shared.logs.rotate(pod);
    }

    /// The container stops, and starts again with a new log. The pod's status follows a moment later.
    pub fn restart(&self, pod: &str) {
        self.shared.logs.restart(pod);
        self.shared.orders.lock().entry(pod.into()).or_default().0 += 1;
    }

    /// The container ends for good.
    pub fn exit(&self, pod: &str, code: i32) {
        self.shared.logs.stop(pod);
        self.shared.orders.lock().entry(pod.into()).or_default().1 = Some(code);
    }

    /// The open log streams send half of their next line, and then end as if all were well.
    pub fn cut_streams(&self) {
        self.shared.logs.inject(Fault::Cut);
    }

    /// The open log streams stay open and send nothing more.
    pub fn stall_streams(&self) {
        self.shared.logs.inject(Fault::Stall);
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        let (pods, mut seen_at) = (path("pods", &self.namespace), HashMap::new());
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let Ok(list) = self.admin.send("GET", &pods, None).await else { continue };
            for pod in list.body["items"].as_array().into_iter().flatten() {
                let age = seen_at
                    .entry(pod["metadata"]["uid"].to_string())
                    .or_insert_with(Instant::now)
                    .elapsed();
                self.tend(&pods, pod, age).await;
            }
        }
    }

    /// A request that loses to a controller's is made again in the next round.
    async fn tend(&self, pods: &str, pod: &Value, age: Duration) {
        let name = pod["metadata"]["name"].as_str().expect("a pod has a name");
        let (url, uid) = (format!("{pods}/{name}"), &pod["metadata"]["uid"]);
        let (restarts, exit_code) = self.orders.lock().get(name).copied().unwrap_or_default();
        let (method, url, body) = if pod["metadata"]["deletionTimestamp"].is_string() {
            self.logs.stop(name);
            ("DELETE", url, json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}))
        } else if pod["spec"]["nodeName"].is_null() && !status::fits_no_node(pod) {
            (
                "POST",
                url + "/binding",
                json!({"metadata": {"name": name}, "target": {"name": self.namespace}}),
            )
        } else {
            let status = status::of(pod, age, restarts, exit_code);
            self.logs.follow_status(name, uid, &status);
            if holds(&pod["status"], &status) {
                return;
            }
            let mut pod = pod.clone();
            pod["status"]
                .as_object_mut()
                .expect("a pod has a status")
                .extend(status.as_object().cloned().into_iter().flatten());
            ("PUT", url + "/status", pod)
        };
        let _ = self.admin.send(method, &url, Some(&body)).await;
    }
}

/// Whether `stored` has all that is `wanted`. The server adds fields, and drops empty ones.
fn holds(stored: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) if fields.is_empty() => stored.is_object(),
        Value::Object(fields) => fields.iter().all(|(name, wanted)| holds(&stored[name], wanted)),
        Value::Array(items) => {
            items.iter().enumerate().all(|(index, wanted)| holds(&stored[index], wanted))
        }
        wanted => stored == wanted || stored.is_null() && wanted == "",
    }
}
