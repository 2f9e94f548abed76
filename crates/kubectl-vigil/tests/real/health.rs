//! Staleness as probes, scripts and exit codes see it.

use testkit::Proxy;

use crate::harness::Stage;

#[tokio::test]
async fn staleness_shows_in_the_probes_and_the_stream() {
    let stage = Stage::shared().await;
    let mut run = stage.start("watch cm -o json --status-events --max-staleness 5s --admin-addr 0");
    run.until("readiness", async |run| run.probe("/readyz").await == (200, "ok\n".into())).await;
    stage.relay.refuse();
    run.until_stdout("STALE").await;
    let (code, reason) = run.probe("/readyz").await;
    assert!(code == 503 && reason.contains("stale"), "{code} {reason}");
    assert_eq!(run.probe("/livez").await.0, 200);
    assert_eq!(run.probe("/elsewhere").await.0, 404);

    stage.create("missed").await;
    stage.relay.heal();
    run.until_stdout("LIVE").await;
    assert_eq!(run.summary()[..4], ["SYNCED", "STALE", "ADDED missed", "LIVE"]);
    assert_eq!(run.probe("/readyz").await.0, 200);
}

#[tokio::test]
async fn it_gives_up_when_asked_to() {
    let stage = Stage::shared().await;
    let flags = ["--max-staleness 5s --give-up-after 8s", "--retry-max 2 --retry-delay 10ms"];
    let mut runs = flags.map(|flags| stage.start(&format!("watch cm --status-events {flags}")));
    for run in &mut runs {
        run.until_stdout("SYNCED").await;
    }
    stage.relay.refuse();
    for run in &mut runs {
        assert_eq!(run.exit_code().await, Some(1));
        assert_eq!(run.stderr().matches("gave up").count(), 1, "{}", run.stderr());
    }
}

#[tokio::test]
async fn routine_renewals_are_silent() {
    let stage = Stage::shared().await;
    let proxy = Proxy::start(stage.plane);
    let line =
        format!("watch cm -o json --status-events --max-staleness 5s -s https://{}", proxy.addr());
    let mut run = stage.start(&line);
    let renewals = || proxy.watches().iter().filter(|watch| !watch.is_streaming_list()).count();
    run.until("two renewals", async |_| renewals() >= 3).await;
    assert_eq!((run.summary(), run.stderr()), (vec!["SYNCED".into()], String::new()));
}

#[tokio::test]
async fn a_taken_admin_port_fails_at_the_start() {
    let stage = Stage::shared().await;
    let line = format!("watch cm --admin-addr {}", stage.relay.addr());
    stage.start(&line).fails(1, &["cannot listen", "--admin-addr"]).await;
}
