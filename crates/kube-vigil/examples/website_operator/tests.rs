//! The operator on a cluster in memory: `cargo test --example website_operator --all-features`.

use kube_vigil::{
    DurationExt, ObjectKey, Result,
    testing::{Cluster, api_error},
};

use super::*;

/// Runs the operator, and gives it one Website.
async fn start() -> Result<(Cluster, ObjectKey)> {
    let cluster = Cluster::start().await?;
    tokio::spawn(operator(&cluster.client()).await?.run_until(std::future::pending::<()>()));
    let site = Website::new("shop", WebsiteSpec { content: "open".into(), replicas: 2 });
    let key = cluster.feed::<Website>().put(site).await?.key();
    Ok((cluster, key))
}

fn writes(cluster: &Cluster) -> Vec<String> {
    cluster.take_writes().iter().map(ToString::to_string).collect()
}

fn page(cluster: &Cluster, key: &ObjectKey) -> Value {
    let page: Value = cluster.feed::<ConfigMap>().get(key).unwrap().view().unwrap();
    page["data"]["index.html"].clone()
}

fn readiness(cluster: &Cluster, key: &ObjectKey) -> Value {
    let site: Value = cluster.feed::<Website>().get(key).unwrap().view().unwrap();
    site["status"]["conditions"][0]["status"].clone()
}

#[tokio::test(start_paused = true)]
async fn a_site_gets_its_children_and_is_ready_when_its_pods_are() -> Result<()> {
    let (cluster, shop) = start().await?;
    let expected = [
        "apply configmaps default/shop",
        "apply deployments.apps default/shop",
        "patch websites.example.com/status default/shop",
    ];
    assert_eq!(writes(&cluster), expected);
    assert_eq!(page(&cluster, &shop), "open");
    assert_eq!(readiness(&cluster, &shop), "False");

    cluster.feed::<Deployment>().patch(&shop, json!({"status": {"readyReplicas": 2}})).await?;
    assert_eq!(readiness(&cluster, &shop), "True");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_deleted_page_comes_back_also_after_a_failed_write() -> Result<()> {
    let (cluster, shop) = start().await?;
    let pages = cluster.feed::<ConfigMap>();
    pages.fail_next_write(api_error(500, "InternalError", "etcd is busy"));
    pages.delete(&shop).await?;
    assert!(pages.get(&shop).is_none());

    tokio::time::sleep(5.seconds()).await;
    assert_eq!(page(&cluster, &shop), "open");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nothing_is_written_while_a_view_is_stale() -> Result<()> {
    let (cluster, shop) = start().await?;
    cluster.feed::<Deployment>().go_stale().await?;
    cluster.take_writes();
    cluster.feed::<Website>().patch(&shop, json!({"spec": {"content": "closed"}})).await?;
    tokio::time::sleep(1.minutes()).await;
    assert!(cluster.take_writes().is_empty());

    cluster.feed::<Deployment>().go_live().await?;
    assert_eq!(page(&cluster, &shop), "closed");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn another_owners_page_is_left_alone() -> Result<()> {
    let (cluster, _) = start().await?;
    let theirs = json!({"metadata": {"name": "blog"}, "data": {"index.html": "theirs"}});
    let blog = cluster.feed::<ConfigMap>().put(theirs).await?.key();
    let site = Website::new("blog", WebsiteSpec { content: "ours".into(), replicas: 1 });
    cluster.feed::<Website>().put(site).await?;
    assert_eq!(page(&cluster, &blog), "theirs");
    Ok(())
}
