//! The files in deploy/. There is no kubelet, so the tests run each container's arguments themselves.

use std::{fs, path::Path};

use serde_json::{Value, json};
use testkit::{path, pod};

use crate::harness::{BINARY, Run, Stage, repository_file};

fn read(name: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(repository_file(name)).unwrap()).unwrap()
}

/// Applies the manifests under strict validation and the restricted pod security standard.
/// Returns the pod's spec, and a kubeconfig with its service account's token.
async fn install(stage: &Stage<'_>, manifests: &[Value]) -> (Value, std::path::PathBuf) {
    let restricted =
        json!({ "metadata": { "labels": { "pod-security.kubernetes.io/warn": "restricted" } } });
    stage.admin.patch("/api/v1/namespaces", &stage.namespace, &restricted).await;
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": manifests });
    let file = stage.plane.scratch().write("manifests.json", list.to_string());
    let mut kubectl = stage.plane.command(stage.plane.kubectl(), &stage.kubeconfig);
    kubectl.args(["apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-f"]);
    let output = kubectl.arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let unlabelled = json!({ "metadata": { "labels": null } });
    stage.admin.patch("/api/v1/namespaces", &stage.namespace, &unlabelled).await;

    let spec = manifests.last().unwrap()["spec"]["template"]["spec"].clone();
    let account = spec["serviceAccountName"].as_str().unwrap();
    let tokens = format!("{}/{account}/token", path("serviceaccounts", &stage.namespace));
    let issued = stage.admin.create(&tokens, &json!({ "spec": {} })).await;
    let token = issued["status"]["token"].as_str().unwrap();
    let as_account = testkit::Admin::new(stage.plane.addr(), stage.plane.authority(), token);
    let role = manifests.iter().find(|manifest| manifest["kind"] == "Role").unwrap();
    let mut rules = role["rules"].as_array().unwrap().iter();
    let core = rules.find(|rule| rule["apiGroups"][0] == "").unwrap()["resources"][0].as_str();
    testkit::eventually("the role to take effect", async || {
        as_account.send("GET", &path(core.unwrap(), &stage.namespace), None).await.unwrap().code
            == 200
    })
    .await;
    let mut config = stage.plane.kubeconfig_json(stage.relay.addr(), token);
    config["contexts"][0]["context"]["namespace"] = stage.namespace.clone().into();
    (spec, stage.plane.write_kubeconfig(&config))
}

/// With its volume in `volume`, and its admin port on loopback.
fn start(stage: &Stage, container: &Value, kubeconfig: &Path, volume: &Path) -> Run {
    let mount = container["volumeMounts"][0]["mountPath"].as_str().unwrap_or("no volume");
    let admin = format!("--admin-addr=:{}", container["ports"][0]["containerPort"]);
    let localize = |text: &Value| text.as_str().unwrap().replace(mount, volume.to_str().unwrap());
    let mut command = stage.plane.command(BINARY, kubeconfig);
    for arg in container["args"].as_array().unwrap().iter().map(localize) {
        assert!(arg == admin || !arg.starts_with("--admin-addr"), "{arg} is not the probes' port");
        // Tests run side by side, so each has a port of its own.
        let port = format!("--port={}", testkit::free_addr().port());
        let arg = if arg.starts_with("--port=") { port } else { arg };
        command.arg(if arg == admin { "--admin-addr=0" } else { &arg });
    }
    Run::start(&mut command)
}

async fn pass_probes(run: &mut Run, container: &Value) {
    for probe in ["readinessProbe", "livenessProbe"].map(|name| &container[name]["httpGet"]) {
        assert_eq!(probe["port"], container["ports"][0]["name"]);
        let path = probe["path"].as_str().unwrap();
        run.until(path, async |run| run.probe(path).await.0 == 200).await;
    }
}

async fn sees_pods_across_a_reset(stage: &Stage<'_>, run: &mut Run) {
    for name in ["before-reset", "after-reset"] {
        stage.admin.create(&path("pods", &stage.namespace), &pod(name)).await;
        run.until_stdout(name).await;
        stage.relay.reset();
    }
    assert!(!run.stderr().contains("Forbidden"), "{}", run.stderr());
}

#[tokio::test]
async fn the_watcher_runs_on_its_own_rights() {
    let stage = Stage::shared().await;
    let (spec, kubeconfig) = install(&stage, &read("deploy/watch.yaml")).await;
    let (container, volume) = (&spec["containers"][0], tempfile::tempdir().unwrap());
    let mut run = start(&stage, container, &kubeconfig, volume.path());
    pass_probes(&mut run, container).await;
    sees_pods_across_a_reset(&stage, &mut run).await;
    let mut other_kind = stage.plane.command(BINARY, &kubeconfig);
    Run::start(other_kind.args(["watch", "secrets"])).fails(1, &["403 Forbidden"]).await;
}

#[cfg(unix)]
#[tokio::test]
async fn one_reloader_of_two_runs_its_script_and_the_other_takes_over() {
    let stage = Stage::shared().await;
    for name in ["a", "b", "c", "d", "e", "f"] {
        stage.create(name).await;
    }
    let (spec, kubeconfig) = install(&stage, &read("deploy/reloader.yaml")).await;
    let replica = || start(&stage, &spec["containers"][0], &kubeconfig, Path::new(""));
    let mut leader = replica();
    leader.until_stdout("reloading for 6 events").await;
    let mut standby = replica();
    pass_probes(&mut standby, &spec["containers"][0]).await;
    stage.admin.patch(&stage.configmaps, "a", &testkit::configmap("a", "2")).await;
    leader.until_stdout("reloading for 1 events").await;
    assert_eq!(standby.stdout(), "");
    leader.signal(rustix::process::Signal::TERM);
    standby.until_stdout("reloading for 6 events").await;
    assert!(!standby.stderr().contains("Forbidden"), "{}", standby.stderr());
}

#[cfg(unix)]
#[tokio::test]
async fn the_example_operator_runs_as_two_replicas_on_its_own_rights() {
    let stage = Stage::shared().await;
    stage.admin.install_crd(&read("deploy/website-crd.yaml")[0]).await;
    let (_, kubeconfig) = install(&stage, &read("deploy/website-operator.yaml")).await;
    let program = Path::new(BINARY).with_file_name("examples/website_operator");
    let replica = || Run::start(stage.plane.command(&program, &kubeconfig).arg("127.0.0.1:0"));
    let sites = format!("/apis/example.com/v1/namespaces/{}/websites", stage.namespace);
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", stage.namespace);
    let site = json!({"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": "blog"}, "spec": {"content": "hello"}});
    stage.admin.create(&sites, &site).await;
    let is_ready = async |status: &str| {
        stage.admin.get(&format!("{sites}/blog")).await["status"]["conditions"][0]["status"]
            == status
    };

    let mut leader = replica();
    leader.until("a condition", async |_| is_ready("False").await).await;
    let mut standby = replica();
    stage.admin.set_status(&deployments, "blog", &json!({"replicas": 1, "readyReplicas": 1})).await;
    leader.until("readiness", async |_| is_ready("True").await).await;
    assert_eq!(standby.stdout(), "");
    leader.signal(rustix::process::Signal::TERM);
    assert_eq!(leader.exit_code().await, Some(0));
    stage.admin.delete(&stage.configmaps, "blog").await;
    let page = async || stage.admin.list(&stage.configmaps).await.pop().unwrap_or_default();
    standby.until("the page again", async |_| page().await["data"]["index.html"] == "hello").await;
    assert!(![leader, standby].iter().any(|run| run.stderr().contains("WARN")));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_sidecar_serves_its_application() {
    let stage = Stage::shared().await;
    let mut manifests = read("deploy/sidecar.yaml");
    let spec = &mut manifests.last_mut().unwrap()["spec"]["template"]["spec"];
    let (mut sidecar, app) = (spec["initContainers"][0].clone(), spec["containers"][0].clone());
    if stage.admin.minor_version().await < 29 {
        // As the manual says for older servers.
        sidecar.as_object_mut().unwrap().remove("restartPolicy");
        (spec["initContainers"], spec["containers"]) = (json!([]), json!([sidecar, app]));
    }
    let (spec, kubeconfig) = install(&stage, &manifests).await;
    let volume = tempfile::tempdir().unwrap();
    let mut proxy = start(&stage, &sidecar, &kubeconfig, volume.path());
    pass_probes(&mut proxy, &sidecar).await;
    let mounts = json!([{"name": "vigil", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}]);
    assert_eq!(
        (&app["volumeMounts"], &spec["automountServiceAccountToken"]),
        (&mounts, &false.into())
    );
    let variable = |name: &str| {
        let variables = app["env"].as_array().unwrap();
        variables.iter().find(|it| it["name"] == name).unwrap()["value"].as_str().unwrap()
    };
    let port = format!("--port={}", variable("KUBERNETES_SERVICE_PORT"));
    assert!(sidecar["args"].as_array().unwrap().contains(&port.into()));
    assert_eq!(variable("KUBERNETES_SERVICE_HOST"), "127.0.0.1");
    let status = format!("http://127.0.0.1:{}/status", sidecar["ports"][0]["containerPort"]);
    assert_eq!(variable("VIGIL_STATUS_URL"), status);

    proxy.until_stderr("KUBERNETES_SERVICE_PORT=").await;
    let told = proxy.stderr();
    let port = told.split("KUBERNETES_SERVICE_PORT=").nth(1).unwrap().lines().next().unwrap();
    let mut command =
        testkit::in_cluster(stage.plane, volume.path(), port.parse().unwrap(), BINARY);
    let mut run =
        Run::start(command.args(app["args"].as_array().unwrap().iter().flat_map(Value::as_str)));
    sees_pods_across_a_reset(&stage, &mut run).await;
}

#[tokio::test]
async fn the_alerts_use_metrics_that_exist() {
    let stage = Stage::shared().await;
    let mut run = stage.start("watch cm --admin-addr 0 -- true");
    run.until("readiness", async |run| run.probe("/readyz").await.0 == 200).await;
    let mut proxy = Run::start(
        stage.command("proxy --admin-addr 0 --write-kubeconfig").arg(stage.file("proxied")),
    );
    proxy.until_stderr("serving").await;
    let metrics = run.probe("/metrics").await.1 + &proxy.probe("/metrics").await.1;
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let samples: Vec<_> =
        metrics.lines().filter_map(|line| line.split(|c| !is_name(c)).next()).collect();

    let file = read("deploy/alerts.yaml").remove(0);
    let rules = file["groups"][0]["rules"].as_array().unwrap();
    assert!(!rules.is_empty());
    for rule in rules {
        let words = rule["expr"].as_str().unwrap().split(|c| !is_name(c));
        let names: Vec<_> = words.filter(|word| word.starts_with("kube_vigil_")).collect();
        assert!(
            !names.is_empty() && names.iter().all(|name| samples.contains(name)),
            "{names:?}\n{metrics}"
        );
        for label in rule["annotations"].to_string().split("$labels.").skip(1) {
            let label = label.split(|c| !is_name(c)).next().unwrap();
            assert!(label == "instance" || metrics.contains(&format!("{label}=\"")), "{label}");
        }
    }
}
