use kube_vigil_host::Session;
use serde_json::json;
use testkit::soon;

use crate::{Stage, details, host, next_item};

#[test]
fn a_bad_option_is_refused_by_the_name_that_the_host_has_for_it() {
    for (purpose, options, words) in [
        (
            "watch",
            json!({"max_staleness": 9000}),
            "unknown option max_staleness; expected one of NAMESPACE, ",
        ),
        ("watch", json!({"SYNC_TIMEOUT": 9000}), "unknown option SYNC_TIMEOUT"),
        ("cache", json!({"RETRY_LIMIT": 1}), "unknown option RETRY_LIMIT"),
        ("cache", json!({"NAME": null}), "NAME cannot be null"),
        ("cache", json!({"SYNC_TIMEOUT": 0}), "SYNC_TIMEOUT must be 1 ms or more"),
        ("wait", json!({"TIMEOUT": -1}), "TIMEOUT: expected a number of milliseconds"),
        ("wait", json!({"GIVE_UP_AFTER": 1e300}), "GIVE_UP_AFTER: expected a number"),
        ("wait", json!({"LABEL_SELECTOR": 7}), "LABEL_SELECTOR: invalid type"),
        ("wait", json!({"NAMESPACE": "a", "ALL_NAMESPACES": true}), "or ALL_NAMESPACES, not both"),
        ("logs", json!({"ALL_NAMESPACES": true}), "needs its namespace, so drop ALL_NAMESPACES"),
        ("wait", json!(null), "expected a map"),
    ] {
        let session = Session::new(purpose, r#""cm""#, &options.to_string(), host([].into()));
        let (kind, message) = details(session.err().expect(words));
        assert!(kind == "InvalidInput" && message.contains(words), "{kind}: {message}");
    }
}

#[tokio::test]
async fn the_library_s_refusal_is_respelled_in_the_error_the_notice_and_the_health() {
    let stage = Stage::new().await;
    let session = stage.session("watch", json!({"MAX_STALENESS": 30}));
    let feed = session.watch(None).await.unwrap();
    let expected = "MAX_STALENESS must be 5s or more, not 30ms";
    assert_eq!(details(next_item(&feed).await.unwrap().unwrap_err()).1, expected);
    let notice = soon("a notice", session.next_notice()).await.unwrap();
    assert_eq!(notice["error"]["message"], expected);
    assert_eq!(session.health()["lastError"]["message"], expected);
}

#[tokio::test]
async fn the_longest_durations_are_no_fault() {
    let (stage, long) = (Stage::new().await, 1e22);
    stage.create("a").await;
    let session = stage.session("dropIn", json!({"TIMEOUT": long}));
    assert_eq!(crate::next_event(&session.watch(None).await.unwrap()).await, "ADDED a first");
    let session = stage.session("wait", json!({"TIMEOUT": long}));
    assert_eq!(session.wait(r#""create""#).await.unwrap().len(), 1);
}
