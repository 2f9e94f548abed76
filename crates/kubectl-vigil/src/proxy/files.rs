//! Writes the files that let a client in.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::Context;
use tempfile::NamedTempFile;

/// Only its owner can read it.
pub fn write_private(path: &Path, contents: &str) -> anyhow::Result<()> {
    write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

/// In one step, so that no reader sees half of it. The temporary file has mode 0600 from the start.
fn write(path: &Path, contents: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut draft = NamedTempFile::new_in(directory)?;
    draft.write_all(contents.as_bytes())?;
    draft.as_file().sync_data()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}
