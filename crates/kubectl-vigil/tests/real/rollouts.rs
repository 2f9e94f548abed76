//! `wait --for ready`, beside the real controllers.

use futures_util::future::join_all;
use serde_json::{Value, json};
use testkit::{ControlPlane, Controllers, Kubelet, eventually, path};

use crate::{
    harness::{Run, Stage},
    releases, revisions,
};

/// A namespace in which pods run.
pub struct Cluster<'a> {
    pub stage: Stage<'a>,
    pub kubelet: Kubelet,
}

impl<'a> Cluster<'a> {
    pub async fn on(plane: &'a ControlPlane) -> Self {
        let stage = Stage::on(plane).await;
        Self { kubelet: Kubelet::start(plane, &stage.namespace).await, stage }
    }

    pub fn workload(&self, kind: &str, name: &str, image: &str) -> Value {
        let labels = json!({"app": name});
        let pod = json!({"containers": [{"name": "app", "image": image}], "nodeSelector": {"node": self.stage.namespace}});
        let mut spec = json!({"template": {"metadata": {"labels": labels}, "spec": pod}});
        if kind == "Job" {
            (spec["backoffLimit"], spec["template"]["spec"]["restartPolicy"]) =
                (0.into(), "Never".into());
        } else {
            spec["selector"] = json!({"matchLabels": labels});
        }
        if matches!(kind, "Deployment" | "StatefulSet") {
            spec["replicas"] = 2.into();
        }
        let api_version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    }

    /// Gives the file's path.
    pub fn write(&self, objects: &[Value]) -> String {
        let text: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
        self.stage.plane.scratch().write("app.yaml", text).display().to_string()
    }

    /// Gives the file's path.
    pub async fn apply(&self, objects: &[Value]) -> String {
        let file = self.write(objects);
        self.must(&format!("apply --server-side --validate=false -f {file}")).await;
        file
    }

    pub async fn must(&self, kubectl: &str) {
        let mut run = self.kubectl(kubectl);
        assert_eq!(run.exit_code().await, Some(0), "{kubectl}: {}", run.stderr());
    }

    /// It goes around the relay.
    pub fn kubectl(&self, line: &str) -> Run {
        let plane = self.stage.plane;
        let mut command = plane.command(plane.kubectl(), &plane.kubeconfig());
        Run::start(command.args(["-n", &self.stage.namespace]).args(line.split(' ')))
    }

    pub async fn passes(&self, line: &str) -> String {
        let mut run = self.stage.start(line);
        assert_eq!(run.exit_code().await, Some(0), "{line}: {}", run.stderr());
        run.stdout()
    }
}

/// The scenarios share one server and its controllers, and run side by side.
#[tokio::test]
async fn rollouts_pass_and_fail_for_their_true_cause() {
    let plane = ControlPlane::private(&[]).await;
    let _controllers = Controllers::start(&plane);
    let cluster = async || Cluster::on(&plane).await;
    tokio::join!(
        async { a_good_manifest_passes_through_a_silent_drop(cluster().await).await },
        async { a_bad_image_fails_though_the_old_pods_are_ready(cluster().await).await },
        async { each_lasting_trouble_is_named(cluster().await).await },
        async { what_the_cluster_is_mending_is_not_stuck(cluster().await).await },
        async { an_autoscaler_needs_its_target(cluster().await).await },
        async { an_old_pod_that_holds_a_stateful_set_up_is_named(cluster().await).await },
        async { revisions::with_each_way_to_apply(cluster().await).await },
        async { revisions::through_admission(cluster().await).await },
        async { revisions::until_the_wait_ends(cluster().await).await },
        async { releases::one_gates_with_nothing_but_stdin(cluster().await).await },
        async { releases::what_can_never_be_ready_ends_the_wait(cluster().await).await },
        async { releases::a_status_is_read_by_the_users_rules(cluster().await).await },
        async { a_quota_is_named(cluster().await).await },
        async { a_job_that_exits_7_fails_at_once(cluster().await).await },
        async { old_pods_are_not_blamed_and_fewer_rights_say_less(cluster().await).await },
    );
}

async fn a_good_manifest_passes_through_a_silent_drop(cluster: Cluster<'_>) {
    let (stage, rollouts) = (&cluster.stage, ["Deployment", "StatefulSet", "DaemonSet"]);
    let app = |image| {
        let mut objects =
            Vec::from(rollouts.map(|kind| cluster.workload(kind, &kind.to_lowercase(), image)));
        objects.extend([
            cluster.workload("Job", "migrate", "exit-0"),
            testkit::configmap("a", "1"),
            testkit::configmap("b", "1"),
        ]);
        objects
    };
    let file = cluster.apply(&app("good:1")).await;
    let passed = cluster.passes(&format!("wait -f {file}")).await;
    assert_eq!(passed.matches("condition met").count(), 6, "{passed}");

    // The first update never becomes ready, so the wait is surely under way when the link drops.
    cluster.apply(&app("unready")).await;
    let user = stage.plane.superuser();
    let mut wait = stage.start(&format!("wait -f {file} --any-revision --token {}", user.token));
    wait.until_stderr("3 of 6 met").await;
    let watches = stage
        .plane
        .requests(&user)
        .into_iter()
        .filter(|it| it.contains("configmaps") && it.contains("sendInitialEvents"));
    assert_eq!(watches.count(), 1);
    stage.relay.freeze();
    cluster.apply(&app("good:2")).await;
    // A StatefulSet does not replace a pod that never became ready.
    stage.admin.delete(&path("pods", &stage.namespace), "statefulset-1").await;
    assert_eq!(wait.exit_code().await, Some(0), "{}", wait.stderr());

    let pods = stage.admin.list(&path("pods", &stage.namespace)).await;
    let serving = pods.iter().filter(|pod| {
        pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] != "Succeeded"
    });
    assert_eq!(
        Vec::from_iter(serving.map(|pod| &pod["spec"]["containers"][0]["image"])),
        ["good:2"; 5]
    );
    for kind in rollouts.map(str::to_lowercase) {
        let mut status = cluster.kubectl(&format!("rollout status {kind}/{kind} --watch=false"));
        assert_eq!(status.exit_code().await, Some(0), "{}", status.stderr());
        assert!(!status.stdout().contains("Waiting"), "{}", status.stdout());
    }
}

async fn a_bad_image_fails_though_the_old_pods_are_ready(cluster: Cluster<'_>) {
    let stage = &cluster.stage;
    cluster.apply(&[cluster.workload("Deployment", "web", "good")]).await;
    cluster.passes("wait deployment/web --for ready").await;
    let mut table = stage.start("watch deployment/web");
    let file = cluster.apply(&[cluster.workload("Deployment", "web", "missing")]).await;
    cluster.passes("wait deployment/web --for condition=Available").await;

    let mut wait = stage.start(&format!("wait -f {file} --stuck-after 2s -o json"));
    assert_eq!(wait.exit_code().await, Some(3), "{}", wait.stderr());
    assert!(
        wait.stderr().contains("container app: ImagePullBackOff (Back-off pulling image"),
        "{}",
        wait.stderr()
    );
    let report = &wait.events()[0];
    let (object, cause) = (&report["objects"][0], &report["objects"][0]["causes"][0]);
    assert_eq!([&report["reason"], &object["name"], &object["state"]], ["Stuck", "web", "stuck"]);
    assert_eq!([&cause["container"], &cause["reason"]], ["app", "ImagePullBackOff"]);
    table.until_stdout("Updating: 1 of 2 new, 2 old, 2 ready").await;

    stage
        .start("wait deployment/web --for ready --stuck-after 0 --timeout 4s")
        .fails(4, &["1 of 2 replicas are updated", "ImagePullBackOff"])
        .await;
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", stage.namespace);
    stage.admin.patch(&deployments, "web", &json!({"spec": {"progressDeadlineSeconds": 1}})).await;
    stage
        .start("wait deployment/web --for ready --stuck-after 0")
        .fails(3, &["ProgressDeadlineExceeded", "ImagePullBackOff"])
        .await;
}

async fn each_lasting_trouble_is_named(cluster: Cluster<'_>) {
    let cases = [
        ("Deployment", "crash", "container app: CrashLoopBackOff, exit code 3"),
        ("StatefulSet", "huge", "pod huge-0: Unschedulable (0/1 nodes are available"),
        ("DaemonSet", "missing", "container app: ImagePullBackOff"),
    ];
    let check = async |(kind, image, words): (&str, &str, &str)| {
        let file = cluster.apply(&[cluster.workload(kind, image, image)]).await;
        cluster
            .stage
            .start(&format!("wait -f {file} --stuck-after 2s"))
            .fails(3, &["stuck for 2s", words])
            .await;
    };
    join_all(cases.map(check)).await;
}

async fn what_the_cluster_is_mending_is_not_stuck(cluster: Cluster<'_>) {
    let stage = &cluster.stage;
    let mut job = cluster.workload("Job", "retries", "crash");
    (job["spec"]["backoffLimit"], job["spec"]["template"]["spec"]["restartPolicy"]) =
        (1000.into(), "OnFailure".into());
    let events = path("events", &stage.namespace);
    let pod = json!({"kind": "Pod", "namespace": stage.namespace, "name": "huge-0"});
    let event = json!({"metadata": {"name": "up"}, "involvedObject": pod, "reason": "TriggeredScaleUp", "type": "Normal"});
    stage.admin.create(&events, &event).await;
    let file = cluster.apply(&[job, cluster.workload("StatefulSet", "huge", "huge")]).await;
    let mut wait = stage.start(&format!("wait -f {file} --stuck-after 1s"));
    wait.until_stderr("CrashLoopBackOff").await;
    wait.until_stderr("Unschedulable").await;
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert!(!wait.is_over(), "{}", wait.stderr());
    stage.admin.delete(&events, "up").await;
    wait.fails(3, &["StatefulSet", "stuck for 1s"]).await;
}

async fn an_old_pod_that_holds_a_stateful_set_up_is_named(cluster: Cluster<'_>) {
    let file = cluster.apply(&[cluster.workload("StatefulSet", "db", "crash")]).await;
    cluster.stage.start(&format!("wait -f {file} --stuck-after 1s")).fails(3, &["CrashLoop"]).await;
    let file = cluster.apply(&[cluster.workload("StatefulSet", "db", "good")]).await;
    let wait = cluster.stage.start(&format!("wait -f {file} --stuck-after 2s"));
    wait.fails(3, &["pod db-0", "earlier revision", "delete it"]).await;
    cluster.must("delete pod db-0").await;
    cluster.passes(&format!("wait -f {file}")).await;
}

async fn an_autoscaler_needs_its_target(cluster: Cluster<'_>) {
    let stage = &cluster.stage;
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "absent"});
    let spec = json!({"scaleTargetRef": target, "maxReplicas": 2});
    let scalers =
        format!("/apis/autoscaling/v2/namespaces/{}/horizontalpodautoscalers", stage.namespace);
    stage.admin.create(&scalers, &json!({"metadata": {"name": "web"}, "spec": spec})).await;
    for version in ["v1", "v2"] {
        let line = format!(
            "wait horizontalpodautoscalers.{version}.autoscaling/web --for ready --stuck-after 1s"
        );
        stage.start(&line).fails(3, &["FailedGetScale"]).await;
    }
    cluster.apply(&[cluster.workload("Deployment", "absent", "good")]).await;
    cluster.passes("wait hpa/web --for ready").await;
}

async fn a_quota_is_named(cluster: Cluster<'_>) {
    let (stage, quotas) = (&cluster.stage, path("resourcequotas", &cluster.stage.namespace));
    stage
        .admin
        .create(&quotas, &json!({"metadata": {"name": "small"}, "spec": {"hard": {"pods": "0"}}}))
        .await;
    eventually("the quota", async || {
        stage.admin.list(&quotas).await[0]["status"]["used"].is_object()
    })
    .await;
    let check = async |kind: &str| {
        let file = cluster.apply(&[cluster.workload(kind, "web", "good")]).await;
        stage
            .start(&format!("wait -f {file} --stuck-after 2s"))
            .fails(3, &["FailedCreate", "exceeded quota: small"])
            .await;
    };
    join_all(["Deployment", "StatefulSet", "Job"].map(check)).await;
}

async fn a_job_that_exits_7_fails_at_once(cluster: Cluster<'_>) {
    let mut wait = cluster.stage.start("wait job/build --for ready --logs");
    let mut logs = cluster.stage.start("logs job/build -f");
    logs.until_stderr("waiting for Job build to exist").await;
    cluster.apply(&[cluster.workload("Job", "build", "exit-7")]).await;
    assert_eq!(wait.exit_code().await, Some(3), "{}", wait.stderr());
    for words in ["BackoffLimitExceeded", "container app: Error, exit code 7"] {
        assert!(wait.stderr().contains(words), "{}", wait.stderr());
    }
    assert!(
        wait.stdout().starts_with("[pod/build-")
            && wait.stdout().ends_with("/app] exit-7 was here\n"),
        "{}",
        wait.stdout()
    );
    assert_eq!((logs.exit_code().await, logs.stdout()), (Some(0), "exit-7 was here\n".into()));

    cluster.apply(&[cluster.workload("Job", "quick", "exit-0")]).await;
    cluster.passes("wait job/quick --for ready").await;
    let late = cluster.passes("wait job/quick --for ready --logs").await;
    assert!(late.ends_with("exit-0 was here\njob.batch/quick condition met\n"), "{late}");
}

async fn old_pods_are_not_blamed_and_fewer_rights_say_less(cluster: Cluster<'_>) {
    let (stage, user) = (&cluster.stage, cluster.stage.plane.user());
    cluster.apply(&[cluster.workload("Deployment", "web", "crash")]).await;
    stage.admin.grant(&user, &stage.namespace, "deployments.apps", &["list", "watch"]).await;
    let line = "wait deployment/web --for ready --stuck-after 1s";
    eventually("a crash", async || {
        let pods = stage.admin.list(&path("pods", &stage.namespace)).await;
        json!(pods).to_string().contains("CrashLoopBackOff")
    })
    .await;
    stage.start(line).fails(3, &["CrashLoopBackOff"]).await;
    let mut blind = stage.start(&format!("{line} --timeout 20s --token {}", user.token));
    assert_eq!(blind.exit_code().await, Some(4), "{}", blind.stderr());
    assert!(
        blind.stderr().contains("0 of 2 replicas are available") && !blind.stderr().contains("403"),
        "{}",
        blind.stderr()
    );

    cluster.apply(&[cluster.workload("Deployment", "web", "unready")]).await;
    let mut mended = stage.start(&format!("{line} --timeout 10s"));
    assert_eq!(mended.exit_code().await, Some(4), "{}", mended.stderr());
    assert!(!mended.stderr().contains("CrashLoop"), "{}", mended.stderr());
}
