//! Handlers and state files where the objects, the machine or the handler itself are awkward.
#![cfg(unix)]

use std::fs::{self, File};

use serde_json::{Value, json};
use testkit::{Process, configmap, eventually, path};

use crate::harness::{BINARY, Run, Stage, summarize};

#[tokio::test]
async fn objects_that_hang_let_a_healthy_one_have_its_turn_and_show_in_the_metrics() {
    let stage = Stage::shared().await;
    stage.create("hangs-1").await;
    stage.create("hangs-2").await;
    let mut command = stage.command("watch cm --handler-timeout 1s --admin-addr 0 -- sh -c");
    let mut run =
        Run::start(command.arg("case $VIGIL_NAME in hangs*) sleep 1000;; esac; echo $VIGIL_NAME"));
    run.until_stderr("retry 2").await;
    stage.create("healthy").await;
    run.until_stdout("healthy").await;
    let (_, metrics) = run.probe("/metrics").await;
    let value = |name: &str| {
        let line =
            metrics.lines().find(|line| line.starts_with(&format!("kube_vigil_handler_{name}{{")));
        line.unwrap().rsplit(' ').next().unwrap().parse::<u32>().unwrap()
    };
    assert!(value("failing") == 2 && value("failures_total") >= 3, "{metrics}");
}

#[tokio::test]
async fn events_that_wait_when_a_watch_gives_up_are_handled_first() {
    let stage = Stage::shared().await;
    for name in ["a", "b", "c"] {
        stage.create(name).await;
    }
    let release = stage.file("release");
    let mut command = stage.command("watch secrets,cm --retry-max 0 --admin-addr 0 -- sh -c");
    let script = r#"echo $VIGIL_NAME; until [ -e "$0" ]; do sleep 0.05; done"#;
    let mut run = Run::start(command.arg(script).arg(&release));
    run.until("readiness", async |run| run.probe("/readyz").await.0 == 200).await;
    stage.relay.refuse();
    run.until("giving up", async |run| run.probe("/readyz").await.1.matches("ended").count() == 2)
        .await;
    fs::write(release, "").unwrap();
    assert_eq!(run.exit_code().await, Some(1));
    let stdout = run.stdout();
    let mut names: Vec<_> = stdout.lines().collect();
    names.sort();
    assert_eq!(names, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_name_that_no_variable_can_hold_still_reaches_the_handler() {
    let stage = Stage::shared().await;
    let roles = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{}/roles", stage.namespace);
    let names = ["a\0b".to_owned(), "é".repeat(70_000)];
    for name in &names {
        stage.admin.create(&roles, &json!({"metadata": {"name": name}})).await;
    }
    let mut command = stage.command("watch roles -- sh -c");
    let mut run = Run::start(command.arg(r#"printf '"%s"\n' "$VIGIL_NAME"; cat"#));
    run.until("both events", async |run| run.events().len() == 4).await;
    for (name, variable) in names.iter().zip(["a%00b".into(), "é".repeat(100) + "%..."]) {
        let events = run.events();
        let at = events.iter().position(|line| *line == variable).unwrap();
        assert!(events[at + 1]["object"]["metadata"]["name"] == **name);
    }
}

#[tokio::test]
async fn an_event_is_not_glued_to_a_line_that_was_cut_off() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    for (before, lines) in [("{\"type\":\"ADD", 2), ("{}\n", 2), ("", 1)] {
        let log = stage.plane.scratch().write("log", before);
        let mut command =
            stage.command(&format!("watch cm -o json --state {}", stage.file("state").display()));
        let _run = Process::spawn(command.stdout(File::options().append(true).open(&log).unwrap()))
            .unwrap();
        let text = || fs::read_to_string(&log).unwrap();
        eventually("the event", async || text().contains("\"one\"") && text().ends_with('\n'))
            .await;
        let last: Value = serde_json::from_str(text().lines().last().unwrap()).unwrap();
        assert_eq!((summarize(&last), text().lines().count()), ("ADDED one".into(), lines));
    }
}

/// Runs a script as process 1, with mounts of its own. It gets the binary as `$0`.
#[cfg(target_os = "linux")]
fn in_container(stage: &Stage, script: &str, directory: &std::path::Path) -> Run {
    let mut command = stage.plane.command("unshare", &stage.kubeconfig);
    command.args([
        "--map-root-user",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        script,
        BINARY,
    ]);
    Run::start(command.current_dir(directory))
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn as_process_1_it_leaves_no_zombies_and_passes_signals_on() {
    let stage = Stage::shared().await;
    stage.create("one").await;
    let directory = tempfile::tempdir().unwrap();
    // The first runs time out in a pipeline. The third waits until their remains are gone.
    let handler = r#"echo >> runs; [ $(wc -l < runs) -gt 2 ] || sleep 1000 | sleep 1000
        while grep -qs '^State:.Z' /proc/[0-9]*/status; do sleep 0.05; done
        echo no zombies; kill -TERM 1"#;
    fs::write(directory.path().join("handler"), handler).unwrap();
    let script = r#"exec "$0" watch cm --handler-timeout 1s -- sh handler"#;
    let mut run = in_container(&stage, script, directory.path());
    assert_eq!(run.exit_code().await, Some(143), "{}", run.stderr());
    assert!(run.stdout().contains("no zombies"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_state_file_may_be_a_mount_in_a_read_only_directory() {
    let stage = Stage::shared().await;
    let directory = tempfile::tempdir().unwrap();
    let script = r#"mkdir -p root; touch volume root/state
        mount --bind -o ro root root && mount --bind volume root/state &&
        exec "$0" watch cm --state root/state -- sh -c 'echo $VIGIL_NAME; kill -TERM 1'"#;
    for name in ["first", "second"] {
        stage.create(name).await;
        let mut run = in_container(&stage, script, directory.path());
        assert_eq!(run.exit_code().await, Some(143), "{}", run.stderr());
        assert_eq!(run.stdout(), format!("{name}\n"));
    }
}

#[tokio::test]
async fn a_kind_that_is_added_starts_afresh_and_the_others_resume() {
    let stage = Stage::shared().await;
    let (state, secrets) = (stage.file("state"), path("secrets", &stage.namespace));
    stage.admin.create(&secrets, &json!({"metadata": {"name": "secret"}})).await;
    for (number, (kinds, expected)) in [
        ("cm", &["ADDED n0"][..]),
        ("cm,secrets", &["ADDED n1", "ADDED secret"]),
        ("secrets", &[]),
        ("secrets,cm", &["ADDED n2", "ADDED n3"]),
    ]
    .into_iter()
    .enumerate()
    {
        stage.admin.create(&stage.configmaps, &configmap(&format!("n{number}"), "1")).await;
        assert_eq!(crate::handlers::catch_up(&stage, kinds, &state).await, expected);
    }
}
