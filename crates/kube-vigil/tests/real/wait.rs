//! Waiting, on the real server.

use std::time::Duration;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube_vigil::{
    ApiKind, DurationExt, ErrorKind, Manifest, Object, Query, Result,
    wait::{Condition, Hindrance, Standing, Wait, condition, deleted, exists, jsonpath, phase},
};
use serde_json::{Value, json};
use testkit::{Reply, eventually, pod, soon};
use tokio::{sync::watch, task::JoinHandle};

use crate::fluent::{Bench, assert_fails};

/// A wait in the background.
struct Waiting<K> {
    task: JoinHandle<Result<Vec<Object<K>>>>,
    progress: watch::Receiver<String>,
}

impl<K: 'static> Waiting<K> {
    fn start(wait: Wait<K>) -> Self {
        let (report, progress) = watch::channel(String::new());
        let wait =
            wait.on_progress(move |progress| drop(report.send_replace(progress.to_string())));
        Self { task: tokio::spawn(wait.into_future()), progress }
    }

    /// Proves that the wait has seen this much, and goes on.
    async fn says(&mut self, words: &str) {
        if soon(words, self.progress.wait_for(|text| text.contains(words))).await.is_err() {
            panic!("ended before {words:?}: {:?}", (&mut self.task).await);
        }
    }

    async fn end(self) -> Result<Vec<Object<K>>> {
        soon("the end of the wait", self.task).await.unwrap()
    }
}

impl Bench {
    fn waited_pods(&self) -> Query<Pod> {
        self.client.kind().in_namespace(&self.namespace)
    }

    async fn add_waited_pod(&self, name: &str) {
        self.admin.create(&self.path("pods"), &pod(name)).await;
    }

    async fn set_phase(&self, name: &str, phase: &str) {
        self.admin.set_status(&self.path("pods"), name, &json!({"phase": phase})).await;
    }

    /// Breaks the watch and keeps it away.
    /// It first waits for the watch, which follows the list's check against etcd.
    async fn cut_off(&self) {
        let is_list_or_watch =
            |it: &testkit::Seen| it.is_watch() || it.param("limit") == Some("500");
        eventually("the watch", async || {
            let last = self.proxy.requests().into_iter().rfind(is_list_or_watch);
            last.is_some_and(|it| it.is_watch() && !it.is_streaming_list())
        })
        .await;
        self.proxy.script(|_| async { Reply::status(503, "ServiceUnavailable") });
        self.proxy.disconnect();
    }

    /// Lets the watch back, with its history gone.
    fn force_relist(&self) {
        let expired = std::sync::atomic::AtomicBool::new(true);
        self.proxy.script(move |call| {
            let resumes = call.is_watch() && !call.is_streaming_list();
            let refuse = resumes && expired.swap(false, std::sync::atomic::Ordering::Relaxed);
            async move { if refuse { Reply::error_event(410, "Expired") } else { call.forward().await } }
        });
    }
}

#[tokio::test]
async fn a_wait_on_metadata_refuses_a_condition_that_it_could_never_see() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    bench.set_phase("a", "Failed").await;
    let metadata = || bench.waited_pods().metadata_only();
    for text in [
        "phase=Failed",
        "condition=Ready",
        "ready",
        "jsonpath={.status.phase}=Failed",
        "jsonpath={..phase}",
        "jsonpath={.metadata.name}!={.spec.hostname}",
    ] {
        let unseen = text.parse::<Condition>().unwrap();
        let as_failure = metadata().wait_until(exists()).fail_on(unseen.clone());
        for wait in [as_failure, metadata().wait_until(unseen)] {
            let error = soon(text, wait.into_future()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert_eq!(
                error.to_string(),
                format!("{text} needs whole objects, so drop metadata_only")
            );
        }
    }
    assert_eq!(metadata().wait_until(jsonpath("{.metadata.uid}")).await.unwrap().len(), 1);
}

#[tokio::test]
async fn what_is_not_there_yet_is_waited_for() {
    let bench = Bench::new().await;
    let pods = bench.waited_pods();
    let mut named =
        Waiting::start(pods.clone().named("b").wait_until(exists()).timeout(Duration::MAX));
    let mut all = Waiting::start(pods.wait_until(phase("Running")));
    let mut any = Waiting::start(pods.wait_until(phase("Running")).any());
    let mut two = Waiting::start(pods.wait_until(phase("Running")).at_least(2));
    named.says("does not exist yet").await;
    all.says("no Pod in namespace").await;

    for name in ["a", "b", "c"] {
        bench.add_waited_pod(name).await;
    }
    assert_eq!(named.end().await.unwrap()[0].name(), "b");
    any.says("0 met, 1 needed").await;
    bench.set_phase("c", "Running").await;
    assert_eq!(any.end().await.unwrap()[0].name(), "c");
    two.says("1 met, 2 needed").await;
    bench.set_phase("a", "Running").await;
    assert_eq!(two.end().await.unwrap().len(), 2);
    all.says("2 of 3 met").await;
    bench.admin.delete(&bench.path("pods"), "b").await;
    assert_eq!(all.end().await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_failure_ends_the_wait_with_its_reason() {
    let bench = Bench::new().await;
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", bench.namespace);
    let template =
        json!({"spec": {"restartPolicy": "Never", "containers": pod("a")["spec"]["containers"]}});
    bench
        .admin
        .create(&jobs, &json!({"metadata": {"name": "build"}, "spec": {"template": template}}))
        .await;
    let build = bench.client.kind::<Job>().in_namespace(&bench.namespace).named("build");
    let mut waiting =
        Waiting::start(build.wait_until(condition("Complete")).fail_on(condition("Failed")));
    waiting.says("no Complete condition yet").await;

    let conditions = ["FailureTarget", "Failed"]
        .map(|kind| json!({"type": kind, "status": "True", "reason": "BackoffLimitExceeded", "message": "Too\nmany"}));
    bench
        .admin
        .set_status(
            &jobs,
            "build",
            &json!({"startTime": "2026-01-01T00:00:00Z", "conditions": conditions}),
        )
        .await;
    assert_fails(
        waiting.end().await,
        ErrorKind::WaitFailed,
        "(condition=Failed): BackoffLimitExceeded: Too many",
    );
    assert_fails(
        build.wait_until(exists()).fail_on(condition("Failed")).await,
        ErrorKind::WaitFailed,
        "Backoff",
    );
}

#[tokio::test]
async fn conditions_hold_on_one_version_however_briefly() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    let has_message =
        |pod: &Pod| pod.status.as_ref().is_some_and(|status| status.message.is_some());
    let mut waiting =
        Waiting::start(bench.waited_pods().wait_until(phase("Running")).and(has_message));
    waiting.says("phase is Pending").await;

    bench.cut_off().await;
    for (phase, message) in
        [("Pending", Some("1")), ("Running", None), ("Running", Some("3")), ("Running", None)]
    {
        bench
            .admin
            .set_status(&bench.path("pods"), "a", &json!({"phase": phase, "message": message}))
            .await;
    }
    bench.proxy.pass();
    assert_eq!(waiting.end().await.unwrap()[0].view::<Value>().unwrap()["status"]["message"], "3");
}

#[tokio::test]
async fn an_old_status_does_not_count_and_is_named() {
    let bench = Bench::new().await;
    bench.admin.install_kind("wait.example.com", "Rollout").await;
    let path = format!("/apis/wait.example.com/v1/namespaces/{}/rollouts", bench.namespace);
    let rollout =
        bench.client.dynamic(ApiKind::namespaced("wait.example.com/v1", "Rollout", "rollouts"));
    let rollout = rollout.in_namespace(&bench.namespace).named("r");
    rollout.create(&json!({"spec": {"image": 1}})).await.unwrap();
    let conditions = ["Ready", "Broken"].map(|kind| json!({"type": kind, "status": "True"}));
    bench
        .admin
        .set_status(&path, "r", &json!({"observedGeneration": 1, "conditions": conditions}))
        .await;
    bench.admin.patch(&path, "r", &json!({"spec": {"image": 2}})).await;

    let ready = || rollout.wait_until(condition("Ready"));
    let blocker = "for generation 1, and the object is at generation 2";
    assert_fails(ready().timeout(Duration::ZERO).await, ErrorKind::Timeout, blocker);
    ready().ignore_generation().timeout(Duration::ZERO).await.unwrap();
    let mut waiting = Waiting::start(ready().fail_on(condition("Broken")));
    waiting.says(blocker).await;
    bench
        .admin
        .set_status(&path, "r", &json!({"observedGeneration": 2, "conditions": [conditions[0]]}))
        .await;
    waiting.end().await.unwrap();
}

#[tokio::test]
async fn deletion_is_judged_on_a_whole_list_and_by_uid() {
    let bench = Bench::new().await;
    let a = bench.waited_pods().named("a");
    soon("what is already gone", a.wait_until(deleted())).await.unwrap();

    bench.add_waited_pod("a").await;
    bench.proxy.script(|call| async { call.forward().await.stall() });
    assert_fails(
        a.wait_until(deleted()).timeout(1.seconds()).await,
        ErrorKind::Timeout,
        "first list is not complete",
    );
    bench.proxy.pass();

    let mut waiting = Waiting::start(a.wait_until(deleted()));
    waiting.says("still there").await;
    bench.cut_off().await;
    let old = bench.admin.delete(&bench.path("pods"), "a").await;
    bench.add_waited_pod("a").await;
    bench.force_relist();
    assert_eq!(waiting.end().await.unwrap()[0].uid(), old["metadata"]["uid"]);
}

#[tokio::test]
async fn a_named_object_that_vanishes_fails_the_wait() {
    for relist in [false, true] {
        let bench = Bench::new().await;
        bench.add_waited_pod("a").await;
        let mut waiting =
            Waiting::start(bench.waited_pods().named("a").wait_until(phase("Running")));
        waiting.says("phase is Pending").await;
        bench.cut_off().await;
        bench.admin.delete(&bench.path("pods"), "a").await;
        bench.add_waited_pod("a").await;
        bench.set_phase("a", "Running").await;
        if relist {
            bench.force_relist()
        } else {
            bench.proxy.pass()
        }
        assert_fails(
            waiting.end().await,
            ErrorKind::WaitFailed,
            "was deleted first (phase is Pending)",
        );
    }
}

#[tokio::test]
async fn the_last_state_is_judged_first() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    // Only the deletion shows the final state.
    bench.proxy.script(|call| async {
        call.forward_as_json()
            .await
            .map_json(|event| (event["type"] != "MODIFIED").then_some(event))
    });
    let a = bench.waited_pods().named("a");
    let mut hoping = Waiting::start(a.wait_until(phase("Failed")));
    let mut fearing = Waiting::start(a.wait_until(deleted()).fail_on(phase("Failed")));
    hoping.says("phase is Pending").await;
    fearing.says("still there").await;
    bench
        .admin
        .set_status(&bench.path("pods"), "a", &json!({"phase": "Failed", "reason": "Evicted"}))
        .await;
    bench.admin.delete(&bench.path("pods"), "a").await;
    hoping.end().await.unwrap();
    assert_fails(fearing.end().await, ErrorKind::WaitFailed, "Evicted");
}

#[tokio::test]
async fn half_a_relist_is_not_success() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    let mut waiting = Waiting::start(bench.waited_pods().wait_until(phase("Running")));
    waiting.says("phase is Pending").await;
    bench.cut_off().await;
    bench.add_waited_pod("b").await;
    bench.set_phase("a", "Running").await;
    bench.force_relist();
    waiting.says("1 of 2 met").await;
    bench.set_phase("b", "Running").await;
    assert_eq!(waiting.end().await.unwrap().len(), 2);
}

#[tokio::test]
async fn one_timeout_for_all_names_what_is_unmet() {
    let bench = Bench::new().await;
    for number in 0..10 {
        bench.add_waited_pod(&format!("p{number}")).await;
    }
    let mut waiting =
        Waiting::start(bench.waited_pods().wait_until(condition("Ready")).timeout(60.minutes()));
    waiting.says("0 of 10 met").await;
    eventually("the watch", async || {
        bench.proxy.watches().iter().any(|it| !it.is_streaming_list())
    })
    .await;
    let is_of_all = |seen: &testkit::Seen| seen.param("fieldSelector").is_none();
    assert!(bench.proxy.requests().iter().all(|seen| is_of_all(seen) || seen.is_etcd_check()));

    // An hour passes without a word from the server.
    bench.cut_off().await;
    waiting.says("the view is reconnecting").await;
    tokio::time::pause();
    tokio::time::advance(60.minutes()).await;
    tokio::time::resume();
    let error = waiting.end().await.unwrap_err();
    let text = error.to_string();
    assert_eq!(
        (error.kind(), text.matches("no Ready condition yet").count()),
        (ErrorKind::Timeout, 10)
    );
    assert!(text.contains("the view was stale"), "{text}");
}

#[tokio::test]
async fn a_wait_that_cannot_succeed_says_so() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    let a = || bench.waited_pods().named("a");
    for (wait, words) in [
        (a().wait_until(jsonpath("{.a[")), "invalid jsonpath"),
        (a().wait_until("jsonpath={.spec}=x".parse::<Condition>().unwrap()), "a list or a map"),
        (a().wait_until(deleted()).and(phase("Running")), "both be deleted"),
        (a().wait_until(exists()).at_least(2), "only 1 named"),
        (a().wait_until(exists()).at_least(0), "1 or more"),
        (a().from_version("5").wait_until(exists()), "from a version"),
    ] {
        assert_fails(soon(words, wait).await, ErrorKind::InvalidInput, words);
    }
    let cancelled = a().cancel_on(async {}).wait_until(deleted());
    assert_fails(soon("the cancellation", cancelled).await, ErrorKind::Closed, "cancelled");

    let nobody =
        crate::fluent::connect(&bench.plane.kubeconfig_as(bench.plane.addr(), &bench.plane.user()))
            .await;
    assert!(
        soon("the refusal", nobody.kind::<Pod>().wait_until(deleted()))
            .await
            .unwrap_err()
            .is_forbidden()
    );
}

#[tokio::test]
async fn a_wait_for_files_tells_how_each_object_stands() {
    let bench = Bench::new().await;
    let text = |name, value| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{a: {value}}}}}\n"
        )
    };
    let applied = Manifest::parse("f", text("same", "x") + &text("other", "x")).unwrap();
    bench.client.apply_manifests(&applied).in_namespace(&bench.namespace).await.unwrap();
    let files =
        Manifest::parse("f", text("same", "x") + &text("other", "z") + &text("absent", "x"))
            .unwrap();
    let wait = || bench.client.wait_for(&files).in_namespace(&bench.namespace);

    let (report, progress) = watch::channel(Vec::new());
    let failing = wait()
        .stuck_after(1.seconds())
        .on_progress(move |it| drop(report.send_replace(it.entries.clone())));
    assert_eq!(soon("the end", failing).await.unwrap_err().kind(), ErrorKind::WaitFailed);
    let entries = progress.borrow().clone();
    assert_eq!(
        Vec::from_iter(entries.iter().map(|it| (&*it.name, it.standing, it.hindrance))),
        [
            ("absent", Standing::Stuck, Some(Hindrance::Missing)),
            ("other", Standing::Waiting, Some(Hindrance::OtherRevision)),
            ("same", Standing::Met, None),
        ]
    );
    assert_eq!(
        soon("the rest", wait().skip("configmap/absent").any_revision()).await.unwrap().len(),
        2
    );
}

#[tokio::test]
async fn an_object_that_two_queries_show_counts_once() {
    let bench = Bench::new().await;
    bench.add_waited_pod("a").await;
    let (pods, now) = (bench.waited_pods(), Duration::ZERO);
    let twice = || pods.wait_until(exists()).along_with(&pods.clone().named("a")).timeout(now);
    assert_eq!(twice().at_least(2).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(twice().await.unwrap().len(), 1);
    bench.add_waited_pod("b").await;
    assert_eq!(twice().at_least(2).await.unwrap().len(), 2);

    let (gone, present) = (pods.clone().named("gone"), pods.clone().named("a"));
    let deletions = gone.wait_until(deleted()).along_with(&gone).along_with(&present).timeout(now);
    assert_eq!(deletions.at_least(2).await.unwrap_err().kind(), ErrorKind::Timeout);

    let elsewhere = Bench::new().await.waited_pods();
    assert_fails(twice().along_with(&elsewhere).await, ErrorKind::InvalidInput, "one client");
}
