//! `kubectl logs -f` through the proxy.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use testkit::ControlPlane;

use super::{Run, Sidecar, Stage};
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

/// Once this returns, the proxy follows the log.
async fn follow(sidecar: &Sidecar, stage: &Stage<'_>, parameters: &str) -> Incoming {
    let pods = testkit::path("pods", &stage.namespace);
    sidecar.get(&format!("{pods}/a/log?follow=true&{parameters}")).await.body
}

/// What came, and whether it ended cleanly.
async fn read_all(mut log: Incoming) -> (String, bool) {
    let mut text = String::new();
    while let Some(frame) = testkit::soon("the log's end", log.frame()).await {
        let Ok(frame) = frame else { return (text, false) };
        text += str::from_utf8(&frame.into_data().unwrap()).unwrap();
    }
    (text, true)
}

#[tokio::test]
async fn a_tail_among_equal_lines_neither_grows_nor_loses_any_in_a_fault() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    kubelet.print("a", "x\ny\nx\n", AT_ONCE);
    let (none, one) = (
        follow(&sidecar, &stage, "tailLines=0").await,
        follow(&sidecar, &stage, "tailLines=1").await,
    );
    stage.relay.refuse();
    kubelet.print("a", "x\n", AT_ONCE);
    kubelet.print("a", "no newline", AT_ONCE);
    kubelet.exit("a", 0);
    stage.relay.heal();
    assert_eq!(read_all(none).await, ("x\nno newline".into(), true));
    assert_eq!(read_all(one).await, ("x\nx\nno newline".into(), true));
}

#[tokio::test]
async fn lost_lines_are_a_break_and_not_an_end() {
    for is_cut_cleanly in [false, true] {
        let (Cluster { stage, kubelet }, mut sidecar) = with_pod().await;
        kubelet.print("a", "one\n", AT_ONCE);
        let mut log = follow(&sidecar, &stage, "").await;
        assert_eq!(log.frame().await.unwrap().unwrap().into_data().unwrap(), "one\n");
        if is_cut_cleanly {
            kubelet.cut_streams()
        } else {
            stage.relay.refuse()
        }
        kubelet.print("a", "lost\n", AT_ONCE);
        kubelet.rotate("a");
        kubelet.print("a", "three\n", AT_ONCE);
        stage.relay.heal();
        assert_eq!(read_all(log).await, (String::new(), false));
        sidecar.run.until_stderr("lines may be missing").await;
    }
}

#[tokio::test]
async fn a_container_that_stops_right_after_a_rotation_ends_its_log_cleanly() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    kubelet.print("a", "one\n", AT_ONCE);
    let log = follow(&sidecar, &stage, "").await;
    kubelet.rotate("a");
    kubelet.exit("a", 0);
    assert_eq!(read_all(log).await, ("one\n".into(), true));
}

#[tokio::test]
async fn a_log_that_has_had_no_line_yet_does_not_run_on_into_the_next_run() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    let undisturbed = follow(&sidecar, &stage, "").await;
    kubelet.restart("a");
    assert_eq!(read_all(undisturbed).await, (String::new(), true));

    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    let disturbed = follow(&sidecar, &stage, "").await;
    stage.relay.refuse();
    kubelet.print("a", "panic\n", Duration::from_secs(5));
    kubelet.restart("a");
    kubelet.print("a", "the next run\n", Duration::from_secs(1));
    stage.relay.heal();
    assert_eq!(read_all(disturbed).await, (String::new(), false));
}

#[tokio::test]
async fn a_log_whose_lines_are_all_too_old_resumes_after_the_last_of_them() {
    let (Cluster { stage, kubelet }, sidecar) = with_pod().await;
    kubelet.print("a", "old\n", AT_ONCE);
    tokio::time::sleep(Duration::from_secs(3)).await;
    let log = follow(&sidecar, &stage, "sinceSeconds=1").await;
    stage.relay.refuse();
    kubelet.print("a", "panic\n", Duration::from_secs(10));
    kubelet.restart("a");
    kubelet.print("a", "the next run\n", Duration::from_secs(1));
    stage.relay.heal();
    assert_eq!(read_all(log).await, ("panic\n".into(), true));
}
