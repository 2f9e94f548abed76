//! No old data passes as current, and the barrier shows every write.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Cache, Confirmation, Deletion, DurationExt, ErrorKind, State, Unproven};
use serde_json::json;
use testkit::{
    ControlPlane, Nginx, PATIENCE, Proxy, Relay, Seen, configmap, eventually, path, soon,
};

use crate::stage::{Consumer, Stage, is_probe};

const LIMIT: Duration = Duration::from_secs(5);

/// Writes ever higher numbers to one object, and checks each claim of the cache against them.
struct Ticker<'a> {
    stage: &'a Stage<'a>,
    /// When each write had been answered, and so was committed.
    committed: Vec<Instant>,
}

impl<'a> Ticker<'a> {
    async fn new(stage: &'a Stage<'a>) -> Self {
        stage.admin.create(&stage.path, &configmap("ticker", "")).await;
        Self { stage, committed: Vec::new() }
    }

    async fn write(&mut self, bytes: usize) {
        let padding: String = std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect();
        let data =
            json!({"data": {"count": (self.committed.len() + 1).to_string(), "padding": padding}});
        self.stage.admin.patch(&self.stage.path, "ticker", &data).await;
        self.committed.push(Instant::now());
    }

    /// Tells whether the cache is fresh. The clock is read first, so a slow test cannot fail this.
    fn check(&self, cache: &Cache<ConfigMap>) -> bool {
        let now = Instant::now();
        let (age, is_fresh) = (cache.health().age(), cache.fresh().is_ok());
        let data = cache
            .last_known()
            .get(&self.stage.namespace, "ticker")
            .unwrap()
            .unwrap()
            .decode()
            .unwrap()
            .data;
        let count = data.unwrap().get("count").map_or(0, |count| count.parse().unwrap());
        let true_age = self.committed.get(count).map_or(Duration::ZERO, |lacked| now - *lacked);
        assert!(age.is_none_or(|age| true_age <= age), "{true_age:?} old, and said to be {age:?}");
        assert!(!is_fresh || true_age <= LIMIT, "{true_age:?} old, and fresh");
        is_fresh
    }

    async fn write_until(&mut self, cache: &Cache<ConfigMap>, is_fresh: bool, bytes: usize) {
        let deadline = Instant::now() + PATIENCE;
        while self.check(cache) != is_fresh {
            assert!(Instant::now() < deadline, "{}", cache.health());
            self.write(bytes).await;
            tokio::time::sleep(100.milliseconds()).await;
        }
    }
}

#[tokio::test]
async fn a_congested_link_makes_the_cache_stale_though_events_flow() {
    let stage = Stage::shared().await;
    let (mut ticker, relay) = (Ticker::new(&stage).await, Relay::start(stage.plane.addr()));
    let cache = stage.via(relay.addr()).await.max_staleness(LIMIT).cache().await.unwrap();
    relay.throttle(12_000.0);
    ticker.write_until(&cache, false, 10_000).await;
    let events = cache.health().counters.events;
    eventually("more events", async || {
        !ticker.check(&cache) && cache.health().counters.events > events
    })
    .await;
    relay.throttle(f64::INFINITY);
    ticker.write_until(&cache, true, 0).await;
}

#[tokio::test]
async fn after_an_outage_a_deleted_object_is_never_served_as_fresh() {
    let stage = Stage::shared().await;
    let (mut ticker, relay) = (Ticker::new(&stage).await, Relay::start(stage.plane.addr()));
    stage.create("revoked").await;
    let cache = stage.via(relay.addr()).await.max_staleness(LIMIT).cache().await.unwrap();
    relay.refuse();
    for _ in 0..60 {
        ticker.write(10_000).await;
    }
    stage.delete("revoked").await;
    tokio::time::sleep(LIMIT).await;
    relay.throttle(200_000.0);
    relay.heal();
    eventually("freshness", async || ticker.check(&cache)).await;
    assert!(cache.get(&stage.namespace, "revoked").unwrap().is_none());
}

#[tokio::test]
async fn a_replica_that_has_lost_etcd_is_stale_and_is_left_when_the_balancer_has_another() {
    let plane = ControlPlane::private(&[]).await;
    let (stage, replica) = (Stage::on(&plane).await, plane.replica().await);
    let (mut ticker, balancer) = (Ticker::new(&stage).await, Relay::start(replica.addr()));
    let cache = stage
        .via(balancer.addr())
        .await
        .max_staleness(LIMIT)
        .without_audit()
        .cache()
        .await
        .unwrap();
    replica.etcd_link.block();
    ticker.write_until(&cache, false, 0).await;
    assert_eq!(cache.catch_up(4.seconds()).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert!(!ticker.check(&cache));
    balancer.balance(&[replica.addr(), plane.addr()]);
    ticker.write_until(&cache, true, 0).await;
}

#[tokio::test]
async fn behind_a_buffering_nginx_the_age_is_true_and_the_buffering_is_named() {
    for http2 in [false, true] {
        let stage = Stage::shared().await;
        let mut ticker = Ticker::new(&stage).await;
        let nginx = Nginx::start(stage.plane, stage.plane.addr(), http2, "").await;
        let cache = stage.via(nginx.addr()).await.max_staleness(LIMIT).cache().await.unwrap();
        let mut notices = cache.monitors()[0].notices();
        let writing = async {
            loop {
                ticker.write(0).await;
                for _ in 0..15 {
                    ticker.check(&cache);
                    tokio::time::sleep(100.milliseconds()).await;
                }
            }
        };
        tokio::select! {
            _ = crate::stage::hear(&mut notices, "holds events back") => {}
            () = writing => {}
        }
        ticker.write(0).await;
        cache.catch_up(PATIENCE).await.unwrap();
        assert!(cache.health().age().unwrap() <= ticker.committed.last().unwrap().elapsed());
        ticker.check(&cache);
    }
}

#[tokio::test]
async fn the_barrier_shows_a_thousand_writes_and_deletions_of_another_client() {
    let stage = Stage::shared().await;
    let relay = Relay::start(stage.plane.addr());
    // Large objects on a slowish link, so that events are still on their way when we ask.
    relay.throttle(5e6);
    let (cache, writer) = (stage.via(relay.addr()).await.cache().await.unwrap(), stage.writer());
    for round in 0..500 {
        let created = stage.admin.create(&stage.path, &configmap("a", &"x".repeat(20_000))).await;
        cache.catch_up(PATIENCE).await.unwrap();
        let seen = cache.get(&stage.namespace, "a").unwrap().unwrap();
        assert_eq!(seen.uid(), created["metadata"]["uid"], "round {round}");
        stage.delete("a").await;
        cache.catch_up(PATIENCE).await.unwrap();
        assert!(cache.get(&stage.namespace, "a").unwrap().is_none(), "round {round}");
    }
    writer.stop().await;
}

#[tokio::test]
async fn a_quiet_kind_is_proven_by_a_bookmark_where_the_server_has_one_and_reads_no_object() {
    // Its own server, where no other test's write reaches the probe's version.
    let plane = ControlPlane::private(&[]).await;
    let (stage, elsewhere) = (Stage::on(&plane).await, Stage::on(&plane).await);
    let proxy = Proxy::start(&plane);
    let everywhere = stage.client(proxy.addr()).await.kind::<ConfigMap>().with_label("a", "b");
    let cache = everywhere.without_audit().cache().await.unwrap();
    elsewhere
        .admin
        .create(&path("secrets", &elsewhere.namespace), &json!({"metadata": {"name": "a"}}))
        .await;

    tokio::time::sleep(200.milliseconds()).await;
    assert_eq!(cache.fresh_within(100.milliseconds()).unwrap_err().kind(), ErrorKind::Stale);
    let asked = Instant::now();
    cache.catch_up(PATIENCE).await.unwrap();
    let health = cache.fresh_within(asked.elapsed() + 1.seconds()).unwrap().health();
    let has_bookmarks = plane.has_current_etcd();
    let proof = if has_bookmarks { Confirmation::Bookmark } else { Confirmation::OnTimeClose };
    assert_eq!((health.confirmed_by, health.unproven), (Some(proof), None));
    let probe = proxy.requests().into_iter().find(is_probe).unwrap();
    assert_eq!(probe.path, path("configmaps", "default"));
}

#[tokio::test]
async fn watches_of_one_resource_share_their_probes() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    let mut namespaces = Vec::new();
    for _ in 0..20 {
        namespaces.push(stage.admin.namespace().await);
    }
    let all = stage.client(proxy.addr()).await.kind::<ConfigMap>();
    let cache = all.cache().across_namespaces(namespaces).await.unwrap();
    let before = proxy.requests().len();
    cache.catch_up(PATIENCE).await.unwrap();
    let probes = proxy.requests().into_iter().skip(before).filter(is_probe).count();
    assert!((1..=5).contains(&probes), "{probes} probes for 20 watches");
}

#[tokio::test]
async fn watches_over_websockets_share_their_probes_too() {
    let stage = Stage::shared().await;
    let haproxy =
        testkit::Haproxy::start(stage.plane, stage.plane.addr(), "h2,http/1.1").await.unwrap();
    let user = stage.plane.user();
    let mut namespaces = Vec::new();
    for _ in 0..8 {
        let namespace = stage.admin.namespace().await;
        stage.admin.grant(&user, &namespace, "configmaps", &["list", "watch"]).await;
        namespaces.push(namespace);
    }
    let kubeconfig = stage.plane.kubeconfig_as(haproxy.addr, &user);
    let client = kube_vigil::Client::builder().kubeconfig(kubeconfig).build().await.unwrap();
    let all = client.kind::<ConfigMap>().max_staleness(600.seconds());
    let cache = all.cache().across_namespaces(namespaces).await.unwrap();
    let probes = || {
        let is_probe = |it: &String| it.contains("kube-vigil-probe") && it.contains("limit=1");
        stage.plane.requests(&user).into_iter().filter(is_probe).count()
    };
    cache.catch_up(PATIENCE).await.unwrap();
    assert!((1..=5).contains(&probes()), "{} probes for 8 watches", probes());
}

#[tokio::test]
async fn neither_reach_nor_catch_up_fetches_an_object() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    stage.create("a").await;
    let cache = stage.via(proxy.addr()).await.named("a").cache().await.unwrap();
    let before = proxy.requests().len();
    let outside = stage.create("b").await;
    cache.reach(outside["metadata"]["resourceVersion"].as_str().unwrap(), PATIENCE).await.unwrap();

    let outcome = stage.direct().await.named("a").delete().await.unwrap();
    cache.catch_up(PATIENCE).await.unwrap();
    assert_eq!((outcome, cache.len().unwrap()), (Deletion::Removed, 0));
    let is_light = |request: &Seen| {
        request.is_watch() || request.header("accept").unwrap().contains("PartialObjectMetadata")
    };
    let heavy = proxy.requests().into_iter().skip(before).filter(|it| !is_light(it));
    assert_eq!(Vec::from_iter(heavy.map(|it| format!("{it:?}"))), [""; 0], "{:?}", cache.health());
    assert_eq!(cache.health().counters.lists, 1);
}

#[tokio::test]
async fn an_object_that_came_and_went_before_the_barrier_is_heard_of_and_never_read() {
    let stage = Stage::shared().await;
    // At 1 a watch's events pass up to a deletion, and at 2 all do.
    let (proxy, (open, level)) = (Proxy::start(stage.plane), tokio::sync::watch::channel(0));
    proxy.script(move |call| {
        let (is_held, level) = (call.is_watch() && !call.is_streaming_list(), level.clone());
        let pass = move |event: std::io::Result<bytes::Bytes>| {
            let is_deletion = event.iter().any(|it| it.windows(7).any(|word| word == b"DELETED"));
            let mut level = level.clone();
            async move {
                let _ = level.wait_for(|it| !is_held || *it > u8::from(is_deletion)).await;
                event
            }
        };
        async move { call.forward().await.take_lines(usize::MAX).map_body(|all| all.then(pass)) }
    });
    let cache = stage.via(proxy.addr()).await.cache().await.unwrap();
    let mut subscriber = Consumer::synced(cache.subscribe()).await;
    stage.create("brief").await;
    stage.delete("brief").await;
    cache.catch_up(PATIENCE).await.unwrap();
    assert_eq!(cache.health().confirmed_by, Some(Confirmation::Audit));

    open.send_replace(1);
    soon("the addition", cache.monitors()[0].until(|it| it.counters.events == 1)).await.unwrap();
    assert!(cache.get(&stage.namespace, "brief").unwrap().is_none());
    open.send_replace(2);
    subscriber.next().await;
    subscriber.next().await;
    assert_eq!(subscriber.take_log(), ["ADDED brief", "DELETED brief"]);
}

#[tokio::test]
async fn a_role_that_may_only_watch_proves_its_age_or_says_that_it_cannot() {
    let stage = Stage::shared().await;
    let user = stage.plane.user();
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
    let query = stage.as_user(&user).await.max_staleness(10.seconds());
    let cache = query.cache().await.unwrap();
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["watch"]).await;
    if stage.has_streaming_lists().await {
        for round in 0..4 {
            stage.create(&format!("map-{round}")).await;
            cache.catch_up(PATIENCE).await.unwrap();
            assert_eq!(cache.len().unwrap(), round + 1);
            tokio::time::sleep(4.seconds()).await;
        }
        let health = cache.health();
        assert_eq!((health.unproven, health.counters.errors), (None, 0));
        let is_probe = |request: &&String| request.contains("kube-vigil-probe");
        let requests = stage.plane.requests(&user);
        let mut refused = requests.iter().filter(is_probe).filter(|it| it.contains("limit=1"));
        assert!(refused.nth(1).is_none(), "{requests:#?}");
        return;
    }
    let health =
        soon("no proof", cache.monitors()[0].until(|it| it.unproven.is_some())).await.unwrap();
    assert_eq!((health.state, health.unproven), (State::Live, Some(Unproven::MayNotList)));
    assert_eq!(health.counters.errors, 0);

    let error = cache.catch_up(PATIENCE).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Stale && error.to_string().contains("list"), "{error}");
    stage.create("a").await;
    eventually("the event", async || cache.last_known().len().unwrap() == 1).await;
    eventually("a refusal", async || cache.len().is_err()).await;
}
