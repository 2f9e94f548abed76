//! `kubectl logs -f` through the proxy.

use std::time::Duration;

use testkit::ControlPlane;

use super::{Run, Sidecar};
use crate::rollouts::Cluster;

const AT_ONCE: Duration = Duration::ZERO;

async fn with_pod() -> (Cluster<'static>, Sidecar) {
    let cluster = Cluster::on(ControlPlane::shared().await).await;
    cluster.run_pod("a").await;
    let sidecar = Sidecar::start(&cluster.stage, "").await;
    (cluster, sidecar)
}

async fn ends_with(mut run: Run, expected: &str) {
    assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
    assert!(
        run.stdout() == expected,
        "{} lines: {:.300}",
        run.stdout().lines().count(),
        run.stdout()
    );
}

#[tokio::test]
async fn each_line_comes_once_through_every_sort_of_fault() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    let mut run = sidecar.kubectl(&stage, "logs a -f");
    let mut expected = String::new();
    let mut print = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let later = if number % 333 == 0 { Duration::from_millis(700) } else { AT_ONCE };
            let line = format!("line {number}\n");
            kubelet.print("a", &line, later);
            expected += &line;
        }
    };
    for fault in 0..7 {
        let first = fault * 500;
        print(first..first + 200);
        run.until_stdout(&format!("line {}\n", first + 199)).await;
        match fault {
            0 => stage.relay.reset(),
            1 | 2 => kubelet.cut_streams(),
            3 => stage.relay.freeze(),
            4 => kubelet.stall_streams(),
            _ => stage.relay.refuse(),
        }
        print(first + 200..first + 500);
        if fault == 6 {
            // Directly, the stream ends with the run too.
            kubelet.restart("a");
            kubelet.print("a", "the next run\n", Duration::from_secs(1));
        }
        if fault > 4 {
            tokio::time::sleep(Duration::from_millis(500)).await;
            stage.relay.heal();
        }
    }
    ends_with(run, &expected).await;
}

#[tokio::test]
async fn options_give_the_same_bytes_as_directly() {
    let (cluster, sidecar) = with_pod().await;
    let Cluster { stage, kubelet } = &cluster;
    for line in ["one\n", "two\r\n", "\n", "four\n"] {
        kubelet.print("a", line, AT_ONCE);
    }
    kubelet.exit("a", 0);
    for flags in [
        "--timestamps",
        "--tail=2",
        "--tail=0",
        "--tail=9",
        "--since=1h",
        "--limit-bytes=4",
        "-c=none",
    ] {
        let line = format!("logs a -f {flags}");
        let (mut direct, mut proxied) = (cluster.kubectl(&line), sidecar.kubectl(stage, &line));
        assert_eq!(proxied.exit_code().await, direct.exit_code().await, "{flags}");
        assert_eq!(
            (proxied.stdout(), proxied.stderr()),
            (direct.stdout(), direct.stderr()),
            "{flags}"
        );
    }
}

#[tokio::test]
async fn an_empty_tail_stays_empty_and_loses_nothing_in_a_fault() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    kubelet.print("a", "old\n", AT_ONCE);
    let target =
        format!("{}/a/log?follow=true&tailLines=0", testkit::path("pods", &stage.namespace));
    let log = sidecar.get(&target).await;
    stage.relay.refuse();
    kubelet.print("a", "new\n", AT_ONCE);
    kubelet.print("a", "no newline", AT_ONCE);
    kubelet.exit("a", 0);
    stage.relay.heal();
    let body = testkit::soon("the end", http_body_util::BodyExt::collect(log.body)).await;
    assert_eq!(body.unwrap().to_bytes(), "new\nno newline");
}

#[tokio::test]
async fn lost_lines_are_a_failure_and_not_an_end() {
    let (Cluster { stage, kubelet }, mut sidecar) = with_pod().await;
    kubelet.print("a", "one\n", AT_ONCE);
    let mut run = sidecar.kubectl(&stage, "logs a -f");
    run.until_stdout("one").await;
    stage.relay.refuse();
    kubelet.print("a", "lost\n", AT_ONCE);
    kubelet.rotate("a");
    kubelet.print("a", "three\n", AT_ONCE);
    stage.relay.heal();
    assert_eq!((run.exit_code().await, run.stdout()), (Some(1), "one\n".into()));
    sidecar.run.until_stderr("lines may be missing").await;
}
