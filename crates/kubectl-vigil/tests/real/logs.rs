//! `logs`, through the real API server to a stand-in for the kubelet.

use std::time::Duration;

use serde_json::json;
use testkit::{ControlPlane, path, pod};

use crate::rollouts::Cluster;

const AT_ONCE: Duration = Duration::ZERO;

impl Cluster<'_> {
    pub async fn run_pod(&self, name: &str) {
        let mut pod = pod(name);
        pod["metadata"]["labels"] = json!({"app": "web"});
        self.stage.admin.create(&path("pods", &self.stage.namespace), &pod).await;
        self.passes(&format!("wait pod/{name} --for ready")).await;
    }
}

#[tokio::test]
async fn ten_thousand_lines_come_through_twenty_faults_exactly_once() {
    let cluster = Cluster::on(ControlPlane::shared().await).await;
    let (kubelet, relay) = (&cluster.kubelet, &cluster.stage.relay);
    let mut run = cluster.stage.start("logs a -f");
    run.until_stderr("waiting for a pod").await;
    cluster.run_pod("a").await;
    let mut expected = String::new();
    let mut print = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            // Hundreds of lines share a timestamp, and thousands a second.
            let later = if number % 333 == 0 { Duration::from_millis(150) } else { AT_ONCE };
            let line = format!("line {number}\n");
            kubelet.print("a", &line, later);
            expected += &line;
        }
    };
    for fault in 0..20 {
        let first = fault * 500;
        print(first..first + 200);
        run.until_stdout(&format!("line {first}\n")).await;
        match fault {
            3 => relay.freeze(),
            11 => kubelet.stall_streams(),
            _ if fault % 4 == 0 => relay.reset(),
            _ if fault % 4 == 1 => kubelet.cut_streams(),
            _ => relay.refuse(),
        }
        print(first + 200..first + 400);
        if fault % 8 == 6 {
            kubelet.restart("a");
        }
        print(first + 400..first + 500);
        tokio::time::sleep(Duration::from_millis(200)).await;
        if fault != 3 {
            relay.heal();
        }
    }
    kubelet.exit("a", 0);
    assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
    assert!(run.stdout() == expected, "{} lines:\n{}", run.stdout().lines().count(), run.stderr());
    assert!(!run.stderr().contains("missing"), "{}", run.stderr());
}

#[tokio::test]
async fn a_rotation_is_a_gap_only_while_nobody_reads() {
    let cluster = Cluster::on(ControlPlane::shared().await).await;
    let (kubelet, relay) = (&cluster.kubelet, &cluster.stage.relay);
    cluster.run_pod("a").await;
    let mut run = cluster.stage.start("logs pod a -f");
    for line in ["one\n", "two\n"] {
        kubelet.rotate("a");
        kubelet.print("a", line, AT_ONCE);
        run.until_stdout(line).await;
    }
    assert_eq!(run.stderr(), "");

    relay.refuse();
    kubelet.print("a", "lost\n", AT_ONCE);
    kubelet.rotate("a");
    kubelet.print("a", "three\n", AT_ONCE);
    kubelet.print("a", "no newline", AT_ONCE);
    kubelet.exit("a", 0);
    relay.heal();
    assert_eq!(
        (run.exit_code().await, run.stdout()),
        (Some(0), "one\ntwo\nthree\nno newline\n".into())
    );
    assert_eq!(
        run.stderr().matches("lines may be missing: the log was rotated").count(),
        1,
        "{}",
        run.stderr()
    );
}

#[tokio::test]
async fn new_pods_are_picked_up_whole_and_tail_holds_through_a_fault() {
    let cluster = Cluster::on(ControlPlane::shared().await).await;
    let (kubelet, stage) = (&cluster.kubelet, &cluster.stage);
    cluster.run_pod("a").await;
    kubelet.print("a", "old\n", AT_ONCE);
    let user = stage.plane.superuser();
    let mut run =
        stage.start(&format!("logs -l app=web -f --tail 0 --prefix --token {}", user.token));
    run.until("a followed log", async |_| {
        stage.plane.requests(&user).iter().any(|it| it.contains("follow=true"))
    })
    .await;
    stage.relay.refuse();
    kubelet.print("a", "during the outage\n", AT_ONCE);
    stage.relay.heal();
    run.until_stdout("outage").await;

    kubelet.print("b", "from its start\n", AT_ONCE);
    cluster.run_pod("b").await;
    run.until_stdout("start").await;
    assert_eq!(run.stdout(), "[pod/a/app] during the outage\n[pod/b/app] from its start\n");
    assert!(!run.is_over());
}

#[tokio::test]
async fn flags_agree_with_kubectl() {
    let cluster = Cluster::on(ControlPlane::shared().await).await;
    cluster.run_pod("a").await;
    cluster.kubelet.print("a", "first run\n", AT_ONCE);
    cluster.kubelet.restart("a");
    let long = format!("{}\n", "語".repeat(500_000));
    for line in (0..12).map(|number| format!("{number}\t\x1b[2J\n")).chain([long, "last\n".into()])
    {
        cluster.kubelet.print("a", &line, Duration::from_millis(1));
    }
    cluster.kubelet.exit("a", 0);
    cluster.passes("wait pod/a --for phase=Succeeded").await;
    for line in [
        "a",
        "a app",
        "pod/a -c app --tail=3 --timestamps",
        "a --tail -1 -f --timestamps",
        "a -f --tail 2",
        "a -p",
        "-l app=web --prefix",
        "a --all-containers=true --since=1h",
        "a --since-time=2099-01-01T00:00:00Z",
    ] {
        let mut kubectl = cluster.kubectl(&format!("logs {line}"));
        assert_eq!(kubectl.exit_code().await, Some(0), "{line}: {}", kubectl.stderr());
        assert!(cluster.passes(&format!("logs {line}")).await == kubectl.stdout(), "{line}");
    }
    let forbidden = format!("a -f --token {}", cluster.stage.plane.user().token);
    for (line, code, words) in [
        ("none", 1, "not found"),
        ("a -c none -f", 2, "no such container"),
        ("none -f --pod-running-timeout 1s", 4, "no container has started"),
        (&forbidden, 1, "403"),
    ] {
        cluster.stage.start(&format!("logs {line}")).fails(code, &[words]).await;
    }
}
