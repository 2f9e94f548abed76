//! Each way to read a cache refuses a view that is stale or unproven, and a key outside it.

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube_vigil::{Cache, DurationExt, ErrorKind, ObjectKey, Query, Result, State};
use testkit::{Proxy, Reply, eventually, soon};

use crate::stage::{Stage, is_probe};

/// What a read gives, whether or not its type has room for an error.
trait Answer {
    fn refusal(self) -> Option<ErrorKind>;
}

impl<T> Answer for Result<T> {
    fn refusal(self) -> Option<ErrorKind> {
        self.err().map(|error| error.kind())
    }
}

fn reads_of_a_key<K>(cache: &Cache<K>, namespace: &str, name: &str) -> [Option<ErrorKind>; 2] {
    [cache.get(namespace, name).refusal(), cache.find(&ObjectKey::new(namespace, name)).refusal()]
}

#[track_caller]
fn assert_reads(cache: &Cache<ConfigMap>, namespace: &str, expected: Option<ErrorKind>) {
    let mut refusals = vec![
        cache.list().refusal(),
        cache.select("").refusal(),
        cache.select("a=b").refusal(),
        cache.by_index("name", "a").refusal(),
        cache.len().refusal(),
        cache.is_empty().refusal(),
    ];
    refusals
        .extend(["a", "absent"].into_iter().flat_map(|it| reads_of_a_key(cache, namespace, it)));
    assert_eq!(refusals, [expected; 10]);
}

async fn indexed(query: Query<ConfigMap>) -> Cache<ConfigMap> {
    let cache = query.max_staleness(5.seconds()).cache();
    cache.index("name", |map| [map.name().to_owned()]).await.unwrap()
}

#[tokio::test]
async fn a_stale_or_closed_view_is_read_only_by_name() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let relay = testkit::Relay::start(stage.plane.addr());
    let cache = indexed(stage.via(relay.addr()).await).await;
    assert_reads(&cache, &stage.namespace, None);

    relay.refuse();
    soon("staleness", cache.monitors()[0].until(|it| it.state == State::Stale)).await.unwrap();
    assert_reads(&cache, &stage.namespace, Some(ErrorKind::Stale));
    assert_reads(&cache.last_known(), &stage.namespace, None);
    assert!(cache.last_known().get(&stage.namespace, "a").unwrap().is_some());

    cache.close();
    assert_reads(&cache, &stage.namespace, Some(ErrorKind::Closed));
    assert_reads(&cache.last_known(), &stage.namespace, None);
}

/// Makes the proxy act as a server with no streaming lists does for a role that may only watch.
fn refuse_probes(proxy: &Proxy) {
    proxy.script(async |call| match (is_probe(&call), call.is_watch()) {
        (true, true) => Reply::status(422, "Invalid"),
        (true, false) => Reply::status(403, "Forbidden"),
        _ => call.forward().await,
    });
}

#[tokio::test]
async fn an_unproven_view_is_read_only_if_that_was_accepted() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let proxy = Proxy::start(stage.plane);
    refuse_probes(&proxy);
    let query = stage.via(proxy.addr()).await;
    let cache = indexed(query.clone()).await;
    let lenient = indexed(query.clone().accept_unproven_age()).await;
    // Then the proof that the first list gave has run out.
    tokio::time::sleep(6.seconds()).await;
    let is_presumed = |it: &kube_vigil::Health| it.state == State::Live && it.unproven.is_some();
    soon("a presumed age", cache.monitors()[0].until(is_presumed)).await.unwrap();
    assert_eq!(cache.fresh().refusal(), Some(ErrorKind::Stale));
    assert_eq!(cache.fresh_within(1.minutes()).refusal(), Some(ErrorKind::Stale));
    assert_reads(&cache, &stage.namespace, Some(ErrorKind::Stale));
    eventually("a read", async || lenient.get(&stage.namespace, "a").is_ok()).await;
}

#[tokio::test]
async fn a_wait_on_an_unproven_view_passes_only_by_a_list() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let proxy = Proxy::start(stage.plane);
    refuse_probes(&proxy);
    let query = stage.via(proxy.addr()).await.max_staleness(5.seconds());
    let is_touched = |map: &ConfigMap| map.metadata.annotations.is_some();
    let wait = tokio::spawn(query.wait_until(is_touched).into_future());
    tokio::time::sleep(8.seconds()).await;
    let lists = || proxy.lists().iter().filter(|it| !is_probe(it)).count();
    let before = lists();
    stage.touch("a").await;
    soon("the wait", wait).await.unwrap().unwrap();
    assert!(lists() > before);
}

#[tokio::test]
async fn a_key_outside_the_cache_is_an_error_and_any_other_is_not() {
    let stage = Stage::shared().await;
    let k8s = stage.client(stage.plane.addr()).await;
    let mut namespaces = vec![String::new()];
    for _ in 0..4 {
        namespaces.push(stage.admin.namespace().await);
    }
    let (names, mut rng) = (["a", "b", "c"], fastrand::Rng::with_seed(1));
    for _ in 0..40 {
        let chosen: Vec<_> = namespaces[1..].iter().filter(|_| rng.u8(..3) == 0).collect();
        let (all, name) = (k8s.kind::<ConfigMap>(), rng.choice(names).unwrap());
        let (query, covers): (_, &dyn Fn(&str) -> bool) = match rng.u8(..4) {
            0 => (all.named(name), &|it| it == name),
            1 => (all.with_field_selector(format!("metadata.name={name}")), &|it| it == name),
            2 => (all.with_field_not("metadata.name", name), &|it| it != name),
            _ => (all, &|_| true),
        };
        let cache = match chosen[..] {
            [] => query.with_label("few", "yes").cache(),
            [one] => query.in_namespace(one).cache(),
            _ => query.cache().across_namespaces(chosen.clone()),
        };
        let cache = cache.await.unwrap();
        for (namespace, name) in namespaces.iter().flat_map(|it| names.map(|name| (it, name))) {
            let has_namespace =
                chosen.contains(&namespace) || chosen.is_empty() && !namespace.is_empty();
            let expected = (!has_namespace || !covers(name)).then_some(ErrorKind::InvalidInput);
            assert_eq!(reads_of_a_key(&cache, namespace, name), [expected; 2], "{cache:?} {name}");
            assert_eq!(reads_of_a_key(&cache.last_known(), namespace, name), [expected; 2]);
        }
    }

    let cluster_scoped = k8s.kind::<Namespace>().with_label("tier", "a").cache().await.unwrap();
    assert_eq!(reads_of_a_key(&cluster_scoped, "", "a"), [None; 2]);
    assert_eq!(reads_of_a_key(&cluster_scoped, "a", "a"), [Some(ErrorKind::InvalidInput); 2]);
    for (selector, is_refused) in
        [("tier=b", true), ("!tier", true), ("tier in (a,b)", true), ("tier", false)]
    {
        assert_eq!(cluster_scoped.select(selector).is_err(), is_refused, "{selector}");
    }
}

#[tokio::test]
async fn a_cache_waits_for_its_crd() {
    let stage = Stage::shared().await;
    let kind = kube_vigil::ApiKind::namespaced("late.example.com/v1", "Gadget", "gadgets");
    let proxy = Proxy::start(stage.plane);
    let gadgets = stage.client(proxy.addr()).await.dynamic(kind);
    let error = gadgets.cache().sync_timeout(1.seconds()).await.unwrap_err();
    assert!(error.is_not_found(), "{error}");

    let asked = proxy.watches().len();
    let cache = tokio::spawn(gadgets.cache().sync_timeout(testkit::PATIENCE).into_future());
    eventually("a second try", async || cache.is_finished() || proxy.watches().len() > asked + 1)
        .await;
    stage.admin.install_kind("late.example.com", "Gadget").await;
    cache.await.unwrap().unwrap();
}
