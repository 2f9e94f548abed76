//! What the watch and cache tests share: a namespace, ways to reach it, and a consumer that checks.

use std::net::SocketAddr;

use futures_util::{FutureExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Client, Event, Notice, Notices, Query, Result, Watch};
use serde_json::Value;
use testkit::{
    Admin, Call, ControlPlane, Proxy, Replay, Reply, Seen, User, Writer, configmap, path, soon,
};

pub struct Stage<'a> {
    pub plane: &'a ControlPlane,
    pub admin: Admin,
    pub namespace: String,
    /// The namespace's ConfigMaps.
    pub path: String,
}

impl Stage<'static> {
    pub async fn shared() -> Self {
        Stage::on(ControlPlane::shared().await).await
    }
}

impl<'a> Stage<'a> {
    pub async fn on(plane: &'a ControlPlane) -> Self {
        let admin = plane.admin();
        let namespace = admin.namespace().await;
        Self { plane, admin, path: path("configmaps", &namespace), namespace }
    }

    pub async fn client(&self, addr: SocketAddr) -> Client {
        Client::builder().kubeconfig(self.plane.kubeconfig_for(addr)).build().await.unwrap()
    }

    pub async fn via(&self, addr: SocketAddr) -> Query<ConfigMap> {
        self.client(addr).await.kind().in_namespace(&self.namespace)
    }

    pub async fn as_user(&self, user: &User) -> Query<ConfigMap> {
        let kubeconfig = self.plane.kubeconfig_as(self.plane.addr(), user);
        Client::builder()
            .kubeconfig(kubeconfig)
            .build()
            .await
            .unwrap()
            .kind()
            .in_namespace(&self.namespace)
    }

    pub async fn direct(&self) -> Query<ConfigMap> {
        self.via(self.plane.addr()).await
    }

    pub async fn create(&self, name: &str) -> Value {
        self.admin.create(&self.path, &configmap(name, "1")).await
    }

    pub async fn create_many(&self, count: usize) {
        let each = futures_util::stream::iter(0..count)
            .map(|n| async move { self.create(&format!("item-{n:04}")).await });
        each.buffer_unordered(8).for_each(async |_| {}).await;
    }

    pub async fn touch(&self, name: &str) -> Value {
        self.admin.touch(&self.path, name).await
    }

    pub async fn delete(&self, name: &str) {
        self.admin.delete(&self.path, name).await;
    }

    pub async fn has_streaming_lists(&self) -> bool {
        self.plane.has_current_etcd() && self.admin.minor_version().await >= 34
    }

    pub fn writer(&self) -> Writer {
        Writer::configmaps(&self.admin, &self.namespace)
    }
}

/// Scripts a proxy that refuses streaming lists, so that every server version behaves alike. Checks
/// against etcd pass. The script gets the requests that remain, and how many plain watches came before each.
pub fn script_paged<F>(proxy: &Proxy, script: impl Fn(Call, usize) -> F + Send + Sync + 'static)
where
    F: Future<Output = Reply> + Send + 'static,
{
    let watches = std::sync::atomic::AtomicUsize::new(0);
    proxy.script(move |call| {
        if call.is_streaming_list() {
            return std::future::ready(Reply::status(422, "Invalid")).boxed();
        }
        if call.is_etcd_check() {
            return call.forward().boxed();
        }
        let earlier =
            watches.fetch_add(call.is_watch().into(), std::sync::atomic::Ordering::Relaxed);
        script(call, earlier).boxed()
    });
}

/// A consistent read of a name that nothing has.
pub fn is_probe(request: &Seen) -> bool {
    request.param("fieldSelector").is_some_and(|fields| fields.contains("kube-vigil-probe"))
        && !request.is_etcd_check()
}

/// Checks each event against those before it.
pub struct Consumer<S> {
    pub events: S,
    pub replay: Replay,
    /// Such as `ADDED a` or `DELETED a inferred`, since the last [`Consumer::take_log`].
    log: Vec<String>,
}

impl<K, S: Stream<Item = Result<Event<K>>> + Unpin> Consumer<S> {
    pub fn new(events: S) -> Self {
        Self { events, replay: Replay::new(), log: Vec::new() }
    }

    pub async fn synced(events: S) -> Self {
        let mut consumer = Self::new(events);
        while !matches!(consumer.next().await, Event::Synced) {}
        consumer.log.clear();
        consumer
    }

    pub async fn next(&mut self) -> Event<K> {
        let event = soon("an event", self.events.next()).await.expect("the watch ended").unwrap();
        let Some(id) = event.id() else { return event };
        let (kind, suffix) = match event {
            Event::Added { .. } => ("ADDED", ""),
            Event::Modified { .. } => ("MODIFIED", ""),
            Event::Deleted { inferred, .. } => ("DELETED", if inferred { " inferred" } else { "" }),
            _ => return event,
        };
        self.replay.apply(kind, id.name(), id.uid(), id.resource_version());
        self.log.push(format!("{kind} {}{suffix}", id.name()));
        event
    }

    /// Reads until the events add up to the server's state. Nobody may be writing.
    pub async fn converge(&mut self, stage: &Stage<'_>) -> &mut Self {
        let wanted = stage.admin.state(&stage.path).await;
        while *self.replay.state() != wanted {
            self.next().await;
        }
        self
    }

    pub fn take_log(&mut self) -> Vec<String> {
        std::mem::take(&mut self.log)
    }
}

/// A synced watch, with its notices from the start.
pub async fn follow<K: 'static>(query: Query<K>) -> (Consumer<Watch<K>>, Notices) {
    let watch = query.watch();
    let notices = watch.notices();
    (Consumer::synced(watch).await, notices)
}

/// Reads notices up to one whose text contains `text`.
pub async fn hear(notices: &mut Notices, text: &str) -> Notice {
    let find = async {
        loop {
            let notice = notices.next().await.unwrap_or_else(|| panic!("no notice says {text:?}"));
            if notice.to_string().contains(text) {
                return notice;
            }
        }
    };
    soon(text, find).await
}

/// A built example. `cargo xtask test` builds them before it runs the tests.
pub fn example(name: &str) -> std::path::PathBuf {
    let tests = std::env::current_exe().unwrap();
    tests
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name)
        .with_extension(std::env::consts::EXE_EXTENSION)
}
