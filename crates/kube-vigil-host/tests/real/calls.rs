use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kube_vigil_host::{Feed, Mirror};
use serde_json::json;
use testkit::eventually;

use crate::{Stage, next_event, next_item, summary};

/// Gives the call's number.
async fn expect_call(feed: &Feed, event: &str) -> u64 {
    let item = next_item(feed).await.unwrap().unwrap();
    assert_eq!(summary(&item["event"]), event);
    item["call"].as_u64().unwrap()
}

fn failure() -> Option<String> {
    Some("it threw".into())
}

#[tokio::test]
async fn a_failed_call_holds_up_no_sync_and_comes_again_after_the_delay() {
    let stage = Stage::new().await;
    stage.create("a").await;
    let session = stage.session("dropIn", json!({"RETRY_DELAY": 1000}));
    let feed = session.call_back(&Mirror::default()).await.unwrap();
    assert_eq!(next_event(&feed).await, "LISTED");
    let call = expect_call(&feed, "ADDED a first").await;
    let failed_at = Instant::now();
    feed.settle(call, failure());
    assert_eq!(next_event(&feed).await, "SYNCED");
    expect_call(&feed, "ADDED a first").await;
    assert!(failed_at.elapsed() >= Duration::from_secs(1));
    assert!(session.health()["consumerLagSeconds"].as_f64() >= Some(1.0));
    session.close();
    assert!(next_item(&feed).await.is_none());
}

#[tokio::test]
async fn a_change_ends_the_rest_and_a_deletion_gets_a_last_try_before_its_successor() {
    let stage = Stage::new().await;
    let session = stage.session("dropIn", json!({"RETRY_DELAY": 3_600_000}));
    let feed = session.call_back(&Mirror::default()).await.unwrap();
    assert_eq!([next_event(&feed).await, next_event(&feed).await], ["LISTED", "SYNCED"]);
    let expect = async |event, outcome| feed.settle(expect_call(&feed, event).await, outcome);
    stage.create("a").await;
    expect("ADDED a first", failure()).await;
    stage.set("a", "second").await;
    expect("MODIFIED a second", failure()).await;
    stage.delete("a").await;
    expect("DELETED a second", failure()).await;
    stage.create("a").await;
    expect("DELETED a second", failure()).await;
    expect("ADDED a first", None).await;
}

#[tokio::test]
async fn a_deletion_that_fails_with_its_successor_already_waiting_gets_a_last_try() {
    let stage = Stage::new().await;
    let session = stage.session("dropIn", json!({"RETRY_DELAY": 3_600_000}));
    let feed = session.call_back(&Mirror::default()).await.unwrap();
    assert_eq!([next_event(&feed).await, next_event(&feed).await], ["LISTED", "SYNCED"]);
    stage.create("a").await;
    feed.settle(expect_call(&feed, "ADDED a first").await, None);
    stage.delete("a").await;
    let deletion = expect_call(&feed, "DELETED a first").await;
    stage.create("a").await;
    stage.create("later").await;
    expect_call(&feed, "ADDED later first").await;
    feed.settle(deletion, failure());
    feed.settle(expect_call(&feed, "DELETED a first").await, failure());
    expect_call(&feed, "ADDED a first").await;
}

#[tokio::test]
async fn calls_that_do_not_return_hold_the_watch_up_and_lose_nothing() {
    const WRITES: usize = 4200;
    let (stage, mirror) = (Stage::new().await, Mirror::default());
    let session = stage.session("dropIn", json!({}));
    let feed = session.call_back(&mirror).await.unwrap();
    assert_eq!([next_event(&feed).await, next_event(&feed).await], ["LISTED", "SYNCED"]);
    let create = async |number| stage.create(&format!("n{number}")).await;
    stream::iter(0..WRITES).for_each_concurrent(8, create).await;
    let mut calls = Vec::new();
    while calls.len() < 4096 {
        calls.push(next_item(&feed).await.unwrap().unwrap()["call"].as_u64().unwrap());
    }
    eventually("the rest to wait", async || session.health()["objects"] == WRITES).await;
    assert!(feed.take().is_pending());
    assert_eq!(mirror.list().len(), 4096);
    calls.into_iter().for_each(|call| feed.settle(call, None));
    for _ in 4096..WRITES {
        assert_eq!(next_event(&feed).await, "CALL");
    }
}
