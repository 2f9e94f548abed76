use kube_vigil_host::{Feed, Mirror};
use serde_json::json;
use testkit::eventually;

use crate::{Stage, details, next_event, next_item};

async fn until_synced(feed: &Feed) -> Vec<String> {
    let mut events = Vec::new();
    loop {
        match next_event(feed).await {
            event if event == "SYNCED" => return events,
            event => events.push(event),
        }
    }
}

#[tokio::test]
async fn a_restart_goes_on_after_what_was_taken() {
    let (stage, mirror) = (Stage::new().await, Mirror::default());
    stage.create("a").await;
    let first = stage.session("dropIn", json!({}));
    let earlier = first.watch(Some(mirror.clone())).await.unwrap();
    assert_eq!(until_synced(&earlier).await, ["ADDED a first"]);
    stage.create("untaken").await;
    eventually("it to wait", async || first.health()["objects"] == 2).await;
    first.close();
    assert!(next_item(&earlier).await.is_none());
    assert_eq!(mirror.list().len(), 1);

    stage.delete("untaken").await;
    let second = stage.session("dropIn", json!({}));
    let events = until_synced(&second.watch(Some(mirror.clone())).await.unwrap()).await;
    assert_eq!(events, ["ADDED untaken first", "DELETED untaken first"]);
}

#[tokio::test]
async fn an_event_that_the_program_is_busy_with_counts_as_lag() {
    let stage = Stage::new().await;
    let session = stage.session("watch", json!({}));
    let feed = session.watch(None).await.unwrap();
    assert_eq!(next_event(&feed).await, "SYNCED");
    eventually("lag", async || session.health()["consumerLagSeconds"].as_f64() > Some(0.3)).await;
}

#[tokio::test]
async fn a_live_watch_gives_what_waits_and_then_ends_at_its_timeout() {
    let stage = Stage::new().await;
    stage.create("a").await;
    let session = stage.session("dropIn", json!({"TIMEOUT": 6000}));
    let feed = session.watch(None).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert_eq!(until_synced(&feed).await, ["ADDED a first"]);
    assert!(next_item(&feed).await.is_none());
}

#[tokio::test]
async fn a_watch_that_is_not_live_at_its_timeout_ends_with_an_error() {
    let stage = Stage::new().await;
    let session = stage.session("dropIn", json!({"TIMEOUT": 6000}));
    let feed = session.watch(None).await.unwrap();
    assert_eq!(next_event(&feed).await, "SYNCED");
    stage.relay.refuse();
    assert_eq!(details(next_item(&feed).await.unwrap().unwrap_err()).0, "Stale");

    let unstarted = stage.session("dropIn", json!({"TIMEOUT": 200})).watch(None).await;
    assert_eq!(details(unstarted.err().unwrap()).1, "the watch was syncing at its timeout");
}
