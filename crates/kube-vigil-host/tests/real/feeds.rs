use kube_vigil_host::Feed;
use serde_json::json;
use testkit::{eventually, soon};

use crate::{Stage, details, next_event};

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
async fn a_restart_gives_the_differences_from_what_was_taken() {
    let stage = Stage::new().await;
    for name in ["changed", "gone", "replaced", "same"] {
        stage.create(name).await;
    }
    let first = stage.session("dropIn", json!({}));
    let (_, earlier) = first.subscribe(None).await.unwrap();
    assert_eq!(until_synced(&earlier).await.len(), 4);
    stage.create("untaken").await;
    assert!(soon("a batch", earlier.next_batch()).await);
    first.close();
    assert_eq!(earlier.take().unwrap(), None);

    stage.set("changed", "second").await;
    stage.delete("gone").await;
    stage.delete("replaced").await;
    stage.create("replaced").await;
    let second = stage.session("dropIn", json!({}));
    let mut events = until_synced(&second.subscribe(Some(&earlier)).await.unwrap().1).await;
    // The sort is stable, so it keeps the order of each name's events.
    events.sort_by_key(|event| event.split(' ').nth(1).map(str::to_owned));
    let expected = [
        "MODIFIED changed second",
        "DELETED gone first",
        "DELETED replaced first",
        "ADDED replaced first",
        "ADDED untaken first",
    ];
    assert_eq!(events, expected);
}

#[tokio::test]
async fn a_batch_that_the_program_is_busy_with_counts_as_lag() {
    let stage = Stage::new().await;
    let session = stage.session("watch", json!({}));
    let feed = session.watch().await.unwrap();
    assert_eq!(next_event(&feed).await, "SYNCED");
    eventually("lag", async || session.health()["consumerLagSeconds"].as_f64() > Some(0.3)).await;
}

#[tokio::test]
async fn a_live_watch_gives_what_waits_and_then_ends_at_its_timeout() {
    let stage = Stage::new().await;
    stage.create("a").await;
    let session = stage.session("dropIn", json!({"TIMEOUT": 6000}));
    let feed = session.watch().await.unwrap();
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert_eq!(until_synced(&feed).await, ["ADDED a first"]);
    assert!(!soon("the end", feed.next_batch()).await);
}

#[tokio::test]
async fn a_watch_that_is_not_live_at_its_timeout_ends_with_an_error() {
    let stage = Stage::new().await;
    let session = stage.session("dropIn", json!({"TIMEOUT": 6000}));
    let feed = session.watch().await.unwrap();
    assert_eq!(next_event(&feed).await, "SYNCED");
    stage.relay.refuse();
    assert!(soon("the error", feed.next_batch()).await);
    assert_eq!(details(feed.take().unwrap_err()).0, "Stale");

    let unstarted = stage.session("dropIn", json!({"TIMEOUT": 200})).watch().await;
    assert_eq!(details(unstarted.err().unwrap()).1, "the watch was syncing at its timeout");
}
