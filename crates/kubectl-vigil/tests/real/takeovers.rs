//! What a new leader is given, and what a handler is told of the world around it.
#![cfg(unix)]

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{ControlPlane, eventually};

use crate::harness::{Run, Stage};

const LEAD: &str = "watch cm --leader-elect lead -o json";

async fn mark(stage: &Stage<'_>) -> Value {
    let lease = stage.admin.get(&format!("{}/lead", stage.leases())).await;
    let note = lease["metadata"]["annotations"]["kube-vigil/progress"].as_str().unwrap();
    let note: Value = note.parse().unwrap();
    note["marks"].as_object().unwrap().values().next().unwrap().clone()
}

/// Waits until the leader has noted in its Lease that all up to now is done, or listed as undone.
async fn until_noted(stage: &Stage<'_>, object: &Value) -> Value {
    let number = |version: &Value| version.as_str().and_then(|it| it.parse::<u64>().ok());
    let mut mark = Value::Null;
    eventually("the leader's note", async || {
        mark = self::mark(stage).await;
        mark["initial"].is_null()
            && number(&mark["version"]) >= number(&object["metadata"]["resourceVersion"])
    })
    .await;
    mark
}

async fn sorted_after_a_fence(stage: &Stage<'_>, run: &mut Run) -> Vec<String> {
    run.until_stdout("SYNCED").await;
    stage.create("fence").await;
    run.until_stdout("fence").await;
    let mut events = run.summary();
    events.retain(|event| event != "SYNCED" && event != "ADDED fence");
    events.sort();
    events
}

#[tokio::test]
async fn a_takeover_gives_what_was_left_undone_whether_or_not_a_standby_saw_it() {
    let trials = [(true, true), (true, false), (false, true), (false, false)];
    let trials = trials.map(async |(has_standby, is_watch_only)| {
        let stage = Stage::shared().await;
        for name in ["changed", "deleted", "handled", "kept", "reborn"] {
            stage.create(name).await;
        }
        let line =
            format!("{LEAD} --status-events{}", if is_watch_only { " --watch-only" } else { "" });
        let mut leader = stage.start(&line);
        leader.until_stdout("SYNCED").await;
        let mut standby = has_standby.then(|| stage.start(&format!("{line} --admin-addr 0")));
        if let Some(standby) = &mut standby {
            standby.until("readiness", async |run| run.probe("/readyz").await.0 == 200).await;
        }
        stage.admin.delete(&stage.configmaps, "handled").await;
        let last = stage.admin.touch(&stage.configmaps, "kept").await;
        leader.until_stdout("MODIFIED").await;
        while !until_noted(&stage, &last).await["undone"].is_null() {}
        leader.kill().await;

        stage.admin.touch(&stage.configmaps, "changed").await;
        stage.create("brief").await;
        for name in ["brief", "deleted", "reborn"] {
            stage.admin.delete(&stage.configmaps, name).await;
        }
        stage.create("reborn").await;
        stage.cut_lease_short().await;
        let mut next = standby.unwrap_or_else(|| stage.start(&line));
        let mut expected = vec![
            "ADDED reborn",
            "DELETED brief (inferred)",
            "DELETED deleted (inferred)",
            "DELETED reborn (inferred)",
        ];
        expected.extend(if is_watch_only {
            &["MODIFIED changed"][..]
        } else {
            &["ADDED changed", "ADDED kept"]
        });
        expected.sort();
        assert_eq!(sorted_after_a_fence(&stage, &mut next).await, expected);
        let reborn: Vec<_> =
            next.summary().into_iter().filter(|it| it.contains("reborn")).collect();
        assert_eq!(reborn, ["DELETED reborn (inferred)", "ADDED reborn"]);
        next.signal(Signal::TERM);
        assert_eq!(next.exit_code().await, Some(143), "{}", next.stderr());
    });
    futures_util::future::join_all(trials).await;
}

#[tokio::test]
async fn a_deletion_that_keeps_failing_outlives_the_servers_history_and_a_loss_is_told() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    stage.create("poison").await;
    stage.create("unseen").await;
    let mut command = stage.command("watch cm --leader-elect lead -- sh -c");
    let mut leader = Run::start(command.arg(r#"echo $VIGIL_NAME; [ $VIGIL_TYPE != DELETED ]"#));
    leader.until("both", async |run| run.stdout().lines().count() == 2).await;
    stage.admin.delete(&stage.configmaps, "poison").await;
    let later = stage.create("later").await;
    assert_eq!(until_noted(&stage, &later).await["undone"][0][2], "poison");
    leader.kill().await;
    stage.admin.delete(&stage.configmaps, "unseen").await;
    stage.cut_lease_short().await;
    plane.expire().await;

    let mut next = stage.start(&format!("{LEAD} --status-events"));
    let events = sorted_after_a_fence(&stage, &mut next).await;
    assert_eq!(events, ["ADDED later", "DELETED poison (inferred)"]);
    next.until_stderr("may have missed deletions of configmaps").await;
    next.signal(Signal::TERM);
    assert_eq!(next.exit_code().await, Some(1));
}

#[tokio::test]
async fn a_standby_keeps_trying_the_file_of_a_frozen_leader() {
    let stage = Stage::shared().await;
    stage.create("deleted").await;
    stage.create("kept").await;
    let line = format!("{LEAD} --status-events --state {}", stage.file("state").display());
    let mut leader = stage.start(&line);
    leader.until_stdout("SYNCED").await;
    let mut standby = stage.start(&line);
    standby.until_stderr("standing by").await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    leader.signal(Signal::STOP);
    stage.admin.delete(&stage.configmaps, "deleted").await;
    standby.until_stderr("waiting for the last leader to let go").await;
    tokio::time::sleep(std::time::Duration::from_secs(35)).await;
    leader.kill().await;
    assert_eq!(sorted_after_a_fence(&stage, &mut standby).await, ["DELETED deleted"]);
}

#[tokio::test]
async fn a_standby_exits_zero_at_its_timeout_only_if_the_leader_has_done_all() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let mut leader = stage.start(LEAD);
    leader.until_stdout("ADDED").await;
    let mut standby = stage.start(&format!("{LEAD} --timeout 3s"));
    assert_eq!(standby.exit_code().await, Some(0), "{}", standby.stderr());
    leader.kill().await;
    let forever = json!({"spec": {"leaseDurationSeconds": 1000}});
    stage.admin.patch(&stage.leases(), "lead", &forever).await;
    stage.create("b").await;
    stage.start(&format!("{LEAD} --timeout 3s")).fails(4, &["1 event(s)"]).await;
}

#[tokio::test]
async fn a_brief_run_finishes_its_takeover_and_a_standby_knows_what_it_has_not_seen() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    stage.create("b").await;
    let brief = format!("{LEAD} --watch-only --timeout 1s");
    assert_eq!(stage.start(&brief).exit_code().await, Some(0));
    stage.admin.delete(&stage.configmaps, "a").await;
    let mut run = stage.start(&brief);
    assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
    assert_eq!(run.summary(), ["DELETED a (inferred)"]);

    let dead = json!({"spec": {"holderIdentity": "dead", "leaseDurationSeconds": 1000}});
    stage.admin.patch(&stage.leases(), "lead", &dead).await;
    stage.admin.delete(&stage.configmaps, "b").await;
    stage.start(&brief).fails(4, &["1 event(s)"]).await;
}

#[tokio::test]
async fn a_deletion_outlives_a_change_of_selector_and_a_leader_of_other_kinds() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let run = async |query: &str| {
        let mut run =
            stage.start(&format!("watch {query} --leader-elect lead -o json --timeout 1s"));
        assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
        run.summary()
    };
    assert_eq!(run("cm -l !old").await, ["ADDED a"]);
    assert_eq!(run("secrets").await, [""; 0]);
    stage.admin.delete(&stage.configmaps, "a").await;
    assert_eq!(run("cm").await, ["DELETED a (inferred)"]);

    stage.create("b").await;
    assert_eq!(run("cm").await, ["ADDED b"]);
    stage.admin.delete(&stage.configmaps, "b").await;
    assert_eq!(run("cm -l narrow").await, [""; 0]);
    assert_eq!(run("cm").await, ["DELETED b (inferred)"]);
}

#[tokio::test]
async fn a_standby_goes_by_what_a_busy_leader_has_done_of_its_own_query() {
    let stage = Stage::shared().await;
    stage.create("hot").await;
    let mut leader = stage.start("watch cm --leader-elect lead -- sleep 0.3");
    leader.until_stderr("leading").await;
    let edits = async {
        loop {
            stage.admin.touch(&stage.configmaps, "hot").await;
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let standbys = ["", " -l !other"].map(async |selector| {
        stage.start(&format!("{LEAD} --timeout 2s{selector}")).exit_code().await
    });
    tokio::select! {
        codes = futures_util::future::join_all(standbys) => assert_eq!(codes, [Some(0), Some(4)]),
        () = edits => {}
    }
}

#[tokio::test]
async fn a_long_backlog_does_not_make_the_next_leader_need_old_history() {
    let plane = ControlPlane::private(&[]).await;
    let stage = Stage::on(&plane).await;
    for number in 0..100 {
        stage.create(&format!("{}-{number}", "x".repeat(200))).await;
    }
    let mut leader = stage.start("watch cm --leader-elect lead -- false");
    leader.until_stderr("retry").await;
    stage.create("first").await;
    plane.expire().await;
    let last = stage.create("last").await;
    let version = |it: &Value| it.as_str().unwrap().parse::<u64>().unwrap();
    eventually("the leader's note", async || {
        version(&mark(&stage).await["deletions"]) >= version(&last["metadata"]["resourceVersion"])
    })
    .await;
    leader.kill().await;
    stage.cut_lease_short().await;
    let mut next = stage.start(&format!("{LEAD} --timeout 1s"));
    assert_eq!(next.exit_code().await, Some(0), "{}", next.stderr());
    assert_eq!(next.summary().len(), 102);
}

#[tokio::test]
async fn live_follows_the_handling_of_the_events_that_make_it_true() {
    let stage = Stage::shared().await;
    let line = "watch cm --status-events --max-staleness 5s";
    let mut printing =
        stage.start(&format!("{line} -o json --state {}", stage.file("state").display()));
    let mut handling =
        Run::start(stage.command(&format!("{line} -- sh -c")).arg("sleep 0.02; cat"));
    for run in [&mut printing, &mut handling] {
        run.until_stdout("SYNCED").await;
    }
    stage.relay.refuse();
    for number in 0..100 {
        stage.create(&format!("map-{number}")).await;
    }
    for run in [&mut printing, &mut handling] {
        run.until_stdout("STALE").await;
    }
    stage.relay.heal();
    for run in [&mut printing, &mut handling] {
        run.until("all", async |run| {
            run.stdout().contains("LIVE") && run.stdout().contains("map-99")
        })
        .await;
        let events = run.summary();
        let after_live = &events[events.iter().position(|event| event == "LIVE").unwrap()..];
        assert!(!after_live.iter().any(|event| event.starts_with("ADDED")), "{events:?}");
    }
}

#[tokio::test]
async fn a_handlers_kubectl_goes_where_the_watch_goes() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let (plane, namespace) = (stage.plane, &stage.namespace);
    let dir = stage.file("config");
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("ca.crt"), plane.authority().pem()).unwrap();
    let config = |current: &str| {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": current,
            "clusters": [
                {"name": "staging", "cluster": {"server": plane.url(), "certificate-authority": "ca.crt"}},
                {"name": "prod", "cluster": {"server": format!("https://{}", testkit::free_addr())}},
            ],
            "users": [{"name": "me", "user": {"token": plane.token()}}],
            "contexts": [
                {"name": "staging", "context": {"cluster": "staging", "user": "me", "namespace": namespace}},
                {"name": "prod", "context": {"cluster": "prod", "user": "me"}},
            ],
        });
        fs::write(dir.join("config"), config.to_string()).unwrap();
    };
    let script = r#""$0" get cm $VIGIL_NAME -o name && "$0" config get-contexts prod -o name &&
        "$0" auth whoami -o jsonpath='{.status.userInfo.username}{"\n"}'"#;
    let script = if stage.admin.minor_version().await < 28 {
        r#""$0" get cm $VIGIL_NAME -o name; echo prod"#
    } else {
        script
    };
    let start = |flags: &str| {
        let mut command = plane.command(crate::harness::BINARY, &dir.join("config"));
        command.args(format!("watch cm {flags} -- sh -c").split_whitespace());
        Run::start(command.arg(script).arg(plane.kubectl()))
    };
    let user = plane.superuser();
    let (url, authority) = (plane.url(), dir.join("ca.crt").display().to_string());
    config("prod");
    for (flags, name) in [
        ("--context staging".to_owned(), "admin"),
        (format!("--cluster staging -n {namespace} --token {}", user.token), &user.name),
        (format!("-s {url} --certificate-authority {authority} -n {namespace}"), "admin"),
        ("--context staging --as someone --as-group system:masters".to_owned(), "someone"),
    ] {
        let mut run = start(&flags);
        run.until_stdout("configmap/a\nprod\n").await;
        if script.contains("whoami") {
            run.until_stdout(&format!("prod\n{name}\n")).await;
        }
    }

    // As after `kubectl config use-context` in another terminal.
    config("staging");
    let mut run = start("");
    run.until_stdout("configmap/a").await;
    config("prod");
    stage.create("b").await;
    run.until_stdout("configmap/b").await;

    // The same, and a change of the context itself, while a handler is at work.
    config("staging");
    let mut command = plane.command(crate::harness::BINARY, &dir.join("config"));
    let script = r#"echo started; until [ -e "$1" ]; do sleep 0.05; done
        echo >> $KUBECONFIG; "$0" get cm $VIGIL_NAME -o name"#;
    command
        .args(["watch", "cm", "--", "sh", "-c", script])
        .arg(plane.kubectl())
        .arg(dir.join("go"));
    let mut run = Run::start(&mut command);
    run.until_stdout("started").await;
    let moved = fs::read_to_string(dir.join("config")).unwrap().replace(namespace, "default");
    fs::write(dir.join("config"), moved).unwrap();
    fs::write(dir.join("go"), "").unwrap();
    run.until("both", async |run| run.stdout().matches("configmap/").count() == 2).await;
    assert!(!run.stderr().contains("retry"), "{}", run.stderr());
}
