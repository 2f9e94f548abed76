//! `cargo xtask compat`: what was written against a release, or by one, still works.

mod breaks;
mod programs;
mod stored;

use crate::shell::root;
use anyhow::{Context, Result};
use std::fs;

/// The commit whose documented programs must still work, after the changelog's steps.
pub const RELEASED: &str = "d9739c3";
/// The commit that fixed the formats of the checkpoint and of the sidecar's state file.
pub const FIRST_RELEASE: &str = "d00242b";

pub async fn run() -> Result<()> {
    let changelog =
        fs::read_to_string(root().join("CHANGELOG.md")).context("cannot read CHANGELOG.md")?;
    programs::check(&changelog)?;
    println!("ok: the programs in the docs of {RELEASED} work after the changelog's steps");
    breaks::check(&changelog)?;
    println!("ok: the changelog names each break of the API since {RELEASED}");
    stored::check(&[FIRST_RELEASE, RELEASED]).await
}
