//! Filters, starting versions, retry limits and ids.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube_vigil::{ApiKind, DurationExt, Error, ErrorKind, Event, Notice, Query, State};
use serde_json::{Value, json};
use testkit::{ControlPlane, Proxy, Relay, Reply, soon};

use crate::stage::{Consumer, Stage, follow, hear, script_paged};

async fn ending<K: 'static>(query: Query<K>) -> Error {
    let mut watch = query.watch();
    let error = soon("the end", watch.next()).await.unwrap().unwrap_err();
    assert!(watch.next().await.is_none());
    assert_eq!(watch.health().state, State::Ended);
    error
}

#[tokio::test]
async fn filters_add_up_and_leaving_one_is_a_deletion() {
    let stage = Stage::shared().await;
    stage.create_many(3).await;
    let label = async |name, value: Value| {
        stage
            .admin
            .patch(&stage.path, name, &json!({"metadata": {"labels": {"tier": value}}}))
            .await
    };
    let query = stage.direct().await.with_label("tier", "web");
    let (mut by_label, _) = follow(query.clone()).await;
    let (mut by_name, _) = follow(query.clone().named("item-0001")).await;
    let (mut by_field, _) =
        follow(query.with_field("metadata.name", "item-0002").metadata_only()).await;

    for name in ["item-0000", "item-0001", "item-0002"] {
        label(name, json!("web")).await;
        assert_eq!(by_label.next().await.object().unwrap().label("tier"), Some("web"));
    }
    label("item-0001", Value::Null).await;
    assert_eq!(by_name.next().await.id().unwrap().name(), "item-0001");
    assert!(matches!(by_name.next().await, Event::Deleted { last: Some(_), inferred: false, .. }));
    let metadata: Value = by_field.next().await.object().unwrap().view().unwrap();
    assert_eq!(
        (&metadata["metadata"]["name"], &metadata["data"]),
        (&json!("item-0002"), &Value::Null)
    );
}

#[tokio::test]
async fn a_starting_version_is_the_baseline_for_a_later_relist() {
    let stage = Stage::shared().await;
    stage.create_many(3).await;
    let version = stage.admin.version(&stage.path).await;
    stage.touch("item-0000").await;
    stage.delete("item-0001").await;

    for history_is_gone in [false, true] {
        let proxy = Proxy::start(stage.plane);
        script_paged(&proxy, move |call, watches| async move {
            if history_is_gone && call.is_watch() && watches == 0 {
                Reply::error_event(410, "Expired")
            } else {
                call.forward().await
            }
        });
        let mut watch = stage.via(proxy.addr()).await.from_version(&version).watch();
        let mut next = async || soon("an event", watch.next()).await.unwrap().unwrap();
        assert!(matches!(next().await, Event::Synced));
        assert!(
            matches!(next().await, Event::Modified { object, .. } if object.name() == "item-0000")
        );
        let deletion = next().await;
        assert!(
            matches!(&deletion, Event::Deleted { id, inferred, .. } if id.name() == "item-0001" && *inferred == history_is_gone)
        );
    }
}

#[tokio::test]
async fn a_starting_version_that_the_server_lacks_is_an_error_or_a_relist() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    let version = stage.admin.version(&stage.path).await;
    stage.create_many(2).await;
    plane.expire().await;
    for version in [&*version, "999999999"] {
        let query = stage.direct().await.from_version(version);
        let error = ending(query.clone()).await;
        assert_eq!(error.kind(), ErrorKind::VersionExpired, "{error}");
        assert_eq!(Consumer::synced(query.relist_if_expired().watch()).await.replay.events(), 2);
    }
    let error = ending(stage.direct().await.from_version("yesterday")).await;
    assert!(error.to_string().contains("yesterday"), "{error}");
}

#[tokio::test]
async fn what_retrying_cannot_mend_ends_the_watch_before_its_first_sync() {
    let stage = Stage::shared().await;
    let client = stage.client(stage.plane.addr()).await;
    let error = ending(stage.direct().await.with_field("spec.colour", "red")).await;
    assert!(error.to_string().contains("spec.colour"), "{error}");
    assert!(
        ending(client.dynamic(ApiKind::namespaced("v1", "Nothing", "nothings")))
            .await
            .is_not_found()
    );
    assert_eq!(
        ending(stage.direct().await.in_namespace("second")).await.kind(),
        ErrorKind::InvalidInput
    );
    let error = ending(stage.direct().await.max_staleness(1.seconds())).await;
    assert!(error.to_string().contains("5s or more"), "{error}");

    let unwatchable = ApiKind::cluster_scoped("v1", "ComponentStatus", "componentstatuses");
    let error = ending(stage.client(stage.plane.addr()).await.dynamic(unwatchable)).await;
    assert!(
        ["405", "no resourceVersion"].iter().any(|cause| error.to_string().contains(cause)),
        "{error}"
    );

    let impostor = Proxy::serving(stage.plane, &testkit::Authority::generate().loopback(), &["h2"]);
    assert_eq!(ending(stage.via(impostor.addr()).await).await.kind(), ErrorKind::Certificate);
    assert!(impostor.requests().is_empty());
}

#[tokio::test]
async fn the_retry_limit_ends_the_watch_with_the_cause() {
    let stage = Stage::shared().await;
    let relay = Relay::start(stage.plane.addr());
    let (mut consumer, mut notices) =
        follow(stage.via(relay.addr()).await.retry_limit(2).retry_delay(10.milliseconds())).await;
    hear(&mut notices, "connected").await;
    relay.refuse();
    let error = soon("the end", consumer.events.next()).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::GaveUp);
    assert!(error.to_string().contains("after 3 failures in a row: "), "{error}");

    let mut story = Vec::new();
    while let Some(notice) = notices.next().await {
        story.extend(match notice {
            Notice::NetworkError { .. } => Some("error".into()),
            Notice::FailureCountChanged { count, .. } => Some(format!("count {count}")),
            Notice::ReconnectPending { attempt, delay, .. } if delay >= 10.milliseconds() => {
                Some(format!("wait {attempt}"))
            }
            Notice::Reconnecting { attempt, .. } => Some(format!("retry {attempt}")),
            Notice::GaveUp { .. } => Some("gave up".into()),
            _ => None,
        });
    }
    let expected =
        "error, count 1, wait 1, retry 1, error, count 2, wait 2, retry 2, error, count 3, gave up";
    assert_eq!(story.join(", "), expected);
}

#[tokio::test]
async fn the_id_follows_from_path_and_selectors_alone() {
    let stage = Stage::shared().await;
    let client = stage.client(stage.plane.addr()).await;
    let pods = client.kind::<Pod>().in_namespace("ci");
    let id = |query: Query<Pod>| query.watch().id().to_owned();
    // Checkpoints are filed under it, so this value must never change.
    assert_eq!(id(pods.clone().with_label("a", "1").with_label("b", "2")), "d671567f6763");
    assert_eq!(
        id(pods.clone().with_label("b", "2").with_label("a", "1").retry_limit(1)),
        "d671567f6763"
    );
    assert_ne!(id(pods.clone().named("a")), id(pods.clone()));
    assert_ne!(client.kind::<ConfigMap>().in_namespace("ci").watch().id(), id(pods));
}
