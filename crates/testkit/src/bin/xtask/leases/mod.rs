//! `cargo xtask leases`: takeovers beside client-go, and shards under random faults.

mod chaos;
pub mod replica;
mod takeover;

use crate::{peers, shell};
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use std::path::PathBuf;
use testkit::ControlPlane;

#[derive(Args)]
pub struct Options {
    /// One run of each takeover, whose timing is not checked, and 12 faults with Leases of 5 s
    #[arg(long)]
    quick: bool,
    /// Run this part only
    #[arg(long)]
    only: Option<Part>,
    /// Chooses the faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Takeovers,
    Shards,
}

/// What both parts share.
struct Lab {
    quick: bool,
    plane: ControlPlane,
    /// The example `sharded_worker`.
    worker: PathBuf,
}

pub async fn run(options: &Options) -> Result<()> {
    let has = |part| options.only.is_none_or(|only| only == part);
    let candidate = has(Part::Takeovers).then(peers::build_go_candidate).transpose()?;
    let [worker] = shell::build_examples(false, ["sharded_worker"])?;
    let plane = ControlPlane::private(&[]).await;
    // A copy, so that a build during the run changes nothing.
    let lab = Lab { quick: options.quick, worker: plane.scratch().fresh("worker"), plane };
    std::fs::copy(worker, &lab.worker)?;

    let mut misses = Vec::new();
    if let Some(candidate) = candidate {
        misses.extend(takeover::run(&lab, &candidate).await?);
    }
    if has(Part::Shards) {
        misses.extend(
            chaos::run(&lab, options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000))).await?,
        );
    }
    ensure!(misses.is_empty(), "targets were missed:\n{}", misses.join("\n"));
    Ok(())
}
