//! What the proxy tells the program about its watches.

use serde_json::{Value, json};

use super::{Run, Sidecar, Stage, from_now, watch};

fn has_problem(text: &'static str) -> impl Fn(&Value) -> bool {
    move |status| status["healthy"] == false && status["problems"].to_string().contains(text)
}

#[tokio::test]
async fn a_watch_is_unhealthy_from_a_fault_until_its_successor_has_a_proof() {
    let stage = Stage::shared().await;
    let sidecar =
        Sidecar::start(&stage, "--max-staleness 5s --give-up-after 2s --admin-addr 0").await;
    let target = format!("{}&labelSelector=a%3Db", from_now(&stage).await);
    let events = sidecar.get(&target).await;
    let mut status =
        sidecar.until_status("a proof", |it| it["watches"][0]["state"] == "live").await;
    assert!(status["watches"][0]["ageSeconds"].take().as_f64().unwrap() <= 5.0);
    let row = json!({
        "resource": "configmaps", "namespace": stage.namespace, "labelSelector": "a=b", "fieldSelector": "",
        "state": "live", "ageSeconds": null, "unproven": null, "problem": null,
    });
    assert_eq!(status, json!({"healthy": true, "problems": [], "watches": [row]}));

    stage.relay.block();
    sidecar.until_status("staleness", has_problem("stale")).await;
    events.breaks().await;
    stage.relay.heal();
    testkit::eventually("readiness", async || sidecar.run.probe("/readyz").await.0 == 200).await;
    // The server answers again, but the client has no watch.
    let status = sidecar.status().await;
    let ended = &status["watches"][0];
    assert_eq!(
        json!([status["healthy"], ended["state"], ended["ageSeconds"]]),
        json!([false, "ended", null])
    );

    let events = sidecar.get(&target).await;
    let status = sidecar.until_status("health", |it| it["healthy"] == true).await;
    assert!(
        status["watches"][0]["ageSeconds"].is_number() && status["watches"][1].is_null(),
        "{status}"
    );
    drop(events);
    sidecar.until_status("an empty page", |it| it["watches"] == json!([])).await;
}

#[tokio::test]
async fn a_watch_that_cannot_be_proven_or_is_refused_has_no_age() {
    let plane = testkit::ControlPlane::without_streaming_lists().await;
    let mut stage = Stage::on(&plane).await;
    let user = stage.plane.user();
    stage.admin.grant(&user, &stage.namespace, "configmaps", &["watch"]).await;
    stage.kubeconfig = stage.plane.kubeconfig_as(stage.relay.addr(), &user);
    let sidecar = Sidecar::start(&stage, "--admin-addr 0").await;
    let _unproven = sidecar.get(&from_now(&stage).await).await;
    sidecar.get("/api/v1/secrets?watch=1").await.refused_with(403).await;
    let websocket =
        sidecar.request(&watch(&stage, "labelSelector=a")).header("connection", "Upgrade");
    let websocket = websocket.header("upgrade", "websocket").header("origin", "https://localhost");
    let websocket = websocket
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "a2V5a2V5a2V5a2V5a2V5aw==");
    let upgraded = sidecar.send(websocket, http_body_util::Full::default()).await;
    assert_eq!(upgraded.status(), 101);

    let status = sidecar.until_status("the verdict", has_problem("cannot be proven")).await;
    let rows = status["watches"].as_array().unwrap().iter();
    let rows: Vec<_> = rows
        .map(|it| json!([it["resource"], it["state"], it["ageSeconds"], it["unproven"]]))
        .collect();
    assert_eq!(
        json!(rows),
        json!([
            ["configmaps", "live", null, "mayNotList"],
            ["secrets", "ended", null, null],
            ["configmaps", null, null, null]
        ])
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_command_that_goes_around_the_proxy_is_told_so() {
    let stage = Stage::shared().await;
    let script = r#"curl -s "${VIGIL_STATUS_URL%/*/*}/status" "$VIGIL_STATUS_URL"; sleep 600"#;
    let mut run = Run::start(stage.command("proxy --admin-addr 0 -- sh -c").arg(script));
    run.until_stdout("healthy").await;
    let page =
        json!({"healthy": false, "problems": ["no request has come to the proxy"], "watches": []});
    assert_eq!(run.stdout(), format!("no such page\n{page}\n"));
    run.until_stderr("no request has come in 15s").await;
    assert!(run.probe("/metrics").await.1.contains("\nkube_vigil_proxy_requests_total 0\n"));
}
