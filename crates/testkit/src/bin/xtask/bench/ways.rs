//! What each way to list costs the server. The answers are received and discarded, which is the
//! floor for any client.

use super::Lab;
use super::figures::{Runs, Table};
use super::meter::Meter;
use anyhow::{Context, Result};
use http_body_util::BodyExt;
use std::time::Instant;
use testkit::{Admin, path, protobuf};

const STREAMING: &str =
    "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
const END_MARKER: &[u8] = b"k8s.io/initial-events-end";

#[derive(Clone, Copy)]
enum Way {
    Streaming {
        media_type: &'static str,
    },
    /// In protobuf. A size of zero gives all in one answer.
    Pages {
        size: u32,
    },
}

pub async fn measure(lab: &Lab) -> Result<String> {
    let ways = [
        ("Streaming list, JSON", Way::Streaming { media_type: "application/json" }),
        ("Streaming list", Way::Streaming { media_type: protobuf::MEDIA_TYPE }),
        ("Pages of 500", Way::Pages { size: 500 }),
        ("Pages of 2,000", Way::Pages { size: 2000 }),
        ("One page", Way::Pages { size: 0 }),
    ];
    let (admin, pods) = (lab.cluster.plane.admin(), path("pods", &lab.cluster.namespace));
    let server = Meter { pid: lab.cluster.plane.server_pid() };
    let mut costs: [[Runs; 3]; 5] = Default::default();
    for _ in 0..lab.runs {
        for ((_, way), [wall, cpu, allocated]) in ways.iter().zip(&mut costs) {
            let megabytes_before = megabytes_allocated(&admin).await?;
            server.settle_as_server().await?;
            let (started, cpu_before) = (Instant::now(), server.cpu()?);
            match *way {
                Way::Streaming { media_type } => stream(&admin, &pods, media_type).await?,
                Way::Pages { size } => page(&admin, &pods, size).await?,
            }
            wall.push(started.elapsed().as_secs_f64());
            server.settle_as_server().await?;
            cpu.push(server.cpu()? - cpu_before);
            allocated.push(megabytes_allocated(&admin).await? - megabytes_before);
        }
    }
    let columns = ["Way", "Wall time, s", "Server CPU, s", "Server allocates, MB"];
    let mut table = Table::new("Ways to list the pods, over HTTP/1.1", &columns);
    for ((name, _), [wall, cpu, allocated]) in ways.iter().zip(&costs) {
        table.row(&[name, wall, cpu, allocated]);
    }
    Ok(table.finish())
}

async fn stream(admin: &Admin, pods: &str, media_type: &str) -> Result<()> {
    let (mut body, mut tail) =
        (admin.download(&format!("{pods}?{STREAMING}"), media_type).await?, Vec::new());
    while !tail.windows(END_MARKER.len()).any(|window| window == END_MARKER) {
        let frame = body.frame().await.context("the streaming list ended early")??;
        let chunk = frame.into_data().unwrap_or_default();
        // The marker is in the last event, which is short.
        tail.drain(..tail.len().saturating_sub(END_MARKER.len()));
        tail.extend_from_slice(&chunk[chunk.len().saturating_sub(300)..]);
    }
    Ok(())
}

async fn page(admin: &Admin, pods: &str, size: u32) -> Result<()> {
    let mut token = String::new();
    loop {
        let body = admin
            .download(&format!("{pods}?limit={size}&continue={token}"), protobuf::MEDIA_TYPE)
            .await?;
        token = protobuf::next_page(&body.collect().await?.to_bytes());
        if token.is_empty() {
            return Ok(());
        }
    }
}

/// Since the server started. Its garbage collector makes its resident size a poor measure.
async fn megabytes_allocated(admin: &Admin) -> Result<f64> {
    let metrics = admin.get("/metrics").await;
    let mut lines = metrics.as_str().unwrap_or_default().lines();
    let total = lines.find_map(|line| line.strip_prefix("go_memstats_alloc_bytes_total "));
    Ok(total.context("the server does not tell its allocations")?.parse::<f64>()? / 1e6)
}
