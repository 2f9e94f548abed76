use std::time::Duration;

use kube_vigil::ErrorKind;
use serde_json::json;
use testkit::{eventually, soon};

use crate::{Stage, details};

#[tokio::test]
async fn a_fault_of_the_lookup_shows_in_the_notices_and_the_health_and_is_waited_out() {
    let stage = Stage::new().await;
    stage.relay.refuse();
    let session = stage.session("cache", json!({}));
    let mend = async {
        let notice = soon("a notice", session.next_notice()).await.unwrap();
        let health = session.health();
        assert_eq!([&notice["type"], &health["state"]], ["NetworkError", "syncing"]);
        assert_eq!(health["lastError"]["kind"], "Network");
        stage.relay.heal();
    };
    let (store, ()) = tokio::join!(session.cache(), mend);
    assert_eq!(store.unwrap().cache.len().unwrap(), 0);
}

#[tokio::test]
async fn a_close_ends_a_pending_start_and_the_notices() {
    let stage = Stage::new().await;
    stage.relay.refuse();
    let session = stage.session("watch", json!({}));
    let close = async {
        session.next_notice().await;
        session.close();
    };
    let (feed, ()) = tokio::join!(session.watch(None), close);
    assert_eq!(details(feed.err().unwrap()).0, "Closed");
    soon("the last notice", async { while session.next_notice().await.is_some() {} }).await;
    assert_eq!(session.health()["state"], "ended");
}

#[tokio::test]
async fn a_closed_session_s_store_refuses_reads_at_once() {
    let stage = Stage::new().await;
    let session = stage.session("cache", json!({}));
    let store = session.cache().await.unwrap().cache;
    assert_eq!(details(session.cache().await.unwrap_err()).0, "InvalidInput");
    assert_eq!(store.len().unwrap(), 0);
    session.close();
    assert_eq!(store.len().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn open_sessions_share_a_connection_until_the_kubeconfig_changes() {
    let (stage, other) = (Stage::new().await, Stage::new().await);
    let sessions = [(); 3].map(|()| stage.session("cache", json!({})));
    let stores = tokio::try_join!(sessions[0].cache(), sessions[1].cache()).unwrap();
    stores.0.cache.catch_up(Duration::from_secs(30)).await.unwrap();
    assert_eq!(stage.relay.total_connections(), 1);

    other.create("a").await;
    std::fs::copy(&other.kubeconfig, &stage.kubeconfig).unwrap();
    assert_eq!(sessions[2].cache().await.unwrap().cache.len().unwrap(), 1);
    sessions[..2].iter().for_each(|session| session.close());
    eventually("the connection to close", async || stage.relay.open_connections() == 0).await;
}

#[tokio::test]
async fn a_wait_refuses_a_bad_condition_without_the_server() {
    let stage = Stage::new().await;
    for (conditions, options) in [
        (r#""redy""#, json!({})),
        ("[]", json!({})),
        ("[7]", json!({})),
        (r#""create""#, json!({"FAIL_ON": ["redy"]})),
    ] {
        let error = stage.session("wait", options).wait(conditions).await.unwrap_err();
        assert_eq!(details(error).0, "InvalidInput");
    }
    assert_eq!(stage.relay.total_connections(), 0);
}

#[tokio::test]
async fn a_connection_whose_kubeconfig_was_renewed_serves_no_session_with_the_old_one() {
    let stage = Stage::new().await;
    let text = std::fs::read_to_string(&stage.kubeconfig).unwrap();
    let sessions = [(); 3].map(|()| stage.session("dropIn", json!({"KUBECONFIG_TEXT": text})));
    let mut connections = Vec::new();
    for (session, renewed) in sessions.iter().zip([&text, &format!("{text}\n"), &text]) {
        assert_eq!(crate::next_event(&session.watch(None).await.unwrap()).await, "SYNCED");
        connections.push(stage.relay.total_connections());
        session.renew(renewed.clone());
    }
    assert_eq!(connections, [1, 1, 2]);
}
