//! The installed wheel against a real API server.

use std::{path::PathBuf, sync::LazyLock, time::Duration};

use serde_json::json;
use testkit::{ControlPlane, Kubelet, Python, eventually, path};
use tokio::sync::OnceCell;

/// Where the wheel is installed. `cargo xtask test` builds the module and the command first.
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    Python::install_wheel(this.ancestors().nth(2).unwrap()).unwrap()
});

/// A namespace in which the pod `done` has written its log and ended.
async fn with_a_log(plane: &ControlPlane) -> (String, Kubelet) {
    let (admin, namespace) = (plane.admin(), plane.admin().namespace().await);
    let (kubelet, pods) = (Kubelet::start(plane, &namespace).await, path("pods", &namespace));
    let spec = json!({"restartPolicy": "Never", "containers": [{"name": "app", "image": "app"}]});
    admin.create(&pods, &json!({"metadata": {"name": "done"}, "spec": spec})).await;
    let pod = format!("{pods}/done");
    let is_in = async |phase: &str| admin.get(&pod).await["status"]["phase"] == phase;
    eventually("the pod to run", async || is_in("Running").await).await;
    kubelet.print("done", "one\n\ntwö\nunfinished", Duration::from_millis(1));
    kubelet.exit("done", 0);
    eventually("the pod to end", async || is_in("Succeeded").await).await;
    (namespace, kubelet)
}

async fn pytest(python: Python, files: &[&str]) {
    let plane = ControlPlane::shared().await;
    // One test needs a version that has expired, and no other may lose its own.
    static COMPACTED: OnceCell<()> = OnceCell::const_new();
    COMPACTED.get_or_init(|| plane.compact()).await;
    let (namespace, _kubelet) = with_a_log(plane).await;
    let mut tests = plane.command(&python.program, &plane.kubeconfig());
    tests.args(["-B", "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]).args(files);
    tests.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../python/tests"));
    tests.env("PYTHONPATH", &*INSTALLED).env("TMPDIR", plane.scratch().path());
    tests.env("POWERLESS_TOKEN", plane.user().token).env("LOGS_NAMESPACE", namespace);
    let output = tokio::task::spawn_blocking(move || tests.output()).await.unwrap().unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{report}{errors}");
}

#[tokio::test]
async fn the_api_and_the_drop_ins_work_with_the_oldest_python_and_clients() {
    pytest(Python::oldest().unwrap(), &["test_blocking.py", "test_aio.py", "test_drop_ins.py"])
        .await;
}

#[tokio::test]
async fn the_drop_ins_work_with_the_newest_clients() {
    pytest(Python::current().unwrap(), &["test_drop_ins.py"]).await;
}

#[tokio::test]
async fn it_behaves_in_a_process() {
    pytest(Python::current().unwrap(), &["test_process.py"]).await;
}

#[test]
fn each_kind_of_error_has_a_class_or_is_known_to_have_none() {
    let (_, kinds) =
        include_str!("../../kube-vigil/src/error.rs").split_once("enum ErrorKind {").unwrap();
    let kinds = kinds.split_once('}').unwrap().0.lines().map(str::trim);
    let kinds = kinds.filter(|it| !it.starts_with('/')).filter_map(|it| it.strip_suffix(','));
    let classes = include_str!("../../../python/kube_vigil/_errors.py");
    let plain = kinds.filter(|kind| !classes.contains(&format!("\"{kind}\"")));
    assert_eq!(Vec::from_iter(plain), ["BadData", "Decode", "Checkpoint"]);
}
