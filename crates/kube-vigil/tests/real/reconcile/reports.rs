//! What a call tells of its object: Events and conditions.

use kube_vigil::{ApiKind, reconcile::Next};
use serde_json::json;
use testkit::path;

use super::{Log, start};
use crate::stage::Stage;

#[tokio::test]
async fn events_are_merged_and_written_by_the_stop_and_a_refusal_fails_no_call() {
    let stage = Stage::shared().await;
    let (site, user) = (stage.create("site").await, stage.plane.user());
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
    for (verbs, expected) in [(&[][..], 0), (&["create", "patch"], 2)] {
        stage.admin.grant(&user, &stage.namespace, "events", verbs).await;
        let (sites, log) = (stage.as_user(&user).await.cache().await.unwrap(), Log::default());
        let calls = log.clone();
        let running = start(sites.reconcile(move |_, cx| {
            (0..3).for_each(|_| cx.warning_event("Failed", "no \"page\""));
            cx.normal_event("Published", &"é".repeat(2000));
            calls.note(format!("call after {} failures", cx.failures()));
            async { Ok(Next::done()) }
        }));
        assert_eq!(log.take_at("call after 0 failures").await.len(), 1);
        let events = async || stage.admin.list(&path("events", &stage.namespace)).await;
        testkit::eventually("the Events", async || events().await.len() == expected).await;
        running.stop().await;
        assert_eq!(log.lines(), [""; 0]);
    }
    let events = stage.admin.list(&path("events", &stage.namespace)).await;
    let failed = events.iter().find(|it| it["reason"] == "Failed").unwrap();
    assert_eq!(
        json!([
            failed["type"],
            failed["count"],
            failed["message"],
            failed["involvedObject"]["uid"]
        ]),
        json!(["Warning", 3, "no \"page\"", site["metadata"]["uid"]])
    );
}

#[tokio::test]
async fn several_conditions_change_in_one_write() {
    let stage = Stage::shared().await;
    let group = format!("{}.example.com", stage.namespace);
    stage.admin.install_kind(&group, "Site").await;
    let sites_path = format!("/apis/{group}/v1/namespaces/{}/sites", stage.namespace);
    let version = format!("{group}/v1");
    let site = json!({"apiVersion": version, "kind": "Site", "metadata": {"name": "a"}});
    stage.admin.create(&sites_path, &site).await;
    let conditions = json!([{"type": "Theirs"}, {"type": "Old", "status": "True"}]);
    stage.admin.set_status(&sites_path, "a", &json!({"conditions": conditions})).await;

    let k8s = stage.client(stage.plane.addr()).await;
    let query = k8s.dynamic(ApiKind::namespaced(&version, "Site", "sites"));
    let (sites, log) = (query.cache().await.unwrap(), Log::default());
    let calls = log.clone();
    let running = start(sites.reconcile(move |site, cx| {
        let log = calls.clone();
        async move {
            let both = cx.conditions().set("Ready", false, "Waiting", "").set("Live", None, "", "");
            both.set("Ready", true, "Done", "").remove("Old").remove("Never").await?;
            let seen = ["Theirs", "Old", "Ready", "Live"].map(|it| site.condition(it).unwrap());
            log.note(format!(
                "{:?}",
                seen.map(|it| it.map(|it| (it.status, it.observed_generation)))
            ));
            Ok(Next::done())
        }
    }));
    let before = "[Some((None, None)), Some((Some(true), None)), None, None]";
    let after = "[Some((None, None)), None, Some((Some(true), Some(1))), Some((None, Some(1)))]";
    assert_eq!(log.take_at(after).await, [after, before]);
    running.stop().await;

    let partial = query.metadata_only().cache().await.unwrap().list().unwrap();
    assert!(partial[0].condition("Ready").is_err());
}
