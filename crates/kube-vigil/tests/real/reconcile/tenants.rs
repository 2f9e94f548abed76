//! An operator with a Role in each of several namespaces.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube_vigil::{
    Client, DurationExt, NamespaceSet, Query,
    reconcile::{Next, Reconciler},
};
use serde_json::json;
use testkit::{Relay, User, configmap, eventually, path};

use super::{Log, start, value};
use crate::stage::Stage;

const FINALIZER: &str = "example.com/cleanup";

async fn set_rights(stage: &Stage<'_>, user: &User, is_granted: bool) {
    for resource in ["configmaps", "secrets"] {
        let verbs: &[&str] = if is_granted { &["*"] } else { &[] };
        stage.admin.grant(user, &stage.namespace, resource, verbs).await;
    }
}

async fn connect(stage: &Stage<'_>, user: &User, relay: &Relay) -> Client {
    stage.admin.grant(user, &stage.namespace, "leases.coordination.k8s.io", &["*"]).await;
    let kubeconfig = stage.plane.kubeconfig_in(relay.addr(), &user.token, &stage.namespace);
    Client::builder().kubeconfig(kubeconfig).build().await.unwrap()
}

/// It copies each ConfigMap's value into a Secret's annotation, and notes each cleanup.
async fn copier(sites: Query<ConfigMap>, pages: Query<Secret>, log: &Log) -> Reconciler<ConfigMap> {
    let (sites, pages) = (sites.cache().await.unwrap(), pages.cache().await.unwrap());
    let (cached, calls, cleanups) = (pages.clone(), log.clone(), log.clone());
    let copy = move |site: kube_vigil::Object<ConfigMap>, cx: kube_vigil::reconcile::Context| {
        let (pages, log) = (cached.clone(), calls.clone());
        async move {
            let annotations = json!({"value": value(&site)});
            let mut page = json!({"metadata": {"name": site.name(), "annotations": annotations}});
            cx.set_owner(&mut page)?;
            let secrets = cx.client().kind::<Secret>();
            if pages.find(&site.key())?.is_some() {
                secrets.apply(&page).force().await?;
            } else if let Err(error) = secrets.create(&serde_json::from_value(page)?).await {
                if error.status().is_some_and(|it| it.code == 409) {
                    log.note(format!("created {} twice", site.key()));
                }
                return Err(error.into());
            }
            Ok(Next::done())
        }
    };
    let cleanup = move |site: kube_vigil::Object<ConfigMap>, _| {
        cleanups.note(format!("cleanup {}", site.key()));
        async { Ok(Next::done()) }
    };
    sites.reconcile(copy).owns(&pages).finalizer(FINALIZER, cleanup).leader_elect("tenants")
}

async fn write(stage: &Stage<'_>, value: &str) {
    stage.admin.patch(&stage.path, "site", &configmap("site", value)).await;
}

async fn await_copy(stage: &Stage<'_>, value: &str) {
    eventually(&format!("{} to have {value}", stage.namespace), async || {
        let pages = stage.admin.list(&path("secrets", &stage.namespace)).await;
        pages.iter().any(|page| page["metadata"]["annotations"]["value"] == value)
    })
    .await;
}

#[cfg(feature = "admin")]
#[tokio::test]
async fn a_revoked_role_stops_neither_the_other_tenants_nor_the_lease() {
    let (home, tenant) = (Stage::shared().await, Stage::shared().await);
    let (user, relay, log) = (home.plane.user(), Relay::start(home.plane.addr()), Log::default());
    for stage in [&home, &tenant] {
        stage.create("site").await;
        set_rights(stage, &user, true).await;
    }
    let (k8s, both) = (connect(&home, &user, &relay).await, [&home.namespace, &tenant.namespace]);
    let sites = k8s.kind().across_namespaces(both).max_staleness(10.seconds());
    let pages = k8s.kind().across_namespaces(both).max_staleness(10.seconds());
    let admin = kube_vigil::admin::Admin::new();
    let address = admin.listen(([127, 0, 0, 1], 0).into()).await.unwrap();
    let running = start(copier(sites, pages, &log).await.admin(&admin));
    await_copy(&tenant, "1").await;

    set_rights(&tenant, &user, false).await;
    relay.reset();
    let stale = format!("watched_namespace=\"{}\"}} 1", tenant.namespace);
    let is_stale = |line: &str| line.starts_with("kube_vigil_stale{") && line.ends_with(&stale);
    eventually("staleness", async || admin.metrics().render().lines().any(is_stale)).await;
    // Longer than a stale view may last before it ends a term.
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", home.namespace);
    let lease = async || home.admin.get(&format!("{leases}/tenants")).await["spec"].take();
    let before = lease().await;
    tokio::time::sleep(12.seconds()).await;
    write(&tenant, "2").await;
    write(&home, "2").await;
    await_copy(&home, "2").await;
    assert_eq!(lease().await["acquireTime"], before["acquireTime"]);
    assert_eq!(super::fetch(address, "/readyz").await.0, 200);
    assert_eq!(super::fetch(address, "/livez").await.0, 200);

    set_rights(&tenant, &user, true).await;
    await_copy(&tenant, "2").await;
    assert_eq!(log.lines(), [""; 0]);
    running.stop().await;
}

#[tokio::test]
async fn every_healthy_tenant_is_reconciled_through_joins_leaves_revocations_and_faults() {
    let home = Stage::shared().await;
    let (user, relay, log) = (home.plane.user(), Relay::start(home.plane.addr()), Log::default());
    let tenant = async |_| {
        let stage = Stage::shared().await;
        stage.create("site").await;
        set_rights(&stage, &user, true).await;
        stage
    };
    let tenants: Vec<_> = stream::iter(0..50).map(tenant).buffered(5).collect().await;
    let (k8s, set) = (connect(&home, &user, &relay).await, NamespaceSet::new());
    set.replace(tenants.iter().map(|it| &it.namespace)).unwrap();
    let (sites, pages) = (k8s.kind(), k8s.kind());
    let operator = copier(sites.across_namespace_set(&set), pages.across_namespace_set(&set), &log);
    let running = start(operator.await.backoff(50.milliseconds(), 2.seconds()));

    let (mut rng, mut values) = (fastrand::Rng::with_seed(28), BTreeMap::new());
    let (mut absent, mut revoked) = (BTreeSet::new(), BTreeSet::new());
    // A namespace that was refused retries only once a minute in the end, so only the last check has it.
    let mut was_revoked = BTreeSet::new();
    for step in 0..200 {
        let n = rng.usize(..tenants.len());
        match rng.u8(..20) {
            0 => relay.reset(),
            1 => {
                relay.refuse();
                tokio::time::sleep(300.milliseconds()).await;
                relay.heal();
            }
            2..=5 => {
                let n = n % 15;
                let is_granted = revoked.remove(&n) || !revoked.insert(n);
                was_revoked.insert(n);
                set_rights(&tenants[n], &user, is_granted).await;
            }
            _ if absent.remove(&n) => set.insert(&tenants[n].namespace).unwrap(),
            _ => {
                absent.insert(n);
                set.remove(&tenants[n].namespace);
            }
        }
        let n = rng.usize(..tenants.len());
        write(&tenants[n], values.entry(n).insert_entry(format!("step {step}")).get()).await;
        if step % 4 == 0 && !absent.contains(&n) && !was_revoked.contains(&n) {
            await_copy(&tenants[n], &values[&n]).await;
        }
    }
    for n in revoked {
        set_rights(&tenants[n], &user, true).await;
    }
    set.replace(tenants.iter().map(|it| &it.namespace)).unwrap();
    for (n, tenant) in tenants.iter().enumerate() {
        await_copy(tenant, values.get(&n).map_or("1", String::as_str)).await;
    }
    assert_eq!(log.lines(), [""; 0]);

    tenants[0].delete("site").await;
    let cleanup = format!("cleanup {}/site", tenants[0].namespace);
    assert_eq!(log.take_at(&cleanup).await, [cleanup]);
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_call_takes_a_cache_that_lacks_its_namespace_for_one_without_children() {
    let stage = Stage::shared().await;
    stage.create("site").await;
    let (key, k8s, log) =
        (&stage.namespace, stage.client(stage.plane.addr()).await, Log::default());
    let sites = k8s.kind::<ConfigMap>().with_namespace_selector(key).cache().await.unwrap();
    // It hears late of a namespace that joins.
    let relay = Relay::start(stage.plane.addr());
    let pages = stage.client(relay.addr()).await.kind::<Secret>().with_namespace_selector(key);
    let (pages, calls) = (pages.cache().await.unwrap(), log.clone());
    stage.admin.create(&path("secrets", key), &json!({"metadata": {"name": "child"}})).await;
    let (named, unnamed) = (pages.clone(), pages.clone());
    let reconciler = |pages: kube_vigil::Cache<Secret>, word: &'static str| {
        let log = calls.clone();
        sites.reconcile(move |_, _| {
            log.note(format!("{word} {:?}", pages.len().map_err(|error| error.kind())));
            async { Ok(Next::after(100.milliseconds())) }
        })
    };
    let running =
        start(reconciler(named, "named").reads(&pages).alongside(reconciler(unnamed, "unnamed")));

    relay.refuse();
    let label = json!({"metadata": {"labels": {key: "yes"}}});
    stage.admin.patch("/api/v1/namespaces", key, &label).await;
    eventually("a refused read", async || log.has("unnamed Err(Stale)")).await;
    relay.heal();
    let seen = BTreeSet::from_iter(log.take_at("named Ok(1)").await);
    let allowed = ["named Ok(1)", "unnamed Err(Stale)", "unnamed Ok(1)"];
    assert!(seen.iter().all(|line| allowed.contains(&line.as_str())), "{seen:?}");
    running.stop().await;
}
