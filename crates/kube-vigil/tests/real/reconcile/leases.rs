//! Elections and shards. `cargo xtask leases` has the timings, client-go and the random faults.

use std::{collections::BTreeMap, future::pending, net::SocketAddr};

use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{
    Cache, DurationExt, ErrorKind,
    lease::{Election, LeaseSettings},
    reconcile::Next,
};
use serde_json::{Value, json};
use testkit::{Proxy, Relay, configmap, eventually, soon};
use tokio_util::sync::CancellationToken;

use super::{Log, start};
use crate::{fluent::assert_fails, stage::Stage};

impl Stage<'_> {
    fn lease(&self, seconds: u64) -> LeaseSettings {
        LeaseSettings::named("lead").in_namespace(&self.namespace).duration(seconds.seconds())
    }

    fn leases(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace)
    }

    async fn record(&self) -> Value {
        self.admin.get(&format!("{}/lead", self.leases())).await
    }

    async fn cache(&self, addr: SocketAddr) -> Cache<ConfigMap> {
        self.via(addr).await.cache().await.unwrap()
    }

    /// How many shards each holder has, sorted.
    async fn shares(&self) -> Vec<usize> {
        let mut shares = BTreeMap::<String, usize>::new();
        for lease in self.admin.list(&self.leases()).await {
            let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
            if lease["metadata"]["name"].as_str().unwrap().contains("-shard-") && !holder.is_empty()
            {
                *shares.entry(holder.into()).or_default() += 1;
            }
        }
        let mut shares: Vec<_> = shares.into_values().collect();
        shares.sort();
        shares
    }
}

#[tokio::test]
async fn a_lease_outlives_edits_and_passes_on_when_it_is_released() {
    let stage = Stage::shared().await;
    let k8s = stage.client(stage.plane.addr()).await;
    let [first, second] = [(); 2].map(|()| Election::new(&k8s, stage.lease(15)));
    let term = soon("the first term", first.campaign()).await.unwrap();
    let mut waiting = Box::pin(second.campaign());
    let edited = stage
        .admin
        .patch(&stage.leases(), "lead", &json!({"metadata": {"labels": {"a": "b"}}}))
        .await;
    tokio::select! {
        _ = &mut waiting => panic!("two leaders"),
        () = eventually("a renewal", async || stage.record().await["spec"] != edited["spec"]) => {}
    }
    let renewed = stage.record().await;
    assert!(term.is_held());
    assert_eq!(renewed["metadata"]["labels"], json!({"a": "b"}));
    assert_eq!(renewed["spec"]["acquireTime"], edited["spec"]["acquireTime"]);

    term.release().await;
    assert_eq!(
        (term.is_held(), &stage.record().await["spec"]["holderIdentity"]),
        (false, &json!(""))
    );
    let term = soon("the second term", waiting).await.unwrap();
    assert_eq!(stage.record().await["spec"]["leaseTransitions"], 1);
    stage
        .admin
        .patch(&stage.leases(), "lead", &json!({"spec": {"holderIdentity": "usurper"}}))
        .await;
    assert_eq!(soon("the end", term.run(pending::<()>())).await, None);
    term.release().await;
    assert_eq!(stage.record().await["spec"]["holderIdentity"], "usurper");
}

#[tokio::test]
async fn a_leader_that_is_cut_off_has_its_call_cancelled_before_the_next_one_begins() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let (relay, log, cancelled) =
        (Relay::start(stage.plane.addr()), Log::default(), CancellationToken::new());
    let shared = (log.clone(), cancelled.clone());
    let hanging = stage.cache(relay.addr()).await.reconcile(move |_, _| {
        let (log, cancelled) = shared.clone();
        async move {
            let _ends = cancelled.drop_guard();
            log.note("hanging");
            pending().await
        }
    });
    let leader = start(hanging.leader_elect(stage.lease(5)));
    log.take_at("hanging").await;
    let calls = log.clone();
    let successor = stage.cache(stage.plane.addr()).await.reconcile(move |_, _| {
        calls.note(if cancelled.is_cancelled() { "alone" } else { "overlapping" });
        async { Ok(Next::done()) }
    });
    let successor = start(successor.leader_elect(stage.lease(5)));
    relay.block();
    assert_eq!(log.take_at("alone").await, ["alone"]);
    successor.stop().await;
    leader.stop().await;
}

#[tokio::test]
async fn a_new_leader_sees_what_was_written_before_it_won() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let proxy = Proxy::start(stage.plane);
    proxy.script(async |call| {
        let delay =
            if call.is_watch() && call.path.ends_with("configmaps") { 1 } else { 0 }.seconds();
        call.forward()
            .await
            .map_body(move |body| body.then(move |piece| tokio::time::sleep(delay).map(|()| piece)))
    });
    let election = Election::new(&stage.client(stage.plane.addr()).await, stage.lease(15));
    let (term, log) = (election.campaign().await.unwrap(), Log::default());
    let standby =
        start(log.reconciler(&stage.cache(proxy.addr()).await).leader_elect(stage.lease(15)));
    eventually("the standby", async || {
        proxy.watches().iter().any(|it| it.path.ends_with("leases"))
    })
    .await;
    stage.admin.patch(&stage.path, "one", &configmap("one", "2")).await;
    term.release().await;
    assert_eq!(log.take_at("one=2").await[0], "one=2");
    standby.stop().await;
    assert_eq!(stage.record().await["spec"]["holderIdentity"], "");
}

#[tokio::test]
async fn a_leader_whose_view_stays_stale_resigns_and_does_not_run_again_until_it_is_current() {
    let stage = Stage::shared().await;
    let relay = Relay::start(stage.plane.addr());
    let cache = stage.via(relay.addr()).await.max_staleness(5.seconds()).cache().await.unwrap();
    let election = Election::new(&stage.client(stage.plane.addr()).await, stage.lease(5));
    let election = election.while_current(cache.monitors());
    let term = soon("a term", election.campaign()).await.unwrap();
    relay.refuse();
    soon("the resignation", term.ended()).await;
    assert_eq!(cache.fresh().unwrap_err().kind(), ErrorKind::Stale);
    term.release().await;
    let mut again = Box::pin(election.campaign());
    assert!(tokio::time::timeout(1.seconds(), &mut again).await.is_err());
    assert_eq!(stage.record().await["spec"]["holderIdentity"], "");
    relay.heal();
    assert!(soon("another term", again).await.unwrap().is_held());
}

#[tokio::test]
async fn reconcilers_share_a_lease_only_when_they_are_joined() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let (objects, logs) = (stage.cache(stage.plane.addr()).await, [(); 2].map(|()| Log::default()));
    let both = logs[0].reconciler(&objects).alongside(logs[1].reconciler(&objects).named("second"));
    let running = start(both.leader_elect(stage.lease(15)));
    for log in &logs {
        log.take_at("one=1").await;
    }
    let third = start(logs[0].reconciler(&objects).leader_elect(stage.lease(15)));
    assert_fails(third.ended().await, ErrorKind::InvalidInput, "alongside");
    running.stop().await;
}

#[tokio::test]
async fn a_lack_of_rights_is_an_error_and_watching_is_optional() {
    let stage = Stage::shared().await;
    let user = stage.plane.user();
    let kubeconfig = stage.plane.kubeconfig_as(stage.plane.addr(), &user);
    let k8s = kube_vigil::Client::builder().kubeconfig(kubeconfig).build().await.unwrap();
    let grant = async |verbs| {
        stage.admin.grant(&user, &stage.namespace, "leases.coordination.k8s.io", verbs).await
    };
    grant(&["get"]).await;
    let refused = soon("a refusal", Election::new(&k8s, stage.lease(5)).campaign()).await;
    assert_fails(refused, ErrorKind::Api, "cannot create resource");
    grant(&["get", "create", "update"]).await;
    let abandoned = json!({"metadata": {"name": "lead"}, "spec": {"holderIdentity": "gone", "leaseDurationSeconds": 5}});
    stage.admin.create(&stage.leases(), &abandoned).await;
    assert!(
        soon("a term", Election::new(&k8s, stage.lease(5)).campaign()).await.unwrap().is_held()
    );
}

#[tokio::test]
async fn shards_spread_evenly_and_stay_until_their_calls_have_ended() {
    let stage = Stage::shared().await;
    stage.create_many(24).await;
    let (log, finish, mut replicas) = (Log::default(), CancellationToken::new(), Vec::new());
    for number in 0..3 {
        let shared = (log.clone(), finish.clone());
        let reconciler = stage.cache(stage.plane.addr()).await.reconcile(move |object, _| {
            let (log, finish) = shared.clone();
            async move {
                if super::value(&object) == "slow" {
                    log.note(format!("{number} began"));
                    finish.cancelled().await;
                }
                log.note(format!("{} {} by {number}", object.name(), super::value(&object)));
                Ok(Next::done())
            }
        });
        replicas.push(start(reconciler.sharded(stage.lease(15), 8)));
    }
    eventually("even shares", async || stage.shares().await == [2, 3, 3]).await;
    let names: Vec<_> = (0..24).map(|n| format!("item-{n:04}")).collect();
    let callers = |name: &str, value: &str| {
        let start = format!("{name} {value} by ");
        log.lines()
            .iter()
            .filter_map(|line| line.strip_prefix(&start).map(String::from))
            .collect::<Vec<_>>()
    };
    for name in &names {
        stage.admin.patch(&stage.path, name, &configmap(name, "2")).await;
    }
    eventually("a call for each", async || names.iter().all(|it| !callers(it, "2").is_empty()))
        .await;
    assert!(
        names.iter().map(|it| callers(it, "2")).all(|it| it.iter().all(|caller| *caller == it[0]))
    );

    // The replica that leaves gives up all but the shard of its running call.
    let leaver: usize = callers(&names[0], "2")[0].parse().unwrap();
    stage.admin.patch(&stage.path, &names[0], &configmap(&names[0], "slow")).await;
    log.take_at(&format!("{leaver} began")).await;
    let leaver = replicas.remove(leaver);
    leaver.stop.cancel();
    eventually("the others to take the rest", async || stage.shares().await == [1, 3, 4]).await;
    assert!(!log.lines().iter().any(|line| line.ends_with("began")));
    finish.cancel();
    leaver.ended().await.unwrap();
    eventually("the last shard to move", async || callers(&names[0], "slow").len() == 2).await;
    assert_eq!(stage.shares().await, [4, 4]);
    for replica in replicas {
        replica.stop().await;
    }
    assert_eq!((stage.shares().await, stage.admin.list(&stage.leases()).await.len()), (vec![], 8));
}

#[tokio::test]
async fn a_replica_with_another_number_of_shards_waits_for_the_old_ones() {
    let stage = Stage::shared().await;
    stage.create_many(8).await;
    let (old_log, new_log) = (Log::default(), Log::default());
    let old = start(
        old_log.reconciler(&stage.cache(stage.plane.addr()).await).sharded(stage.lease(15), 1),
    );
    old_log.take_at("item-0000=1").await;
    let proxy = Proxy::start(stage.plane);
    let new =
        start(new_log.reconciler(&stage.cache(proxy.addr()).await).sharded(stage.lease(15), 4));
    let rounds =
        || proxy.requests().iter().filter(|it| it.param("labelSelector").is_some()).count();
    eventually("four rounds", async || rounds() > 3).await;
    assert_eq!((stage.shares().await, new_log.lines()), (vec![1], vec![]));
    old.stop().await;
    eventually("all objects", async || new_log.lines().len() == 8).await;
    new.stop().await;
}

#[tokio::test]
async fn a_shard_that_others_made_is_taken_and_one_of_an_old_count_is_deleted() {
    let stage = Stage::shared().await;
    stage.admin.create(&stage.leases(), &json!({"metadata": {"name": "lead-shard-1"}})).await;
    let metadata = json!({
        "name": "lead-shard-7", "labels": {"kube-vigil-shards": "lead"}, "annotations": {"kube-vigil-shard-count": "8"},
    });
    let spec = json!({"holderIdentity": "crashed", "leaseDurationSeconds": 1});
    stage.admin.create(&stage.leases(), &json!({"metadata": metadata, "spec": spec})).await;
    let objects = stage.cache(stage.plane.addr()).await;
    let running = start(Log::default().reconciler(&objects).sharded(stage.lease(15), 4));
    eventually("four shards and no other", async || stage.shares().await == [4]).await;
    running.stop().await;
}

#[tokio::test]
async fn a_new_term_ends_the_rest_of_an_object_that_was_failing() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let (log, (trigger, mut keys)) = (Log::default(), tokio::sync::mpsc::unbounded_channel());
    let calls = log.clone();
    let reconciler = stage.cache(stage.plane.addr()).await.reconcile(move |object, cx| {
        calls.note(cx.failures().to_string());
        // Triggers keep the rests short, until the last one lasts longer than this test waits.
        if cx.failures() < 12 {
            trigger.send(object.key()).unwrap();
        }
        async { Err("broken".into()) }
    });
    let keys = futures_util::stream::poll_fn(move |cx| keys.poll_recv(cx));
    let running = start(reconciler.triggers(keys).leader_elect(stage.lease(15)));
    log.take_at("12").await;
    stage.admin.delete(&stage.leases(), "lead").await;
    log.take_at("13").await;
    running.stop().await;
}
