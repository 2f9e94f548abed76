//! The formats of `watch` that kubectl has too, and `--timeout`.

use serde_json::json;
use testkit::{ControlPlane, path, pod};

use crate::harness::{Run, Stage};

impl Stage<'_> {
    async fn output_of_kubectl(&self, arguments: &[&str]) -> String {
        let mut kubectl =
            Run::start(self.plane.command(self.plane.kubectl(), &self.kubeconfig).args(arguments));
        assert_eq!(kubectl.exit_code().await, Some(0), "{}", kubectl.stderr());
        kubectl.stdout()
    }

    async fn output_of_watch(&self, arguments: &[&str]) -> String {
        let mut run = Run::start(self.command("watch --timeout 1s").args(arguments));
        assert_eq!(run.exit_code().await, Some(0), "{}", run.stderr());
        run.stdout()
    }
}

/// The words of each line from the nth on, without those that are ages.
fn cells(table: &str, skipped: usize) -> Vec<Vec<&str>> {
    let is_age = |word: &&str| word.strip_suffix('s').is_some_and(|it| it.parse::<u32>().is_ok());
    table
        .lines()
        .map(|line| line.split_whitespace().skip(skipped).filter(|it| !is_age(it)).collect())
        .collect()
}

#[tokio::test]
async fn columns_and_templates_agree_with_kubectl() {
    let stage = Stage::shared().await;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let columns = json!([
        {"name": "Size", "type": "integer", "jsonPath": ".spec.size"},
        {"name": "Far Side", "type": "string", "jsonPath": ".spec.side", "priority": 1},
    ]);
    let versions = [
        json!({"name": "v1", "served": true, "storage": true, "schema": schema, "additionalPrinterColumns": columns}),
    ];
    let spec = json!({"group": "wide.test", "scope": "Namespaced", "names": {"kind": "Box", "plural": "boxes"}, "versions": versions});
    stage.admin.install_crd(&json!({"metadata": {"name": "boxes.wide.test"}, "spec": spec})).await;
    let a_box = json!({"apiVersion": "wide.test/v1", "kind": "Box", "metadata": {"name": "a"}, "spec": {"size": 3, "side": "left"}});
    stage
        .admin
        .create(&format!("/apis/wide.test/v1/namespaces/{}/boxes", stage.namespace), &a_box)
        .await;
    let mut web = pod("web");
    web["metadata"]["labels"] = json!({"example.com/tier": "front", "app": "web"});
    for pod in [web, pod("bare")] {
        stage.admin.create(&path("pods", &stage.namespace), &pod).await;
    }

    let compare = async |(arguments, own_columns): (&[&str], usize)| {
        let theirs = stage.output_of_kubectl(&[&["get"], arguments].concat()).await;
        let ours = stage.output_of_watch(arguments).await;
        assert_eq!(cells(&ours, own_columns), cells(&theirs, 0), "{arguments:?}");
    };
    let cases: [(&[&str], usize); 5] = [
        (&["pods", "-o", "wide", "-L", "example.com/tier,none", "--show-labels"], 2),
        (&["boxes", "-owide"], 2),
        (&["pods", "-o", "wide", "--no-headers=true", "-A=false"], 2),
        (
            &[
                "pod/web",
                "-o",
                "custom-columns=NAME:.metadata.name,IMAGES:spec.containers[*].image,NODE:{.spec.nodeName}",
            ],
            0,
        ),
        (
            &[
                "pod/web",
                "-o",
                r#"jsonpath={.metadata.name}{"\t"}{range .spec.containers[*]}{.name}={.image} {end}{.metadata.labels}{"\n"}"#,
            ],
            0,
        ),
    ];
    futures_util::future::join_all(cases.map(compare)).await;
}

#[tokio::test]
async fn wide_rows_come_through_lost_history_and_keep_their_columns() {
    let plane = ControlPlane::private(&[]).await;
    let (stage, long_name) = (Stage::on(&plane).await, "b".repeat(60));
    stage.create("a").await;
    let mut run = stage.start("watch cm -o wide");
    run.until_stdout("ADDED").await;
    stage.create(&long_name).await;
    run.until_stdout(&long_name).await;
    stage.relay.refuse();
    stage.admin.patch(&stage.configmaps, "a", &json!({"data": {"more": "1"}})).await;
    stage.admin.delete(&stage.configmaps, &long_name).await;
    plane.expire().await;
    stage.relay.heal();
    run.until_stdout("DELETED").await;

    let output = run.stdout();
    let expected = [
        vec!["EVENT", "NAME", "DATA", "AGE"],
        vec!["ADDED", "a", "1"],
        vec!["ADDED", &long_name, "1"],
        vec!["MODIFIED", "a", "2"],
        vec!["DELETED", &long_name, "(inferred)"],
    ];
    assert_eq!(cells(&output, 1), expected, "{output}");
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(lines[0].find("DATA"), lines[3].find("  2  ").map(|at| at + 2), "{output}");
}

#[tokio::test]
async fn a_timeout_tells_an_outage_from_a_quiet_time() {
    let stage = Stage::shared().await;
    stage.create("a").await;
    let mut run = stage.start("watch cm -o name --timeout 5s");
    run.until_stdout("configmap/a").await;
    stage.relay.refuse();
    assert_eq!(run.exit_code().await, Some(4));
    assert!(run.stderr().contains("changes may be missing"), "{}", run.stderr());
    stage.start("watch cm --timeout 1s").fails(4, &["never reached"]).await;
}

#[tokio::test]
async fn a_printer_column_may_be_called_name() {
    let stage = Stage::shared().await;
    let group = format!("{}.example.com", stage.namespace);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let columns = json!([{"name": "Name", "type": "string", "jsonPath": ".spec.target"}]);
    let definition = json!({"metadata": {"name": format!("links.{group}")}, "spec": {
        "group": group, "scope": "Namespaced", "names": {"kind": "Link", "plural": "links"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema, "additionalPrinterColumns": columns}],
    }});
    stage.admin.install_crd(&definition).await;
    let link = json!({"apiVersion": format!("{group}/v1"), "kind": "Link", "metadata": {"name": "a"}, "spec": {"target": "elsewhere"}});
    stage
        .admin
        .create(&format!("/apis/{group}/v1/namespaces/{}/links", stage.namespace), &link)
        .await;
    stage.start(&format!("watch links.{group} -o wide")).until_stdout("elsewhere").await;
}
