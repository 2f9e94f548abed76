//! The examples, run as programs.

use std::{
    env::consts::EXE_SUFFIX,
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;
use testkit::{Process, Relay, eventually, pod};

use super::Bench;

struct Example {
    process: Process,
    log: PathBuf,
    relay: Relay,
}

impl Example {
    fn start(bench: &Bench, name: &str, arguments: &[&str]) -> Self {
        let plane = bench.plane;
        let tests = std::env::current_exe().unwrap();
        let program = tests
            .parent()
            .and_then(Path::parent)
            .unwrap()
            .join(format!("examples/{name}{EXE_SUFFIX}"));
        assert!(program.exists(), "build the examples first: cargo build --examples");
        let (relay, log) = (Relay::start(plane.addr()), plane.scratch().fresh("example.log"));
        let mut config = plane.kubeconfig_json(relay.addr(), plane.token());
        config["contexts"][0]["context"]["namespace"] = json!(bench.namespace);
        let mut command = plane.command(program, &plane.write_kubeconfig(&config));
        Self { process: Process::logged(command.args(arguments), &log).unwrap(), log, relay }
    }

    async fn says(&self, words: &str) {
        eventually(words, async || fs::read_to_string(&self.log).unwrap().contains(words)).await;
    }

    async fn succeeds(&mut self) -> bool {
        eventually("the example's end", async || self.process.exited().is_some()).await;
        self.process.exited().unwrap().success()
    }
}

#[tokio::test]
async fn client() {
    let mut example = Example::start(&Bench::new().await, "client", &[]);
    example.says("hello!").await;
    assert!(example.succeeds().await);
}

#[tokio::test]
async fn kube_controller() {
    let bench = Bench::new().await;
    bench.add_configmap("a").await;
    let example = Example::start(&bench, "kube_controller", &[]);
    example.says("reconciling a\n").await;
    example.relay.reset();
    bench.add_configmap("b").await;
    example.says("reconciling b\n").await;
}

#[tokio::test]
async fn ci_job_learns_the_outcome_through_a_silent_drop() {
    let run = async |phase: &str, exit_code: i32, words: &str| {
        let bench = Bench::new().await;
        let mut example = Example::start(&bench, "ci_job", &["busybox", "true"]);
        example.says("no Pod matching").await;

        // There is no Job controller and no kubelet, so the test plays both.
        let jobs =
            bench.admin.list(&format!("/apis/batch/v1/namespaces/{}/jobs", bench.namespace)).await;
        let mut pod = pod("run");
        pod["metadata"]["labels"] = json!({"job-name": jobs[0]["metadata"]["name"]});
        bench.admin.create(&bench.path("pods"), &pod).await;
        example.says("phase is Pending").await;

        example.relay.freeze();
        let state = json!({"terminated": {"exitCode": exit_code, "reason": "Done"}});
        let container = json!({"name": "app", "image": "a", "imageID": "a", "ready": false, "restartCount": 0, "state": state});
        bench
            .admin
            .set_status(
                &bench.path("pods"),
                "run",
                &json!({"phase": phase, "containerStatuses": [container]}),
            )
            .await;
        example.says(words).await;
        assert_eq!(example.succeeds().await, exit_code == 0);
    };
    tokio::join!(
        run("Succeeded", 0, "succeeded"),
        run("Failed", 7, "container app exited with 7 (Done)")
    );
}
