use std::time::{Duration, Instant};

use kube_vigil_host::Feed;
use serde_json::json;
use testkit::soon;

use crate::{Stage, summary};

async fn next_call(feed: &Feed) -> String {
    summary(&soon("a call", feed.next_call()).await.unwrap().unwrap())
}

#[tokio::test]
async fn a_failed_call_holds_up_no_sync_and_comes_again_after_the_delay() {
    let stage = Stage::new().await;
    stage.create("a").await;
    let session = stage.session("dropIn", json!({"RETRY_DELAY": 1000}));
    let (_, feed) = session.subscribe(None).await.unwrap();
    assert_eq!(next_call(&feed).await, "ADDED a first");
    let failed_at = Instant::now();
    feed.failed();
    assert_eq!(next_call(&feed).await, "SYNCED");
    assert_eq!(next_call(&feed).await, "ADDED a first");
    assert!(failed_at.elapsed() >= Duration::from_secs(1));
    assert!(session.health()["consumerLagSeconds"].as_f64() >= Some(1.0));
    session.close();
    assert_eq!(feed.next_call().await.unwrap(), None);
}

#[tokio::test]
async fn a_change_ends_the_rest_and_no_successor_overtakes_a_deletion() {
    let stage = Stage::new().await;
    let session = stage.session("dropIn", json!({"RETRY_DELAY": 3_600_000}));
    let (_, feed) = session.subscribe(None).await.unwrap();
    assert_eq!(next_call(&feed).await, "SYNCED");
    let expect = async |call: &str, report: fn(&Feed)| {
        assert_eq!(next_call(&feed).await, call);
        report(&feed);
    };
    stage.create("a").await;
    expect("ADDED a first", Feed::failed).await;
    stage.set("a", "second").await;
    expect("ADDED a second", Feed::failed).await;
    stage.delete("a").await;
    expect("DELETED a second", Feed::failed).await;
    stage.create("a").await;
    expect("DELETED a second", Feed::failed).await;
    stage.create("b").await;
    expect("ADDED b first", Feed::done).await;
    stage.set("a", "third").await;
    expect("DELETED a second", Feed::done).await;
    expect("ADDED a third", Feed::done).await;
    stage.set("a", "fourth").await;
    expect("MODIFIED a fourth", Feed::done).await;
}
