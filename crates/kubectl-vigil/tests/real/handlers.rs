//! `--state` and `-- HANDLER`.
#![cfg(unix)]

use std::{fs, path::Path};

use rustix::process::Signal;
use testkit::{ControlPlane, configmap, path, pod};

use crate::harness::{BINARY, Run, Stage};

/// The script gets `file` as `$0`.
fn with_script(stage: &Stage, flags: &str, script: &str, file: &Path) -> Run {
    Run::start(stage.command(&format!("watch cm {flags} -- sh -c")).arg(script).arg(file))
}

/// What a run prints until it has caught up, sorted.
pub async fn catch_up(stage: &Stage<'_>, words: &str, state: &Path) -> Vec<String> {
    let mut run =
        stage.start(&format!("watch {words} -o json --status-events --state {}", state.display()));
    let kinds = words.split(',').count();
    run.until("the sync", async |run| run.stdout().matches("SYNCED").count() == kinds).await;
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code().await, Some(143), "{}", run.stderr());
    let mut changes: Vec<_> = run.summary().into_iter().filter(|line| line != "SYNCED").collect();
    changes.sort();
    changes
}

#[tokio::test]
async fn a_handler_gets_the_event_and_no_shell() {
    let stage = Stage::shared().await;
    let created = stage.create("one").await;
    let script = r#"echo "$VIGIL_TYPE $VIGIL_RESOURCE $VIGIL_NAMESPACE $VIGIL_NAME $0"; cat"#;
    let mut run = with_script(&stage, "", script, Path::new("$(exit 1); *"));
    run.until_stdout("object").await;
    let stdout = run.stdout();
    let (words, event) = stdout.split_once('\n').unwrap();
    assert_eq!(words, format!("ADDED configmaps {} one $(exit 1); *", stage.namespace));
    assert_eq!(serde_json::from_str::<serde_json::Value>(event).unwrap()["object"], created);
}

#[tokio::test]
async fn failures_and_timeouts_are_retried_while_others_proceed() {
    let stage = Stage::shared().await;
    stage.create("fails").await;
    stage.create("hangs").await;
    // More than a pipe holds, for a handler that never reads it.
    stage.admin.create(&stage.configmaps, &configmap("works", &"x".repeat(500_000))).await;
    let mended = stage.file("mended");
    let script = r#"[ -e "$0" ] || case $VIGIL_NAME in fails) exit 7;; hangs) sleep 1000;; esac
        echo "done $VIGIL_NAME""#;
    let mut run = with_script(&stage, "--handler-timeout 1s --status-events", script, &mended);
    run.until_stdout("done works").await;
    run.until_stderr("exit status: 7").await;
    run.until_stderr("killed after 1s").await;
    assert!(!run.stdout().contains("SYNCED"));
    fs::write(&mended, "").unwrap();
    run.until_stdout("SYNCED").await;
    assert!(run.stdout().contains("done fails") && run.stdout().contains("done hangs"));
    // A surviving `sleep` would keep the pipes open, and this would never return.
    run.signal(Signal::INT);
    assert_eq!(run.exit_code().await, Some(130));
}

#[tokio::test]
async fn a_script_that_cannot_start_gets_a_hint_and_status_events_are_json() {
    let stage = Stage::shared().await;
    let mut run = stage.start("watch cm --status-events -- true");
    run.until_stdout("SYNCED").await;
    assert_eq!(run.summary(), ["SYNCED"]);

    stage.create("one").await;
    let script = stage.plane.scratch().write("script", "#!/bin/sh\r\ntrue\r\n");
    fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    stage.start(&format!("watch cm -- {}", script.display())).until_stderr("CRLF").await;
}

#[tokio::test]
async fn one_signal_lets_handlers_finish_and_two_do_not() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let (state, release) = (stage.file("state"), stage.file("release"));
    let flags = format!("--state {}", state.display());
    let script = r#"echo started; until [ -e "$0" ]; do sleep 0.05; done; echo finished"#;
    for second_signal in [true, false] {
        let mut run = with_script(&stage, &flags, script, &release);
        run.until_stdout("started").await;
        run.signal(Signal::TERM);
        run.until_stderr("waiting for").await;
        if second_signal {
            run.signal(Signal::TERM)
        } else {
            fs::write(&release, "").unwrap()
        }
        assert_eq!(run.exit_code().await, Some(143));
        assert_eq!(run.stdout().contains("finished"), !second_signal);
    }
    assert_eq!(catch_up(&stage, "cm", &state).await, [""; 0]);
}

#[tokio::test]
async fn an_object_that_was_only_begun_is_not_forgotten() {
    let stage = Stage::shared().await;
    stage.create("deleted").await;
    stage.create("kept").await;
    let state = stage.file("state");
    let flags = format!("--concurrency 2 --state {}", state.display());
    let script = r#"echo started; while kill -0 $PPID 2>/dev/null; do sleep 0.05; done"#;
    let mut run = with_script(&stage, &flags, script, &state);
    run.until_stdout("started\nstarted").await;
    run.kill().await;
    stage.admin.delete(&stage.configmaps, "deleted").await;
    assert_eq!(catch_up(&stage, "cm", &state).await, ["ADDED kept", "DELETED deleted (inferred)"]);
}

#[tokio::test]
async fn several_kinds_share_a_file_that_holds_no_body() {
    let stage = Stage::shared().await;
    let (state, pods) = (stage.file("state"), path("pods", &stage.namespace));
    stage.admin.create(&stage.configmaps, &configmap("settings", "confidential")).await;
    stage.admin.create(&pods, &pod("web")).await;
    assert_eq!(catch_up(&stage, "cm,pods", &state).await, ["ADDED settings", "ADDED web"]);
    assert_eq!(catch_up(&stage, "pods,cm", &state).await, [""; 0]);
    let bytes = String::from_utf8_lossy(&fs::read(&state).unwrap()).into_owned();
    assert!(bytes.contains("settings") && !bytes.contains("confidential"));
    assert!(!bytes.contains(stage.plane.token()));

    stage.admin.touch(&stage.configmaps, "settings").await;
    stage.admin.touch(&pods, "web").await;
    let mut run = stage.start(&format!("watch cm,pods -o json --state {}", state.display()));
    run.until("both changes", async |run| run.events().len() == 2).await;
    assert!(run.summary().iter().all(|line| line.starts_with("MODIFIED")));
}

#[tokio::test]
async fn watch_only_skips_the_first_state_and_nothing_after_it() {
    let stage = Stage::shared().await;
    let state = stage.file("state");
    stage.create("old").await;
    assert_eq!(catch_up(&stage, "cm --watch-only", &state).await, [""; 0]);
    stage.create("new").await;
    let mut run =
        stage.start(&format!("watch cm --watch-only -o json --state {}", state.display()));
    run.until_stdout("new").await;
    assert_eq!(run.summary(), ["ADDED new"]);
}

#[tokio::test]
async fn watch_only_skips_nothing_that_an_earlier_run_left_undone() {
    let stage = Stage::shared().await;
    let state = stage.file("state");
    stage.create("failing").await;
    let mut run = stage.start(&format!("watch cm --state {} -- false", state.display()));
    run.until_stderr("failed").await;
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code().await, Some(143));
    stage.create("missed").await;
    assert_eq!(
        catch_up(&stage, "cm --watch-only", &state).await,
        ["ADDED failing", "ADDED missed"]
    );
}

#[tokio::test]
async fn a_slow_reader_misses_no_event_with_a_state_file() {
    let stage = Stage::shared().await;
    stage.admin.create(&stage.configmaps, &configmap("large", &"x".repeat(900_000))).await;
    let flags = format!("-o json --admin-addr 0 --state {}", stage.file("state").display());
    let mut run = Run::unread(&mut stage.command(&format!("watch cm {flags}")));
    run.until("readiness", async |run| run.probe("/readyz").await.0 == 200).await;
    stage.create("busy").await;
    for _ in 0..1200 {
        stage.admin.touch(&stage.configmaps, "busy").await;
    }
    stage.admin.delete(&stage.configmaps, "busy").await;
    run.read_stdout();
    run.until_stdout("DELETED").await;
    assert_eq!(run.replay().events(), 1203);
}

#[tokio::test]
async fn what_stdout_did_not_take_is_not_done() {
    let stage = Stage::shared().await;
    let state = stage.file("state");
    stage.admin.create(&stage.configmaps, &configmap("large", &"x".repeat(900_000))).await;
    let mut run =
        Run::unread(&mut stage.command(&format!("watch cm -o json --state {}", state.display())));
    std::io::Read::read_exact(&mut run.take_stdout(), &mut [0]).unwrap();
    assert_eq!((run.exit_code().await, run.stderr()), (Some(0), String::new()));
    assert_eq!(catch_up(&stage, "cm", &state).await, ["ADDED large"]);
}

#[tokio::test]
async fn a_file_that_is_not_ours_is_refused_untouched() {
    let stage = Stage::shared().await;
    let state = stage.file("state");
    stage.create("one").await;
    let line = |words: &str| format!("watch {words} --state {}", state.display());
    let mut holder = stage.start(&line("cm"));
    holder.until_stdout("one").await;
    stage.start(&line("cm")).fails(1, &["locked"]).await;
    holder.kill().await;

    let before = fs::read(&state).unwrap();
    stage.start(&line("cm -l a=b")).fails(1, &["another query"]).await;
    stage.start(&line("pods")).fails(1, &["another query"]).await;
    let other = ControlPlane::private(&[]).await;
    let (namespace, user) = (&stage.namespace, other.user());
    let object = serde_json::json!({ "metadata": { "name": namespace } });
    other.admin().create("/api/v1/namespaces", &object).await;
    for resource in ["configmaps", "secrets"] {
        other.admin().grant(&user, namespace, resource, &["list", "watch"]).await;
    }
    let secret = serde_json::json!({ "metadata": { "name": "theirs" } });
    other.admin().create(&path("secrets", namespace), &secret).await;
    // At the same address, for a user who may read kube-system and one who may not.
    stage.relay.switch_to(other.addr());
    for token in [other.token(), &user.token] {
        let kubeconfig = other.write_kubeconfig(&other.kubeconfig_json(stage.relay.addr(), token));
        // A kind that is new to the file must not slip in from there either.
        for kinds in ["cm", "cm,secrets"] {
            let words = format!("{kinds} -n {namespace} --kubeconfig {}", kubeconfig.display());
            stage.start(&line(&words)).fails(1, &["another cluster"]).await;
        }
    }
    assert!(fs::read(&state).unwrap() == before);

    // The same cluster at another address is welcome, with no rights beyond the watch's.
    let user = stage.plane.user();
    stage.admin.grant(&user, namespace, "configmaps", &["list", "watch"]).await;
    catch_up(&stage, &format!("cm -s {} --token {}", stage.plane.url(), user.token), &state).await;
}

#[tokio::test]
async fn a_full_disk_is_an_error_and_the_last_state_remains() {
    let stage = Stage::shared().await;
    let state = stage.file("state");
    stage.create("old").await;
    catch_up(&stage, "cm", &state).await;
    stage.create("new").await;
    // Every write past the file's first block fails.
    let script = r#"trap '' XFSZ; ulimit -f 8; exec "$0" watch cm --state "$1""#;
    let mut shell = stage.plane.command("sh", &stage.kubeconfig);
    Run::start(shell.args(["-c", script, BINARY]).arg(&state)).fails(1, &["cannot save"]).await;
    let mut run = stage.start(&format!("watch cm -o json --state {}", state.display()));
    run.until_stdout("new").await;
    assert_eq!(run.summary(), ["ADDED new"]);
}
