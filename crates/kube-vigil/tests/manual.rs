//! Compiles the Rust snippets of the README and docs/, and follows their links.
//!
//! A snippet leaves out what its reader can guess, such as where `k8s` comes from. Each stands here
//! in a function that supplies that, and a test checks that none is missing or differs.

// The functions are never called, and a snippet may stop at a value without using it.
#![allow(dead_code, unused_variables)]

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    core::v1::{ConfigMap, Pod, Secret},
};
use kube_vigil::{
    Cache, Client, DurationExt, Event, Object, Query, Watch,
    reconcile::{Context, Failure, Next, Reconciler},
};

#[test]
fn every_snippet_is_compiled() {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let compiled = squeezed(include_str!("manual.rs"));
    let mut snippets = 0;
    for page in pages() {
        for block in fs::read_to_string(&page).unwrap().split(concat!("```", "rust")).skip(1) {
            let (attributes, rest) = block.split_once('\n').unwrap();
            let snippet = rest.split_once("```").unwrap().0;
            let is_doctest = page.ends_with("operators.md") && attributes == ",no_run";
            assert!(
                is_doctest || compiled.contains(&squeezed(snippet)),
                "add this snippet of {} to tests/manual.rs:\n{snippet}",
                page.display()
            );
            snippets += 1;
        }
    }
    assert!(snippets > 0);
}

#[test]
fn every_link_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        for line in prose(&page) {
            let links = line.split("](").skip(1).filter_map(|rest| rest.split(')').next());
            for link in links.filter(|link| !link.contains("://")) {
                let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
                let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
                let resolves = target.exists()
                    && (anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor));
                if !resolves {
                    broken.push(format!("{}: {link}", page.display()));
                }
            }
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

/// The README and all pages under docs/.
fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut pages = vec![root.join("README.md")];
    let mut folders = vec![root.join("docs")];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|it| it == "md") {
                pages.push(path);
            }
        }
    }
    pages
}

/// A page's lines outside its code blocks.
fn prose(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).flat_map(str::lines).map(str::to_owned).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|it: char| !it.is_alphanumeric() && it != '-' && it != '_', "")
    };
    prose(page).iter().filter(|line| line.starts_with('#')).map(|line| anchor(line)).collect()
}

type Website = ConfigMap;

async fn publish(_: Object<Website>, _: Context) -> Result<Next, Failure> {
    Ok(Next::done())
}

fn secrets_of(_: &Object<Website>) -> Vec<String> {
    Vec::new()
}

async fn remove_dns_record(_: &str) -> kube_vigil::Result<()> {
    Ok(())
}

#[rustfmt::skip]
mod readme {
    use k8s_openapi::api::core::v1::Pod;
    use kube_vigil::{Client, Event};

    #[tokio::main]
    async fn main() -> kube_vigil::Result<()> {
        let k8s = Client::infer().await?;
        let mut watch = k8s.kind::<Pod>().in_namespace("default").watch();
        while let Some(event) = watch.next().await {
            match event? {
                Event::Added { object, .. } | Event::Modified { object, .. } => {
                    let phase = object.decode()?.status.and_then(|status| status.phase);
                    println!("{} is {phase:?}", object.name());
                }
                Event::Deleted { id, .. } => println!("{id} is gone"),
                _ => {}
            }
        }
        Ok(())
    }
}

#[rustfmt::skip]
mod cache_1 {
    use k8s_openapi::api::core::v1::Secret;
    use kube_vigil::{Client, DurationExt, ErrorKind};

    #[tokio::main]
    async fn main() -> kube_vigil::Result<()> {
        let secrets = Client::infer().await?.kind::<Secret>().in_namespace("auth");
        let tokens = secrets.max_staleness(30.seconds()).cache().await?;
        loop {
            match tokens.get("auth", "api") {
                Ok(Some(secret)) => println!("the token is of type {:?}", secret.decode()?.type_),
                Ok(None) => println!("there is no such Secret"),
                Err(error) if error.kind() == ErrorKind::Stale => println!("not serving: {error}"),
                Err(error) => return Err(error),
            }
            tokio::time::sleep(1.seconds()).await;
        }
    }
}

#[rustfmt::skip]
async fn cache_2(k8s: Client) -> Result<()> {
    let pods = k8s.kind::<Pod>().cache()
        .across_namespaces(["web", "jobs"])
        .drop_managed_fields()
        .index("app", |pod| pod.label("app").map(str::to_owned))
        .await?;
    Ok(())
}

#[rustfmt::skip]
async fn cache_3(tokens: Cache<Secret>) -> Result<()> {
    if tokens.fresh_within(5.seconds()).is_err() {
        tokens.catch_up(3.seconds()).await?;
    }
    Ok(())
}

#[rustfmt::skip]
async fn client_1() -> Result<()> {
    use k8s_openapi::api::apps::v1::Deployment;
    use kube_vigil::{Client, Patch};
    use serde_json::json;

    let k8s = Client::infer().await?;
    let web = k8s.kind::<Deployment>().in_namespace("shop").named("web");

    web.patch(Patch::merge(json!({"spec": {"paused": false}}))).await?;
    web.scale(3).await?;
    println!("{:?}", web.get().await?.status);
    Ok(())
}

#[rustfmt::skip]
async fn logs_1(web: Query<Deployment>) -> Result<()> {
    let mut lines = web.logs().tail(20).follow().await?;
    while let Some(line) = lines.next().await {
        let line = line?;
        println!("[{}] {}", line.pod(), line.text());
    }
    Ok(())
}

#[rustfmt::skip]
async fn connecting_1() -> Result<()> {
    let k8s = Client::infer().await?;

    let k8s = Client::builder().context("staging").impersonate("auditor").build().await?;
    Ok(())
}

#[rustfmt::skip]
async fn readme_cache() -> Result<()> {
    let secrets = Client::infer().await?.kind::<Secret>().in_namespace("auth");
    let tokens = secrets.max_staleness(30.seconds()).cache().await?;
    let token = tokens.get("auth", "api")?;   // an error, rather than an old token
    Ok(())
}

#[rustfmt::skip]
async fn guarantees_1(k8s: Client) -> Result<()> {
    let tokens = k8s.kind::<Secret>().in_namespace("auth").max_staleness(30.seconds()).cache().await?;

    tokens.health().age();                 // Some(12 s): it has every change made more than 12 s ago
    tokens.get("auth", "api")?;            // an error once that age passes 30 s
    tokens.catch_up(3.seconds()).await?;   // it now has every change made before this line
    Ok(())
}

#[rustfmt::skip]
async fn handlers_1() -> Result<()> {
    use k8s_openapi::api::core::v1::ConfigMap;
    use kube_vigil::{Client, Event, FileCheckpoint};
    use serde_json::json;

    let k8s = Client::infer().await?;
    let handling = k8s.kind::<ConfigMap>().in_namespace("web")
        .watch_with(move |event| {
            let k8s = k8s.clone();      // each call owns a clone of what it needs
            async move {
                let backups = k8s.kind::<ConfigMap>().in_namespace("backup");
                match event {
                    Event::Added { object, .. } | Event::Modified { object, .. } => {
                        let copy = json!({"data": object.decode()?.data});
                        backups.named(object.name()).apply(&copy).await?;
                    }
                    Event::Deleted { id, .. } => {
                        backups.named(id.name()).delete().await?;
                    }
                    _ => {}
                }
                anyhow::Ok(())
            }
        })
        .concurrency(8)
        .checkpoint(FileCheckpoint::open("web.state").await?)
        .start().await?;

    tokio::signal::ctrl_c().await?;
    handling.shutdown().await?;     // lets running handlers finish, then saves
    Ok(())
}

#[rustfmt::skip]
async fn operators_2(k8s: Client, secrets: Cache<Secret>) -> Result<Reconciler<Website>> {
    Ok({
        let sites = k8s.kind::<Website>().cache().index("secret", secrets_of).await?;
        let index = sites.clone();
        sites.reconcile(publish).watches(&secrets, move |secret| {
            let users = index.by_index("secret", &secret.key().to_string()).unwrap_or_default();
            users.into_iter().map(|site| site.key())
        })
    })
}

#[rustfmt::skip]
async fn operators_3(sites: Cache<Website>) -> Result<Reconciler<Website>> {
    Ok({
        sites.reconcile(publish).finalizer("example.com/dns", |site, _| async move {
            remove_dns_record(site.name()).await?;
            Ok(Next::done())
        })
    })
}

#[rustfmt::skip]
async fn wait_1(k8s: Client) -> Result<()> {
    use kube_vigil::{DurationExt, Manifest, wait::ready};

    k8s.wait_for(&Manifest::read("deploy/")?).timeout(10.minutes()).await?;

    k8s.kind::<Job>().in_namespace("ci").named("build")
        .wait_until(ready())
        .timeout(120.minutes())
        .await?;
    Ok(())
}

#[rustfmt::skip]
async fn watching_1(k8s: Client) -> Result<()> {
    let mut watch = k8s.kind::<Pod>().in_namespace("ci").with_label("job", "build").watch();
    while let Some(event) = watch.next().await {
        match event? {
            Event::Added { object, .. } | Event::Modified { object, .. } => println!("{:?}", object.decode()?.status),
            Event::Deleted { id, inferred, .. } => println!("{id} is gone (inferred: {inferred})"),
            Event::Synced => println!("the initial state is complete"),
            _ => {}
        }
    }
    Ok(())
}

#[rustfmt::skip]
async fn watching_2(watch: Watch<Pod>) -> Result<()> {
    let health = watch.health();
    println!("{health}");   // live: current as of 12 s ago, by a probe and a bookmark (limit 90 s)
    if health.age().is_none_or(|age| age > 5.seconds()) {
        watch.monitor().catch_up(3.seconds()).await?;   // every earlier change is now in the queue
    }
    Ok(())
}

#[rustfmt::skip]
mod unit_tests_1 {
    use k8s_openapi::api::core::v1::Secret;
    use kube_vigil::{ErrorKind, testing::Cluster};
    use serde_json::json;

    #[tokio::test(start_paused = true)]
    async fn a_stale_token_is_refused() -> kube_vigil::Result<()> {
        let secrets = Cluster::start().await?.feed::<Secret>();
        let tokens = secrets.query().cache().await?;

        secrets.put(json!({"metadata": {"name": "api"}, "stringData": {"token": "abc"}})).await?;
        assert!(tokens.get("default", "api")?.is_some());

        secrets.go_stale().await?;
        assert_eq!(tokens.get("default", "api").unwrap_err().kind(), ErrorKind::Stale);
        secrets.go_live().await?;
        assert!(tokens.fresh().is_ok());
        Ok(())
    }
}

#[rustfmt::skip]
mod unit_tests_2 {
    use k8s_openapi::api::apps::v1::Deployment;
    use kube_vigil::{reconcile::Next, testing::Cluster};
    use serde_json::json;

    #[tokio::test(start_paused = true)]
    async fn a_deployment_is_marked_as_seen() -> kube_vigil::Result<()> {
        let cluster = Cluster::start().await?;
        let deployments = cluster.client().kind::<Deployment>().cache().await?;
        let reconciler = deployments.reconcile(|_, cx| async move {
            cx.set_condition("Seen", true, "Reconciled", "").await?;
            Ok(Next::done())
        });
        tokio::spawn(reconciler.run_until(std::future::pending::<()>()));

        cluster.feed::<Deployment>().put(json!({"metadata": {"name": "web"}})).await?;
        let writes: Vec<_> = cluster.take_writes().iter().map(ToString::to_string).collect();
        assert_eq!(writes, ["patch deployments.apps/status default/web"]);
        Ok(())
    }
}

#[rustfmt::skip]
async fn kube_rs_1() -> Result<()> {
    let k8s = kube_vigil::Client::infer().await?;
    let pods = kube::Api::<Pod>::default_namespaced(k8s.to_kube());
    Ok(())
}

#[rustfmt::skip]
fn kube_rs_2(k8s: Client) {
    use kube::runtime::Controller;
    use kube_vigil::interop::kube5::{controller_source, trigger_source};

    let (deployments, store) = controller_source(&k8s.kind::<Deployment>().in_namespace("shop"));
    let (settings, _) = trigger_source(&k8s.kind::<ConfigMap>().in_namespace("shop"));
    let monitor = deployments.monitor();
    let controller = Controller::for_stream(deployments, store).owns_stream(settings);
}

#[rustfmt::skip]
async fn manifests_1(k8s: Client) -> Result<()> {
    use kube_vigil::Manifest;

    let manifests = Manifest::read("deploy/")?;
    k8s.apply_manifests(&manifests).in_namespace("shop").field_manager("my-ci").await?;
    Ok(())
}

#[rustfmt::skip]
async fn operators_4(site: Object<Website>, cx: Context) -> Result<()> {
    if site.condition("Ready")?.is_none_or(|ready| ready.status != Some(true)) {
        cx.normal_event("Published", "the page is online");
    }
    cx.conditions().set("Ready", true, "Published", "").remove("Progressing").await?;
    Ok(())
}

#[rustfmt::skip]
mod operators_5 {
    use serde::{Deserialize, Serialize};

    #[derive(kube::CustomResource, Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
    #[kube(group = "example.com", version = "v1", kind = "Website", namespaced, status = "WebsiteStatus")]
    struct WebsiteSpec {
        content: String,
    }

    #[derive(Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
    struct WebsiteStatus {
        #[serde(default)]
        conditions: Vec<Condition>,
    }

    #[derive(Clone, Debug, Deserialize, Serialize, schemars::JsonSchema)]
    #[serde(rename_all = "camelCase")]
    struct Condition {
        r#type: String,
        status: String,
        reason: String,
        message: String,
        observed_generation: Option<i64>,
        last_transition_time: Option<String>,
    }

    fn main() -> serde_json::Result<()> {
        serde_json::to_writer(std::io::stdout(), &<Website as kube::CustomResourceExt>::crd())
    }
}

#[rustfmt::skip]
async fn namespaces_1(k8s: Client) -> Result<()> {
    use kube_vigil::reconcile;
    let sites = k8s.kind::<Website>().with_namespace_selector("tenant=true").cache().await?;
    let pages = k8s.kind::<ConfigMap>().with_namespace_selector("tenant=true").cache().await?;
    sites.reconcile(publish).owns(&pages).run_until(reconcile::stop_signal()).await?;
    Ok(())
}

#[rustfmt::skip]
async fn namespaces_2(k8s: Client) -> Result<()> {
    const OWNER: &str = "example.com/website";
    let sites = k8s.kind::<Website>().cache().index("uid", |site| [site.uid().to_owned()]).await?;
    let copies = k8s.kind::<ConfigMap>().with_label_exists(OWNER).cache().await?;
    let owners = sites.last_known();
    let reconciler = sites.reconcile(publish).watches(&copies, move |copy| {
        let found = owners.by_index("uid", copy.label(OWNER).unwrap_or_default());
        found.unwrap_or_default().into_iter().map(|site| site.key())
    });
    let reconciler = reconciler.finalizer("example.com/copies", |site, cx| async move {
        let all = cx.client().kind::<ConfigMap>();
        let ours = all.clone().with_label(OWNER, site.uid()).metadata_only().list().await?;
        for copy in ours {
            all.clone().in_namespace(copy.namespace().unwrap_or_default()).named(copy.name()).delete().await?;
        }
        Ok(Next::done())
    });
    Ok(())
}
