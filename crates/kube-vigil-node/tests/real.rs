//! The npm package against a real API server.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use serde_json::json;
use testkit::{ControlPlane, Kubelet, Node, Process, Relay, addon_file, eventually, path, pod};

/// Node.js, and the package's directory. `cargo xtask test` builds the addon first.
static PACKAGE: LazyLock<(Node, PathBuf)> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    let node = Node::locate().unwrap();
    let dir = node.build_package(&this.ancestors().nth(2).unwrap().join(addon_file())).unwrap();
    (node, dir)
});

fn node(plane: &ControlPlane, kubeconfig: &Path) -> Command {
    let (node, dir) = &*PACKAGE;
    let mut command = plane.command(&node.program, kubeconfig);
    command.current_dir(dir);
    command
}

#[tokio::test]
async fn the_tests_in_typescript_pass() {
    let plane = ControlPlane::shared().await;
    let mut tests = node(plane, &plane.kubeconfig());
    tests.args(["--test", "--test-concurrency=4", "--test-timeout=180000", "test/*.test.mts"]);
    let output = tests.env("POWERLESS_TOKEN", plane.user().token).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !report.contains("pass 0"), "{report}");
}

#[test]
fn the_examples_and_drivers_have_the_right_types() {
    let (node, dir) = &*PACKAGE;
    assert_eq!(node.npm(dir, &["exec", "--", "tsc", "--project", "examples"]).unwrap(), "");
}

#[test]
fn the_declarations_are_those_of_the_addon() {
    let (node, dir) = &*PACKAGE;
    let mut generate = Command::new(&node.program);
    let output = generate.arg(dir.join("declarations.mts")).arg(env!("OUT_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let file = dir.join("addon.d.ts");
    let generated = String::from_utf8(output.stdout).unwrap();
    assert!(generated.contains("class Session"), "napi has not described the addon: {generated}");
    if fs::read_to_string(&file).unwrap() != generated {
        fs::write(&file, generated).unwrap();
        panic!("node/addon.d.ts was out of date. It has been written anew, so commit it");
    }
}

#[test]
fn the_package_has_the_version_of_the_crates() {
    let manifest: serde_json::Value = include_str!("../../../node/package.json").parse().unwrap();
    assert_eq!(manifest["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn the_types_name_each_kind_of_error() {
    let between = |text: &'static str, start, end| {
        text.split_once(start).unwrap().1.split_once(end).unwrap().0.lines().map(str::trim)
    };
    let rust = between(include_str!("../../kube-vigil/src/error.rs"), "pub enum ErrorKind {", "}");
    let types = between(include_str!("../../../node/src/types.ts"), "type ErrorKind =\n", ";");
    let rust = Vec::from_iter(
        rust.filter(|it| !it.starts_with('/')).filter_map(|it| it.strip_suffix(',')),
    );
    assert_eq!(Vec::from_iter(types.map(|it| it.trim_matches(['|', ' ', '"']))), rust);
}

#[tokio::test]
async fn logs_come_once_through_a_cut_and_a_wait_gives_the_causes() {
    const READER: &str = r#"import { logs, waitUntil } from "kube-vigil";
        const pulling = await waitUntil("pods", "ready", { name: "missing", stuckAfter: 1000 }).catch((it) => it);
        console.log(pulling.kind, pulling.objects[0].state, pulling.objects[0].causes[0].pod);
        console.log(await Array.fromAsync(logs("pod/none")).catch((it) => it.statusCode));
        for await (const { pod, text } of logs("web", { follow: true })) console.log(pod, text);
        for await (const { text } of logs("pods", { name: "web", tail: 1 })) console.log("last", text);"#;
    let plane = ControlPlane::shared().await;
    let (admin, log) = (plane.admin(), plane.scratch().fresh("output"));
    let namespace = admin.namespace().await;
    let kubelet = Kubelet::start(plane, &namespace).await;
    for name in ["web", "missing"] {
        let spec =
            json!({"restartPolicy": "Never", "containers": [{"name": "app", "image": name}]});
        admin
            .create(&path("pods", &namespace), &json!({"metadata": {"name": name}, "spec": spec}))
            .await;
    }
    let mut command = node(plane, &plane.kubeconfig_in(plane.addr(), plane.token(), &namespace));
    let mut reader =
        Process::logged(command.args(["--input-type=module", "-e", READER]), &log).unwrap();
    let output = || fs::read_to_string(&log).unwrap();
    eventually("the wait to fail", async || output().contains("404")).await;
    for line in ["one", "two", "three"] {
        kubelet.print("web", format!("{line}\n"), Duration::from_millis(1));
        eventually(line, async || output().contains(line)).await;
        kubelet.cut_streams();
    }
    kubelet.exit("web", 0);
    eventually("the end", async || reader.exited().is_some()).await;
    assert_eq!(
        output(),
        "WaitFailed stuck missing\n404\nweb one\nweb two\nweb three\nlast three\n"
    );
}

#[tokio::test]
async fn the_remedy_for_an_unproven_age_is_named_as_javascript_has_it() {
    const READER: &str = r#"require("kube-vigil").cache("cm", { maxStaleness: 5000 }).then((maps) => {
        console.log("synced");
        setInterval(() => { try { maps.size; } catch (error) { console.log(error.message); } }, 100);
    })"#;
    // Such a server offers no proof to a user who may not list.
    let plane = ControlPlane::without_streaming_lists().await;
    let (admin, user, log) = (plane.admin(), plane.user(), plane.scratch().fresh("output"));
    admin.grant(&user, "default", "configmaps", &["list", "watch"]).await;
    let mut command = node(&plane, &plane.kubeconfig_as(plane.addr(), &user));
    let _reader = Process::logged(command.args(["--eval", READER]), &log).unwrap();
    let prints = async |text: &str| {
        eventually(text, async || fs::read_to_string(&log).unwrap().contains(text)).await;
    };
    prints("synced").await;
    admin.grant(&user, "default", "configmaps", &["watch"]).await;
    prints("use acceptUnprovenAge").await;
}

#[tokio::test]
async fn both_examples_come_through_a_reset_a_silent_drop_and_a_restore() {
    let plane = ControlPlane::private(&[]).await;
    let (admin, relay) = (plane.admin(), Relay::start(plane.addr()));
    let (pods, secrets) = (path("pods", "default"), path("secrets", "default"));
    admin.create(&pods, &pod("web")).await;
    admin.create(&secrets, &json!({"metadata": {"name": "api"}})).await;
    let start = |args: &[&str]| {
        let log = plane.scratch().fresh("output");
        let mut command = node(&plane, &plane.kubeconfig_for(relay.addr()));
        (Process::logged(command.args(args), &log).unwrap(), log)
    };
    let (mut waiter, waited) = start(&["examples/wait-for-pod.mts", "web"]);
    let (_server, served) = start(&["examples/token-cache.mts", "api", "default", "5"]);
    let answers = async |text: &str| {
        let output = || fs::read_to_string(&served).unwrap();
        eventually(text, async || {
            let output = output();
            let last = output.lines().rfind(|line| line.contains("serv"));
            last.is_some_and(|line| line.contains(text))
        })
        .await;
    };
    let rotate = async |bytes: usize| {
        admin.patch(&secrets, "api", &json!({"stringData": {"token": "x".repeat(bytes)}})).await;
        answers(&format!("a token of {bytes} bytes")).await;
    };
    rotate(1).await;
    eventually("both to connect", async || relay.open_connections() == 2).await;
    relay.reset();
    rotate(2).await;

    relay.block();
    answers("refusing to serve: Stale").await;
    relay.heal();
    rotate(3).await;
    relay.freeze();
    rotate(4).await;

    let backup = plane.backup();
    for _ in 0..200 {
        admin.touch(&pods, "web").await;
    }
    rotate(5).await;
    plane.restore(&backup).await;
    answers("a token of 4 bytes").await;

    assert_eq!((waiter.exited(), fs::read_to_string(&waited).unwrap()), (None, String::new()));
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    let ready = admin.set_status(&pods, "web", &status).await;
    eventually("the wait to end", async || waiter.exited().is_some()).await;
    let version = ready["metadata"]["resourceVersion"].as_str().unwrap();
    assert_eq!(
        fs::read_to_string(&waited).unwrap(),
        format!("web is ready, at version {version}\n")
    );
    assert!(waiter.exited().unwrap().success());
}
