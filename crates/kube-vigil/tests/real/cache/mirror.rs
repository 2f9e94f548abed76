//! What one consumer has taken, over several watches.

use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{Event, Mirror, Query};
use testkit::{ControlPlane, soon};

use crate::stage::Stage;

/// Starts a watch and applies its events up to `Synced`, or until `most` are taken.
async fn take(
    query: &Query<ConfigMap>,
    mirror: &mut Mirror<ConfigMap>,
    most: usize,
) -> Vec<String> {
    let (mut watch, mut log) = (query.watch_for(mirror), Vec::new());
    while log.len() < most {
        let event = mirror.apply(soon("an event", watch.next()).await.unwrap().unwrap());
        let Some(verb) = event.verb() else { break };
        let object = event.object().expect("even a deletion that a list shows has its last state");
        assert_eq!(object.decode().unwrap().metadata.name.as_deref(), Some(object.name()));
        assert!(!matches!(event, Event::Modified { old: None, .. }));
        log.push(format!("{} {}", verb.as_str(), object.name()));
    }
    log
}

#[tokio::test]
async fn a_new_watch_goes_on_after_any_event_with_none_lost_or_repeated() {
    let (stage, mut mirror) = (Stage::shared().await, Mirror::default());
    let query = stage.direct().await;
    stage.create("a").await;
    stage.create("b").await;
    assert_eq!(take(&query, &mut mirror, 1).await, ["ADDED a"]);
    assert_eq!(take(&query, &mut mirror, 9).await, ["ADDED b"]);
    stage.create("fleeting").await;
    stage.touch("a").await;
    stage.delete("fleeting").await;
    stage.delete("b").await;
    stage.create("b").await;
    for event in ["ADDED fleeting", "MODIFIED a", "DELETED fleeting", "DELETED b", "ADDED b"] {
        assert_eq!(take(&query, &mut mirror, 1).await, [event]);
    }
    assert_eq!(take(&query, &mut mirror, 9).await, [""; 0]);
}

#[tokio::test]
async fn a_lost_history_and_another_query_give_the_differences() {
    let plane = ControlPlane::private(&[]).await;
    let (stage, mut mirror) = (Stage::on(&plane).await, Mirror::default());
    let query = stage.direct().await;
    for name in ["changed", "gone", "same"] {
        stage.create(name).await;
    }
    assert_eq!(take(&query, &mut mirror, 9).await.len(), 3);
    stage.touch("changed").await;
    stage.touch("changed").await;
    stage.delete("gone").await;
    plane.expire().await;
    assert_eq!(take(&query, &mut mirror, 9).await, ["MODIFIED changed", "DELETED gone"]);
    assert_eq!(take(&query.named("same"), &mut mirror, 9).await, ["DELETED changed"]);
    assert_eq!(Vec::from_iter(mirror.objects().map(|it| it.name())), ["same"]);
}
