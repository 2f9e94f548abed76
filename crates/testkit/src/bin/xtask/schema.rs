//! `cargo xtask schema`: writes the protobuf table from Kubernetes' Go modules.

use crate::shell;
use anyhow::{Result, ensure};
use clap::Args;
use std::fs;
use testkit::{API_RELEASES, download_releases, go};

const TABLE: &str = "crates/kube-vigil-proto/src/protobuf/schema.txt";

#[derive(Args)]
pub struct Options {
    /// Only check that the table is what would be written
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let cache = download_releases(&["k8s.io/api", "k8s.io/apimachinery"])?;
    let mut generator = go()?;
    generator.current_dir(shell::root().join("crates/testkit/schema"));
    let table = shell::read(generator.args(["run", "."]).arg(cache).args(API_RELEASES))?;
    let file = shell::root().join(TABLE);
    if options.check {
        ensure!(
            fs::read_to_string(file)? == table,
            "{TABLE} is out of date: run cargo xtask schema"
        );
        return Ok(());
    }
    Ok(fs::write(file, table)?)
}
