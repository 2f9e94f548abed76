//! How long `catch_up` takes, and whether it shows what another client has just written.

use super::Lab;
use super::figures::{Runs, Table};
use super::meter::Metered;
use anyhow::{Context, Result, ensure};
use std::time::Duration;
use testkit::{Writer, configmap, path};

const OBJECTS: usize = 500;

pub async fn measure(lab: &Lab) -> Result<String> {
    let mut table = Table::new("The barrier", &["Kind", "Writes seen", "`catch_up`, ms"]);
    for (name, is_busy, writes) in [("Quiet", false, 8 * lab.runs), ("Busy", true, 200 * lab.runs)]
    {
        let times = times(lab, is_busy, writes).await?;
        table.row(&[&name, &format!("{writes} of {writes}"), &times]);
    }
    Ok(table.finish())
}

async fn times(lab: &Lab, is_busy: bool, writes: usize) -> Result<Runs> {
    let (plane, admin) = (&lab.cluster.plane, lab.cluster.plane.admin());
    let namespace = admin.namespace().await;
    let (collection, other_kind) =
        (path("configmaps", &namespace), path("serviceaccounts", &namespace));
    admin.create(&other_kind, &serde_json::json!({"metadata": {"name": "other"}})).await;
    for number in 1..OBJECTS {
        admin.create(&collection, &configmap(&format!("map-{number}"), "1")).await;
    }
    let _writer = is_busy.then(|| Writer::configmaps(&admin, &namespace));
    let mut command = plane.command(&lab.programs.catch_up, &lab.cluster.kubeconfig);
    command.arg(&namespace);
    let mut process = Metered::start(command, plane.scratch())?;
    process.expect("synced").await?;

    let mut times = Runs::default();
    for number in 0..writes {
        let expected = if number % 2 == 0 {
            let created = admin.create(&collection, &configmap("subject", "1")).await;
            created["metadata"]["resourceVersion"].as_str().context("no version")?.to_owned()
        } else {
            admin.delete(&collection, "subject").await;
            "gone".into()
        };
        // As in any real cluster, the server's version moves on past the kind's last write.
        admin.touch(&other_kind, "other").await;
        process.type_line("subject")?;
        let (line, _) = process.line().await?;
        let (seconds, seen) = line.split_once(' ').context("no answer")?;
        ensure!(seen == expected, "after the barrier the cache has {seen}, and not {expected}");
        times.push(1000.0 * seconds.parse::<f64>()?);
        if !is_busy {
            // Otherwise each call would meet the server's bookmark timer at the same phase.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..1250))).await;
        }
    }
    Ok(times)
}
