//! The command passes no old data as current.

use std::time::Duration;

use testkit::{ControlPlane, Nginx, Proxy, eventually};

use crate::harness::{Run, Stage};

#[tokio::test]
async fn status_events_and_metrics_carry_the_age() {
    let stage = Stage::shared().await;
    let mut run = stage.start("watch cm -o json --status-events --max-staleness 5s --admin-addr 0");
    run.until_stdout("SYNCED").await;
    let metrics = run.probe("/metrics").await.1;
    let value =
        |name: &str| metrics.lines().find(|it| it.starts_with(name)).unwrap().rsplit(' ').next();
    assert!(value("kube_vigil_age_seconds{").unwrap().parse::<f64>().unwrap() > 0.0);
    assert_eq!(value("kube_vigil_age_proven{"), Some("1"));
    stage.relay.refuse();
    run.until_stdout("STALE").await;
    let ages: Vec<_> = run.events().iter().map(|it| it["ageSeconds"].as_f64().unwrap()).collect();
    assert!(ages[0] < ages[1] && ages[1] >= 5.0, "{ages:?}");
}

#[tokio::test]
async fn a_miss_is_stale_everywhere_until_it_is_repaired() {
    let stage = Stage::shared().await;
    let upstream = Proxy::start(stage.plane);
    stage.relay.switch_to(upstream.addr());
    upstream.script(|call| async move {
        let is_audit = call.header("accept").is_some_and(|accept| accept.contains("Metadata"));
        if call.param("resourceVersionMatch") == Some("Exact") && !is_audit {
            std::future::pending::<()>().await;
        }
        let is_watch = call.is_watch();
        let reply = call.forward().await;
        if is_watch { reply.without_events("lost") } else { reply }
    });
    let mut run =
        stage.start("watch cm -o json --status-events --audit-interval 2s --admin-addr 0");
    run.until_stdout("SYNCED").await;
    stage.create("lost").await;
    run.until_stdout("STALE").await;
    assert_eq!(run.probe("/readyz").await.0, 503);
    let metrics = run.probe("/metrics").await.1;
    assert!(metrics.lines().any(|it| it.starts_with("kube_vigil_stale{") && it.ends_with(" 1")));
}

#[tokio::test]
async fn a_wait_takes_a_last_look_at_what_a_front_holds_back() {
    let stage = Stage::shared().await;
    let upstream = Proxy::start(stage.plane);
    let nginx = Nginx::start(stage.plane, upstream.addr(), false, "").await;
    stage.relay.switch_to(nginx.addr());
    let mut run = stage.start("wait cm/late --for create --timeout 12s");
    eventually("the watch", async || upstream.watches().iter().any(|it| !it.is_streaming_list()))
        .await;
    stage.create("late").await;
    assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
}

#[tokio::test]
async fn a_wait_does_not_pass_on_a_state_that_was_over_long_ago() {
    let stage = Stage::shared().await;
    stage.create("gate").await;
    let set = async |value: &str| {
        let patch = serde_json::json!({"data": {"gate": value}});
        stage.admin.patch(&stage.configmaps, "gate", &patch).await;
    };
    let mut run =
        stage.start("wait cm/gate --for jsonpath={.data.gate}=open --max-staleness 5s -v 1");
    run.until_stderr("listed 1").await;
    stage.relay.refuse();
    set("open").await;
    set("closed").await;
    run.until_stderr("stale").await;
    stage.relay.heal();
    run.until_stderr("current again").await;
    assert!(!run.is_over(), "{}", run.stdout());
    set("open").await;
    assert_eq!(run.exit_code().await, Some(0));
    assert!(!run.stderr().contains("ERROR"), "{}", run.stderr());
}

#[tokio::test]
async fn a_role_that_may_only_watch_resumes_from_its_state_file() {
    let plane = ControlPlane::without_streaming_lists().await;
    let stage = Stage::on(&plane).await;
    let (user, state) = (stage.plane.user(), stage.file("state"));
    let line = format!("watch cm -o json --status-events --token {} --state", user.token);
    let start = || Run::start(stage.command(&line).arg(&state));
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
    let mut run = start();
    run.until_stdout("SYNCED").await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    run.kill().await;

    stage.admin.grant(&user, &stage.namespace, "configmaps", &["watch"]).await;
    stage.create("missed").await;
    let mut run = start();
    run.until_stdout("SYNCED").await;
    assert_eq!(run.summary(), ["ADDED missed", "SYNCED"]);
    assert!(run.events()[1]["unproven"].as_str().unwrap().contains("list"));
    run.until_stderr("the view's age is unproven").await;
}

#[tokio::test]
async fn a_watch_that_restarts_more_often_than_its_audit_interval_finds_an_overtaken_restore() {
    let plane = ControlPlane::private(&["--watch-cache=false"]).await;
    let stage = Stage::on(&plane).await;
    let state = stage.file("state");
    let until_synced = async || {
        let line = "watch cm -o json --status-events --audit-interval 15s --state";
        let mut run = Run::start(stage.command(line).arg(&state));
        run.until_stdout("SYNCED").await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        run.kill().await;
        run.summary()
    };
    let backup = plane.backup();
    stage.create("undone").await;
    assert_eq!(until_synced().await, ["ADDED undone", "SYNCED"]);
    plane.restore(&backup).await;
    for _ in 0..30 {
        stage.admin.namespace().await;
    }
    eventually("the deletion", async || {
        until_synced().await.contains(&"DELETED undone (inferred)".into())
    })
    .await;
}
