//! Reconcilers and Leases.

mod calls;
mod leases;
mod reports;
mod safety;
mod tenants;
mod views;

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{
    Cache, Object, Result,
    reconcile::{Next, Reconciler},
};
use parking_lot::Mutex;
use testkit::{eventually, soon};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// What the calls have noted.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    /// Its calls note `NAME=VALUE`.
    fn reconciler(&self, objects: &Cache<ConfigMap>) -> Reconciler<ConfigMap> {
        let log = self.clone();
        objects.reconcile(move |object, _| {
            log.note(format!("{}={}", object.name(), value(&object)));
            async { Ok(Next::done()) }
        })
    }

    fn note(&self, line: impl Into<String>) {
        self.0.lock().push(line.into());
    }

    fn lines(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    fn has(&self, line: &str) -> bool {
        self.0.lock().iter().any(|seen| seen == line)
    }

    /// Waits for a line, and takes all so far, sorted.
    async fn take_at(&self, line: &str) -> Vec<String> {
        eventually(line, async || self.has(line)).await;
        let mut lines = std::mem::take(&mut *self.0.lock());
        lines.sort();
        lines
    }
}

fn value(object: &Object<ConfigMap>) -> String {
    object.decode().unwrap().data.unwrap_or_default().remove("value").unwrap_or_default()
}

struct Running {
    stop: CancellationToken,
    task: JoinHandle<Result<()>>,
}

fn start<K: 'static>(reconciler: Reconciler<K>) -> Running {
    let stop = CancellationToken::new();
    Running { task: tokio::spawn(reconciler.run_until(stop.clone().cancelled_owned())), stop }
}

impl Running {
    async fn ended(self) -> Result<()> {
        soon("the reconciler's end", self.task).await.unwrap()
    }

    async fn stop(self) {
        self.stop.cancel();
        self.ended().await.unwrap();
    }
}

/// The status and the body.
#[cfg(feature = "admin")]
async fn fetch(address: std::net::SocketAddr, path: &str) -> (u16, String) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (mut socket, mut answer) =
        (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n").as_bytes())
        .await
        .unwrap();
    soon("an answer", socket.read_to_string(&mut answer)).await.unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}
