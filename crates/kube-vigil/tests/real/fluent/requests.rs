//! Deadlines, retries, paging faults, warnings and raw requests.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube_vigil::{ErrorKind, Patch};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::{PATIENCE, Relay, Reply, configmap, eventually, soon};
use tracing::{instrument::WithSubscriber, span};

use super::{Bench, assert_fails, connect};

/// Answers the next request with `reply`, and passes on the rest.
fn answer_once(bench: &Bench, reply: fn() -> Reply) {
    let seen = AtomicUsize::new(0);
    bench.proxy.script(move |call| {
        let first = seen.fetch_add(1, Ordering::Relaxed) == 0;
        async move { if first { reply() } else { call.forward().await } }
    });
}

#[tokio::test]
async fn only_what_is_safe_is_retried() {
    let bench = Bench::new().await;
    let a = bench.configmaps().named("a");

    answer_once(&bench, || Reply::status(503, "ServiceUnavailable"));
    assert_fails(a.create(&ConfigMap::default()).await, ErrorKind::Api, "503");

    answer_once(&bench, || Reply::status(429, "TooManyRequests").with_header("retry-after", "1"));
    a.create(&ConfigMap::default()).await.unwrap();
    let seen = bench.proxy.requests();
    assert!(seen.len() == 3 && seen[2].at - seen[1].at >= Duration::from_secs(1));

    for fault in [|| Reply::text(502, "<html>Bad</html>"), || Reply::new(200, "{").then_abort()] {
        answer_once(&bench, fault);
        a.get().await.unwrap();
    }

    answer_once(&bench, || {
        Reply::status(429, "TooManyRequests").with_header("retry-after", "3600")
    });
    let error = soon("the refusal", a.get()).await.unwrap_err();
    assert_eq!(error.status().unwrap().retry_after, Some(Duration::from_secs(3600)));
}

#[tokio::test]
async fn reads_outlive_a_silently_dropped_connection() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let relay = Arc::new(Relay::start(bench.proxy.addr()));
    let client = connect(&bench.plane.kubeconfig_for(relay.addr())).await;
    let maps = client.kind::<ConfigMap>().in_namespace(&bench.namespace);
    maps.list().await.unwrap();

    relay.freeze();
    soon("a second try", maps.clone().named("a").get()).await.unwrap();

    let (first, link) = (bench.proxy.lists().len(), relay.clone());
    bench.proxy.script(move |call| {
        let link = link.clone();
        async move {
            if call.earlier_lists != first {
                return call.forward().await;
            }
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(500)).await;
                link.freeze();
            });
            Reply::new(200, "{\"items\":[").then_stall()
        }
    });
    assert_eq!(soon("a second list", maps.list()).await.unwrap().len(), 1);
    assert_eq!(relay.total_connections(), 3);
}

#[tokio::test]
async fn a_short_deadline_costs_the_connection_only_if_nothing_is_answered() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let a = bench.configmaps().named("a");
    let connection_after = async |misses: usize| {
        bench.proxy.script(|_| std::future::pending());
        for _ in 0..misses {
            let hasty = a.clone().request_timeout(Duration::from_millis(250));
            assert_fails(hasty.get().await, ErrorKind::Timeout, "250ms");
        }
        bench.proxy.script(|call| async move { call.forward().await });
        a.get().await.unwrap();
        bench.proxy.requests().last().unwrap().connection
    };
    let first = connection_after(0).await;
    assert_eq!(connection_after(3).await, first);
    assert_eq!(connection_after(3).await, first);
    assert_ne!(connection_after(4).await, first);
}

#[tokio::test]
async fn every_request_has_a_deadline() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let a = bench.configmaps().named("a");
    a.clone().request_timeout(Duration::MAX).update(|map| map.data = None).await.unwrap();

    let hasty = a.request_timeout(Duration::from_millis(200));
    bench.proxy.script(|_| std::future::pending());
    assert_fails(soon("no head", hasty.delete()).await, ErrorKind::Timeout, "200ms");
    bench.proxy.script(|_| async { Reply::new(200, "{").then_stall() });
    assert_fails(soon("half an object", hasty.get()).await, ErrorKind::Timeout, "200ms");
    assert_fails(soon("half a list", hasty.list()).await, ErrorKind::Timeout, "200ms");
}

#[tokio::test]
async fn a_list_is_whole_or_an_error() {
    let bench = Bench::new().await;
    for name in ["a", "b", "c"] {
        bench.add_configmap(name).await;
    }
    let paged = bench.configmaps().page_size(1);
    for fault in [|| Reply::status(410, "Expired"), || Reply::new(200, "{\"items\":[").then_abort()]
    {
        let fail_second_page = || {
            let second = bench.proxy.lists().len() + 1;
            bench.proxy.script(move |call| async move {
                if call.earlier_lists == second { fault() } else { call.forward().await.rechunk(7) }
            });
        };
        fail_second_page();
        let list = paged.list().await.unwrap();
        assert_eq!(String::from_iter(list.iter().map(|object| object.name())), "abc");
    }
    bench.proxy.script(|call| async move {
        if call.param("continue").is_some() {
            Reply::status(410, "Expired")
        } else {
            call.forward().await
        }
    });
    assert_fails(paged.list().await, ErrorKind::Api, "410");
    let mut stream = paged.list_stream();
    assert_eq!(stream.next().await.unwrap().unwrap().name(), "a");
    assert_fails(stream.next().await.unwrap(), ErrorKind::Api, "410");
    assert!(stream.next().await.is_none());
}

#[tokio::test]
async fn a_list_streams_before_its_page_ends() {
    let bench = Bench::new().await;
    let items = format!("{},", configmap("a", "1")).repeat(5000);
    bench.proxy.script(move |_| {
        std::future::ready(Reply::new(200, format!("{{\"items\":[{items}")).then_stall())
    });
    let first = soon("an item", bench.configmaps().list_stream().next()).await;
    assert_eq!(first.unwrap().unwrap().name(), "a");
}

#[tokio::test]
async fn refusals_keep_the_servers_status() {
    let bench = Bench::new().await;
    let error =
        bench.configmaps().named("Not_Valid").create(&ConfigMap::default()).await.unwrap_err();
    let status = error.status().unwrap();
    assert_eq!(
        (status.code, &*status.reason, &*status.causes[0].field),
        (422, "Invalid", "metadata.name")
    );

    let nobody = connect(&bench.plane.kubeconfig_as(bench.plane.addr(), &bench.plane.user())).await;
    assert!(nobody.kind::<ConfigMap>().list().await.unwrap_err().is_forbidden());
}

#[tokio::test]
async fn warnings_reach_tracing() {
    let bench = Bench::new().await;
    let mut pod = testkit::pod("a");
    pod["spec"]["nodeSelector"] = json!({"beta.kubernetes.io/os": "linux"});
    // With only one subscriber, tracing would let another test's thread switch the event off.
    let _second = tracing::Dispatch::new(Warnings::default());
    let (pods, warnings) = (bench.client.kind::<Pod>(), Warnings::default());
    let create = pods.in_namespace(&bench.namespace).create(&serde_json::from_value(pod).unwrap());
    create.with_subscriber(warnings.clone()).await.unwrap();
    let warnings = warnings.0.lock();
    let start = "the server warns: spec.nodeSelector[beta.kubernetes.io/os]: deprecated";
    assert!(warnings.len() == 1 && warnings[0].starts_with(start), "{warnings:?}");
}

#[tokio::test]
async fn a_status_needs_update_status() {
    let bench = Bench::new().await;
    bench.admin.create(&bench.path("pods"), &testkit::pod("a")).await;
    let a = bench.client.kind::<Pod>().in_namespace(&bench.namespace).named("a");
    let set_reason = |pod: &mut Pod| pod.status.get_or_insert_default().reason = Some("Why".into());
    assert_fails(a.update(set_reason).await, ErrorKind::InvalidInput, "update_status");
    let pod = a.update_status(set_reason).await.unwrap();
    assert_eq!(pod.status.unwrap().reason, Some("Why".into()));
    assert_fails(
        a.update_status(|pod| pod.spec = None).await,
        ErrorKind::InvalidInput,
        "only status",
    );
}

#[tokio::test]
async fn deleting_by_an_empty_selector_is_refused() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    bench.add_configmap("b").await;
    let all = || bench.configmaps();
    for query in [
        all(),
        all().with_label_selector(" "),
        all().with_label_selector("").with_field("metadata.name", "a"),
        all().with_field_selector("").without_label("x"),
    ] {
        assert_fails(query.delete_collection().await, ErrorKind::InvalidInput, "not empty");
    }
    all().with_field_selector("metadata.name=a").delete_collection().await.unwrap();
    assert_eq!(all().list().await.unwrap().len(), 1);

    for query in [all().with_label_selector(""), all().without_label("x"), all().named("b")] {
        assert_fails(query.delete_all().await, ErrorKind::InvalidInput, "no name or selector");
    }
    all().delete_all().await.unwrap();
    assert!(all().list().await.unwrap().is_empty());
}

#[tokio::test]
async fn raw_requests() {
    let bench = Bench::new().await;
    let path = bench.path("configmaps");
    let created = bench.client.raw(&path).method("POST").json(&configmap("a", "1")).await.unwrap();
    assert_eq!((created.status(), created.header("content-type")), (201, Some("application/json")));
    let list: Value = bench.client.raw(&format!("{path}?limit=1")).await.unwrap().json().unwrap();
    assert_eq!(list["items"][0]["data"]["value"], "1");
    assert_eq!(bench.client.raw("/livez").await.unwrap().text(), "ok");
    assert!(bench.client.raw("/nowhere").await.unwrap_err().is_not_found());
}

#[tokio::test]
async fn waiting_for_the_server() {
    let Bench { plane, .. } = Bench::new().await;
    let relay = Relay::start(plane.addr());
    relay.refuse();
    let client = connect(&plane.kubeconfig_for(relay.addr())).await;
    assert_fails(
        client.wait_until_reachable(Duration::from_millis(300)).await,
        ErrorKind::Timeout,
        "not reachable",
    );

    let earlier = relay.total_connections();
    let (reached, ()) = tokio::join!(client.wait_until_reachable(PATIENCE), async {
        eventually("two attempts", async || relay.total_connections() >= earlier + 2).await;
        relay.heal();
    });
    reached.unwrap();

    let stranger =
        connect(&plane.write_kubeconfig(&plane.kubeconfig_json(plane.addr(), "wrong"))).await;
    let refusal = soon("the refusal", stranger.wait_until_reachable(Duration::MAX)).await;
    assert!(refusal.unwrap_err().is_unauthorized());
}

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() == tracing::Level::WARN
    }
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            self.0.lock().push(format!("{value:?}"));
        });
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The compiler checks that these futures are `Send`.
#[tokio::test]
async fn calls_can_run_in_a_spawned_task() {
    let bench = Bench::new().await;
    let (k8s, a) = (bench.client.clone(), bench.configmaps().named("a"));
    let task = tokio::spawn(async move {
        k8s.wait_until_reachable(PATIENCE).await?;
        k8s.resolve("cm").await?;
        k8s.resolve_all(["cm", "deploy"]).await?;
        let created = a.create(&ConfigMap::default()).await?;
        a.replace(&created).await?;
        a.patch(Patch::merge(json!({}))).await?;
        a.add_finalizer("example.com/a").await?;
        a.remove_finalizer("example.com/a").await?;
        a.update(|map| map.immutable = Some(true)).await?;
        a.list().await?;
        a.get_optional().await
    });
    assert_eq!(task.await.unwrap().unwrap().unwrap().immutable, Some(true));
}

#[tokio::test]
async fn calls_outlive_the_query_that_made_them() {
    let bench = Bench::new().await;
    let named = |name: &str| bench.configmaps().named(name);
    let (names, empty) = (["a", "b"], ConfigMap::default());
    try_join_all(names.map(|name| named(name).create(&empty))).await.unwrap();
    try_join_all(names.map(|name| named(name).add_finalizer("example.com/a"))).await.unwrap();
    try_join_all(names.map(|name| named(name).remove_finalizer("example.com/a"))).await.unwrap();
    let freeze = named("a").update(|map| {
        map.immutable = Some(true);
        anyhow::Ok(())
    });
    tokio::spawn(freeze).await.unwrap().unwrap();
    assert_eq!(tokio::spawn(named("a").get()).await.unwrap().unwrap().immutable, Some(true));
    tokio::select! {
        deleted = named("a").delete() => deleted.map(drop).unwrap(),
        () = std::future::pending() => {}
    }
    tokio::spawn(named("b").delete().into_future()).await.unwrap().unwrap();
    assert!(tokio::spawn(bench.configmaps().list()).await.unwrap().unwrap().is_empty());
}

#[tokio::test]
async fn an_io_error_is_the_source() {
    use std::{error::Error, io};
    let source_of = |error: kube_vigil::Error| {
        error.source().and_then(|source| source.downcast_ref()).map(io::Error::kind)
    };
    let plane = testkit::ControlPlane::shared().await;
    let missing = plane.scratch().fresh("missing");
    let no_config = kube_vigil::Client::builder().kubeconfig(&missing).build().await.unwrap_err();
    assert_eq!(source_of(no_config), Some(io::ErrorKind::NotFound));
    let no_folder = kube_vigil::FileCheckpoint::open(missing.join("state")).await.unwrap_err();
    assert_eq!(source_of(no_folder), Some(io::ErrorKind::NotFound));

    let client = super::connect(&plane.kubeconfig()).await;
    assert_eq!(source_of(client.raw("/nothing").await.unwrap_err()), None);

    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let client = super::connect(&plane.kubeconfig_for(not_listening.local_addr().unwrap())).await;
    let mut watch = client.kind::<k8s_openapi::api::core::v1::Pod>().retry_limit(2).watch();
    let gave_up = watch.next().await.unwrap().unwrap_err();
    assert_eq!(source_of(gave_up), Some(io::ErrorKind::ConnectionRefused));
}
