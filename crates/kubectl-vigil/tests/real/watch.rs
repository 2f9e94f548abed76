//! The stream of events, its reader and its end.

use std::io::Read;

use testkit::{Proxy, Reply, Writer, configmap};

use crate::harness::{Run, Stage};

#[tokio::test]
async fn events_stay_exact_through_resets() {
    let stage = Stage::shared().await;
    let writer = Writer::configmaps(&stage.admin, &stage.namespace);
    let mut run = stage.start("watch cm -o json");
    for _ in 0..3 {
        let seen = run.events().len();
        run.until("more events", async |run| run.events().len() > seen + 20).await;
        stage.relay.reset();
    }
    writer.stop().await;
    let state = stage.admin.state(&stage.configmaps).await;
    run.until("the server's state", async |run| *run.replay().state() == state).await;
}

#[tokio::test]
async fn an_outage_is_a_few_lines_however_many_retries_it_takes() {
    let stage = Stage::shared().await;
    let mut run = stage.start("watch cm -o json --status-events --retry-delay 20ms");
    stage.create("before").await;
    run.until_stdout("SYNCED").await;
    stage.create("streamed").await;
    run.until_stdout("streamed").await;
    stage.relay.refuse();
    let dialled = stage.relay.total_connections();
    run.until("retries", async |_| stage.relay.total_connections() > dialled + 8).await;
    stage.relay.heal();
    run.until_stderr("reconnected").await;
    assert_eq!(run.stderr().lines().count(), 2, "{}", run.stderr());
}

#[tokio::test]
async fn a_relist_prints_only_the_differences() {
    let stage = Stage::shared().await;
    for name in ["gone", "kept", "reborn"] {
        stage.create(name).await;
    }
    let proxy = Proxy::start(stage.plane);
    let mut run =
        stage.start(&format!("watch cm -o json --status-events -s https://{}", proxy.addr()));
    run.until_stdout("SYNCED").await;
    proxy.script(async |_| Reply::status(503, "ServiceUnavailable"));
    proxy.disconnect();
    run.until_stderr("503").await;
    stage.admin.delete(&stage.configmaps, "gone").await;
    stage.admin.delete(&stage.configmaps, "reborn").await;
    stage.create("reborn").await;
    let expired = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    proxy.script(move |call| {
        let expire = call.request.is_watch() && !expired.swap(true, std::sync::atomic::Ordering::SeqCst);
        async move { if expire { Reply::error_event(410, "Expired") } else { call.forward().await } }
    });

    let state = stage.admin.state(&stage.configmaps).await;
    run.until("the server's state", async |run| *run.replay().state() == state).await;
    let mut changes = run.summary().split_off(4);
    changes.sort();
    assert_eq!(changes, ["ADDED reborn", "DELETED gone (inferred)", "DELETED reborn (inferred)"]);
    assert!(run.events()[4..].iter().all(|event| event["object"]["kind"] == "ConfigMap"));
}

#[tokio::test]
async fn a_starting_version_and_metadata_only() {
    let stage = Stage::shared().await;
    stage.create("old").await;
    let version = stage.admin.version(&stage.configmaps).await;
    stage.create("new").await;
    let mut run =
        stage.start(&format!("watch cm -o json --metadata-only --resource-version {version}"));
    run.until_stdout("new").await;
    assert_eq!(run.summary(), ["ADDED new"]);
    assert_eq!(run.events()[0]["object"].get("data"), None);
}

/// More than the pipe and the watch's own buffer hold.
async fn fill(stage: &Stage<'_>) {
    for number in 0..40 {
        let large = configmap(&format!("large-{number}"), &"x".repeat(200_000));
        stage.admin.create(&stage.configmaps, &large).await;
    }
}

#[tokio::test]
async fn a_blocked_stdout_loses_nothing_and_blocks_no_probe() {
    let stage = Stage::shared().await;
    let mut run = Run::unread(&mut stage.command("watch cm -o json --admin-addr 0"));
    run.until("readiness", async |run| run.probe("/readyz").await.0 == 200).await;
    fill(&stage).await;
    for _ in 0..20 {
        stage.admin.touch(&stage.configmaps, "large-0").await;
    }
    stage.create("the-end").await;
    assert_eq!(run.probe("/livez").await.0, 200);
    run.read_stdout();
    run.until_stdout("the-end").await;
    assert_eq!(run.replay().events(), 61);
}

#[cfg(unix)]
#[tokio::test]
async fn signals_end_it_even_while_stdout_is_blocked() {
    use rustix::process::Signal;
    let stage = Stage::shared().await;
    stage.admin.create(&stage.configmaps, &configmap("large", &"x".repeat(900_000))).await;
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let mut run = Run::unread(&mut stage.command("watch cm -o json"));
        let mut stdout = run.take_stdout();
        stdout.read_exact(&mut [0]).unwrap();
        run.signal(signal);
        assert_eq!((run.exit_code().await, run.stderr()), (Some(code), String::new()));
    }
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let mut run = Run::unread(&mut stage.command("watch cm -o name"));
    run.take_stdout().read_exact(&mut [0]).unwrap();
    // Linux notices without a further write.
    #[cfg(not(target_os = "linux"))]
    stage.create("two").await;
    assert_eq!((run.exit_code().await, run.stderr()), (Some(0), String::new()));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_stdout_is_an_error() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let mut shell = stage.plane.command("sh", &stage.kubeconfig);
    shell.args(["-c", "exec \"$0\" watch cm >/dev/full", crate::harness::BINARY]);
    Run::start(&mut shell).fails(1, &["cannot write to stdout"]).await;
}

#[tokio::test]
async fn several_namespaces_are_watched_and_a_refused_one_is_named() {
    let (stage, other) = (Stage::shared().await, Stage::shared().await);
    let (ours, theirs, user) = (&stage.namespace, &other.namespace, stage.plane.user());
    stage.create("ours").await;
    other.create("theirs").await;
    let label = serde_json::json!({"metadata": {"labels": {ours: "yes"}}});
    let mut selected = stage.start(&format!("watch cm --namespace-selector {ours}"));
    stage.admin.patch("/api/v1/namespaces", theirs, &label).await;
    selected.until_stdout("theirs").await;
    assert!(selected.stdout().contains(theirs) && !selected.stdout().contains("ours"));

    stage.admin.grant(&user, ours, "configmaps", &["list", "watch"]).await;
    let line = format!("-n {ours} watch cm -n {theirs} -o json --token {}", user.token);
    let mut run = stage.start(&line);
    run.until_stdout("ours").await;
    run.until_stderr(&format!("the namespace {theirs} is held back")).await;
    let mut changes = stage.start(&format!("{line} --watch-only"));
    let touch_until_shown = async |run: &Run| {
        stage.admin.touch(&stage.configmaps, "ours").await;
        !run.events().is_empty()
    };
    changes.until("a change", touch_until_shown).await;
    assert_eq!(changes.summary()[0], "MODIFIED ours");

    assert_eq!(stage.start(&format!("{line} --timeout 1s")).exit_code().await, Some(4));
    let wait = format!("wait cm --all --for create -n {ours} -n {theirs}");
    stage.start(&wait).fails(2, &["only watch takes several"]).await;
}
